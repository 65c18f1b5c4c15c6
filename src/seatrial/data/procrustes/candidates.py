"""The maps tried so far: how a start becomes one, which is best, and which others rival it."""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import nnls

from seatrial.data.procrustes.assignment import dense_partners
from seatrial.data.procrustes.axes import FEW_AXES, Directions
from seatrial.data.procrustes.judging import NEIGHBOURS, ROUNDING, Candidate, outlier_cutoff
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.repeats import slides
from seatrial.data.procrustes.transform import (
    ANY_SCALE,
    Floats,
    Rows,
    Transform,
    fit_pairs,
    middle,
    moved,
    squared_norms,
)

_ONE_TO_ONE_PAIRS = 1_000_000
_FEWEST_EMPTY_SITES = 2


class Candidates:
    """The maps tried from the centred cloud `x` to the centred `targets`, of radius about 1 and no fewer rows."""

    def __init__(
        self, x: Floats, targets: Neighbours, known: Rows | None, *, reflection: bool, scaled: bool, seed: int
    ):
        self.targets, y = targets, targets.points
        self.x, self.y, self.known, self.reflection, self.scaled = x, y, known, reflection, scaled
        self.width = x.shape[1]
        self.directions = Directions.of(x, y, scaled=scaled)
        """Those of the whole clouds, until a match stands out; then those that found it."""
        # Maps are fitted on some rows and judged on others, as far as there are enough.
        self._rng = np.random.default_rng(seed)
        self._order = self._rng.permutation(len(x))
        self._sample, self._training = x[self._order[:1000]], x[self._order[::-1][: max(1000, 4 * self.width)]]
        self._sampling_error = 3 / float(np.sqrt(len(self._sample)))
        # Chance gives up to 1, and another sampling of a regular mesh up to 1.7.
        self.needed_contrast = (1.7 if len(self.directions.order) <= FEW_AXES else 1.3) + self._sampling_error
        self._candidates: list[Candidate] = []
        self._partial: list[Transform] = []
        """Starts under which most rows fit, but too many do not for them to be the best."""

    def fit(self, x: Floats, y: Floats, start: Transform | None = None) -> Transform:
        """The least-squares map between paired rows."""
        # While partners are still sought, a wrong map with an unbounded scale shrinks x onto one row of y, at no cost.
        scales = (0.7 * start.scale, start.scale / 0.7) if start else ANY_SCALE
        return fit_pairs(x, y, reflection=self.reflection, scale=scales if self.scaled else 1.0)

    def stands_out(self, candidate: Candidate) -> bool:
        return candidate.contrast >= self.needed_contrast

    def beyond_chance(self, candidate: Candidate) -> bool:
        """A map fitted to random pairs brings them nearer too, but by under sqrt(d / n) of their squared distance."""
        nearest, second = candidate.squared[:, :2].T
        return bool(middle(nearest / (second + ROUNDING)) < 1 - np.sqrt(self.width / len(self.x)))

    def rivals(self, best: Candidate) -> list[Candidate]:
        """Different maps that fit the sample about as well as `best`, the closest first."""
        distinct = [best]
        for other in sorted(self._ties(best), key=lambda each: each.cost(best.cutoff)):
            if not self._ruled_out(other, best) and all(self._differ(other, each) for each in distinct):
                distinct.append(other)
        return distinct[1:]

    def near_misses(self, best: Candidate) -> list[Candidate]:
        """Different maps under which a typical row fits about as closely as under `best`, however many rows do not."""
        typical = middle(best.squared[:, 0]) + ROUNDING
        others = [each for each in self._partial if self._gap(each, best.transform) > best.cutoff][:4]
        maps = [*self._candidates, *self._slid(best), *map(self._polished, others)]
        close = (each for each in maps if middle(each.squared[:, 0]) < 3 * typical)
        return [each for each in close if self._differ(each, best) and not self._ruled_out(each, best)]

    def is_part_of_lattice(self, best: Candidate) -> bool:
        return not self._is_whole(best) and bool(self._slid(best))

    def is_part_of_symmetric_shape(self, best: Candidate) -> bool:
        """Whether x is a part that mostly fits elsewhere too. Both may be crops, which overlap best in the mirror."""
        if self._is_whole(best) or self._slid(best):
            return False
        return any(self._misses_only_past_a_cut(each, best) for each in self.near_misses(best))

    def _misses_only_past_a_cut(self, rival: Candidate, best: Candidate) -> bool:
        """A rough symmetry fits less closely, and a partial one loses rows amid y, not beyond its hull."""
        paired, paired_by_rival = (each.squared[:, 0] < best.cutoff for each in (best, rival))
        if middle(rival.squared[paired_by_rival, 0]) > 1.5 * (middle(best.squared[paired, 0]) + ROUNDING):
            return False
        inside = self.y[np.union1d(best.nearest[paired, 0], rival.nearest[paired_by_rival, 0])]
        lost = moved(self._sample[paired & ~paired_by_rival][:32], rival.transform)
        # The heavy last row makes the weights sum to 1, so the residual is the distance to the convex hull.
        corners = np.vstack([inside.T, np.full(len(inside), 100.0)])
        gaps = [nnls(corners, [*row, 100.0])[1] for row in lost]
        return bool(gaps) and float(np.median(gaps)) ** 2 > best.cutoff / 9

    def is_placed_by_outline(self, best: Candidate) -> bool:
        """Whether x is part of a lattice with no empty site inside it, so that a slide loses rows only at the edge."""
        if self._is_whole(best) or not (slid := [each for each in self._slid(best) if not self._ruled_out(each, best)]):
            return False
        image, reach = moved(self._sample, best.transform), best.reach
        for each in slid:
            # A row that misses after one step and has a partner again after two has crossed an empty site.
            missing = image[(best.squared[:, 0] <= reach) & (each.squared[:, 0] > 2 * reach)]
            beyond = missing + 2 * (each.transform.shift - best.transform.shift)
            if not len(missing) or (self.targets.nearest(beyond, 1)[0] <= reach).sum() < _FEWEST_EMPTY_SITES:
                return True
        return False

    def _slid(self, best: Candidate) -> list[Candidate]:
        """Under heavy noise any dense cloud fits after a slide, but only on a lattice do partners still stand out."""
        slid = map(self._judged, slides(self._sample, best, self.targets))
        return [each for each in slid if each.contrast > min(self.needed_contrast, 0.75 * best.contrast)]

    def _best(self) -> Candidate:
        cutoff = min(each.cutoff for each in self._candidates)
        best = min(self._candidates, key=lambda each: each.cost(cutoff))
        if self.known is None:
            return best
        # The known pairs choose among the maps that the clouds themselves cannot tell apart.
        return min(self._ties(best), key=lambda each: self._known_error(each.transform))

    def _is_whole(self, best: Candidate) -> bool:
        """Whether the map pairs all rows of both clouds. Any that does as well then has the same centres."""
        return len(self.x) == len(self.y) and bool((best.squared[:, 0] < best.cutoff).all())

    def _try(self, starts: Iterable[Transform]) -> None:
        """Polish the most promising of these starts, and keep them as candidates."""
        distinct = list({(start.rotation.round(6) + 0.0).tobytes(): start for start in starts}.values())
        if len(distinct) <= 2:
            self._candidates += map(self._polished, distinct)
            return
        rough = [self._closest_points(start, self._training[:128], steps=4) for start in distinct]
        for cost, start in sorted(rough, key=lambda each: each[0])[:8]:
            best = self._best() if self._candidates else None
            if best and self.stands_out(best) and cost > 4 * best.cost(best.cutoff) + 10 * ROUNDING:
                break
            if not best or self._gap(start, best.transform) > best.cutoff / 36:
                self._candidates.append(self._polished(start))

    def _try_rivals(self, starts: Iterable[Transform]) -> None:
        """Polish the few that fit best as they are, first of all those that the known pairs allow."""
        best, rows = self._best(), self._sample[:256]
        cutoff, allowed = best.cutoff, self._known_error(best.transform) + best.cutoff
        ranked = []
        for start in starts:
            squared = self.targets.nearest(moved(rows, start), 1)[0][:, 0]
            cost = np.minimum(squared, cutoff).mean()
            if middle(squared) < cutoff / 4:
                self._partial.append(start)
            if cost < 8 * best.cost(cutoff) + 10 * ROUNDING:
                ranked.append((self._known_error(start) > allowed, cost, start))
        distinct = [best.transform]
        for *_, start in sorted(ranked, key=lambda each: each[:2]):
            if len(distinct) <= 4 and all(self._gap(start, each) > cutoff / 36 for each in distinct):
                distinct.append(start)
        self._candidates += map(self._polished, distinct[1:])

    def _polished(self, start: Transform) -> Candidate:
        if self.width <= FEW_AXES and len(self.x) > 100:
            _, end = self._closest_points(start, self._training[:500], steps=60)
        elif len(self.x) * len(self.y) > _ONE_TO_ONE_PAIRS:
            _, end = self._closest_points(start, self._training, steps=12, enough=0.02, momentum=False)
        else:
            end = self._one_to_one(start, self.x)
        return self._judged(end)

    def _one_to_one(self, start: Transform, x: Floats) -> Transform:
        """One-to-one partners pull from much farther than nearest neighbours, which crowd onto a few central rows."""
        y, transform, cost, earlier = self.targets.points, start, np.inf, np.empty(0, np.intp)
        for _ in range(30):
            image = moved(x, transform)
            partners = dense_partners(image, y)
            squared = squared_norms(image - y[partners])
            kept = squared < outlier_cutoff(squared)
            if np.array_equal(partners[kept], earlier) or squared[kept].mean() > 0.998 * cost:
                break
            cost, earlier = squared[kept].mean(), partners[kept]
            transform = self.fit(x[kept], y[earlier], start)
        return transform

    def _closest_points(
        self, start: Transform, x: Floats, steps: int, *, enough: float = 0.001, momentum: bool = True
    ) -> tuple[float, Transform]:
        """Iterative closest points, and the cost reached. Without momentum, a surface slides along itself slowly."""
        best = trial = fitted = start
        least, cutoff, streak = np.inf, np.inf, 0
        for _ in range(steps):
            distances, rows = self.targets.nearest(moved(x, trial), 1)
            squared, nearest = distances[:, 0], rows[:, 0]
            if np.minimum(squared, cutoff).mean() >= (1 - enough) * least - ROUNDING**2:
                if trial is fitted:
                    break
                trial, streak = fitted, 0  # It overshot.
                continue
            cutoff = outlier_cutoff(squared)
            least, kept = float(np.minimum(squared, cutoff).mean()), squared < cutoff
            earlier, fitted = fitted, self.fit(x[kept], self.targets.points[nearest[kept]], start)
            best = trial = fitted
            if momentum and streak:
                push = streak / (streak + 2)
                trial = self.fit(x, (1 + push) * moved(x, fitted) - push * moved(x, earlier), start)
            streak += 1
        return least, best

    def _judged(self, transform: Transform) -> Candidate:
        return Candidate(transform, *self.targets.nearest(moved(self._sample, transform), NEIGHBOURS))

    def _gap(self, one: Transform, other: Transform) -> float:
        return float(squared_norms(moved(self._sample[:64], one) - moved(self._sample[:64], other)).mean())

    def _differ(self, one: Candidate, other: Candidate) -> bool:
        gap, changed = self._gap(one.transform, other.transform), (one.nearest[:, 0] != other.nearest[:, 0]).mean()
        # Noise alone changes some partners, but not by moving rows past the cutoff.
        return bool((gap > 0.01 and changed > 0.3) or (gap > other.cutoff and changed > 0.05))

    def _ties(self, best: Candidate) -> list[Candidate]:
        bar = (1.15 + self._sampling_error) * best.cost(best.cutoff) + 10 * ROUNDING
        return [each for each in self._candidates if each.cost(best.cutoff) <= bar]

    def _ruled_out(self, other: Candidate, best: Candidate) -> bool:
        return self._known_error(other.transform) > self._known_error(best.transform) + best.cutoff / 9

    def _known_error(self, transform: Transform) -> float:
        if self.known is None:
            return 0.0
        rows, partners = self.known.T
        return float(squared_norms(moved(self.x[rows], transform) - self.y[partners]).mean())
