"""One `[[check]]` of a suite, validated: its command, its options with their paths resolved, and its thresholds."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo

from seatrial.commands.options import (
    Arguments,
    HoldsSpec,
    HubModel,
    Options,
    TextOrFile,
    is_on_disk,
    is_path,
    may_be_path,
    text_or_file,
    validated,
)
from seatrial.commands.registry import Entry
from seatrial.core.errors import InputError, gathered_warnings, suggestion
from seatrial.core.files import is_hub_dataset, require_exists
from seatrial.io.specs import Spec
from seatrial.suite.thresholds import Allowance, Threshold, parse_allowance, parse_threshold, require_known_metrics

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$"


class CheckKeys(Arguments):
    """The keys that every check has, beside its command's options."""

    command: str
    """The command to run, as `seatrial list` names it."""
    id: str | None = Field(default=None, pattern=ID_PATTERN)
    """How baselines, --only and references know this check (default: a slug of its name)."""
    name: str | None = None
    """What the report calls this check."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds after which the check is stopped, and does not pass."""
    require: dict[str, Any] = {}
    """Thresholds by metric, such as ">= 0.9", or a list of them."""
    regress: dict[str, Any] = {}
    """By metric, how much worse than the baseline it may be: 0.02, or "5%" of the baseline."""
    improve: dict[str, Any] = {}
    """By metric, how much better than the baseline it must be: 0.01, "5%" of the baseline, or 0 for any gain."""
    advisory: bool = False
    """A rule that this check misses is reported as a warning, and does not fail the gate."""


@dataclass(frozen=True, slots=True)
class Setting:
    """An option's value, and the folder that a path in it is relative to."""

    value: Any
    folder: Path


@dataclass(frozen=True, slots=True)
class Reference:
    """An artifact or table of an earlier check."""

    check_id: str
    name: str


@dataclass(slots=True)
class Check:
    id: str
    name: str
    entry: Entry
    timeout: float | None = None
    advisory: bool = False
    values: dict[str, Any] = field(default_factory=dict)
    """The command's options. Paths are absolute, and references are still `Reference`s."""
    references: list[Reference] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    allowances: list[Allowance] = field(default_factory=list)

    def filled(self, locate: Callable[[Reference], Path]) -> dict[str, Any]:
        """The options, with each reference replaced by the path that `locate` gives it."""

        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(each) for each in value]
            return str(locate(value)) if isinstance(value, Reference) else value

        return {key: fill(value) for key, value in self.values.items()}

    def options(self, locate: Callable[[Reference], Path] = lambda _: Path(os.devnull)) -> Options:
        return validated(self.entry.load().options, self.filled(locate))


