"""The device, the precision that suits it, and how fast it multiplies matrices."""

import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from toolkit.machine.detection import detect_machine


@dataclass(frozen=True)
class Hardware:
    name: str
    device: str
    precision: str
    limit: float
    """FLOP/s: the best of several large matrix products."""


def detect(precision: str | None) -> Hardware:
    machine = detect_machine()
    if torch.cuda.is_available():
        name, device, has_bf16 = torch.cuda.get_device_name(), "cuda", machine.accelerators[0].bf16
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{machine.cpu_count} cores of {model[1] if model else platform.processor()}"
        name += f" ({torch.backends.cpu.get_cpu_capability()})"
        device, has_bf16 = "cpu", machine.cpu_bf16
    # Emulated bf16 is up to a hundred times slower, and would measure only the emulation.
    precision = precision or ("bf16" if has_bf16 else "fp32")
    return Hardware(name, device, precision, _limit(device, precision))


def _limit(device: str, precision: str) -> float:
    size = 8192 if device == "cuda" else 1536
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)
    seconds = []
    for other in (b, b.T) * 10:
        began = time.perf_counter()
        torch.mm(a, other, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
