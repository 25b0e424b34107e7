"""The model that a preference tune started from, and the log-probabilities that it has given."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit import Run, UserError
from toolkit_sft.data.store import Split
from toolkit_sft.saved.kinds import LAST_CHECKPOINT

KEY = "reference"  # In a checkpoint.
_CHANGES_THE_MODEL = (
    "precision",
    "load_in_4bit",
    "lora_alpha",
    "use_rslora",
    "attn_implementation",
)


class Reference:
    """It is the model in training, with the first values of the trained weights swapped in."""

    def __init__(self, run: Run[Any], trained: Mapping[str, Tensor], train: Split, dev: Split):
        self._trained = trained
        self._weights = {name: weight.detach().clone() for name, weight in trained.items()}
        self._log_probs = np.ones((len(train) + len(dev), train.answer_count), np.float32)
        self._train_count = len(train)
        # An evaluation may have another device and precision, so it computes its own.
        is_evaluation = LAST_CHECKPOINT in run.prepared
        self._data = f"log_probs-{None if is_evaluation else _identity(run)}"
        if is_evaluation and not run.resume:
            if not (checkpoint := run.prepared[LAST_CHECKPOINT]):
                message = "A preference tune's reference is in its checkpoints, and there are none."
                raise UserError(message, "Copy the whole run folder.")
            self.load(Path(checkpoint))

    def log_probs(self, training: bool) -> NDArray[np.float32]:
        """[samples, answers] of a split, the same on every rank. A 1 is not yet computed."""
        count = self._train_count
        return self._log_probs[:count] if training else self._log_probs[count:]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The live weights wait in a copy, which takes the memory that gradients do later."""
        live, first = (_shards(weights) for weights in (self._trained, self._weights))
        now = torch._foreach_mul(live, 1)
        torch._foreach_copy_(live, first)
        try:
            yield
        finally:
            torch._foreach_copy_(live, now)

    def state(self) -> dict[str, Any]:
        return {"weights": self._weights, self._data: torch.from_numpy(self._log_probs)}

    def load(self, checkpoint: Path) -> None:
        """Log-probabilities of other data, or of another setup of the model, are left out."""
        stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        state = self.state()
        if f"{KEY}.{self._data}" not in stored:
            del state[self._data]
        dcp.load({KEY: state}, checkpoint_id=checkpoint)


def _identity(run: Run[Any]) -> str:
    """A digest of all that the log-probabilities depend on, and that a resume can change."""
    model = run.prepared.get("input_digests", {}).get("model_name")
    values = [getattr(run.settings, name) for name in _CHANGES_THE_MODEL]
    text = json.dumps([run.prepared.get("data_fingerprint"), model, *values])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _shards(weights: Mapping[str, Tensor]) -> list[Tensor]:
    return [(w.to_local() if isinstance(w, DTensor) else w).detach() for w in weights.values()]
