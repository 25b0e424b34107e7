"""ORPO (Hong et al., 2024): cross-entropy on the chosen answer, and a penalty on the odds ratio."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from toolkit import Answers, Objective


@dataclass
class Orpo(Objective):
    beta: float
    needs_reference = False

    def score(self, answers: Answers) -> tuple[Tensor, Tensor]:
        means = answers.log_probs / answers.lengths  # [pairs, 2]: chosen, then rejected.
        log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()
        penalty = -F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        return -means[:, 0] + self.beta * penalty, self.beta * means
