"""For each format: how to make a damaged file of it, and how the product reads that."""

import csv
import gzip
import io
import json
import pickle
import struct
import zipfile
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

from tests.fuzz.mutations import NUMBERS, ODD_VALUES, mutate_bytes, mutate_tree
from toolkit import UserError
from toolkit.data import Text, TokenFile, read_records
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import from_config, resolve
from toolkit_megatron.weights import tensors
from toolkit_megatron.weights.torch_files import Stored, Writer, read_file

_ROWS = [
    {"text": 'Größe "1.50"\n', "prompt": "Say hi", "completion": "Hi", "score": 1.5},
    {"text": "b", "messages": [{"role": "user", "content": [{"type": "text", "text": "{["}]}]},
    {"text": "c", "prompt": "Two\nlines, and a comma", "completion": "ok", "score": None},
]
_COLUMNS = ("prompt", "completion")
_MOST_RECORDS = 5000  # Two bytes can be a record, and 100,000 of those rightly take seconds.


def _encoded(random, text, tokens, most_bytes):
    encoding = random.choice([*["utf-8"] * 6, "utf-8-sig", "utf-16", "cp1252"])
    data = text.encode(encoding, "backslashreplace")
    if random.random() < 0.8:
        data = mutate_bytes(random, data, tokens.split(b"~"), most_bytes)
    if random.random() < 0.05:
        data = gzip.compress(data, 1, mtime=0)
        data = mutate_bytes(random, data, [], most_bytes) if random.random() < 0.5 else data
    return data


def _read_data(folder):
    (path,) = folder.iterdir()
    for columns in (_COLUMNS, ()):
        with suppress(UserError):
            for record in islice(read_records(path, lambda _: None, columns), _MOST_RECORDS):
                assert record.line >= 1
    for piece in Text.find(str(path)).pieces(lambda _: None):
        piece.text.encode()


def make_json(random, most_bytes):
    rows = mutate_tree(random, _ROWS) if random.random() < 0.5 else _ROWS
    indent = random.choice([None, None, 0, 2])
    parts = rows if isinstance(rows, list) and random.random() < 0.6 else [rows]
    text = "\n".join(json.dumps(part, indent=indent, ensure_ascii=False) for part in parts)
    tokens = b'{~}~[~]~"~\\~,~:~ ~9~1e9~-~\\u~\\ud800~NaN~{"a":~{}\n~[\n~{\n~"text"~\t'
    name = random.choice(["a.jsonl", "a.json", "a.txt", "a"])
    return {name: _encoded(random, text, tokens, most_bytes)}


def make_csv(random, most_bytes):
    names = [*_COLUMNS, "text"]
    table = [names, *([row.get(name, "") for name in names] for row in _ROWS)]
    table = [["A title"]] * random.randrange(2) + table
    for row in random.sample(table, random.randrange(3)):
        at = random.randrange(len(row))
        row[at : at + random.randrange(2)] = [random.choice(ODD_VALUES)] * random.randrange(3)
    text = io.StringIO()
    csv.writer(text, delimiter=random.choice(",;\t|")).writerows(table)
    tokens = b'"~""~,~;~\t~|~ ~sep=;\n~prompt~,\n~"\n~a'
    name = random.choice(["a.csv", "a.tsv", "a"])
    return {name: _encoded(random, text.getvalue(), tokens, most_bytes)}


def make_yaml(random, most_bytes):
    values = {"max-steps": 7, "lr": 1e-3, "data_path": [0.3, "a", 0.7, "b"], "bf16": True}
    values |= {"output_dir": "běh", "split": "98,2,0", "report_to": "none", "device": "cpu"}
    recipe = {"format_version": 1, "extends": "gemma2-9b", "name": "mine", "profile": "local"}
    recipe |= {"values": values, "profiles": {"short": {"max_steps": 2}, "same": values}}
    content = random.choice([values, recipe])
    for _ in range(random.randrange(3)):
        content = mutate_tree(random, content)
    style = random.choice([None, False, True])
    text = yaml.safe_dump(content, default_flow_style=style, allow_unicode=True, sort_keys=False)
    tokens = b"&a ~*a ~*id001~<<: ~<<: *id001\n~? ~- ~: ~[~]~{~}~,~'~\"~|~#~ ~\t~---\n~%YAML 1.~=~9"
    tokens += b'~1:~0x~0b~_~.5~2001-13-45~"\\U~"\\0"~[*id001,*id001]~!~!!'
    kinds = b"int float bool null binary timestamp set omap pairs seq map str merge value"
    tokens += b"".join(b"~!!%s " % kind for kind in kinds.split())
    return {"a.yaml": _encoded(random, text, tokens, most_bytes)}


