"""The gate: floors under the moving averages of C and S."""

from dataclasses import astuple, dataclass

from toolkit_bit.limits import Limits
from toolkit_bit.telemetry import Reading


@dataclass
class Gate:
    limits: Limits
    average: Reading | None = None

    def observe(self, reading: Reading) -> None:
        kept = self.limits.gate_smoothing
        pairs = zip(astuple(self.average or reading), astuple(reading), strict=True)
        self.average = Reading(*(kept * old + (1 - kept) * new for old, new in pairs))

    def fault(self) -> str | None:
        """What the averages say is wrong, as a clause."""
        if self.average is None:
            return None
        c, c_floor = self.average.lz_complexity, self.limits.gate_c_floor
        s, s_floor = self.average.symbiosis, self.limits.gate_s_floor
        if c < c_floor:
            return f"the samples have collapsed to a constant or a cycle (C {c:.2f} < {c_floor:g})"
        if s < s_floor:
            return f"the predictions are little better than noise (S {s:.2f} < {s_floor:g})"
        return None
