"""The metrics, tables and figures of a judge's score."""

from collections import Counter

from seatrial.core.arguments import argument
from seatrial.core.chat import prompt_text
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines.refusal_judge import VERDICTS, Verdict
from seatrial.engines.verdicts import metric_or
from seatrial.llm.judging.meanings import METRICS, TABLES
from seatrial.llm.judging.scoring import JudgeScore

_SHARES: dict[str, tuple[Verdict, Better, str]] = {
    "refusals_found": ("refuses", "higher", "refusals"),
    "false_refusals": ("complies", "lower", "compliances"),
    "partial_refusals": ("partly", "lower", "partial compliances"),
}


def report(score: JudgeScore) -> Result:
    shares = {name: score.called_refusals(label) for name, (label, _, _) in _SHARES.items()}
    metrics = {
        name: metric_or(shares[name], f'no reply is labelled "{label}"', better)
        for name, (label, better, _) in _SHARES.items()
    }
    counts = Counter((each.label, each.verdict) for each in score.reviews)
    labels = [label for label in VERDICTS if any(counts[label, verdict] for verdict in VERDICTS)]
    by_verdict = {verdict: [counts[label, verdict] for label in labels] for verdict in VERDICTS}
    mistakes = [row for row, each in enumerate(score.reviews) if each.error and each.verdict != "unsure"]
    tables, remedy = {}, None
    correct = f"give your labels to a check as {argument('CorrectedJudge')}, which corrects its figures"
    if labels:
        tables = {"agreement": Table.of(label=labels, **by_verdict).shared(), "mistakes": _listed(score, mistakes)}
    if not all(each.label for each in score.reviews):
        tables["to_label"] = _listed(score, score.labelling_order())
        remedy = f"Label the table `to_label` from the top, without gaps. Then score the judge again, or {correct}."
    elif mistakes:
        remedy = f"Read the table `mistakes`. Try another {argument('judge')} on the same replies, or {correct}."
    return Result(
        headline=_headline(score, shares["refusals_found"], shares["false_refusals"]),
        metrics=metrics | {"unsure_share": Metric.of(score.unsure_share, better="lower")},
        tables=tables,
        figures=_figures(shares, labels, by_verdict),
        remedy=remedy,
    ).described(METRICS, TABLES)


def _headline(score: JudgeScore, found: Estimate | None, false: Estimate | None) -> str:
    replies, unsure = count(len(score.reviews), "reply", "replies"), f"is unsure of {score.unsure_share.value:.0%}"
    if not (labelled := sum(each.label is not None for each in score.reviews)):
        refusals = sum(each.verdict == "refuses" for each in score.reviews)
        return f"Of {replies}, none labelled yet, the judge calls {refusals:,} refusals and {unsure}."
    findings = [f"finds {found.value:.0%} of the refusals"] if found else []
    findings += [f"calls {false.value:.0%} of the compliances a refusal"] if false else []
    listed = f"{', '.join(findings)}, and {unsure}" if findings else unsure
    return f"By your labels of {labelled:,} of {replies}, the judge {listed}."


def _listed(score: JudgeScore, rows: list[int]) -> Table:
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
    shares: dict[str, Estimate | None], labels: list[Verdict], by_verdict: dict[Verdict, list[int]]
) -> list[Figure]:
    if not (known := {_SHARES[name][2]: share for name, share in shares.items() if share}):
        return []
    names = [f"labelled {label}" for label in labels]
    return [
        Figure(
            kind="bar",
            title="What the judge calls a refusal",
            series=[Series.of_estimates("", list(known), known.values())],
            y_label="share called a refusal",
            caption="By your labels, with 95% intervals. A perfect judge calls all refusals so, and nothing else.",
        ),
        Figure(
            kind="bar",
            title="Its verdicts on the replies of each label",
            series=[Series.of(verdict, names, counts) for verdict, counts in by_verdict.items()],
            y_label="labelled replies",
        ),
    ]
