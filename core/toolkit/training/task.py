"""The interface between the loop, which schedules the work, and a task, which does the maths."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.support.findings import Finding

MicroBatches = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Worker:
    """One process of a run.

    Attributes:
        rank: Its number among all workers, from 0.
        world_size: The workers on all nodes.
        local_rank: Its number on its node.
        device: Its own device, such as "cuda:3" or "cpu".
    """

    rank: int
    world_size: int
    local_rank: int
    device: str


@dataclass(frozen=True)
class Tally:
    """A worker's loss and counts for a batch. If several ranks share samples, only one counts them.

    Attributes:
        loss: Summed over the supervised tokens, in nats.
        targets: The count of supervised tokens.
        tokens: The count of input tokens, without padding.
    """

    loss: float = 0.0
    targets: int = 0
    tokens: int = 0


class Task(ABC):
    """The loop calls every method on every worker, in the same order.

    A sample is an integer whose meaning is the task's own. Every worker gets the same number of
    micro-batches, so when samples run short, some micro-batches are short or empty.
    For torch, subclass `toolkit.training.torch.TorchTask`, which implements most of this.
    """

    scales_loss = False
    """Whether the task implements fp16 loss scaling. If not, `--precision fp16` is refused."""

    @property
    @abstractmethod
    def data_rank(self) -> int:
        """This worker's data-parallel rank, below `data_parallel_size`."""

    @abstractmethod
    def train_samples(self, step: int) -> Sequence[int]:
        """The global batch of `step` (from 1). It must depend only on `step` and the seed."""

    def arrange_samples(self, samples: Sequence[int]) -> MicroBatches | None:
        """This rank's micro-batches of a step's samples, for a task that groups them by size.

        Each sample must go to one rank. With None, the loop deals them out in order.
        """
        return None

    def eval_samples(self) -> Sequence[int]:
        """The held-out samples. With none, the run is not evaluated."""
        return ()

    @abstractmethod
    def backward(self, step: int, micro_batches: MicroBatches) -> Tally:
        """Compute the gradients of the summed (not mean) loss, summed over all workers."""

    @abstractmethod
    def scale_gradients(self, factor: float) -> float:
        """Multiply the gradients by `factor` and then clip. Returns their norm before clipping."""

    @abstractmethod
    def update(self, learning_rate: float) -> None:
        """Take the optimizer step and clear the gradients."""

    @abstractmethod
    def evaluate(self, micro_batches: MicroBatches) -> Tally:
        """The loss on held-out samples, at most a global batch of them at a time."""

    def startup_findings(self) -> Sequence[Finding]:
        """What to tell the user before the first step, such as a kernel that failed its check."""
        return ()

    def review(self, step: int, loss: float) -> Sequence[Finding]:
        """Check each step, with the same result on every rank. An `error` saves and stops."""
        return ()

    def metrics(self, event: str, loss: float) -> Mapping[str, float]:
        """The task's own fields for a "metrics" or an "eval" event."""
        return {}

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that an exact resume needs. The loop makes the folder appear atomically."""

    def begin_background_save(self, folder: Path) -> Callable[[], None] | None:
        """Like `save`, but copy the state and return the slow part, for a thread to call.

        Training goes on meanwhile. On rank 0, the returned function must not end before every
        worker's files are written. None means that all is written already. If a subclass overrides
        `save` and not this too, the loop calls its `save`.
        """
        self.save(folder)
        return None

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the trained model as other tools read it. The folder becomes `final/`."""

    @abstractmethod
    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """All-gather `values`: one list per rank. It blocks until every worker has called it."""

    @abstractmethod
    def peak_memory_bytes(self) -> int:
        """The most memory that this worker has used on its device."""
