"""The JSON Schema of suite files, from the same models that validate them."""

from typing import Any

from seatrial.commands import registry
from seatrial.commands.registry import Entry
from seatrial.suite.checks import CheckKeys
from seatrial.suite.file import SuiteKeys


def suite_schema() -> dict[str, Any]:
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
        keys["require"] = keys["regress"] = {"properties": metrics, "additionalProperties": False}
    return {"properties": keys, "additionalProperties": False}
