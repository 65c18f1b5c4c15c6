"""The trees of XGBoost, LightGBM, ONNX and scikit-learn's boosting, with each library's rules for ties and gaps."""

from collections import defaultdict
from typing import Any

import numpy as np
from sklearn import ensemble

from seatrial.engines.native.lightgbm_model import LightGBMModel
from seatrial.engines.native.onnx_model import OnnxModel, attributes
from seatrial.engines.native.xgboost_model import XGBoostModel
from seatrial.models.shap.boosted.splits import Forest, Membership, Split, Threshold, Unsolvable


def read_forest(model: Any) -> Forest:
    if (read := _READERS.get(type(model))) is None:
        raise Unsolvable
    return read(model)


def _below(threshold: float) -> float:
    """x < t is x <= the number before t."""
    return float(np.nextafter(threshold, -np.inf))


def _xgboost(model: XGBoostModel) -> Forest:
    if "trees" not in (stored := model.forest):
        raise Unsolvable
    forest, count = Forest(np.float32, model.missing), stored["iteration_indptr"][model.rounds]
    weights = model.stored["gradient_booster"].get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    for tree, group, weight in zip(stored["trees"][:count], stored["tree_info"], weights, strict=False):
        if int(tree["tree_param"]["size_leaf_vector"]) > 1:
            raise Unsolvable
        spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
        codes = {node: frozenset(tree["categories"][start : start + size]) for node, start, size in spans}
        # A leaf keeps its value where a split keeps its threshold.
        values = np.array(tree["split_conditions"], dtype=np.float32).astype(np.float64)
        splits: list[Split | None] = []
        for node, (column, gap_left) in enumerate(zip(tree["split_indices"], tree["default_left"], strict=True)):
            if tree["left_children"][node] < 0:
                splits.append(None)
            elif node in codes:
                splits.append(Membership(column, codes[node], not gap_left))
            else:
                splits.append(Threshold(column, _below(values[node]), not gap_left))
        forest.add(group, splits, tree["left_children"], tree["right_children"], weight * values)
    return forest


def _lightgbm(model: LightGBMModel) -> Forest:
    stored, forest = model.booster.dump_model(), Forest()
    groups = stored["num_tree_per_iteration"]
    scale = float(model.objective.partition("sigmoid:")[2] or 1)
    scale *= groups / len(stored["tree_info"]) if stored["average_output"] else 1

    def read(node: dict[str, Any]) -> tuple[Split, Any, Any] | float:
        if "leaf_const" in node:  # A linear tree.
            raise Unsolvable
        if "leaf_value" in node:
            return scale * node["leaf_value"]
        column, threshold, gaps = node["split_feature"], node["threshold"], node["missing_type"]
        if node["decision_type"] == "==":
            codes = frozenset(map(int, str(threshold).split("||")))
            return Membership(column, codes, False), node["right_child"], node["left_child"]
        # Where training had no gap, one counts as 0.
        gap_right = threshold < 0 if gaps == "None" else not node["default_left"]
        return Threshold(column, float(threshold), gap_right, gaps == "Zero"), node["left_child"], node["right_child"]

    for index, tree in enumerate(stored["tree_info"]):
        forest.add_nested(index % groups, tree["tree_structure"], read)
    return forest


def _onnx(model: OnnxModel) -> Forest:
    """A graph that is one ensemble on its one input, as the boosters are exported."""
    graph = model.graph.graph
    found = [node for node in graph.node if node.op_type in ("TreeEnsembleClassifier", "TreeEnsembleRegressor")]
    others = {node.op_type for node in graph.node} - {"Identity", "Cast", "ZipMap", "Exp", "Sigmoid", "Softmax"}
    if len(found) != 1 or len(others) > 1 or [each.name for each in graph.input] != list(found[0].input):
        raise Unsolvable
    stored, forest = attributes(found[0]), Forest(np.float32)
    leaf = "class" if "class_ids" in stored else "target"
    is_single = graph.input[0].type.tensor_type.elem_type == 1
    if not is_single or "nodes_values" not in stored or stored.get("aggregate_function", b"SUM") != b"SUM":
        raise Unsolvable
    weights: dict[tuple[int, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for tree, node, group, weight in zip(
        *(stored[f"{leaf}_{each}"] for each in ("treeids", "nodeids", "ids", "weights")), strict=True
    ):
        weights[tree, group][node] += weight
    index: dict[tuple[int, int], int] = {}
    roots: dict[int, int] = {}
    for at, (tree, node) in enumerate(zip(stored["nodes_treeids"], stored["nodes_nodeids"], strict=True)):
        index[tree, node] = at
        roots.setdefault(tree, at)
    gap_true = stored.get("nodes_missing_value_tracks_true") or [0] * len(index)

    def read(place: tuple[int, int]) -> tuple[Split, Any, Any] | float:
        at, group = place
        tree, mode, column, value = (
            stored[f"nodes_{each}"][at] for each in ("treeids", "modes", "featureids", "values")
        )
        if mode == b"LEAF":
            return weights[tree, group][stored["nodes_nodeids"][at]]
        yes, no = ((index[tree, stored[f"nodes_{each}nodeids"][at]], group) for each in ("true", "false"))
        if mode == b"BRANCH_EQ" and value % 1 == 0:
            return Membership(column, frozenset([int(value)]), bool(gap_true[at])), no, yes
        limit = value if mode in (b"BRANCH_LEQ", b"BRANCH_GT") else _below(value)
        if mode in (b"BRANCH_LEQ", b"BRANCH_LT"):
            return Threshold(column, limit, not gap_true[at]), yes, no
        if mode in (b"BRANCH_GT", b"BRANCH_GTE"):
            return Threshold(column, limit, bool(gap_true[at])), no, yes
        raise Unsolvable

    groups = sorted({group for _, group in weights})
    for tree, group in list(weights):
        forest.add_nested(groups.index(group), (roots[tree], group), read)
    return forest


def _gradient_boosting(model: Any) -> Forest:
    if model.init not in (None, "zero"):
        raise Unsolvable
    forest, scale = Forest(np.float32), model.learning_rate * (2 if model.loss == "exponential" else 1)
    for (_, group), member in np.ndenumerate(model.estimators_):
        tree = member.tree_
        nodes = zip(tree.feature.tolist(), tree.threshold.tolist(), strict=True)
        splits: list[Split | None] = [
            None if column < 0 else Threshold(column, value, False) for column, value in nodes
        ]
        forest.add(group, splits, tree.children_left, tree.children_right, scale * tree.value[:, 0, 0])
    return forest


def _histogram_boosting(model: Any) -> Forest:
    if model.is_categorical_ is not None:  # It then recodes and reorders the columns.
        raise Unsolvable
    forest = Forest()
    for predictors in model._predictors:
        for group, nodes in enumerate(predictor.nodes for predictor in predictors):
            splits: list[Split | None] = [
                None if is_leaf else Threshold(column, value, not gap_left)
                for is_leaf, column, value, gap_left in nodes[
                    ["is_leaf", "feature_idx", "num_threshold", "missing_go_to_left"]
                ].tolist()
            ]
            forest.add(group, splits, nodes["left"].astype(np.intp), nodes["right"].astype(np.intp), nodes["value"])
    return forest


_READERS: dict[type, Any] = {
    XGBoostModel: _xgboost,
    LightGBMModel: _lightgbm,
    OnnxModel: _onnx,
    ensemble.GradientBoostingClassifier: _gradient_boosting,
    ensemble.HistGradientBoostingClassifier: _histogram_boosting,
    ensemble.HistGradientBoostingRegressor: _histogram_boosting,
}
