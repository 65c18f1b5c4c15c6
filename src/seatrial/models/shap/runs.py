"""Making the runs: by replay where it is faithful, and else by rerunning shap."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from seatrial.core.progress import track
from seatrial.models.shap.backgrounds import Background, Method, Population
from seatrial.models.shap.coding import Floats
from seatrial.models.shap.game import Games
from seatrial.models.shap.replay import plan_given, plan_random, replay
from seatrial.models.shap.reruns import Explainer, coalition_share, rerun

Engine = Literal["auto", "replay", "kernel", "permutation", "tree"]
FREE_SEEDS, _DRAWN_SEEDS, _REAL_SEEDS = 100, 20, 5
_MOST_COALITION_SHARE = 0.1
OTHER_SIZES = (25, 50, 100, 150, 200, 300, 400, 600, 800, 1600, 3200)


@dataclass(frozen=True, slots=True)
class Design:
    """How reruns get their backgrounds: drawn by `method`, or else `fixed`."""

    population: Population
    method: Method | None
    fixed: Floats | None
    size: int
    seeds: int | None
    seed: int

    def background(self, rerun: int) -> Background:
        if self.method is None:
            assert self.fixed is not None
            return Background.even(self.fixed)
        return self.population.draw(self.method, self.size, np.random.default_rng([self.seed, 1, rerun]))


@dataclass(frozen=True, slots=True)
class Runs:
    values: Floats
    """(models, seeds, rows, features)"""
    explainer: str
    coalition_share: float | None
    by_size: dict[int, Floats] = field(default_factory=dict)
    """The first model's runs with random backgrounds of each size."""


def run(games: list[Games], design: Design, engine: Engine, coalitions: int) -> Runs:
    if engine != "auto" and engine != "replay":
        return Runs(_real(games, design, engine, coalitions), engine, None)
    sizes, count = [], len(design.population)
    if design.method == "random":
        others = {min(size, count) for size in OTHER_SIZES}
        sizes = [min(design.size, count), *(others - {min(design.size, count)})]
        generator = np.random.default_rng([design.seed, 2])
        plan = plan_random(games[0], design.population, sizes, design.seeds or FREE_SEEDS, generator)
    else:
        plan = plan_given([design.background(each) for each in range(design.seeds or _DRAWN_SEEDS)])
    first, share = replay(games[0], plan, design.seed), None
    if engine == "auto":
        share = coalition_share(games[0], first[0], design.background(0), coalitions, design.seed)
        if share > _MOST_COALITION_SHARE:
            return Runs(_real(games, design, "kernel", coalitions), "kernel", share)
    plan = plan._replace(settings=plan.settings[:1])
    rest = [replay(each, plan, design.seed)[0] for each in track(games[1:], "Replaying")]
    return Runs(np.array([first[0], *rest]), "replay", share, dict(zip(sizes, first, strict=False)))


def _real(games: list[Games], design: Design, explainer: Explainer, coalitions: int) -> Floats:
    count = design.seeds or _REAL_SEEDS
    backgrounds = [design.background(each) for each in range(count)]
    seeds = np.random.default_rng([design.seed, 3]).integers(2**32, size=count).tolist()
    work = [(each, *setting) for each in games for setting in zip(backgrounds, seeds, strict=True)]
    runs = [rerun(each, explainer, drawn, coalitions, seed) for each, drawn, seed in track(work, "Rerunning shap")]
    return np.reshape(runs, (len(games), count, *runs[0].shape))
