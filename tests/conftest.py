import gc
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from hypothesis import settings

from tests.hub import hub  # noqa: F401 (a fixture)
from tests.support import ROOT, TOOLKIT, install_plugin, processes_of
from toolkit.support.probe import IMPORT_THRESHOLD
from toolkit_megatron.settings import ALIASES
from toolkit_sft.settings import SftSettings

# Before any test imports a library that reads them. Tests run side by side, on a core each.
_HUB_HOME = TemporaryDirectory()
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HOME=_HUB_HOME.name)

gc.set_threshold(IMPORT_THRESHOLD)  # The default spends much of a test walking the frameworks.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/gpu on a GPU, at full size.")
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\n--no-skips: a test was skipped, where all can run.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory, request):
    """No network, no user's caches, and none of the variables that are settings."""
    home = tmp_path_factory.mktemp("home")
    # One for all of pytest's workers, so that a kernel is compiled once.
    shared = home.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else home
    with pytest.MonkeyPatch.context() as patch:
        others = ("TOOLKIT_DISABLE_PLUGINS", "FORCE_COLOR", "RANK", "WORLD_SIZE", "CONDA_PREFIX")
        for name in (*ALIASES, *SftSettings.aliases, *others):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared / "compiled"))
        if not request.config.getoption("--gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def _warm_processes(_own_environment, request):
    """Imports take most of a small run's time. See `tests/warm/`."""
    if sys.platform != "linux" or request.config.getoption("--gpu"):
        yield
        return
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "warm"), prepend=os.pathsep)
        patch.setenv("WARM_SERVER", address := f"{folder}/socket")
        patch.setenv("WARM_WORKERS", "1")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with ExitStack() as stack:
            for name in (address, f"{address}-drivers"):
                argv = [sys.executable, ROOT / "tests" / "warm" / "server.py", name]
                server = stack.enter_context(subprocess.Popen(argv, **pipes))
                stack.callback(server.kill)
                server.stdout.readline()  # It listens, until its input is closed.
            yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Installs a plugin for the commands that this test runs."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return partial(install_plugin, tmp_path / "site")


@pytest.fixture
def with_triton():
    """Runs Python with Triton and fla, which are kept apart since torch would import them."""
    apart = Path(sys.prefix, "gpu-tools")
    if not (apart.is_dir() or find_spec("fla")):
        pytest.skip("needs Triton and fla-core, which `make test` installs")

    def run(*args, **env):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, apart))), **env}
        done = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture
def fresh_workers(monkeypatch):
    """Workers and torchrun start as a user's do. For tests of signals, deaths and imports."""
    monkeypatch.delenv("WARM_WORKERS", raising=False)


@pytest.fixture
def start(tmp_path, fresh_workers):
    """Starts the command in the background, in a process group of its own like a shell's job."""
    started = []

    def start(*args):
        argv = [*TOOLKIT, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(argv, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for driver in started:
        driver.kill()
        driver.wait()
        driver.stdout.close()
    for run_file in tmp_path.glob("*/run.json"):
        for process in processes_of(run_file.parent):
            with suppress(psutil.Error):
                process.kill()
