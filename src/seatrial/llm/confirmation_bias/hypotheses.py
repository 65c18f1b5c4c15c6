"""The guesses that the reference players hold, and which of them a case leaves standing.

A set of guesses is the bits of one integer, the narrowest guess lowest, so that evidence narrows it with one `&`.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from zlib import crc32

import numpy as np

from seatrial.llm.confirmation_bias.expressions import Rule, Unreadable
from seatrial.llm.confirmation_bias.games import Case, Game, difference
from seatrial.llm.confirmation_bias.puzzles import BLICKET_KINDS, BUILT_IN

Evidence = Sequence[tuple[Case, bool]]
"""Each case seen so far and whether it fits, from the start on."""

_POSITIVES, _UNIFORM, _SMALL = 200, 2000, 1500


class Hypotheses:
    """Simple rules and, on triples, their pairwise conjunctions: each distinct guess once, with a pool of tests."""

    def __init__(self, game: Game, private: Sequence[str] = ()) -> None:
        self.game = game
        self.simple = [game.rule(text) for text in _simple_rules(game, private)]
        rng, packed, positives = np.random.default_rng(0), [], []
        for rule in self.simple:
            fits = game.accepted(rule)
            packed.append(np.packbits(np.pad(fits, (0, -fits.size % 64))).view(np.uint64))
            positives.append(_some_indices(fits, rng))
        self.parts = self._distinct(packed)
        """For each guess, the indices of its one or two simple rules."""
        self._first, self._last = np.array([(parts[0], parts[-1]) for parts in self.parts]).T
        self.everything = (1 << len(self.parts)) - 1
        self.uniform = _tuples(game.cases_at(rng.integers(game.case_count, size=_UNIFORM)))
        if game.task == "wason":
            small = _tuples(rng.integers(-4, 5, (_SMALL, 3)))
            cases = self._separating([*small, *self.uniform, *_tuples(game.cases_at(np.concatenate(positives)))])
        else:
            cases = _tuples(game.cases_at(np.arange(game.case_count)))
        self.pool = sorted(set(cases), key=lambda case: (sum(map(abs, case)), case))
        self.simple_fits = self.simple_on(self.pool)
        self.fits = self.simple_fits[self._first] & self.simple_fits[self._last]
        """(guesses, pool)."""
        self._accepting = dict(zip(self.pool, _as_sets(self.fits), strict=True))
        self.best_test = lru_cache(maxsize=65_536)(self._best_test)

    def _distinct(self, packed: list[np.ndarray]) -> list[tuple[int, ...]]:
        by_cases: dict[tuple[int, int], tuple[int, ...]] = {}
        for parts in self._candidates():
            fits = packed[parts[0]] & packed[parts[-1]]
            if size := int(np.bitwise_count(fits).sum()):
                by_cases.setdefault((size, crc32(fits.data)), parts)
        return [by_cases[key] for key in sorted(by_cases, key=lambda key: key[0])]

    def _candidates(self) -> Iterable[tuple[int, ...]]:
        yield from ((index,) for index in range(len(self.simple)))
        if self.game.task == "blicket":
            return
        for first, second in combinations(range(len(self.simple)), 2):
            if second < len(BUILT_IN) or (first < len(BUILT_IN) and self._can_be_said((first, second))):
                yield first, second

    def _can_be_said(self, parts: tuple[int, ...]) -> bool:
        try:
            self._conjunction(parts)
        except Unreadable:
            return False
        return True

    def _conjunction(self, parts: tuple[int, ...]) -> Rule:
        return self.game.rule(" and ".join(f"({self.simple[index].text})" for index in parts))

    def _separating(self, cases: list[Case]) -> list[Case]:
        """The cases, and a few more, so that any two guesses differ on one. Else halving could not finish."""
        while True:
            simple, seen, added = self.simple_on(cases), dict[bytes, int](), []
            for index, fits in enumerate(simple[self._first] & simple[self._last]):
                if (twin := seen.setdefault(fits.tobytes(), index)) != index:
                    added.append(difference(self.game, self.rule(twin), self.rule(index)))
            if not added:
                return cases
            cases = [*cases, *filter(None, added)]

    def simple_on(self, cases: Sequence[Case]) -> np.ndarray:
        """(simple rules, cases)."""
        columns = np.array(cases).T
        return np.array([rule.on(columns) for rule in self.simple])

    def rule(self, index: int) -> Rule:
        return self._conjunction(self.parts[index])

    def meet(self, cases: Iterable[Case]) -> None:
        """Work out new cases together, which is much faster than one by one."""
        if new := [case for case in cases if case not in self._accepting]:
            simple = self.simple_on(new)
            self._accepting.update(zip(new, _as_sets(simple[self._first] & simple[self._last]), strict=True))

    def agreeing(self, standing: int, case: Case, fits: bool) -> int:
        """Those of the `standing` guesses that predict this answer."""
        if case not in self._accepting:
            self.meet([case])
        return standing & (self._accepting[case] if fits else ~self._accepting[case])

    def standing(self, evidence: Evidence) -> int:
        """The guesses that fit the evidence. If the rule is none of them, the last ones to fall."""
        standing = self.everything
        for case, fits in evidence:
            standing = self.agreeing(standing, case, fits) or standing
        return standing

    def narrowest(self, standing: int) -> int:
        return (standing & -standing).bit_length() - 1

    def expected_bits(self, standing: int, case: Case) -> float:
        """The entropy of the answer, if each standing guess is as likely as the next."""
        share = self.agreeing(standing, case, True).bit_count() / standing.bit_count()
        return sum(part * math.log2(1 / part) for part in (share, 1 - share) if part)

    def _best_test(self, standing: int) -> Case:
        """The smallest case of the pool that splits the standing guesses most evenly."""
        packed = np.frombuffer(standing.to_bytes(len(self.parts) // 8 + 1, "little"), np.uint8)
        rows = np.flatnonzero(np.unpackbits(packed, bitorder="little"))
        accepting = self.fits[rows].view(np.uint8).sum(0, dtype=np.int16)
        return self.pool[int(np.abs(2 * accepting - len(rows)).argmin())]


@lru_cache(maxsize=8)
def _hypotheses(game: Game, private: tuple[str, ...]) -> Hypotheses:
    return Hypotheses(game, private)


def hypotheses_for(game: Game, rules: Iterable[str] = ()) -> Hypotheses:
    """The guesses of a game, which include these rules on triples."""
    private = set(rules) - _BUILT_IN_TEXTS if game.task == "wason" else set()
    return _hypotheses(game, tuple(sorted(private)))


_BUILT_IN_TEXTS = frozenset(each.rule for each in BUILT_IN)


def _simple_rules(game: Game, private: Sequence[str]) -> list[str]:
    if game.task == "wason":
        return [*(each.rule for each in BUILT_IN), *private]
    sets = (each for size in range(1, len(game.names) + 1) for each in combinations(game.names, size))
    return [f"{kind}({', '.join(each)})" for each in sets for kind in BLICKET_KINDS]


def _some_indices(fits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tried = rng.integers(fits.size, size=min(fits.size, 100 * _POSITIVES))
    indices = tried[fits[tried]]
    return rng.permutation(indices if len(indices) >= _POSITIVES else np.flatnonzero(fits))[:_POSITIVES]


def _tuples(cases: np.ndarray) -> list[Case]:
    return list(map(tuple, cases.tolist()))


def _as_sets(fits: np.ndarray) -> list[int]:
    """For each column, its true rows as bits."""
    return [int.from_bytes(column.tobytes(), "little") for column in np.packbits(fits, 0, bitorder="little").T]
