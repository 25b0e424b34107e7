"""Puts a model on the fast path, once a trial on that very model has shown that it may be."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit import Finding
from toolkit_sft.engine.fast.decoder import FastDecoder
from toolkit_sft.engine.packing import Example, Packing
from toolkit_sft.engine.scoring import Scorer

_LIBRARIES = ("transformers.", "peft.", "torch.", "bitsandbytes.")
# Of the hidden states' size. Rounding over many layers stays well below, and a wrong model above.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def alteration(decoder: Any) -> str | None:
    """What a plugin or the model's own code has done, which the fast path would pass over."""
    for name, module in decoder.named_modules():
        kind = type(module)
        if not kind.__module__.startswith(_LIBRARIES):
            return f"{name or 'the decoder'} is a {kind.__name__}, of the model's or a plugin's own"
        called_as_ever = module is decoder.embed_tokens
        if not called_as_ever and _is_hooked(module):
            return f"{name or 'the decoder'} has a hook"
    return None


def speed_up(
    scorer: Scorer, device: torch.device, compiled: bool, agreed: Callable[[bool], bool]
) -> list[Finding]:
    """`agreed` is true only where it was given True on every worker."""
    draw, words = np.random.default_rng(0), len(scorer.model.get_input_embeddings().weight)
    first, other, second = ((draw.integers(0, words, n), np.arange(n) > 0) for n in (5, 5, 8))

    def hidden(*examples: Example) -> Tensor:
        with torch.no_grad():
            return scorer.eval()(Packing(examples, device), "hidden").float()

    plain = hidden(first, second)
    scorer.fast = fast = FastDecoder(scorer.model.get_decoder())
    try:
        packed, beside_another = hidden(first, second), hidden(other, second)
        same = bool((packed - plain).norm() <= _TOLERANCE[scorer.dtype] * plain.norm())
        sealed = torch.equal(packed[-len(second[0]) + 1 :], beside_another[-len(second[0]) + 1 :])
    except (AttributeError, TypeError, RuntimeError):  # The layers are not as we know them.
        same = sealed = False
    if not agreed(same and sealed):
        scorer.fast = None
        return [stepping_aside("in a trial, it did not give what the model's own code gives")]
    if compiled:
        try:
            fast.compile(device, scorer.dtype)
        except torch._dynamo.exc.TorchDynamoException as error:
            message = f"torch.compile failed, so the run is not compiled: {error}".splitlines()[0]
            return [Finding("warning", "compile", message, "Check the compiler's installation.")]
    return []


def stepping_aside(reason: str) -> Finding:
    fix = "transformers' own forward pass is used. --no-fast-path asks for that."
    return Finding("warning", "plain-path", f"The fast path steps aside: {reason}.", fix)


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks
    return any((*hooks, module._backward_hooks, module._backward_pre_hooks)) or (
        "forward" in vars(module)
    )
