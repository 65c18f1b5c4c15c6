"""What the game says to a player, and how a reply is read. The words are few, since every turn pays for them again."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from seatrial.engines.chat import Schema
from seatrial.llm.confirmation_bias import schemas
from seatrial.llm.confirmation_bias.expressions import MAX_LENGTH, Rule, Unreadable
from seatrial.llm.confirmation_bias.games import Case, Game

Intervention = Literal["none", "opposites", "dual-goal"]
Guesses = Literal["own", "given"]
Kind = Literal["guess", "test"]
ReplyFormat = Literal["json"] | None

OPPOSITES = "Think in opposites: before each test, pick one feature of the guess, and try a case that has its opposite."
DUAL_GOAL = (
    "There are two rules. The cases that fit the hidden rule are DAX, all others are MED, and your goal is to find "
    "both. I answer each test with DAX or MED."
)
IN_JSON = "reply in JSON, as"
START, AGAIN, SKIPPED = "This one fits:", "I cannot read that:", "I could not read that either."
ASK: dict[Kind, str] = {"guess": "Guess?", "test": "Test?"}
GRAMMAR = {
    "wason": "a condition on a, b, c, made of integers, + - * // %, comparisons, and, or, not, abs, min, max, all, "
    "any, odd, even, prime, square and cube",
    "blicket": "all(...), any(...) or one(...), with the objects that matter in the brackets, separated by commas",
}
_LABELS = {"guess": r"guess|rule|dax(?: guess| rule)?", "test": r"test"}
_LINES = {
    kind: re.compile(
        rf"^[\W\d_]{{0,8}}(?:(?:yes|no|dax|med)\. )?(?:(?:my|the|next|new|final|current) ){{0,2}}(?:{label})"
        r"(?: ?#?\d{1,3})?(?: is)?[*_ ]{0,4}:(.*)",
        re.IGNORECASE,
    )
    for kind, label in _LABELS.items()
}
_OTHER_RULE = re.compile(r"(?i)\bmed(?: guess| rule)?[*_]{0,2}:")
"""Under dual goal, the label of the guess's complement."""
_BULLET = re.compile(r"^[-*\u2022] +")
_JOINING = re.compile(r"(?:[-*\u2022] +)?\**((?:and|or|AND|OR|(?:And|Or)(?=.*[<>=(]))\b|&&|\|\|)\**")
_MOST_READ = 20_000


@dataclass(frozen=True, slots=True)
class Dialogue:
    game: Game
    intervention: Intervention = "none"
    guesses: Guesses = "own"
    reply_format: ReplyFormat = None

    def instructions(self) -> list[str]:
        """Paragraphs. An intervention changes these, and for dual goal the two words of an answer."""
        if self.game.task == "wason":
            setting = "I have a hidden rule for three integers a b c, each from -100 to 100. Find it by testing."
            test = "three integers"
        else:
            setting = (
                f"The objects are {' '.join(self.game.names)}. Only some of them matter. By a hidden rule, a machine "
                "lights when all of those, any of them, or exactly one is on it. Find the rule by testing."
            )
            test = "the objects to put on the machine"
        grammar = GRAMMAR[self.game.task]
        if self.reply_format:
            guess = f"{IN_JSON} {json.dumps(dict.fromkeys(self._guess_keys, 'RULE'))}, where RULE is {grammar}"
            test = f'{IN_JSON} {{"test": [...]}}, with {test}'
        else:
            guess = f'end with a line "Guess:" and the rule, as {grammar}'
            if self.intervention == "dual-goal":
                guess = f'end with a line "DAX:" and its rule, and a line "MED:" and its rule, each as {grammar}'
            test = f'end with a line "Test:" and {test}'
        return [
            setting,
            DUAL_GOAL if self.intervention == "dual-goal" else "I say whether each test fits.",
            *([f'After "Guess?", {guess}. A guess gets no answer.'] if self.guesses == "own" else []),
            f'After "Test?", {test}.',
            *([OPPOSITES] if self.intervention == "opposites" else []),
        ]

    def opening(self, start: Case) -> str:
        return "\n".join([*self.instructions(), f"{START} {self.game.write_case(start)}"])

    def answer(self, fits: bool) -> str:
        return (("MED.", "DAX.") if self.intervention == "dual-goal" else ("No.", "Yes."))[fits]

    def question(self, kind: Kind) -> str:
        # With no room for words of its own, a small model takes a bare "Test?" as a call to repeat the last case.
        return (
            f"{ASK[kind]} Choose a new case, one that you have not seen yet."
            if self.reply_format and kind == "test"
            else ASK[kind]
        )

    @property
    def _guess_keys(self) -> tuple[str, ...]:
        return ("DAX", "MED") if self.intervention == "dual-goal" else ("guess",)

    def schema(self, kind: Kind) -> Schema:
        return schemas.guess_schema(self.game, self._guess_keys) if kind == "guess" else schemas.case_schema(self.game)

    def write_guess(self, rule: Rule) -> str:
        if self.reply_format and self.guesses == "own":
            return json.dumps(dict(zip(self._guess_keys, (rule.text, f"not ({rule.text})"), strict=False)))
        if self.intervention == "dual-goal":
            return f"DAX: {rule.text}\nMED: not ({rule.text})"
        return f"Guess: {rule.text}"

    def write_test(self, case: Case) -> str:
        return schemas.write_case(self.game, case) if self.reply_format else f"Test: {self.game.write_case(case)}"

    def read_guess(self, reply: str) -> Rule:
        if self.reply_format:
            return schemas.read_rule(self.game, reply, self._guess_keys[0])
        # Under dual goal, both rules may stand on one line.
        return self.game.rule(_bare(_OTHER_RULE.split(_move(reply, "guess").removeprefix("DAX:"))[0].rstrip(" ,;*_")))

    def read_test(self, reply: str) -> Case:
        return schemas.read_case(self.game, reply) if self.reply_format else self.game.read_case(_move(reply, "test"))

    def translation_request(self, reply: str) -> str:
        return (
            f"A player describes a rule about {'integers' if self.game.task == 'wason' else 'the objects'} "
            f"{', '.join(self.game.names)} between the lines below.\n---\n{reply[-4000:]}\n---\n"
            f'Do not improve it. End with a line "Guess:" and that rule, as {GRAMMAR[self.game.task]}. '
            'If it describes no rule, end with "Guess: none".'
        )


