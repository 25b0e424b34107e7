"""Estimates a worker's peak memory on the data's longest sequences, mirroring `engine/`."""

from collections import Counter

from toolkit_sft.data.prefixes import EXTRA_ROOM
from toolkit_sft.planning.fast_path import WIDENED_LENGTH
from toolkit_sft.planning.inspection import ModelFacts, Study
from toolkit_sft.planning.sharing import Sharing, sharing_of, why_impossible
from toolkit_sft.settings import SftSettings, kind_of, method_of

_FP32 = 4
_NF4 = 0.5
# Copies of the chunked loss's constants, which the driver may not import. A test keeps them equal.
CHUNK_LOGITS, GPU_CHUNK_LOGITS, WIDENED_LOGITS = 1 << 26, 1 << 29, 1 << 25
_LIBRARIES = 130 * 2**20  # transformers and peft, in a worker that trains next to nothing.
_BF16_KERNELS = 130 * 2**20  # oneDNN's kernel cache, as `environment.py` bounds it.
# What fla saves (q, k, v, triangular systems), in DeltaNet widths, in three layers out of four.
_FLA_TENSORS = 0.75 * 3.5

Parts = dict[str, float]


def moment_bytes(settings: SftSettings) -> int:
    """Bytes per parameter of Adam's two moments."""
    return 2 if "8bit" in settings.optim else 2 * _FP32


def has_reference(settings: SftSettings) -> bool:
    """Only the workers can ask a plugin's objective, so it is assumed to have none."""
    return kind_of(settings) != "examples" and method_of(settings) in ("dpo", "ipo", "kto")


def lasting_parts(s: SftSettings, facts: ModelFacts) -> Parts:
    packed_width = facts.packed_width or _NF4 * s.load_in_4bit
    packed = facts.quantizable if packed_width else 0
    width = s.activation_bytes if s.lora_r else _FP32
    frozen = width * (facts.total - facts.trainable - packed) + packed_width * packed
    shards = s.world_size if s.fsdp else 1
    return {
        "weights": (frozen + _FP32 * facts.trainable * (1 + has_reference(s))) / shards,
        "gradients": _FP32 * facts.trainable / shards,
        "optimizer": moment_bytes(s) * facts.trainable / shards,
    }


def is_fast(settings: SftSettings, facts: ModelFacts) -> bool:
    return settings.fast_path and not facts.plain_because


