"""CatBoost's trees. It splits on statistics (CTRs) of categories, also of several crossed with each other and with
splits of numbers. We work out each statistic for every mix of the categories at hand, from the counts that it stores.
"""

import math
from collections import defaultdict
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.engines.native.catboost_model import CatBoostModel
from seatrial.models.shap.boosted.mixes import MOST_CROSSED
from seatrial.models.shap.boosted.splits import Combination, Crossing, Forest, Membership, Split, Threshold, Unsolvable
from seatrial.models.shap.coding import Flags, Floats, Indices

_MULTIPLIER = np.uint64(0x4906BA494954CB65)
_MOST_CELLS = 200_000_000


def read_catboost(model: CatBoostModel, levels: dict[int, list[str]]) -> Forest:
    """The trees, for rows that hold each category as its index in its column's `levels`."""
    stored, forest = model.dump(levels), Forest(np.float32)
    split_at = cache(_Splits(stored, levels).at)
    scale = stored["scale_and_bias"][0]
    for tree in stored.get("oblivious_trees", ()):
        # The first split gives a leaf's lowest bit, and so is the deepest.
        by_depth = [split_at(each["split_index"]) for each in reversed(tree["splits"] or ())]
        splits = [split for depth, split in enumerate([*by_depth, None]) for _ in range(2**depth)]
        left = 2 * np.arange(len(splits)) + 1
        for group, values in enumerate(np.reshape(tree["leaf_values"], (2 ** len(by_depth), -1)).T):
            forest.add(group, splits, left, left + 1, np.concatenate([np.zeros(len(values) - 1), scale * values]))

    def read(node: dict[str, Any], group: int) -> tuple[Split, Any, Any] | float:
        if "split" in node:
            return split_at(node["split"]["split_index"]), node["left"], node["right"]
        return scale * np.atleast_1d(node["value"])[group]

    for tree in stored.get("trees", ()):
        for group in range(max(len(stored["scale_and_bias"][1]), 1)):
            forest.add_nested(group, tree, partial(read, group=group))
    return forest


