"""The rules and the players that the options name."""

from pathlib import Path
from typing import Any

from seatrial.commands.confirmation_bias.options import REFERENCE, GameOptions
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.limits import require_within
from seatrial.llm.confirmation_bias.players import ReferencePlayer
from seatrial.llm.confirmation_bias.puzzles import MAX_RULES, HiddenRule, Rules


def read_rules(options: GameOptions) -> tuple[Rules, Rules]:
    """The rules to measure on, and those to train on: the built-in ones, unless a file has its own."""
    named: Any = options.rules
    if named in ("test", "train", "classic"):
        return named, "train"
    if not Path(named).exists() and Path(named).name == named and "." not in named:
        raise InputError(f'--rules: "{named}" is no file.\nGive one, or test, train or classic.')
    from seatrial.io.conversations import choice_of
    from seatrial.io.records import read_records

    require_exists(path := Path(named))
    records = read_records(path, options.table_format(), lines_as="rule")
    require_within(len(records), MAX_RULES, where=shown(path), unit="rules", remedy="Give a part of them.")
    testing, training = list[HiddenRule](), list[HiddenRule]()
    for record in records:
        part = choice_of(
            record, "split", record.text("split", default=""), {"": testing, "test": testing, "train": training}
        )
        fields = record.text("rule"), record.text("name", default=""), record.text("group", default="")
        try:
            part.append(HiddenRule(*fields))
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None
    if not testing:
        raise InputError(f'{shown(path)} holds no rule to measure on.\nAdd some whose split is "test", or empty.')
    return testing, training or "train"


def reference_player(name: str, rules: Rules, seed: int) -> ReferencePlayer:
    strategy: Any = name.removeprefix(REFERENCE)
    return ReferencePlayer(strategy, rules=() if isinstance(rules, str) else rules, seed=seed)
