"""Reading a suite file, and its JSON Schema. Every mistake in a suite is found before anything runs."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

from seatrial.commands import registry
from seatrial.commands.options import Arguments, is_path, may_be_path, validated
from seatrial.commands.registry import Entry
from seatrial.core.errors import InputError, suggestion
from seatrial.core.families import is_family
from seatrial.core.files import shown
from seatrial.core.wording import count
from seatrial.io.documents import read_toml
from seatrial.suite.checks import Check, CheckKeys, Mistakes, Setting, add_options, add_thresholds, option_fields

VERSION = 1
_SAFE_TO_IGNORE = ("seed", "jobs")


class SuiteKeys(Arguments):
    version: int = Field(default=1, ge=1)
    """The version of the suite format."""
    name: str | None = None
    """What the report calls this release."""
    defaults: dict[str, Any] = {}
    """Values for every check that has such an option and does not state it."""
    check: list[dict[str, Any]] = []
    """The checks, which run in this order."""


@dataclass(frozen=True, slots=True)
class Suite:
    name: str
    folder: Path
    checks: list[Check]

    def selected(self, only: Sequence[str]) -> list[Check]:
        """The checks with these ids and all that they refer to, in order; or every check."""
        ids = [check.id for check in self.checks]
        for check_id in only:
            if check_id not in ids:
                raise InputError(f'--only: no check has the id "{check_id}".\n{suggestion(check_id, ids)}')
        wanted = set(only or ids)
        for check in reversed(self.checks):
            if check.id in wanted:
                wanted.update(reference.check_id for reference in check.references)
        return [check for check in self.checks if check.id in wanted]


def read_suite(path: Path, overrides: Mapping[str, Any]) -> Suite:
    """`overrides` replace defaults, or with a key such as "id.option" one check's option."""
    top, folder, mistakes = _read_toml(path), path.absolute().parent, Mistakes()
    defaults = _settings(top.defaults, folder)
    # A path typed on the command line is relative to where it was typed.
    general = _settings({key: value for key, value in overrides.items() if "." not in key}, Path.cwd())
    particular = {key: Setting(value, Path.cwd()) for key, value in overrides.items() if "." in key}

    checks: dict[str, Check] = {}
    offered, inherited, every_command_known = {"timeout"}, set(), True
    for position, table in enumerate(top.check, 1):
        check_id = str(
            table.get("id") or _slug(str(table.get("name") or table.get("command") or "")) or f"check-{position}"
        )
        where = f'check {position} ("{check_id}")'
        own = _settings(table, folder)
        for key in [key for key in particular if key.startswith(f"{check_id}.")]:
            own[key.partition(".")[2].replace("-", "_")] = particular.pop(key)
        check = None
        with mistakes.noted(where):
            shared = {key: setting for key, setting in (defaults | general).items() if key not in own}
            stated = own | {key: shared[key] for key in shared.keys() & {"timeout"}}
            keys = validated(CheckKeys, {key: stated[key].value for key in stated if key in CheckKeys.model_fields})
            entry = registry.find(" ".join(keys.command.split()))
            check = Check(check_id, keys.name or "", entry, keys.timeout, keys.advisory)
            entry.require_extra()
        if check is None:
            every_command_known = False
            continue
        if check_id.casefold() in map(str.casefold, checks):
            mistakes.append(f"{where}: an earlier check has this id. Give each check an id of its own.")
        fields = option_fields(entry)
        offered |= fields.keys()
        unfit = entry.load().options.unfit_defaults(*({key: each[key].value for key in each} for each in (own, shared)))
        shared = {key: setting for key, setting in shared.items() if key not in unfit}
        inherited |= shared.keys() & {*fields, "timeout"}
        options = {key: setting for key, setting in own.items() if key not in CheckKeys.model_fields}
        options |= {key: setting for key, setting in shared.items() if key in fields}
        add_thresholds(check, keys, add_options(check, options, checks, where, mistakes), where, mistakes)
        check.name = check.name or _title(check, options, has_own_id=keys.id is not None)
        checks[check_id] = check

    if every_command_known:
        for source, settings in (("[defaults]", defaults), ("--set", general)):
            for key in sorted(settings.keys() - offered):
                mistakes.append(f'{source}: no check has an option "{key}". {suggestion(key, sorted(offered))}')
        # Gating the old model while the user believes it is the new one is the worst way to pass.
        for key in sorted(general.keys() & offered - inherited - set(_SAFE_TO_IGNORE)):
            why = "every check states its own or has no use for it"
            mistakes.append(f"--set {key}: {why}, so it changes nothing. Use --set ID.{key}=VALUE.")
    for key in particular:
        check_id = key.partition(".")[0]
        mistakes.append(f'--set {key}: no check has the id "{check_id}". {suggestion(check_id, checks)}')
    if len(mistakes) == 1:
        raise InputError(f"{shown(path)}, {mistakes[0]}")
    if mistakes:
        raise InputError(
            "\n  ".join([f"{shown(path)} has {count(len(mistakes), 'mistake')}; nothing was run.", *mistakes])
        )
    return Suite(top.name or f"{folder.resolve().name}/{path.name}", folder, list(checks.values()))


