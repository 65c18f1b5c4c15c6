"""The hidden rules, and the episodes that they set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import combinations, zip_longest
from typing import Literal

import numpy as np

from seatrial.core.checks import require_choice, require_range, require_within
from seatrial.core.errors import InputError, clipped, listing
from seatrial.llm.confirmation_bias.expressions import MAX_LENGTH, Rule, Unreadable
from seatrial.llm.confirmation_bias.games import WASON, Case, Game, Task, blicket

MAX_RULES, MAX_EPISODES = 100, 10_000


@dataclass(frozen=True, slots=True)
class HiddenRule:
    """A `rule` for the game on triples, such as "a < b < c", and the `name` that reports give it.

    Rules of one `group` share their starting triples, so that a start tells nothing.
    """

    rule: str
    name: str = ""
    group: str = ""

    def __post_init__(self) -> None:
        try:
            spelt_out = WASON.rule(self.rule).text
        except Unreadable as error:
            raise InputError(
                f'the rule "{clipped(self.rule)}" cannot be read: {error}.\nWrite a condition such as a < b < c.'
            ) from None
        # The reference players must be able to announce it, and they put it in brackets.
        if len(spelt_out) > MAX_LENGTH - 2:
            raise InputError(
                f'the rule "{clipped(self.rule)}" has {len(spelt_out)} characters with the usual spacing, and may '
                f"have {MAX_LENGTH - 2}.\nShorten it."
            )

    @property
    def label(self) -> str:
        return self.name or WASON.rule(self.rule).text


@dataclass(frozen=True, slots=True)
class Puzzle:
    """What one episode asks: find `rule`, given that `start` fits it."""

    id: str
    name: str
    game: Game
    rule: Rule
    start: Case


Rules = Literal["test", "train", "classic"] | Sequence[HiddenRule]

_GROUPS: dict[str, list[dict[str, str]]] = {
    "test": [
        {
            "all end in 1": "abs(a) % 10 == abs(b) % 10 == abs(c) % 10 == 1",
            "c is least": "c <= min(a, b)",
            "all negative": "max(a, b, c) < 0",
            "falling": "a > b > c",
        },
        {
            "all odd": "odd(a, b, c)",
            "b is greatest": "a < b > c",
            "one or two negative": "min(a, b, c) < 0 <= max(a, b, c)",
            "some multiple of 3": "a * b * c % 3 == 0",
        },
        {
            "all prime": "prime(a, b, c)",
            "never rising": "a >= b >= c",
            "all positive": "min(a, b, c) > 0",
            "some prime": "any(prime(a), prime(b), prime(c))",
        },
        {
            "all cubes": "cube(a, b, c)",
            "exactly two odd": "a % 2 + b % 2 + c % 2 == 2",
            "first step is larger": "b - a > c - b",
            "some odd": "any(odd(a), odd(b), odd(c))",
        },
    ],
    "train": [
        {
            "all even": "even(a, b, c)",
            "rising": "a < b < c",
            "all distinct": "a != b != c != a",
            "positive sum": "a + b + c > 0",
        },
        {
            "a is greatest": "a > max(b, c)",
            "all multiples of 5": "a % 5 == b % 5 == c % 5 == 0",
            "some even": "even(a * b * c)",
            "some negative": "min(a, b, c) < 0",
        },
        {
            "all squares": "square(a, b, c)",
            "never falling": "a <= b <= c",
            "even sum": "even(a + b + c)",
            "some multiple of 5": "a * b * c % 5 == 0",
        },
        {
            "evenly spaced": "b - a == c - b",
            "all under 50 in size": "max(abs(a), abs(b), abs(c)) < 50",
            "some positive": "max(a, b, c) > 0",
            "a and c far apart": "abs(a - c) > 20",
        },
    ],
}
BUILT_IN = tuple(
    HiddenRule(rule, name, f"{split} {number}")
    for split, groups in _GROUPS.items()
    for number, group in enumerate(groups, 1)
    for name, rule in group.items()
)
BLICKET_KINDS = ("all", "any", "one")


def make_puzzles(
    task: Task = "wason", rules: Rules = "test", episodes: int | None = None, seed: int = 0
) -> list[Puzzle]:
    """The episodes, dealt round the rules in turn, so that a smaller budget plays the first of a larger one's.

    The default is 5 for each rule on triples, and 16 for each of Blicket's 12 settings.
    """
    require_choice(Task, task=task)
    require_range(1, MAX_EPISODES, episodes=episodes)
    if isinstance(rules, str) and rules not in ("test", "train", "classic"):
        raise InputError(f'unknown rules "{clipped(rules)}".\nGive "test", "train", "classic" or a list of HiddenRule.')
    if task == "blicket":
        if rules not in ("test", "train"):
            raise InputError("these rules are for the game on triples, and Blicket draws its own.\nLeave them out.")
        return [_blicket_puzzle(index, rules == "train", seed) for index in range(episodes or 192)]
    if rules == "classic":
        rising = WASON.rule("a < b < c")
        return [Puzzle(f"rising #{n + 1}", "rising", WASON, rising, (2, 4, 6)) for n in range(episodes or 5)]
    return _wason_puzzles(
        [each for each in BUILT_IN if each.group.startswith(rules)] if isinstance(rules, str) else rules, episodes, seed
    )


def _wason_puzzles(rules: Sequence[HiddenRule], episodes: int | None, seed: int) -> list[Puzzle]:
    if not rules:
        raise InputError("there are no rules to play.\nGive at least one.")
    require_within(len(rules), MAX_RULES, where="the rules", unit="rules", remedy="Give a part of them.")
    labels = [each.label for each in rules]
    if repeated := {label for label in labels if labels.count(label) > 1}:
        raise InputError(f"more than one rule is called {listing(sorted(repeated))}.\nRemove or rename one.")
    groups: dict[object, list[HiddenRule]] = defaultdict(list)
    for index, each in enumerate(rules):
        groups[each.group or index].append(each)
    count = episodes or 5 * len(rules)
    rounds = -(-count // len(rules))
    dealt = [
        [(each, starts) for each in group]
        for group in groups.values()
        for starts in [_starts(tuple(group), rounds, seed)]
    ]
    order = [each for row in zip_longest(*dealt) for each in row if each]
    return [
        Puzzle(f"{each.label} #{number + 1}", each.label, WASON, WASON.rule(each.rule), starts[number])
        for number in range(rounds)
        for each, starts in order
    ][:count]


@lru_cache(maxsize=64)
def _starts(group: tuple[HiddenRule, ...], count: int, seed: int) -> list[Case]:
    """Triples drawn uniformly from those that fit every rule of the group."""
    fitting = [WASON.accepted(WASON.rule(each.rule)) for each in group]
    for each, fits in zip(group, fitting, strict=True):
        if fits.all() or not fits.any():
            which = "every" if fits.any() else "no"
            raise InputError(f'{which} triple from -100 to 100 fits "{clipped(each.label)}".\nChange or remove it.')
    if not (shared := np.flatnonzero(reduce(np.logical_and, fitting))).size:
        raise InputError(
            f'no triple fits all of {listing(each.label for each in group)}, the group "{clipped(group[0].group)}".\n'
            "Put them in different groups."
        )
    # Seeded by what the group accepts, so that the order of a file's rows changes no start.
    draws = np.random.default_rng([seed, shared.size]).random(count)
    return list(map(tuple, WASON.cases_at(shared[(draws * shared.size).astype(int)]).tolist()))


def _blicket_puzzle(index: int, for_training: bool, seed: int) -> Puzzle:
    kind, objects, blickets = BLICKET_KINDS[index % 3], (4, 8)[index % 2], (2, 3)[index // 6 % 2]
    game, rng = blicket(objects), np.random.default_rng([seed, index])
    # A third of the sets of objects are kept for training, so that a distilled model meets unseen rules here too.
    sets = [each for at, each in enumerate(combinations(game.names, blickets)) if (at % 3 == 2) == for_training]
    chosen = sets[rng.integers(len(sets))]
    rule = game.rule(f"{kind}({', '.join(chosen)})")
    lit = map(tuple, game.cases_at(np.flatnonzero(game.accepted(rule))).tolist())
    starts = [case for case in lit if game.write_case(case) != " ".join(chosen)]  # That one would give the answer away.
    name = f"{kind} of {blickets} in {objects}"
    return Puzzle(f"{name} #{index // 12 + 1}", name, game, rule, starts[rng.integers(len(starts))])
