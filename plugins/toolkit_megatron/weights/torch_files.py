"""The files of `torch.save`: a zip of one pickle and each tensor's bytes.

`torch.save` needs every tensor at once, and `torch.load` needs the classes of the program that
saved the file. Here tensors stream, and reading imports and calls nothing that the pickle names.
"""

import io
import math
import pickle
import pickletools
import re
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from toolkit import UserError
from toolkit_megatron.weights.tensors import NUMBERS, Array, Number

# Names that a checkpoint's arguments and RNG states may use. Even these become `Inert`.
_HARMLESS = re.compile(
    r"(argparse|collections|copy_?reg|enum|pathlib|_codecs|numpy|ml_dtypes|torch|megatron"
    r"|mindspeed\w*|mindspore|msadapter|mindtorch)\..+|signal\.Signals"
    r"|(builtins|__builtin__)\.(object|set|frozenset|bytearray|complex|slice)"
)
# A tensor takes about 30 opcodes, and the longest tuple in use is Python's RNG state, of 625.
MAX_PICKLE_BYTES, MAX_OPCODES, MAX_TUPLE_ITEMS = 1 << 26, 1 << 21, 10_000
_MAX_AXES, _MAX_EXTENT = 32, 1 << 48
_ALIGNMENT = 64  # For `torch.load(mmap=True)`.
_LOCAL_HEADER = struct.Struct("<26xHH")


class Inert:
    """Stands in for any object, and keeps only its attributes."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.attributes = state

    def __setitem__(self, *_: object) -> None:
        pass


@dataclass(frozen=True)
class Stored:
    """A tensor that is still on disk."""

    path: Path
    number: Number | None
    start: int
    length: int  # The bytes from `start` that belong to its storage.
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def __setstate__(self, _: object) -> None:
        raise ValueError("it changes a tensor after it is built")

    def read(self) -> Array:
        assert self.number
        kind = np.dtype(self.number.held_as)
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        if not 0 < math.prod(self.shape) <= span <= self.length // kind.itemsize:
            raise _damaged(self.path, "a tensor runs past its data")
        flat = np.fromfile(self.path, kind, span, offset=self.start)
        if len(flat) < span:
            raise _damaged(self.path, "it is cut short")
        strides = [step * kind.itemsize for step in self.stride]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides)


def read_file(path: Path) -> Any:
    """What was saved, with `Stored` for each tensor and `Inert` for each object."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(path, archive).load()
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise _damaged(path, str(error) or type(error).__name__) from None


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path = path
        self._members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        with archive.open(self._members["data.pkl"]) as member:
            content = member.read(MAX_PICKLE_BYTES + 1)
        _check_limits(content)
        super().__init__(io.BytesIO(content))

    def find_class(self, module: str, name: str) -> Any:
        if not _HARMLESS.fullmatch(f"{module}.{name}"):
            message = f"{self._path} asks to run {module}.{name}, which no checkpoint needs."
            raise UserError(message, "It was not run. Do not trust this file.", code="load")
        if name == "OrderedDict":
            return OrderedDict
        if name.endswith("Storage"):
            return next((number for number in NUMBERS if number.storage == name), None)
        # New functions and classes, since a pickle can set attributes on whatever it is given.
        if name == "_rebuild_tensor_v2":
            return lambda *arguments: self._tensor(*arguments[:4])
        if name == "_rebuild_from_type_v2":  # How MindSpore's adapter saves every tensor.
            return lambda _rebuild, _type, arguments, *_: self._tensor(*arguments[:4])
        if name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(name, (Inert,), {})

    def persistent_load(self, saved: Any) -> Any:
        if not isinstance(saved[2], str | int):
            raise ValueError("a tensor's data has no name")
        return saved[1], self._members[f"data/{saved[2]}"]

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any) -> Stored:
        number, member = storage
        if not isinstance(number, Number | None) or not isinstance(member, zipfile.ZipInfo):
            raise ValueError("a tensor has no data")
        stride = stride or ()
        if (
            len(shape) > _MAX_AXES
            or len(stride) not in (0, len(shape))
            or not all(type(n) is int and 0 <= n < _MAX_EXTENT for n in (offset, *shape, *stride))
        ):
            raise ValueError("a tensor has an impossible shape")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("a tensor is compressed")
        with self._path.open("rb") as file:
            file.seek(member.header_offset)
            name_and_extra = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        skipped = offset * np.dtype(number.held_as).itemsize if number else 0
        start = member.header_offset + _LOCAL_HEADER.size + name_and_extra + skipped
        length = min(member.file_size - skipped, self._path.stat().st_size - start)
        return Stored(
            self._path, number, start, length, tuple(shape), tuple(stride or _dense(shape))
        )


