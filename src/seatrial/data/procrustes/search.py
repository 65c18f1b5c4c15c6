"""Finding the map: cheap starts first, and dearer ones only while no map makes partners stand out."""

from collections.abc import Iterable, Iterator
from itertools import combinations, islice, takewhile

import numpy as np

from seatrial.data.procrustes.axes import FEW_AXES, Directions, has_shape, trimmings
from seatrial.data.procrustes.candidates import Candidates
from seatrial.data.procrustes.growth import WIDE_AXES, grown_pairs
from seatrial.data.procrustes.judging import ROUNDING, Candidate
from seatrial.data.procrustes.landmarks import MOST_ROWS, landmark_pairs, placements, rotation_from_pairs
from seatrial.data.procrustes.moments import moment_turns, sign_patterns
from seatrial.data.procrustes.repeats import axis_mirrors, slides, spacings, symmetries
from seatrial.data.procrustes.transform import Floats, Rows, Transform, middle, moved, squared_norms

_PLACED_AXES = 8
_PATCHES = 6


class Search(Candidates):
    """The starts to try, in their order."""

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

    def _attempts(self) -> Iterator[Directions]:
        """Add candidates, pausing after each step with the rows and axes that it used."""
        if len(self.directions.order) >= WIDE_AXES:
            self._try([self.fit(*grown_pairs(self.directions, self._rng))])
            # With few rows even a wrong start stands out, so the next one gets its turn first.
            if self.known is None and len(self.x) >= 2 * self.width:
                yield self.directions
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
        spacing = middle(spacings(self.y, self.targets))

        def paired_rows(under: Candidate) -> tuple[Floats, float]:
            """With five standard deviations of the distance between two noisy rows."""
            paired = under.squared[:, 0] < under.cutoff
            reach = 7 * np.sqrt(under.squared[paired, 0].mean() / self.width + ROUNDING)
            return self._sample[paired], min(0.8 * spacing, reach)

        rows, reach = paired_rows(best)
        scales = [best.transform.scale]
        if self.scaled and (own := middle(spacings(self.x, self.targets.among(self.x)))):
            scales.append(spacing / own)

        def place(part: Floats, scale: float) -> None:
            guesses = islice(placements(scale * part, self.y, reach), 64)
            self._try_rivals(self.fit(part[ours], self.y[theirs]) for ours, theirs in guesses)

        for scale in scales:
            place(rows, scale)
        if self.stands_out(best := self._best()):
            # If each cloud has rows that the other lacks, only the middle of x need fit, or some other patch.
            rows, reach = paired_rows(best)
            for centre, share in [(np.median(rows, axis=0), 4), *((row, 16) for row in rows[:_PATCHES])]:
                nearest = np.argsort(squared_norms(rows - centre))
                place(rows[nearest[: max(len(rows) // share, 2 * self.width)]], best.transform.scale)

    def _follow_repeats(self) -> None:
        """Whatever carries y onto itself makes a rival of any map, also of one that is only partly right."""
        best = self._best()
        if self.width > FEW_AXES:
            self._try_rivals(self._after(best, axis_mirrors(self.directions)))
        if self._is_whole(best) and not self.directions.is_flat and self.known is None:
            return
        own = symmetries(self.targets, (best.cost(best.cutoff) + ROUNDING) / self.width)
        self._try_rivals(self._after(best, own))
        for _ in range(0 if self._is_whole(best) else 8):
            self._try_rivals(slides(self._sample, best, self.targets))
            earlier, best = best, self._best()
            if best is earlier:
                break

    def _after(self, best: Candidate, moves: Iterable[Transform]) -> Iterator[Transform]:
        return (best.transform.then(each) for each in moves if self.reflection or np.linalg.det(each.rotation) > 0)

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
            yield view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets))

    def _from_landmarks(self, view: Directions, work: int) -> Iterator[Transform]:
        x, y = _centred(view)
        for rows, partners, _ in islice(landmark_pairs(x, y, view.noise, work=work), 2):
            yield view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets))

    def _from_pairs(self, view: Directions, rows: Rows, partners: Rows) -> Transform:
        if len(rows) > self.width:  # Enough to fix the shift too, even if the clouds overlap only in part.
            return self.fit(self.x[rows], self.y[partners])
        x, y = view.scale * (self.x - view.x.centre), self.y - view.y.centre
        return view.about_centres(rotation_from_pairs(x, y, rows, partners, self.reflection, self.targets))

    def _try_turns(self, view: Directions, turns: Iterable[Floats]) -> None:
        self._try(view.transform(turn, reflection=self.reflection) for turn in turns)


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
