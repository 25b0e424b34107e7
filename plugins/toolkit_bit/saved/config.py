"""`final/config.json`: what it takes, beside the weights, to rebuild the model and its gate."""

from pathlib import Path
from typing import Self

from toolkit import UserError, read_versioned, write_versioned
from toolkit_bit.settings import Architecture, Limits

FORMAT_VERSION = 1  # Also covers the byte framing and the two position encodings.
MODEL_TYPE = "bit-transformer"
CONFIG_FILE = "config.json"


class Config(Limits, Architecture):
    def write(self, folder: Path) -> None:
        content = {"model_type": MODEL_TYPE, **self.model_dump()}
        write_versioned(folder / CONFIG_FILE, FORMAT_VERSION, content)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / CONFIG_FILE
        if not path.is_file() or MODEL_TYPE.encode() not in path.read_bytes():
            raise UserError(
                f"{folder} holds no finished BitTransformer.",
                "Give the folder of a bit-transformer run that has completed, or its final/.",
                code="model",
            )
        with read_versioned(path, FORMAT_VERSION) as content:
            return cls.model_validate(content)
