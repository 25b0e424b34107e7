"""What each Python process of a script does first. It imports no framework."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from toolkit_script import channel

LOGS = "TOOLKIT_SCRIPT_LOGS"  # Set if the command starts its own ranks, whose output is not apart.
_CLAIMED = "TOOLKIT_SCRIPT_CLAIMED"  # The rank, in what a rank's first Python process starts.


def start() -> None:
    if not ((folder := channel.folder()) and folder.is_dir()):
        return
    rank = channel.launcher_rank()
    if os.environ.get(_CLAIMED) != str(rank) and os.environ.get("MS_ROLE") != "MS_SCHED":
        os.environ[_CLAIMED] = str(rank)
        channel.send("started", ranked=rank is not None, ranks=os.environ.get("WORLD_SIZE"))
        channel.report_exceptions()
        if rank is not None and LOGS in os.environ:
            with open(f"{os.environ[LOGS]}/rank-{rank}.log", "ab") as log:  # noqa: PTH123
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
    atexit.register(channel.let_collectives_finish)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    sys.meta_path.insert(0, _TrainerFinder())


class _TrainerFinder:
    """Extends transformers' `Trainer` when the script imports it, if it ever does."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers.trainer":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        others = (finder for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Extending(spec.loader)  # type: ignore[assignment]
        return spec


class _Extending:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        from toolkit_script.trainer import extend

        extend(module.Trainer)
