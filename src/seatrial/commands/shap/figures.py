"""The pictures of an audit."""

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.models.shap import Audit, Stability


def of_stability(stability: Stability) -> list[Figure]:
    return [_flips(stability), _against_chance(stability)]


def of_audit(found: Audit, features: list[str], goal: float) -> list[Figure]:
    figures = [_least_stable_row(found, features), *of_stability(found.stability), _by_confidence(found)]
    if len(found.sizes) > 1:
        figures.append(_by_size(found, goal))
    if len(found.backgrounds):
        figures.append(_by_background(found))
    return figures


def _least_stable_row(found: Audit, features: list[str]) -> Figure:
    row = int(found.by_row["top_k_jaccard"].argmin())
    sizes = np.abs(found.values[0, :, row])
    shown = np.argsort(-sizes.mean(axis=0), kind="stable")[: min(found.stability.k + 4, 15)]
    names, (low, high) = [features[place] for place in shown], np.quantile(sizes[:, shown], [0.025, 0.975], axis=0)
    series = [Series.of("reruns", names, sizes[:, shown].mean(axis=0), low=low, high=high)]
    if found.settled is not None:
        value, margin = np.abs(found.settled.values[row, shown]), found.settled.margin[row, shown]
        series.append(Series.of("settled", names, value, low=np.maximum(0, value - margin), high=value + margin))
    return Figure(
        kind="bar",
        title=f"Row {found.by_row.index[row]}, the least stable",
        series=series,
        y_label="size of the SHAP value",
        caption="Whiskers hold 95% of reruns, or the settled interval. Features whose whiskers overlap trade places.",
        raw=True,
    )


def _flips(stability: Stability) -> Figure:
    features = stability.features.nlargest(8, "in_top_k")
    names = features["feature"].astype(str)
    return Figure(
        kind="bar",
        title=f"Who is in the top {stability.k}",
        series=[
            Series.of("named by a run", names, features["in_top_k"]),
            Series.of("named by just one of two runs", names, features["flips"]),
        ],
        y_label="share of rows",
        caption="Where the second bar nears the first, the feature is named by luck.",
    )


def _against_chance(stability: Stability) -> Figure:
    names, table = ["size (l2)", "top set (Jaccard)", "ranking (RBO)"], stability.chance
    ratio = table["measured"] / table["chance_low"].where(table["chance_low"] > 0)
    labels = {"reruns": "another explainer seed", "models": "another model"}
    return Figure(
        kind="bar",
        title="Disagreement beside chance",
        series=[
            Series.of(labels[between], names, part) for between, part in ratio.groupby(table["between"], sort=False)
        ],
        guides=[Guide(axis="y", value=1, label="chance")],
        y_label="distance, as a share of the lowest chance level",
        caption="A distance in size can be tiny while the top set and the ranking move.",
    )


def _by_confidence(found: Audit) -> Figure:
    along = "confidence" if "confidence" in found.by_row else "output"
    return Figure(
        kind="scatter",
        title=f"Changes by the model's {along}",
        series=[Series.of("", found.by_row[along], found.by_row["top_k_changed"])],
        x_label=along,
        y_label=f"pairs whose top {found.stability.k} differ",
        caption="Each point is a row. A sure prediction need not have sure reasons.",
    )


def _by_size(found: Audit, goal: float) -> Figure:
    sizes = found.sizes
    return Figure(
        kind="line",
        title="What a larger background buys",
        series=[
            Series.of("Jaccard of two runs", sizes["size"], sizes["top_k_jaccard"]),
            Series.of(f"right top {found.stability.k}", sizes["size"], sizes["right_top_k"]),
        ],
        guides=[Guide(axis="y", value=goal, label="goal")],
        x_label="random background rows",
        x_scale="log",
        caption="For the first model. The time that shap takes grows in step with the background.",
    )


def _by_background(found: Audit) -> Figure:
    table = found.backgrounds.sort_values("estimand_gap")
    return Figure(
        kind="bar",
        title="Steady, and right?",
        series=[
            Series.of(f"pairs whose top {found.stability.k} differ", table["background"], table["top_k_changed"]),
            Series.of("estimand gap", table["background"], table["estimand_gap"]),
        ],
        caption="The gap is the relative error against the whole training set. Both bars should be short.",
    )
