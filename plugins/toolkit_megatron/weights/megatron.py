"""MindSpeed's checkpoints: Megatron's folders, names and tensor-parallel shards."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from toolkit import UserError
from toolkit_megatron.families.architecture import EMBEDDING, HEAD, Architecture
from toolkit_megatron.weights.tensors import Array, Number, Weights
from toolkit_megatron.weights.torch_files import Stored, Writer, read_file

TRACKER = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# For each Megatron module in a layer: our modules that it fuses, and its tensor-parallel axis.
_LAYER: dict[str, tuple[tuple[str, ...], int | None]] = {
    "input_layernorm": (("input_layernorm",), None),
    "self_attention.linear_qkv": (_QKV, 0),
    "self_attention.q_layernorm": (("self_attn.q_norm",), None),
    "self_attention.k_layernorm": (("self_attn.k_norm",), None),
    "self_attention.linear_proj": (("self_attn.o_proj",), 1),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": (("mlp.down_proj",), 1),
}
# The other norms, by `post_norm`.
_NORMS = {
    False: {"pre_mlp_layernorm": "post_attention_layernorm"},
    True: {
        "post_attn_norm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    },
}
# Transformer Engine's layers keep a norm in the projection that follows it.
_FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}
_NOT_WEIGHTS = ("_extra_state", "inv_freq")
_COMPARED_ROWS = 16


@dataclass(frozen=True)
class Iteration:
    """One iteration's folder in a Megatron checkpoint, and its parallel sizes."""

    folder: Path
    step: int
    tensor: int
    pipeline: int

    @classmethod
    def find(cls, path: Path) -> Self:
        """`path` is an iteration's folder, or holds the tracker that names one."""
        if (path / TRACKER).is_file():
            latest = (path / TRACKER).read_text(errors="replace").strip()
            if not re.fullmatch(r"[0-9]{1,18}|release", latest):
                fix = "Write the number of a complete iteration in it."
                raise UserError(f"{path / TRACKER} names no iteration.", fix, code="load")
            path /= latest if latest == "release" else folder_name(int(latest))
        found = (re.fullmatch(r"mp_rank_(\d+)(?:_(\d+))?", p.name) for p in path.glob("mp_rank_*"))
        ranks = [(int(match[1]), int(match[2] or 0)) for match in found if match]
        if not ranks:
            fix = "Megatron's torch format is read, and not its torch_dist."
            raise UserError(f"{path} has no mp_rank_* folders.", fix, code="load")
        tensor, pipeline = (max(column) + 1 for column in zip(*ranks, strict=True))
        return cls(path, int("0" + "".join(re.findall(r"\d", path.name))), tensor, pipeline)

    def file(self, rank: int, stage: int) -> Path:
        suffix = f"_{stage:03}" if self.pipeline > 1 else ""
        return self.folder / f"mp_rank_{rank:02}{suffix}" / RANK_FILE

    def arguments(self) -> dict[str, Any]:
        """The training arguments saved in the checkpoint, if any."""
        saved = self.load(0, 0).get("args")
        found = getattr(saved, "attributes", saved)
        return found if isinstance(found, dict) else {}

    def embedding_rows(self) -> int | None:
        """The vocabulary with its padding."""
        shard = self.load(0, 0)["model"].get(_EMBEDDING)
        return shard.shape[0] * self.tensor if isinstance(shard, Stored) and shard.shape else None

    def load(self, rank: int, stage: int) -> dict[str, Any]:
        path = self.file(rank, stage)
        if not path.is_file():
            raise UserError(f"{path} is missing.", "Use a complete iteration.", code="load")
        saved = read_file(path)
        if not isinstance(saved, dict) or not isinstance(saved.get("model"), dict):
            fix = "One with virtual pipeline stages must be converted by MindSpeed first."
            raise UserError(f'{path} has no "model".', fix, code="load")
        return saved


def folder_name(step: int) -> str:
    return f"iter_{step:07}"


def is_megatron(path: Path) -> bool:
    return (path / TRACKER).is_file() or any(path.glob("mp_rank_*"))


