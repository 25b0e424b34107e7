"""Pickles that a few bytes would make crash, hang or fill the memory."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from toolkit import UserError
from toolkit_megatron.weights.tensors import NUMBERS
from toolkit_megatron.weights.torch_files import Writer, read_file


def write(change):
    with Writer(Path("rank/a.pt")) as writer:
        writer.add("w", np.arange(12, dtype="<u4").reshape(3, 4), NUMBERS[0])
    with zipfile.ZipFile("rank/a.pt") as source, zipfile.ZipFile("a.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, change(content) if name.endswith(".pkl") else content)
    return Path("a.pt")


@pytest.mark.parametrize(
    ("opcodes", "problem"),
    [
        (b"}N" + b"\x85" * 500_000 + b"Ns.", "over 10,000 items"),  # A deep tuple as a key.
        (b"}N" + b"2\x86" * 80 + b"Ns.", "over 10,000 items"),  # Each tuple holds the last twice.
        (b"Nr\xff\xff\xff\x7f.", "opcodes"),  # A memo's index.
    ],
    ids=["deep", "doubling", "memo"],
)
def test_a_pickle_that_would_exhaust_the_process_is_refused(opcodes, problem):
    with pytest.raises(UserError, match=problem):
        read_file(write(lambda _: opcodes))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"(K\x03K\x04t", b"(K\x03Nt"),
        (b"(K\x03K\x04t", b"(K\x03t"),
        (b"(K\x03K\x04t(K\x04K\x01t", b"(J\xff\xff\xff\x7fK\x04t(K\x00K\x01t"),
        (b"tRu", b"tR}X\x05\x00\x00\x00startNsbu"),
    ],
    ids=["no size", "too few sizes", "one row repeated", "attribute set"],
)
def test_an_impossible_tensor_is_refused(old, new):
    with pytest.raises(UserError, match="cannot be read as a checkpoint"):
        read_file(write(lambda content: content.replace(old, new)))["model"]["w"].read()
