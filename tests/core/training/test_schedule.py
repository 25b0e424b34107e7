import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from toolkit import Settings
from toolkit.settings.schedule import learning_rate


@pytest.mark.parametrize("style", ["cosine", "linear", "constant"])
@pytest.mark.parametrize(("steps", "warmup"), [(2000, 0.01), (37, 0.1), (10, 0.0), (37, 5)])
def test_megatrons_scheduler_gives_our_learning_rates(style, steps, warmup):
    is_count = isinstance(warmup, int)
    settings = Settings(
        max_steps=steps,
        learning_rate=1.25e-6,
        min_lr=1.25e-7,
        lr_decay_style=style,
        **{"lr_warmup_iters" if is_count else "lr_warmup_fraction": warmup},
    )
    optimizer = torch.optim.SGD([torch.zeros(1)])
    samples = steps * 64  # Megatron counts samples, not steps.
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
    )
    for step in range(1, steps + 1):
        theirs.step(64)
        expected = optimizer.param_groups[0]["lr"]
        assert learning_rate(settings, step) == pytest.approx(expected, rel=1e-12, abs=0)
