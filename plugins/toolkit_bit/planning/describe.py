"""The BitTransformer's part of the plan."""

from collections import Counter
from contextlib import suppress

from toolkit import Description, Run, UserError, size_text
from toolkit.data import HubDataset, Text
from toolkit_bit.data.bits import FRAME
from toolkit_bit.data.sources import DataSource, find_sources
from toolkit_bit.planning.memory import hidden_state_bytes, peak_parts
from toolkit_bit.settings import BitSettings

_FP32 = 4
_SHOWN_SOURCES = 8
_FORMS = {"raw": "as bytes", "gzip": "unpacked", "records": "as the text of records"}
_ACTIONS = {"warn": "warns", "stop": "saves and stops"}


def describe_run(run: Run[BitSettings]) -> Description:
    s, total = run.settings, run.settings.parameter_count
    model = (
        f"BitTransformer: {s.num_layers} reversible layers, d_model {s.d_model}, "
        f"heads {s.num_heads}, feed-forward {s.dim_feedforward}, dropout {s.dropout:g}"
    )
    layout = f"FSDP2 × {s.world_size}{'; weights gathered in each pass' * s.reshard_each_pass}"
    return Description(
        {"Model": model, "Data": _data(s), "Layout": layout, "Gate": _gate(s)},
        total_parameters=total,
        trainable_parameters=total,
        # Weights, gradients and Adam's two moments. One layer's activations come on top.
        memory_per_device_bytes=4 * _FP32 * total // s.world_size,
        checkpoint_bytes=3 * _FP32 * total,
        final_bytes=_FP32 * total,
        next_command=["toolkit", "generate", str(run.folder), "--prompt", "The "],
        peak_memory_parts=peak_parts(s),
        hidden_state_bytes=hidden_state_bytes(s),
        rehearsal_stand_ins="toolkit_bit.engine.rehearsal:stand_in",
    )


def _data(settings: BitSettings) -> str:
    lines = [f"{' '.join(settings.data_path)} (cannot be read)"]
    with suppress(UserError):  # Preflight reports it.
        lines = [_source(source) for source in find_sources(settings)]
    if more := len(lines[_SHOWN_SOURCES:]):
        lines[_SHOWN_SOURCES:] = [f"and {more} more"]
    length, rows = settings.seq_length, settings.global_batch_size
    sizes = f"{length:,} bits a sample ({length // FRAME:,} bytes), {length * rows:,} a step"
    return "\n".join([*lines, sizes])


def _source(source: DataSource) -> str:
    if isinstance(source.content, HubDataset):
        facts = ["from the hub"]
    elif isinstance(source.content, Text):
        facts = ["text"]
    else:
        forms = Counter(_FORMS[file.form] for file in source.content)
        facts = [size_text(sum(file.path.stat().st_size for file in source.content))]
        facts += [f"{n:,} file{'s' * (n > 1)} {form}" for form, n in forms.items()]
    if source.weight:
        facts.append(f"weight {source.weight:g}")
    return f"{source.name} ({', '.join(facts)})"


def _gate(s: BitSettings) -> str:
    readings = f"a reading every {s.telemetry_steps:,} step{'s' * (s.telemetry_steps > 1)}"
    if s.gate == "off":
        return f"off; {readings}"
    floors = f"C < {s.gate_c_floor:g} or S < {s.gate_s_floor:g}"
    return f"{_ACTIONS[s.gate]} if {floors} after step {s.gate_burn_in:,}; {readings}"
