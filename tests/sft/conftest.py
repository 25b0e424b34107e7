from functools import cache

import pytest

from tests.sft import tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.MODELS`."""
    return cache(lambda name: tiny.save_model(name, tmp_path_factory.mktemp(name)))
