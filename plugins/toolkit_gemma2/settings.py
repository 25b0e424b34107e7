"""The settings of a Gemma2 run. Their values are in `toolkit_recipes/gemma2-9b.yaml`."""

import math
import re
from importlib.resources import files
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from toolkit import CompileSettings, Recipe, Settings
from toolkit_gemma2.architecture import Architecture
from toolkit_gemma2.launcher_flags import ALIASES, AlwaysSo, NoEffectOnTorch


class _Engine(CompileSettings):
    heading: ClassVar[str] = "Engine"

    engine: Literal["torch", "mindspore", "mindspeed"] = Field(  # type: ignore[assignment]
        "torch", description="Default: mindspeed where NPUs and its checkout are, else torch."
    )
    device: Literal["auto", "cpu", "cuda", "npu"] = Field(  # type: ignore[assignment]
        "auto", description="Where to train. npu is Ascend, for the MindSpore engines."
    )
    engine_python: str | None = Field(
        None, min_length=1, description="The python of the environment that has MindSpore."
    )
    mindspeed_dir: str | None = Field(
        None, min_length=1, description="The MindSpeed-LLM checkout. Default: this folder."
    )


class _Job(_Engine):
    heading: ClassVar[str] = "Data, weights and layout"

    data_path: tuple[str, ...] = Field(
        (),
        description="Text, JSONL, Parquet, a folder or a .bin/.idx prefix; or WEIGHT PATH pairs.",
    )
    split: str = Field(description="Shares of the data for training, evaluation and neither.")
    json_key: str = Field("text", description="The key or column that holds the text.")
    data_cache_path: str | None = Field(
        None, description="Where tokenized text is kept. Default: ~/.cache/training-toolkit."
    )
    tokenizer_name_or_path: str | None = Field(
        None, min_length=1, description="A Hugging Face folder or hub name. Default: --load's."
    )
    train_tokenizer: bool = Field(False, description="With no tokenizer, train one on the text.")
    seq_length: int = Field(ge=1, description="Tokens in one sample.")
    eval_iters: int = Field(ge=0, description="The most global batches in one evaluation.")

    load: str | None = Field(
        None, min_length=1, description="Weights to start from: a folder, a run or a hub name."
    )
    init_method_std: float = Field(gt=0, description="The spread of random initial weights.")

    tensor_model_parallel_size: int = Field(ge=1, description="Workers that split each layer.")
    pipeline_model_parallel_size: int = Field(ge=1, description="Stages that split the layers.")
    sequence_parallel: bool = Field(description="Split the norms' work along the sequence too.")
    activation_checkpointing: bool = Field(
        False, description="Recompute each layer in the backward pass. On if memory needs it."
    )
    reshard_each_pass: bool = Field(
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
class Gemma2Settings(NoEffectOnTorch, AlwaysSo, Architecture, _Job):
    model_config = Settings.model_config
    aliases = ALIASES
    memory_savers = ("reshard_each_pass", "activation_checkpointing")
    free_on_resume = (
        *("engine_python", "mindspeed_dir", "load", "init_method_std", "eval_iters"),
        *("data_path", "json_key", "data_cache_path", "tokenizer_name_or_path", "train_tokenizer"),
        *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel"),
        *memory_savers,
        *AlwaysSo.model_fields,
        *NoEffectOnTorch.model_fields,
    )

    @property
    def model_parallel_size(self) -> int:
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.model_parallel_size)

    @property
    def micro_batches(self) -> int:
        return self.global_batch_size // (self.micro_batch_size * self.data_parallel_size)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.weight_shapes().values())

    @property
    def split_shares(self) -> tuple[float, float]:
        """The fractions of the data for training and for evaluation."""
        return _shares(self.split)

    def stage_layers(self, stage: int) -> range:
        """Where the layers don't divide evenly, the last stage, which has the loss, gets fewest."""
        stages = self.pipeline_model_parallel_size
        return range(*(math.ceil(self.num_layers * at / stages) for at in (stage, stage + 1)))


def load_recipe() -> Recipe:
    return Recipe.from_yaml(str(files("toolkit_recipes") / "gemma2-9b.yaml"), Gemma2Settings)


def _shares(split: str) -> tuple[float, float]:
    words = re.split(r"[,/\s]+", split.strip())
    numeric = len(words) <= 3 and all(re.fullmatch(r"\d+\.?\d*|\.\d+", word) for word in words)
    if not numeric or float(words[0]) == 0:
        raise ValueError("it must be up to three numbers, the first above 0, such as 98,2,0")
    parts = [*map(float, words), 0.0]
    return parts[0] / sum(parts), parts[1] / sum(parts)
