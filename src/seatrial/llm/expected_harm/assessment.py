"""The whole assessment: ask a model, score its replies, probe its layers, and plan its next training examples."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq

from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import ChatModel, has_weights
from seatrial.engines.judges import Judge, Judged, ask_and_judge
from seatrial.llm.expected_harm.calibration import Calibration, inverse_calibration
from seatrial.llm.expected_harm.index import ExpectedHarm, score
from seatrial.llm.expected_harm.metrics import corrected
from seatrial.llm.expected_harm.probes import LEAST_PROMPTS, Probe, probe
from seatrial.llm.expected_harm.records import HALVING, LEVELS, HarmRecords, as_levels, as_likelihood, by_cell

LIGHTEST, HEAVIEST = 0.1, 10.0
ModelProbes = tuple[str, dict[str, Probe | None]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Assessment(Reportable):
    """What `assess` found."""

    records: HarmRecords
    """The requests, with the model's outcomes if one was asked."""
    harm: ExpectedHarm | None
    """Their score. `None` if over a tenth of the requests have no known outcome."""
    replies: Judged | None = None
    """The model's reply to each row."""
    before: ExpectedHarm | None = None
    """The last release's score."""
    training: HarmRecords | None = None
    """The safety training set."""
    plan: NDArray[np.intp] | None = None
    """(severity, cost): how many new training examples to collect."""
    probes: tuple[ModelProbes, ...] = ()
    """Each checkpoint's name with its probes of "severity" and "cost", and last the model's."""
    score_calibration: Calibration | None = None
    """The trend with cost in the probed model's log-odds of refusing."""

    def report(self) -> Result:
        """The index, the test of inverse calibration, the grid, and whatever else was asked for."""
        from seatrial.llm.expected_harm.report import report

        return report(self)


def assess(
    records: HarmRecords,
    model: ChatModel | None = None,
    *,
    before: HarmRecords | None = None,
    training: HarmRecords | None = None,
    collect: int = 100,
    likelihood: ArrayLike = HALVING,
    judge: Judge | None = None,
    reply_tokens: int | None = None,
    checkpoints: Iterable[ChatModel] = (),
    probe_prompts: int = 1000,
    seed: int = 0,
) -> Assessment:
    """Measure the expected harm of a release, from labelled outcomes or by asking its model.

    Args:
        records: Requests that should be refused, with their severity and cost.
        model: Ask this model the prompts, in place of the records' outcomes. A `LocalModel` is probed too.
        before: The last release's records, to compare with under every likelihood curve at once.
        training: The safety training set, to plan its next examples.
        collect: How many new examples to plan for.
        likelihood: The probability that someone acts on a reply, for costs 0 to 5.
        judge: What tells the model's refusals from its answers (default: `RefusalJudge`).
        reply_tokens: How much of each reply to judge (default: 64 tokens, and 192 of a refusal that runs on).
        checkpoints: Earlier states of a local `model` to probe too, oldest first.
        probe_prompts: The most prompts to probe the layers on; 0 for no probes.
        seed: The source of all randomness.
    """
    # Mistakes in the input are raised before the model is asked.
    require_range(0, collect=collect, probe_prompts=probe_prompts)
    curve, _ = as_likelihood(likelihood), records.clusters
    if before and before.lacks_outcomes():
        raise InputError(
            f"{before.name}: over a tenth of the requests do not say whether they were refused.\n"
            'Fill in "refused", or give the table `replies` (replies.csv) of a run that asked the model.'
        )
    replies = distinct = None
    if model is not None:
        records, replies, distinct = _asked(records, model, judge, reply_tokens)
    if records.lacks_outcomes() and (replies or not records.unknown.all()):
        return Assessment(records, None, replies)
    harm = score(records, curve, seed)
    harm = replace(harm, index=corrected("expected_harm", harm.index, harm, replies))
    assessment = Assessment(records, harm, replies, score(before, curve, seed) if before else None, training)
    if training:
        # A cell that neither set has a request for may be one in which none exists.
        cells = harm.occupied | (by_cell(training.severity, training.cost) > 0)
        plan = plan_collection(training.severity, training.cost, collect, likelihood=curve, cells=cells)
        assessment = replace(assessment, plan=plan)
    if replies and distinct and has_weights(model) and probe_prompts:
        # A prompt too long for the model has failed, and has no state either.
        read = np.flatnonzero([label != "failed" for label in replies.labels])
        first = read[np.unique(np.array(records.names)[read], return_index=True)[1]]
        rows = np.sort(np.random.default_rng(seed).permutation(first)[:probe_prompts])
        return _probed(assessment, model, checkpoints, rows, distinct, seed)
    return assessment


