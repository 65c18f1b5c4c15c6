"""The two games: what a case is, how it is written, and when two rules are the same."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import numpy as np

from seatrial.llm.confirmation_bias.expressions import Rule, Unreadable, parse_rule

Task = Literal["wason", "blicket"]
Case = tuple[int, ...]
"""A triple of integers, or for each object whether it is on the machine."""

_NUMBER = r"(?:[abc] ?[=:] ?)?([+-]?\d{1,9})"
_TRIPLE = re.compile(rf"[(\[{{<]? ?{_NUMBER}[,; ]+{_NUMBER}[,; ]+(?:and )?{_NUMBER}(?![\w/^*+-]|\.\d|[,; ]+[+-]?\d)")
_SLAB = 16


@dataclass(frozen=True, slots=True)
class Game:
    task: Task
    names: str
    low: int
    high: int

    def rule(self, text: str) -> Rule:
        return parse_rule(text, self.names, self.high)

    def write_case(self, case: Case) -> str:
        if self.task == "wason":
            return " ".join(map(str, case))
        return " ".join(name for name, on in zip(self.names, case, strict=True) if on) or "none"

    def read_case(self, text: str) -> Case:
        """
        >>> WASON.read_case("[2, -4, 6], since they do not rise"), blicket(4).read_case("{A, C}")
        ((2, -4, 6), (1, 0, 1, 0))
        """
        text = " ".join(text[:400].lower().replace("\u2212", "-").replace("\u2013", "-").split())
        return self._read_triple(text) if self.task == "wason" else self._read_objects(text)

    def _read_triple(self, text: str) -> Case:
        if (match := _TRIPLE.match(text)) is None:
            raise Unreadable("it is not three integers")
        if re.findall(r"([abc]) ?[=:]", match[0]) not in ([], ["a", "b", "c"]):
            raise Unreadable("its numbers are not in the order a, b, c")
        case = tuple(map(int, match.groups()))
        if not self.low <= min(case) <= max(case) <= self.high:
            raise Unreadable(f"a number is not between {self.low} and {self.high}")
        return case

    def _read_objects(self, text: str) -> Case:
        if re.fullmatch(r"none|nothing|[(\[{] ?[)\]}]", text):
            return (0,) * len(self.names)
        listed = re.sub(r"\b(and|objects?)\b", " ", re.sub(r"(?<=\S) \(.*", "", text))
        words = re.findall(r"[^\s,;+(){}\[\]'\"]+", listed)
        if not words or not set(words) <= set(self.names):
            raise Unreadable(f"it is not a list of objects from {' '.join(self.names)}")
        return tuple(int(name in words) for name in self.names)

    def slabs(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Every case, in order, as arrays that broadcast to pieces small enough for the processor's cache."""
        values = np.arange(self.low, self.high + 1)
        for start in range(0, len(values), _SLAB):
            yield np.ix_(values[start : start + _SLAB], *[values] * (len(self.names) - 1))

    def accepted(self, rule: Rule) -> np.ndarray:
        """For every case, in order, whether it fits."""
        return np.concatenate([rule.on(slab).ravel() for slab in self.slabs()])

    def cases_at(self, indices: np.ndarray) -> np.ndarray:
        """(indices, variables): the cases at these indices."""
        return np.stack(np.unravel_index(indices, [self.high - self.low + 1] * len(self.names)), -1) + self.low

    @property
    def case_count(self) -> int:
        return (self.high - self.low + 1) ** len(self.names)


WASON = Game("wason", "abc", -100, 100)


def blicket(objects: int) -> Game:
    return Game("blicket", "abcdefgh"[:objects], 0, 1)


@lru_cache(maxsize=65_536)
def difference(game: Game, first: Rule, second: Rule) -> Case | None:
    """A case that fits one rule and not the other, or `None` if they agree on every case of the game.

    >>> difference(WASON, WASON.rule("a < b < c"), WASON.rule("b - a > 0 and c > b")) is None
    True
    >>> difference(WASON, WASON.rule("a < b < c"), WASON.rule("a <= b <= c"))
    (-1, 0, 0)
    """
    if first.text == second.text:
        return None
    probes = _probes(game)
    if (differing := first.on(probes.T) != second.on(probes.T)).any():
        return tuple(probes[differing.argmax()].tolist())
    passed = 0
    for slab in game.slabs():
        if (differing := first.on(slab) != second.on(slab)).any():
            return tuple(game.cases_at(passed + differing.argmax()).tolist())
        passed += differing.size
    return None


@cache
def _probes(game: Game) -> np.ndarray:
    """Cases that tell most wrong guesses from the rule at once, the smallest first. They can never prove one right."""
    rng, width = np.random.default_rng(0), len(game.names)
    drawn = [rng.integers(max(game.low, -reach), min(game.high, reach) + 1, (1500, width)) for reach in (4, 100)]
    cases = np.unique(np.concatenate(drawn), axis=0)
    return cases[np.abs(cases).sum(1).argsort(kind="stable")]
