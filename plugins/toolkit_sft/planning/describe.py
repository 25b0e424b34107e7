"""The fine-tune's part of the plan."""

from toolkit import Description, Run
from toolkit_sft.data import builtin
from toolkit_sft.data.report import CUT_COMPLETION, CUT_PROMPT, FileReport, Survey
from toolkit_sft.planning.environment import chosen_gpus
from toolkit_sft.planning.init_adapter import adapter_of
from toolkit_sft.planning.inspection import ModelFacts, Study, study_run
from toolkit_sft.planning.memory import Step, has_reference, is_fast, lasting_parts, moment_bytes
from toolkit_sft.planning.sharing import share_saved, why_impossible
from toolkit_sft.settings import DpoSettings, KtoSettings, SftSettings, kind_of, method_of

_FP32, _MOST_SOURCES = 4, 20


def describe_run(run: Run[SftSettings]) -> Description:
    settings, study = run.settings, study_run(run)
    facts = study.model
    rows = {
        "Model": f"{settings.model_name} ({facts.architecture if facts else 'cannot be read'})",
        "Method": _method(settings, facts),
        "Data": _data(settings, study.survey),
        "Held out": _held_out(settings, study.survey),
        "Tokens": _tokens(settings, study),
        "Optimizer": settings.optim
        + (
            " (a CPU does no paging)"
            if "paged" in settings.optim and settings.device == "cpu"
            else ""
        ),
    }
    if (adapter := adapter_of(run)) or settings.init_adapter:
        rows["Method"] += f"\nstarting from {adapter.path if adapter else settings.init_adapter}"
    if trained := study.tokenizing and study.tokenizing.vocabulary.rows:
        new = sum(row.is_new for row in trained)
        rows["Method"] += f"\ntokens whose embeddings are trained: {len(trained):,} ({new:,} new)"
    if settings.modules_to_save:
        rows["Method"] += f"\ntrained whole: {', '.join(settings.modules_to_save)}"
    if isinstance(settings, DpoSettings | KtoSettings):
        rows["Loss"] = _objective(settings, study.survey)
    if facts and (prefixes := _prefixes(settings, study, facts)):
        rows["Prefixes"] = prefixes
    if study.kept:
        rows |= _stored(study)
    if gpus := chosen_gpus(settings):
        names = " and ".join(f"GPU {gpu}" for gpu in gpus)
        unused = "; on the CPU it only sets the workers" if settings.device == "cpu" else ""
        rows["GPUs"] = f"--gpu-count {settings.gpu_count} means {names}{unused}"
    if facts is None:
        return Description(rows)
    step = Step(settings, study, facts)
    return Description(
        rows,
        total_parameters=facts.total,
        trainable_parameters=facts.trainable,
        memory_per_device_bytes=int(sum(lasting_parts(settings, facts).values())),
        checkpoint_bytes=(_FP32 * (1 + has_reference(settings)) + moment_bytes(settings))
        * facts.trainable,
        final_bytes=_FP32 * (facts.trainable if settings.lora_r else facts.total),
        next_command=["toolkit", "generate", str(run.folder)],
        peak_memory_parts=step.peak_parts(),
        hidden_state_bytes=step.width * step.tokens * facts.sizes.hidden,
        rehearsal_stand_ins="toolkit_sft.engine.rehearsal:stand_in",
    )


def _method(s: SftSettings, facts: ModelFacts | None) -> str:
    method = "every weight is trained"
    if s.lora_r:
        name = "DoRA" if s.use_dora else "LoRA"
        method = f"{name} of rank {s.lora_r}, alpha {s.lora_alpha:g}, dropout {s.lora_dropout:g}"
        method += f", on {facts.adapted_layers} linear layers" if facts else ""
    fast = facts and is_fast(s, facts)
    extras = {
        "rank-stabilized scaling": s.use_rslora,
        "base in NF4": s.load_in_4bit,
        "sharded with FSDP2": s.fsdp,
        "gradient checkpointing": s.gradient_checkpointing,
        "fast path": fast,
        "short sequences share a pass": s.packing,
    }
    return "; ".join([method, *(text for text, on in extras.items() if on)])


def _objective(s: DpoSettings | KtoSettings, survey: Survey) -> str:
    name = "SimPO" if s.loss_type == "simpo" else method_of(s).upper()
    text = f"{name}, with beta {s.beta:g}"
    if isinstance(s, KtoSettings):
        good, bad = (survey.train.ratings[rating] for rating in ("good", "bad"))
        text += f"; {good:,} good answers of weight {s.desirable_weight:g}"
        text += f", and {bad:,} bad of weight {s.undesirable_weight:g}"
    if has_reference(s):
        start = "--init-adapter" if s.init_adapter else "the base model"
        text += f"\nthe reference is where the run starts: {start}"
    return text


