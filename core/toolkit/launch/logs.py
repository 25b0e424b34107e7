"""One node's logs."""

from collections.abc import Iterator
from pathlib import Path

from toolkit.launch.launch import Launch
from toolkit.redaction import LogMask
from toolkit.runs.control import rank_log
from toolkit.runs.run import Run
from toolkit.settings.common import Settings


class Logs:
    def __init__(self, run: Run[Settings], launch: Launch) -> None:
        self._run, self._mask = run, LogMask(launch.env)
        self.launcher = run.folder / "logs" / f"launcher-{run.settings.node_rank}.log"
        self.launcher.parent.mkdir(exist_ok=True)
        self._start = self.launcher.stat().st_size if self.launcher.exists() else 0

    def launcher_output(self) -> str:
        """The end of what this launch's launcher has said."""
        with self.launcher.open("rb") as stream:
            stream.seek(max(self._start, self.launcher.stat().st_size - 2**16))
            return stream.read().decode(errors="replace")

    def mask_secrets(self) -> None:
        self._mask.apply(self._all())

    def _all(self) -> Iterator[Path]:
        """A launcher's own folder of logs, such as msrun's, ends in the node's number."""
        node, workers = self._run.settings.node_rank, self._run.settings.nproc
        yield self.launcher
        yield from (rank_log(self._run.folder, node * workers + at) for at in range(workers))
        yield from self.launcher.parent.glob(f"*-{node}/*")
