"""The settings that every recipe takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_serializer

# Each worker lists a step's samples, and the driver keeps a record of each worker.
_MAX_BATCH, _MAX_NPROC, _MAX_NODES = 2**22, 2**12, 2**17
WARM_UPS = ("lr_warmup_iters", "lr_warmup_fraction")  # Two ways to give one thing.
DECAY_SETTINGS = ("lr_decay_iters", "lr_wsd_decay_iters", "lr_wsd_decay_style")
# What any job has of the fields of `Settings`, and what only our loop has of `RunOptions`'.
_OF_ANY_JOB = (
    *("output_dir", "resume_from_checkpoint", "device"),
    *("nproc", "nnodes", "node_rank", "master_addr", "master_port"),
)
_LOOP_OPTIONS = (
    *("tf32", "deterministic", "background_saves"),
    *("early_stopping_patience", "load_best_model_at_end"),
)


def _tracker_names(words: tuple[str, ...]) -> tuple[str, ...]:
    """Commas and a repeated flag mean the same, and `none` cancels the names before it."""
    names: list[str] = []
    for name in map(str.strip, ",".join(words).split(",")):
        names = [] if name == "none" else [*names, name]
    return tuple(dict.fromkeys(filter(None, names)))


class RunOptions(BaseModel):
    """The settings that any job has, and that a resume may always change.

    A recipe may declare a field with one of these names for its own purpose. Core therefore reads
    them through `of`, and never from the recipe's settings.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,  # `toolkit list` and `--help` never validate.
    )

    heading: ClassVar[str] = "Supervision, trackers and Slurm"

    resume_with_changes: bool = Field(
        False, description="Resume although the data or the maths differ from the checkpoint's."
    )
    tf32: bool = Field(False, description="Run a GPU's fp32 products in TF32, which has 10 bits.")
    deterministic: bool = Field(
        False, description="Repeat and resume bit for bit on a GPU too, at some cost in speed."
    )
    keep_checkpoints: int = Field(
        0, ge=0, description="Keep only the last N checkpoints and the best; 0 keeps all."
    )
    early_stopping_patience: int = Field(
        0, ge=0, description="End after N evaluations in a row with no new best loss; 0 is never."
    )
    load_best_model_at_end: bool = Field(
        False, description="Make final/ from the checkpoint with the lowest held-out loss."
    )
    background_saves: bool = Field(
        True, description="Train on while a checkpoint is written, if memory has room for a copy."
    )
    report_to: Annotated[tuple[str, ...], AfterValidator(_tracker_names)] = Field(
        (), description="Trackers that get the metrics: tensorboard, mlflow, wandb, or none."
    )

    max_restarts: int = Field(0, ge=0, description="How many times to resume after a crash.")
    hang_timeout: float = Field(
        1800, ge=0, le=1e6, description="Seconds with no progress that end the run; 0 is no limit."
    )

    slurm: bool = Field(False, description="Submit the run to Slurm, on --nnodes nodes.")
    slurm_partition: str | None = Field(None, min_length=1, description="The job's partition.")
    slurm_time: str | None = Field(
        None, min_length=1, description="Its time limit, such as 4:00:00. It requeues until done."
    )
    slurm_account: str | None = Field(None, min_length=1, description="The account to charge.")
    slurm_option: tuple[str, ...] = Field(
        (), description="More of sbatch's options, without their dashes: qos=high, exclusive."
    )
    slurm_save_seconds: int = Field(
        300, ge=1, le=65535, description="How long before the time limit to save and requeue."
    )

    @staticmethod
    def of(settings: "Settings") -> "RunOptions":
        """Core's options. One that the recipe redefines gets core's default value."""
        ours = (name for name in RunOptions.model_fields if not redefines(settings, name))
        return RunOptions.model_construct(**{name: getattr(settings, name) for name in ours})


