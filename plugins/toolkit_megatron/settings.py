"""The settings of a pretraining run. Their values are in the recipes' files."""

import math
import re
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from toolkit import CompileSettings, Recipe, Role, Settings
from toolkit_megatron.families.architecture import Architecture

# With the two classes below, these let the MindSpeed launcher's command line be pasted as it is.
ALIASES: dict[str, str | tuple[str, Any]] = {
    "--train-iters": "max_steps",
    "--lr": "learning_rate",
    "--save": "output_dir",
    "--log-interval": "logging_steps",
    "--save-interval": "save_steps",
    "--eval-interval": "eval_steps",
    "--sliding-window": "interleave_sliding_window",
    "--padded-vocab-size": "vocab_size",
    "--bf16": ("precision", "bf16"),
    "--fp16": ("precision", "fp16"),
    # msrun's flags.
    "--local_worker_num": "nproc",
    "--master_addr": "master_addr",
    "--master_port": "master_port",
    "--node_rank": "node_rank",
    "--worker_num": "worker_num",
    "--log_dir": "log_dir",
    "--cluster_time_out": "cluster_time_out",
    "--bind_core": "bind_core",
    # The script's variables.
    "NPUS_PER_NODE": "nproc",
    "MASTER_ADDR": "master_addr",
    "MASTER_PORT": "master_port",
    "NNODES": "nnodes",
    "NODE_RANK": "node_rank",
    "CKPT_SAVE_DIR": "output_dir",
    "CKPT_LOAD_DIR": "load",
    "DATA_PATH": "data_path",
    "TOKENIZER_MODEL": "tokenizer_name_or_path",
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
}
MULTI_NODE_PORT = 6000
RECIPES = ("pretrain", "llama3-8b", "qwen3-8b")


class AlwaysSo(BaseModel):
    """MindSpeed flags that are accepted, but only with the value that we implement."""

    model_config = ConfigDict(defer_build=True)
    heading: ClassVar[str] = "MindSpeed flags with fixed values"

    group_query_attention: Literal[True] = Field(True, description="See --num-query-groups.")
    disable_bias_linear: Literal[True] = Field(True, description="No bias but --add-qkv-bias.")
    attention_softmax_in_fp32: Literal[True] = Field(True, description="Softmax runs in fp32.")
    use_distributed_optimizer: Literal[True] = Field(True, description="Adam's state is sharded.")
    normalization: Literal["RMSNorm"] = Field("RMSNorm", description="The kind of norm.")
    position_embedding_type: Literal["rope"] = Field("rope", description="Rotary positions.")
    tokenizer_type: Literal["PretrainedFromHF"] = Field(
        "PretrainedFromHF", description="A Hugging Face tokenizer."
    )
    attention_dropout: float = Field(0.0, ge=0, le=0, description="There is no dropout.")
    hidden_dropout: float = Field(0.0, ge=0, le=0, description="There is no dropout.")
    num_experts: int | None = Field(None, description="Must be unset: every family is dense.")
    worker_num: int | None = Field(None, description="Must be --nproc × --nnodes.")


