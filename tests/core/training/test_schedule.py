import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from toolkit import Settings
from toolkit.settings.schedule import check_schedule, learning_rate


def assert_as_in_megatron(steps, warmup, style, **decay):
    is_count = isinstance(warmup, int)
    settings = Settings(
        max_steps=steps,
        learning_rate=1.25e-6,
        min_lr=1.25e-7,
        lr_decay_style=style,
        **{"lr_warmup_iters" if is_count else "lr_warmup_fraction": warmup},
        **decay,
    )
    optimizer = torch.optim.SGD([torch.zeros(1)])
    samples = decay.get("lr_decay_iters", steps) * 64  # Megatron counts samples, not steps.
    theirs = OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=1.25e-6,
        min_lr=1.25e-7,
        lr_warmup_steps=warmup * (64 if is_count else samples),
        lr_decay_steps=samples,
        lr_decay_style=style,
        start_wd=0.1,
        end_wd=0.1,
        wd_incr_steps=samples,
        wd_incr_style="constant",
        wsd_decay_steps=decay.get("lr_wsd_decay_iters", steps // 10) * 64,
        lr_wsd_decay_style=decay.get("lr_wsd_decay_style", "exponential"),
    )
    for step in range(1, steps + 1):
        theirs.step(64)
        expected = optimizer.param_groups[0]["lr"]
        assert learning_rate(settings, step) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("style", ["cosine", "linear", "constant", "WSD"])
@pytest.mark.parametrize(("steps", "warmup"), [(2000, 0.01), (33, 0.1), (10, 0.0), (33, 5)])
def test_megatrons_scheduler_gives_our_learning_rates(style, steps, warmup):
    assert_as_in_megatron(steps, warmup, style)


@pytest.mark.parametrize("end", [25, 60])
@pytest.mark.parametrize("shape", [None, "exponential", "linear", "cosine", "minus_sqrt"])
def test_so_it_does_where_the_decay_ends_before_or_after_the_run(shape, end):
    wsd = {"lr_wsd_decay_iters": 22, "lr_wsd_decay_style": shape} if shape else {}
    assert_as_in_megatron(50, 0.1, "WSD" if shape else "cosine", lr_decay_iters=end, **wsd)


@pytest.mark.parametrize(
    ("values", "severity"),
    [
        ({"lr_decay_iters": 10}, "error"),
        ({"lr_decay_style": "WSD", "lr_wsd_decay_iters": 91}, "error"),
        ({"lr_decay_style": "WSD", "lr_decay_iters": 200}, "warning"),
        ({"lr_wsd_decay_iters": 5}, "warning"),
        ({"lr_decay_style": "constant", "lr_decay_iters": 50}, "warning"),
    ],
)
def test_a_decay_inside_the_warm_up_is_refused_and_an_idle_flag_is_named(values, severity):
    findings = check_schedule(Settings(lr_warmup_iters=10, **values), frozenset(values))
    assert [finding.severity for finding in findings] == [severity]


def test_a_recipe_s_own_setting_of_one_of_these_names_keeps_its_meaning():
    class Own(Settings):
        lr_decay_iters: int = 3

    rates = [learning_rate(kind(lr_warmup_fraction=0.1), 50) for kind in (Own, Settings)]
    assert rates[0] == rates[1] > 0
