"""An audit as the command's result."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from seatrial.commands.shap import figures
from seatrial.commands.shap.inputs import read_attributions, read_inputs
from seatrial.commands.shap.options import ShapOptions
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.formats import SHAP_BACKGROUND
from seatrial.core.intervals import mean_interval
from seatrial.core.order import order_digest
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.models.shap import Audit, Stability, audit, audit_attributions

_PASSED_ON = {
    *("rows", "k", "models", "seeds", "refit", "task", "explain_class", "background_size", "compare_backgrounds"),
    *("explainer", "coalitions", "settle_budget", "seed", "jobs"),
}


def of_model(options: ShapOptions) -> Result:
    given = read_inputs(options)
    settings = options.model_dump(include=_PASSED_ON)
    found = audit(given.model, given.data, given.target, explain=given.explain, background=given.background, **settings)
    stability, rows, settled = found.stability, found.by_row, found.settled
    explained = (given.data if given.explain is None else given.explain).loc[rows.index]
    order = order_digest(pd.util.hash_pandas_object(explained).to_numpy())
    metrics = _stability_metrics(stability, rows.index, len(found.models), order)
    tables = {"features": stability.features, "chance": stability.chance, "confidence": _breakdown(rows, _bands(rows))}
    if settled is None:
        metrics["settled_share"] = Metric.undefined("the budget is 0", better="higher")
    else:
        items = dict(zip(rows.index, settled.is_settled, strict=True))
        metrics["settled_share"] = Metric.of(settled.share, better="higher", items=items, order=order)
        tables["reasons"], rows = settled.reasons, rows.assign(settled=np.where(settled.is_settled, "yes", "no"))
    metrics["estimand_gap"] = Metric.of(found.estimand_gap, better="lower")
    metrics["right_top_k"] = Metric.of(found.right_top_k, better="higher")
    if found.coalition_share is not None:
        metrics["coalition_share"] = Metric.of(found.coalition_share, range=SHARE)
    if given.groups is not None:
        groups = pd.Series(given.groups[rows.index], rows.index, name="group").fillna("(empty)")
        tables["groups"] = _breakdown(rows, groups).sort_values("top_k_jaccard", kind="stable")
        worst = Estimate(*tables["groups"][["top_k_jaccard", "low", "high"]].min())
        metrics["worst_group_jaccard"] = Metric.of(worst, better="higher", range=SHARE)
    tables["unseen"] = found.unseen
    tables |= {"rows": _least_stable_first(rows), "backgrounds": found.backgrounds, "sizes": found.sizes}
    fixed = not isinstance(given.background, str)
    return Result(
        headline=_headline(stability, len(rows), None if settled is None else int(settled.is_settled.sum())),
        metrics={name: metrics[name] for name in ("top_k_jaccard", "top_k_changed", "explainer_share", "settled_share")}
        | metrics,
        tables={name: _table(frame, raw=name in ("reasons", "unseen")) for name, frame in tables.items() if len(frame)},
        figures=figures.of_audit(found, list(given.data.columns), options.goal),
        warnings=_warnings(found, fixed=fixed),
        remedy=_remedy(found, options.goal, fixed=fixed),
        artifacts={"background": Artifact("background.parquet", lambda path: _write_background(found.herded, path))},
    )


def of_attributions(options: ShapOptions) -> Result:
    values, rows, features = read_attributions(options)
    stability = audit_attributions(values, k=options.k, features=features, seed=options.seed)
    by_row = _least_stable_first(stability.by_row.set_axis(rows))
    return Result(
        headline=_headline(stability, len(rows), None),
        metrics=_stability_metrics(stability, rows, len(values) if values.ndim == 4 else 1),
        tables={
            "features": _table(stability.features),
            "chance": _table(stability.chance),
            "rows": _table(by_row, raw=True),
        },
        figures=figures.of_stability(stability),
    )


def _stability_metrics(stability: Stability, rows: Any, models: int, order: str | None = None) -> dict[str, Metric]:
    def items(name: str) -> dict[Any, float]:
        return dict(zip(rows, stability.by_row[name], strict=True))

    share, across = stability.explainer_share, stability.model_jaccard
    why = "no two runs differ" if models > 1 else "one model has no variance; --refit trains more"
    return {
        "top_k_jaccard": Metric.of(stability.top_k_jaccard, better="higher", items=items("top_k_jaccard"), order=order),
        "top_k_changed": Metric.of(stability.top_k_changed, better="lower", items=items("top_k_changed"), order=order),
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


def _warnings(found: Audit, *, fixed: bool) -> list[str]:
    if found.coalition_share is None or found.explainer == "replay" or fixed:
        return []
    return [
        f"Sampling coalitions makes {found.coalition_share:.0%} of a rerun's variance, which replay would leave out, "
        f"so shap's KernelExplainer was rerun {found.values.shape[1]} times instead."
    ]


def _remedy(found: Audit, goal: float, *, fixed: bool) -> str | None:
    stability, settled, steps = found.stability, found.settled, []
    if stability.top_k_jaccard.value < goal or found.right_top_k.value < 0.8:
        if settled is not None:
            steps.append("Report the settled reasons in `reasons.csv`, not those of one run.")
        if (found.coalition_share or 0) > 0.5 and stability.top_k_jaccard.value < goal:
            steps.append("Most of the noise is from sampling coalitions: raise shap's `nsamples`, and `--coalitions`.")
        elif not fixed:
            steps.append("In shap itself, use the herded `background.parquet`, and measure again with `--background`.")
        enough = [size for size, jaccard in found.sizes[["size", "top_k_jaccard"]].values if jaccard >= goal]
        if enough and enough[0] > len(found.herded):
            steps.append(f"A random background needs {enough[0]:,.0f} rows for a Jaccard of {goal:g}.")
    if settled is not None and (tied := int((~settled.is_settled).sum())):
        spend = ", or raise `--settle-budget`" if settled.margin.any() else ""
        steps.append(f"Features are tied in {count(tied, 'row')}: name them all{spend}.")
    if stability.model_jaccard and stability.model_jaccard.value < min(goal, stability.top_k_jaccard.value):
        steps.append(
            "Training again changes the reasons more than a rerun does; for that, average more models or trees."
        )
    return " ".join(steps) or None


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
    return rows.sort_values("top_k_jaccard", kind="stable").reset_index(names="row")


def _table(frame: pd.DataFrame, *, raw: bool = False) -> Table:
    """`raw`: it holds the user's names for the rows, or values from which their cells could be worked out."""
    table = Table.of(**dict(frame.items()))
    return table if raw else table.shared()


def _write_background(rows: pd.DataFrame, path: Path) -> None:
    """Parquet keeps each value and type as it is, which a CSV made safe for spreadsheets would not."""
    stamped = rows.copy()
    stamped.attrs["format"] = SHAP_BACKGROUND
    stamped.to_parquet(path, index=False)
