from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from toolkit import UserError
from toolkit.data import TokenFile
from toolkit.data.indexed import index_blocks, write_tokens


def write(prefix, documents, vocab_size=100):
    with write_tokens(Path(prefix), vocab_size) as writer:
        for document in documents:
            for number, sequence in enumerate(document, 1):
                writer.add(sequence, ends_document=number == len(document))


def megatron_write(prefix, documents, dtype):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize(("vocab_size", "dtype"), [(50_000, np.uint16), (256_000, np.int32)])
def test_megatron_reads_our_files_and_would_write_the_same_bytes(vocab_size, dtype):
    documents = [[[2, 5, vocab_size - 1]], [[7], [8, 9]], [[0, 1]]]
    write("ours", documents, vocab_size)
    theirs = IndexedDataset("ours")
    assert [theirs[i].tolist() for i in range(len(theirs))] == [s for d in documents for s in d]
    assert (theirs.document_indices.tolist(), theirs[0].dtype) == ([0, 1, 3, 4], dtype)
    megatron_write("theirs", documents, dtype)
    for extension in (".bin", ".idx"):
        assert Path(f"ours{extension}").read_bytes() == Path(f"theirs{extension}").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_we_read_megatrons_files(dtype):
    megatron_write("theirs", [[[1, 2, 3]], [[4], [120, 6]]], dtype)
    file = TokenFile(Path("theirs"))
    assert file.tokens.tolist() == [1, 2, 3, 4, 120, 6]
    assert [file.sequence_start(i) for i in range(4)] == [0, 3, 4, 6]
    assert file.largest_id() == 120


def test_documents_start_where_the_document_index_says():
    megatron_write("p", [[[1, 2, 3]], [], [[4], [5, 6]], [[], [7]], [[8, 9]], [[]]], np.int32)
    file = TokenFile(Path("p"))
    for start in range(-1, 12):
        for stop in range(-1, 12):
            found = file.document_starts(start, stop)
            assert found.tolist() == [at for at in (0, 3, 6, 7) if start <= at < stop]
            assert found.dtype == np.int64


@pytest.mark.parametrize("boundaries", [[], [0] * 4, [2, 1, 0, 3], [-1, 2**62, 1, -(2**63)]])
def test_a_damaged_document_index_gives_only_sorted_starts_of_sequences(boundaries):
    write("p", [[[1, 2]], [[3, 4]], [[5, 6]]])
    Path("p.idx").write_bytes(b"".join(index_blocks(100, [2, 2, 2], boundaries)))
    for start, stop in [(0, 6), (1, 4), (3, 99)]:
        found = TokenFile(Path("p")).document_starts(start, stop).tolist()
        assert found == [at for at in (0, 2, 4) if start <= at < stop and at in found]


def test_offsets_past_32_bits_are_exact():
    lengths = [2**30, 2**30, 2**30, 2]  # 12 GiB of int32, in a sparse file.
    Path("huge.idx").write_bytes(b"".join(index_blocks(256_000, lengths, range(5))))
    with Path("huge.bin").open("wb") as data:
        data.seek(3 * 2**32)
        data.write(np.array([255_999, 7], np.int32).tobytes())
    file = TokenFile(Path("huge"))
    assert file.tokens[file.sequence_start(3) :].tolist() == [255_999, 7]
    theirs = IndexedDataset("huge")  # Kept alive: its arrays are views of its memory map.
    assert theirs[3].tolist() == [255_999, 7]
    Path("huge.bin").unlink()


@pytest.mark.parametrize(
    "spelling", ["v1.5", "v1.5.bin", "v1.5_text_document", "v1.5_text_document.bin"]
)
def test_a_prefix_is_found_however_it_is_spelt(spelling):
    write("v1.5_text_document", [[[1, 2]]])
    assert TokenFile.find(Path(spelling)) == Path("v1.5_text_document")
    Path("v1.5_text_document/cache").mkdir(parents=True)  # Megatron leaves its indices there.
    assert TokenFile.find(Path(spelling)) == Path("v1.5_text_document")


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("data.bin", 2, "has 2 bytes, where its index says 6"),
        ("data.idx", 40, "cut short"),
        ("data.idx", 0, "not a Megatron index"),
        ("data.idx", None, r"Cannot read data\.idx"),
    ],
)
def test_a_damaged_pair_is_named(name, keep, message):
    write("data", [[[1, 2, 3]]])
    path = Path(name)
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=message):
        TokenFile(TokenFile.find(Path("data")))


def test_a_folder_is_not_taken_for_the_prefix_beside_it():
    write("corpus", [[[1, 2]]])
    Path("corpus").mkdir()
    assert TokenFile.find(Path("corpus")) is None
