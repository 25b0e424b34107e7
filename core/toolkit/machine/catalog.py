"""`--hardware`: describes one node of another machine, to plan for."""

import re
from dataclasses import dataclass, replace
from typing import Self

from toolkit.machine.detection import Accelerator, Machine
from toolkit.support.findings import UserError, did_you_mean

_MIB = 2**20
_CORES_PER_DEVICE = 8
_FORM = re.compile(r"(?:([1-9]\d{0,3})\s*[x×*]\s*)?(.+)", re.IGNORECASE)
_SIZE = re.compile(r"(\d{1,5}(?:\.\d+)?)\s*Gi?B", re.IGNORECASE)
# Memory in MiB as the NVIDIA driver reports it, which is often less than the nominal size.
_CUDA_MIB = {
    "T4": 15360,
    "V100": 16384,
    "V100-32GB": 32768,
    "L4": 23034,
    "A10G": 23028,
    "RTX3090": 24576,
    "RTX4090": 24564,
    "L40S": 46068,
    "A100-40GB": 40960,
    "A100": 81920,
    "A100-80GB": 81920,
    "H100": 81559,
    "H200": 143771,
    "B200": 183359,
}
_NO_BF16 = ("T4", "V100", "V100-32GB")


@dataclass(frozen=True)
class Hardware:
    count: int
    device: Accelerator
    any_kind: bool
    """Only a size was given, so these are devices of whichever kind the run asks for."""

    @classmethod
    def parse(cls, text: str) -> Self:
        form = _FORM.fullmatch(text.strip())
        count, name = (int(form[1] or 1), form[2].upper()) if form else (1, "")
        if name in _CUDA_MIB:
            gpu = Accelerator("cuda", name, _CUDA_MIB[name] * _MIB, name not in _NO_BF16)
            return cls(count, gpu, any_kind=False)
        # A device's "GB" is 2^30 bytes.
        if (size := _SIZE.fullmatch(name)) and (memory := int(float(size[1]) * 2**30)):
            return cls(count, Accelerator("cuda", f"{size[1]}GB device", memory, True), True)
        known = f"The names are {', '.join(_CUDA_MIB)}."
        raise UserError(
            f"--hardware {text!r} names no machine.",
            f"Write a count and a name or a size, as in 4xL4 or 8x64GB. "
            f"{did_you_mean(name, _CUDA_MIB, known)}",
            code="setting",
        )

    def machine(self, device: str = "cuda") -> Machine:
        """The host is taken to have as much memory as its devices together."""
        one = replace(self.device, kind=device) if self.any_kind else self.device
        devices = () if one.kind == "cpu" else (one,) * self.count
        return Machine(_CORES_PER_DEVICE * self.count, one.memory_bytes * self.count, True, devices)
