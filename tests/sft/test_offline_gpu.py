"""On CUDA, transformers would download kernels from the hub, and run them in its modules."""

import socket

import pytest
import torch
from huggingface_hub import constants
from transformers.integrations import hub_kernels

from tests.sft import tiny
from tests.sft.one_step import ALONE, build_task, one_step
from toolkit import SavedModel
from toolkit.training.torch.distributed import process_group
from toolkit_sft.saved.loading import load_base

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Paged"),
    pytest.mark.skipif(
        not hasattr(hub_kernels, "get_device_type"), reason="this transformers downloads none"
    ),
]


@pytest.fixture(autouse=True)
def _cuda_with_no_way_to_the_hub(monkeypatch):
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setattr(
            constants, "ENDPOINT", f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        )
        yield


def test_transformers_own_default_fails_there(model_folder):
    with pytest.raises((ValueError, OSError), match="kernel"):
        tiny.load_base("qwen3_5", model_folder("qwen3_5"))


def test_a_fine_tune_starts_and_keeps_its_fast_path(model_folder):
    tiny.write_rows("rows.jsonl")
    with process_group(ALONE, 0):
        task = build_task(model_name=str(model_folder("qwen3_5")))
        assert task.tuner.trials == {"the fast path": None}
        assert one_step(task)["norm"] > 0


def test_a_saved_model_opens(model_folder):
    folder = model_folder("qwen3_5")
    assert not load_base(SavedModel(folder), folder, "cpu").use_kernels
