"""What "distance" means: the norm that ranks neighbours, and the term that each row adds to the sum."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError, clipped
from seatrial.core.points import unit_rows

Lengths = NDArray[np.float64]
Rows = NDArray[np.intp]
TINY = 1e-140


@dataclass(frozen=True, slots=True)
class Norm:
    p: float
    angular: bool = False
    squared: bool = False

    @classmethod
    def named(cls, name: str, squared: bool = False) -> "Norm":
        folded = str(name).lower()
        folded = {"manhattan": "l1", "euclidean": "l2"}.get(folded, folded)
        if folded == "angular":
            return cls(2.0, True, squared)
        spelt = re.fullmatch(r"l(\d(\.\d+)?)", folded)
        if not spelt or not 1 <= float(spelt[1]) <= 2:
            advice = 'Choose "l1", "l2", one between them such as "l1.5", or "angular" (which ranks as cosine does).'
            raise InputError(f'unknown metric "{clipped(str(name))}".\n{advice}')
        return cls(float(spelt[1]), False, squared)

    @property
    def name(self) -> str:
        return "angular" if self.angular else f"l{self.p:g}"

    def prepared(self, points: FloatArray, name: str, first_row: int = 0) -> FloatArray:
        """The rows as they are searched: at unit length for angles, since chords rank as angles do."""
        if not self.angular:
            if float(np.abs(points[0]).max()) < TINY and 0 < float(max(points.max(), -points.min())) < TINY:
                raise InputError(
                    f"{name}, row {first_row} and on: all values are under {TINY}, so their distances would round "
                    "to 0.\nScale both sets up."
                )
            return np.ascontiguousarray(points)
        return unit_rows(points, name, first_row)

    def terms(self, lengths: Lengths) -> Lengths:
        """Turn lengths, in place, into what their rows add to the sum. It keeps their order, so bounds stay bounds."""
        if self.angular:
            np.minimum(lengths, 2.0, out=lengths)
            lengths /= 2
            np.arcsin(lengths, out=lengths)
            lengths *= 2
        if self.squared:
            lengths *= lengths
        return lengths


def lengths_between(first: FloatArray, second: FloatArray, p: float) -> Lengths:
    """The distance of each row of `first` from the same row of `second`, from differences in float64."""
    gaps = np.subtract(first, second, dtype=np.float64)
    if p == 2:
        return np.sqrt(np.vecdot(gaps, gaps))
    np.abs(gaps, out=gaps)
    if p == 1:
        return gaps.sum(axis=1)
    if p == 1.5:
        return np.einsum("ij,ij->i", gaps, np.sqrt(gaps)) ** (1 / p)
    return np.power(gaps, p, out=gaps).sum(axis=1) ** (1 / p)


def read_only(rows: FloatArray) -> FloatArray:
    """A view for the kernels. Mapped files are read-only, and numba would compile once more for them."""
    rows = rows.view(np.ndarray)
    rows.flags.writeable = False
    return rows
