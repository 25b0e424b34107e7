import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit_bit.data.bits import decode, encode
from toolkit_bit.data.telemetry import Sample, count_phrases, measure

NOISE = np.random.default_rng(0).integers(256, size=(8, 64), dtype=np.uint8)


def test_a_byte_is_its_bits_from_the_highest_and_then_even_parity():
    bits = encode(np.frombuffer(b"A\x07", np.uint8))
    assert "".join(map(str, bits)) == "010000010" + "000001111"


@given(st.binary(min_size=1), st.data())
def test_any_bytes_come_back_and_one_flipped_bit_is_one_parity_error(data, draw):
    bits = encode(np.frombuffer(data, np.uint8))
    decoded, wrong = decode(bits)
    assert (decoded.tobytes(), wrong.sum()) == (data, 0)
    at = draw.draw(st.integers(0, len(bits) - 1))
    bits[at] ^= 1
    assert np.flatnonzero(decode(bits)[1]).tolist() == [at // 9]


def test_phrases_of_sequences_parsed_by_hand():
    assert count_phrases(b"0001101001000101") == len(["0", "001", "10", "100", "1000", "101"])
    assert count_phrases(b"0" * 100) == 2
    assert count_phrases(b"01" * 50) == 3


@given(st.text("01", min_size=1, max_size=60))
def test_phrases_equal_those_of_a_parser_that_takes_the_longest_copy(text):
    count = at = 0
    while at < len(text):
        rest = len(text) - at
        copies = [n for i in range(at) for n in range(rest + 1) if text[i:][:n] == text[at:][:n]]
        count, at = count + 1, at + max(copies, default=0) + 1
    assert count_phrases(text.encode()) == count


@pytest.mark.parametrize("one", [0.1, 0.7])
def test_the_formulas_on_cases_worked_by_hand(one):
    """Zeros at odds of 9 to 1. The parity bits give a 1, which is wrong, the chance `one`."""
    log_odds = np.full((1, 576), -math.log(9))
    log_odds[:, 8::9] = math.log(one / (1 - one))
    reading = measure(Sample(np.zeros((1, 576), np.uint8), log_odds))
    data, parity = (-p * math.log2(p) - (1 - p) * math.log2(1 - p) for p in (0.9, one))
    k = 1 - ((8 * data + parity) / 9 if one < 0.5 else -math.log2(1 - one) - parity)
    c = 2 * math.log2(512) / 512
    assert reading.negentropy == pytest.approx(k)
    assert reading.lz_complexity == pytest.approx(c)
    assert reading.symbiosis == pytest.approx(2 / (1 / k + 1 / c))
    assert reading.parity_error_rate == 0


def test_coin_flips_have_no_negentropy_and_full_complexity():
    reading = measure(Sample(encode(NOISE), np.zeros((8, 576))))
    assert (reading.negentropy, reading.symbiosis) == pytest.approx((0, 0), abs=1e-12)
    assert reading.lz_complexity > 0.97


def test_confidence_counts_only_while_the_parity_and_the_loss_bear_it_out():
    bits = encode(NOISE)
    assert measure(Sample(bits, 40.0 * bits - 20)).negentropy > 0.99
    sure = Sample(bits, 40.0 * bits - 20)
    assert measure(sure, loss=0.75 * math.log(2)).negentropy == pytest.approx(0.25)
    bits[:, 8::18] ^= 1
    reading = measure(Sample(bits, 40.0 * bits - 20))
    assert (reading.negentropy, reading.parity_error_rate) == (0, 0.5)


@pytest.mark.parametrize("odds", [np.nan, np.inf, -np.inf])
def test_odds_that_are_not_finite_read_as_noise(odds):
    assert measure(Sample(encode(NOISE), np.full((8, 576), odds))).symbiosis == 0
