"""The launcher, every process that it starts, and their logs."""

import os
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit.plugins.values import Launch
from toolkit.runs.control import rank_log
from toolkit.runs.folder import RunFolder
from toolkit.runs.run import Run
from toolkit.settings.common import Settings
from toolkit.support.findings import UserError
from toolkit.support.redaction import LogMask

_MARK = "TOOLKIT_LAUNCH_ID"


class ProcessTree:
    def __init__(self, launch: Launch, env: Mapping[str, str], log: Path) -> None:
        self._id = uuid.uuid4().hex
        try:
            with log.open("ab") as output:
                self.launcher = subprocess.Popen(
                    launch.argv,
                    env={**os.environ, **launch.env, **env, _MARK: self._id},
                    cwd=launch.cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    # Out of reach of the terminal's Ctrl+C: only the driver decides how to stop.
                    start_new_session=True,
                )
        except OSError as error:
            raise UserError(
                f"Cannot start {launch.argv[0]}: {error.strerror} ({error.filename}).",
                "Install it, or correct the plugin's build_launcher.",
                code="launcher",
            ) from None

    def wait(self, seconds: float) -> bool:
        """Whether the launcher has ended."""
        with suppress(subprocess.TimeoutExpired):
            self.launcher.wait(seconds)
        return self.launcher.returncode is not None

    def members(self) -> list[psutil.Process]:
        """Also matches an environment marker: workers have their own sessions, or are orphaned."""
        found = set()
        if self.launcher.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(self.launcher.pid)
                found.update([root, *root.children(recursive=True)])
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._id:
                    found.add(process)
        return list(found)

    def kill(self) -> None:
        for _ in range(10):  # A launcher may start one more while we kill the others.
            members = self.members()
            if not members:
                break
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
            self.launcher.wait()
            psutil.wait_procs(members, timeout=0.3)


class Logs:
    def __init__(self, run: Run[Settings], launch: Launch) -> None:
        self._run, self._mask = run, LogMask(launch.env)
        self.launcher = RunFolder(run.folder).logs / f"launcher-{run.settings.node_rank}.log"
        self.launcher.parent.mkdir(exist_ok=True)
        self._start = self.launcher.stat().st_size if self.launcher.exists() else 0

    def launcher_output(self) -> str:
        """The tail of the launcher's log, for this launch only."""
        with self.launcher.open("rb") as stream:
            stream.seek(max(self._start, self.launcher.stat().st_size - 2**16))
            return stream.read().decode(errors="replace")

    def mask_secrets(self) -> None:
        self._mask.apply(self._all())

    def _all(self) -> Iterator[Path]:
        """This node's logs. A launcher's log folder, such as msrun's, ends in the node rank."""
        node, workers = self._run.settings.node_rank, self._run.settings.nproc
        yield from (self.launcher, self.launcher.with_name(f"driver-{node}.log"))
        yield from (rank_log(self._run.folder, node * workers + at) for at in range(workers))
        if not self._run.settings.uses_loop and self._run.settings.nnodes == 1:
            yield from self.launcher.parent.glob("rank-*.log")  # A trainer may start more ranks.
        yield from self.launcher.parent.glob(f"*-{node}/*")
