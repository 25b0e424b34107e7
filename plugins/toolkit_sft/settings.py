"""The settings of a fine-tune and of a preference tune. Their values are in `toolkit_recipes/`."""

import math
from functools import cache
from importlib.resources import files
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from toolkit import CompileSettings, Recipe, Role, Settings

Kind = Literal["examples", "pairs", "rated"]  # What a sample is.
RECIPES: dict[Kind, str] = {"examples": "qwen-lora-sft", "pairs": "lora-dpo", "rated": "lora-kto"}


class Data(Settings):
    heading: ClassVar[str] = "Data"

    train_file: Annotated[str, Role.BLEND] = Field(
        min_length=1, description="Files, folders or hub datasets. With weights: 0.3 a 0.7 b."
    )
    dev_file: Annotated[str | None, Role.BLEND] = Field(
        None, min_length=1, description="Rows to evaluate on. With none, some are held out."
    )
    max_train_rows: int | None = Field(
        None, ge=1, description="Train on a random sample of at most this many rows."
    )
    dev_fraction: float = Field(0.05, ge=0, lt=1, description="The share that is then held out.")
    max_dev_rows: int | None = Field(
        None, ge=1, description="The most rows to evaluate on. Default: a dev file, or 500."
    )
    prompt_field: str | None = Field(
        None, min_length=1, description="The key or column of the prompt, if none is detected."
    )
    completion_field: str | None = Field(
        None, min_length=1, description="The key or column of the answer, if none is detected."
    )
    text_field: str | None = Field(
        None, min_length=1, description='The key or column of raw text, if it is not "text".'
    )
    input_separator: str = Field(
        "\n\n", description="What joins a row's instruction and its input. Default: a blank line."
    )
    skip_invalid: bool = Field(False, description="Leave out bad rows, and count them.")
    chat_template: str | None = Field(
        None,
        min_length=1,
        description="A Jinja file, or builtin:alpaca, in place of the model's own.",
    )
    max_length: Annotated[int, Role.SEQUENCE_LENGTH] = Field(
        ge=2, description="The most tokens in one sequence."
    )
    max_prompt_length: int = Field(ge=1, description="The most tokens before an answer.")
    max_completion_length: int = Field(ge=1, description="The most tokens in one answer.")
    truncate: Literal["middle", "head", "tail"] = Field(
        "middle", description="The part of its content that an over-long prompt loses."
    )


class Model(Settings):
    heading: ClassVar[str] = "Model and adapter"

    model_name: str = Field(min_length=1, description="A Hugging Face folder or hub name.")
    trust_remote_code: bool = Field(False, description="Run code that comes with the model.")
    attn_implementation: str = Field(
        min_length=1, description="As transformers names it: sdpa, eager, ..."
    )
    lora_r: int = Field(ge=0, description="The adapter's rank; 0 trains the whole model.")
    lora_alpha: float = Field(gt=0, description="The adapter's output is scaled by alpha / rank.")
    lora_dropout: float = Field(ge=0, lt=1, description="Dropout on the adapter's input.")
    lora_target_modules: tuple[str, ...] = Field(
        (), description="Names such as q_proj, or a regex. Default: all nn.Linear but the head."
    )
    init_adapter: Annotated[str | None, Role.PATH] = Field(
        None, min_length=1, description="Start from an adapter, a run or a checkpoint."
    )
    add_tokens: tuple[Annotated[str, Field(pattern=r"\S")], ...] = Field(
        (), description="Tokens to add if they are new, and whose embeddings are trained."
    )
    modules_to_save: tuple[str, ...] = Field(
        (), description="Modules to train whole beside the adapter, such as embed_tokens or norm."
    )
    use_rslora: bool = Field(False, description="rsLoRA: scale by alpha / sqrt(rank).")
    use_dora: bool = Field(False, description="DoRA: learn magnitude and direction separately.")
    load_in_4bit: bool = Field(False, description="QLoRA: hold the base in NF4.")
    fsdp: bool = Field(False, description="Shard the model over the workers, with FSDP2.")
    gradient_checkpointing: Annotated[bool, Role.RECOMPUTATION] = Field(
        description="Recompute each layer in the backward pass. Off if memory has room."
    )


class _Training(CompileSettings):
    heading: ClassVar[str] = "Batches, optimizer and speed"

    gpu_count: Annotated[Literal[0, 1, 2] | None, Role.WORKERS] = Field(
        None, description="0 is GPU 0, 1 is GPU 1, and 2 is both. For more, use --nproc."
    )
    gradient_accumulation_steps: Annotated[int | None, Role.ACCUMULATION] = Field(
        None, ge=1, description="Passes in one step. Default: 16 on one GPU, 8 on two."
    )
    tokens_per_worker: int | None = Field(
        None, ge=1, description="Set the accumulation so that a worker's step has about this many."
    )
    per_device_eval_batch_size: int = Field(ge=1, description="Sequences in one held-out pass.")
    num_train_epochs: Annotated[float | None, Role.EPOCHS] = Field(
        None, gt=0, le=1e6, description="May be a fraction. --max-steps takes its place."
    )
    optim: Literal[
        "paged_adamw_8bit",
        "paged_adamw_32bit",
        "adamw_8bit",
        "adamw_bnb_8bit",
        "adamw_torch",
        "adamw_torch_fused",
    ] = Field(description="The optimizer, as transformers names it.")
    router_aux_loss_coef: float | None = Field(
        None, ge=0, description="The weight of an MoE's load-balancing loss. Default: the model's."
    )
    fast_path: bool = Field(
        True, description="Use the unpadded pass, for the families that have one."
    )
    packing: bool = Field(
        True,
        description="Let short sequences share a pass. A step's samples and loss stay the same.",
    )
    shared_prefixes: bool = Field(
        True, description="Compute the tokens that a step's sequences start with only once."
    )
    shuffle_unit: Literal["rows", "sequences"] = Field(
        "rows", description="With rows, a chat that the template splits stays together."
    )


