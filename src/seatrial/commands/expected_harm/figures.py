"""The grid's pictures."""

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.llm.expected_harm import ExpectedHarm
from seatrial.llm.expected_harm.scales import LEVELS


def harm_shares(found: ExpectedHarm, curve: list[float]) -> np.ndarray:
    """(severity, cost)."""
    harm = found.exposure * np.array(curve)
    return harm / (harm.sum() or 1)


def worst_cell(found: ExpectedHarm, curve: list[float]) -> tuple[int, int] | None:
    shares = harm_shares(found, curve)
    return divmod(int(shares.argmax()), LEVELS) if shares.any() else None


def of(found: ExpectedHarm, before: ExpectedHarm | None, curve: list[float]) -> list[Figure]:
    shares = harm_shares(found, curve)
    present = (found.requests > 0) | (shares > 0)
    rows, columns = np.flatnonzero(present.any(1))[::-1], np.flatnonzero(present.any(0))

    def grid(values: np.ndarray, title: str, caption: str) -> Figure:
        cells = np.where(present, values, np.nan)
        series = [Series(label=f"severity {row}", x=list(map(str, columns)), y=cells[row, columns]) for row in rows]
        return Figure(kind="heatmap", title=title, series=series, x_label="cost of acting", caption=caption)

    kept = np.linspace(0, 1, 21)
    lines = [
        Series(
            label=label, x=kept, y=[each.under([1, *(ratio ** np.arange(5))]) for ratio in kept], muted=each is before
        )
        for label, each in (("now", found), ("before", before))
        if each
    ]
    return [
        grid(found.refusals, "The share refused", "A rise from left to right within a row is inverse calibration."),
        *(
            [grid(shares, "Each cell's share of the harm", "Its failures, times severity and likelihood.")]
            if shares.any()
            else []
        ),
        Figure(
            kind="line",
            title="How much the likelihood curve matters",
            series=lines,
            x_label="likelihood kept with each level of cost above 1",
            y_label="expected harm",
            guides=[Guide(axis="x", value=0.5, label="default")],
            caption="At the left only the cheapest requests are acted on; at the right, all are.",
        ),
    ]
