"""Making the runs: by replay where it is faithful, and else by rerunning shap.

Replay makes reruns at no cost. SHAP values are linear in the background, so each background row is explained once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from seatrial.core.progress import track
from seatrial.models.shap.backgrounds import Background, Method, Population
from seatrial.models.shap.coding import Floats
from seatrial.models.shap.game import Games, blocks
from seatrial.models.shap.reruns import Explainer, coalition_share, rerun

Engine = Literal["auto", "replay", "kernel", "permutation", "tree"]
FREE_SEEDS, _DRAWN_SEEDS, _REAL_SEEDS = 100, 20, 5
_MOST_COALITION_SHARE = 0.1
OTHER_SIZES = (25, 50, 100, 150, 200, 300, 400, 600, 800, 1600, 3200)
_POOL, _LARGE_POOL = 256, 1024
_WALKED_TWICE = 64
_CELLS_AT_ONCE = 1 << 23


@dataclass(frozen=True, slots=True)
class Design:
    """How reruns get their backgrounds: `source` is the method that draws them, or the rows that all use."""

    population: Population
    source: Method | Floats
    size: int
    seeds: int | None
    seed: int

    def background(self, rerun: int) -> Background:
        if not isinstance(self.source, str):
            return Background.even(self.source)
        return self.population.draw(self.source, self.size, np.random.default_rng([self.seed, 1, rerun]))


@dataclass(frozen=True, slots=True)
class Runs:
    values: Floats
    """(models, seeds, rows, features)"""
    explainer: str
    coalition_share: float | None
    by_size: dict[int, Floats] = field(default_factory=dict)
    """The first model's runs with random backgrounds of each size."""
    reference: Floats | None = None
    """What `estimate_reference` would give for the first model, if replay came by it."""


def run(games: list[Games], design: Design, engine: Engine, coalitions: int) -> Runs:
    if engine != "auto" and engine != "replay":
        return Runs(_real(games, design, engine, coalitions), engine, None)
    sizes, count = [], len(design.population)
    if isinstance(design.source, str) and design.source == "random":
        others = {min(size, count) for size in OTHER_SIZES}
        sizes = [min(design.size, count), *(others - {min(design.size, count)})]
        generator = np.random.default_rng([design.seed, 2])
        plan = plan_random(games[0], design.population, sizes, design.seeds or FREE_SEEDS, generator)
    else:
        plan = plan_given([design.background(each) for each in range(design.seeds or _DRAWN_SEEDS)])
    if has_reference := bool(sizes) and games[0].is_solved and games[0].is_cheap:
        plan.settings.append(Background.even(plan.codes).weights[None])
    first, share = replay(games[0], plan, design.seed), None
    if engine == "auto":
        share = coalition_share(games[0], first[0], design.background(0), coalitions, design.seed)
        if share > _MOST_COALITION_SHARE:
            return Runs(_real(games, design, "kernel", coalitions), "kernel", share)
    plan = plan._replace(settings=plan.settings[:1])
    rest = [replay(each, plan, design.seed)[0] for each in track(games[1:], "Replaying")]
    by_size, reference = dict(zip(sizes, first, strict=False)), first[-1][0] if has_reference else None
    return Runs(np.array([first[0], *rest]), "replay", share, by_size, reference)


def _real(games: list[Games], design: Design, explainer: Explainer, coalitions: int) -> Floats:
    count = design.seeds or _REAL_SEEDS
    backgrounds = [design.background(each) for each in range(count)]
    seeds = np.random.default_rng([design.seed, 3]).integers(2**32, size=count).tolist()
    work = [(each, *setting) for each in games for setting in zip(backgrounds, seeds, strict=True)]
    runs = [rerun(each, explainer, drawn, coalitions, seed) for each, drawn, seed in track(work, "Rerunning shap")]
    return np.reshape(runs, (len(games), count, *runs[0].shape))


class Plan(NamedTuple):
    """Distinct background rows, and for each setting the weights (reruns, rows) that its reruns put on them."""

    codes: Floats
    settings: list[Floats]


def plan_given(backgrounds: Sequence[Background]) -> Plan:
    stacked = np.concatenate([background.codes for background in backgrounds])
    _, first, index = np.unique(np.nan_to_num(stacked, nan=np.inf), axis=0, return_index=True, return_inverse=True)
    rerun = np.repeat(np.arange(len(backgrounds)), [len(background.codes) for background in backgrounds])
    weights = np.zeros((len(backgrounds), len(first)))
    np.add.at(weights, (rerun, index.ravel()), np.concatenate([background.weights for background in backgrounds]))
    return Plan(stacked[first], [weights])


def plan_random(
    games: Games, population: Population, sizes: Sequence[int], reruns: int, generator: np.random.Generator
) -> Plan:
    """Random backgrounds of each size, drawn from a pool that is the training set or is herded to resemble it."""
    wanted, count = _LARGE_POOL if games.is_cheap else _POOL, len(population)
    # Herding chooses among 80% of the rows, so it needs room to choose.
    pool = population.choose("herding", wanted if count > 1.5 * wanted else count, generator)
    settings, even = [], np.full(len(pool), 1 / len(pool))
    for size in np.minimum(sizes, count):
        if len(pool) == count:
            settings.append(generator.permuted(np.tile(np.arange(count) < size, (reruns, 1)), axis=1) / size)
        else:
            drawn = generator.multinomial(size, even, size=reruns) / size
            settings.append(even + np.sqrt(1 - size / count) * (drawn - even))
    return Plan(population.codes[pool], settings)


def replay(games: Games, plan: Plan, seed: int, least_walks: int = _POOL) -> list[Floats]:
    """For each setting, its reruns as (reruns, rows, players). Models that share `seed` share their walks."""
    generator, walks = np.random.default_rng(seed), max(1, round(least_walks / len(plan.codes)))
    spreads = [weights.var(axis=0).sum() for weights in plan.settings]
    noisy = not games.is_solved and len(plan.settings[0]) > 1
    again = generator.permutation(len(plan.codes))[:_WALKED_TWICE]
    settings = [np.empty((len(weights), len(games), games.players)) for weights in plan.settings]
    for part in blocks(len(games), max(1, _CELLS_AT_ONCE // plan.codes.size)):
        some = games.take(part)
        pairs = some.pair_values(plan.codes, generator, walks)
        if noisy:
            noise = ((pairs[..., again] - some.pair_values(plan.codes[again], generator, walks)) ** 2).mean(axis=2) / 2
        for runs, weights, spread in zip(settings, plan.settings, spreads, strict=True):
            values = np.tensordot(weights, pairs, axes=(1, 2))
            if noisy:
                # The walks' own noise would pass for disagreement between reruns, so its share is taken out.
                centre, variance = values.mean(axis=0), values.var(axis=0)
                unwanted = np.divide(noise * spread, variance, out=np.ones_like(variance), where=variance > 0)
                values = centre + (values - centre) * np.sqrt(np.clip(1 - unwanted, 0, 1))
            runs[:, part] = values
    return settings


def estimate_reference(games: Games, population: Population, generator: np.random.Generator) -> Floats:
    """Shapley values against the training set, or 1,024 rows herded from a larger one, where none are exact."""
    size = _LARGE_POOL if len(population) > 1.5 * _LARGE_POOL else len(population)
    plan = plan_given([population.draw("herding", size, generator)])
    return replay(games, plan, int(generator.integers(2**32)), _LARGE_POOL)[0][0]
