"""Finding the map: cheap starts first, and dearer ones only while no map makes partners stand out."""

from collections.abc import Iterable, Iterator
from itertools import combinations, islice, takewhile

import numpy as np

from seatrial.data.procrustes.axes import Directions, has_shape, trimmings
from seatrial.data.procrustes.judging import NEIGHBOURS, ROUNDING, Candidate
from seatrial.data.procrustes.landmarks import landmark_pairs, rotation_from_pairs
from seatrial.data.procrustes.moments import moment_turns, sign_patterns
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.placements import MOST_ROWS, placements
from seatrial.data.procrustes.polishing import Polisher
from seatrial.data.procrustes.repeats import slides, spacings, symmetries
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

FEW_AXES = 4
_PLACED_AXES = 8
_ONE_TO_ONE_PAIRS = 1_000_000


class Search:
    """The maps tried from the centred cloud `x` to the centred `y`, of radius about 1, with no more rows in x."""

    def __init__(
        self, x: Floats, y: Floats, known: Rows | None, *, reflection: bool, scaled: bool, seed: int, jobs: int
    ):
        self.x, self.y, self.known, self.reflection, self.scaled = x, y, known, reflection, scaled
        self.width = x.shape[1]
        self.targets = Neighbours(y, jobs)
        self.directions = Directions.of(x, y, scaled=scaled)
        """Those of the whole clouds, until a match stands out; then those that found it."""
        self._polisher = Polisher(self.targets, reflection, scaled)
        # Maps are fitted on some rows and judged on others, as far as there are enough.
        self._order = np.random.default_rng(seed).permutation(len(x))
        self._sample, self._training = x[self._order[:1000]], x[self._order[::-1][: max(1000, 4 * self.width)]]
        self._sampling_error = 3 / float(np.sqrt(len(self._sample)))
        # Chance gives up to 1, and another sampling of a regular mesh up to 1.7.
        self.needed_contrast = (1.7 if len(self.directions.order) <= FEW_AXES else 1.3) + self._sampling_error
        self._candidates: list[Candidate] = []

    def run(self) -> Candidate:
        for view in self._attempts():
            best = self._best()
            # With few rows no fit is beyond chance, and a longer search would mostly find a better fluke.
            if self.stands_out(best) and (self.beyond_chance(best) or len(self.x) < 2 * self.width):
                self.directions = view
                break
        if self.width > FEW_AXES:
            self._undo_flips()
        if not self._is_whole(self._best()):
            self._place_anywhere()
        if self.stands_out(self._best()):
            self._look_for_twins(self.directions)
            self._follow_repeats()
        return self._best()

    def near_misses(self, best: Candidate) -> list[Candidate]:
        """Different maps under which a typical row fits about as closely as under `best`, however many rows do not."""
        typical = middle(best.squared[:, 0]) + ROUNDING
        maps = [*self._candidates, *map(self._judged, slides(self._sample, best, self.targets))]
        close = (each for each in maps if middle(each.squared[:, 0]) < 3 * typical)
        return [each for each in close if self._differ(each, best) and not self._ruled_out(each, best)]

    def stands_out(self, candidate: Candidate) -> bool:
        return candidate.contrast >= self.needed_contrast

    def beyond_chance(self, candidate: Candidate) -> bool:
        """A map fitted to random pairs brings them nearer too, but by under sqrt(d / n) of their squared distance."""
        nearest, second = candidate.squared[:, :2].T
        return bool(middle(nearest / (second + ROUNDING)) < 1 - np.sqrt(self.width / len(self.x)))

    def rivals(self, best: Candidate) -> list[Candidate]:
        """Different maps that fit the sample about as well as `best`, the closest first."""
        found = [best]
        for other in sorted(self._ties(best), key=lambda each: each.cost(best.cutoff)):
            if not self._ruled_out(other, best) and all(self._differ(other, each) for each in found):
                found.append(other)
        return found[1:]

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

    def _attempts(self) -> Iterator[Directions]:
        """Add candidates, pausing after each step with the rows and axes that it used."""
        if self.known is not None:
            self._try([self._from_pairs(self.directions, *self.known.T)])
            yield self.directions
        views = []
        for x, y in trimmings(self.x, self.y):
            view = self.directions if x is self.x else Directions.of(x, y, scaled=self.scaled)
            views.append(view)
            self._try_turns(view, _flips(view) if len(view.order) <= FEW_AXES else moment_turns(view, widely=False))
            yield view
        for view in views[:2]:
            if len(view.order) <= FEW_AXES:
                self._try_turns(view, [*moment_turns(view, widely=True), *_spins(view, alike=0.6)])
                yield view
            else:
                for turn in islice(moment_turns(view, widely=True), 4):
                    self._try_turns(view, [turn])
                    yield view
        for work in (1 << 14, 1 << 18):
            for view in views[:2]:
                self._try(self._from_landmarks(view, work))
                yield view

    def _undo_flips(self) -> None:
        """A map with a weak axis the wrong way round still pairs most rows, and no polishing turns it over.

        The misses then lie mostly along that axis, so try the mirror across the widest one, and the widest two.
        """
        rows, best = self._sample[:200], self._best()
        for _ in range(4):
            kept = best.squared[:, 0] < best.cutoff
            misses = moved(self._sample[kept], best.transform) - self.y[best.nearest[kept, 0]]
            widest = np.linalg.eigh(misses.T @ misses).eigenvectors[:, ::-1]
            bar = np.minimum(best.squared[: len(rows), 0], best.cutoff).mean()
            for axes in [widest[:, :1], widest[:, :2]][not self.reflection :]:
                mirror, fit = np.eye(self.width) - 2 * axes @ axes.T, best.transform
                start = Transform(fit.rotation @ mirror, fit.shift @ mirror, fit.scale)
                if np.minimum(self.targets.nearest(moved(rows, start), 1)[0], best.cutoff).mean() < 1.05 * bar:
                    self._try([start])
            earlier, best = best, self._best()
            if best is earlier:
                break

    def _look_for_twins(self, view: Directions) -> None:
        """A shape that is symmetric, or nearly, has other maps that stand out too. One of them may be the right one."""
        best = self._best()
        whole = self._is_whole(best)
        if self.width <= FEW_AXES and (view.is_flat or not (whole and self.known is None)):
            # Rows without a partner bent the axes. The others, and their images, have the shape's own.
            rows = self.x[self._order[:20_000]]
            rows = rows[self.targets.nearest(moved(rows, best.transform), 1)[0][:, 0] < best.cutoff]
            if has_shape(rows):
                own = Directions.of(rows, moved(rows, best.transform), scaled=self.scaled)
                self._try_turns(own, [*_flips(own), *_spins(own, alike=0.95)])
                best = self._best()
        for _ in range(3):
            self._try(self._twins_of(best, view, whole))
            earlier, best = best, self._best()
            # A map that was only partly right overstated the noise, and hid the twins of the better one.
            if best.cost(earlier.cutoff) > 0.7 * earlier.cost(earlier.cutoff):
                break

    def _place_anywhere(self) -> None:
        """The other starts lay centre on centre, which is wrong for a part that was cut from one side."""
        best, variances = self._best(), self.directions.y.variances
        if len(self.y) > MOST_ROWS or variances[_PLACED_AXES:].sum() > 0.05 * variances.sum():
            return
        paired = best.squared[:, 0] < best.cutoff
        rows, spacing = self._sample[paired], middle(spacings(self.y, self.targets))
        # Five standard deviations of the distance between two noisy rows.
        reach = min(0.8 * spacing, 7 * np.sqrt(best.squared[paired, 0].mean() / self.width + ROUNDING))
        scales = [best.transform.scale]
        if self.scaled and (own := middle(spacings(self.x, Neighbours(self.x, self.targets.jobs)))):
            scales.append(spacing / own)
        for scale in scales:
            fixed = ANY_SCALE if self.scaled else 1.0
            self._try_rivals(
                fit_pairs(rows[ours], self.y[theirs], reflection=self.reflection, scale=fixed)
                for ours, theirs in islice(placements(scale * rows, self.y, reach), 64)
            )

    def _follow_repeats(self) -> None:
        """Whatever carries y onto itself makes a rival of any map, also of one that is only partly right."""
        best = self._best()
        if self._is_whole(best) and not self.directions.is_flat and self.known is None:
            return
        own = symmetries(self.y, (best.cost(best.cutoff) + ROUNDING) / self.width, self.targets.jobs)
        self._try_rivals(
            best.transform.then(each) for each in own if self.reflection or np.linalg.det(each.rotation) > 0
        )
        for _ in range(0 if self._is_whole(best) else 8):
            self._try_rivals(slides(self._sample, best, self.targets))
            earlier, best = best, self._best()
            if best is earlier:
                break

    def _try_rivals(self, starts: Iterable[Transform]) -> None:
        """Polish the few that fit best as they are, first of all those that the known pairs allow."""
        best, rows = self._best(), self._sample[:256]
        cutoff, allowed = best.cutoff, self._known_error(best.transform) + best.cutoff
        ranked = []
        for start in starts:
            cost = np.minimum(self.targets.nearest(moved(rows, start), 1)[0], cutoff).mean()
            if cost < 8 * best.cost(cutoff) + 10 * ROUNDING:
                ranked.append((self._known_error(start) > allowed, cost, start))
        distinct = [best.transform]
        for *_, start in sorted(ranked, key=lambda each: each[:2]):
            if len(distinct) <= 4 and all(self._gap(start, each) > cutoff / 9 for each in distinct):
                distinct.append(start)
        self._candidates += map(self._polished, distinct[1:])

    def _twins_of(self, best: Candidate, view: Directions, whole: bool) -> Iterator[Transform]:
        x, y = _centred(view)
        noise = (best.cost(best.cutoff) + ROUNDING) / self.width

        def is_new(rows: Rows, partners: Rows, misfit: float) -> bool:
            misses = squared_norms(moved(view.x.points[rows], best.transform) - view.y.points[partners])
            fits_far_better = misfit < 0.1 and noise > 1e4 * ROUNDING
            return fits_far_better or middle(misses) >= best.cutoff

        # Where all rows look alike, a narrow beam can lose every good guess, even that of the map which is known.
        for widening in range(3 if whole and view.is_flat else 1):
            likeliest = islice(landmark_pairs(x, y, noise, work=1 << (13 + 3 * widening)), 64)
            plausible = list(takewhile(lambda guess: guess[2] <= 3, likeliest))
            if (new := [guess for guess in plausible if is_new(*guess)]) or (plausible and widening):
                break
        for rows, partners, _ in new[:4]:
            yield view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets.jobs))

    def _from_landmarks(self, view: Directions, work: int) -> Iterator[Transform]:
        x, y = _centred(view)
        for rows, partners, _ in islice(landmark_pairs(x, y, view.noise, work=work), 2):
            yield view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets.jobs))

    def _from_pairs(self, view: Directions, rows: Rows, partners: Rows) -> Transform:
        if len(rows) > self.width:  # Enough to fix the shift too, even if the clouds overlap only in part.
            scale = ANY_SCALE if self.scaled else 1.0
            return fit_pairs(self.x[rows], self.y[partners], reflection=self.reflection, scale=scale)
        x, y = view.scale * (self.x - view.x.centre), self.y - view.y.centre
        return view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets.jobs))

    def _try_turns(self, view: Directions, turns: Iterable[Floats]) -> None:
        self._try(view.transform(turn, reflection=self.reflection) for turn in turns)

    def _try(self, starts: Iterable[Transform]) -> None:
        """Polish the most promising of these starts, and keep them as candidates."""
        distinct = list({(start.rotation.round(6) + 0.0).tobytes(): start for start in starts}.values())
        if len(distinct) <= 2:
            self._candidates += map(self._polished, distinct)
            return
        rough = [self._polisher.closest_points(start, self._training[:128], steps=4) for start in distinct]
        for cost, start in sorted(rough, key=lambda each: each[0])[:8]:
            best = self._best() if self._candidates else None
            if best and self.stands_out(best) and cost > 4 * best.cost(best.cutoff) + 10 * ROUNDING:
                break
            if not best or self._gap(start, best.transform) > best.cutoff / 36:
                self._candidates.append(self._polished(start))

    def _polished(self, start: Transform) -> Candidate:
        if self.width <= FEW_AXES and len(self.x) > 100:
            _, end = self._polisher.closest_points(start, self._training[:500], steps=60)
        elif len(self.x) * len(self.y) > _ONE_TO_ONE_PAIRS:
            _, end = self._polisher.closest_points(start, self._training, steps=12, enough=0.02, momentum=False)
        else:
            end = self._polisher.one_to_one(start, self.x)
        return self._judged(end)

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


def _centred(view: Directions) -> tuple[Floats, Floats]:
    return view.scale * (view.x.points - view.x.centre), view.y.points - view.y.centre


def _flips(view: Directions) -> list[Floats]:
    return [np.diag(signs) for signs in sign_patterns(len(view.order))]


def _spins(view: Directions, alike: float) -> Iterator[Floats]:
    """Each flip, turned by 15 to 165 degrees in each plane of two axes of near-equal variance."""
    variances = view.y.variances[view.order]
    for a, b in combinations(range(len(variances)), 2):
        if min(variances[[a, b]]) > alike * max(variances[[a, b]]):
            for angle in np.radians(np.arange(15, 180, 15)):
                spin = np.eye(len(variances))
                spin[[a, a, b, b], [a, b, a, b]] = np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)
                yield from (flip @ spin for flip in _flips(view))
