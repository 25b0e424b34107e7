"""Estimates a worker's peak memory on the torch engine, mirroring `engines/torch/`."""

import math

from toolkit_megatron.settings import PretrainSettings

_FP32 = 4
# Copies of constants in torch code, which the driver may not import. A test keeps them equal.
BLOCK, UNSHARDED_GRADIENTS = 256, 1 << 27
CHUNK_LOGITS, GPU_CHUNK_LOGITS, WIDENED_LOGITS = 1 << 26, 1 << 29, 1 << 25


def peak_parts(settings: PretrainSettings) -> dict[str, int]:
    ends = {0, settings.pipeline_model_parallel_size - 1}
    moments = (parts for stage in ends for parts in _Stage(settings, stage).moments())
    fullest = max(moments, key=lambda parts: sum(parts.values()))
    return {name: int(size) for name, size in fullest.items()}


def hidden_state_bytes(s: PretrainSettings) -> int:
    return s.activation_bytes * s.micro_batch_size * s.local_length * s.hidden_size


def optimizer_elements(s: PretrainSettings) -> int:
    """Of the whole model. AdamW keeps two moments of a weight, and Muon one."""
    matrices = sum(math.prod(shape) for shape in s.layer_shapes().values() if len(shape) == 2)
    return 2 * s.parameter_count - s.uses_muon * s.num_layers * matrices


