"""`toolkit.testing` passes the built-in plugins, and fails each kind of mistake."""

from importlib.metadata import distribution

import pytest

from tests.support import ROOT
from toolkit.plugins.registry import GROUP
from toolkit.testing import check_plugin, check_recipe

COUNTER = (ROOT / "tests/plugins/counter.py").read_text()
SLOPPY = """
import torch

class Own(Settings):
    needed: int

@hookimpl
def register_recipes():
    profiles = {"typo": {"max_step": 1}, "range": {"max_steps": 0}}
    return [Recipe("mine", settings=Own, profiles=profiles)]

@hookimpl
def preflight(run, machine=None): pass

def on_finish(run): pass
"""


@pytest.mark.parametrize(
    "name", sorted(distribution("training-toolkit").entry_points.select(group=GROUP).names)
)
def test_a_built_in_plugin_passes(name):
    check_plugin(name)


def test_every_mistake_of_a_plugin_is_listed(plugin, tmp_path):
    plugin("sloppy", SLOPPY)
    (tmp_path / "site/torch.py").touch()  # The real one takes seconds to import.
    with pytest.raises(AssertionError) as failure:
        check_plugin("sloppy")
    expected = [
        "imports torch",
        "preflight is never given machine",
        "on_finish is never called",
        "profile typo: there is no setting named max_step",
        "--max-steps is 0 (from profile range)",
    ]
    for part, line in zip(expected, str(failure.value).splitlines()[1:], strict=True):
        assert part in line


def test_a_broken_or_absent_plugin_fails(plugin):
    plugin("wrong", "@hookimpl\ndef preflight(job): pass")
    for name, reason in [("wrong", "(?s)It is broken: .*job"), ("absent", "not installed")]:
        with pytest.raises(AssertionError, match=reason):
            check_plugin(name)


MISTAKES = {
    "crash": ("\nCounter.update = None", "(?s)did not complete.*not callable"),
    "samples": (
        "\nimport itertools\ndrawn = itertools.count()\n"
        "Counter.train_samples = lambda self, step: [next(drawn)]",
        r"loss at step 3 \(metrics\) is 0.0, and was 2.0",
    ),
    "state": (
        "\nCounter.load = lambda self, folder: None\n"
        "Counter.export = lambda self, to: (to / 'm.safetensors').write_text(str(self.weight))",
        "final/m.safetensors differs",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_recipe_that_fails_or_resumes_inexactly_is_caught(plugin, mistake):
    change, reason = MISTAKES[mistake]
    plugin("counter", COUNTER + change)
    with pytest.raises(AssertionError, match=reason):
        check_recipe("counter", folder=".")
