"""Command-line words into validated models, through a cyclopts signature built from the models' fields."""

from argparse import ArgumentParser
from collections.abc import Sequence
from inspect import Parameter as Slot
from inspect import Signature
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_origin, get_type_hints

import cyclopts
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from seatrial.commands.options import Flag, Options, Positional, TableOptions, validated
from seatrial.core.errors import InputError

_GROUPS = {
    title: cyclopts.Group(title, sort_key=place)
    for place, title in enumerate(("Arguments", "Options", "Reading tables", "Every command"))
}


def parse(
    name: str,
    about: str,
    words: Sequence[str],
    model: type[BaseModel],
    common: type[BaseModel] | None = None,
    epilogue: str = "",
) -> list[Any] | None:
    """An instance of `model`, and of `common` if given; or `None` if the words asked for help, which was printed."""
    models = [model, common] if common else [model]
    for each in models:
        each.model_rebuild()
    fields = {key: field for each in models for key, field in fields_of(each).items()}
    slots = sorted(
        (_slot(key, field, group_of(key, field, model)) for key, field in fields.items()), key=lambda slot: slot.kind
    )

    def command(*_: Any, **__: Any) -> None: ...

    command.__signature__ = Signature(slots)  # type: ignore[attr-defined]
    command.__annotations__ = {slot.name: slot.annotation for slot in slots}
    arguments = [
        key.upper() + "..." * (get_origin(field.annotation) is list) if field.is_required() else f"[{key.upper()}]"
        for key, field in fields.items()
        if Positional in field.metadata
    ]
    app = cyclopts.App(
        name=f"seatrial {name}",
        help=about,
        usage=" ".join(["seatrial", name, *arguments, "[OPTIONS]"]),
        help_format="plaintext",
        help_epilogue=epilogue or None,
        help_flags=[],
        version_flags=[],
        group_arguments=_GROUPS["Arguments"],
        default_command=command,
    )
    if {"-h", "--help"} & set(words):
        app.help_print([])
        return None
    try:
        given = app.parse_args(words, exit_on_error=False, print_error=False)[1].arguments
    except cyclopts.CycloptsError as error:
        advice = "A flag takes one word; write a range as 1:5. " * ("--range" in words)
        raise InputError(f"{str(error).strip()}\n{advice}See `seatrial {name} --help`.") from None

    def spell(key: str) -> str:
        return key.upper() if Positional in fields[key].metadata else flag_of(key, fields[key])

    return [validated(each, {key: given[key] for key in given.keys() & fields_of(each)}, spell) for each in models]


def stated_out(words: Sequence[str]) -> Path | None:
    """The --out of words that may not parse."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", type=Path, nargs="?")
    return parser.parse_known_args(words)[0].out


def fields_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or key: field for key, field in model.model_fields.items()}


def flag_of(key: str, field: FieldInfo) -> str:
    return next((mark.name for mark in field.metadata if isinstance(mark, Flag)), "--" + key.replace("_", "-"))


def group_of(key: str, field: FieldInfo, model: type[BaseModel]) -> str:
    if Positional in field.metadata:
        return "Arguments"
    if key not in model.model_fields or (issubclass(model, Options) and key in Options.model_fields):
        return "Every command"
    return "Reading tables" if issubclass(model, TableOptions) and key in TableOptions.model_fields else "Options"


def is_negatable(field: FieldInfo) -> bool:
    """A switch that is on by default, or that has no default, also has a negative flag."""
    return field.default is True or field.annotation == bool | None


def _slot(key: str, field: FieldInfo, group: str) -> Slot:
    default = Slot.empty if field.is_required() else field.get_default(call_default_factory=True)
    positional = Positional in field.metadata
    parameter = cyclopts.Parameter(
        name=key.upper() if positional else flag_of(key, field),
        help=" ".join((field.description or "").split()),
        group=_GROUPS[group],
        negative=f"--no-{flag_of(key, field)[2:]}" if is_negatable(field) else "",
        show_default=not (default is Slot.empty or default is False or default in (None, [], (), {})),
        json_list=False,
    )
    kind = Slot.POSITIONAL_ONLY if positional else Slot.KEYWORD_ONLY
    return Slot(key, kind, default=default, annotation=Annotated[_bare(field.annotation), parameter])


def _bare(annotation: Any) -> Any:
    """The type without its constraints at any depth. Cyclopts would check them too, in pydantic's raw words."""
    return get_type_hints(SimpleNamespace(__annotations__={"value": annotation}))["value"]
