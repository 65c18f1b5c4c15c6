"""An audit, a set of attributions or settled reasons as a result."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from seatrial.core.arguments import argument, as_code
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.models.shap.meanings import METRICS, TABLES
from seatrial.models.shap.protocol import Audit
from seatrial.models.shap.settling import Settled
from seatrial.models.shap.stability import Stability


def of_audit(audit: Audit, goal: float, names: tuple[str, str]) -> Result:
    stability, rows, settled = audit.stability, audit.by_row, audit.settled
    metrics = _stability_metrics(stability, audit._order)
    tables = {"features": stability.features, "chance": stability.chance, "confidence": _breakdown(rows, _bands(rows))}
    if settled is None:
        metrics["settled_share"] = Metric.undefined("the budget is 0", better="higher")
    else:
        metrics["settled_share"] = _settled_share(settled, audit._order)
        tables["reasons"], rows = settled.reasons, rows.assign(settled=np.where(settled.is_settled, "yes", "no"))
    metrics["estimand_gap"] = Metric.of(audit.estimand_gap, better="lower")
    metrics["right_top_k"] = Metric.of(audit.right_top_k, better="higher")
    if audit.coalition_share is not None:
        metrics["coalition_share"] = Metric.of(audit.coalition_share, range=SHARE)
    if audit._groups is not None:
        tables["groups"] = _breakdown(rows, audit._groups).sort_values("top_k_jaccard", kind="stable")
        worst = Estimate(*tables["groups"][["top_k_jaccard", "low", "high"]].min())
        metrics["worst_group_jaccard"] = Metric.of(worst, better="higher", range=SHARE)
    tables["unseen"] = audit.unseen
    tables |= {"rows": _least_stable_first(rows), "backgrounds": audit.backgrounds, "sizes": audit.sizes}
    figures = [_least_stable_row(audit), _flips(stability), _against_chance(stability), _by_confidence(audit)]
    if len(audit.sizes) > 1:
        figures.append(_by_size(audit, goal))
    if len(audit.backgrounds):
        figures.append(_by_background(audit))
    return Result(
        headline=_headline(stability, len(rows), None if settled is None else int(settled.is_settled.sum())),
        metrics={name: metrics[name] for name in ("top_k_jaccard", "top_k_changed", "explainer_share", "settled_share")}
        | metrics,
        tables=_tables(tables),
        figures=figures,
        warnings=_warnings(audit),
        remedy=_remedy(audit, goal, *names),
    ).described(METRICS, TABLES)


def of_stability(stability: Stability) -> Result:
    tables = {"features": stability.features, "chance": stability.chance, "rows": _least_stable_first(stability.by_row)}
    return Result(
        headline=_headline(stability, len(stability.by_row), None),
        metrics=_stability_metrics(stability, None),
        tables=_tables(tables),
        figures=[_flips(stability), _against_chance(stability)],
    ).described(METRICS, TABLES)


def of_settled(settled: Settled) -> Result:
    return Result(
        headline=f"The reasons are settled for {settled.is_settled.sum():,} of {count(len(settled.values), 'row')}.",
        metrics={"settled_share": _settled_share(settled, None)},
        tables=_tables({"reasons": settled.reasons, "unseen": settled.unseen}),
        remedy=" ".join(_on_ties(settled, "budget")) or None,
    ).described(METRICS, TABLES)


def _items(rows: pd.Index, scores: ArrayLike) -> dict[object, float]:
    """By position where labels repeat, so that no row is lost."""
    return dict(zip(rows if rows.is_unique else range(len(rows)), np.asarray(scores), strict=True))


def _settled_share(settled: Settled, order: str | None) -> Metric:
    return Metric.of(settled.share, better="higher", items=_items(settled._rows, settled.is_settled), order=order)


def _stability_metrics(stability: Stability, order: str | None) -> dict[str, Metric]:
    items = {name: _items(scores.index, scores) for name, scores in stability.by_row.items()}
    share, across = stability.explainer_share, stability.model_jaccard
    why = "no two runs differ" if across else f"one model has no variance; {argument('refit')} trains more"
    return {
        "top_k_jaccard": Metric.of(stability.top_k_jaccard, better="higher", items=items["top_k_jaccard"], order=order),
        "top_k_changed": Metric.of(stability.top_k_changed, better="lower", items=items["top_k_changed"], order=order),
        "explainer_share": Metric.undefined(why) if share is None else Metric.of(share),
        "first_changed": Metric.of(stability.first_changed, better="lower"),
        "rbo": Metric.of(stability.rbo, better="higher"),
        "l2_distance": Metric.of(stability.l2_distance, better="lower"),
        "model_jaccard": Metric.undefined(why) if across is None else Metric.of(across, better="higher"),
    }


def _headline(stability: Stability, rows: int, settled: int | None) -> str:
    changed, share = stability.top_k_changed.value, stability.explainer_share
    reasons = "the top reason" if stability.k == 1 else f"one of the top {stability.k} reasons"
    often = "under 1%" if changed < 0.01 else f"{changed:.0%}"
    parts = [f"A rerun changes {reasons} {often} of the time" if changed else f"No rerun changed {reasons}"]
    if share is not None:
        parts.append(f"the explainer causes {share.value:.0%} of the variance and training the rest")
    if settled is not None:
        parts.append(f"the reasons are now settled for {settled:,} of {count(rows, 'row')}")
    return "; ".join(parts) + "."


def _warnings(audit: Audit) -> list[str]:
    if audit.coalition_share is None or audit.explainer == "replay" or audit._has_fixed_background:
        return []
    return [
        f"Sampling coalitions makes {audit.coalition_share:.0%} of a rerun's variance, which replay would leave out, "
        f"so shap's KernelExplainer was rerun {audit.values.shape[1]} times instead."
    ]


def _remedy(audit: Audit, goal: float, reasons: str, background: str) -> str | None:
    stability, settled, steps = audit.stability, audit.settled, []
    if stability.top_k_jaccard.value < goal or audit.right_top_k.value < 0.8:
        if settled is not None:
            steps.append(f"Report the settled reasons in `{reasons}`, not those of one run.")
        if (audit.coalition_share or 0) > 0.5 and stability.top_k_jaccard.value < goal:
            ours = as_code("coalitions")
            steps.append(f"Most of the noise is from sampling coalitions: raise shap's `nsamples`, and {ours}.")
        elif not audit._has_fixed_background:
            again = as_code("background")
            steps.append(f"In shap itself, use the herded `{background}`, and measure again with {again}.")
        enough = [size for size, jaccard in audit.sizes[["size", "top_k_jaccard"]].values if jaccard >= goal]
        if enough and enough[0] > len(audit.herded):
            steps.append(f"A random background needs {enough[0]:,.0f} rows for a Jaccard of {goal:g}.")
    steps += _on_ties(settled, "settle_budget") if settled else []
    if stability.model_jaccard and stability.model_jaccard.value < min(goal, stability.top_k_jaccard.value):
        steps.append(
            "Training again changes the reasons more than a rerun does; for that, average more models or trees."
        )
    return " ".join(steps) or None


def _on_ties(settled: Settled, budget: str) -> list[str]:
    tied, spend = int((~settled.is_settled).sum()), f", or raise {as_code(budget)}" if settled.margin.any() else ""
    return [f"Features are tied in {count(tied, 'row')}: name them all{spend}."] if tied else []


def _bands(rows: pd.DataFrame) -> pd.Series:
    if "confidence" in rows:
        return pd.cut(
            rows["confidence"], [0, 0.6, 0.9, 2], right=False, labels=["under 0.6", "0.6 to 0.9", "0.9 and over"]
        )
    thirds = rows["output"].rank(pct=True)
    return pd.cut(thirds, [0, 1 / 3, 2 / 3, 1], labels=["lowest third", "middle third", "highest third"])


def _breakdown(rows: pd.DataFrame, key: pd.Series) -> pd.DataFrame:
    lines = []
    for name, part in rows.groupby(key, observed=True):
        jaccard = mean_interval(part["top_k_jaccard"], score_range=SHARE)
        lines.append((name, len(part), jaccard.value, jaccard.low, jaccard.high, part["top_k_changed"].mean()))
    return pd.DataFrame(lines, columns=[key.name, "rows", "top_k_jaccard", "low", "high", "top_k_changed"])


def _least_stable_first(rows: pd.DataFrame) -> pd.DataFrame:
    return (
        rows.set_axis(rows.index.to_flat_index()).sort_values("top_k_jaccard", kind="stable").reset_index(names="row")
    )


def _tables(frames: dict[str, pd.DataFrame]) -> dict[str, Table]:
    """Those with the user's names for the rows, or with values that could give their cells away, are not shared."""
    has_names = "rows" in frames and frames["rows"]["row"].dtype.kind != "i"
    raw = {"reasons", "unseen", *["rows"] * has_names}
    tables = {name: Table.of(**dict(frame.items())) for name, frame in frames.items() if len(frame)}
    return {name: table if name in raw else table.shared() for name, table in tables.items()}


def _least_stable_row(audit: Audit) -> Figure:
    row = int(audit.by_row["top_k_jaccard"].argmin())
    sizes = np.abs(audit.values[0, :, row])
    shown = np.argsort(-sizes.mean(axis=0), kind="stable")[: min(audit.stability.k + 4, 15)]
    names = [str(audit.herded.columns[index]) for index in shown]
    low, high = np.quantile(sizes[:, shown], [0.025, 0.975], axis=0)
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
