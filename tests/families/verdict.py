"""One family through the real plan, model and task, against plain transformers and peft."""

import traceback
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import peft
import torch
import torch.nn.functional as F

from tests.families import shrinking
from tests.sft import reference, tiny
from tests.sft.one_step import ALONE, one_step
from toolkit import Machine
from toolkit.api.launching import make_plan
from toolkit.planning.plan import Request
from toolkit.plugins.registry import Registry
from toolkit.settings.resolve import Value
from toolkit_sft.planning import inspection

WORKS, REFUSED, UNTESTED = "works", "refused", "not run by transformers"
WRONG, CRASH, FALSE_REFUSAL = "WRONG LOSS", "CRASH AFTER LAUNCH", "FALSE REFUSAL"
# What makes a decoder of a family that is an encoder by default.
_AS_DECODER = {"is_decoder": True, "causal": True, "attn_type": "uni", "default_language": "en_XX"}
_TOLERANCE = 1e-4


class Verdict(Exception):
    """An outcome, and its reason."""


def judge(family):
    """The outcome and a note. It needs a process group, and works in the current folder."""
    tiny.write_rows("rows.jsonl", tiny.ROWS[:3])
    try:
        return WORKS, _try(family, Path(family).absolute())
    except Verdict as verdict:
        if verdict.args[0] != REFUSED or "its config has" not in verdict.args[1]:
            return verdict.args
    try:
        _try(family, Path(f"{family}-decoder").absolute(), **_AS_DECODER)
    except Verdict as verdict:
        return verdict.args
    return WORKS, "as a decoder; refused as an encoder"


def planned(folder, **values):
    """The plan, with its probe run in this process."""
    values = {"model_name": str(folder), "train_file": "rows.jsonl", "output_dir": "run", **values}
    values = {"precision": "fp32", "dev_fraction": 0, "clip_grad": 0, "max_steps": 2, **values}
    registry = Registry.discover()
    request = Request("local", flags=tuple(Value(*item, "flag") for item in values.items()))
    with patch.object(inspection, "run_probe", lambda name, *args: resolve_name(name)(*args)):
        return make_plan(registry, registry.find("qwen-lora-sft"), request, Machine(2, 2**36))


def launched(plan):
    """What the driver and a worker do before the first step."""
    run = plan.run
    run.folder.mkdir(exist_ok=True)
    for _, prepare in reversed([*plan.hooks.each("prepare")]):
        for prepared in prepare(run=run, say=lambda _: None):
            run = replace(run, prepared={**run.prepared, **prepared})
    model = plan.hooks.call.build_model(run=run, worker=ALONE)
    return plan.hooks.call.build_task(run=run, worker=ALONE, model=model, objective=None)


def _try(family, folder, **changes):
    with _failing_as(UNTESTED):
        kind = shrinking.save(family, folder, **changes)
        base = kind.from_pretrained(folder, dtype=torch.float32)
    values = {"micro_batch_size": 2, "global_batch_size": 4, "output_dir": f"{folder}-run"}
    plan = planned(folder, **values, gradient_checkpointing=base.supports_gradient_checkpointing)
    errors = [finding for finding in plan.findings if finding.severity == "error"]
    flaw = _flaw(base)
    if errors:
        true = flaw and flaw[0] in errors[0].message
        reason = errors[0].message.replace(str(folder), "it")
        raise Verdict(REFUSED if true else FALSE_REFUSAL, reason + ("" if true else f" [{flaw}]"))
    if flaw:
        raise Verdict(WRONG if flaw[1] is None else CRASH, f"not refused: {flaw}")

    with _failing_as(CRASH):
        task = launched(plan)
        for module in reference.draw_adapter(task.model.model).modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        (final := task.run.folder / "final").mkdir()
        task.export(final)
        ours = one_step(task)
        ours.pop("computed_tokens", None)
        aux_loss = ours.pop("aux_loss", 0)
        task.update(1e-3)
        model = peft.PeftModel.from_pretrained(base, final, is_trainable=True)
    with _failing_as(UNTESTED):
        theirs = _expected(model, [task.train[at] for at in range(len(task.train))])
    ours["loss"] += (task.settings.router_aux_loss_coef or 0) * aux_loss
    _compare(ours, theirs)
    notes = [f.code for f in task.startup_findings() if f.severity != "info"]
    if "not-causal" in notes:
        raise Verdict(WRONG, "a causal model is said to see later tokens")
    return ", ".join([*notes, *["with aux_loss"] * bool(aux_loss)])


