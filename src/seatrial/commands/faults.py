"""`seatrial faults`: what silent hardware faults do to a model, and training that lessens it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.loading import LoadingOptions
from seatrial.commands.options import HubModel, Positional, TableOptions
from seatrial.commands.training import MODEL, SavingOptions, TextOptions, TrainingOptions, TuningOptions, with_model
from seatrial.core.errors import InputError
from seatrial.core.files import remove, shown, write_text
from seatrial.core.result import Result
from seatrial.models.faults.meanings import HARDENING_METRICS, HARDENING_TABLES, METRICS, TABLES

if TYPE_CHECKING:
    from seatrial.io.labelled_examples import Labelled
    from seatrial.models.faults import Faults

Objective = Literal[
    "output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded", "sam", "r-drop", "saf"
]
Rate = Annotated[float, Field(gt=0, le=1)]
_SURVEY = "sweep", "site_windows", "tolerance", "checksums", "draws", "batch_size", "seed"
_TRAINING = "objective", "weight", "train_rate", "steps", "learning_rate", "micro_batch", "precision"
_EXECUTION = "activation_checkpointing", "checkpoint_seconds"
_WINDOWS, _EVERY_HELD_OUT = 64, 10


class FaultOptions(TextOptions, LoadingOptions, TableOptions):
    model: Annotated[str, Positional, HubModel]
    """A causal language model, or with --data a classifier: a folder, or a name on the hub."""
    text: Path | None = None  # type: ignore[assignment]
    """For a language model, the text: a plain file, or JSON Lines with a "text" in each record."""
    data: Path | None = None
    """For a classifier: a folder with a folder of images for each class, or a table of texts and labels."""
    input_column: list[str] = Field(default=[], max_length=2)
    """The column of --data with the text; give two for a pair (default: text, sentence, or GLUE's pairs)."""
    label_column: str | None = None
    """The column of --data with the class, as the model's name or number for it (default: label)."""
    examples: int | None = Field(default=None, ge=2)
    """The most examples of --data to measure on, taken evenly (default: all)."""
    rate: float = Field(default=0.02, ge=0, le=1)
    """The share of tiles that fail."""
    kind: Literal["erase", "bitflip", "noise"] = "erase"
    """What happens to a failed tile: its product is zero, one of its bits flips, or it gets Gaussian noise."""
    checksums: Literal["strip", "tile", "recompute"] | None = None
    """Check every product, and erase a wrong strip, erase its whole tile, or compute it again."""
    site: list[str] = Field(default=[])
    """Only the layers (sites) that match this glob fail (default: all but the output head). Repeatable."""
    tile_rows: int = Field(default=16, ge=1, le=2**20)
    """The tokens in a tile, or in a convolution the positions."""
    tile_columns: int = Field(default=16, ge=1, le=2**20)
    """The outputs or channels in a tile."""
    noise: float = Field(default=1.0, ge=0)
    """With --kind noise: its standard deviation, as a multiple of the row's root mean square."""
    dtype: Literal["saved", "auto", "float32", "bfloat16", "float16"] = "saved"
    """The type to measure in; saved is the checkpoint's, and auto is float32 on a CPU and the saved type elsewhere."""
    context: int | None = Field(default=None, ge=2)
    """The tokens in a window (default: 128, if the model takes so many), or the most in a classifier's text."""
    windows: int = Field(default=_WINDOWS, ge=2)
    """How many windows of --context tokens to measure on, taken evenly from the text."""
    draws: int = Field(default=1, ge=1)
    """How many times to draw the faults of each window or example."""
    sweep: list[Rate] = Field(default=[0.001, 0.005, 0.02], max_length=50)
    """Also measure at this rate. Repeatable."""
    site_windows: int = Field(default=16, ge=0)
    """How many of the windows or examples to measure each site on by itself; 0 skips that."""
    tolerance: float = Field(default=0.01, gt=0)
    """The degradation that you can accept, for `fault_budget`."""

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        other_kind = {"text"} if "data" in own else {"data"} if "text" in {*own, *defaults} else set()
        return other_kind | super().unfit_defaults(own, defaults)

    @model_validator(mode="after")
    def _has_one_kind_of_data(self) -> Self:
        if (self.text is None) == (self.data is None):
            raise ValueError("give either --text, for a language model, or --data, for a classifier.")
        if self.text and (self.examples or self.input_column or self.label_column):
            raise ValueError("--examples, --input-column and --label-column are for --data.\nLeave them out.")
        if self.data and self.windows != _WINDOWS:
            raise ValueError("--windows is for --text.\nTo measure on a part of --data, give --examples.")
        return self

    def surveying(self) -> dict[str, Any]:
        return self.named(*_SURVEY) | ({"windows": self.examples} if self.data else self.named("context", "windows"))

    def faults(self) -> "Faults":
        from seatrial.models.faults import Faults

        tile = (self.tile_rows, self.tile_columns)
        return Faults(rate=self.rate, kind=self.kind, tile=tile, noise=self.noise, sites=tuple(self.site))


class MeasureOptions(FaultOptions):
    """Makes tiles of the model's matrix products fail at random, and compares its predictions with and without."""

    batch_size: int = Field(default=8, ge=1)
    """Windows or examples in one pass. It changes the memory and the speed, and not the result."""


class HardenOptions(FaultOptions, TrainingOptions, TuningOptions, SavingOptions):
    """Trains the model under faults, and measures it on held-out data before and after, with the same faults."""

    held_out: Path | None = None
    """The text or data to measure on (default: the text's last tenth or every tenth example, left out of training)."""
    batch_size: int = Field(default=16, ge=1, le=65_536)
    """Windows or examples in a step, over all processes."""
    objective: Objective = "output-kl"
    """What to minimise. `distill` keeps the original's predictions and learns nothing from the text."""
    weight: float | None = Field(default=None, ge=0)
    """The penalty's weight (default: 2 for output-kl, else 1). More of it trades clean perplexity for tolerance."""
    train_rate: Rate | None = None
    """The share of tiles that fail in training (default: --rate)."""
    learning_rate: float | None = Field(default=None, gt=0)
    """The peak learning rate of AdamW (default: by the model's size; 1e-4 at 82 million weights, 1e-3 with LoRA)."""
    compare: list[Objective] = Field(default=[])
    """Also train on this objective, and rank it; `plain` shows what training alone does. Repeatable."""
    probe: bool = False
    """Also measure how well each consistency term's gradient points against the damage."""


def _load(options: FaultOptions, device: Any, dtype: str) -> tuple[Any, Any]:
    """The model, and its tokenizer or image processor."""
    from seatrial.engines.pretrained import load_language_model

    if options.data is None:
        return load_language_model(options.model, device, dtype, **options.loading(options.model))
    from seatrial.io.labelled_examples import load_classifier

    return load_classifier(options.model, options.data, device, dtype, **options.loading(options.model))


def _tokens(options: FaultOptions, model: Any, tokenizer: Any, name: str, text: str) -> Any:
    from seatrial.engines.language import context_for, encode, require_windows

    require_windows(tokens := encode(tokenizer, text), context_for(model, options.context), 2, name)
    return tokens


def _labelled(options: FaultOptions, model: Any, preprocessor: Any, path: Path) -> "Labelled":
    from seatrial.io.labelled_examples import read_labelled_images, read_labelled_texts

    if options.data and options.data.is_dir():
        return read_labelled_images(path, model, preprocessor)
    how: dict[str, Any] = {"columns": options.input_column, "label": options.label_column, "context": options.context}
    return read_labelled_texts(path, options.table_format(), model, preprocessor, **how)


def _split(options: HardenOptions, model: Any, preprocessor: Any, data: Path) -> list[Any]:
    """Data is often sorted by class, so its last tenth would not do."""
    whole = _labelled(options, model, preprocessor, data)
    if options.held_out:
        return [whole.examples(), _labelled(options, model, preprocessor, options.held_out).examples()]
    if len(whole) < 2 * _EVERY_HELD_OUT:
        raise InputError(f"{shown(data)} has {len(whole)} examples, too few to set a tenth aside.\nGive --held-out.")
    order = sorted(range(len(whole)), key=whole.labels.__getitem__)  # So that every class has its share.
    held_out = order[_EVERY_HELD_OUT - 1 :: _EVERY_HELD_OUT]
    return [whole.examples(sorted({*order} - {*held_out})), whole.examples(held_out)]


def measure(options: MeasureOptions) -> Result:
    from seatrial.models.faults import survey

    text = options.read_text() if options.text else ""
    model, tokenizer = _load(options, options.device, options.dtype)
    if options.data:
        data = _labelled(options, model, tokenizer, options.data).examples()
    else:
        data = _tokens(options, model, tokenizer, shown(options.text or Path()), text)
    measured = survey(model, data, options.faults(), **options.surveying())
    return measured.report(harden_with="seatrial faults harden MODEL --text FILE --out DIR")


def harden(options: HardenOptions) -> Result:
    from seatrial.engines.placement import is_quantized
    from seatrial.engines.pretrained import save_language_model
    from seatrial.models.faults import harden_and_measure

    options.require_out()
    options.protect_inputs(MODEL)
    texts = zip(options.split_names(), options.read_split(), strict=True) if options.text else ()
    model, tokenizer = _load(options, *options.placement(options.dtype))
    if options.data and is_quantized(model):  # It would be saved as an adapter, which `measure` could not load.
        raise InputError(
            "a quantized classifier cannot be hardened.\nGive its unquantized weights, without --quantize."
        )
    if options.data:
        training, held_out = _split(options, model, tokenizer, options.data)
    else:
        training, held_out = (_tokens(options, model, tokenizer, *each) for each in texts)
    how = options.surveying() | options.named(*_TRAINING, *_EXECUTION, "compare", "probe", "keep_worse")
    with options.distributed(model):
        options.require_memory(model, rank := options.rank_for(model))
        how |= {"lora_rank": rank, "checkpoint_folder": options.checkpoint_folder()}
        hardening = harden_and_measure(model, training, held_out, options.faults(), **how)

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
    "comparable_on": (*_TILES, "context", "windows", "tolerance", "examples", "input_column", "label_column"),
    "renamed": {"sites": "site"},
    "budget": "raise `windows` or `draws`, or for a classifier give more examples",
}
MEASURE = Command(options=MeasureOptions, run=measure, metrics=METRICS, tables=TABLES, **_SHARED)
HARDEN = Command(
    options=HardenOptions,
    run=harden,
    metrics=HARDENING_METRICS,
    tables=HARDENING_TABLES,
    artifacts={"model": "The hardened model and its tokenizer or image processor, for from_pretrained."},
    demo=demo,
    **_SHARED,
)
