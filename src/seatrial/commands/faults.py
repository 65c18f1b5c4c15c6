"""`seatrial faults`: what silent hardware faults do to a language model, and training that lessens it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from seatrial.commands.contract import Command
from seatrial.commands.options import HubModel, Positional
from seatrial.commands.training import MODEL, SavingOptions, TextOptions, TrainingOptions, with_model
from seatrial.core.files import remove, shown, write_text
from seatrial.core.result import Result
from seatrial.models.faults.meanings import HARDENING_METRICS, HARDENING_TABLES, METRICS, TABLES

if TYPE_CHECKING:
    from seatrial.models.faults import Faults

Objective = Literal[
    "output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded", "sam", "r-drop", "saf"
]
Rate = Annotated[float, Field(gt=0, le=1)]
_SURVEY = "sweep", "site_windows", "tolerance", "checksums", "context", "windows", "draws", "batch_size", "seed"
_TRAINING = "objective", "weight", "train_rate", "steps", "learning_rate", "micro_batch", "precision"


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


def _load(options: FaultOptions, *texts: tuple[str, str]) -> tuple[Any, ...]:
    """The model, its tokenizer, and the tokens of each text, which comes with its name."""
    from seatrial.engines.language import context_for, encode, require_windows
    from seatrial.engines.pretrained import load_language_model

    model, tokenizer = load_language_model(options.model, options.device, options.dtype)
    rows = {name: encode(tokenizer, text) for name, text in texts}
    for name, tokens in rows.items():
        require_windows(tokens, context_for(model, options.context), 2, name)
    return model, tokenizer, *rows.values()


def measure(options: MeasureOptions) -> Result:
    from seatrial.models.faults import survey

    model, _, tokens = _load(options, (shown(options.text), options.read_text()))
    measured = survey(model, tokens, options.faults(), **options.named(*_SURVEY))
    return measured.report(harden_with="seatrial faults harden MODEL --text FILE --out DIR")


def harden(options: HardenOptions) -> Result:
    from seatrial.engines.pretrained import save_language_model
    from seatrial.models.faults import harden_and_measure

    out = options.require_out()
    options.protect_inputs(MODEL)
    model, tokenizer, tokens, held_out = _load(options, *zip(options.split_names(), options.read_split(), strict=True))
    how = options.named(*_SURVEY, *_TRAINING, "compare", "probe", "keep_worse")
    hardening = harden_and_measure(model, tokens, held_out, options.faults(), checkpoint_folder=out, **how)

    def write(folder: Path) -> None:
        save_language_model(model, tokenizer, folder)
        for checkpoint in hardening.checkpoints:
            remove(checkpoint)

    result = hardening.report()
    return with_model(result, write, rejected=result.rejected, remedy=result.remedy or "", out=options.out)


def demo(folder: Path, seed: int) -> HardenOptions:
    from seatrial.datasets import make_language_model, make_text_split
    from seatrial.engines.pretrained import save_language_model

    text, held_out = make_text_split()
    write_text(train := folder / "train.txt", text)
    write_text(test := folder / "held-out.txt", held_out)
    save_language_model(*make_language_model(text, seed=seed), folder / "model")
    return HardenOptions(model=str(folder / "model"), text=train, held_out=test, windows=512, site_windows=256)


_TILES = "rate", "kind", "checksums", "site", "tile_rows", "tile_columns", "noise"
_SHARED: dict[str, Any] = {
    "imports": ("seatrial.engines.pretrained", "seatrial.models.faults.report"),
    "comparable_on": (*_TILES, "context", "windows", "tolerance"),
    "renamed": {"sites": "site"},
    "budget": "raise `windows` or `draws`",
}
MEASURE = Command(options=MeasureOptions, run=measure, metrics=METRICS, tables=TABLES, **_SHARED)
HARDEN = Command(
    options=HardenOptions,
    run=harden,
    metrics=HARDENING_METRICS,
    tables=HARDENING_TABLES,
    artifacts={"model": "The hardened model and its tokenizer, for from_pretrained."},
    demo=demo,
    **_SHARED,
)
