"""The built-in preference losses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit import Answers, Objective
from toolkit_sft.settings import DpoSettings, KtoSettings, SftSettings


@dataclass
class Dpo(Objective):
    """Rafailov et al., 2023."""

    beta: float

    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        rewards = self.beta * (answers.log_probs - answers.reference)
        return -F.logsigmoid(_margin(rewards)), rewards


@dataclass
class Ipo(Objective):
    """Azar et al., 2023. As in TRL, the log-ratios are means over an answer's tokens."""

    beta: float

    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        ratios = answers.log_probs - answers.reference
        return (_margin(ratios / answers.lengths) - 1 / (2 * self.beta)) ** 2, self.beta * ratios


@dataclass
class SimPo(Objective):
    """Meng et al., 2024."""

    beta: float
    gamma: float
    needs_reference = False

    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        rewards = self.beta * answers.log_probs / answers.lengths
        return -F.logsigmoid(_margin(rewards) - self.gamma), rewards


@dataclass
class Kto(Objective):
    """Ethayarajh et al., 2024."""

    beta: float
    good_weight: float
    bad_weight: float
    needs_kl = True

    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        rewards = self.beta * (answers.log_probs - answers.reference)
        gains = rewards - self.beta * answers.kl
        good, bad = self.good_weight * (-gains).sigmoid(), self.bad_weight * gains.sigmoid()
        return torch.where(answers.is_good, good, bad)[:, 0], rewards


def objective_of(settings: SftSettings) -> Objective | None:
    """None for a `loss_type` that a derived recipe has added."""
    if isinstance(settings, KtoSettings) and settings.loss_type == "kto":
        return Kto(settings.beta, settings.desirable_weight, settings.undesirable_weight)
    if not isinstance(settings, DpoSettings):
        return None
    beta = settings.beta
    known = {"sigmoid": Dpo(beta), "ipo": Ipo(beta), "simpo": SimPo(beta, settings.simpo_gamma)}
    return known.get(settings.loss_type)


def _margin(scores: Tensor) -> Tensor:
    return scores[:, 0] - scores[:, 1]
