"""The pictures of an audit."""

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.models.shap.protocol import Audit
from seatrial.models.shap.stability import Stability


def stability_figures(stability: Stability) -> list[Figure]:
    return [_flips(stability), _against_chance(stability)]


def audit_figures(audit: Audit, goal: float) -> list[Figure]:
    figures = [_least_stable_row(audit), *stability_figures(audit.stability), _by_confidence(audit)]
    if len(audit.sizes) > 1:
        figures.append(_by_size(audit, goal))
    if len(audit.backgrounds):
        figures.append(_by_background(audit))
    return figures


def _least_stable_row(audit: Audit) -> Figure:
    row = int(audit.by_row["top_k_jaccard"].argmin())
    sizes = np.abs(audit.values[0, :, row])
    shown = np.argsort(-sizes.mean(axis=0), kind="stable")[: min(audit.stability.k + 4, 15)]
    names, (low, high) = (
        [audit._features[index] for index in shown],
        np.quantile(sizes[:, shown], [0.025, 0.975], axis=0),
    )
    series = [Series.of("reruns", names, sizes[:, shown].mean(axis=0), low=low, high=high)]
    if audit.settled is not None:
        value, margin = np.abs(audit.settled.values[row, shown]), audit.settled.margin[row, shown]
        series.append(Series.of("settled", names, value, low=np.maximum(0, value - margin), high=value + margin))
    return Figure(
        kind="bar",
        title=f"Row {audit.by_row.index[row]}, the least stable",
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


def _by_confidence(audit: Audit) -> Figure:
    along = "confidence" if "confidence" in audit.by_row else "output"
    return Figure(
        kind="scatter",
        title=f"Changes by the model's {along}",
        series=[Series.of("", audit.by_row[along], audit.by_row["top_k_changed"])],
        x_label=along,
        y_label=f"pairs whose top {audit.stability.k} differ",
        caption="Each point is a row. A sure prediction need not have sure reasons.",
    )


def _by_size(audit: Audit, goal: float) -> Figure:
    sizes = audit.sizes
    return Figure(
        kind="line",
        title="What a larger background buys",
        series=[
            Series.of("Jaccard of two runs", sizes["size"], sizes["top_k_jaccard"]),
            Series.of(f"right top {audit.stability.k}", sizes["size"], sizes["right_top_k"]),
        ],
        guides=[Guide(axis="y", value=goal, label="goal")],
        x_label="random background rows",
        x_scale="log",
        caption="For the first model. The time that shap takes grows in step with the background.",
    )


def _by_background(audit: Audit) -> Figure:
    table = audit.backgrounds.sort_values("estimand_gap")
    return Figure(
        kind="bar",
        title="Steady, and right?",
        series=[
            Series.of(f"pairs whose top {audit.stability.k} differ", table["background"], table["top_k_changed"]),
            Series.of("estimand gap", table["background"], table["estimand_gap"]),
        ],
        caption="The gap is the relative error against the whole training set. Both bars should be short.",
    )
