"""Samples bytes from a model, one bit at a time, with a KV cache."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from toolkit_bit.data.bits import FRAME, encode
from toolkit_bit.data.telemetry import Sample
from toolkit_bit.engine.model import BitTransformer


class Sampler:
    """Samples `count` continuations of `prompt`, without touching torch's RNG state."""

    def __init__(
        self,
        model: BitTransformer,
        prompt: bytes = b"",
        count: int = 1,
        seed: int = 0,
        temperature: float = 1.0,
    ) -> None:
        self._model, self._temperature = model, temperature
        self._random = np.random.default_rng(seed)
        bits = torch.from_numpy(encode(np.frombuffer(prompt, np.uint8)))
        self._stream = self._draw(bits.to(model.head.weight.device, torch.long).expand(count, -1))

    @torch.no_grad()
    def take(self, size: int) -> Sample:
        """The next `size` bytes of each continuation."""
        bits, odds = zip(*islice(self._stream, size * FRAME), strict=True)
        return Sample(
            torch.stack(bits, dim=1).to("cpu", torch.uint8).numpy(),
            torch.stack(odds, dim=1).to("cpu", torch.float64).numpy(),
        )

    def _draw(self, context: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each bit [count], with the log-odds of a 1 that the model gave."""
        room = self._model.shape.seq_length // FRAME * FRAME
        cache = self._model.new_cache()
        while True:
            if context.shape[1] >= room:
                # Restart from the later half of the context. Every training window had a position
                # 0, which a sliding cache would lose.
                context = context[:, -(room // FRAME // 2) * FRAME :]
                cache = self._model.new_cache()
            # A 1 where the log-odds exceed logistic noise: exact at every temperature, even 0.
            noise = self._temperature * self._random.logistic(size=(FRAME, len(context)))
            for threshold in torch.from_numpy(noise).to(context.device):
                logits = self._model.predict(context, cache)
                odds = logits[:, 1] - logits[:, 0]
                bit = odds > threshold
                context = torch.cat([context, bit[:, None]], dim=1)
                yield bit, odds
