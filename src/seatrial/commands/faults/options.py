"""The options of `faults measure` and `faults harden`."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from seatrial.commands.options import HubModel, Positional
from seatrial.commands.training import SavingOptions, TextOptions, TrainingOptions

if TYPE_CHECKING:
    from seatrial.models.faults import Faults

Objective = Literal[
    "output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded", "sam", "r-drop", "saf"
]
Rate = Annotated[float, Field(gt=0, le=1)]


class FaultOptions(TextOptions):
    model: Annotated[str, Positional, HubModel]
    """A causal language model: a folder, or a name on the hub."""
    rate: float = Field(default=0.02, ge=0, le=1)
    """The share of tiles that fail."""
    kind: Literal["erase", "bitflip", "noise"] = "erase"
    """What happens to a failed tile: its product is zero, one of its bits flips, or it gets Gaussian noise."""
    checksums: Literal["strip", "tile", "recompute"] | None = None
    """Check every product, and erase a wrong strip, erase its whole tile, or compute it again."""
    site: list[str] = Field(default=[])
    """Only the layers (sites) that match this glob fail (default: all but the output head). Repeatable."""
    tile_rows: int = Field(default=16, ge=1, le=2**20)
    """The tokens in a tile."""
    tile_columns: int = Field(default=16, ge=1, le=2**20)
    """The outputs in a tile."""
    noise: float = Field(default=1.0, ge=0)
    """With --kind noise: its standard deviation, as a multiple of the row's root mean square."""
    dtype: Literal["saved", "auto", "float32", "bfloat16", "float16"] = "saved"
    """The type to measure in; saved is the checkpoint's, and auto is float32 on a CPU and the saved type elsewhere."""
    context: int | None = Field(default=None, ge=2)
    """The tokens in a window (default: 128, or all that the model takes if that is less)."""
    windows: int = Field(default=64, ge=2)
    """How many windows of --context tokens to measure on, taken evenly from the text."""
    draws: int = Field(default=1, ge=1)
    """How many times to draw the faults of each window."""
    sweep: list[Rate] = Field(default=[0.001, 0.005, 0.02], max_length=50)
    """Also measure at this rate. Repeatable."""
    site_windows: int = Field(default=16, ge=0)
    """How many of the windows to measure each site on by itself; 0 skips that."""
    tolerance: float = Field(default=0.01, gt=0)
    """The degradation that you can accept, for `fault_budget`."""

    def faults(self) -> "Faults":
        from seatrial.models.faults import Faults

        tile = (self.tile_rows, self.tile_columns)
        return Faults(rate=self.rate, kind=self.kind, tile=tile, noise=self.noise, sites=tuple(self.site))


class MeasureOptions(FaultOptions):
    """Makes tiles of the model's matrix products fail at random, and compares its perplexity with and without."""

    batch_size: int = Field(default=8, ge=1)
    """Windows in one pass. It changes the memory and the speed, and not the result."""


class HardenOptions(TrainingOptions, FaultOptions, SavingOptions):
    """Trains the model under faults, and measures it on held-out text before and after, with the same faults."""

    objective: Objective = "output-kl"
    """What to minimise. `distill` keeps the original's predictions and learns nothing from the text."""
    weight: float | None = Field(default=None, ge=0)
    """The penalty's weight (default: 2 for output-kl, else 1). More of it trades clean perplexity for tolerance."""
    train_rate: Rate | None = None
    """The share of tiles that fail in training (default: --rate)."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The peak learning rate of AdamW (default: from the model's size; 1e-4 at 82 million weights)."""
    micro_batch: int | None = Field(default=None, ge=1)
    """The most windows in one pass, to save memory."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type that training's passes compute in. bfloat16 is faster where the processor has it."""
    compare: list[Objective] = Field(default=[])
    """Also train a copy on this objective, and rank it; `plain` shows what training alone does. Repeatable."""
    probe: bool = False
    """Also measure how well each consistency term's gradient points against the damage."""
