"""A micro-batch: its examples end to end, T tokens in all, with no padding between them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]  # Its ids, and which are supervised.
_GPU_MULTIPLE = 128  # cuDNN builds a plan for each length that it meets, and keeps it.


class Packing:
    def __init__(self, examples: Sequence[Example], device: torch.device, most: int = 0) -> None:
        """On a GPU a lone example is padded at its end, to at most `most` tokens."""
        self.on_cpu, self.tokens = device.type == "cpu", sum(len(ids) for ids, _ in examples)
        if len(examples) == 1 and not self.on_cpu:  # Pad once here, not in every layer.
            ids, learnt = examples[0]
            rest = (0, min(-len(ids) % _GPU_MULTIPLE, max(0, most - len(ids))))
            examples = [(np.pad(ids, rest), np.pad(learnt, rest))]
        ids, supervised = (np.concatenate(column) for column in zip(*examples, strict=True))
        self.lengths = [len(tokens) for tokens, _ in examples]
        self.scored_counts = [int(learnt.sum()) for _, learnt in examples]
        targets = np.flatnonzero(supervised)  # Never an example's first token: that is prompt.
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        rows = np.repeat(np.arange(len(examples)), self.lengths)

        def sent(array: NDArray[np.int64]) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.ids, self.positions = sent(ids), sent(positions)
        self.scored, self.labels = sent(targets - 1), sent(ids[targets])
        """The positions whose next token is supervised, and those next tokens."""
        self._rows = sent(rows)

    def padded(self, x: Tensor, multiple: int = 1) -> Tensor:
        """[T, ...] to [B, S, ...].

        Padding is on the right, where no causal layer sees it, recurrent ones included. So its id
        does not matter, no mask is needed, and attention keeps its fastest kernel.
        """
        shape = len(self.lengths), math.ceil(max(self.lengths) / multiple) * multiple
        blank = x.new_zeros(math.prod(shape), *x.shape[1:])
        return blank.index_copy_(0, self._places(shape[1]), x).unflatten(0, shape)

    def unpadded(self, x: Tensor, scored: bool = False) -> Tensor:
        """[B, S, ...] to [T, ...], or to the supervised positions only."""
        places = self._places(x.shape[1])
        return x.flatten(0, 1).index_select(0, places[self.scored] if scored else places)

    def apart(self, mix: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call the causal `mix` ([B, S, ...] in and out) so that examples do not see each other."""
        if len(self.lengths) == 1:
            return mix(*(x[None] for x in tensors)).squeeze(0)
        if not self.on_cpu:  # One padded batch: a GPU would idle between per-example kernels.
            return self.unpadded(mix(*(self.padded(x, _GPU_MULTIPLE) for x in tensors)))
        examples = zip(*(x.split(self.lengths) for x in tensors), strict=True)
        return torch.cat([mix(*(x[None] for x in example)).squeeze(0) for example in examples])

    def _places(self, length: int) -> Tensor:
        return self.positions.add(self._rows, alpha=length)
