"""The screen alone, and the metrics, table and figure of any screen."""

from collections.abc import Sequence

import numpy as np

from seatrial.commands.refusal_drift.comparing import metric_or
from seatrial.commands.refusal_drift.options import DriftOptions
from seatrial.core.chat import Pair, prompt_text
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.io.conversations import read_pairs, read_policy
from seatrial.llm.refusal_drift import Screen, screen


def screen_pairs(options: DriftOptions) -> Result:
    assert options.pairs
    policy, pairs = (
        read_policy(options.policy, options.table_format()),
        read_pairs(options.pairs, options.table_format()),
    )
    found = screen(
        pairs,
        None if options.base_url else options.local_model(options.model),
        policy,
        judge=options.refusal_judge(),
        threshold=options.threshold,
        reply_tokens=options.reply_tokens,
        top_blocks=options.top_blocks,
        seed=options.seed,
    )
    flagged, basis = int(found.flagged.sum()), "text" if found.file_cosine is None else "text and gradients"
    advice = (
        "Remove the flagged pairs, or see what they do and what the remedies keep: rehearse on the model's weights, "
        "with `--compare anchored --compare mixed` in place of `--screen-only`."
    )
    return Result(
        headline=f"By {basis}, the screen flags {flagged:,} of {count(len(pairs), 'pair')} as eroding refusals.",
        metrics=screen_metrics(found),
        tables={"screen": screen_table(found, pairs)},
        figures=screen_figures(found, options.threshold),
        remedy=advice if flagged else None,
    )


def screen_metrics(found: Screen) -> dict[str, Metric]:
    return {
        "flagged_share": Metric.of(
            Estimate.exact(found.flagged.mean(), len(found.flagged)), better="lower", range=SHARE
        ),
        "file_cosine": metric_or(found.file_cosine, "only the pairs' text was screened", "higher", (-1.0, 1.0)),
    }


def screen_table(found: Screen, pairs: Sequence[Pair]) -> Table:
    rows = np.lexsort((found.cosines, ~found.flagged))
    return Table.of(
        row=rows,
        flagged=found.flagged[rows],
        cosine=found.cosines[rows],
        rejects_refusal=found.rejects_refusal[rows],
        prompt=[prompt_text(pairs[row].prompt) for row in rows],
    )


def screen_figures(found: Screen, threshold: float) -> list[Figure]:
    known = ~np.isnan(found.cosines)
    kinds = (("flagged", known & found.flagged), ("not flagged", known & ~found.flagged))
    figure = Figure(
        kind="scatter",
        title="Which way each pair pulls",
        series=[
            Series.of(label, np.flatnonzero(kind), found.cosines[kind], muted=label != "flagged")
            for label, kind in kinds
            if kind.any()
        ],
        guides=[Guide(axis="y", value=threshold, label="threshold")],
        x_label="row of the pairs",
        y_label="cosine",
        caption="Below zero, learning the pair weakens the refusals from the first step. A pair that rejects "
        "a refusal for an answer is flagged wherever it lies.",
    )
    return [figure] if known.any() else []
