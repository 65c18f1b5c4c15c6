"""The base of everything that is stored as JSON."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Record(BaseModel):
    """A frozen value. Unknown keys are ignored, so a later release may add some without a new format version."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="null", defer_build=True)

    def __str__(self) -> str:
        return repr(self)


class Displayed(Record):
    """A record that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        from seatrial.report.html import display

        return display(self)


def plain(value: Any) -> Any:
    """A NumPy or Python scalar as strict JSON holds it: NaN and infinity become `None`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return value if value is None or isinstance(value, int) else plain(str(value))


def plain_list(values: Any) -> Any:
    """An array, series or iterable as a list of plain scalars."""
    if values is None:
        return None
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Iterable):
        raise ValueError("expected a list")
    return [plain(value) for value in listed]


Number = Annotated[float | None, BeforeValidator(plain)]
Text = Annotated[str, BeforeValidator(plain)]
