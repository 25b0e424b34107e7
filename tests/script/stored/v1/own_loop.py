"""A loop with no framework, which reports through the public calls."""

import json
import sys
import time
from pathlib import Path

from toolkit_script import report

steps, step, weight = int(sys.argv[1]), 0, 0.0
if folder := report.begin(max_steps=steps):
    step, weight = json.loads((folder / "state.json").read_text())
while step < steps:
    step, weight = step + 1, weight - 0.2 * (weight - 1)
    report.metrics(step, (weight - 1) ** 2, weight=weight)
    if Path(f"crash-{step}").exists():
        Path(f"crash-{step}").unlink()
        raise RuntimeError("the device fell off the bus")
    while (stop := report.should_stop()) is False and Path(f"hold-{step}").exists():
        time.sleep(0.02)
    if stop or step % 3 == 0:
        Path("state.json").write_text(json.dumps([step, weight]))
        report.evaluation(step, abs(weight - 1))
        report.checkpoint(step, "state.json")
    if stop:
        break
print(weight)
