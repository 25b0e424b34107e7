"""How quickly the command answers, beside the import of torch alone."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

PEER = 'python -c "import torch"'
_TURNS = 9


def seconds_to_answer() -> dict[str, float]:
    toolkit = str(Path(sys.executable).with_name("toolkit"))
    commands = {PEER: [sys.executable, "-c", "import torch"]}
    for words in ("list", "recipe qwen-lora-sft --help", "recipe gemma2-9b --help"):
        commands[f"toolkit {words}"] = [toolkit, *words.split()]
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name in [*commands] * _TURNS:
        began = time.perf_counter()
        subprocess.run(commands[name], check=True, capture_output=True)
        seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}
