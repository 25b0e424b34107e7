"""The settings of a BitTransformer run. Their values are in `bit-transformer.yaml`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from toolkit import CompileSettings, Role, Settings


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "Model"

    num_layers: int = Field(ge=1, le=4096, description="Reversible layers.")
    d_model: int = Field(ge=16, description="The width of each of the two streams.")
    num_heads: int = Field(ge=1, description="Attention heads.")
    dim_feedforward: int = Field(ge=1, description="The width of the feed-forward layer.")
    seq_length: Annotated[int, Role.SEQUENCE_LENGTH] = Field(
        ge=18, description="Bits of context. A byte takes 9."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="On attention and MLP outputs.")

    @property
    def head_size(self) -> int:
        return self.d_model // self.num_heads

    @property
    def parameter_count(self) -> int:
        d = self.d_model
        attention, feed_forward, norms = 4 * d * d, 2 * d * self.dim_feedforward, 4 * d
        embedding = head = 2 * d
        return self.num_layers * (attention + feed_forward + norms) + embedding + head


Action = Literal["warn", "stop", "off"]


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "The gate's limits"

    gate_c_floor: float = Field(0.3, ge=0, le=1, description="A lower C means collapse.")
    gate_s_floor: float = Field(0.25, ge=0, le=1, description="A lower S means noise.")
    gate_smoothing: float = Field(
        0.7, ge=0, lt=1, description="The decay of the moving averages of C and S."
    )


WIKITEXT = "hf:Salesforce/wikitext:wikitext-103-raw-v1"

_ALIASES: dict[str, str | tuple[str, Any]] = {
    "--lr": "learning_rate",
    # torchrun's flags.
    "--nproc_per_node": "nproc",
    "--nproc-per-node": "nproc",
    "--node_rank": "node_rank",
    "--master_addr": "master_addr",
    "--master_port": "master_port",
    # The original training script's flags.
    "--port": "master_port",
    "--world-size": "workers",
}


class _Job(CompileSettings):
    heading: ClassVar[str] = "Data and batches"

    data_path: Annotated[tuple[str, ...], Role.DATA] = Field(
        min_length=1, description="Files, folders and hub datasets; or WEIGHT PATH pairs."
    )
    json_key: str = Field("text", description="The key or column that holds a record's text.")
    raw_bytes: bool = Field(False, description="Take JSON, Parquet and gzip files as they are.")
    data_cache_path: Annotated[str | None, Role.PATH] = Field(
        None, description="Where gathered bytes are kept. Default: ~/.cache/training-toolkit."
    )
    eval_bytes: int = Field(ge=0, description="The most bytes to hold out; 0 is no evaluation.")
    gradient_accumulation_steps: Annotated[int | None, Role.ACCUMULATION] = Field(
        None, ge=1, description="Micro-batches in a step. It sets --global-batch-size."
    )
    workers: Annotated[int | None, Role.WORLD_SIZE] = Field(
        None, ge=1, description="Workers on all nodes. It sets --nproc."
    )
    reshard_each_pass: Annotated[bool, Role.RESHARDING] = Field(
        True,
        description="Gather weights in each pass, not once a step. Off if memory has room.",
    )


class _Telemetry(Settings):
    heading: ClassVar[str] = "Telemetry"

    telemetry_steps: int = Field(ge=1, description="Steps between readings of K, C and S.")
    gate: Action = Field(description="What to do on collapse. 'stop' saves a checkpoint first.")
    gate_burn_in: int = Field(ge=0, description="Steps in which the gate cannot trip.")


# pydantic orders fields from the last base to the first, and so does --help.
class BitSettings(Limits, _Telemetry, Architecture, _Job):
    model_config = Settings.model_config
    aliases = _ALIASES
    main_settings = ("data_path", "num_layers", "d_model", "seq_length", "gate")
    free_on_resume = (
        *("data_path", "json_key", "raw_bytes", "data_cache_path", "gradient_accumulation_steps"),
        *("workers", "telemetry_steps", "gate", "gate_burn_in", "reshard_each_pass"),
        *Limits.model_fields,
    )
