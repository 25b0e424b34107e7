import torch
from hypothesis import given
from hypothesis import strategies as st

from toolkit_megatron.engines.torch.weights import random_weights

SHAPE = (300, 40)
WHOLE = (slice(0, 300), slice(0, 40))


def spans(size):
    ends = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


@given(spans(300), spans(40))
def test_any_shard_is_drawn_as_that_part_of_the_whole(rows, columns):
    draw = random_weights(seed=7, std=0.01, norm_offset=True)
    assert torch.equal(draw("w", SHAPE, (rows, columns)), draw("w", SHAPE, WHOLE)[rows, columns])


def test_weights_have_the_asked_spread_and_repeat_nowhere():
    drawn = [random_weights(s, 0.01, True)(name, SHAPE, WHOLE) for s in (1, 2) for name in "ab"]
    assert len(torch.cat(drawn).unique(dim=0)) == 4 * 300
    assert abs(torch.cat(drawn).std() - 0.01) < 2e-4