class _Splits:
    def __init__(self, stored: dict[str, Any], levels: dict[int, list[str]]) -> None:
        features = stored["features_info"]
        self.counts = stored.get("ctr_data", {})
        self.numbers = {each["feature_index"]: each for each in features.get("float_features", ())}
        categorical = features.get("categorical_features", ())
        self.column = {each["feature_index"]: each["flat_feature_index"] for each in categorical}
        known = {each["value"]: each["hash"] for each in features.get("cat_features_hash") or ()}
        self.hashes = {at: np.array([known[text] for text in texts]).astype(np.int32) for at, texts in levels.items()}
        self.listed: list[tuple[Any, ...]] = [
            *(
                (self._threshold, index, border)
                for index, each in self.numbers.items()
                for border in each["borders"] or ()
            ),
            *(
                (self._one_hot, each["feature_index"], value)
                for each in categorical
                for value in each.get("values", ())
            ),
            *((self._statistic, each, border) for each in features.get("ctrs", ()) for border in each["borders"]),
        ]
        self.crossed: dict[str, tuple[Crossing, NDArray[np.uint64]]] = {}
        self.buckets: dict[str, tuple[Floats, Indices]] = {}
        self.cells = 0

    def at(self, index: int) -> Split:
        make, *arguments = self.listed[index]
        return make(*arguments)

    def _threshold(self, index: int, border: float) -> Threshold:
        feature = self.numbers[index]
        return Threshold(
            feature["flat_feature_index"], float(np.float32(border)), feature["nan_value_treatment"] == "AsTrue"
        )

    def _one_hot(self, index: int, value: int) -> Membership:
        column = self.column[index]
        return _membership(column, self.hashes[column] == np.array(value).astype(np.int32))

    def _statistic(self, ctr: dict[str, Any], border: float) -> Split:
        if (key := str(ctr["elements"])) not in self.crossed:
            self.crossed[key] = self._cross(ctr["elements"])
        crossing, hashes = self.crossed[key]
        self._spend(len(hashes))
        stored = self.counts[ctr["identifier"]]
        if ctr["identifier"] not in self.buckets:
            lines = np.array(stored["hash_map"], dtype=object).reshape(-1, stored["hash_stride"])
            keys = np.array([int(each) for each in lines[:, 0]], dtype=np.uint64)
            keys, first = np.unique(keys, return_index=True)  # Its empty slots share one key.
            # The last line is for cells that training never saw.
            counts = np.vstack([lines[first, 1:], np.zeros(lines.shape[1] - 1)]).astype(np.float64)
            self.buckets[ctr["identifier"]] = counts, pd.Index(keys).get_indexer(hashes)
        counts, bucket = self.buckets[ctr["identifier"]]
        right = (_values(ctr, counts, stored["counter_denominator"]) > np.float32(border))[bucket]
        if len(ctr["elements"]) == 1:
            return _membership(next(iter(crossing.offsets)), right)
        return Combination(crossing, right)

    def _cross(self, elements: list[dict[str, Any]]) -> tuple[Crossing, NDArray[np.uint64]]:
        """The table of these elements' values, and the hash under which CatBoost files each cell."""
        axes: list[tuple[int, Any, Any]] = []
        for element in elements:
            if element["combination_element"] == "float_feature":
                split = self._threshold(element["float_feature_index"], element["border"])
                axes.append((split.column, np.arange(2), partial(_is_above, split)))
                continue
            hashes = self.hashes[column := self.column[element["cat_feature_index"]]]
            if element["combination_element"] == "cat_feature_value":
                axes.append((column, hashes, partial(_looked_up, np.arange(len(hashes)))))
            else:
                axes.append(
                    (column, np.arange(2), partial(_looked_up, hashes == np.array(element["value"]).astype(np.int32)))
                )
        size = math.prod(len(values) for _, values, _ in axes)
        self._spend(16 * size)
        cells, by_column = np.zeros(1, np.uint64), defaultdict(list)
        for column, values, position in axes:
            cells = (_MULTIPLIER * (cells[:, None] + _MULTIPLIER * values.astype(np.int64).view(np.uint64))).ravel()
            by_column[column].append((position, size // len(cells)))
        if len(by_column) > MOST_CROSSED:
            raise Unsolvable
        return Crossing({column: partial(_offset, terms) for column, terms in by_column.items()}), cells

    def _spend(self, cells: int) -> None:
        self.cells += cells
        if self.cells > _MOST_CELLS:
            raise Unsolvable


def _values(ctr: dict[str, Any], counts: Floats, denominator: int) -> NDArray[np.float32]:
    """(hits + prior) / (total + prior), shifted and scaled, in single precision as CatBoost has it."""
    kind, border = ctr["ctr_type"], ctr["target_border_idx"]
    if kind == "Borders":
        hits, total = counts[:, border + 1 :].sum(axis=1), counts.sum(axis=1)
    elif kind == "Buckets":
        hits, total = counts[:, border], counts.sum(axis=1)
    elif kind in ("Counter", "FeatureFreq"):
        hits, total = counts[:, 0], np.full(len(counts), denominator)
    else:
        hits, total = counts.T
    above, below, shift, scale = (
        np.float32(ctr[each]) for each in ("prior_numerator", "prior_denomerator", "shift", "scale")
    )
    return ((hits.astype(np.float32) + above) / (total.astype(np.float32) + below) + shift) * scale


def _membership(column: int, right: Flags) -> Membership:
    return Membership(column, frozenset(np.flatnonzero(right).tolist()), False)


def _is_above(split: Threshold, values: Floats) -> Flags:
    return np.where(np.isnan(values), split.gap_right, values > split.value)


def _looked_up(table: NDArray[Any], levels: Floats) -> NDArray[Any]:
    return table[levels.astype(np.intp)]


def _offset(terms: list[tuple[Any, int]], values: Floats) -> Indices:
    return np.sum([position(values) * stride for position, stride in terms], axis=0)
