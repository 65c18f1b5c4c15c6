"""`seatrial foam`: would the FOAM optimizer train a model on this text better than AdamW?"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import HubModel
from seatrial.commands.training import TrainingOptions
from seatrial.core.files import write_text
from seatrial.core.result import Result
from seatrial.optim.meanings import METRICS, TABLES

_SIZES = "steps", "batch_size", "context", "layers", "width", "heads", "windows"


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
    max_block: int | None = Field(default=None, ge=1)
    """FOAM cuts a matrix with more inputs than this into blocks (default: by its shape, for about AdamW's memory)."""
    weight_decay: float = Field(default=0.0, ge=0, le=10)
    """The weight decay of every optimizer. Biases and norms get none."""
    muon: bool = True
    """Compare with Muon too."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type that the forward and backward passes compute in. The weights stay in float32."""
    windows: int = Field(default=768, ge=1, le=1_000_000)
    """The most held-out windows that the losses are measured on. As many others choose the rates."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        sizes = ("layers", "width", "heads")
        if self.model and self._changed(*sizes):
            raise ValueError("layers, width and heads size the small GPT, which a model replaces.\nLeave them out.")
        return self


def run(options: FoamOptions) -> Result:
    from seatrial.engines.language import encode, require_windows
    from seatrial.engines.pretrained import load_language_model
    from seatrial.engines.tiny import byte_tokens
    from seatrial.optim import compare_optimizers

    texts = options.read_split()
    model, tokenizer = load_language_model(options.model, "cpu", "float32") if options.model else (None, None)
    tokens, held_out = (encode(tokenizer, text) if options.model else byte_tokens(text) for text in texts)
    for row, name in zip((tokens, held_out), options.split_names(), strict=True):
        require_windows(row, options.context, 2, name)
    how = options.named(*_SIZES, "seeds", "max_block", "weight_decay", "muon", "precision", "device", "seed")
    how |= {"learning_rates": options.learning_rate, "checkpoint_folder": options.checkpoint_folder()}
    return compare_optimizers(tokens, held_out, model, **how).report()


def demo(folder: Path, seed: int) -> FoamOptions:
    from seatrial.datasets import make_text

    write_text(text := folder / "text.txt", make_text())
    rates = [0.001, 0.003, 0.01, 0.03, 0.1]
    # With the default three seeds, one run in three would leave this gain within the noise.
    return FoamOptions(text=text, learning_rate=rates, seeds=6, steps=120, layers=1, width=48, context=16, windows=128)


COMMAND = Command(
    options=FoamOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=("seatrial.engines.pretrained", "seatrial.optim.sweep", "seatrial.optim.report"),
    comparable_on=_SIZES,
    renamed={"learning_rates": "learning_rate"},
    budget="raise `seeds`",
    demo=demo,
)
