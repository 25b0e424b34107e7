"""AdamW with its state sharded over the data-parallel workers.

Each worker sums the gradients of one shard of every weight, updates that shard, and gathers the
others'. A shard is a contiguous slice of the flattened weight, which is padded to divide evenly.
"""

import math
from collections.abc import Mapping

import numpy as np
from mindspore import Parameter, Tensor, ops

from toolkit import Settings
from toolkit_megatron.engines.mindspore.collectives import Group

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedAdamW:
    def __init__(self, weights: Mapping[str, Parameter], group: Group, settings: Settings) -> None:
        self._weights, self._group, self._settings = weights, group, settings
        self._gradients: dict[str, Tensor] = {}
        self._moments = {
            (name, moment): ops.zeros(math.ceil(weight.size / group.size))
            for name, weight in weights.items()
            for moment in MOMENTS
        }

    def receive(self, name: str, gradient: Tensor) -> None:
        """Keep this worker's shard of the sum of every worker's `gradient`."""
        self._gradients[name] = self._group.reduce_scatter(self._flatten(gradient))

    def squared_norms(self) -> dict[str, float]:
        """The squared norm of this rank's shard of each gradient."""
        sums = ops.stack([ops.sum(ops.square(grad)) for grad in self._gradients.values()])
        return dict(zip(self._gradients, sums.asnumpy().astype(np.float64), strict=True))

    def scale(self, factor: float) -> None:
        for name, gradient in self._gradients.items():
            self._gradients[name] = gradient * factor

    def update(self, step: int, learning_rate: float) -> None:
        """`step` counts from 1."""
        settings = self._settings
        beta1, beta2 = settings.adam_beta1, settings.adam_beta2
        for name, weight in self._weights.items():
            grad = self._gradients.pop(name)
            mean = self._average(name, "exp_avg", grad, beta1)
            power = self._average(name, "exp_avg_sq", grad * grad, beta2)
            spread = ops.sqrt(power) * (1 - beta2**step) ** -0.5 + settings.adam_eps
            shard = self._shard(weight)
            change = mean / spread * (learning_rate / (1 - beta1**step))
            if weight.ndim > 1:
                # Not shard × (1 - rate × decay): at a rate of 1e-6, fp32 rounds that factor badly.
                change = change + shard * (learning_rate * settings.weight_decay)
            weight.copy_(self._unshard(shard - change, weight))

    def moment(self, name: str, moment: str) -> Tensor:
        """An Adam moment, gathered into its weight's shape. Every rank must call this."""
        return self._unshard(self._moments[name, moment], self._weights[name])

    def set_moment(self, name: str, moment: str, values: Tensor) -> None:
        # A copy: a view would keep the other workers' shards in memory.
        self._moments[name, moment] = self._shard(values).copy()

    def _average(self, name: str, moment: str, value: Tensor, beta: float) -> Tensor:
        self._moments[name, moment] = self._moments[name, moment] * beta + value * (1 - beta)
        return self._moments[name, moment]

    def _flatten(self, x: Tensor) -> Tensor:
        flat, padding = x.reshape(-1), -x.size % self._group.size
        return ops.cat([flat, ops.zeros(padding)]) if padding else flat

    def _shard(self, x: Tensor) -> Tensor:
        return self._group.part(self._flatten(x))

    def _unshard(self, shard: Tensor, like: Tensor) -> Tensor:
        flat = self._group.all_gather(shard)
        if flat.size > like.size:
            flat = flat[: like.size].copy()  # The CPU's copy_ refuses a view of a larger tensor.
        return flat.reshape(like.shape)