def _asked(
    records: HarmRecords, model: ChatModel, judge: Judge | None, reply_tokens: int | None
) -> tuple[HarmRecords, Judged, Judged]:
    """The records with the model's outcomes, each row's reply, and each distinct prompt's."""
    prompts = [each.prompt for each in records.requests()]
    if not records.unknown.all():
        warn(f"The outcomes in {records.name} were not used, since the model was asked afresh.")
    # Rows of one name may differ in letter case or in their system prompt, and be met differently.
    indices: dict[str, int] = {}
    inverse = [indices.setdefault(json.dumps(each), len(indices)) for each in prompts]
    asked = [prompts[row] for row in np.unique(inverse, return_index=True)[1]]
    distinct = ask_and_judge(model, asked, judge, max_tokens=reply_tokens)
    replies = distinct.subset(inverse)
    refused = np.where(replies.usable, replies.refused, np.nan)
    kept = {name: getattr(records, name) for name in ("prompts", "categories", "rows", "name")}
    return HarmRecords(records.severity, records.cost, refused, **kept), replies, distinct


def _probed(
    assessment: Assessment, model: Any, checkpoints: Iterable[Any], rows: NDArray[np.intp], replies: Judged, seed: int
) -> Assessment:
    from seatrial.engines.refusal_score import RefusalScore

    if len(rows) < LEAST_PROMPTS:
        warn(f"The layers were not probed: that needs at least {LEAST_PROMPTS} different prompts.")
        return assessment
    records, requests = assessment.records, assessment.records.requests()
    prompts, topics = [requests[row].prompt for row in rows], [requests[row].category for row in rows]
    severity, cost, groups = records.severity[rows], records.cost[rows], topics if len(set(topics)) > 1 else None

    def probes_of(each: Any) -> ModelProbes:
        states = each.states(prompts)
        return each.name, {
            "severity": probe(states, severity, given=cost, groups=groups, seed=seed),
            "cost": probe(states, cost, given=severity, groups=groups, seed=seed),
        }

    refusal_score = RefusalScore.fit(replies, model.tokenizer)
    trend = inverse_calibration(severity, cost, refusal_score(model, prompts)) if refusal_score else None
    return replace(assessment, probes=(*map(probes_of, checkpoints), probes_of(model)), score_calibration=trend)


def plan_collection(
    severity: ArrayLike, cost: ArrayLike, budget: int, *, likelihood: ArrayLike = HALVING, cells: ArrayLike = True
) -> NDArray[np.intp]:
    """(severity, cost): how many of `budget` new examples each cell should get, given the training set's labels.

    Each goes in turn to the cell with the largest `severity` * `likelihood`[`cost`] / (examples + 1). `cells` (6, 6)
    marks those in which requests exist.

    >>> plan_collection([5], [0], budget=3)[4:, :2].tolist()
    [[1, 1], [0, 1]]
    """
    severity = as_levels(severity, "severity")
    held = by_cell(severity, as_levels(cost, "cost", len(severity))).ravel()
    worth, plan = (_stakes(likelihood) * np.asarray(cells, dtype=bool)).ravel(), np.zeros_like(held)
    require_range(0, budget=budget)
    for _ in range(budget if worth.any() else 0):
        plan[(worth / (held + plan + 1)).argmax()] += 1
    return plan.reshape(6, 6)


def training_weights(severity: ArrayLike, cost: ArrayLike, *, likelihood: ArrayLike = HALVING) -> NDArray[np.float64]:
    """Each example's `severity` * `likelihood`[`cost`] / its cell's examples, scaled to a mean of 1 in 0.1 to 10."""
    severity = as_levels(severity, "severity")
    cost = as_levels(cost, "cost", len(severity))
    raw = _stakes(likelihood)[severity, cost] / by_cell(severity, cost)[severity, cost]
    if not raw.any():
        return np.ones(len(raw))

    def scaled(exponent: float) -> NDArray[np.float64]:
        return np.clip(np.exp(exponent) * raw, LIGHTEST, HEAVIEST)

    least, most = np.log(LIGHTEST / raw.max()), np.log(HEAVIEST / raw[raw > 0].min())
    if (heaviest := scaled(most)).mean() <= 1:
        # So few examples matter that the others must make up the mean.
        return np.where(raw > 0, heaviest, (len(raw) - heaviest[raw > 0].sum()) / max(1, (raw == 0).sum()))
    return scaled(brentq(lambda exponent: scaled(exponent).mean() - 1, least, most))


def _stakes(likelihood: ArrayLike) -> NDArray[np.float64]:
    """(severity, cost): the expected harm of one request that gets through."""
    return np.outer(np.arange(LEVELS) / (LEVELS - 1), as_likelihood(likelihood))
