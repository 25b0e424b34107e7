"""Preflight for a fine-tune."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from toolkit import Finding, Machine, Run, UserError
from toolkit_sft.planning import base_model, init_adapter
from toolkit_sft.planning.environment import chosen_gpus
from toolkit_sft.planning.fast_path import slow_paths
from toolkit_sft.planning.inspection import ModelFacts, context_length, pinned_model, study_run
from toolkit_sft.settings import DpoSettings, KtoSettings, SftSettings, kind_of

# What gives a checkpoint's tensors their names, shapes and meaning.
_FIXED_ON_RESUME = ("lora_r", "lora_target_modules", "use_dora", "add_tokens", "modules_to_save")
_MOST_IMBALANCE = 2


def check_run(run: Run[SftSettings], machine: Machine) -> list[Finding]:
    settings, study = run.settings, study_run(run)
    findings = [
        *_devices(settings, machine),
        *_options(run),
        *Finding.gather(init_adapter.findings(run)),
        *study.findings,
        *_model(run),
        *_data(run),
        *_preferences(run),
        *_resume(run),
    ]
    if facts := study.model:
        findings += slow_paths(settings, facts.plain_because, facts.has_linear_attention)
        findings += _family(run, facts)
    return findings


def _family(run: Run[SftSettings], facts: ModelFacts) -> Iterator[Finding]:
    if facts.caps_scores and run.settings.attn_implementation == "sdpa":
        message = "The model soft-caps its attention scores, and sdpa leaves that out."
        fix = "For a new run, pass --attn-implementation eager, or flash_attention_2."
        yield Finding("warning", "soft-cap", message, fix)
    for finding in facts.findings:
        begun = run.resume and finding.code == "not-causal"  # A stored run must resume.
        yield replace(finding, severity="warning") if begun else finding
    if run.settings.gradient_checkpointing and not facts.can_recompute:
        message = f"{facts.architecture} has no gradient checkpointing."
        yield Finding("error", "model", message, "Pass --no-gradient-checkpointing.")
    if run.settings.router_aux_loss_coef and facts.router_loss is None:
        message = f"{facts.architecture} has no load-balancing loss in transformers."
        yield Finding("error", "options", message, "Drop --router-aux-loss-coef.")


def _devices(settings: SftSettings, machine: Machine) -> Iterator[Finding]:
    gpus = chosen_gpus(settings)
    if gpus and len(gpus) != settings.nproc:
        message = f"--gpu-count {settings.gpu_count} and --nproc {settings.nproc} disagree."
        yield Finding("error", "gpu-count", message, "Give only one of them.")
    if settings.device == "cuda" and gpus == [1] and len(machine.accelerators) == 1:
        message = "--gpu-count 1 means GPU 1, the second; this machine has only GPU 0."
        yield Finding("error", "devices", message, "Pass --gpu-count 0.")


def _options(run: Run[SftSettings]) -> Iterator[Finding]:
    s = run.settings
    passes = s.gradient_accumulation_steps or 1
    product = s.micro_batch_size * passes * s.world_size
    if "gradient_accumulation_steps" in run.given and product != s.global_batch_size:
        message = (
            f"--global-batch-size is {s.global_batch_size}, but micro-batch {s.micro_batch_size} × "
            f"accumulation {passes} × workers {s.world_size} is {product}."
        )
        yield Finding("error", "batch", message, "Give the global batch or the accumulation.")
    if s.load_in_4bit and s.fsdp:
        message = "--fsdp cannot shard the weights of --load-in-4bit."
        yield Finding("error", "options", message, "Choose one of the two.")
    of_adapters = "load_in_4bit", "use_dora", "use_rslora", "modules_to_save"
    adapter_only = [name for name in of_adapters if getattr(s, name)]
    if adapter_only and s.lora_r == 0:
        message = f"{_flag(adapter_only[0])} needs an adapter, and --lora-r 0 has none."
        yield Finding("error", "options", message, "Drop one of the two.")
    if {"max_steps", "num_train_epochs"} <= run.given:
        message = f"--max-steps {s.max_steps} is used, and --num-train-epochs is not."
        yield Finding("info", "options", message)


def _model(run: Run[SftSettings]) -> Iterator[Finding]:
    settings, positions = run.settings, context_length(pinned_model(run))
    if isinstance(positions, UserError):
        return
    if positions and settings.max_length > positions:
        message = f"--max-length is {settings.max_length}; the model has {positions} positions."
        yield Finding("error", "length", message, f"Pass --max-length {positions}.")
    try:
        if folder := base_model.local_folder(settings.model_name):
            base_model.check_weights(folder)
    except UserError as error:
        yield from error.findings


def _data(run: Run[SftSettings]) -> Iterator[Finding]:
    survey, options = study_run(run).survey, run.options
    selects = options.early_stopping_patience or options.load_best_model_at_end
    if selects and survey.train_sequences and not survey.dev_rows:
        message = "Early stopping and the best model need held-out rows, and there are none."
        yield Finding("error", "best", message, "Give a --dev-file, or raise --dev-fraction.")
    # A recipe that extends this one and names the answer's field itself may read the others.
    chosen_by_recipe = run.settings.completion_field and "completion_field" not in run.given
    for finding in survey.findings(run.settings.skip_invalid):
        if not (chosen_by_recipe and finding.code == "unread"):
            yield finding


def _preferences(run: Run[SftSettings]) -> Iterator[Finding]:
    s = run.settings
    if kind_of(s) == "examples":
        return
    for name in ("text_field", "router_aux_loss_coef"):
        if getattr(s, name):
            yield Finding(
                "error", "options", f"A preference tune has no {_flag(name)}.", "Drop it."
            )
    if isinstance(s, DpoSettings) and "simpo_gamma" in run.given and s.loss_type != "simpo":
        message = "--simpo-gamma has no effect without --loss-type simpo."
        yield Finding("warning", "options", message)
    if isinstance(s, KtoSettings) and s.loss_type == "kto":
        yield from _kto(s, study_run(run).survey.train.ratings)


def _kto(s: KtoSettings, ratings: Counter[str]) -> Iterator[Finding]:
    if s.global_batch_size < 2:
        message = "KTO estimates its KL term across a step's answers, and a step has only one."
        yield Finding("error", "batch", message, "Raise --global-batch-size to 8 or more.")
    good, bad = ratings["good"] * s.desirable_weight, ratings["bad"] * s.undesirable_weight
    if ratings and max(good, bad) > _MOST_IMBALANCE * min(good, bad):
        message = f"With their weights, good answers count {good:,.0f} and bad ones {bad:,.0f}."
        fix = "KTO works best near balance. Set --desirable-weight or --undesirable-weight."
        yield Finding("warning", "imbalance", message, fix)


def _resume(run: Run[SftSettings]) -> Iterator[Finding]:
    if run.resume is None or "optim" not in (then := run.resume.settings):
        return
    now = run.settings.model_dump(mode="json")
    fixed = list(_FIXED_ON_RESUME)
    if _optimizer_state(then["optim"]) != _optimizer_state(now["optim"]):
        fixed.append("optim")
    if "torch" not in now["optim"] and (now["fsdp"] or then["fsdp"]):
        fixed += ["fsdp", "nproc", "nnodes"]  # bitsandbytes keeps its state for each shard.
    if "shuffle_unit" not in then and now["shuffle_unit"] != "sequences":
        message = (
            "The checkpoint's run shuffled sequences, so --shuffle-unit would reorder its data."
        )
        yield Finding("error", "resume", message, "Drop the flag.")
    if then.get("loss_type") == "simpo":  # It keeps no reference for another loss to use.
        fixed.append("loss_type")
    for name in fixed:
        if now[name] != (was := then.get(name, [])):
            message = f"The checkpoint cannot be loaded with another {_flag(name)}: it had {was}."
            yield Finding("error", "resume", message, "Resume with the same value.")


def _optimizer_state(name: str) -> tuple[bool, bool]:
    return "torch" in name, "8bit" in name


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