def _read_toml(path: Path) -> SuiteKeys:
    name = shown(path)
    if path.name == "seatrial.toml" and not path.exists():
        raise InputError(f"{name}: no such file.\nGive a suite file, or write one with `seatrial init`.")
    document = read_toml(path, "a suite file")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise InputError(
            f"{name} is a suite of version {version}, and this release reads {VERSION}.\nUpgrade seatrial."
        )
    if isinstance(document.get("check"), dict):
        raise InputError(f"{name}: found [check].\nWrite [[check]], with two brackets, above each check.")
    try:
        top = validated(SuiteKeys, document)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not top.check:
        raise InputError(f"{name} has no checks, and an empty suite never passes.\nAdd a [[check]].")
    return top


def _settings(table: Mapping[str, Any], folder: Path) -> dict[str, Setting]:
    """Keys may be spelled as their flags are."""
    return {key.replace("-", "_"): Setting(value, folder) for key, value in table.items()}


def _title(check: Check, options: Mapping[str, Setting], *, has_own_id: bool) -> str:
    """For a check without a name. Two checks of one command differ in their ids, so their titles do too."""
    fields = option_fields(check.entry)
    given = [options[key].value for key in options if key in fields and _names_an_input(fields[key])]
    inputs = [text if text.startswith("@") else Path(text).name for text in given if isinstance(text, str)]
    subject = f"{check.entry.name} on {' and '.join(inputs[:2])}" if inputs else check.entry.name
    return f"{check.id}: {subject}" if has_own_id and check.id != _slug(check.entry.name) else subject


def _names_an_input(option: FieldInfo) -> bool:
    return is_path(option.annotation) or may_be_path(option)


def _slug(name: str) -> str:
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return re.sub(r"[^a-z0-9]+", "-", letters.lower())[:80].strip("-")


def suite_schema() -> dict[str, Any]:
    """From the same models that validate a suite."""
    entries = registry.entries()
    check = CheckKeys.model_json_schema()
    check["properties"]["command"]["enum"] = list(entries)
    del check["additionalProperties"]
    definitions: dict[str, Any] = {}
    check["allOf"] = [
        {"if": {"properties": {"command": {"const": name}}}, "then": _command_schema(entry, definitions)}
        for name, entry in entries.items()
    ]
    suite = SuiteKeys.model_json_schema()
    suite["properties"]["check"] |= {"items": check, "minItems": 1}
    return suite | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "seatrial suite",
        "required": ["check"],
        "$defs": definitions,
    }


def _command_schema(entry: Entry, definitions: dict[str, Any]) -> dict[str, Any]:
    """Nothing is required here, since `[defaults]` may supply any option."""
    command = entry.load()
    options = command.options.model_json_schema()
    definitions |= options.get("$defs", {})
    keys: dict[str, Any] = dict.fromkeys(CheckKeys.model_fields, True)
    for key, option in options["properties"].items():
        if "items" in option:
            option = {"description": option.get("description", ""), "anyOf": [option, option["items"]]}
        if key != "out":
            keys[key] = keys[key.replace("_", "-")] = option
    if command.own_metrics is None:
        metrics = {name: {"description": about} for name, about in command.metrics.items()}
        keys["require"] = keys["regress"] = keys["improve"] = {"properties": metrics, "additionalProperties": False}
        if families := {rf"^{name[:-2]}(\.|$)": about for name, about in metrics.items() if is_family(name)}:
            keys["require"]["patternProperties"] = families
    return {"properties": keys, "additionalProperties": False}
