"""The names inside a run folder."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.runs.checkpoints import Checkpoint, list_checkpoints

RUN_FILE, EVENTS_FILE, REPORT_FILE = "run.json", "events.jsonl", "report.html"
FINAL = "final"


@dataclass(frozen=True)
class RunFolder:
    """Where things are in a run folder, whether or not they exist yet: `RunFolder(run.folder)`.

    Attributes:
        path: The folder itself.
    """

    path: Path

    @property
    def has_run(self) -> bool:
        """Whether a run has been launched in it."""
        return (self.path / RUN_FILE).is_file()

    @property
    def events(self) -> Path:
        return self.path / EVENTS_FILE

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @property
    def final(self) -> Path:
        """The trained model."""
        return self.path / FINAL

    @property
    def prepared(self) -> Path:
        """The folder for what `prepare` writes. A refused resume leaves it unchanged."""
        return self.path / "prepared"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def checkpoints(self) -> list[Checkpoint]:
        """The complete ones, oldest first."""
        return list_checkpoints(self.path)


def lacks_final(folder: Path, last_step: int | None) -> bool:
    """Whether a completed run's `final/` is gone, and a resume can make it again."""
    return not (folder / FINAL).exists() and last_step in [c.step for c in list_checkpoints(folder)]
