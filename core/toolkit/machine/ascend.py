"""Ascend NPUs, from the table that `npu-smi info` prints."""

import os
import re
import subprocess

from toolkit.support.findings import UserError

# Two lines for each chip: its name and health, and then its bus and, last, its memory in MiB.
_CHIP = re.compile(
    r"^\|\s*\d+\s+(\S+)\s*\|\s*(\w+)\s*\|.*\n"
    r"\|[^|]*\|\s*[\dA-Fa-f]{4}:[^|]*\|.*/\s*(\d+)\s*\|\s*$",
    re.MULTILINE,
)
_USABLE = ("OK", "Warning")


def list_npus(npu_smi: str) -> list[tuple[str, int]]:
    """The name and memory in bytes of each NPU that this process may use."""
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