class _Stage:
    """The first or last pipeline stage. Widths and counts are per tensor-parallel rank."""

    def __init__(self, s: PretrainSettings, stage: int) -> None:
        self.s, self.tp, self.dp = s, s.tensor_model_parallel_size, s.fsdp_size
        self.on_cpu, self.width = s.device == "cpu", s.activation_bytes
        self.fsdp = s.world_size > 1 or s.precision != "fp32"
        self.pipelined, self.layers = s.pipeline_model_parallel_size > 1, len(s.stage_layers(stage))
        self.compiled, self.stays_gathered = bool(s.torch_compile), not s.reshard_each_pass
        # 1F1B: the micro-batches that await their backward pass.
        self.in_flight = s.pipeline_model_parallel_size - stage
        self.first, self.last = stage == 0, self.in_flight == 1
        self.heads, self.ffn = s.num_attention_heads / self.tp, s.ffn_hidden_size / self.tp
        self.q, self.kv = self.heads * s.kv_channels, s.num_query_groups * s.kv_channels / self.tp
        self.embedding = s.vocab_size * s.hidden_size / self.tp
        self.tables = self.embedding * (1 if s.is_tied or self.pipelined else 2)  # With the head.
        self.norms = len(s.layer_norms)
        self.layer = s.hidden_size * (2 * self.q + 2 * self.kv + 3 * self.ffn + self.norms)
        self.total = self.tables + self.layers * self.layer
        self.tokens = s.micro_batch_size * s.local_length
        # Whether any layer's attention is more than SDPA can do.
        windows = [window for i in s.stage_layers(stage) if (window := s.window(i))]
        is_cut = s.context_parallel_size > 1 or s.reset_attention_mask
        slides = min(windows, default=s.seq_length) < s.seq_length
        self.masks = bool(s.attn_logit_softcapping or slides or is_cut)
        # Elements of the residual stream between blocks.
        self.stream = self.tokens * s.hidden_size / (self.tp if s.sequence_parallel else 1)

    def moments(self) -> list[dict[str, float]]:
        """Candidate peaks: the loss; backward of last layer, first layer, embedding; reduction."""
        shard, (early, late) = _FP32 * self.total / self.dp, self._gradients()
        single = self.s.uses_muon * _FP32 * self.layers * self.layer / self.dp
        before = {"weights": shard, "gradients": early, "optimizer": 2 * shard - single}
        after = {**before, "gradients": late}
        one, kept, head = self._kept_by_a_layer(), self._kept(), self.width * self.embedding
        # FSDP holds the previous layer's flat fp32 gradient until the next layer's is ready.
        flat = self.fsdp * _FP32 * self.layer * (not self.pipelined)
        backward = {"loss": head * self.last, "gathered": self._gathered(3) + flat}
        remade = one * self.s.activation_checkpointing
        waiting = kept * (1 - 1 / self.in_flight)  # The other micro-batches'.
        return [
            {**before, "activations": kept, "loss": self._loss(), "gathered": self._gathered(0)},
            {**before, "activations": kept + remade + self._working(), **backward},
            {**after, "activations": waiting + one + self._working(), **backward},
            {
                **after,
                "activations": waiting,
                "loss": head * self.last,
                "lookup's gradient": self._lookup(),
                "gathered": self._gathered(0) + flat,
            },
            {**after, "gathered": self._reducing() + flat},
        ]

    def _gradients(self) -> tuple[float, float]:
        """Bytes of gradients before and after a backward pass through the layers."""
        whole, accumulates = _FP32 * self.total, self.s.micro_batches > 1
        held = self.stays_gathered or self.total <= UNSHARDED_GRADIENTS
        if self.pipelined or (accumulates and held):  # Reduced at the end of the step.
            return whole, whole
        if accumulates:
            return whole / self.dp, whole / self.dp
        return 0, (whole - _FP32 * self.tables) / self.dp

    def _gathered(self, layers: int) -> float:
        """Unsharded weights in the compute dtype. A pipeline stage keeps all its own unsharded."""
        whole = self.pipelined or self.stays_gathered
        count = self.total if whole else self.tables + layers * self.layer
        return self.fsdp * self.width * count

    def _reducing(self) -> float:
        """Reduce-scatter's fp32 input and output. With one rank, or on gloo, also a copy."""
        copies = 1 + 1 / self.dp + (self.dp == 1 or self.on_cpu)
        return self.fsdp * _FP32 * max(self.tables, self.layer) * copies

    def _lookup(self) -> float:
        """The embedding lookup's gradient. Adding the tied head's gradient allocates another."""
        in_place = self.s.is_tied and self.on_cpu and self.tp == 1 and not self.pipelined
        if not self.first or in_place:
            return 0
        return self.width * self.embedding * (1 + (self.last and self.s.is_tied))

    def _kept(self) -> float:
        each = self._kept_by_a_layer()
        if self.s.activation_checkpointing:
            each = self.width * self.stream
        return self.in_flight * self.layers * each + self.last * self._norm(self.stream)

    def _norm(self, elements: float) -> float:
        """A norm saves its input in fp32; on a CPU (no fused kernel), the normalized one too."""
        return _FP32 * elements * (1 + self.on_cpu)

    def _kept_by_a_layer(self) -> float:
        # Both blocks' inputs; q, all ranks' k and v, attention's output; gate, up, their product.
        s, short = self.s, self.on_cpu and self.s.seq_length <= BLOCK
        widths = 2 * (s.hidden_size + self.q + self.kv * s.context_parallel_size) + 3 * self.ffn
        heads = s.qk_layernorm * self.tokens * (self.q + self.kv)  # The inputs of their norms.
        if self.compiled:  # Saves no fp32 copies, and recomputes the gate and one norm's input.
            kept = self.width * ((self.norms - 1) * self.stream + heads + self.tokens * widths)
            return kept + self._scores() * short
        widths += self.ffn * s.gelu_tanh
        kept = self._norm(self.norms * self.stream + heads) + self.width * self.tokens * widths
        if not self.on_cpu:  # Flex attention's own output.
            return kept + self.width * self.tokens * self.q * self.masks
        return kept + (1 + bool(s.attn_logit_softcapping)) * self._scores() * short

    def _scores(self) -> float:
        """One block of the plain path's queries, against all keys."""
        queries = self.s.micro_batch_size * min(BLOCK, self.s.local_length)
        return _FP32 * queries * self.heads * self.s.seq_length * self.masks

    def _working(self) -> float:
        """Temporaries of one layer's backward pass, on top of its saved activations."""
        mlp = self.width * self.tokens * self.ffn
        attention = 5 * self._scores() * self.on_cpu - 4 * mlp  # The MLP's are freed by then.
        norm = 3 * self.stream * (self.width if self.compiled else _FP32)  # Fused, if compiled.
        return max(2 * mlp, attention) + norm

    def _loss(self) -> float:
        """A chunk of logits, and the gradients of the head and of its input."""
        everything = self.tokens * self.s.vocab_size / self.tp
        most = CHUNK_LOGITS if self.on_cpu else GPU_CHUNK_LOGITS
        logits = min(everything, most)
        narrow, in_cache = self.width < _FP32, self.on_cpu and self.tp == 1
        # The squared logits for the soft-cap's derivative and, from bf16, an fp32 copy.
        scoring = _FP32 * min(logits, WIDENED_LOGITS) * (1 + narrow)
        scoring *= not (in_cache or self.compiled)
        summed = _FP32 * self.embedding * (everything > most or not narrow)
        head = summed + max(scoring, self.width * self.embedding * narrow)
        return self.last * (self.width * logits + head + 2 * hidden_state_bytes(self.s))