def _prefixes(s: SftSettings, study: Study, facts: ModelFacts) -> str | None:
    if because := why_impossible(s, facts):
        return f"not shared: {because}" if s.shared_prefixes else None
    if (saved := share_saved(s, study.survey, facts)) is None:
        return None
    how = "shared, which saves" if s.shared_prefixes else "not shared; that would save"
    return f"{how} {saved:.0%} of the tokens"


def _file(report: FileReport) -> str:
    kind = "generated" if report.name in builtin.SETS else report.layout
    skipped = f", and {len(report.problems):,} invalid" if report.problems else ""
    return f"{report.name} ({kind}): {report.rows:,} row{'s' * (report.rows != 1)}{skipped}"


def _data(settings: SftSettings, survey: Survey) -> str:
    reports, total = survey.train_sources or [survey.train], survey.train_sequences
    if not total:
        return "\n".join(map(_file, reports))
    epochs = settings.max_steps / settings.steps_per_epoch(total)
    lines = _mix(survey, epochs * total) if reports[1:] else [_file(survey.train)]
    rows = sum(share.rows for share in survey.shares)
    sample = f", from a sample of {rows:,} rows" if settings.max_train_rows else ""
    unit = {"examples": "sequences", "pairs": "pairs", "rated": "answers"}[kind_of(settings)]
    return "\n".join([*lines, f"{total:,} {unit} to train on{sample}; epochs: {epochs:.3g}"])


def _mix(survey: Survey, drawn: float) -> list[str]:
    """Each source's part of the `drawn` sequences, and of the loss, which is a mean over tokens."""
    weights = [share.weight or share.sequences for share in survey.shares]
    supervised = [
        weight * report.supervised_tokens / max(report.lengths.total(), 1)
        for weight, report in zip(weights, survey.train_sources, strict=True)
    ]
    lines = []
    for at, report in enumerate(survey.train_sources[:_MOST_SOURCES]):
        part = weights[at] / sum(weights)
        epochs = part * drawn / max(survey.shares[at].sequences, 1)
        of_loss = f", {supervised[at] / sum(supervised):.0%} of the loss" if any(supervised) else ""
        lines += [_file(report), f"  {part:.0%} of the sequences{of_loss}; epochs: {epochs:.3g}"]
    rest = len(weights) - _MOST_SOURCES
    return lines + [f"and {rest:,} more sources"] * (rest > 0)


def _stored(study: Study) -> dict[str, str]:
    survey, report = study.survey, study.survey.train
    return {
        "Data": f"{survey.train_sequences:,} sequences to train on, as stored in {study.kept}",
        "Held out": f"{survey.dev_rows:,} stored sequences",
        "Tokens": f"{report.tokens:,}, of which {report.supervised_tokens:,} are supervised",
    }


def _held_out(settings: SftSettings, survey: Survey) -> str:
    if survey.dev:
        is_sample = settings.max_dev_rows == survey.dev_rows != survey.dev.rows
        part = f", of which {survey.dev_rows:,} are used" * is_sample
        return "\n".join(map(_file, survey.dev_sources[:_MOST_SOURCES])) + part
    reason = f"{settings.dev_file} is not there" if settings.dev_file else "there is no dev file"
    if not survey.dev_rows:
        return f"nothing: {reason}, and no rows are split off"
    return f"{survey.dev_rows:,} rows, split off with seed {settings.seed}, since {reason}"


def _tokens(s: SftSettings, study: Study) -> str:
    limits = (
        f"at most {s.max_length:,} a sequence, {s.max_prompt_length:,} a prompt and "
        f"{s.max_completion_length:,} an answer"
    )
    report = study.survey.train
    if study.tokenizing is None or not report.rows:
        return limits
    own = "the model's" if study.tokenizing.own_template else "plain User/Assistant"
    return (
        f"{report.tokens:,}, of which {report.supervised_tokens:,} are supervised; {limits}\n"
        f"rows cut: {report.remarks[CUT_PROMPT]:,} in the prompt ({s.truncate}), "
        f"{report.remarks[CUT_COMPLETION]:,} in the answer\n"
        f"chat template: {s.chat_template or own}; a turn ends with {study.tokenizing.end_of_turn}"
    )
