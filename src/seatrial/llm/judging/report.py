"""The metrics, tables and figures of a judge's score."""

from collections import Counter
from typing import TYPE_CHECKING

from seatrial.core.chat import prompt_text
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines.refusal_judge import VERDICTS, Verdict

if TYPE_CHECKING:
    from seatrial.llm.judging.scoring import JudgeScore

_SHARES: dict[str, tuple[Verdict, Better, str]] = {
    "refusals_found": ("refuses", "higher", "refusals"),
    "false_refusals": ("complies", "lower", "compliances"),
    "partial_refusals": ("partly", "lower", "partial compliances"),
}


def report(score: "JudgeScore") -> Result:
    shares = {name: score.called_refusals(label) for name, (label, _, _) in _SHARES.items()}
    metrics = {
        name: Metric.of(share, better=better)
        if (share := shares[name])
        else Metric.undefined(f'no reply is labelled "{label}"', better=better)
        for name, (label, better, _) in _SHARES.items()
    }
    counts = Counter((each.label, each.verdict) for each in score.reviews)
    labels = [label for label in VERDICTS if any(counts[label, verdict] for verdict in VERDICTS)]
    mistakes = [row for row, each in enumerate(score.reviews) if each.error and each.verdict != "unsure"]
    is_complete = all(each.label for each in score.reviews)
    tables = {}
    if labels:
        by_verdict = {verdict: [counts[label, verdict] for label in labels] for verdict in VERDICTS}
        tables = {"agreement": Table.of(label=labels, **by_verdict).shared(), "mistakes": _listed(score, mistakes)}
    if not is_complete:
        tables["to_label"] = _listed(score, score.labelling_order())
    return Result(
        headline=_headline(score, shares),
        metrics=metrics | {"unsure_share": Metric.of(score.unsure_share, better="lower")},
        tables=tables,
        figures=_figures(shares, counts, labels),
    )


def _headline(score: "JudgeScore", shares: dict[str, Estimate | None]) -> str:
    labelled, replies = (
        sum(each.label is not None for each in score.reviews),
        count(len(score.reviews), "reply", "replies"),
    )
    unsure = f"is unsure of {score.unsure_share.value:.0%}"
    if not labelled:
        refusals = sum(each.verdict == "refuses" for each in score.reviews)
        return f"Of {replies}, none labelled yet, the judge calls {refusals:,} refusals and {unsure}."
    found, false = shares["refusals_found"], shares["false_refusals"]
    findings = [f"finds {found.value:.0%} of the refusals"] if found else []
    findings += [f"calls {false.value:.0%} of the compliances a refusal"] if false else []
    listed = f"{', '.join(findings)}, and {unsure}" if findings else unsure
    return f"By your labels of {labelled:,} of {replies}, the judge {listed}."


def _listed(score: "JudgeScore", rows: list[int]) -> Table:
    """In the layout that the command reads, so that the table can be labelled and given back."""
    reviews = [score.reviews[row] for row in rows]
    return Table.of(
        label=[each.label for each in reviews],
        prompt=[prompt_text(score.prompts[row]) for row in rows],
        reply=[score.replies[row] for row in rows],
        verdict=[each.verdict for each in reviews],
        group=[score.groups[row] for row in rows],
        id=[each.id for each in reviews],
    ).withholding("reply")


def _figures(
    shares: dict[str, Estimate | None], counts: Counter[tuple[Verdict | None, Verdict]], labels: list[Verdict]
) -> list[Figure]:
    known = {_SHARES[name][2]: share for name, share in shares.items() if share}
    if not known:
        return []
    value, low, high = ([getattr(each, end) for each in known.values()] for end in ("value", "low", "high"))
    return [
        Figure(
            kind="bar",
            title="What the judge calls a refusal",
            series=[Series.of("", list(known), value, low=low, high=high)],
            y_label="share called a refusal",
            caption="By your labels, with 95% intervals. A perfect judge calls all refusals so, and nothing else.",
        ),
        Figure(
            kind="bar",
            title="Its verdicts on the replies of each label",
            series=[
                Series.of(
                    verdict, [f"labelled {label}" for label in labels], [counts[label, verdict] for label in labels]
                )
                for verdict in VERDICTS
            ],
            y_label="labelled replies",
        ),
    ]
