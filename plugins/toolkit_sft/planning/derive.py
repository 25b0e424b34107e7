"""Settings that follow from others. Core applies each only where the user gave none."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from toolkit import Machine, Run
from toolkit_sft.data.prefixes import LEAST_GAIN
from toolkit_sft.planning.init_adapter import inherited
from toolkit_sft.planning.inspection import context_length, pinned_model, study_run
from toolkit_sft.planning.sharing import share_saved, why_impossible
from toolkit_sft.settings import DpoSettings, SftSettings, kind_of, method_of

Derived = Iterator[tuple[str, Any, str]]


def derive(run: Run[SftSettings], machine: Machine) -> dict[str, tuple[Any, str]]:
    derived = {}
    compiling = partial(_compiling, machine)
    rules = inherited, _folder, _workers, _length, _attention, _tokens, _batch, _steps, _path
    for rule in (*rules, _router, _sharing, _beta, compiling):
        for name, value, reason in rule(run):
            if name not in run.given:
                derived[name] = (value, reason)
                run = replace(run, settings=run.settings.model_copy(update={name: value}))
    return derived


def _folder(run: Run[SftSettings]) -> Derived:
    if run.settings.output_dir is None and run.profile != "local":
        if run.settings.init_adapter:  # That name is likely to be the earlier run's.
            return
        tag = run.settings.model_name.replace("/", "_").replace(":", "_")
        method = "full_log_sft" if kind_of(run.settings) == "examples" else method_of(run.settings)
        yield "output_dir", f"outputs/{tag}_{method}", "from the model's name"


def _workers(run: Run[SftSettings]) -> Derived:
    if "gpu_count" in run.given and run.settings.gpu_count is not None:
        yield "nproc", max(1, run.settings.gpu_count), "from --gpu-count"
    elif run.settings.nproc != run.settings.gpu_count:
        yield "gpu_count", None, "since --nproc sets the workers"


def _tokens(run: Run[SftSettings]) -> Derived:
    wanted, micro = run.settings.tokens_per_worker, run.settings.micro_batch_size
    if wanted and "global_batch_size" not in run.given and (mean := _mean_tokens(run)):
        passes = max(1, round(wanted / mean / micro))
        yield "gradient_accumulation_steps", passes, "from --tokens-per-worker"


def _mean_tokens(run: Run[SftSettings]) -> float:
    """In a sample, or 0 if the data cannot be read."""
    train = study_run(run).survey.train
    per_sample = 2 if kind_of(run.settings) == "pairs" else 1
    return train.tokens / train.lengths.total() * per_sample if train.lengths else 0


def _batch(run: Run[SftSettings]) -> Derived:
    settings, passes = run.settings, run.settings.gradient_accumulation_steps
    total, workers, micro = (
        settings.global_batch_size,
        settings.world_size,
        settings.micro_batch_size,
    )
    reason = "from the batch sizes"
    if "global_batch_size" not in run.given:
        # As in the original script, the global batch grows with the micro-batch, not with GPUs.
        if not (passes and settings.tokens_per_worker):
            passes = passes or math.ceil(total / workers)
            yield "gradient_accumulation_steps", passes, reason
        yield "global_batch_size", micro * passes * workers, reason
    elif total % workers == 0:
        share = total // workers
        if "micro_batch_size" not in run.given:
            fixed = passes and share % passes == 0 and share // passes
            micro = fixed or math.gcd(micro, share)
            yield "micro_batch_size", micro, reason
        yield "gradient_accumulation_steps", max(1, share // micro), reason


def _length(run: Run[SftSettings]) -> Derived:
    positions = context_length(pinned_model(run))
    if isinstance(positions, int) and 1 < positions < run.settings.max_length:
        yield "max_length", positions, "the model's limit"


def _attention(run: Run[SftSettings]) -> Derived:
    facts = study_run(run).model
    if facts and facts.attention == "eager":
        yield "attn_implementation", "eager", "since the model has no sdpa"
    had_sdpa = run.resume and run.resume.settings.get("attn_implementation") != "eager"
    if facts and facts.caps_scores and run.settings.attn_implementation == "sdpa" and not had_sdpa:
        yield "attn_implementation", "eager", "since sdpa leaves out the model's soft cap"


def _steps(run: Run[SftSettings]) -> Derived:
    epochs = run.settings.num_train_epochs
    if epochs is not None and (sequences := study_run(run).survey.train_sequences):
        # As a fraction, since 1.1 * 50 is above 55 in floating point.
        steps = math.ceil(Fraction(str(epochs)) * run.settings.steps_per_epoch(sequences))
        yield "max_steps", steps, "from the epochs and the data"


def _path(run: Run[SftSettings]) -> Derived:
    if run.resume:  # A checkpoint without the setting gave each micro-batch a pass of its own.
        yield "packing", run.resume.settings.get("packing", False), "as in the checkpoint"
    # The paths draw different dropout masks. A checkpoint without the setting used the plain path.
    if run.resume and run.settings.lora_dropout:
        yield "fast_path", run.resume.settings.get("fast_path", False), "as in the checkpoint"


def _sharing(run: Run[SftSettings]) -> Derived:
    if run.resume:  # A checkpoint without these settings had neither.
        for name, before in (("shared_prefixes", False), ("shuffle_unit", "sequences")):
            yield name, run.resume.settings.get(name, before), "as in the checkpoint"
        return
    settings, study = run.settings, study_run(run)
    if kind_of(settings) == "rated":  # KTO's passes for the reference share each prompt.
        return
    if study.model and not why_impossible(settings, study.model):
        saved = share_saved(settings, study.survey, study.model)
        if saved is not None and saved < LEAST_GAIN:
            yield "shared_prefixes", False, f"since they would save {saved:.0%} of the tokens"


def _beta(run: Run[SftSettings]) -> Derived:
    s, usual = run.settings, DpoSettings.model_fields["beta"].default
    if isinstance(s, DpoSettings) and s.loss_type == "simpo" and s.beta == usual:
        yield "beta", 2.0, "since SimPO's rewards are means over tokens"


def _router(run: Run[SftSettings]) -> Derived:
    # A checkpoint without the setting was trained without the load-balancing loss.
    if (facts := study_run(run).model) and facts.router_loss is not None:
        then = run.resume and run.resume.settings.get("router_aux_loss_coef", 0.0)
        if then is not None:
            yield "router_aux_loss_coef", then, "as in the checkpoint"
        elif run.settings.router_aux_loss_coef is None and facts.router_loss:
            yield "router_aux_loss_coef", facts.router_loss, "from the model's config"


def _compiling(machine: Machine, run: Run[SftSettings]) -> Derived:
    settings, study = run.settings, study_run(run)
    facts, lengths = study.model, study.survey.train.lengths
    if not (settings.fast_path and facts and lengths) or facts.plain_because:
        return
    mean = _mean_tokens(run)
    if settings.shared_prefixes and not why_impossible(settings, facts):
        mean *= 1 - (share_saved(settings, study.survey, facts) or 0)
    for name, (value, reason) in settings.derive_compiling(machine, facts.total, mean).items():
        yield name, value, reason
