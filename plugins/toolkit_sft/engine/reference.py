"""The model that a preference tune started from, and the log-probabilities that it has given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit_sft.data.store import Split

KEY = "reference"  # In a checkpoint.


class Reference:
    """It is the model in training, with the first values of the trained weights swapped in."""

    def __init__(
        self, trained: Mapping[str, Tensor], splits: Mapping[str, Split], fingerprint: str
    ) -> None:
        self._trained, self._fingerprint = trained, fingerprint
        self._weights = {name: weight.detach().clone() for name, weight in trained.items()}
        self.log_probs = {
            name: torch.ones(len(split), split.answer_count, device="cpu")
            for name, split in splits.items()
        }
        """By split, [samples, answers], the same on every rank. A 1 is not yet computed."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        live, first = (_shards(weights) for weights in (self._trained, self._weights))
        now = [weight.clone() for weight in live]
        torch._foreach_copy_(live, first)
        try:
            yield
        finally:
            torch._foreach_copy_(live, now)

    def state(self) -> dict[str, Any]:
        return {"weights": self._weights, self._fingerprint: self.log_probs}

    def load(self, checkpoint: Path) -> None:
        """Log-probabilities of other data than this run's are left out."""
        stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        state = self.state()
        if f"{KEY}.{self._fingerprint}.train" not in stored:
            del state[self._fingerprint]
        dcp.load({KEY: state}, checkpoint_id=checkpoint)


def _shards(weights: Mapping[str, Tensor]) -> list[Tensor]:
    return [(w.to_local() if isinstance(w, DTensor) else w).detach() for w in weights.values()]
