import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """Sampling is thousands of tiny operations. On busy cores, threads only slow each one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
