"""The machine that a run is planned for."""

import math
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from toolkit.support.findings import UserError
from toolkit.support.probe import run_probe

# NVIDIA on Linux, NVIDIA under WSL, and AMD. With none of them, there is no need to start torch.
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass(frozen=True)
class Accelerator:
    """One GPU or NPU.

    Attributes:
        kind: As `--device` names it: "cuda" or "npu".
        name: The product's name.
        memory_bytes: All of its memory.
        bf16: Whether it computes in bf16.
        problem: Why the installed torch cannot run a kernel on it.
    """

    kind: str
    name: str
    memory_bytes: int
    bf16: bool
    problem: str | None = None


@dataclass(frozen=True)
class Machine:
    """The machine that a run is planned for. Under `--hardware` it is not this one.

    Attributes:
        cpu_count: The cores that this process may use.
        memory_bytes: The host's memory, or the limit of the container or the Slurm job.
        cpu_bf16: Whether the CPU has bf16 instructions.
        accelerators: The visible devices, in order.
        accelerator_problem: Why the devices cannot be used although a driver is installed.
        compiling_needs: By device, such as "cuda": what `torch.compile` needs there and this
            machine lacks.
    """

    cpu_count: int
    memory_bytes: int
    cpu_bf16: bool = False
    accelerators: tuple[Accelerator, ...] = ()
    accelerator_problem: str | None = None
    compiling_needs: Mapping[str, str] = field(default_factory=dict, hash=False)


def detect_machine() -> Machine:
    accelerators: tuple[Accelerator, ...] = ()
    problem = None
    if any(Path(name).exists() for name in _GPU_DRIVER_FILES):
        try:
            accelerators = tuple(
                Accelerator(**found)
                for found in run_probe("toolkit.machine.cuda_probe:accelerators", timeout=120)
            )
        except UserError as error:
            problem = f"torch says: {error}"
    if not accelerators and (npu_smi := shutil.which("npu-smi")):
        try:
            accelerators = tuple(Accelerator("npu", *npu, True) for npu in list_npus(npu_smi))
        except UserError as error:
            problem = str(error)
    return Machine(
        cpu_count=_allowed_cores(),
        memory_bytes=usable_memory(),
        cpu_bf16="bf16" in _read("/proc/cpuinfo"),
        accelerators=accelerators,
        accelerator_problem=problem,
        compiling_needs={d: needed for d in ("cpu", "cuda") if (needed := _compiling_needs(d))},
    )


def _compiling_needs(device: str) -> str:
    if device == "cpu":
        variable, compilers, wanted = "CXX", ["g++", "clang++"], "a C++ compiler, such as g++"
    else:
        variable, compilers, wanted = "CC", ["gcc", "clang"], "a C compiler, such as gcc"
    chosen = os.environ.get(variable)
    there = {
        wanted: any(map(shutil.which, [chosen] if chosen else compilers)),
        "Python.h, from python3-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "triton": device == "cpu" or find_spec("triton"),
    }
    return " and ".join(name for name, found in there.items() if not found)


def usable_cores() -> int:
    """The cores that this process can keep busy, given its affinity and its cgroup's quota."""
    limits = cgroup_cpu_limits(_read("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([_allowed_cores(), *limits])


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    import psutil  # Here, since `toolkit list` and --help do without it.

    limits = cgroup_memory_limits(_read("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([psutil.virtual_memory().total, *limits])


def cgroup_memory_limits(membership: str, mount: Path) -> Iterator[int]:
    for folder in _cgroups(membership, mount, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.strip().isdigit():
            yield int(limit)


def cgroup_cpu_limits(membership: str, mount: Path) -> Iterator[int]:
    """In cores, rounded up."""
    for folder in _cgroups(membership, mount, "cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limit = " ".join(_read(folder / name) for name in names)
        if match := re.fullmatch(r"\s*(\d+)\s+(\d+)\s*", limit):  # With none, it is max or -1.
            yield math.ceil(int(match[1]) / int(match[2]))


def _cgroups(membership: str, mount: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and those above it. Slurm limits the job, not a task."""
    # Version 2 lists no controllers. In a container the group's folder may be the mount itself.
    lines = re.findall(r"^\d+:([^:]*):/(.*)", membership, re.MULTILINE)
    for listed in ("", controller):
        group = Path(next((path for names, path in lines if listed in names.split(",")), ""))
        yield from (mount / listed / folder for folder in (group, *group.parents))


def _read(name: str | Path) -> str:
    try:
        return Path(name).read_text()
    except OSError:
        return ""


# Two lines for each chip: its name and health, and then its bus and, last, its memory in MiB.
# The 950's table has a column for the name alone, and its bus may be NA.
_CHIP = re.compile(
    r"^\| *\d+[ |]+([^\s|]+) *\| *(\w+) *\|.*\n"
    r".*\| *(?:[\dA-Fa-f]{4}:\S+|NA) *\|.*/ *(\d+) *\|\s*$",
    re.MULTILINE,
)
_USABLE = ("OK", "Warning")


def list_npus(npu_smi: str) -> list[tuple[str, int]]:
    """From `npu-smi info`. The name and memory in bytes of each NPU that this process may use."""
    try:
        done = subprocess.run(
            [npu_smi, "info"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"npu-smi did not run: {error}") from None
    table = (done.stdout + done.stderr).decode(errors="replace")
    chips = list(enumerate(_CHIP.findall(table)))
    if not chips:
        raise UserError(f"npu-smi says: {' '.join(table.split())[:200] or 'nothing'}")
    if visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        chips = [chip for chip in chips if str(chip[0]) in re.findall(r"\d+", visible)]
    if sick := [f"NPU {at} is in the state {h}" for at, (_, h, _) in chips if h not in _USABLE]:
        raise UserError(f"npu-smi says: {sick[0]}. ASCEND_RT_VISIBLE_DEVICES can leave it out.")
    return [
        (f"Ascend {name.removeprefix('Ascend')}", int(mib) << 20) for _, (name, _, mib) in chips
    ]
