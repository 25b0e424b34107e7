"""The shape of a BitTransformer."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict, Field


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "Model"

    num_layers: int = Field(ge=1, le=4096, description="Reversible layers.")
    d_model: int = Field(ge=16, description="The width of each of the two streams.")
    num_heads: int = Field(ge=1, description="Attention heads.")
    dim_feedforward: int = Field(ge=1, description="The width of the feed-forward layer.")
    seq_length: int = Field(ge=18, description="Bits of context. A byte takes 9.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Of what each branch adds to a stream.")

    @property
    def head_size(self) -> int:
        return self.d_model // self.num_heads

    @property
    def parameter_count(self) -> int:
        d = self.d_model
        attention, feed_forward, norms = 4 * d * d, 2 * d * self.dim_feedforward, 4 * d
        embedding = head = 2 * d
        return self.num_layers * (attention + feed_forward + norms) + embedding + head
