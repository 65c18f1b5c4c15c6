"""The default scorer: a Gaussian for each group of features, narrowed along the contradictions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.covariance import ledoit_wolf

from seatrial.models.fare.features import describe, detail, feature_groups, fit_filters
from seatrial.models.fare.pixels import CONTRADICTIONS, Floats, Pixels, contradictions, map_indices

WEIGHTS = {"checkerboard": 1.0, "pattern": 1.0, "grain": 0.25, "texture": 1.0, "floor": 1.0}
TIGHTENING = 3.0
_FILTER_IMAGES, _CONTRADICTED_IMAGES, _FOLDS = 100, 150, 4
_ALIKE = 0.75  # The cosine from which a texture is said to resemble a contradiction's.
_REASONS = {
    "checkerboard": "2-pixel pattern",
    "pattern": "periodic pattern",
    "grain": "periodic grain",
    "texture": "texture",
    "floor": "noise floor",
}


@dataclass(frozen=True)
class Region:
    """Where one group of features lies for the enrolled generator."""

    mean: Floats
    whitening: Floats
    """Takes features, less their mean, to coordinates in which they are uncorrelated and of variance 1."""
    directions: Floats
    """The contradictions' mean shifts in those coordinates, one unit row each."""
    level: Floats
    """The mean and standard deviation of `log_distance` on images that were not fitted."""

    @classmethod
    def fit(cls, features: Floats, shifts: Floats) -> "Region":
        def unscaled(rows: Floats) -> "Region":
            mean, scale = rows.mean(axis=0), np.maximum(rows.std(axis=0), 1e-4)
            variances, axes = np.linalg.eigh(ledoit_wolf((rows - mean) / scale, assume_centered=True)[0])
            whitening = axes / np.sqrt(np.maximum(variances, 1e-4)) / scale[:, None]
            moved = shifts @ whitening
            directions = moved / np.maximum(np.linalg.norm(moved, axis=1, keepdims=True), 1e-12)
            return cls(mean, whitening, directions, np.array([0.0, 1.0]))

        folds = np.arange(len(features)) % _FOLDS
        unseen = np.concatenate(
            [unscaled(features[folds != fold]).log_distance(features[folds == fold]) for fold in range(_FOLDS)]
        )
        whole = unscaled(features)
        return cls(whole.mean, whole.whitening, whole.directions, np.array([unseen.mean(), max(unseen.std(), 0.01)]))

    def whitened(self, features: Floats) -> Floats:
        return _row_by_row(features - self.mean, self.whitening)

    def log_distance(self, features: Floats) -> Floats:
        """The square along a contradiction also rejects its opposite, such as sharpening."""
        white = self.whitened(features)
        along = _row_by_row(white, self.directions.T)
        return np.log((white**2).sum(axis=1) + TIGHTENING * (along**2).sum(axis=1) + 1e-6)

    def surprise(self, features: Floats) -> Floats:
        """On one scale for all groups, so that the long tail of one does not hide what another sees."""
        return np.maximum((self.log_distance(features) - self.level[0]) / self.level[1] + 1, 0) ** 2


def _row_by_row(rows: Floats, matrix: Floats) -> Floats:
    """A matrix product whose rounding, unlike that of BLAS, does not depend on the other rows."""
    return np.einsum("ij,jk->ik", np.ascontiguousarray(rows), np.ascontiguousarray(matrix))


@dataclass(frozen=True)
class ClosedForm:
    filters: Floats
    spreads: Floats
    period: int
    regions: Mapping[str, Region]

    @classmethod
    def fit(
        cls, load: Callable[[int], Pixels], count: int, *, period: int, seed: int, jobs: int | None
    ) -> "ClosedForm":
        filters, spreads = fit_filters(map(load, range(min(count, _FILTER_IMAGES))), seed)
        bare = cls(filters, spreads, period, {})

        def with_contradictions(index: int) -> Floats:
            image = load(index)
            altered = contradictions(image, seed + index) if index < _CONTRADICTED_IMAGES else []
            return np.array([bare.describe(each) for each in (image, *altered)])

        described = map_indices(with_contradictions, count, jobs, "Fitting")
        features = np.array([each[0] for each in described])
        shifts = np.mean([each[1:] - each[0] for each in described[:_CONTRADICTED_IMAGES]], axis=0)
        # Blur, noise and rescaling show in the texture; the periodic groups are left round, for unknown patterns.
        regions = {
            name: Region.fit(features[:, indices], shifts[: None if name == "texture" else 0, indices])
            for name, indices in feature_groups(period).items()
        }
        return cls(filters, spreads, period, regions)

    @cached_property
    def _unit_filters(self) -> NDArray[np.float32]:
        return (self.filters / self.spreads[:, None, None]).astype(np.float32)

    def describe(self, image: Pixels) -> Floats:
        return describe(image, self._unit_filters, self.period)

    def surprises(self, features: Floats) -> Floats:
        """One column for each of `regions`."""
        groups = feature_groups(self.period)
        return np.column_stack([region.surprise(features[:, groups[name]]) for name, region in self.regions.items()])

    def measures(self, features: Floats) -> Floats:
        """Each image's score and its amount of fine detail, (n, 2)."""
        weights = [WEIGHTS[name] for name in self.regions]
        return np.column_stack([(self.surprises(features) * weights).sum(axis=1), detail(features)])

    def reasons(self, features: Floats) -> list[str]:
        """The contradiction that each image's texture resembles, if that is unusual; else the most unusual group."""
        surprises, texture = self.surprises(features), self.regions["texture"]
        white = texture.whitened(features[:, feature_groups(self.period)["texture"]])
        cosines = white @ texture.directions.T / np.maximum(np.linalg.norm(white, axis=1, keepdims=True), 1e-12)
        groups, kinds = list(self.regions), list(CONTRADICTIONS)
        return [
            f"like {kinds[cosine.argmax()]}"
            if cosine.max() >= _ALIKE and surprise[groups.index("texture")] >= surprise.max() / 2
            else _REASONS[groups[surprise.argmax()]]
            for surprise, cosine in zip(surprises, cosines, strict=True)
        ]

    def arrays(self) -> dict[str, NDArray[Any]]:
        parts = {f"{name}.{key}": array for name, region in self.regions.items() for key, array in vars(region).items()}
        return {"filters": self.filters, "spreads": self.spreads} | parts

    @classmethod
    def restore(cls, arrays: Mapping[str, NDArray[Any]], period: int) -> "ClosedForm":
        """Reshaping checks the sizes, which the compiled loops trust. A detector of version 1 has no floor."""
        regions = {
            name: Region(
                arrays[f"{name}.mean"].reshape(len(indices)),
                arrays[f"{name}.whitening"].reshape(len(indices), len(indices)),
                arrays[f"{name}.directions"].reshape(len(CONTRADICTIONS) * (name == "texture"), len(indices)),
                arrays[f"{name}.level"].reshape(2),
            )
            for name, indices in feature_groups(period).items()
            if name != "floor" or "floor.mean" in arrays
        }
        return cls(arrays["filters"].reshape(3, 5, 5), arrays["spreads"].reshape(3), period, regions)
