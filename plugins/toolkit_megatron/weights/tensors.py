"""The interface through which every weight format is read, and the dtypes that it supports."""

from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]


class Number(NamedTuple):
    """A float dtype. numpy has no bf16, so each is held as an integer of the same width."""

    safetensors: str
    storage: str  # torch's name for it in a pickle.
    name: str
    held_as: str


NUMBERS = (
    Number("F32", "FloatStorage", "float32", "<u4"),
    Number("BF16", "BFloat16Storage", "bfloat16", "<u2"),
    Number("F16", "HalfStorage", "float16", "<u2"),
)


class Weights(Protocol):
    """Whole tensors, by their names in `Architecture.weight_shapes`."""

    def number(self, name: str) -> Number: ...
    def read(self, name: str) -> Array: ...