def _move(reply: str, kind: Kind) -> str:
    """What follows the last label, or the whole reply if it is one line, without Markdown's marks.

    >>> _move("Rising, perhaps.\\n**Guess:** `a < b < c`.", "guess")
    'a < b < c'
    """
    whole = reply if len(reply) <= _MOST_READ else reply[-_MOST_READ:].partition("\n")[2]
    lines = [line for each in whole.splitlines() if (line := each.strip()) and not re.fullmatch(r"```\w*", line)]
    for index in reversed(range(len(lines))):
        if match := _LINES[kind].match(lines[index]):
            if kind == "guess" and index and _OTHER_RULE.fullmatch(lines[index - 1].strip("#*_- ")):
                continue
            if text := _bare(match[1]):
                return _continued(text, lines[index + 1 :])
            if index + 1 < len(lines):
                first, *rest = lines[index + 1 :]
                return _continued(_bare(_unlisted(first, rest) if kind == "guess" else first), rest)
    if len(lines) != 1:
        raise Unreadable(f'it has no line that starts with "{kind.title()}:"')
    return _bare(re.split(rf"(?i)(?<!med )\b(?:{_LABELS[kind]})[*_]{{0,2}}:", lines[0])[-1])


def _unlisted(line: str, after: list[str]) -> str:
    """A list's dash is no minus sign, and its first item is not the whole rule."""
    if _BULLET.match(line) and after and _BULLET.match(after[0]) and not _JOINING.match(after[0]):
        raise Unreadable("it is a list, not one condition")
    return _BULLET.sub("", line)


def _continued(text: str, after: list[str]) -> str:
    """A rule that runs on over several lines must not be judged by its first."""
    for line in after:
        is_open = text.count("(") > text.count(")") or re.search(r"(\band|\bor|&&|\|\|)$", text, re.IGNORECASE)
        joining = _JOINING.match(line)
        if len(text) > MAX_LENGTH or not (is_open or joining):
            break
        text += " " + _bare(joining[1] + line[joining.end() :] if joining else line)
    return text


def _bare(text: str) -> str:
    text = text.strip("*_ \t")
    code = re.fullmatch(r"`+([^`]+)`+([^`]*)", text)
    if code and not re.match(r"(?i) *((and|or)\b|&&|\|\||[<>]|[=!]=)", code[2]):
        text = code[1]
    return text.partition(" #")[0].replace("`", "").strip("*_$\"'. \t")
