"""Estimates a worker's peak memory, mirroring `engine/`. No layer keeps its activations."""

from toolkit_bit.data.bits import FRAME
from toolkit_bit.data.telemetry import SAMPLE_BYTES, SAMPLE_COUNT
from toolkit_bit.settings import BitSettings

_FP32, _FP64 = 4, 8


def hidden_state_bytes(s: BitSettings) -> int:
    return s.activation_bytes * s.micro_batch_size * s.seq_length * s.d_model


def peak_parts(s: BitSettings) -> dict[str, int]:
    width, total, workers = s.activation_bytes, s.parameter_count, s.world_size
    shard, layer = _FP32 * total / workers, total / s.num_layers
    tokens, state = s.micro_batch_size * s.seq_length, {"weights": shard, "optimizer": 2 * shard}

    # One branch at a time is recomputed, and holds its activations and their gradients. Also live
    # are both residual streams, their gradients, and a copy of each in the compute dtype.
    streams = s.d_model * (2 * _FP64 + 2 * _FP32 + (4 if width < _FP32 else 2) * width)
    attention = s.d_model * (_FP64 + 11 * width)
    feed_forward = width * (2 * s.d_model + 3 * s.dim_feedforward)
    dropout = 2 * width * s.d_model * (s.dropout > 0)
    accumulates = s.global_batch_size > s.micro_batch_size * workers
    summed = shard if s.reshard_each_pass else _FP32 * total
    # The current layer, and the next one being prefetched.
    gathered = layer * (1 + (workers > 1)) if s.reshard_each_pass else total
    step = {
        **state,
        "gradients": summed if accumulates else shard * (1 - 1 / s.num_layers),
        "activations": tokens * (streams + max(attention, feed_forward) + dropout),
        # Plus this layer's gradient, and the previous one's, which is being reduced.
        "gathered": width * gathered + layer * (width + _FP32 * (summed == shard)),
    }
    # On a CPU, only the written part of the KV cache takes physical memory.
    cached = min(s.seq_length, SAMPLE_BYTES * FRAME) if s.device == "cpu" else s.seq_length
    telemetry = {
        **state,
        "gathered": width * total,
        "telemetry's cache": width * 2 * SAMPLE_COUNT * cached * s.d_model * s.num_layers,
    }
    fullest = max(step, telemetry, key=lambda parts: sum(parts.values()))
    return {name: int(size) for name, size in fullest.items()}
