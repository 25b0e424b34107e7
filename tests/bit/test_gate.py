"""The gate, at its default floors, on a trained model and on real models that are broken."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.bit.reference import summed_loss
from tests.bit.support import STORED, settings
from toolkit import UserError
from toolkit_bit.data.bits import encode
from toolkit_bit.data.telemetry import SAMPLE_BYTES, Reading, measure
from toolkit_bit.engine.gate import Monitor
from toolkit_bit.engine.generate import load_model
from toolkit_bit.engine.sampler import Sampler

GOOD, COLLAPSED = Reading(0.6, 0.9, 0.72, 0.0), Reading(1.0, 0.04, 0.08, 0.0)


@cache
def healthy():
    return load_model(STORED)[0]


def retrained(pattern, steps):
    """The healthy model after training on nothing but `pattern`."""
    model = copy.deepcopy(healthy())
    rows = [(pattern * 40)[at : at + 32] for at in range(len(pattern))]
    bits = torch.from_numpy(encode(np.array([list(row) for row in rows], np.uint8))).long()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        summed_loss(model(bits), bits).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def scrambled(spread):
    """As after updates that were far too large. It is sure of what it draws."""
    model = copy.deepcopy(healthy())
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    return model


def undecided():
    model = copy.deepcopy(healthy())
    model.head.weight.data *= 0.01
    return model


def read(model):
    return measure(Sampler(model, count=8).take(SAMPLE_BYTES))


def reviewed(monitor, readings, first_step=1):
    steps = enumerate(readings, first_step)
    return {step: found for step, reading in steps for found in monitor.review(step, reading)}


BROKEN = {
    "constant": (lambda: retrained(b"\0", 60), "collapsed"),
    "cycle": (lambda: retrained(b"the ", 100), "collapsed"),
    "unsure noise": (undecided, "noise"),
    "sure noise": (lambda: scrambled(2.0), "noise"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BROKEN)
def test_it_is_quiet_on_a_healthy_model_and_trips_soon_after_it_breaks(kind):
    build, word = BROKEN[kind]
    good, bad = read(healthy()), read(build())
    print(good, bad)
    found = reviewed(Monitor(settings(gate="stop", gate_burn_in=0)), [good] * 10 + [bad] * 10)
    assert 10 < min(found) <= 16
    assert (found[20].severity, word in found[20].message) == ("error", True)


def test_one_bad_reading_does_not_trip_it():
    readings = [GOOD] * 5 + [COLLAPSED] + [GOOD] * 5
    assert reviewed(Monitor(settings(gate="stop", gate_burn_in=0)), readings) == {}


def test_it_cannot_trip_in_the_burn_in_or_when_off():
    readings = [COLLAPSED] * 6
    assert list(reviewed(Monitor(settings(gate="stop", gate_burn_in=4)), readings)) == [5, 6]
    assert reviewed(Monitor(settings(gate="off", gate_burn_in=0)), readings) == {}


def test_it_warns_once_for_each_trip_and_says_when_that_is_over():
    readings = [COLLAPSED] * 3 + [GOOD] * 3 + [COLLAPSED] * 5
    found = reviewed(Monitor(settings(gate="warn", gate_burn_in=0)), readings)
    assert [finding.severity for finding in found.values()] == ["warning", "info", "warning"]


def test_a_reading_is_logged_once():
    monitor = Monitor(settings())
    reviewed(monitor, [GOOD, replace(GOOD, lz_complexity=0.8)])
    logged = monitor.take_metrics()
    assert logged["lz_complexity"] == 0.8
    assert logged["smoothed_lz_complexity"] == pytest.approx(0.7 * 0.9 + 0.3 * 0.8)
    assert monitor.take_metrics() == {}


@pytest.mark.parametrize("stop", range(9))
def test_a_restored_gate_goes_on_as_the_unbroken_one_does(stop, tmp_path):
    readings = [GOOD] + [COLLAPSED] * 5 + [GOOD] * 2
    unbroken, first, second = (Monitor(settings(gate_burn_in=0)) for _ in range(3))
    found = reviewed(first, readings[:stop])
    first.save(tmp_path)
    second.load(tmp_path)
    found |= reviewed(second, readings[stop:], stop + 1)
    assert len(found) == 2
    assert found == reviewed(unbroken, readings)
    assert second.take_metrics() == unbroken.take_metrics()


def test_the_state_of_the_first_format_loads_and_a_newer_one_is_refused(tmp_path):
    monitor = Monitor(settings())
    monitor.load(STORED)
    monitor.save(tmp_path)
    state = (tmp_path / "gate.json").read_text()
    assert state == (STORED / "gate.json").read_text()
    (tmp_path / "gate.json").write_text(state.replace('version": 1', 'version": 99'))
    with pytest.raises(UserError, match="format version 99"):
        monitor.load(tmp_path)
