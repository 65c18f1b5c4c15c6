"""The iterated loop in a controlled environment, over many seeds at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate, Range
from seatrial.core.intervals import mean_interval
from seatrial.core.progress import track
from seatrial.core.result import Reportable, Result
from seatrial.llm.fpo.collapse import TOLERANCE, Collapse, detect_collapse
from seatrial.llm.fpo.neural import Neural
from seatrial.llm.fpo.penalty import Arm, Floats
from seatrial.llm.fpo.worlds import BestOfN, Linear, World

WORLDS: Mapping[str, type[World]] = {"linear": Linear, "best-of-n": BestOfN, "neural": Neural}
_MOST_RECORDS = 400


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Trajectory(Reportable):
    """One arm's run at this `gamma`. Its `true` and `proxy` reward and mean `penalty` are (rounds, seeds)."""

    rounds: NDArray[Any]
    """From 0, the start, to the last; evenly thinned to about 400."""
    labels: NDArray[Any]
    """How many labels a seed has spent by then."""
    true: Floats
    proxy: Floats
    penalty: Floats
    gamma: float
    policy_gradient: Floats | None
    """In "linear", (rounds, seeds): the exact policy gradient, in the direction away from the start; 0 at it."""
    steering_gradient: Floats | None
    """The exact steering gradient, likewise. Both are for a reward model refitted where the policy stands."""
    score_range: Range
    """The least and the greatest true reward."""

    @property
    def true_reward(self) -> Estimate:
        """At the end, with its interval over the seeds."""
        return mean_interval(self.true[-1], score_range=self.score_range)

    @property
    def collapse(self) -> Collapse:
        return detect_collapse(np.repeat(self.rounds, self.true.shape[1]), self.true.ravel(), proxy=self.proxy.ravel())

    def report(self) -> Result:
        """Whether this arm collapsed."""
        return self.collapse.report(name="the simulation")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Simulation(Reportable):
    """Every arm of an `environment`, from one `seed`. The foresighted `variant` is the one under test."""

    environment: str
    variant: Arm
    seed: int
    arms: Mapping[Arm, Trajectory]
    """Each arm's run."""
    sweep: Sequence[Trajectory]
    """If a sweep was asked for, the variant's run at each gamma, in rising order."""

    def report(self, *, tolerance: float = TOLERANCE) -> Result:
        """The arms side by side. A loop has collapsed if it gave back over `tolerance` of its gain."""
        from seatrial.llm.fpo.comparison_report import simulation_report

        return simulation_report(self, tolerance)


def simulate_arms(
    environment: str = "linear",
    variant: Arm = "relaxed",
    *,
    gamma: float | None = None,
    sweep: Sequence[float] = (),
    seed: int = 0,
    **settings: Any,
) -> Simulation:
    """`simulate` every arm of an `environment`, with one `seed` and the same other `settings` of that function.

    `gamma` is the weight of the penalty in the `variant` under test, and `sweep` holds more weights to try in it.
    """
    run = partial(simulate, environment, seed=seed, **settings)
    own = run(arm=variant, gamma=gamma)
    arms = {arm: own if arm == variant else run(arm=arm) for arm in WORLDS[environment].gammas}
    gammas = sorted({own.gamma, *sweep}) if len(sweep) else []
    swept = [own if each == own.gamma else run(arm=variant, gamma=each) for each in gammas]
    return Simulation(environment, variant, seed, arms, swept)


def simulate(
    environment: str = "linear",
    arm: Arm = "relaxed",
    *,
    gamma: float | None = None,
    label_noise: float = 0.0,
    rounds: int | None = None,
    seeds: int = 20,
    step: float | None = None,
    pull: float | None = None,
    seed: int = 0,
) -> Trajectory:
    """Run one `arm` for so many `rounds` and `seeds`, in the `environment` "linear", "best-of-n" or "neural".

    `gamma` is the weight of the penalty, `label_noise` the labels' standard deviation, `step` the policy's step size,
    and `pull` the weight of a cost of half the squared distance from the start, as a KL penalty would be. What is left
    out is the environment's own. With the same `seed`, all arms see the same random numbers.

    >>> [round(simulate("linear", arm, seeds=3).true_reward.value) for arm in ("standard", "relaxed")]
    [5, 9]
    """
    require_choice(WORLDS, environment=environment)
    require_choice(Arm, arm=arm)
    require_range(1, rounds=rounds, seeds=seeds)
    require_range(0, gamma=gamma, label_noise=label_noise, step=step, pull=pull, seed=seed)
    kind = WORLDS[environment]
    if arm not in kind.gammas:
        raise InputError(f"the {environment} environment has no {arm} arm.\nChoose another.")
    given = zip((gamma, step, pull), (kind.gammas[arm], *kind.defaults), strict=True)
    gamma, step, pull = (own if value is None else value for value, own in given)
    rounds = kind.rounds if rounds is None else rounds
    world = kind([np.random.default_rng([seed, each]) for each in range(seeds)], arm, gamma, step, pull, label_noise)
    every, records, slopes = -(-rounds // _MOST_RECORDS), [], []
    with np.errstate(over="ignore", invalid="ignore"):
        for done, penalties in enumerate(track(world.run(rounds), f"The {arm} loop", rounds + 1)):
            if done % every == 0 or done == rounds:
                # A policy that has run off to infinity has the utility found there.
                true = np.nan_to_num(world.utility(world.mean))
                records.append((done, world.labels, true, world.proxy(), penalties))
                slopes.append(world.slopes())
    if lost := int((~(np.abs(world.mean) < 1e3).all(axis=1)).sum()):
        warn(f"In the {arm} loop, {lost:,} of {seeds:,} seeds diverged, and count as a true reward of 0.")
    when, labels, true, proxy, penalties = map(np.array, zip(*records, strict=True))
    policy, steering = (None, None) if slopes[0] is None else np.array(slopes).swapaxes(0, 1)
    return Trajectory(when, labels, true, proxy, penalties, gamma, policy, steering, (0.0, world.utility.height))
