"""The Python environment that msrun runs in. Two engines use it."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolkit import Finding, Launch, Run, msrun
from toolkit.data import user_path
from toolkit_megatron.settings import PretrainSettings

# find_spec imports nothing, so this is quick, and a broken CANN cannot crash it.
_MISSING = (
    "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
)


def interpreter(settings: PretrainSettings) -> str:
    """An absolute path with symlinks unresolved: resolving would leave the virtual environment."""
    if settings.engine_python is None:
        return sys.executable
    path = user_path(settings.engine_python)
    path = path / "bin" / "python" if path.is_dir() else Path(shutil.which(path) or path)
    return str(path.absolute())


def check_installed(settings: PretrainSettings) -> list[Finding]:
    python = interpreter(settings)
    try:
        argv = [python, "-c", _MISSING, "mindspore"]
        done = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60, cwd="/")
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", None) or "it does not run as Python"
        message = f"--engine-python {settings.engine_python}: {reason}."
        return [Finding("error", "engine", message, "Give the python of the engine's environment.")]
    if missing := done.stdout.split():
        message = f"--engine {settings.engine} needs {' and '.join(missing)}, which {python} lacks."
        fix = (
            "In the toolkit's folder, run: pip install '.[mindspore]'\n"
            "That is the extra training-toolkit[mindspore]. "
            "Or name an environment that has it with --engine-python."
        )
        return [Finding("error", "engine", message, fix)]
    if not Path(python).with_name("python").exists():
        message = f"msrun starts its workers as `python`, and there is none beside {python}."
        return [Finding("error", "engine", message, "Use a virtual or a conda environment.")]
    return []


def in_engine_python(
    run: Run[PretrainSettings], *command: str, env: Mapping[str, str], options: Sequence[str] = ()
) -> Launch:
    tools = Path(interpreter(run.settings)).parent
    path = os.pathsep.join(filter(None, (str(tools), os.environ.get("PATH"))))
    options = [f"--cluster_time_out={run.settings.cluster_time_out}", *options]
    return msrun(run, command, env={"PATH": path, **env}, options=options)


def free_port(preferred: int = 0) -> int:
    with socket.socket() as listener:
        try:
            listener.bind(("127.0.0.1", preferred))
        except OSError:
            listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
