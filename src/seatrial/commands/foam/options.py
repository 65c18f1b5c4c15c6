"""What `seatrial foam` takes."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.options import HubModel
from seatrial.commands.training import TrainingOptions

RATES_FROM_SCRATCH = (0.002, 0.005, 0.01, 0.025, 0.05)
RATES_FOR_A_MODEL = (0.00003, 0.0001, 0.0003, 0.001, 0.003)


class FoamOptions(TrainingOptions):
    """Trains the same model with FOAM, AdamW and Muon at several learning rates, and compares each at its best."""

    model: Annotated[str | None, HubModel] = None
    """A language model to go on training: a folder, or a name on the hub (default: a small GPT, from scratch)."""
    learning_rate: list[Annotated[float, Field(gt=0, le=10)]] = Field(default=[], max_length=50)
    """A learning rate to try (default: 0.002 to 0.05, or 0.00003 to 0.003 with --model, then as needed). Repeatable."""
    seeds: int = Field(default=3, ge=1, le=100)
    """How many runs each optimizer gets at its best rate. The intervals are over these."""
    batch_size: int = Field(default=32, ge=1, le=65_536)
    """Windows in a step, over all processes."""
    context: int = Field(default=32, ge=2, le=131_072)
    """The tokens in a window."""
    layers: int = Field(default=2, ge=1, le=128)
    """The small GPT's layers."""
    width: int = Field(default=64, ge=4, le=8192)
    """The small GPT's width."""
    heads: int = Field(default=4, ge=1)
    """The small GPT's attention heads."""
    max_block: int = Field(default=2048, ge=1)
    """FOAM cuts a matrix with more inputs than this into blocks. The model's width gives about AdamW's memory."""
    weight_decay: float = Field(default=0.0, ge=0, le=10)
    """The weight decay of every optimizer. Biases and norms get none."""
    muon: bool = True
    """Compare with Muon too."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type that the forward and backward passes compute in. The weights stay in float32."""
    windows: int = Field(default=768, ge=1, le=1_000_000)
    """The most held-out windows that the losses are measured on. As many others choose the rates."""

    @field_validator("learning_rate")
    @classmethod
    def _ascending(cls, rates: list[float]) -> list[float]:
        return sorted(set(rates))

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        sizes = ("layers", "width", "heads")
        if self.model and any(getattr(self, name) != type(self).model_fields[name].default for name in sizes):
            raise ValueError("layers, width and heads size the small GPT, which a model replaces.\nLeave them out.")
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}.\nMake it a multiple of heads.")
        return self

    def grid(self) -> list[float]:
        return self.learning_rate or list(RATES_FOR_A_MODEL if self.model else RATES_FROM_SCRATCH)
