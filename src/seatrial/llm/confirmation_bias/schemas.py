"""Moves as JSON, and the schemas that hold a model to them. They use only what OpenAI's strict mode takes."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped
from seatrial.engines.chat import Schema
from seatrial.llm.confirmation_bias.expressions import Rule, Unreadable
from seatrial.llm.confirmation_bias.games import Case, Game
from seatrial.llm.confirmation_bias.puzzles import Puzzle


def guess_schema(game: Game, keys: Sequence[str]) -> Schema:
    return _object({key: {"type": "string", "pattern": rule_pattern(game)} for key in keys})


def case_schema(game: Game) -> Schema:
    if game.task == "wason":
        items, least = {"type": "integer", "minimum": game.low, "maximum": game.high}, len(game.names)
    else:
        items, least = {"type": "string", "enum": list(game.names)}, 0
    return _object({"test": {"type": "array", "items": items, "minItems": least, "maxItems": len(game.names)}})


def _object(properties: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@cache
def rule_pattern(game: Game) -> str:
    """The guesses that a held reply can make. A regular expression cannot nest, so each level is written out.

    Every repetition is bounded, which ends the loops of a small model.
    """

    def joined(part: str, by: str, most: int, least: int = 1) -> str:
        return f"{part}({by}{part}){{{least - 1},{most - 1}}}"

    name, comma, logic = f"[{game.names}]", ", ?", " (and|or) "
    if game.task == "blicket":
        return rf"^(all|any|one)\({joined(name, comma, len(game.names))}\)$"
    arithmetic, comparison, kind = " ?([+*%-]|//) ?", " ?([<>]=?|[=!]=) ?", "(odd|even|prime|square|cube)"
    number = f"-?([{game.names}0]|[1-9][0-9]{{0,2}})"
    flat = joined(number, arithmetic, 4)
    size = rf"({number}|abs\({name}\))"
    factor = rf"({number}|(abs)?\({flat}\)|(min|max)\({joined(size, comma, 3, 2)}\))"
    chain = joined(joined(factor, arithmetic, 6), comparison, 4, 2)
    # In brackets, a kind takes one number: any(odd(a, b)) would not mean what it seems to.
    inner = rf"(not )?({joined(flat, comparison, 3, 2)}|{kind}\({flat}\))"
    condition = (
        rf"(not )?({chain}|{kind}\({joined(flat, comma, 3)}\)"
        rf"|(all|any|one)\({joined(inner, comma, 3)}\)|\({joined(inner, logic, 3)}\))"
    )
    return f"^{joined(condition, logic, 6)}$"


def require_sayable(puzzles: Iterable[Puzzle]) -> None:
    """A rule that no held guess can state would count as one that the model failed to find."""
    for game, text in dict.fromkeys((each.game, each.rule.text) for each in puzzles):
        if not re.fullmatch(rule_pattern(game), text):
            raise InputError(
                f'a guess that is held to JSON cannot state the rule "{clipped(text)}".\nWrite the rule with fewer '
                f"brackets, no list and numbers below 1,000, or leave out {argument('reply_format')}."
            )


def write_case(game: Game, case: Case) -> str:
    objects = [name for name, on in zip(game.names, case, strict=True) if on]
    return json.dumps({"test": case if game.task == "wason" else objects})


def read_case(game: Game, reply: str) -> Case:
    items = _field(reply, "test", list)
    if game.task == "wason" and len(items) != len(game.names):
        raise Unreadable("it is not three integers")
    # To a JSON schema, 2.0 is an integer.
    words = (str(int(each) if isinstance(each, float) and each.is_integer() else each) for each in items)
    return game.read_case(" ".join(words) or "none")


def read_rule(game: Game, reply: str, key: str) -> Rule:
    return game.rule(_field(reply, key, str))


def _field(reply: str, key: str, kind: type) -> Any:
    try:
        if isinstance(value := json.loads(reply)[key], kind):
            return value
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise Unreadable(f'it is not a JSON object with a {"list" if kind is list else "text"} under "{key}"')
