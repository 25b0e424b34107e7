from functools import cache

import pytest
import transformers

from tests.sft import tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.MODELS`."""
    return cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(autouse=True)
def _transformers_own_classes(monkeypatch):
    """Once a Qwen3.5 has imported flash-linear-attention, its Mamba replaces transformers'."""
    for mapping in (transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", {})
