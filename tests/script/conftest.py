import pytest

from tests.script.support import kill_launched


@pytest.fixture(autouse=True)
def _no_leftovers(_own_folder):
    yield
    kill_launched()
