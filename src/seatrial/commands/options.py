"""The one definition from which a command's flags, suite keys, help, validation and schema all come."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError
from pydantic.fields import FieldInfo

from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.files import require_exists, shown
from seatrial.core.record import plain
from seatrial.io.specs import Spec

if TYPE_CHECKING:
    from seatrial.io.points import PointFormat
    from seatrial.io.tables import TableFormat


class Marker(Enum):
    POSITIONAL, NAME_OR_PATH, HUB_MODEL, SPEC, TEXT_OR_FILE = range(5)


Positional = Marker.POSITIONAL
"""Marks an option that is given without a flag: `model: Annotated[Path, Positional]`."""
NameOrPath = Marker.NAME_OR_PATH
"""Marks text that names a file or folder if there is one, and else something built in."""
HubModel = Marker.HUB_MODEL
"""Marks text that names a folder if there is one, and else a model on the hub or behind `base_url`."""
HoldsSpec = Marker.SPEC
"""Marks text such as `python:judge.py:refused`, whose target may be a file, a folder or a hub model."""
TextOrFile = Marker.TEXT_OR_FILE
"""Marks text that may be given as a file. It is read at once, so results record and compare the text itself."""
_TEXT_FILE = re.compile(r"(?:[.~]*/[^\n]*|\S+)\.(?:txt|md|prompt|jinja2?|j2)", re.IGNORECASE)
_MOST_TEXT = 10_000_000


@dataclass(frozen=True, slots=True)
class Flag:
    """An option's flag, where that name is taken in a suite: `id_column: Annotated[str, Flag("--id")]`."""

    name: str


class Arguments(BaseModel):
    """Validated arguments. Each field's docstring is its help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


class Options(Arguments):
    """What every command takes. Each `Path` field but `out` is an input: it must exist, and its content is hashed."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    """The source of all randomness."""
    jobs: int | None = Field(default=None, ge=1)
    """How many cores to use (default: all)."""
    out: Path | None = None
    """Write result.json, report.html, each table as CSV and the command's artifacts to this folder."""

    _scratch: Path | None = PrivateAttr(default=None)
    _checkpoints: Path | None = PrivateAttr(default=None)

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        """Which of a suite's `defaults` are for another use of the command than a check with these `own` keys."""
        return set()

    def named(self, *names: str) -> dict[str, Any]:
        """These options, as keyword arguments for the method."""
        return {name: getattr(self, name) for name in names}

    def _changed(self, *names: str) -> list[str]:
        """Those of these options that differ from their defaults."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]

    def recorded(self) -> dict[str, Any]:
        """The options as a result's provenance holds them."""
        # By its file's name alone, so that a baseline from another checkout is still comparable.
        specs = {str(each): str(each.at(Path(each.target).name)) for each in self.specs() if each.is_local}

        def record(value: Any) -> Any:
            if isinstance(value, str) and value in specs:
                return plain(specs[value])
            if isinstance(value, list | tuple):
                return [record(each) for each in value]
            if isinstance(value, dict):
                return {str(key): record(each) for key, each in value.items()}
            is_place = isinstance(value, Path) or (isinstance(value, str) and value.startswith(os.sep))
            return plain(shown(Path(value)) if is_place else value)

        return record(self.model_dump(exclude={"out"}))

    def require_out(self, what: str = "the trained model") -> Path:
        """The output folder, for a command that works for the sake of an artifact. `what` names that in the error."""
        if (folder := self.out or self._scratch) is None:
            raise InputError(f"{what} would be lost.\nGive a folder for it with --out.")
        return folder

    def protect_inputs(self, *outputs: str) -> None:
        """Refuse a run whose files or folders of these names, in `out`, would replace what it reads."""
        targets = [(self.out / name).resolve() for name in outputs] if self.out else []
        named = [*(path for _, path in self.input_paths()), *self._spec_targets()]
        for path in (*named, *(base for each in named for base in _local_bases(each))):
            if any(path.resolve().is_relative_to(target) for target in targets):
                raise InputError(f"{shown(path)} is an input, and the run would overwrite it.\nChoose another --out.")

    def with_scratch(self, folder: Path) -> Self:
        """For a demo, whose artifact may be lost: `require_out` gives this folder if there is no other."""
        copy = self.model_copy()
        copy._scratch = folder
        return copy

    def checkpoint_folder(self) -> Path | None:
        """Where a run keeps what it resumes from: `out`, or in a suite a folder that outlives a killed check."""
        return self._checkpoints or self.out or self._scratch

    def specs(self) -> Iterator[Spec]:
        for name, field in type(self).model_fields.items():
            if HoldsSpec in field.metadata and (value := getattr(self, name)):
                yield from map(Spec.parse, value if isinstance(value, list) else [value])

    def side_files(self) -> list[Path]:
        """Files that the run reads though no option names them, such as an ONNX file's external weights."""
        return self._spec_targets()

    def _spec_targets(self) -> list[Path]:
        named = (spec.target for spec in self.specs() if spec.names_a_file or spec.names_a_model)
        return [Path(target) for target in named if is_on_disk(target)]

    def input_paths(self) -> Iterator[tuple[str, Path]]:
        """Each input that an option names, with the option's name."""
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            for place, each in enumerate(value) if isinstance(value, list | tuple) else [(None, value)]:
                label = name if place is None else f"{name}[{place}]"
                if name != "out" and (isinstance(each, Path) or (may_be_path(field) and is_on_disk(each))):
                    yield label, Path(each)