# pydantic orders fields from the last base to the first, and so does --help.
class SftSettings(_Training, Model, Data):
    model_config = Settings.model_config
    data_settings = ("train_file", "dev_file")
    schedule_lag = 1
    main_settings: ClassVar[tuple[str, ...]] = (
        *("train_file", "dev_file", "model_name", "max_length"),
        *("lora_r", "load_in_4bit", "num_train_epochs"),
    )
    free_on_resume = (
        *("train_file", "dev_file", "prompt_field", "completion_field", "skip_invalid"),
        *("chat_template", "trust_remote_code", "attn_implementation", "gradient_checkpointing"),
        *("fsdp", "gpu_count", "gradient_accumulation_steps", "per_device_eval_batch_size"),
        *("num_train_epochs", "fast_path", "packing", "text_field", "shared_prefixes"),
        *("tokens_per_worker", "input_separator"),
    )
    aliases: ClassVar = {
        "--per-device-train-batch-size": "micro_batch_size",
        "--warmup-ratio": "lr_warmup_fraction",
        "--lr-scheduler-type": "lr_decay_style",
        "--max-grad-norm": "clip_grad",
        "--bf16": ("precision", "bf16"),
        "--fp16": ("precision", "fp16"),
        "MODEL_NAME": "model_name",
        "MAX_LENGTH": "max_length",
        "MAX_PROMPT_LENGTH": "max_prompt_length",
        "MAX_COMPLETION_LENGTH": "max_completion_length",
        "GRAD_ACC": "gradient_accumulation_steps",
        "LEARNING_RATE": "learning_rate",
        "NUM_EPOCHS": "num_train_epochs",
        "TRAIN_BS": "micro_batch_size",
        "EVAL_BS": "per_device_eval_batch_size",
        "LORA_R": "lora_r",
        "LORA_ALPHA": "lora_alpha",
        "LORA_DROPOUT": "lora_dropout",
        "SAVE_STEPS": "save_steps",
        "EVAL_STEPS": "eval_steps",
        "LOGGING_STEPS": "logging_steps",
        "WARMUP_RATIO": "lr_warmup_fraction",
        "WEIGHT_DECAY": "weight_decay",
        "ATTN_IMPL": "attn_implementation",
        "OPTIM_NAME": "optim",
    }

    @property
    def warmup_steps(self) -> float:
        """Rounded up, as in transformers. Step 1 has a learning rate of 0, so never all steps."""
        return min(math.ceil(super().warmup_steps), self.max_steps - 1)

    def steps_per_epoch(self, sequences: int) -> int:
        """An epoch's last batch may be short."""
        return math.ceil(sequences / self.global_batch_size)


class DpoSettings(SftSettings):
    heading: ClassVar[str] = "Preferences"
    main_settings = (*SftSettings.main_settings, "init_adapter", "beta", "loss_type")

    loss_type: Literal["sigmoid", "ipo", "simpo"] = Field(
        "sigmoid", description="DPO's own loss, IPO, or SimPO, which needs no reference."
    )
    beta: float = Field(
        0.1, gt=0, description="Higher keeps the model closer to its start. For SimPO: 2."
    )
    simpo_gamma: float = Field(1.0, ge=0, description="The reward margin that SimPO aims for.")


class KtoSettings(SftSettings):
    heading: ClassVar[str] = "Preferences"
    main_settings = (*SftSettings.main_settings, "init_adapter", "beta")

    loss_type: Literal["kto"] = Field("kto", description="A plugin's recipe may add another.")
    beta: float = Field(0.1, gt=0, description="Higher keeps the model closer to its start.")
    desirable_weight: float = Field(1.0, ge=0, description="The weight of a good answer's loss.")
    undesirable_weight: float = Field(1.0, ge=0, description="The weight of a bad answer's loss.")


SETTINGS: dict[Kind, type[SftSettings]] = {
    "pairs": DpoSettings,
    "rated": KtoSettings,
    "examples": SftSettings,
}


def kind_of(settings: Settings) -> Kind:
    return next(kind for kind, cls in SETTINGS.items() if isinstance(settings, cls))


def method_of(settings: Settings) -> str:
    """A preference tune's, such as "dpo"."""
    assert isinstance(settings, DpoSettings | KtoSettings)
    return "dpo" if settings.loss_type == "sigmoid" else settings.loss_type


@cache
def load_recipe(kind: Kind = "examples") -> Recipe:
    path = files("toolkit_recipes") / f"{RECIPES[kind]}.yaml"
    return Recipe.from_yaml(str(path), SETTINGS[kind])
