"""Ways to stand K rows in for the training set."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from seatrial.models.shap.coding import Coding, Floats, Indices

Method = Literal["random", "stratified", "cte", "kmeans", "herding"]
METHODS: tuple[Method, ...] = get_args(Method)
_MOST_ROWS, _MOST_CANDIDATES, _MOST_LEVELS = 8192, 2048, 32
Points = NDArray[np.float32]
_BLOCK = 512


class Background(NamedTuple):
    codes: Floats
    weights: Floats

    @classmethod
    def even(cls, codes: Floats) -> "Background":
        return cls(codes, np.full(len(codes), 1 / len(codes)))


@dataclass(frozen=True)
class Population:
    """The training rows, and what the model says of them."""

    coding: Coding
    codes: Floats
    predictions: Floats

    def __len__(self) -> int:
        return len(self.codes)

    def draw(self, method: Method, size: int, generator: np.random.Generator) -> Background:
        if method == "kmeans" and size < len(self):
            return self._centres(size, generator)
        return Background.even(self.codes[self.choose(method, size, generator)])

    def choose(self, method: Method, size: int, generator: np.random.Generator) -> Indices:
        count = len(self)
        if size >= count:
            return np.arange(count)
        if method == "stratified":
            return self.by_prediction[((np.arange(size) + generator.random(size)) * count / size).astype(np.intp)]
        shuffled = generator.choice(count, min(count, max(_MOST_ROWS, 4 * size)), replace=False)
        if method == "cte":
            rows = shuffled[: size << min(5, int(np.log2(len(shuffled) / size)))]
            return rows[_thin(self._points(rows, with_prediction=False), size, generator)]
        if method == "herding":
            points = self._points(shuffled, with_prediction=True)
            candidates = max(size, min(int(0.8 * count), max(_MOST_CANDIDATES, 4 * size)))
            return shuffled[_herd(points[:candidates], points, size)]
        return shuffled[:size]

    @cached_property
    def by_prediction(self) -> Indices:
        """The rows in order of their prediction; of several outputs, by the largest and then by its size."""
        if self.predictions.shape[1] <= 2:
            return np.argsort(self.predictions[:, -1], kind="stable")
        return np.lexsort((self.predictions.max(axis=1), self.predictions.argmax(axis=1)))

    def _points(self, rows: Indices, *, with_prediction: bool) -> Points:
        """Scaled numbers and one-hot categories, divided by the root of the number of features."""
        parts = []
        for index, column in enumerate(self.codes[rows].T):
            if index in self.coding.levels:
                counts = np.bincount(column.astype(np.intp))
                common = np.argsort(-counts, kind="stable")[: min(_MOST_LEVELS, np.count_nonzero(counts))]
                parts.append((column[:, None] == common).astype(np.float64))
            else:
                gaps = np.isnan(column)
                filled = np.where(gaps, 0 if gaps.all() else np.nanmean(column), column)
                parts += [_scaled(filled[:, None]), gaps[:, None]] if gaps.any() else [_scaled(filled[:, None])]
        if with_prediction:
            parts.append(_scaled(self.predictions[rows]))
        return (np.hstack(parts) / np.sqrt(self.codes.shape[1])).astype(np.float32)

    def _centres(self, size: int, generator: np.random.Generator) -> Background:
        """K-means centres, snapped to values that occur and weighted by their clusters' sizes."""
        rows = self.choose("random", max(_MOST_ROWS, 4 * size), generator)
        clustering = KMeans(size, n_init=1, random_state=int(generator.integers(2**31)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # Fewer distinct rows than centres.
            labels = clustering.fit_predict(self._points(rows, with_prediction=False))
        clusters = [self.codes[rows[labels == label]] for label in np.unique(labels)]
        centres = np.full((len(clusters), self.codes.shape[1]), np.nan)
        for index, column in enumerate(self.codes[rows].T):
            seen = np.unique(column[~np.isnan(column)])
            for centre, members in zip(centres, clusters, strict=True):
                values = members[~np.isnan(members[:, index]), index]
                if index in self.coding.levels:
                    centre[index] = np.bincount(values.astype(np.intp)).argmax()
                elif 2 * len(values) >= len(members):
                    centre[index] = seen[np.abs(seen - values.mean()).argmin()]
        return Background(centres, np.array([len(members) for members in clusters]) / len(rows))


def _scaled(columns: Floats) -> Floats:
    """Centred, with a total variance of 1."""
    return (columns - columns.mean(axis=0)) / (np.sqrt(columns.var(axis=0).sum()) or 1.0)


def _kernel(first: Points, second: Points) -> Points:
    """exp(-|u - v|² / 2). Herding and thinning choose points whose mean under it is near that of all."""
    exponent = first @ second.T
    exponent -= (first * first).sum(axis=1)[:, None] / 2
    exponent -= (second * second).sum(axis=1) / 2
    return np.exp(exponent, out=exponent)


def _herd(candidates: Points, everyone: Points, size: int) -> Indices:
    """Pick, without repeats, the candidate nearest to everyone and farthest from those already picked."""
    pull, push = _mean_kernel(candidates, everyone), np.zeros(len(candidates))
    halves = (candidates * candidates).sum(axis=1) / 2
    picked = np.empty(size, dtype=np.intp)
    for turn in range(size):
        picked[turn] = best = np.argmax(pull - push / (turn + 1))
        pull[best] = -np.inf
        push += np.exp(candidates @ candidates[best] - halves - halves[best])
    return picked


def _thin(points: Points, size: int, generator: np.random.Generator) -> Indices:
    """Kernel thinning (Dwivedi and Mackey) of `size` times a power of two points: halve, then improve by swaps.

    As in Compress++, each halving works on blocks, so that its cost grows linearly.
    """
    kept = np.arange(len(points))
    while len(kept) > size:
        parts = [kept[start : start + 2 * _BLOCK] for start in range(0, len(kept), 2 * _BLOCK)]
        kept = np.concatenate([part[_halve(points[part], generator)] for part in parts])
    pull, near = size * _mean_kernel(points, points), _kernel(points[kept], points)
    push = near.sum(axis=0)
    for index in range(size):
        push -= near[index]
        score = pull - push
        score[np.delete(kept, index)] = -np.inf
        kept[index] = score.argmax()
        push += _kernel(points[kept[index], None], points)[0]
    return kept


def _halve(points: Points, generator: np.random.Generator) -> Indices:
    """Keep one of each two points, by a coin that leans against the imbalance so far."""
    gram = _kernel(points, points)
    contrast = gram[::2] - gram[1::2]
    overlap = (contrast[:, ::2] - contrast[:, 1::2]).astype(np.float64)
    pairs = len(overlap)
    signs, variance, log_term = np.ones(pairs), 0.0, 2 * np.log(8 * pairs)
    for pair, coin in enumerate(generator.random(pairs)):
        if (gap := overlap[pair, pair]) > 0:
            threshold = max(np.sqrt(gap * variance * log_term), gap)
            variance += gap * max(0.0, 1 + (gap - 2 * threshold) * variance / threshold**2)
            signs[pair] = 1 if coin < (1 - overlap[pair, :pair] @ signs[:pair] / threshold) / 2 else -1
    return 2 * np.arange(pairs) + (signs < 0)


def _mean_kernel(points: Points, everyone: Points) -> NDArray[np.float64]:
    parts = [_kernel(points[start : start + 128], everyone).mean(axis=1) for start in range(0, len(points), 128)]
    return np.concatenate(parts, dtype=np.float64)
