"""The settings of a BitTransformer run. Their values are in `bit-transformer.yaml`."""

from typing import Any, ClassVar

from pydantic import Field

from toolkit import CompileSettings, Settings
from toolkit_bit.architecture import Architecture
from toolkit_bit.limits import Action, Limits

WIKITEXT = "hf:Salesforce/wikitext:wikitext-103-raw-v1"

_ALIASES: dict[str, str | tuple[str, Any]] = {
    "--lr": "learning_rate",
    # torchrun's flags.
    "--nproc_per_node": "nproc",
    "--nproc-per-node": "nproc",
    "--node_rank": "node_rank",
    "--master_addr": "master_addr",
    "--master_port": "master_port",
    # The training script's.
    "--port": "master_port",
    "--world-size": "workers",
}


class _Job(CompileSettings):
    heading: ClassVar[str] = "Data and batches"

    data_path: tuple[str, ...] = Field(
        min_length=1, description="Files, folders and hub datasets; or WEIGHT PATH pairs."
    )
    json_key: str = Field("text", description="The key or column that holds a record's text.")
    raw_bytes: bool = Field(False, description="Take JSON, Parquet and gzip files as they are.")
    data_cache_path: str | None = Field(
        None, description="Where gathered bytes are kept. Default: ~/.cache/training-toolkit."
    )
    eval_bytes: int = Field(ge=0, description="The most bytes to hold out; 0 is no evaluation.")
    gradient_accumulation_steps: int | None = Field(
        None, ge=1, description="Micro-batches in a step. It sets --global-batch-size."
    )
    workers: int | None = Field(None, ge=1, description="Workers on all nodes. It sets --nproc.")
    reshard_each_pass: bool = Field(
        True,
        description="Gather weights in each pass, not once a step. Off if memory has room.",
    )


class _Telemetry(Settings):
    heading: ClassVar[str] = "Telemetry"

    telemetry_steps: int = Field(ge=1, description="Steps between readings of K, C and S.")
    gate: Action = Field(description="What a trip does. 'stop' saves a checkpoint first.")
    gate_burn_in: int = Field(ge=0, description="Steps in which the gate cannot trip.")


# pydantic orders fields from the last base to the first, and so does --help.
class BitSettings(Limits, _Telemetry, Architecture, _Job):
    model_config = Settings.model_config
    aliases = _ALIASES
    memory_savers = ("reshard_each_pass",)
    free_on_resume = (
        *("data_path", "json_key", "raw_bytes", "data_cache_path", "gradient_accumulation_steps"),
        *("workers", "telemetry_steps", "gate", "gate_burn_in", *memory_savers),
        *Limits.model_fields,
    )
