"""A model's shares, or their change between two versions, as a result."""

import numpy as np
import pandas as pd

from seatrial.core.arguments import as_code
from seatrial.core.estimate import SHARE, SHARE_CHANGE
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.models.shap.change import ReasonChange, top_set
from seatrial.models.shap.meanings import METRICS, TABLES
from seatrial.models.shap.shares import FeatureShares, row_shares

_MOST_BARS = 12


def of_shares(shares: FeatureShares) -> Result:
    leaders = [f"{name} ({each.value:.0%})" for name, each in list(shares.shares.items())[:3] if each.value]
    estimates, names = list(shares.shares.values()), list(shares.shares)
    table = Table.of(
        feature=names,
        share=[each.value for each in estimates],
        low=[each.low for each in estimates],
        high=[each.high for each in estimates],
        mean_size=shares.values[names].abs().mean(),
    )
    figure = Figure(
        kind="bar",
        title="What the model leans on",
        series=[Series.of_estimates("", names[:_MOST_BARS], estimates[:_MOST_BARS])],
        y_label="share of a row's attribution",
        caption=f"The mean over {len(shares.values):,} rows, with 95% intervals.",
    )
    return Result(
        headline=f"The model leans most on {', '.join(leaders)}." if leaders else "No feature moves the model.",
        metrics=_share_metrics(shares),
        tables={"shares": table.shared()} | _unseen(shares.unseen),
        figures=[figure],
    ).described(METRICS, TABLES)


def of_change(change: ReasonChange) -> Result:
    metrics = {
        "largest_gain": Metric.of(change.largest_gain, better="lower").model_copy(update={"subject": change.gainer}),
        "reasons_changed": Metric.of(change.reasons_changed, better="lower"),
        "rerun_changed": Metric.of(change.rerun_changed, better="lower"),
        "share_moved": Metric.of(change.share_moved, better="lower"),
    }
    gains = {f"gain.{name}": Metric.of(each, better="lower", range=SHARE_CHANGE) for name, each in change.gains.items()}
    features = _by_feature(change)
    rows = change.by_row.set_axis(change.by_row.index.to_flat_index())
    rows = rows.sort_values("share_moved", ascending=False, kind="stable").reset_index(names="row")
    unseen = pd.concat([change.new.unseen.assign(version="new"), change.old.unseen.assign(version="old")])
    tables = {"changes": Table.of(**dict(features.items())).shared(), "changed_rows": Table.of(**dict(rows.items()))}
    return Result(
        headline=_headline(change),
        metrics=metrics | gains | _share_metrics(change.new),
        tables=tables | _unseen(unseen),
        figures=[_both_shares(change), _gains(change), _entries(features, change.k), _moved(change)],
        remedy=_remedy(change),
    ).described(METRICS, TABLES)


def _share_metrics(shares: FeatureShares) -> dict[str, Metric]:
    parts = pd.DataFrame(row_shares(shares.values.to_numpy()), columns=shares.values.columns)
    return {
        f"share.{name}": Metric.of(each, better="lower", range=SHARE)
        if each.interval == "exact"
        else Metric.of(each, better="lower", items=parts[name].to_dict(), order=shares._order)
        for name, each in shares.shares.items()
    }


def _unseen(unseen: pd.DataFrame) -> dict[str, Table]:
    return {"unseen": Table.of(**dict(unseen.items()))} if len(unseen) else {}


def _by_feature(change: ReasonChange) -> pd.DataFrame:
    values = change.new.values
    is_in, was_in = (top_set(each.values.to_numpy(), change.k) for each in (change.new, change.old))
    is_changed = (change.by_row["verdict"] == "changed").to_numpy()[:, None]
    entered, left = (
        pd.Series((moved & is_changed).mean(axis=0), values.columns) for moved in (is_in & ~was_in, was_in & ~is_in)
    )
    lines = []
    for name, gain in change.gains.items():
        verdict = "rose" if gain.low > 0 else "fell" if gain.high < 0 else "within noise"
        shares = change.old.shares[name].value, change.new.shares[name].value
        lines.append((name, *shares, gain.value, gain.low, gain.high, verdict, entered[name], left[name]))
    columns = ["feature", "old_share", "new_share", "gain", "low", "high", "verdict", "entered_top_k", "left_top_k"]
    return pd.DataFrame(lines, columns=columns)


