"""The gate: warns or stops when the moving average of C or S (see telemetry) is too low."""

from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from toolkit import Finding, read_versioned, write_versioned
from toolkit_bit.data.telemetry import Reading
from toolkit_bit.settings import BitSettings, Limits


@dataclass
class Gate:
    limits: Limits
    average: Reading | None = None

    def observe(self, reading: Reading) -> None:
        kept = self.limits.gate_smoothing
        pairs = zip(astuple(self.average or reading), astuple(reading), strict=True)
        self.average = Reading(*(kept * old + (1 - kept) * new for old, new in pairs))

    def fault(self) -> str | None:
        """Which floor the averages are below, as a clause for a message, or None."""
        if self.average is None:
            return None
        c, c_floor = self.average.lz_complexity, self.limits.gate_c_floor
        s, s_floor = self.average.symbiosis, self.limits.gate_s_floor
        if c < c_floor:
            return f"the samples have collapsed to a constant or a cycle (C {c:.2f} < {c_floor:g})"
        if s < s_floor:
            return f"the predictions are little better than noise (S {s:.2f} < {s_floor:g})"
        return None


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
        """The latest reading's metrics, returned only once, at the next logged step."""
        fields, self._unlogged = self._unlogged, {}
        return fields

    def save(self, folder: Path) -> None:
        average = self._gate.average and asdict(self._gate.average)
        state = {"average": average, "tripped": self._tripped, "unlogged": self._unlogged}
        write_versioned(folder / STATE_FILE, FORMAT_VERSION, state)

    def load(self, folder: Path) -> None:
        with read_versioned(folder / STATE_FILE, FORMAT_VERSION) as state:
            self._gate.average = state["average"] and Reading(**state["average"])
            self._tripped, self._unlogged = state["tripped"], state["unlogged"]
