"""Finds the models that transformers lists as causal LMs, but that cannot be trained as one."""

import json
from collections.abc import Iterator
from typing import Any

from toolkit import Finding

# Such a model's loss falls quickly, as it learns to copy the next token from its input.
SEES_AHEAD = "lets each token see later tokens"
_BIDIRECTIONAL = {
    "is_decoder": (False,),
    "is_causal": (False,),
    "causal": (False,),
    "attn_type": ("bi",),
    "use_bidirectional_attention": (True, "all"),
}
_DRAFT = "needs more than text: it drafts from a larger model's hidden states"
# By `model_type`, what only a forward pass would show. `make families` checks these.
_UNFIT = {
    "cpmant": f"{SEES_AHEAD}: CPM-Ant takes its whole input as context",
    "gemma4_assistant": _DRAFT,
    "gemma4_unified_assistant": _DRAFT,
    "prophetnet": "has a loss of its own, over several tokens ahead",
    "reformer": "trains only on sequences of certain lengths",
}


def findings(base: Any, model_name: str) -> Iterator[Finding]:
    if reason := next(_reasons(base), None):
        fix = "Give a causal language model of text."
        yield Finding("error", "not-causal", f"{model_name} {reason}.", fix)


def _reasons(base: Any) -> Iterator[str]:
    config = base.config.get_text_config()
    kind, values = base.config.model_type, vars(config)
    if kind in _UNFIT:
        yield _UNFIT[kind]
    if kind == "xmod" and not config.default_language:
        yield "needs more than text: its config has no default_language"
    if kind == "doge" and config.is_moe:
        yield f"{SEES_AHEAD}: its routers mix the logits of different tokens"
    # GPT-NeoX's config has `is_decoder: false` too, but none of its layers reads that.
    heeded = any(vars(module).get("is_decoder") is False for module in base.modules())
    for name, bidirectional in _BIDIRECTIONAL.items():
        if values.get(name) in bidirectional and (heeded or name != "is_decoder"):
            yield f"{SEES_AHEAD}: its config has {name}: {json.dumps(values[name])}"