class TableOptions(Options):
    """For commands that read tables. These settle what a file leaves open, and hold for all tables of a run."""

    separator: str | None = None
    """The character between cells, or "tab" or "space"."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers such as 1,234."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, such as cp1252 or utf-16."""
    header_line: int | None = Field(default=None, ge=0)
    """The line that names the columns, counted from 1; 0 if none does."""
    sheet: str | None = None
    """The sheet of a workbook, or the array of an NPZ or safetensors file."""
    text_column: list[str] = Field(default=[])
    """Read this column as text, though it holds numbers. Repeatable."""
    skip_row: list[str] = Field(default=[])
    """Leave out the rows that start with this cell, such as a note or units; * stands for any text. Repeatable."""
    keep_row: list[str] = Field(default=[])
    """Take the row that starts with this cell as data, though it looks like a total. Repeatable."""
    skip_empty_rows: bool = False
    """Take empty rows as spacing, and not as rows of missing values."""

    def table_format(self) -> "TableFormat":
        from seatrial.io.tables import TableFormat

        return TableFormat(
            **self.named("separator", "decimal", "encoding", "header_line", "sheet", "skip_empty_rows"),
            text=tuple(self.text_column),
            skip_rows=tuple(self.skip_row),
            keep_rows=tuple(self.keep_row),
        )


class ModelTableOptions(TableOptions):
    """For commands that give a table to a saved model, which must get its text as it did in training."""

    na: Literal["gap", "text"] | None = None
    """What NA, None or null in a column of text were in training. Asked for if a saved model does not show it."""
    spaces: Literal["keep", "strip"] | None = None
    """What became of spaces around text in training. Asked for if a saved model does not show it."""


class PointOptions(TableOptions):
    """For commands that read points from tables, NPY, safetensors, PLY, PCD, OBJ, OFF or XYZ files."""

    drop: list[str] = Field(default=[])
    """Leave out this column, such as an id or a label: its name, or its number from 0 if it has none. Repeatable."""
    point_per: Literal["row", "column"] | None = None
    """How arrays and tables without column names hold their points (default: row, but 3 x N files are refused)."""
    missing: Literal["refuse", "drop"] = "refuse"
    """Refuse a point with a NaN or empty coordinate, or drop it. Rows keep the numbers that they have in the file."""
    by_position: bool = False
    """Pair the columns of two tables in their order, if they share no name."""

    def point_format(self) -> "PointFormat":
        from seatrial.io.points import PointFormat

        transposed = None if self.point_per is None else self.point_per == "column"
        return PointFormat(self.table_format(), self.drop, transposed, self.missing == "drop", self.by_position)


