import math
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from toolkit.data import Blend, shuffled


@given(st.integers(1, 200), st.integers(0, 3), st.integers(0, 2**32))
def test_every_epoch_has_every_sample_once(size, epoch, seed):
    order = [shuffled(epoch * size + position, size, seed) for position in range(size)]
    assert sorted(order) == list(range(size))


def test_epochs_and_seeds_have_their_own_orders():
    orders = {
        tuple(shuffled(start + position, 50, seed) for position in range(50))
        for start in (0, 50)
        for seed in (1, 2)
    }
    assert len(orders - {tuple(range(50))}) == 4


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=9))
def test_a_blend_keeps_to_its_weights_and_counts_each_sources_samples(weights):
    blend, served = Blend(weights), Counter()
    for position in range(150):
        source, index = blend.locate(position)
        assert index == served[source]
        served[source] += 1
        for other, weight in enumerate(weights):
            drift = abs(served[other] - (position + 1) * weight / sum(weights))
            assert drift <= math.ceil(math.log2(len(weights))) + 1e-9


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_sizes_as_weights_serve_every_sample_once_in_an_epoch(sizes):
    served = sorted(Blend(sizes).locate(position) for position in range(sum(sizes)))
    assert served == [(source, i) for source, size in enumerate(sizes) for i in range(size)]
