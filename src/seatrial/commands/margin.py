"""`seatrial margin`: how close training has come to the max-margin classifier."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.commands.contract import Command
from seatrial.commands.options import ModelTableOptions, Positional, SavedModelOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.files import shown
from seatrial.core.result import ORDER_UNKNOWN, Result, Table
from seatrial.models.margin.meanings import METRICS, TABLES


class MarginOptions(ModelTableOptions, SavedModelOptions):
    """Finds the exact max-margin classifier, and how fast gradient descent, or your own training, turns to it."""

    data: Annotated[Path, Positional]
    """The training rows: columns of numbers, and the classes."""
    target: str = Field(coerce_numbers_to_str=True)
    """The column of classes."""
    positive: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The class that scores above 0, against all others (default: the later of two, or the hardest of more)."""
    drop: list[str] = Field(default=[])
    """Leave this column of the data or of --weights out. Repeatable."""
    scale: bool = True
    """Standardise the features. With --no-scale, margins and angles are measured in their own units."""
    intercept: bool = True
    """Fit an intercept. With --no-intercept, the boundary passes through the origin (the mean, if standardised)."""
    loss: Literal["logistic", "exponential"] = "logistic"
    """The loss that plain descent follows."""
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    """How many steps to run before forecasting the rest (default: 10,000, and down to 1,000 for large tables)."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Plain descent's step size on the mean loss (default: the largest that is known to be safe)."""
    weights: Path | None = None
    """Your own weights to judge, in the columns' units: a table or NPY file, with a row for each checkpoint."""
    model: Path | None = None
    """A saved scikit-learn classifier to judge: a linear one or an MLP's last layer, alone or ending a pipeline."""
    test: Path | None = None
    """Held-out rows with the same columns, to show whether longer training would help."""


def run(options: MarginOptions) -> Result:
    from seatrial.io.digest import digest
    from seatrial.io.estimators import read_estimator
    from seatrial.io.margin_inputs import read_margin_inputs
    from seatrial.models.margin import measure_margin

    model = read_estimator(options.model, **options.named("allow_pickle", "trust")) if options.model else None
    reading = options.named("target", "drop", "weights", "test", "na", "spaces")
    inputs = read_margin_inputs(options.data, options.table_format(), model, **reading)
    how = options.named("positive", "scale", "intercept", "loss", "steps", "learning_rate")
    files = {name: str(shown(path)) for name, path in options.input_paths()}
    with named_as_files(features=files["data"], labels=f'{files["data"]}, column "{options.target}"', **files):
        study = measure_margin(**inputs, model=model, **how)
    return study.report(test_order=(options.test and digest(options.test)) or ORDER_UNKNOWN)


def demo(folder: Path, seed: int) -> MarginOptions:
    from seatrial.datasets import make_digit_pair
    from seatrial.io.results import write_table

    for name, rows in zip(("train", "test"), make_digit_pair(seed), strict=True):
        write_table(Table.of(**dict(rows.items())), folder / f"{name}.csv")
    return MarginOptions(data=folder / "train.csv", target="digit", test=folder / "test.csv")


COMMAND = Command(
    options=MarginOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=("seatrial.io.margin_inputs", "seatrial.models.margin.report"),
    comparable_on=("target", "positive", "scale", "intercept", "loss", "steps", "learning_rate"),
    budget="hold out more rows",
    demo=demo,
)
