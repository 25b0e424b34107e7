"""A folder of weights, of whichever kind: what model it holds, and where its tokenizer is."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from toolkit import Checkpoint, RunFolder, UserError, installed_families
from toolkit_megatron.families.architecture import Architecture
from toolkit_megatron.families.config import Unsupported, read_config, title
from toolkit_megatron.weights.hugging_face import SafetensorsWeights, locate_weights
from toolkit_megatron.weights.megatron import TRACKER, Iteration, MegatronWeights, is_megatron
from toolkit_megatron.weights.megatron_arguments import Impossible, Incomplete, read_arguments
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
            try:
                return Architecture.model_validate(known).model_dump()
            except ValidationError as error:
                raise self._impossible(error.errors()[0]["loc"][0]) from None
        if (self.home / "config.json").is_file():
            return config_values(self.home / "config.json", str(self.home))
        try:
            return read_arguments(Iteration.find(self.folder).arguments())
        except Impossible as error:
            raise self._impossible(error.args[0]) from None
        except Incomplete:
            message = f"{self.folder} was converted by MindSpeed, which omits the rotary settings."
            fix = "Put the model's Hugging Face config.json beside the tracker file."
            raise UserError(message, fix, code="load") from None
        except Unsupported as reason:
            then = "Convert it with Megatron's tools. To train any transformers model on your text:"
            raise _unsupported(str(self.folder), reason, then, "CONVERTED") from None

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


def config_values(path: Path, name: str) -> dict[str, Any]:
    """`name` is the model's, as the user would give it."""
    try:
        return read_config(json.loads(path.read_bytes())).model_dump()
    except Unsupported as reason:
        then = "To train any transformers model on your text:"
        raise _unsupported(name, reason, then, name) from None
    except (ValueError, OSError, AttributeError, TypeError, KeyError, ArithmeticError) as error:
        reason_text = " ".join(str(error).split()[:30])
        if isinstance(error, ValidationError):
            reason_text = f"it gives no valid {error.errors()[0]['loc'][0]}"
        message = f"{path} is not a model's config: {reason_text}."
        raise UserError(message, "Restore the file that transformers saved.", code="load") from None


def _unsupported(name: str, reason: Unsupported, then: str, model_name: str) -> UserError:
    known = ", ".join(map(title, installed_families().values()))
    other = ["toolkit", "recipe", "qwen-lora-sft", "--model-name", model_name, "--lora-r", "0"]
    fix = f"It has these dense families: {known}. {then}\n{shlex.join(other)} --train-file TEXT"
    message = f"The pretraining engine does not implement {name}: {reason}."
    return UserError(message, fix, code="load")