def padded(vocab_size: int, multiple: int) -> int:
    return -(-vocab_size // multiple) * multiple


@dataclass(frozen=True)
class _Part:
    """One Megatron tensor. It interleaves the rows of the weights `ours`, in `groups` groups."""

    key: str
    ours: tuple[str, ...]
    axis: int | None = None
    groups: int = 1

    @property
    def is_padded(self) -> bool:
        return self.key in (_EMBEDDING, _HEAD)


def _parts(model: Architecture, layers: range, tensor: int) -> Iterator[_Part]:
    if layers.start == 0:
        yield _Part(_EMBEDDING, (EMBEDDING,), 0)
    modules = _LAYER | {key: ((ours,), None) for key, ours in _NORMS[model.post_norm].items()}
    has = model.layer_shapes()
    for local, layer in enumerate(layers):
        for key, (ours, axis) in modules.items():
            # QKV rows are grouped by key head (queries, key, value); fc1 rows by rank (gate, up).
            groups = {3: model.num_query_groups, 2: tensor}.get(len(ours), 1)
            for kind in ("weight", "bias"):
                if f"{ours[0]}.{kind}" in has:
                    names = tuple(f"layers.{layer}.{name}.{kind}" for name in ours)
                    yield _Part(f"decoder.layers.{local}.{key}.{kind}", names, axis, groups)
    if layers.stop == model.num_layers:
        yield _Part("decoder.final_layernorm.weight", ("norm.weight",))
        if not model.is_tied:
            yield _Part(_HEAD, (HEAD,), 0)


class MegatronWeights:
    """Every name and shape is checked here, before any whole tensor is read."""

    def __init__(self, saved: Iteration, model: Architecture) -> None:
        self._shapes, self._folder = model.weight_shapes(), saved.folder
        self._parts: dict[str, tuple[_Part, list[Stored]]] = {}
        self.has_fused_norms = self.has_uneven_stages = False
        start, spare = 0, list[tuple[str, list[Any]]]()
        for stage in range(saved.pipeline):
            ranks = [saved.load(rank, stage)["model"] for rank in range(saved.tensor)]
            keys = [key for key in ranks[0] if type(key) is str]
            count = sum(key.endswith("linear_qkv.weight") for key in keys)
            if start + count > model.num_layers:
                raise _mismatch(saved.folder, f"has more than {model.num_layers} layers")
            self.has_uneven_stages |= count * saved.pipeline != model.num_layers
            taken = {
                self._take(part, ranks)
                for part in _parts(model, range(start, start + count), saved.tensor)
            }
            spare += [
                (key, [state.get(key) for state in ranks])
                for key in keys
                if key not in taken
                and isinstance(ranks[0][key], Stored)
                and not key.endswith(_NOT_WEIGHTS)
            ]
            start += count
        if start < model.num_layers:
            raise _mismatch(saved.folder, f"has {start} layers, not {model.num_layers}")
        untied = saved.arguments().get("untie_embeddings_and_output_weights")
        for key, shards in spare:
            if key != _HEAD:
                raise _mismatch(saved.folder, f"has {key[:200]}, which the model would drop")
            if untied is None:
                untied = not self._copies_the_embedding(shards)
        if untied and model.is_tied:
            raise _mismatch(saved.folder, "has an output layer of its own, and the model's is tied")

    def number(self, name: str) -> Number:
        number = self._parts[name][1][0].number
        assert number
        return number

    def read(self, name: str) -> Array:
        part, shards = self._parts[name]
        if part.axis is None:
            return shards[0].read()
        whole = np.concatenate([shard.read() for shard in shards], part.axis)
        if len(part.ours) == 1:
            return whole[: self._shapes[name][0]]  # Megatron may pad the vocabulary.
        ends = np.cumsum([self._shapes[ours][0] // part.groups for ours in part.ours])
        pieces = np.split(whole.reshape(part.groups, -1, *whole.shape[1:]), ends[:-1], axis=1)
        return pieces[part.ours.index(name)].reshape(self._shapes[name])

    def _take(self, part: _Part, ranks: list[dict[str, Any]]) -> str:
        """Finds the part's shards, and returns the key that they have."""
        key = part.key
        for plain, fused in _FUSED_NORMS.items():
            if key.endswith(plain) and key not in ranks[0]:
                key, self.has_fused_norms = key.removesuffix(plain) + fused, True
        shards: list[Any] = [state.get(key) for state in ranks]
        self._check(self._folder, part, shards)
        self._parts |= dict.fromkeys(part.ours, (part, shards))
        return key

    def _copies_the_embedding(self, heads: list[Any]) -> bool:
        """A last stage has its own copy of a tied weight. A few rows tell it from another."""
        for head, table in zip(heads, self._parts[EMBEDDING][1], strict=True):
            if not isinstance(head, Stored) or head.shape != table.shape or not head.number:
                return False
            rows = (min(_COMPARED_ROWS, table.shape[0]), *table.shape[1:])
            first, second = (replace(each, shape=rows).read() for each in (head, table))
            if not np.array_equal(first, second):
                return False
        return True

    def _check(self, folder: Path, part: _Part, shards: list[Any]) -> None:
        if not all(isinstance(shard, Stored) and shard.number and shard.shape for shard in shards):
            raise _mismatch(folder, f"has no {part.key} in fp32, bf16 or fp16")
        needed = [sum(self._shapes[n][0] for n in part.ours), *self._shapes[part.ours[0]][1:]]
        found = [n * len(shards) if at == part.axis else n for at, n in enumerate(shards[0].shape)]
        if part.is_padded:
            found[0] = min(found[0], needed[0])
        if found != needed or len({(shard.shape, shard.number) for shard in shards}) > 1:
            raise _mismatch(folder, f"has {part.key} of shape {found}; the model needs {needed}")


def write_megatron(
    weights: Weights, model: Architecture, folder: Path, tensor: int, pipeline: int
) -> None:
    """As MindSpeed's converters do: the tracker says 1, and training starts after iteration 0."""
    sizes = {"num_query_groups": tensor, "ffn_hidden_size": tensor}
    for name, divisor in {**sizes, "num_layers": pipeline}.items():
        if getattr(model, name) % divisor:
            flag = f"--{'pipeline' if name == 'num_layers' else 'tensor'}-model-parallel-size"
            message = (
                f"{flag} {divisor} does not divide the model's {name}, {getattr(model, name)}."
            )
            raise UserError(message, "Choose one that does.", code="divisibility")
    saved, each = (
        Iteration(folder / folder_name(1), 1, tensor, pipeline),
        model.num_layers // pipeline,
    )
    for stage in range(pipeline):
        parts = list(_parts(model, range(stage * each, (stage + 1) * each), tensor))
        if model.is_tied and 0 < stage == pipeline - 1:  # The last stage has its own copy.
            parts.append(_Part(_HEAD, (EMBEDDING,), 0))
        with ExitStack() as stack:
            paths = (saved.file(rank, stage) for rank in range(tensor))
            files = [
                stack.enter_context(Writer(p, checkpoint_version=3.0, iteration=0)) for p in paths
            ]
            for part in parts:
                whole = _fused(weights, part)
                if part.is_padded and len(whole) % tensor:
                    whole = np.pad(whole, ((0, padded(len(whole), tensor) - len(whole)), (0, 0)))
                shards = (
                    [whole] * tensor if part.axis is None else np.split(whole, tensor, part.axis)
                )
                for file, shard in zip(files, shards, strict=True):
                    file.add(part.key, shard, weights.number(part.ours[0]))
    (folder / TRACKER).write_text("1")


def _fused(weights: Weights, part: _Part) -> Array:
    if len(part.ours) == 1:
        return weights.read(part.ours[0])
    if len(set(map(weights.number, part.ours))) > 1:
        raise UserError(f"{' and '.join(part.ours)} differ in type.", "Save them in one.")
    tensors = [weights.read(name) for name in part.ours]
    width = tensors[0].shape[1:]  # A bias has none.
    grouped = [tensor.reshape(part.groups, -1, *width) for tensor in tensors]
    return np.concatenate(grouped, axis=1).reshape(-1, *width)


def _mismatch(folder: Path, problem: str) -> UserError:
    fix = "Put the model's own Hugging Face config.json beside the tracker file."
    return UserError(f"{folder} {problem}.", fix, code="load")
