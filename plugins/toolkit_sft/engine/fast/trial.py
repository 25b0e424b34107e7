"""Enables the fast path, after checking on this very model that it matches the plain path."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from toolkit import UserError
from toolkit.training.torch import Tuner
from toolkit.training.torch.kernels import DeltaNet
from toolkit_sft.data.prefixes import Link, Node
from toolkit_sft.engine.branches import Branches
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Example, Packing
from toolkit_sft.engine.scoring import Scorer
from toolkit_sft.engine.vocabulary import plain

NAME = "the fast path"
_DEPTH_SLACK = 3  # Rounding grows through a few layers and back.


def unaltered(decoder: Any, tuner: Tuner) -> bool:
    """Whether the decoder is unmodified. The fast path would bypass changes inside its layers."""
    embedding = {*decoder.embed_tokens.modules()}  # It is called as it is.
    modules = decoder.named_modules(prefix="decoder")
    return tuner.unaltered(NAME, (pair for pair in modules if pair[1] not in embedding))


def speed_up(scorer: Scorer, tuner: Tuner, delta_net: DeltaNet | None) -> None:
    draw, words = np.random.default_rng(0), len(plain(scorer.model.get_input_embeddings()).weight)
    first, other, second = ((draw.integers(0, words, n), np.arange(n) > 0) for n in (5, 5, 8))
    decoder = scorer.model.get_decoder()
    fast = FastDecoder(decoder, delta_net)
    fast.tune(tuner)

    def hidden(path: FastDecoder | None, *examples: Example) -> Tensor:
        scorer.fast = path
        return scorer.eval()(Packing(examples, tuner.device), "hidden")

    def sealed(path: FastDecoder | None) -> tuple[Tensor, Tensor]:
        """Hidden states, and whether example 2's are bit-identical when example 1 changes."""
        with torch.no_grad():
            pair = [hidden(path, one, second)[-len(second[0]) + 1 :] for one in (first, other)]
        same = (pair[0] == pair[1]).all() | (path is None)
        return hidden(path, first, second), same

    passed = _agree(tuner, decoder, NAME, *(partial(sealed, path) for path in (None, fast)))
    scorer.fast = fast if passed else None
    if not passed and isinstance(scorer, FSDPModule):
        # Left in the middle of a pass, FSDP would reduce no gradient again.
        if not hasattr(scorer, "reset_iter_state"):  # Before torch 2.13.
            message = f"Under --fsdp, {NAME} failed its check: {tuner.trials[NAME]}."
            raise UserError(message, "Pass --no-fast-path.")
        scorer.reset_iter_state()
    scorer.zero_grad()


def share_prefixes(scorer: Scorer, tuner: Tuner) -> None:
    """Compares two sequences with a common prefix, apart and shared.

    The prefix's start is a trunk, and its end is in the pass of the two branches.
    """
    draw, words = np.random.default_rng(0), len(plain(scorer.model.get_input_embeddings()).weight)
    prefix = draw.integers(0, words, 9)
    ids = [np.append(prefix, draw.integers(0, words, count)) for count in (4, 7)]
    examples = [(each, np.arange(len(each)) > len(prefix)) for each in ids]
    leaves = [Node(len(prefix), len(each), sample=at) for at, each in enumerate(ids)]
    fork = Node(5, len(prefix), leaves)
    root = Node(0, fork.start, [fork])

    def apart() -> Tensor:
        return scorer.eval()(Packing(examples, tuner.device), "hidden")

    def shared() -> Tensor:
        given = (lambda sample: [examples[sample]]), tuner.device
        trunk = Branches([Link(root, None)], *given, is_trunk=True)
        scorer.eval()(trunk, "hidden")
        assert trunk.kept
        links = [Link(fork, root), *(Link(leaf, fork) for leaf in leaves)]
        return scorer(Branches(links, *given, trunk.kept), "hidden")

    decoder = scorer.model.get_decoder()
    scorer.shares_prefixes = _agree(tuner, decoder, "shared prefixes", apart, shared)
    scorer.zero_grad()


def _agree(tuner: Tuner, decoder: Any, name: str, *ways: Any) -> bool:
    # The first layer's gradients have passed through the others.
    layers = (layer for layer in decoder.layers if any(p.requires_grad for p in layer.parameters()))
    earliest = next(layers, decoder)
    with _adapters_astir(decoder), _few_layers(decoder, earliest):
        return tuner.passes(name, *ways, parameters=earliest.parameters(), slack=_DEPTH_SLACK)


def compile_layers(scorer: Scorer, tuner: Tuner) -> None:
    assert scorer.fast
    with _adapters_astir(scorer.model.get_decoder()), scorer.train().autocast(tuner.device):
        scorer.fast.compile(tuner)


@contextmanager
def _few_layers(decoder: Any, also: nn.Module) -> Iterator[None]:
    """Skips all but the first layer of each type, the last, and `also`.

    Through 30 real layers, bf16's rounding alone changes a gradient by up to 90%.
    """
    layers = [*decoder.layers]
    types = [*(getattr(decoder.config, "layer_types", None) or [None])]
    kept = {also, layers[-1], *(layers[types.index(kind)] for kind in types)}
    skipped = {layer: layer.forward for layer in layers if layer not in kept}
    for layer in skipped:
        layer.forward = lambda x, *_, **__: x
    try:
        yield
    finally:
        for layer, forward in skipped.items():
            layer.forward = forward


@contextmanager
def _adapters_astir(decoder: nn.Module) -> Iterator[None]:
    """Temporarily perturbs LoRA's B: it starts at zero, which would hide errors on the A side."""
    named = decoder.named_parameters()
    matrices = [p.detach() for name, p in named if ".lora_B." in name and p.ndim == 2]
    kept = [matrix.clone() for matrix in matrices]
    for matrix in matrices:
        shard = getattr(matrix, "_local_tensor", matrix)
        shard += 0.01 * torch.arange(shard.numel(), device=shard.device).sin().view_as(shard)
    try:
        yield
    finally:
        for matrix, before in zip(matrices, kept, strict=True):
            matrix.copy_(before)