def _check_limits(content: bytes) -> None:
    """Follows the pickle's stack without building anything, and counts the items in each tuple.

    A few bytes can make the unpickler allocate a memo of gigabytes, or hash a tuple that is nested
    too deep for the C stack or repeats its parts exponentially.
    """
    if len(content) > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle has over {MAX_PICKLE_BYTES:,} bytes")
    stack, marks, memo = list[int](), list[int](), dict[Any, int]()
    for count, (code, argument, _) in enumerate(pickletools.genops(content)):
        name, takes = code.name, code.stack_before
        if count > MAX_OPCODES or (name.endswith("PUT") and int(argument or 0) > MAX_OPCODES):
            raise ValueError(f"its pickle has over {MAX_OPCODES:,} opcodes")
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        else:
            if pickletools.markobject in takes:
                start = marks.pop() - takes.index(pickletools.markobject)
            elif name == "POP" and marks and marks[-1] == len(stack):
                start = marks.pop()
            else:
                start = len(stack) - len(takes)
            taken = stack[start:]
            # Any other opcode may hand back what it took, as `_rebuild_parameter` does.
            size = 1 + sum(taken) if "TUPLE" in name else max(taken, default=1)
            size = taken[0] if name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD")) else size
            if size > MAX_TUPLE_ITEMS:
                raise ValueError(f"a tuple in its pickle has over {MAX_TUPLE_ITEMS:,} items")
            stack[start:] = [size] * len(code.stack_after)


class Writer:
    """Writes `{**fields, "model": {name: tensor}}`. The fields are numbers."""

    def __init__(self, path: Path, **fields: float) -> None:
        path.parent.mkdir(parents=True)
        self._archive = zipfile.ZipFile(path, "w")
        self._fields, self._tensors = fields, list[bytes]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        fields = b"".join(_plain(name) + _plain(value) for name, value in self._fields.items())
        content = _dict(fields + _plain("model") + _dict(b"".join(self._tensors)))
        with self._archive as archive:
            archive.writestr("archive/data.pkl", pickle.PROTO + b"\x02" + content + pickle.STOP)
            archive.writestr("archive/byteorder", "little")
            archive.writestr("archive/version", "3\n")

    def add(self, name: str, tensor: Array, number: Number) -> None:
        key = str(len(self._tensors))
        member = zipfile.ZipInfo(f"archive/data/{key}")
        # The header also has the padding's own 4 bytes, and zip64's 20.
        header = _LOCAL_HEADER.size + len(member.filename) + 4 + 20
        padding = -(self._archive.start_dir + header) % _ALIGNMENT
        member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with self._archive.open(member, "w", force_zip64=True) as file:
            file.write(np.ascontiguousarray(tensor).data.cast("B"))
        storage = _plain("storage") + _global("torch", number.storage)
        storage += _plain(key) + _plain("cpu") + _plain(tensor.size)
        stride = _dense(tensor.shape)
        hooks = _global("collections", "OrderedDict") + _tuple(b"") + pickle.REDUCE
        arguments = _tuple(storage) + pickle.BINPERSID + _plain(0)
        arguments += b"".join(_tuple(b"".join(map(_plain, n))) for n in (tensor.shape, stride))
        arguments += pickle.NEWFALSE + hooks
        rebuild = _global("torch._utils", "_rebuild_tensor_v2")
        self._tensors.append(_plain(name) + rebuild + _tuple(arguments) + pickle.REDUCE)


def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _plain(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # Strip the PROTO and STOP opcodes.


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: bytes) -> bytes:
    return pickle.MARK + items + pickle.TUPLE


def _dict(items: bytes) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS


def _damaged(path: Path, reason: str) -> UserError:
    message = f"{path} cannot be read as a checkpoint: {reason}."
    return UserError(message, "It may be half written. Use an earlier one.", code="load")