@torch.no_grad()
def _flaw(base):
    """Why transformers cannot train it as a causal LM, in words that a refusal must have."""
    ids = torch.arange(20, 97)[None]
    other = torch.cat([ids[:, :12], ids[:, 12:] + 100], dim=1)
    run = partial(base, use_cache=False)
    try:
        one, two = run(input_ids=ids), run(input_ids=other)
    except Exception as error:
        return "text", _one_line(error)
    try:
        base.train()
        run(input_ids=ids)
    except ValueError as error:
        return "lengths", _one_line(error)
    loss, output = _own_loss(base, ids, ids)
    usual = F.cross_entropy(output.logits[0, :-1], ids[0, 1:])
    if output.get("aux_loss") is None and not torch.isclose(loss, usual):
        return "loss of its own", None
    if not torch.allclose(one.logits[:, :12], two.logits[:, :12], 0, 1e-5):
        return "later tokens", None
    return None


def _own_loss(model, ids, labels):
    """The loss that the model computes from labels, and its whole output."""
    run = partial(model, input_ids=ids, use_cache=False)
    if model.config.model_type == "git":  # Its own loss skips as many tokens as an image has.
        output = run()
        return F.cross_entropy(output.logits[0, :-1], labels[0, 1:]), output
    output = run(labels=labels)
    logits = output.logits[0]
    usual, unshifted = (
        F.cross_entropy(logits[:-1], labels[0, 1:]),
        F.cross_entropy(logits, labels[0]),
    )
    if abs(output.loss - unshifted) < min(1e-5, abs(output.loss - usual)):
        shifted = F.pad(labels[:, 1:], (0, 1), value=-100)  # BART's decoder leaves that to us.
        output = run(labels=shifted)
    return output.loss, output


def _expected(model, examples):
    """The losses and gradients of plain transformers and peft, one example at a time."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    found, count = {"loss": 0.0, "held_out": 0.0}, sum(learnt.sum() for _, learnt in examples)
    for ids, learnt in examples:
        ids, share = torch.tensor(ids)[None], float(learnt.sum() / count)
        labels = ids.where(torch.tensor(learnt), -100)
        with torch.no_grad():
            logits = model.eval()(input_ids=ids, use_cache=False).logits
        found["held_out"] += share * F.cross_entropy(logits[0, :-1], labels[0, 1:]).item()
        loss = share * _own_loss(model.train(), ids, labels)[0]
        loss.backward()
        found["loss"] += loss.item()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return found | {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


def _compare(ours, theirs):
    ours.pop("norm")
    if odd := ours.keys() ^ theirs.keys():
        raise Verdict(WRONG, f"peft loads other modules than we trained, such as {min(odd)}")
    for name in ("held_out", "loss"):
        if not abs(ours[name] - theirs[name]) <= 1e-5 * max(1, theirs[name]):
            raise Verdict(WRONG, f"{name} is {ours[name]:.6f}, and theirs {theirs[name]:.6f}")
    names = [name for name in theirs if torch.is_tensor(theirs[name])]
    mine, true = (torch.cat([side[name].flatten() for name in names]) for side in (ours, theirs))
    if not (error := (mine - true).norm() / true.norm()) <= _TOLERANCE:
        raise Verdict(WRONG, f"the gradients differ by {error:.2e} of their norm")


@contextmanager
def _failing_as(outcome):
    try:
        yield
    except Exception as error:
        raise Verdict(outcome, _one_line(error)) from error


def _one_line(error):
    where = traceback.extract_tb(error.__traceback__)[-3:]
    places = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in where[::-1])
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({places})"