class NoEffectOnTorch(BaseModel):
    """MindSpeed flags that the torch engine ignores. The plan lists any that were given."""

    model_config = ConfigDict(defer_build=True)
    heading: ClassVar[str] = "MindSpeed flags with no effect on the torch engine"

    spec: tuple[str, ...] = Field(
        ("mindspeed_llm.tasks.models.spec.gemma2_spec", "layer_spec"),
        description="MindSpeed's layer specification.",
    )
    make_vocab_size_divisible_by: int = Field(
        1, ge=1, description="MindSpeed's padding. The torch engine pads where it needs to."
    )
    ai_framework: str = Field("mindspore", description="MindSpeed's backend. See --engine.")
    distributed_backend: str = Field("nccl", description="It is NCCL on CUDA and gloo on the CPU.")
    use_mcore_models: Literal[True] = Field(True, description="Megatron-Core's model classes.")
    use_flash_attn: Literal[True] = Field(True, description="A kernel choice.")
    use_fused_rmsnorm: Literal[True] = Field(True, description="A kernel choice.")
    use_fused_rotary_pos_emb: Literal[True] = Field(True, description="A kernel choice.")
    use_fused_swiglu: bool = Field(False, description="A kernel choice.")
    use_rotary_position_embeddings: bool = Field(False, description="Positions are always rotary.")
    transformer_impl: Literal["local"] | None = Field(None, description="Megatron's own layers.")
    overlap_grad_reduce: bool = Field(False, description="FSDP2 always overlaps it.")
    overlap_param_gather: bool = Field(False, description="FSDP2 always overlaps it.")
    reuse_fp32_param: bool = Field(False, description="A way to save memory on NPUs.")
    log_throughput: bool = Field(False, description="Tokens per second are always logged.")
    no_masked_softmax_fusion: Literal[True] = Field(True, description="A kernel choice.")
    no_gradient_accumulation_fusion: Literal[True] = Field(True, description="A kernel choice.")
    no_load_optim: Literal[True] = Field(True, description="--load reads weights alone.")
    no_load_rng: Literal[True] = Field(True, description="--load reads weights alone.")
    initial_loss_scale: float = Field(4096, description="fp16 finds its own loss scale.")
    tokenizer_padding_side: Literal["left", "right"] = Field(
        "left", description="No effect: samples are never padded."
    )
    ckpt_format: Literal["torch"] = Field("torch", description="MindSpeed's checkpoint format.")
    log_dir: str = Field("msrun_log", description="Logs go to logs/ in the run folder.")
    join: str = Field("False", description="The command always waits for its workers.")
    cluster_time_out: int = Field(300, description="How long msrun waits for its workers.")
    bind_core: str = Field("True", description="Whether msrun pins workers to cores.")


class _Engine(CompileSettings):
    heading: ClassVar[str] = "Engine"

    engine: Literal["torch", "mindspore", "mindspeed"] = Field(  # type: ignore[assignment]
        "torch", description="Default: torch, or mindspeed given NPUs and a MindSpeed checkout."
    )
    device: Literal["auto", "cpu", "cuda", "npu"] = Field(  # type: ignore[assignment]
        "auto", description="Where to train. npu is Ascend, for the MindSpore engines."
    )
    engine_python: Annotated[str | None, Role.PATH] = Field(
        None, min_length=1, description="The python of the environment that has MindSpore."
    )
    mindspeed_dir: Annotated[str | None, Role.PATH] = Field(
        None, min_length=1, description="The MindSpeed-LLM checkout. Default: this folder."
    )