class Settings(RunOptions):
    """Subclass this and add fields, each with a one-line `description`. Each becomes a flag.

    Settings are shown in the plan and stored in the run folder, so secrets belong in the
    environment, which workers inherit.

    Class variables, which a subclass may set:
        heading: The title in `--help-all` of the fields that this class adds.
        aliases: Other spellings: `"--flag": "field"`, `"--switch": ("field", value)`, and
            `"VARIABLE": "field"`.
        data_settings: Fields that name files. If one of the recipe's files exists, a bare command
            runs the real job and not the local profile.
        main_settings: The fields that `--help` shows. With none listed, it shows the first few.
        free_on_resume: Fields that a resume may change, such as a layout, added to the base
            classes'. Once a class lists some, changing any other of its fields is an error and not
            a warning. List the data's fields too, since `data_fingerprint` checks the data itself.
        schedule_lag: Step n takes the learning rate after n - lag steps. It is 0 in Megatron, and 1
            in transformers.
        uses_loop: False if the workers call `run_trainer` in place of the toolkit's loop. The
            loop's settings, such as `max_steps`, are then not flags and are not stored.
    """

    heading: ClassVar[str] = "Every recipe"
    aliases: ClassVar[Mapping[str, str | tuple[str, Any]]] = {}
    data_settings: ClassVar[tuple[str, ...]] = ()
    main_settings: ClassVar[tuple[str, ...]] = (
        *("output_dir", "resume_from_checkpoint", "nproc", "precision", "max_steps"),
        *("global_batch_size", "micro_batch_size", "learning_rate", "save_steps"),
    )
    free_on_resume: ClassVar[tuple[str, ...]] = (
        *("output_dir", "resume_from_checkpoint", "stop_at_step"),
        *("device", "nproc", "nnodes", "node_rank", "master_addr", "master_port"),
        *("micro_batch_size", "save_steps", "eval_steps", "logging_steps"),
        *RunOptions.model_fields,
    )
    schedule_lag: ClassVar[int] = 0
    uses_loop: ClassVar[bool] = True
    _add_on_fields: ClassVar[tuple[str, ...]] = ()
    _schedules: ClassVar[Mapping[str, Callable[[float], float]]] = {}

    output_dir: str | None = Field(
        None, min_length=1, description="The run folder. Default: a new one under outputs/."
    )
    resume_from_checkpoint: str | None = Field(
        None,
        min_length=1,
        description="A checkpoint, a run folder, 'latest', or 'auto' to resume if possible.",
    )

    engine: Literal["torch"] = Field("torch", description="The framework that trains.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to train. 'auto' is cuda if there is a GPU, else cpu."
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "fp32",
        description="The compute dtype; 'auto' is the device's fastest. Master weights are fp32.",
    )
    nproc: int = Field(
        1, ge=1, le=_MAX_NPROC, description="Workers on each node, one for each device."
    )
    nnodes: int = Field(1, ge=1, le=_MAX_NODES, description="Nodes. Run the same command on each.")
    node_rank: int = Field(0, ge=0, description="Which node this is, from 0.")
    master_addr: str = Field("localhost", min_length=1, description="The address of node 0.")
    master_port: int | None = Field(
        None, ge=1, le=65535, description="The port on node 0. One node takes a free port."
    )

    max_steps: int = Field(100, ge=1, description="Optimizer steps in the whole run.")
    stop_at_step: int | None = Field(
        None, ge=1, description="Save and stop after this step, leaving the schedule alone."
    )
    micro_batch_size: int = Field(
        1, ge=1, le=_MAX_BATCH, description="Samples in one forward pass."
    )
    global_batch_size: int = Field(
        8, ge=1, le=_MAX_BATCH, description="Samples in one step, over all workers."
    )
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes initial weights and the data order.")

    learning_rate: float = Field(1e-3, ge=0, description="The peak learning rate.")
    min_lr: float = Field(0.0, ge=0, description="The learning rate at the end of the decay.")
    lr_decay_style: Literal["cosine", "linear", "constant", "WSD"] = Field(
        "cosine", description="The shape of the decay after warm-up. WSD is stable, then decays."
    )
    lr_decay_iters: int | None = Field(
        None, ge=1, description="The step at which the decay reaches --min-lr. Default: the last."
    )
    lr_wsd_decay_iters: int | None = Field(
        None, ge=1, description="The steps of WSD's decay. Default: a tenth of the schedule."
    )
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine", "minus_sqrt"] = Field(
        "exponential", description="The shape of WSD's decay."
    )
    lr_warmup_fraction: float = Field(
        0.0, ge=0, lt=1, description="The share of the schedule spent on linear warm-up."
    )
    lr_warmup_iters: int | None = Field(
        None, ge=0, description="The steps of linear warm-up, in place of --lr-warmup-fraction."
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay. It skips 1-D parameters.")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's first-moment decay.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's second-moment decay.")
    adam_eps: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    clip_grad: float = Field(1.0, ge=0, description="The largest gradient norm; 0 is no limit.")

    save_steps: int = Field(0, ge=0, description="Steps between checkpoints; 0 is at the end only.")
    eval_steps: int = Field(
        0, ge=0, description="Steps between evaluations; 0 is at the start and the end only."
    )
    logging_steps: int = Field(1, ge=1, description="Steps between metrics events.")

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Lists the fields in the docstring, since `help()` shows nothing else of them."""
        fields = (
            f"    {name}: {info.description or ''}" for name, info in cls.model_fields.items()
        )
        cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Attributes:", *fields])

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unused = unused_fields(type(self))
        return {name: value for name, value in dump(self).items() if name not in unused}

    @property
    def world_size(self) -> int:
        return self.nproc * self.nnodes

    @property
    def activation_bytes(self) -> int:
        """The bytes per element in `precision`."""
        return 4 if self.precision == "fp32" else 2

    @property
    def warmup_steps(self) -> float:
        if (count := warmup_count(self)) is not None:
            return count
        has_end = self.lr_decay_iters and not redefines(self, "lr_decay_iters")
        return self.lr_warmup_fraction * ((has_end and self.lr_decay_iters) or self.max_steps)

    @property
    def data_parallel_size(self) -> int:
        """How many ways a global batch is split. Override it where workers share one model."""
        return self.world_size


Settings.__pydantic_init_subclass__()


def redefines(settings: Settings, name: str) -> bool:
    """Whether the recipe declares one of core's settings again, and so gives it its own meaning."""
    later = (c for c in type(settings).__mro__ if c not in (Settings, RunOptions))
    return any(name in inspect.get_annotations(c) for c in later)


