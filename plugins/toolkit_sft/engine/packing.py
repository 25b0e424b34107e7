"""A micro-batch: its examples end to end, T tokens in all, with no padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]  # Its ids, and which are supervised.


class Packing:
    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        ids, supervised = (np.concatenate(column) for column in zip(*examples, strict=True))
        self.lengths = [len(tokens) for tokens, _ in examples]
        self.scored_counts = [int(learnt.sum()) for _, learnt in examples]
        # A GPU would sit idle between one example's small kernels and the next's.
        self.one_by_one = device.type == "cpu"
        targets = np.flatnonzero(supervised)  # Never an example's first, which is the prompt's.
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        rows = np.repeat(np.arange(len(examples)), self.lengths)

        def sent(array: NDArray[np.int64]) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.ids, self.positions = sent(ids), sent(positions)
        self.scored, self.labels = sent(targets - 1), sent(ids[targets])
        """The places whose next token is supervised, and those tokens."""
        self.in_padded = sent(rows * max(self.lengths) + positions)

    def padded(self, x: Tensor) -> Tensor:
        """[T, ...] to [B, S, ...].

        Padding is on the right, where no causal layer sees it, recurrent ones included. So its id
        does not matter, no mask is needed, and attention keeps its fastest kernel.
        """
        return pad_sequence(list(x.split(self.lengths)), batch_first=True)

    def apart(self, mix: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call the causal `mix`, which takes and gives [B, S, ...], on each example alone."""
        if len(self.lengths) == 1:
            return mix(*(x[None] for x in tensors)).squeeze(0)
        if not self.one_by_one:
            return mix(*map(self.padded, tensors)).flatten(0, 1)[self.in_padded]
        examples = zip(*(x.split(self.lengths) for x in tensors), strict=True)
        return torch.cat([mix(*(x[None] for x in example)).squeeze(0) for example in examples])
