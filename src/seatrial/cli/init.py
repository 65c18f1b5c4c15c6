"""`seatrial init`: write a first suite."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from seatrial.cli import VERBS
from seatrial.cli.parsing import parse
from seatrial.commands.options import ModelFileOptions, ModelTableOptions, Positional, is_on_disk
from seatrial.core.addresses import require_plain_url
from seatrial.core.errors import PASSED, InputError, gathered_warnings
from seatrial.core.files import make_folder, require_exists, shown, write_text, write_texts
from seatrial.core.wording import count
from seatrial.report import terminal

if TYPE_CHECKING:
    from seatrial.suite.init.draft import Draft


_FOR_LANGUAGE = {"base_url", "revision"}


def _is_model_file(name: str) -> bool:
    return is_on_disk(name) and Path(name).is_file() and not name.endswith(".gguf")


class InitArguments(ModelTableOptions, ModelFileOptions):
    """Without --model it writes a template. The options that say how to read the inputs are copied into the suite."""

    suite: Annotated[Path, Positional] = Path("seatrial.toml")
    """The file to write."""
    model: str | None = None
    """With --data, a file of skops, XGBoost, LightGBM, CatBoost or ONNX. Else a language model's folder or name."""
    base_url: Annotated[str, AfterValidator(require_plain_url)] | None = None
    """An OpenAI-compatible endpoint that serves the language model."""
    revision: str | None = None
    """The language model's branch, tag or commit on the hub."""
    data: Path | None = None
    """A table of rows that the model was not trained on."""
    target: str | None = None
    """Its column of true classes or amounts."""
    group: list[str] = Field(default=[])
    """A column whose groups must not get worse. Repeatable (default: every column with a few values)."""
    positive: str | None = None
    """The positive class of two (default: 1, true or yes, and else the rarer one)."""
    task: Literal["classification", "regression"] | None = None
    """Asked for if the target seems to hold classes, and the model does not say that it is a classifier."""
    item: str | None = None
    """The column that names the rows (default: an id)."""
    cluster: str | None = None
    """The column whose rows are repeats of one item, such as a customer, and count as one draw."""
    drop: list[str] = Field(default=[])
    """A column that is no feature, and gives no groups. Repeatable."""
    by_position: bool = False
    """The table's columns are in the order of training. Asked for if the model does not know their names."""
    out: ClassVar[None] = None  # type: ignore[misc]

    @model_validator(mode="after")
    def _describes_a_model(self) -> Self:
        stated = self.model_fields_set - {"suite", "model", "seed", "jobs"}
        if stated & _FOR_LANGUAGE and (for_tables := sorted(stated - _FOR_LANGUAGE)):
            raise ValueError(f"--{for_tables[0].replace('_', '-')} is for a tabular model, and not a language model.")
        if self.base_url and self.revision:  # Replies are cached by it, so a later release would get this one's.
            raise ValueError("--revision is for a model on the hub.\nLeave it out with --base-url.")
        is_tabular = stated - _FOR_LANGUAGE or (self.model and not self.base_url and _is_model_file(self.model))
        if is_tabular and not (self.model and self.data and self.target):
            raise ValueError("a suite for a tabular model needs --model FILE, --data FILE and --target COLUMN.")
        if (stated or self.model is not None) and not self.model:
            raise ValueError("name the model with --model.")
        return self

    def for_the_checks(self) -> dict[str, Any]:
        """What the user stated about reading the inputs."""
        stated = self.model_dump(exclude={"suite", "model", "data", "target", "group", "jobs"}, exclude_unset=True)
        return stated | (
            {"categories": Path(self.categories)} if self.categories and is_on_disk(self.categories) else {}
        )


def init(words: Sequence[str]) -> int:
    if (parsed := parse("init", VERBS["init"], words, InitArguments)) is None:
        return PASSED
    given: InitArguments = parsed[0]
    path = given.suite / "seatrial.toml" if given.suite.is_dir() else given.suite
    if path.exists():
        raise InputError(f"{shown(path)} already exists.\nGive another name, as in `seatrial init new.toml`.")
    if given.model is None:
        make_folder(path.parent, "folder")
        write_text(path, files("seatrial.suite.init").joinpath("starter.toml").read_text(encoding="utf-8"))
        print(f"Wrote {shown(path)}. Point it at your files, then run: seatrial check {shown(path)}")
        return PASSED
    with gathered_warnings() as cautions, terminal.progress(quiet=False):
        draft = _draft(given, path)
    terminal.show_warnings(list(dict.fromkeys(cautions)))
    if taken := [file for file in draft.files if file.exists()]:
        raise InputError(f"{shown(taken[0])} already exists.\nMove it, or write the suite to another folder.")
    make_folder(path.parent, "folder")
    write_texts({**draft.files, path: draft.toml(path.parent)})
    print(f"Wrote {shown(path)}, with {count(len(draft.checks), 'check')}:")
    for check in draft.checks:
        print(f"  {check.id:<14}{check.name}{' (advisory)' * bool(check.keys.get('advisory'))}")
    run = "seatrial check" + ("" if path == Path("seatrial.toml") else f" {quote(shown(path))}")
    print(f"Record this version:  {run} --out release-1 --first-release")
    print(f"Gate the next one:    {run} --out release-2 --baseline release-1 --set model=NEW_MODEL")
    return PASSED


def _draft(given: InitArguments, suite: Path) -> "Draft":
    assert given.model
    if given.data is None or given.target is None:
        from seatrial.suite.init.language import language_draft

        return language_draft(given.model, given.for_the_checks(), suite)
    from seatrial.suite.init.tabular import tabular_draft

    for path in (Path(given.model), given.data):
        require_exists(path)
    return tabular_draft(Path(given.model), given.data, given.target, given.group or None, given.for_the_checks())