class _Job(_Engine):
    heading: ClassVar[str] = "Data, weights and layout"

    data_path: Annotated[tuple[str, ...], Role.DATA] = Field(
        (),
        description="Text, JSONL, Parquet, a folder or a .bin/.idx prefix; or WEIGHT PATH pairs.",
    )
    split: str = Field(description="Shares of the data for training, evaluation and neither.")
    json_key: str = Field("text", description="The key or column that holds the text.")
    data_cache_path: Annotated[str | None, Role.PATH] = Field(
        None, description="Where tokenized text is kept. Default: ~/.cache/training-toolkit."
    )
    tokenizer_name_or_path: str | None = Field(
        None, min_length=1, description="A Hugging Face folder or hub name. Default: --load's."
    )
    train_tokenizer: bool = Field(False, description="With no tokenizer, train one on the text.")
    seq_length: Annotated[int, Role.SEQUENCE_LENGTH] = Field(
        ge=1, description="Tokens in one sample."
    )
    reset_attention_mask: Annotated[bool, Role.ADDED] = Field(
        False, description="No attention across documents."
    )
    reset_position_ids: bool = Field(
        False, description="No effect: under --reset-attention-mask, rotary positions need none."
    )
    eval_iters: int = Field(ge=0, description="The most global batches in one evaluation.")

    load: str | None = Field(
        None, min_length=1, description="Weights to start from: a folder, a run or a hub name."
    )
    init_method_std: float = Field(gt=0, description="The spread of random initial weights.")
    optimizer: Literal["adam", "muon"] = Field(
        "adam", description="AdamW for all weights, or Muon for the layers' matrices."
    )

    tensor_model_parallel_size: int = Field(ge=1, description="Workers that split each layer.")
    pipeline_model_parallel_size: int = Field(ge=1, description="Stages that split the layers.")
    context_parallel_size: int = Field(1, ge=1, description="Workers that split each sequence.")
    sequence_parallel: bool = Field(description="Split the norms' work along the sequence too.")
    activation_checkpointing: Annotated[bool, Role.RECOMPUTATION] = Field(
        False, description="Recompute each layer in the backward pass. On if memory needs it."
    )
    reshard_each_pass: Annotated[bool, Role.RESHARDING] = Field(
        True,
        description="Gather weights in each pass, not once a step. Off if memory has room.",
    )

    @field_validator("split", mode="before")
    @classmethod
    def _check_split(cls, split: object) -> str:
        text = ",".join(map(str, split)) if isinstance(split, list) else str(split)
        _shares(text)
        return text


# pydantic orders fields from the last base to the first, and so does --help.
class PretrainSettings(NoEffectOnTorch, AlwaysSo, Architecture, _Job):
    model_config = Settings.model_config
    aliases = ALIASES
    main_settings = (
        *("data_path", "load", "tokenizer_name_or_path", "seq_length"),
        *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    )
    free_on_resume = (
        *("engine_python", "mindspeed_dir", "load", "init_method_std", "eval_iters"),
        "reset_position_ids",
        *("data_path", "json_key", "data_cache_path", "tokenizer_name_or_path", "train_tokenizer"),
        *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel"),
        *("context_parallel_size", "reshard_each_pass", "activation_checkpointing"),
        *AlwaysSo.model_fields,
        *NoEffectOnTorch.model_fields,
    )

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.model_parallel_size // self.context_parallel_size)

    @property
    def uses_muon(self) -> bool:
        """A plugin's recipe may have had an `optimizer` of its own before this class did."""
        mine, ours = (kind.model_fields["optimizer"] for kind in (type(self), PretrainSettings))
        return self.optimizer == "muon" and mine.description == ours.description

    @property
    def fsdp_size(self) -> int:
        """Workers that split a sequence hold the same layers, so FSDP2 shards over them too."""
        return self.data_parallel_size * self.context_parallel_size

    @property
    def local_length(self) -> int:
        """The tokens of one sample that a worker takes."""
        return self.seq_length // self.context_parallel_size

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // (self.micro_batch_size * self.data_parallel_size)

    @property
    def split_shares(self) -> tuple[float, float]:
        """The fractions of the data for training and for evaluation."""
        return _shares(self.split)

    def stage_layers(self, stage: int) -> range:
        """Where the layers don't divide evenly, the last stage, which has the loss, gets fewest."""
        stages = self.pipeline_model_parallel_size
        return range(*(math.ceil(self.num_layers * at / stages) for at in (stage, stage + 1)))


@cache
def load_recipe(name: str) -> Recipe:
    return Recipe.from_yaml(str(files("toolkit_recipes") / f"{name}.yaml"), PretrainSettings)


def _shares(split: str) -> tuple[float, float]:
    words = re.split(r"[,/\s]+", split.strip())
    numeric = len(words) <= 3 and all(re.fullmatch(r"\d+\.?\d*|\.\d+", word) for word in words)
    if not numeric or float(words[0]) == 0:
        raise ValueError("it must be up to three numbers, the first above 0, such as 98,2,0")
    parts = [*map(float, words), 0.0]
    return parts[0] / sum(parts), parts[1] / sum(parts)
