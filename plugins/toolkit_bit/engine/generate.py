"""Sample from a finished run: `python -m toolkit_bit.engine.generate RUN --prompt TEXT`.

The prompt and its continuation go to standard output, and the telemetry to standard error.
Exit codes: 0 done, 1 stopped by the gate, 2 refused.
"""

import argparse
import codecs
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from toolkit import Checkpoint, Generation, RunFolder, SavedModel, UserError
from toolkit.data import user_path
from toolkit.training.torch import read_weights
from toolkit_bit.data.bits import decode
from toolkit_bit.data.telemetry import SAMPLE_BYTES, SAMPLE_COUNT, measure
from toolkit_bit.engine.gate import Gate
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.engine.sampler import Sampler
from toolkit_bit.saved.config import Config
from toolkit_bit.settings import Action


@dataclass(frozen=True)
class Stretch:
    """A piece of generated output, and the gate's verdict after seeing it."""

    data: bytes
    parity_errors: int
    fault: str | None


def load_model(folder: Path, device: str = "cpu") -> tuple[BitTransformer, Config]:
    """From a run folder or its `final/`."""
    folder = final if (final := RunFolder(folder).final).is_dir() else folder
    config = Config.read(folder)
    with torch.device("meta"):
        model = BitTransformer(config)
    try:
        shards = [load_file(path, device) for path in sorted(folder.glob("model*.safetensors"))]
        model.load_state_dict({k: v for shard in shards for k, v in shard.items()}, assign=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        message = f"The weights in {folder} cannot be loaded: {' '.join(str(error).split())[:200]}"
        raise UserError(message, "Copy the folder again.", code="model") from None
    return model.eval(), config


def _load_checkpoint(folder: Path, device: str) -> tuple[BitTransformer, Config]:
    config = Config.model_validate(Checkpoint(0, folder).settings)
    model = BitTransformer(config)
    read_weights(folder, model.state_dict())
    return model.to(device).eval(), config


def generate(sampler: Sampler, gate: Gate, size: int) -> Iterator[Stretch]:
    for done in range(0, size, SAMPLE_BYTES):
        sample = sampler.take(SAMPLE_BYTES)  # Always full length: the floors assume it.
        gate.observe(measure(sample))
        data, wrong = (part[0, : size - done] for part in decode(sample.bits))
        yield Stretch(data.tobytes(), int(wrong.sum()), gate.fault())


def continue_text(saved: SavedModel, generation: Generation) -> None:
    """For `toolkit generate`, which must work on any checkpoint, so the gate only warns."""
    if generation.system:
        raise UserError("A BitTransformer has no system message.", "Drop --system.")
    load = _load_checkpoint if saved.is_checkpoint else load_model
    if fault := _sample(*load(saved.path, generation.device), generation, "warn"):
        generation.say(f"warning  The gate tripped: {fault}.")


def _sample(
    model: BitTransformer, config: Config, generation: Generation, action: Action
) -> str | None:
    """Writes the text, reports its telemetry, and returns the gate's fault, if any."""
    prompt, gate = os.fsencode(generation.prompt or ""), Gate(config)
    temperature = 1.0 if generation.temperature is None else generation.temperature
    sampler = partial(Sampler, model, prompt, seed=generation.seed, temperature=temperature)
    if action != "off":  # The burn-in: one stretch alone is too little to judge by.
        gate.observe(measure(sampler(count=SAMPLE_COUNT).take(SAMPLE_BYTES)))
    text = codecs.getincrementaldecoder("utf-8")("replace")
    count, errors, fault = 0, 0, None
    generation.write(text.decode(prompt))
    for stretch in generate(sampler(), gate, generation.max_tokens):
        fault = fault or (stretch.fault if action != "off" else None)
        if fault and action == "stop":
            break
        count, errors = count + len(stretch.data), errors + stretch.parity_errors
        generation.write(text.decode(stretch.data))
    generation.write(text.decode(b"", final=True) + "\n")

    assert gate.average
    generation.say(
        f"{count:,} bytes, parity errors: {errors:,} ({errors / max(count, 1):.2%}); "
        f"K {gate.average.negentropy:.2f}, C {gate.average.lz_complexity:.2f}, "
        f"S {gate.average.symbiosis:.2f}"
    )
    return fault


def main(argv: Sequence[str] | None = None) -> int:
    options, say = _parser().parse_args(argv), partial(print, file=sys.stderr)
    try:
        if options.device == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda: this machine has no GPU.", "Pass --device cpu.")
        model, config = load_model(user_path(options.run), options.device)
    except UserError as error:
        say(f"error  {error}\n       {error.findings[0].fix}")
        return 2
    generation = Generation(
        options.prompt, _show, say, options.max_bytes, options.temperature, options.seed
    )
    fault = _sample(model, config, generation, options.gate)
    if fault and options.gate == "stop":
        fix = "Train for longer, try a --temperature near 1, or pass --gate warn to see the rest."
        say(f"error  The gate stopped generation: {fault}.\n       {fix}")
        return 1
    if fault:
        say(f"warning  The gate tripped: {fault}.")
    return 0


def _show(text: str) -> None:
    """A model can draw any byte, and a terminal would obey the control characters among them."""
    if sys.stdout.isatty():
        text = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m toolkit_bit.engine.generate", description=__doc__)
    add = parser.add_argument
    add("run", help="A run folder, or its final/.")
    add("--prompt", default="", help="The text to continue.")
    add("--max-bytes", type=_at_least(1, int), default=256, help="Bytes to draw. Default: 256.")
    add("--temperature", type=_at_least(0, float), default=1.0, help="0 is greedy. Default: 1.")
    add("--seed", type=_at_least(0, int), default=0, help="Fixes the sample. Default: 0.")
    add("--gate", choices=get_args(Action), default="stop", help="On a trip. Default: stop.")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="Default: cpu.")
    return parser


def _at_least(least: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be a finite number, at least {least}")
        return kind(text)

    return number


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGPIPE):  # Ctrl+C and `| head` end it with no traceback.
        signal.signal(number, signal.SIG_DFL)
    sys.exit(main())
