"""Lists the CUDA devices. It imports torch, so it runs in a subprocess, through `run_probe`."""

import re
from typing import Any


def accelerators() -> list[dict[str, Any]]:
    import torch

    torch.cuda.init()  # Unlike is_available(), this raises with the reason.
    found = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts = {"name": gpu.name, "memory_bytes": gpu.total_memory, "bf16": gpu.major >= 8}
        problem = None if torch.version.hip else _missing_code(gpu, torch.cuda.get_arch_list())
        found.append({"kind": "cuda", **facts, "problem": problem})
    return found


def _missing_code(gpu: Any, built_for: list[str]) -> str | None:
    """Machine code (sm_80) serves later cards of its generation, and PTX (compute_80) any later.

    Launching a kernel would tell too, but would open a context on cards that other jobs are using.
    """
    own = 10 * gpu.major + gpu.minor
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for)):
        if int(number) <= own and (kind == "compute" or int(number) // 10 == gpu.major):
            return None
    return f"it is sm_{own}, and this build of torch has code for {', '.join(built_for)}"
