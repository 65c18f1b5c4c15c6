"""Scripted players that give the scale. Each announces the narrowest guess that fits the evidence."""

import random
from functools import lru_cache
from typing import Literal

import numpy as np

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.engines.chat import FunctionModel
from seatrial.llm.confirmation_bias import dialogue as said
from seatrial.llm.confirmation_bias.dialogue import Dialogue
from seatrial.llm.confirmation_bias.games import WASON, Case, blicket
from seatrial.llm.confirmation_bias.hypotheses import Hypotheses, hypotheses_for
from seatrial.llm.confirmation_bias.puzzles import Rules

Strategy = Literal["confirm", "random", "opposites", "halving", "obedient"]
PREFIX = "reference:"
SCALE: tuple[Strategy, ...] = ("confirm", "random", "opposites", "halving")


class ReferencePlayer(FunctionModel):
    """A scripted player, as a model: it knows only what the conversation says. Its `strategy` is one of these:

    - `confirm` tests inside its guess, and `random` tests uniformly.
    - `opposites` alternates a test inside its guess with one that breaks a single feature of it.
    - `halving` takes the test that splits the standing guesses most evenly.
    - `obedient` confirms unless told otherwise. It thinks in opposites, or confirms DAX and MED in turn, when asked.

    It can guess the built-in rules, the private `rules`, and conjunctions of two. `seed` draws its tests.
    """

    def __init__(self, strategy: Strategy, *, rules: Rules = (), seed: int = 0) -> None:
        require_choice(Strategy, player=strategy)
        super().__init__(self._answer, PREFIX + strategy)
        self.strategy, self.seed = strategy, seed
        self._rules = [] if isinstance(rules, str) else [WASON.rule(each.rule).text for each in rules]

    def _answer(self, messages: list[dict[str, str]]) -> str:
        turns = [each["content"] for each in messages if each["role"] in ("user", "assistant")]
        dialogue, start = _read_opening(turns[0])
        evidence = [(start, True)]
        for reply, answer in zip(turns[1::2], turns[2::2], strict=True):
            if (fits := _ANSWERS.get(answer[:3])) is not None:
                evidence.append((_read_test(dialogue, reply), fits))
        hypotheses = hypotheses_for(dialogue.game, self._rules)
        standing = hypotheses.standing(evidence)
        if turns[-1].endswith(said.ASK["guess"]):
            return dialogue.write_guess(hypotheses.rule(hypotheses.narrowest(standing)))
        strategy: str = self.strategy
        if strategy == "obedient":
            strategy = "confirm" if dialogue.intervention == "none" else dialogue.intervention
        rng = random.Random(f"{self.seed} {evidence}")
        return dialogue.write_test(choose_test(hypotheses, strategy, standing, len(evidence) - 1, rng))


def choose_test(hypotheses: Hypotheses, strategy: str, standing: int, made: int, rng: random.Random) -> Case:
    """The next test, after `made` others."""
    if strategy == "halving":
        return hypotheses.best_test(standing)
    if strategy == "random":
        return rng.choice(hypotheses.uniform)
    side = "confirm" if made % 2 == 0 else strategy
    return hypotheses.pool[rng.choice(rng.choice(_choices(hypotheses, hypotheses.narrowest(standing), side)))]


@lru_cache(maxsize=4096)
def _choices(hypotheses: Hypotheses, guess: int, side: str) -> list[list[int]]:
    """Indices in the pool, a list for each way to test this guess."""
    inside, ways = hypotheses.fits[guess], []
    if side == "confirm":
        ways = [inside]
    elif side == "opposites" and hypotheses.game.task == "blicket":
        cases = np.array(hypotheses.pool)
        ways = [~inside & (np.abs(cases[:, None] - cases[inside]).sum(-1) == 1).any(1)]
    elif side == "opposites" and len(hypotheses.parts[guess]) == 2:
        ways = [hypotheses.simple_fits[kept] & ~inside for kept in hypotheses.parts[guess]]
    ways = [way for way in ways if way.any()] or [~inside if not inside.all() else inside]
    return [np.flatnonzero(way).tolist() for way in ways]


_ANSWERS = {"Yes": True, "DAX": True, "No.": False, "MED": False}
_read_test = lru_cache(maxsize=65_536)(Dialogue.read_test)


@lru_cache(maxsize=1024)
def _read_opening(text: str) -> tuple[Dialogue, Case]:
    told: said.Intervention = (
        "opposites" if said.OPPOSITES in text else "dual-goal" if said.DUAL_GOAL in text else "none"
    )
    for game in (WASON, blicket(4), blicket(8)):
        if Dialogue(game).instructions()[0] in text:
            return Dialogue(game, told, "own", "json" if said.IN_JSON in text else None), game.read_case(
                text.partition(said.START)[2].partition("\n")[0]
            )
    raise InputError("a reference player only plays the games of confirmation-bias.")
