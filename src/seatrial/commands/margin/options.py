from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.commands.options import Positional, SavedModelOptions, TableOptions


class MarginOptions(TableOptions, SavedModelOptions):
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
    na: Literal["gap", "text"] | None = None
    """What NA, None or null in a column of text were in training. Asked for if a saved model does not show it."""
    spaces: Literal["keep", "strip"] | None = None
    """What became of spaces around text in training. Asked for if a saved model does not show it."""
    test: Path | None = None
    """Held-out rows with the same columns, to show whether longer training would help."""
