"""Python runs this at start-up in each of a script's processes: its folder is on PYTHONPATH."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _load(name: str, places: "list[str]") -> None:
    if (spec := PathFinder.find_spec(name, places)) and spec.loader:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


_here = Path(__file__).parent
if sys.version_info >= (3, 9):  # noqa: UP036
    # By its path, since the script's environment need not have the toolkit.
    _load("toolkit_script", [str(_here.parents[1])])
    __import__("toolkit_script.startup").startup.start()
_load("sitecustomize", [place for place in sys.path if Path(place) != _here])  # The one this hides.
