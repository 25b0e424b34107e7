"""The rows of the embedding and the head: new tokens' rows, and rows that were never trained."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AddedToken

from toolkit import Finding, UserError
from toolkit.data import safetensors_files
from toolkit_sft.planning.inspection import TokenRow, Vocabulary

# Tokens that pretraining never saw get the same gradient, and end as copies of each other. In
# SmolLM2 their cosine is above 0.9995, and instruction tuning takes it to 0.993.
_TWINS = 0.998
# Of the median norm. An input row that gets no gradient at all decays to zero instead.
_SMALL_INPUT, _SMALL_OUTPUT = 0.01, 0.4
_SAMPLE = 4096


def add_tokens(tokenizer: Any, tokens: Iterable[str], inherited: Iterable[int]) -> Vocabulary:
    """Adds those that are not one token yet. `inherited` are ids that are trained already."""
    encode = partial(tokenizer.encode, add_special_tokens=False)
    rows = {at: TokenRow(id=at) for at in inherited}
    for token in tokens:
        pieces = encode(token)
        if len(pieces) == 1 and tokenizer.decode(pieces).strip() == token.strip():
            half = len(token) // 2
            at, pieces = pieces[0], encode(token[:half]) + encode(token[half:])
            rows.setdefault(at, TokenRow(id=at, pieces=pieces))
            continue
        is_markup = token in str(tokenizer.chat_template)  # Decoding may skip a special token.
        tokenizer.add_tokens([AddedToken(token, special=is_markup, normalized=False)])
        if len(ids := encode(token)) != 1:
            message = f"--add-tokens: the tokenizer cannot make one token of {token!r}."
            raise UserError(message, "Leave that one out.", code="model")
        rows.setdefault(ids[0], TokenRow(id=ids[0], pieces=pieces, is_new=True))
    return Vocabulary(
        size=len(tokenizer), rows=[*rows.values()], added=[*tokenizer.added_tokens_decoder]
    )


def grow(base: Any, size: int) -> range:
    """Gives the tables at least `size` rows, each the mean of the others. Returns the new rows."""
    new = range(len(base.get_input_embeddings().weight), size)
    if new:
        base.resize_token_embeddings(size, mean_resizing=False)
        head = base.get_output_embeddings()
        for table in (base.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)):
            if table is not None:
                table.data[new.start :] = table.data[: new.start].mean(dim=0, dtype=torch.float32)
    return new


def tables(base: Any) -> dict[str, Any]:
    """The embedding by its name, and the head if it has a weight of its own."""
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    wanted = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: module for name, module in base.named_modules() if module in wanted}


@torch.no_grad()
def initialise(base: Any, vocabulary: Vocabulary) -> None:
    """A new or untrained token starts as the mean of the tokens that spell it."""
    weights = [module.weight for module in tables(base).values()]
    spelled = [row for row in vocabulary.rows if row.pieces]
    blank = untrained(weights, [row.id for row in spelled], vocabulary) if spelled else ()
    for row in spelled:
        if row.is_new or row.id in blank:
            for weight in weights:
                weight[row.id] = weight[row.pieces].mean(dim=0, dtype=torch.float32)


@torch.no_grad()
def untrained(weights: list[Any], ids: Collection[int], vocabulary: Vocabulary) -> set[int]:
    """Which of `ids` have a row that is tiny, or copies the mean or another unusual token's row.

    `weights` are the embedding and then the head, or one table that is both.
    """
    found = set()
    for at, weight in enumerate(weights):
        count = len(weight)
        unusual = sorted({*vocabulary.added, *range(vocabulary.size, count), *ids})
        unusual = [index for index in unusual if index < count]
        sample = weight[:: max(1, count // _SAMPLE)].float()
        rows = torch.cat([weight[unusual].float(), sample.mean(dim=0, keepdim=True)])
        share = _SMALL_OUTPUT if at == len(weights) - 1 else _SMALL_INPUT
        least, units = share * sample.norm(dim=1).median(), F.normalize(rows)
        for place, index in enumerate(unusual):
            if index in ids:
                is_twin = (units @ units[place] > _TWINS).sum() > 1
                found |= {index} if is_twin or rows[place].norm() < least else set()
    return found


def untrained_findings(weights: list[Any], vocabulary: Vocabulary) -> Iterator[Finding]:
    blank = untrained(weights, vocabulary.unchecked, vocabulary)
    if names := [token for at, token in vocabulary.unchecked.items() if at in blank]:
        message = (
            f"The data has {', '.join(names)} in its answers, and the model's embeddings for that "
            "look untrained. An adapter leaves them frozen, so the model may never write it."
        )
        fix = f"To train those rows too, pass --add-tokens {shlex.join(names)}"
        yield Finding("warning", "untrained-token", message, fix)


def stored_tables(folder: Path, rows: int, width: int) -> list[Tensor]:
    """The embedding and the head, mapped from a model's files. The head's name sorts last."""
    found = {}
    for path in safetensors_files(folder):
        with safe_open(path, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if file.get_slice(key).get_shape() == [rows, width]:
                    found[key] = file.get_tensor(key)
    return [found[key] for key in sorted(found, key=lambda key: "head" in key or "out" in key)]


def plain(layer: Any) -> Any:
    """The embedding or the head inside peft's wrapper, if it has one."""
    if isinstance(layer, ModulesToSaveWrapper):
        return layer.modules_to_save[layer.active_adapters[0]]
    return layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer


def trained_rows(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The ids [K] and the values [K, H] that stand in for some of the layer's frozen rows."""
    if not isinstance(layer, TrainableTokensWrapper) or layer.token_adapter.disable_adapters:
        return None
    values = layer.token_adapter.trainable_tokens_delta[layer.active_adapters[0]]
    ids = layer.token_ids = torch.as_tensor(layer.token_ids, device=values.device)
    return ids, values


def without_table_copies(model: nn.Module) -> None:
    """peft's own forward copies the whole table, and computes its whole gradient, in each pass."""
    for layer in _wrappers(model):
        ids = layer.token_adapter.token_indices[layer.active_adapters[0]]
        layer.token_ids = torch.tensor(ids, device="cpu")
        is_head = isinstance(plain(layer), nn.Linear)
        layer.token_adapter.forward = partial(_logits if is_head else _look_up, layer)


def _wrappers(model: nn.Module) -> Iterator[Any]:
    return (module for module in model.modules() if isinstance(module, TrainableTokensWrapper))


def _look_up(layer: Any, tokens: Tensor) -> Tensor:
    frozen = plain(layer)(tokens)
    if not (rows := trained_rows(layer)):
        return frozen
    hits = tokens[..., None] == rows[0]  # [..., K]
    own = hits.to(frozen.dtype) @ rows[1].to(frozen.dtype)
    own = own * getattr(plain(layer), "embed_scale", 1)
    return own.to(frozen.dtype).where(hits.any(dim=-1, keepdim=True), frozen)


def _logits(layer: Any, hidden: Tensor) -> Tensor:
    head = plain(layer)
    frozen = head(hidden)
    if not (rows := trained_rows(layer)):
        return frozen
    bias = None if head.bias is None else head.bias[rows[0]]
    own = F.linear(hidden, rows[1].to(head.weight.dtype), bias)
    return frozen.index_copy(-1, rows[0], own.to(frozen.dtype))
