"""A folder of weights, of whichever kind: what model it holds, and where its tokenizer is."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from toolkit import Checkpoint, RunFolder, UserError
from toolkit_megatron.weights.architecture import Architecture, values_from_config
from toolkit_megatron.weights.hugging_face import SafetensorsWeights, locate_weights
from toolkit_megatron.weights.megatron import TRACKER, Iteration, MegatronWeights, is_megatron
from toolkit_megatron.weights.tensors import Weights

TOKENIZER_FOLDER = RunFolder(Path()).prepared / "tokenizer"  # Inside a run folder.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class WeightsFolder:
    folder: Path
    kind: Literal["hf", "megatron", "torch"]

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """A run folder stands for its `final/`, or else for its last checkpoint."""
        if (run := RunFolder(path)).has_run:
            saved = run.checkpoints()
            path = run.final if run.final.is_dir() or not saved else saved[-1].path
        if is_megatron(path):
            return cls(path.absolute(), "megatron")
        if Checkpoint.at(path):
            return cls(path.absolute(), "torch" if (path / ".metadata").is_file() else "hf")
        return cls(path.absolute(), "hf") if (path / "config.json").is_file() else None

    @property
    def home(self) -> Path:
        """Where the config and tokenizer are. For a Megatron iteration, the parent folder."""
        above = self.kind == "megatron" and not (self.folder / TRACKER).is_file()
        return self.folder.parent if above else self.folder

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The toolkit checkpoint that this folder is, from any engine, or None."""
        return Checkpoint.at(self.home)

    @property
    def tokenizer(self) -> Path | None:
        places = [self.home]
        if self.checkpoint:
            places.append(self.home.parent.parent / TOKENIZER_FOLDER)
        return next((p for p in places if any((p / f).exists() for f in _TOKENIZER_FILES)), None)

    def architecture(self) -> dict[str, Any]:
        """The model's `Architecture` values. A converted MindSpeed checkpoint may omit them."""
        if checkpoint := self.checkpoint:
            known = checkpoint.settings
            if "num_query_groups" not in known:
                raise UserError(f"{self.folder} is another recipe's checkpoint.", code="load")
        elif (self.home / "config.json").is_file():
            return read_config(self.home / "config.json")
        else:
            known = Iteration.find(self.folder).arguments()
            known = {
                **known,
                "vocab_size": known.get("vocab_size") or known.get("padded_vocab_size"),
            }
        values, kinds = {}, Architecture.__annotations__
        for name in Architecture.model_fields:
            if known.get(name) is not None:
                try:
                    values[name] = TypeAdapter(kinds[name]).validate_python(known[name])
                except ValidationError:
                    raise self._impossible(name) from None
        return values

    def model(self, defaults: Mapping[str, Any]) -> Architecture:
        try:
            return Architecture.model_validate({**defaults, **self.architecture()})
        except ValidationError as error:
            raise self._impossible(error.errors()[0]["loc"][0]) from None

    def _impossible(self, name: object) -> UserError:
        message = f"{self.folder} has an impossible {name}."
        return UserError(message, "Put a Hugging Face config.json there.", code="load")

    def open(self, model: Architecture) -> Weights:
        """Checks that every tensor is there. A torch checkpoint is opened by the torch engine."""
        if self.kind == "megatron":
            return MegatronWeights(Iteration.find(self.folder), model)
        return SafetensorsWeights(locate_weights(self.folder, model))


def read_config(path: Path) -> dict[str, Any]:
    try:
        return values_from_config(json.loads(path.read_bytes()))
    except (ValueError, OSError, AttributeError) as error:
        reason = " ".join(str(error).split()[:30])
        message = f"{path} is not that of a Gemma2 model we can train: {reason}."
        raise UserError(message, "Give a Gemma2 model.", code="load") from None
