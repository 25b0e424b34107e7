"""The interface between a preference tune, which scores answers, and its loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

Tensor: TypeAlias = Any  # torch's. The driver imports this module, and no framework.


@dataclass(frozen=True)
class Answers:
    """B samples with A answers each: a chosen and then a rejected one, or one that is rated.

    Attributes:
        token_log_probs: [B, A, S], the model's, in fp32. They are 0 past an answer's end.
        lengths: [B, A], the tokens in each answer.
        is_good: [B, A], whether it was chosen, or rated as good.
        reference: [B, A], `log_probs` under the model that the run started from, if it is needed.
        kl: The step's estimate of the KL divergence from that model, if it is needed.
    """

    token_log_probs: Tensor
    lengths: Tensor
    is_good: Tensor
    reference: Tensor = None
    kl: float = 0.0

    @property
    def log_probs(self) -> Tensor:
        """[B, A], of each whole answer."""
        return self.token_log_probs.sum(dim=-1)


class Objective(ABC):
    """A preference loss, for a recipe that extends `lora-dpo` or `lora-kto`."""

    needs_reference = True
    """If not, the run keeps no reference and makes no pass for it."""
    needs_kl = False
    """Whether to estimate the KL divergence before each step, as KTO does. It needs a reference."""

    @abstractmethod
    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Each sample's loss [B], and each answer's reward [B, A], which is only reported.

        A step minimizes the mean over all of its samples. They arrive in any grouping, so one
        sample's loss must not depend on the others.
        """