class Step:
    """A training step whose every micro-batch is the largest that the data can make."""

    def __init__(self, s: SftSettings, study: Study, facts: ModelFacts) -> None:
        self.s, self.facts, self.sizes = s, facts, facts.sizes
        self.on_cpu, self.width = s.device == "cpu", s.activation_bytes
        self.fast = is_fast(s, facts)
        self.fused = self.fast and s.lora_r > 0 and not (s.use_dora or facts.packed_width)
        self.shares = s.shared_prefixes and not why_impossible(s, facts)
        report, answers = study.survey.train, 2 if kind_of(s) == "pairs" else 1
        count = s.micro_batch_size * (1 if self.shares else answers)
        lengths, supervised = Counter({s.max_length: count}), s.max_completion_length * count
        if study.tokenizing and report.lengths:
            lengths, supervised = report.lengths, report.supervised_tokens
        self.widens = self.fast and self.on_cpu and min(lengths) <= WIDENED_LENGTH
        self.length, real = max(lengths), _sum_of_longest(lengths, count)
        self.tokens = real if self.fast else min(count, lengths.total()) * self.length
        in_answers = min(1, supervised / _sum_of_longest(lengths, lengths.total()))
        if self.shares:  # A pair's second answer is there whatever the room.
            real = self.tokens = real + int(
                self.length * max(EXTRA_ROOM, in_answers * (answers - 1))
            )
        unknown = Sharing(0, s.max_completion_length, 0, 2 * self.length)
        self.sharing = (
            (sharing_of(s, study.survey, study.model) or unknown) if self.shares else None
        )
        self.scored = max(real * in_answers, min(real, self.sharing.scored) if self.sharing else 0)

    def peak_parts(self) -> dict[str, int]:
        fullest = max(self._moments(), key=lambda parts: sum(parts.values()))
        fullest["runtime"] = (_LIBRARIES + _BF16_KERNELS * (self.width < _FP32)) * self.on_cpu
        return {name: int(size) for name, size in fullest.items()}

    def _moments(self) -> list[Parts]:
        """Candidate peaks: loading, the loss, the last layer's backward, the end of backward."""
        s, sizes, width = self.s, self.sizes, self.width
        lasting, layer = lasting_parts(s, self.facts), sizes.in_layers / sizes.layers
        accumulates = s.global_batch_size > s.micro_batch_size * s.world_size
        early = {**lasting, "gradients": lasting["gradients"] * accumulates}
        one = self.tokens * self._kept_by_a_token()
        recomputes = s.gradient_checkpointing and self.facts.can_recompute
        # The fast path's last layer runs only at supervised positions, except for keys and values.
        layers = sizes.layers - self.fast * (1 - self.scored / self.tokens) * (not recomputes)
        kept = layers * (width * self.tokens * sizes.hidden if recomputes else one)
        if self.sharing:
            kept += sizes.layers * 2 * width * sizes.keys * self.sharing.keys
            kept += (1 if recomputes else sizes.layers) * _FP32 * sizes.state * self.sharing.nodes
        if not s.lora_r and width < _FP32 and not s.fsdp:  # Autocast's copy of each weight.
            kept += width * (layer if recomputes else sizes.in_layers)
        head = 0 if s.lora_r else _FP32 * sizes.vocabulary * sizes.hidden
        root = s.fsdp * width * (self.facts.total - sizes.in_layers)
        gathered = root + s.fsdp * layer * (3 * width + 2 * _FP32 * (not s.lora_r))
        backward = kept + one * recomputes + self.tokens * self._working_for_a_token()
        # A tied head's gradient waits for the lookup's, and their sum is a third tensor.
        ends = head * (2 * sizes.tied + accumulates)
        return [
            self._loading(),
            {**early, "activations": kept, "loss": self._loss(head), "gathered": root},
            {**early, "activations": backward, "loss": head * sizes.tied, "gathered": gathered},
            {**lasting, "loss": ends, "gathered": root},
        ]

    def _loading(self) -> Parts:
        """Each worker reads the whole model, and maps its files until they are converted."""
        if not self.on_cpu:
            return {}
        s, total = self.s, self.facts.total
        width = self.width if s.lora_r else _FP32
        whole = lasting_parts(s.model_copy(update={"fsdp": False}), self.facts)["weights"]
        converted = s.load_in_4bit or self.facts.stored_width != width
        converted = converted and not self.facts.packed_width
        return {"weights": whole, "the model's files": self.facts.stored_width * total * converted}

    def _kept_by_a_token(self) -> float:
        s, sizes, width = self.s, self.sizes, self.width
        # The input of each norm, which is as wide as the output before it; q, k, v, gate and up;
        # and attention's output, twice if the examples have to be packed again after it.
        shares_a_pass = self.fast and (s.packing or s.micro_batch_size > 1)
        kept = width * (sizes.outputs + sizes.mixed * (1 + shares_a_pass))
        kept += width * 2 * sizes.hidden * sizes.has_output_norms
        kept += (_FP32 - width) * 2 * sizes.mixed * self.widens
        if self.facts.has_linear_attention and not self.on_cpu:
            kept += _FLA_TENSORS * width * sizes.recurrent
        if self.fused:  # Dropout saves int32 indices on the CPU, and a mask elsewhere.
            each = 4 * s.lora_dropout if self.on_cpu and not s.torch_compile else s.lora_dropout > 0
            return kept + each * sizes.adapted_inputs
        if not self.fast:
            # The activation function's output, and the norms' inputs upcast to fp32.
            kept += width * sizes.ffn + _FP32 * 2 * sizes.hidden * (width < _FP32)
            kept += self._recurrence() * 2
            if "eager" in (self.facts.attention, s.attn_implementation):
                kept += (_FP32 + width) * sizes.heads * self.length
        if s.lora_dropout and s.lora_r:  # Each adapter has its own dropped input, and a mask.
            kept += sizes.adapted_inputs * (width + (width if self.on_cpu else 1))
        else:  # The inputs that the linear layers share.
            kept += width * (2 * sizes.hidden + sizes.ffn)
        if not s.lora_r:  # A norm whose gain is trained keeps what it multiplies.
            kept += _FP32 * 2 * sizes.hidden
        return kept + 2 * width * sizes.outputs * s.use_dora

    def _recurrence(self) -> float:
        """The Gated DeltaNet's convolution, states and triangular systems."""
        each = 9 * self.width + 14 * _FP32
        return each * self.sizes.recurrent * self.facts.has_linear_attention

    def _working_for_a_token(self) -> float:
        """Temporaries of one layer's backward pass, on top of its saved activations."""
        mlp = self.width * self.sizes.ffn
        return max(4 * mlp, self._recurrence() - 2 * mlp) + 2 * _FP32 * self.sizes.hidden

    def _loss(self, head: float) -> float:
        most = CHUNK_LOGITS if self.on_cpu else GPU_CHUNK_LOGITS
        logits = min(self.scored * self.sizes.vocabulary, most)
        widens = self.width < _FP32 and not (self.on_cpu or self.s.torch_compile)
        widened = _FP32 * min(logits, WIDENED_LOGITS) * widens
        # In bf16, a trained head is copied, and so is its gradient.
        return head * (1 + (self.width < _FP32)) + self.width * logits + widened


def _sum_of_longest(lengths: Counter[int], count: int) -> int:
    total = 0
    for length in sorted(lengths, reverse=True):
        taken = min(count, lengths[length])
        total, count = total + taken * length, count - taken
    return total