def unused_fields(settings: type[Settings]) -> set[str]:
    """The loop's fields, in a recipe that has no loop and does not declare them again."""
    if settings.uses_loop:
        return set()
    own = (c for c in settings.__mro__ if c not in (Settings, RunOptions))
    of_loop = {*inspect.get_annotations(Settings), *_LOOP_OPTIONS} & Settings.model_fields.keys()
    return of_loop.difference(_OF_ANY_JOB, *map(inspect.get_annotations, own))


def with_unset(settings: type[Settings], dump: Mapping[str, Any]) -> dict[str, Any]:
    """`dump`, and None for each setting that is left out of it while unset, as `mirror_to` is."""
    fields = settings.model_fields.items()
    optional = (name for name, field in fields if field.exclude_if and field.default is None)
    return {name: dump.get(name) for name in (*dump, *optional)}


def warmup_count(settings: Settings) -> int | None:
    """`--warmup-steps`, unless the recipe has a setting of its own under that field's name."""
    count = settings.lr_warmup_iters
    return None if count is None or redefines(settings, "lr_warmup_iters") else count


def best_flags(settings: Settings) -> list[str]:
    """Those of the flags that act on the best checkpoint which this run has on."""
    options = RunOptions.of(settings)
    flags = {
        "--early-stopping-patience": options.early_stopping_patience,
        "--load-best-model-at-end": options.load_best_model_at_end,
    }
    return [flag for flag, value in flags.items() if value]


def is_fp16(settings: Settings) -> bool:
    """Whether core's fp16 loss scaling applies. It does not if the recipe redefines precision."""
    return settings.precision == "fp16" and not redefines(settings, "precision")
