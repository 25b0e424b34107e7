"""Telemetry and the gate in a training run: when to read, what to log, and what a trip does."""

from dataclasses import asdict
from pathlib import Path

from toolkit import Finding
from toolkit_bit import stored
from toolkit_bit.gate import Gate
from toolkit_bit.settings import BitSettings
from toolkit_bit.telemetry import Reading

FORMAT_VERSION = 1
STATE_FILE = "gate.json"


class Monitor:
    def __init__(self, settings: BitSettings) -> None:
        self._settings, self._gate = settings, Gate(settings)
        self._tripped = False
        self._unlogged: dict[str, float] = {}

    def due(self, step: int) -> bool:
        return step % self._settings.telemetry_steps == 0 or step == self._settings.max_steps

    def review(self, step: int, reading: Reading) -> list[Finding]:
        settings = self._settings
        self._gate.observe(reading)
        assert self._gate.average
        self._unlogged = {
            **asdict(reading),
            "smoothed_lz_complexity": self._gate.average.lz_complexity,
            "smoothed_symbiosis": self._gate.average.symbiosis,
        }
        if settings.gate == "off" or step <= settings.gate_burn_in:
            return []
        fault, was_tripped = self._gate.fault(), self._tripped
        self._tripped = fault is not None
        message = f"The gate tripped at step {step}: {fault}."
        go_back = "Resume from an earlier checkpoint with a lower --learning-rate"
        # At every reading, so that resuming a model that is still broken stops it again.
        if fault and settings.gate == "stop":
            return [Finding("error", "gate", message, f"{go_back}, or go on with --gate warn.")]
        if fault and not was_tripped:
            return [Finding("warning", "gate", message, f"{go_back} if it does not recover.")]
        if was_tripped and not fault:
            return [
                Finding("info", "gate", f"At step {step}, C and S are above their floors again.")
            ]
        return []

    def take_metrics(self) -> dict[str, float]:
        """The latest reading, once: it waits for the next step that is logged."""
        fields, self._unlogged = self._unlogged, {}
        return fields

    def save(self, folder: Path) -> None:
        average = self._gate.average and asdict(self._gate.average)
        state = {"average": average, "tripped": self._tripped, "unlogged": self._unlogged}
        stored.write(folder / STATE_FILE, FORMAT_VERSION, state)

    def load(self, folder: Path) -> None:
        with stored.reading(folder / STATE_FILE, FORMAT_VERSION) as state:
            self._gate.average = state["average"] and Reading(**state["average"])
            self._tripped, self._unlogged = state["tripped"], state["unlogged"]
