"""The launcher and every process that it starts."""

import os
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from toolkit.findings import UserError
from toolkit.launch.launch import Launch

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
        """Workers have their own sessions and may lose their parent, so each carries a mark."""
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