class SavedModelOptions(Options):
    """For commands that open a saved scikit-learn model."""

    allow_pickle: bool = False
    """Open a pickle or joblib file. This runs any code that the file holds."""
    trust: list[str] = Field(default=[])
    """A type that a skops file may hold beyond the allow-list, or scikit-learn==VERSION that saved it. Repeatable."""


class ModelFileOptions(SavedModelOptions):
    """For commands that also open the files of XGBoost, LightGBM, CatBoost and ONNX, which leave some things unsaid."""

    classes: list[str] = Field(default=[])
    """The label of class 0, then of class 1 and so on, for a model whose file only numbers them. Repeatable."""
    categories: Annotated[str | None, NameOrPath] = None
    """The training table, for a model whose file does not list its categories; or codes, if the columns hold those."""
    fill: str | None = None
    """The text that replaced gaps among the categories of a CatBoost or ONNX model in training."""
    iterations: Literal["best", "all"] | None = None
    """The rounds with which an XGBoost model that was stopped early is served. Asked for if its file does not say."""

    def read_model(self, path: str | Path) -> Any:
        from seatrial.io.estimators import read_estimator

        return read_estimator(path, **self.named(*ModelFileOptions.model_fields.keys() - Options.model_fields.keys()))


def is_on_disk(name: object) -> bool:
    try:
        return isinstance(name, str | Path) and name != "" and Path(name).exists()
    except (OSError, ValueError):
        return False


def _local_bases(folder: Path) -> list[Path]:
    from seatrial.io.answerers import bases_of

    return [Path(name) for name in bases_of(folder) if is_on_disk(name)]


def text_or_file(text: str, folder: Path, encoding: str | None) -> str:
    """The content of the file in `folder` that `text` names, or else `text`. A mistyped name is not taken for text."""
    path = folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if not _TEXT_FILE.fullmatch(text) and (not is_on_disk(path) or path.is_dir()):
        return text
    require_exists(path)
    try:
        with path.open(encoding=encoding or "utf-8") as stream:
            content = stream.read(_MOST_TEXT + 1)
        if "\0" in content:
            raise ValueError("it holds null bytes")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(
            f"{shown(path)} cannot be read as text ({error}).\nSave it as UTF-8, or name its encoding with --encoding."
        ) from error
    if len(content) > _MOST_TEXT or not (content := content.removeprefix("\ufeff").strip()):
        raise InputError(f"{shown(path)} must hold some text, and at most {_MOST_TEXT:,} characters.")
    return content


def may_be_path(field: FieldInfo) -> bool:
    return NameOrPath in field.metadata or HubModel in field.metadata


def is_path(annotation: Any) -> bool:
    """Whether a field holds a `Path`, alone or in a list or union."""
    return annotation is Path or any(map(is_path, get_args(annotation)))


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Mapping[str, Any], spell: Callable[[str], str] = str) -> Model:
    """Build `model`, or explain every mistake in the user's terms. `spell` writes a field as the user would."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_describe_mistake(mistake, model, spell) for mistake in error.errors())) from None


def _describe_mistake(mistake: Mapping[str, Any], model: type[BaseModel], spell: Callable[[str], str]) -> str:
    message = mistake["msg"].removeprefix("Value error, ")
    if not mistake["loc"]:
        return message
    name = str(mistake["loc"][0])
    if mistake["type"] == "missing":
        return f"{spell(name)} is required. {model.model_fields[name].description or ''}".strip()
    if mistake["type"] == "extra_forbidden":
        return f'unknown key "{name}". {suggestion(name, model.model_fields)}'
    if mistake["type"] == "value_error":
        return f"{spell(name)}: {message}"
    return f"{spell(name)}: {message[0].lower()}{message[1:]}, found {clipped(repr(mistake['input']))}."
