"""examples/orpo, installed by pip as a third party's plugin."""

import os
import re
import subprocess
import sys

import pytest
import torch.nn.functional as F

from tests.sft import tiny
from tests.sft.preference_runs import PAIRS, by_formula, fresh_adapter, in_order, tune
from tests.support import ROOT, series
from toolkit.testing import check_plugin

pytestmark = pytest.mark.slow

SOURCE = ROOT / "examples/orpo"


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, SOURCE], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        patch.syspath_prepend(site)
        yield


def test_a_run_follows_the_paper_s_formula():
    def orpo(chosen, rejected):
        odds = [mean.exp() / (1 - mean.exp()) for mean in (chosen, rejected)]
        return -chosen - 0.3 * F.logsigmoid((odds[0] / odds[1]).log())

    model = tiny.save_model("llama", "model")
    tune("lora-orpo", model, "run", "--beta", 0.3)
    expected = by_formula(fresh_adapter(model), in_order("run", PAIRS), orpo)
    assert [*series("run", "loss").values()] == pytest.approx(expected, abs=1e-5)


def test_it_is_short_and_passes_the_plugin_checks_on_the_public_api_alone():
    check_plugin("orpo")
    code = "".join(path.read_text() for path in SOURCE.glob("src/*/*.py"))
    assert {*re.findall(r"^\s*(?:from|import) (toolkit(?!_orpo)\S*)", code, re.M)} == {"toolkit"}
    assert code.count("\n") < 100
