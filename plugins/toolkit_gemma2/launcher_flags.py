"""The rest of the MindSpeed launcher's command line, so that it can be pasted as it is."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

ALIASES: dict[str, str | tuple[str, Any]] = {
    "--train-iters": "max_steps",
    "--lr": "learning_rate",
    "--save": "output_dir",
    "--log-interval": "logging_steps",
    "--save-interval": "save_steps",
    "--eval-interval": "eval_steps",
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


class AlwaysSo(BaseModel):
    """Any other value cannot be honoured, and is an error."""

    model_config = ConfigDict(defer_build=True)
    heading: ClassVar[str] = "MindSpeed flags that are always so"

    gelu_tanh: Literal[True] = Field(True, description="GeGLU with the tanh approximation.")
    post_norm: Literal[True] = Field(True, description="A norm after attention and the MLP too.")
    add_rmsnorm_offset: Literal[True] = Field(True, description="A norm's gain is 1 + w.")
    input_embeds_norm: Literal[True] = Field(True, description="Embeddings scale with the width.")
    group_query_attention: Literal[True] = Field(True, description="See --num-query-groups.")
    disable_bias_linear: Literal[True] = Field(True, description="Linear layers have no bias.")
    attention_softmax_in_fp32: Literal[True] = Field(True, description="Softmax runs in fp32.")
    use_distributed_optimizer: Literal[True] = Field(True, description="Adam's state is sharded.")
    normalization: Literal["RMSNorm"] = Field("RMSNorm", description="The kind of norm.")
    position_embedding_type: Literal["rope"] = Field("rope", description="Rotary positions.")
    tokenizer_type: Literal["PretrainedFromHF"] = Field(
        "PretrainedFromHF", description="A Hugging Face tokenizer."
    )
    attention_dropout: float = Field(0.0, ge=0, le=0, description="Gemma2 has no dropout.")
    hidden_dropout: float = Field(0.0, ge=0, le=0, description="Gemma2 has no dropout.")
    make_vocab_size_divisible_by: int = Field(1, ge=1, description="Must divide --vocab-size.")
    worker_num: int | None = Field(None, description="Must be --nproc × --nnodes.")


class NoEffectOnTorch(BaseModel):
    """The plan names the ones that were given."""

    model_config = ConfigDict(defer_build=True)
    heading: ClassVar[str] = "MindSpeed flags with no effect on the torch engine"

    spec: tuple[str, ...] = Field(
        ("mindspeed_llm.tasks.models.spec.gemma2_spec", "layer_spec"),
        description="MindSpeed's layer specification.",
    )
    ai_framework: str = Field("mindspore", description="MindSpeed's backend. See --engine.")
    distributed_backend: str = Field("nccl", description="It is NCCL on CUDA and gloo on the CPU.")
    use_mcore_models: Literal[True] = Field(True, description="Megatron-Core's model classes.")
    use_flash_attn: Literal[True] = Field(True, description="A kernel choice.")
    use_fused_rmsnorm: Literal[True] = Field(True, description="A kernel choice.")
    use_fused_rotary_pos_emb: Literal[True] = Field(True, description="A kernel choice.")
    no_masked_softmax_fusion: Literal[True] = Field(True, description="A kernel choice.")
    no_gradient_accumulation_fusion: Literal[True] = Field(True, description="A kernel choice.")
    no_load_optim: Literal[True] = Field(True, description="--load reads weights alone.")
    no_load_rng: Literal[True] = Field(True, description="--load reads weights alone.")
    initial_loss_scale: float = Field(4096, description="fp16 finds its own loss scale.")
    tokenizer_padding_side: Literal["left", "right"] = Field(
        "left", description="Samples are packed, and the window always applies."
    )
    log_dir: str = Field("msrun_log", description="Logs go to logs/ in the run folder.")
    join: str = Field("False", description="The command always waits for its workers.")
    cluster_time_out: int = Field(300, description="How long msrun waits for its workers.")
    bind_core: str = Field("True", description="Whether msrun pins workers to cores.")
