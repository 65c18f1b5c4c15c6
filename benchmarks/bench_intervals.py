"""How often the gate's intervals pass falsely, and how wide they are, beside the textbook ones.

A false pass is a run whose whole interval lies on one side of the truth; each row gives the worse side. The textbook
intervals are Wilson's for 0/1 scores, Bonett and Price's for paired 0/1 scores, and else Student's.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats

from seatrial.core.intervals import Z_95, Sample

RUNS, SEED = 2_000, 0
SIZES = (5, 10, 20, 50, 200)
RATINGS = np.arange(1, 6)
RATING_SHARES = ([0.03, 0, 0, 0, 0.97], [0.05, 0.05, 0.1, 0.3, 0.5], [0.2] * 5, [0.3, 0, 0, 0, 0.7])
Draw = Callable[[np.random.Generator, int], tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class Population:
    family: str
    draw: Draw
    """The scores of a run; for a paired one, the new scores and the old."""
    truth: float
    sizes: tuple[int, ...] = SIZES
    score_range: tuple[float, float] | None = None
    repeats: Callable[[int], np.ndarray] | None = None
    """How many scores each item has."""


def pass_fail(share: float, top: int) -> Draw:
    return lambda rng, n: (top * (rng.random(n) < share),)


def changed(gained: float, lost: float, bottom: int, top: int) -> Draw:
    def draw(rng: np.random.Generator, n: int) -> tuple[np.ndarray, ...]:
        luck = rng.random(n)
        return np.where(luck < lost, bottom, top), np.where(luck > 1 - gained, bottom, top)

    return draw


def rated(*shares: list[float]) -> Draw:
    return lambda rng, n: tuple(rng.choice(RATINGS, n, p=each) for each in shares)


def repeated(repeats: Callable[[int], np.ndarray], concentration: float, runs: int) -> Draw:
    """Each item has its own pass rate, with a mean of 0.8. The lower the concentration, the more its repeats agree."""

    def draw(rng: np.random.Generator, n: int) -> tuple[np.ndarray, ...]:
        rates = rng.beta(0.8 * concentration, 0.2 * concentration, (runs, n)).repeat(repeats(n), axis=1)
        return tuple(1 * (rng.random(rates.shape) < rates))

    return draw


def populations() -> Iterator[Population]:
    changes = ((0, 0.03), (0, 0.1), (0.02, 0.07), (0.1, 0.1), (0.2, 0.3))
    for top in (1, 100):
        for share in (0.5, 0.7, 0.85, 0.95, 0.99):
            yield Population(f"0/{top}", pass_fail(share, top), top * share, score_range=(0, top))
        for gained, lost in changes:
            draw = changed(gained, lost, 0, top)
            yield Population(f"0/{top}, paired", draw, top * (gained - lost), score_range=(0, top))
    for shares in RATING_SHARES:
        yield Population("1 to 5, --range", rated(shares), RATINGS @ shares, score_range=(1, 5))
        truth = RATINGS @ shares - RATINGS @ RATING_SHARES[1]
        yield Population("1 to 5, paired, --range", rated(shares, RATING_SHARES[1]), truth, score_range=(1, 5))
    for gained, lost in changes:
        yield Population(
            "1 to 5, paired, --range", changed(gained, lost, 1, 5), 4 * (gained - lost), score_range=(1, 5)
        )
    for repeats in (lambda n: np.full(n, 10), lambda n: 1 + np.arange(n) * 7 % 20):
        for concentration in (0.01, 1, 10):
            yield Population(
                "repeated, --cluster", repeated(repeats, concentration, 1), 0.8, (5, 20, 50), (0, 1), repeats
            )
        yield Population("repeated, paired, --cluster", repeated(repeats, 0.01, 2), 0, (5, 20, 50), (0, 1), repeats)
    yield Population("normal", lambda rng, n: (rng.normal(size=n),), 0, (5, 20, 100, 1000))
    yield Population("normal, paired", lambda rng, n: tuple(rng.normal(size=(2, n))), 0, (5, 20, 100, 1000))
    yield Population("log-normal, sigma 1.5", lambda rng, n: (rng.lognormal(0, 1.5, n),), math.exp(1.125), (20, 200))
    for family, score_range in (("1% time-outs", None), ("1% time-outs, --range", (0, 30_000))):
        yield Population(family, time_outs, 399, (100,), score_range)


def time_outs(rng: np.random.Generator, n: int) -> tuple[np.ndarray, ...]:
    return (np.where(rng.random(n) < 0.01, 30_000, rng.normal(100, 10, n)),)


def textbook(*scores: np.ndarray) -> tuple[float, float]:
    values = scores[0] - scores[1] if len(scores) == 2 else scores[0]
    n, mean = len(values), values.mean()
    if not np.isin(scores, (0, 1)).all():
        reach = stats.t.ppf(0.975, n - 1) * values.std(ddof=1) / math.sqrt(n)
        return mean - reach, mean + reach
    if len(scores) == 1:
        pull = Z_95**2 / n
        reach = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
        return (mean + pull / 2 - reach) / (1 + pull), (mean + pull / 2 + reach) / (1 + pull)
    if not values.any():  # The exact one-sided bound, which is narrower here.
        return 0.05 ** (1 / n) - 1, 1 - 0.05 ** (1 / n)
    up, down = (((values == sign).sum() + 1) / (n + 2) for sign in (1, -1))
    reach = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (n + 2))
    return max(-1, up - down - reach), min(1, up - down + reach)


def simulate(population: Population, n: int, rng: np.random.Generator) -> np.ndarray:
    """Our false passes, the textbook's, and the ratio of the mean widths."""
    clusters = None if population.repeats is None else np.arange(n).repeat(population.repeats(n))
    ends = np.empty((RUNS, 2, 2))
    for run in range(RUNS):
        scores = population.draw(rng, n)
        sample = (Sample.of_differences if len(scores) == 2 else Sample.of)(*scores, population.score_range, clusters)
        ours = sample.interval()
        ends[run] = (ours.low, ours.high), textbook(*scores)
    wrong = np.maximum((ends[..., 0] > population.truth).mean(axis=0), (ends[..., 1] < population.truth).mean(axis=0))
    widths = np.diff(ends).mean(axis=(0, 2))
    return np.array([*wrong, widths[0] / widths[1]])


def main() -> None:
    rng, found = np.random.default_rng(SEED), {}
    for population in populations():
        for n in population.sizes:
            found.setdefault((population.family, n), []).append(simulate(population, n, rng))
    print("| Scores | n | Populations | False passes, at worst | Textbook | Width over the textbook's, at most |")
    print("|---|---|---|---|---|---|")
    for (family, n), rows in found.items():
        ours, theirs, width = np.max(rows, axis=0)
        print(f"| {family} | {n} | {len(rows)} | {ours:.2%} | {theirs:.2%} | {width:.3f} |")


if __name__ == "__main__":
    main()