_registry = cache(Registry.discover)


def read_yaml(folder):
    path, base = folder / "a.yaml", _registry().find("gemma2-9b")
    with suppress(UserError):
        resolve(base.settings, base.layers(None) + from_config(path))
    recipe = _registry().find_or_read(str(path))
    for profile in [*recipe.profiles][:4]:
        resolve(recipe.settings, recipe.layers(profile)).settings.model_dump(mode="json")


def make_idx(random, most_bytes):
    lengths = [random.randint(1, 9) for _ in range(random.choice([1, 3, 120]))]
    code, width = random.choice([(4, 4), (8, 2), (5, 8), (1, 1)])
    tokens = bytes(random.randrange(100) for _ in range(width * sum(lengths)))
    offsets = [width * sum(lengths[:at]) for at in range(len(lengths))]
    header, boundaries = [1, code, len(lengths), len(lengths) + 1], [*range(len(lengths) + 1)]
    for _ in range(random.randrange(3)):
        column = random.choice([header, lengths, offsets, boundaries])
        at = random.randrange(len(column))
        column[at] = random.choice([*NUMBERS, column[at] + 1, -column[at]])

    def packed(numbers, *widths):
        pairs = zip(numbers, widths * len(numbers), strict=False)
        return b"".join((number % 256**size).to_bytes(size, "little") for number, size in pairs)

    index = b"MMIDIDX\0\0" + packed(header, 8, 1, 8, 8) + packed(lengths, 4)
    files = {"a.idx": index + packed(offsets, 8) + packed(boundaries, 8), "a.bin": tokens}
    if name := random.choice(["a.idx", "a.idx", "a.bin", None, None]):
        files[name] = mutate_bytes(random, files[name], [], most_bytes)
    return files


def read_idx(folder):
    file = TokenFile(folder / "a")
    file.largest_id(), file.fingerprint()
    for sequence in range(min(file.sequence_count, 200) + 1):
        file.sequence_start(sequence)


@cache
def _saved_members():
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "rank", "a.pt")
        with Writer(path, iteration=3) as writer:
            writer.add("matrix", np.arange(12, dtype="<u4").reshape(3, 4), tensors.NUMBERS[0])
            writer.add("vector", np.arange(4, dtype="<u2"), tensors.NUMBERS[1])
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


def make_pickle(random, most_bytes):
    members = dict(_saved_members())
    content = members["archive/data.pkl"]
    for _ in range(random.randrange(3)):  # Another value for an offset, a size or a stride.
        old = random.choice([b"K\x00", b"K\x01", b"K\x03", b"K\x04", b"K\x04\x74", b"(K\x04t"])
        new = pickle.dumps(mutate_tree(random, [3, 4]), 2)[2:-1] + b"t" * old.endswith(b"\x74")
        content = content.replace(old, new, 1)
    opcodes = [bytes([code]) for code in b"()}]tR012abeQNsu.\x81\x85\x86\x87\x8f\x90\x91\x93\x94"]
    opcodes += [b"2\x86", b"\x85", b"Ns", b"h\x00", b"q\x00", b"r" + struct.pack("<I", 2**30)]
    opcodes += [b"cargparse\nNamespace\n", b"ctorch\n_rebuild_parameter\n", b"cos\ngetpid\n"]
    if random.random() < 0.6:
        content = mutate_bytes(random, content, opcodes, most_bytes)
    members["archive/data.pkl"], data = content, io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, member in members.items():
            method = zipfile.ZIP_DEFLATED if random.random() < 0.05 else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name), member, method)
    whole = data.getvalue()
    return {"a.pt": mutate_bytes(random, whole, [], most_bytes) if random.random() < 0.2 else whole}


def read_pickle(folder):
    saved = read_file(folder / "a.pt")
    model = saved.get("model") if isinstance(saved, dict) else None
    for tensor in model.values() if isinstance(model, dict) else ():
        if isinstance(tensor, Stored) and tensor.number:
            assert tensor.read().copy().shape == tensor.shape


READERS = {
    "json": (make_json, _read_data),
    "csv": (make_csv, _read_data),
    "yaml": (make_yaml, read_yaml),
    "idx": (make_idx, read_idx),
    "pickle": (make_pickle, read_pickle),
}