class Mistakes(list[str]):
    """Everything that is wrong with a suite, so that one run names it all."""

    @contextmanager
    def noted(self, where: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(f"{where}: " + str(error).replace("\n", "\n    "))


def option_fields(entry: Entry) -> dict[str, FieldInfo]:
    model = entry.load().options
    model.model_rebuild()
    return {key: option for key, option in model.model_fields.items() if key != "out"}


def add_options(
    check: Check, settings: Mapping[str, Setting], earlier: Mapping[str, Check], where: str, mistakes: Mistakes
) -> bool:
    """Resolve and validate the check's options. Returns whether all were right."""
    fields, before = option_fields(check.entry), len(mistakes)
    stated = {key: setting.value for key, setting in settings.items()}
    for key, setting in settings.items():
        if key not in fields:
            advice = suggestion(key, [*fields, *CheckKeys.model_fields])
            if key.startswith("no_") and key[3:] in fields:
                advice = f"Write {key[3:]} = false."
            mistakes.append(
                f'{where}: unknown key "{key}". {"Give --out to `seatrial check`." if key == "out" else advice}'
            )
            continue
        is_remote = f"{key}_base_url" in stated or ("base_url" in stated and not stated.get(f"{key}_local"))
        many = isinstance(setting.value, list)
        values = list(setting.value) if many else [setting.value]
        for place, value in enumerate(values):
            with mistakes.noted(f"{where}, {key}"):
                if isinstance(value, str) and (is_path(fields[key].annotation) or may_be_path(fields[key])):
                    values[place] = _locate(value, fields[key], setting.folder, earlier, is_remote)
                elif isinstance(value, str) and HoldsSpec in fields[key].metadata:
                    values[place] = _locate_spec(Spec.parse(value), setting.folder)
                elif isinstance(value, str) and TextOrFile in fields[key].metadata:
                    values[place] = text_or_file(value, setting.folder, str(stated.get("encoding") or "utf-8"))
        check.references += [value for value in values if isinstance(value, Reference)]
        check.values[key] = values if many or _takes_only_lists(fields[key].annotation) else values[0]
    with mistakes.noted(where):
        check.options()
    return len(mistakes) == before


def add_thresholds(check: Check, keys: CheckKeys, can_read: bool, where: str, mistakes: Mistakes) -> None:
    """Parse the rules. If `can_read`, a command whose input names its metrics may open that input."""
    for metric, rules in _dotted(keys.require):
        for rule in rules if isinstance(rules, list) and rules else [rules]:
            with mistakes.noted(f"{where}, require"):
                check.thresholds.append(parse_threshold(metric, rule))
    for key, stated in (("regress", keys.regress), ("improve", keys.improve)):
        for metric, rule in _dotted(stated):
            with mistakes.noted(f"{where}, {key}"):
                check.allowances.append(parse_allowance(metric, rule, is_gain=key == "improve"))
    gated = [metric for stated in (keys.require, keys.regress, keys.improve) for metric, _ in _dotted(stated)]
    command = check.entry.load()
    with mistakes.noted(where), gathered_warnings():
        if command.own_metrics is None:
            require_known_metrics(gated, command.metrics)
        elif can_read and not check.references:
            require_known_metrics(gated, command.own_metrics(check.options()))


def _dotted(rules: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted name such as hellaswag.acc as nested tables."""
    for key, rule in rules.items():
        if isinstance(rule, dict) and rule and "by" not in rule:
            yield from _dotted(rule, f"{prefix}{key}.")
        else:
            yield prefix + key, rule


def _takes_only_lists(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (list, tuple):
        return True
    choices = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    return bool(choices) and all(_takes_only_lists(choice) for choice in choices if choice is not type(None))


def _locate(
    text: str, option: FieldInfo, folder: Path, earlier: Mapping[str, Check], is_remote: bool
) -> str | Reference:
    if text.startswith("@"):
        return _reference(text, earlier)
    if not text or "\0" in text:
        raise InputError(f"expected a name or a path, found {text!r}.")
    if is_hub_dataset(text):
        return text
    path = folder / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if may_be_path(option):
        if HubModel in option.metadata:
            # "owner/name" is a hub model, unless a folder called owner is here.
            is_local = not is_remote and (text[0] in "./~" or is_on_disk(folder / text.split("/")[0]))
        else:
            is_local = is_on_disk(path) or re.search(r"[/\\]|\.[A-Za-z]\w*$", text) is not None
        if not is_local:
            return text
    require_exists(path)
    return str(path)


def _locate_spec(spec: Spec, folder: Path) -> str:
    is_folder = spec.names_a_model and (spec.target[0] in "./~" or is_on_disk(folder / spec.target.split("/")[0]))
    if not (spec.names_a_file or is_folder):
        return str(spec)
    path = folder / os.path.expanduser(spec.target)  # noqa: PTH111
    require_exists(path)
    return str(spec.at(str(path)))


def _reference(text: str, earlier: Mapping[str, Check]) -> Reference:
    check_id, _, name = text[1:].partition("/")
    if check_id not in earlier:
        raise InputError(f'{text}: no earlier check has the id "{check_id}". {suggestion(check_id, earlier)}')
    command = earlier[check_id].entry.load()
    if name not in (made := [*command.artifacts, *command.tables]):
        raise InputError(f'{text}: "{check_id}" makes no artifact or table "{name}". {suggestion(name, made)}')
    return Reference(check_id, name)
