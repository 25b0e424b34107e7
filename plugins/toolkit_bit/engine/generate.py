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

from toolkit import UserError
from toolkit.data import user_path
from toolkit_bit.bits import decode
from toolkit_bit.config import Config
from toolkit_bit.engine.model import BitTransformer
from toolkit_bit.engine.sampler import Sampler
from toolkit_bit.gate import Gate
from toolkit_bit.limits import Action
from toolkit_bit.telemetry import SAMPLE_BYTES, SAMPLE_COUNT, measure


@dataclass(frozen=True)
class Stretch:
    """Some bytes of a continuation, and what the gate says once it has seen them."""

    data: bytes
    parity_errors: int
    fault: str | None


def load_model(folder: Path, device: str = "cpu") -> tuple[BitTransformer, Config]:
    """From a run folder or its `final/`."""
    folder = folder / "final" if (folder / "final").is_dir() else folder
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


def generate(sampler: Sampler, gate: Gate, size: int) -> Iterator[Stretch]:
    for done in range(0, size, SAMPLE_BYTES):
        sample = sampler.take(SAMPLE_BYTES)  # The last stretch too: the floors suit this length.
        gate.observe(measure(sample))
        data, wrong = (part[0, : size - done] for part in decode(sample.bits))
        yield Stretch(data.tobytes(), int(wrong.sum()), gate.fault())


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.device == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda: this machine has no GPU.", "Pass --device cpu.")
        model, config = load_model(user_path(options.run), options.device)
    except UserError as error:
        print(f"error  {error}\n       {error.findings[0].fix}", file=sys.stderr)
        return 2
    prompt, gate = os.fsencode(options.prompt), Gate(config)
    sampler = partial(Sampler, model, prompt, seed=options.seed, temperature=options.temperature)
    if options.gate != "off":  # The burn-in: one stretch alone is too little to judge by.
        gate.observe(measure(sampler(count=SAMPLE_COUNT).take(SAMPLE_BYTES)))
    text = codecs.getincrementaldecoder("utf-8")("replace")
    count, errors, fault = 0, 0, None
    _show(text.decode(prompt))
    for stretch in generate(sampler(), gate, options.max_bytes):
        fault = fault or (stretch.fault if options.gate != "off" else None)
        if fault and options.gate == "stop":
            break
        count, errors = count + len(stretch.data), errors + stretch.parity_errors
        _show(text.decode(stretch.data))
    _show(text.decode(b"", final=True) + "\n")

    assert gate.average
    print(
        f"{count:,} bytes, parity errors: {errors:,} ({errors / max(count, 1):.2%}); "
        f"K {gate.average.negentropy:.2f}, C {gate.average.lz_complexity:.2f}, "
        f"S {gate.average.symbiosis:.2f}",
        file=sys.stderr,
    )
    if fault and options.gate == "stop":
        fix = "Train for longer, try a --temperature near 1, or pass --gate warn to see the rest."
        print(f"error  The gate stopped generation: {fault}.\n       {fix}", file=sys.stderr)
        return 1
    if fault:
        print(f"warning  The gate tripped: {fault}.", file=sys.stderr)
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