def _headline(change: ReasonChange) -> str:
    name = next((name for name, gain in change.gains.items() if gain.low > 0), None)
    features = "No feature's share rose beyond noise"
    if name is not None:
        old, new = (each.shares[name].value for each in (change.old, change.new))
        place = list(change.new.shares).index(name) + 1
        features = f"The share of {name} rose from {old:.1%} to {new:.1%}, which makes it reason number {place}"
    reasons = "the top reason" if change.k == 1 else f"the top {change.k} reasons"
    undecided = (change.by_row["verdict"] == "undecided").mean()
    open_rows = f", with {undecided:.0%} undecided" if undecided >= 0.005 else ""
    return (
        f"{features}; {reasons} really changed in {change.reasons_changed.value:.0%} of rows{open_rows} "
        f"(a mere rerun changes {change.rerun_changed.value:.0%})."
    )


def _remedy(change: ReasonChange) -> str | None:
    steps = []
    if change.gains[change.gainer].low > 0:
        steps.append(
            f"If the new version should not lean more on {change.gainer}, train it without that column, and look for "
            "what changed in its data or labels. Training again with another seed shows how far shares move by chance."
        )
    if (change.by_row["verdict"] == "undecided").any():
        steps.append(
            f"To decide more rows, raise {as_code('background_size')}. For boosted trees, set {as_code('output')} to "
            "log-odds, which are quick to solve exactly."
        )
    return " ".join(steps) or None


def _both_shares(change: ReasonChange) -> Figure:
    old, new = change.old.shares, change.new.shares
    names = sorted(new, key=lambda name: -max(new[name].value, old[name].value))[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="What each version leans on",
        series=[
            Series.of_estimates(label, names, [shares[name] for name in names])
            for label, shares in (("new", new), ("old", old))
        ],
        y_label="share of a row's attribution",
        caption="Both were explained on the same rows, so their difference is surer than these whiskers suggest.",
    )


def _gains(change: ReasonChange) -> Figure:
    largest = sorted(change.gains, key=lambda name: -abs(change.gains[name].value))[:_MOST_BARS]
    names = [name for name in change.gains if name in largest]
    return Figure(
        kind="bar",
        title="Change in share",
        series=[Series.of_estimates("", names, [change.gains[name] for name in names])],
        guides=[Guide(axis="y", value=0)],
        y_label="new share less old",
        caption="The whiskers hold for all features at once. One that clears 0 is no accident of rows or backgrounds.",
    )


def _entries(features: pd.DataFrame, k: int) -> Figure:
    shown = features.loc[(features["entered_top_k"] + features["left_top_k"]).nlargest(8).index]
    return Figure(
        kind="bar",
        title=f"Who entered and left the top {k}",
        series=[Series.of(way, shown["feature"], shown[f"{way}_top_k"]) for way in ("entered", "left")],
        y_label="share of rows",
        caption="Only rows whose reasons really changed count. Near ties give two bars of about one length.",
    )


def _moved(change: ReasonChange) -> Figure:
    rows = change.by_row
    edges = np.linspace(0, max(rows["share_moved"].max(), 0.01), 21)
    return Figure(
        kind="histogram",
        title="How far each row's reasons moved",
        series=[
            Series.of(str(verdict), edges, np.histogram(part, edges)[0])
            for verdict, part in rows.groupby("verdict")["share_moved"]
        ],
        x_label="share of the attribution that went to other features",
        y_label="rows",
        caption=f"By whether the top {change.k} changed. A row that changed with a small move was a near tie.",
    )
