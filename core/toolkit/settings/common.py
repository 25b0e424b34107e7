"""The settings that every recipe takes."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Subclass this and add fields, each with a one-line `description`. Each becomes a flag.

    Settings are shown in the plan and stored in the run folder, so secrets belong in the
    environment, which workers inherit.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,  # `toolkit list` and `--help` never validate.
    )

    heading: ClassVar[str] = "Every recipe"
    """The title in `--help` of the fields that this class adds."""

    aliases: ClassVar[Mapping[str, str | tuple[str, Any]]] = {}
    """Other spellings: `"--flag": "field"`, `"--switch": ("field", value)`, `"ENV": "field"`."""

    data_settings: ClassVar[tuple[str, ...]] = ()
    """Fields that name files. Where the recipe's file is there, a bare command is the real job."""

    schedule_lag: ClassVar[int] = 0
    """Step n takes the rate after n - lag steps: 0 in Megatron, and 1 in transformers."""

    output_dir: str | None = Field(
        None, min_length=1, description="The run folder. Default: a new one under outputs/."
    )
    resume_from_checkpoint: str | None = Field(
        None, min_length=1, description="A checkpoint, a run folder, or 'latest'."
    )

    engine: Literal["torch"] = Field("torch", description="The framework that trains.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to train. 'auto' is cuda if there is a GPU, else cpu."
    )
    precision: Literal["bf16", "fp32"] = Field(
        "fp32", description="Of the computation. Weights and optimizer state stay in fp32."
    )
    nproc: int = Field(1, ge=1, description="Workers on each node, one for each device.")
    nnodes: int = Field(1, ge=1, description="Nodes. Run the same command on each.")
    node_rank: int = Field(0, ge=0, description="Which node this is, from 0.")
    master_addr: str = Field("localhost", min_length=1, description="The address of node 0.")
    master_port: int | None = Field(
        None, ge=1, le=65535, description="The port on node 0. One node takes a free port."
    )

    max_steps: int = Field(100, ge=1, description="Optimizer steps in the whole run.")
    stop_at_step: int | None = Field(
        None, ge=1, description="Save and stop after this step, leaving the schedule alone."
    )
    micro_batch_size: int = Field(1, ge=1, description="Samples in one forward pass.")
    global_batch_size: int = Field(8, ge=1, description="Samples in one step, over all workers.")
    seed: int = Field(0, ge=0, lt=2**63, description="Fixes initial weights and the data order.")

    learning_rate: float = Field(1e-3, ge=0, description="The peak learning rate.")
    min_lr: float = Field(0.0, ge=0, description="The learning rate at the end of the decay.")
    lr_decay_style: Literal["cosine", "linear", "constant"] = Field(
        "cosine", description="The shape of the decay after warm-up."
    )
    lr_warmup_fraction: float = Field(
        0.0, ge=0, lt=1, description="The share of the steps spent on linear warm-up."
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
    report_to: tuple[str, ...] = Field(
        (), description="Trackers that get the metrics: tensorboard, mlflow, wandb."
    )

    @property
    def world_size(self) -> int:
        return self.nproc * self.nnodes

    @property
    def warmup_steps(self) -> float:
        return self.lr_warmup_fraction * self.max_steps

    @property
    def data_parallel_size(self) -> int:
        """How many ways a global batch is split. Override it where workers share one model."""
        return self.world_size
