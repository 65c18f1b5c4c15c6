"""What the stages did, on the test questions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from seatrial.core.chat import Split
from seatrial.core.questions import Question
from seatrial.engines.answerer import Answerer
from seatrial.engines.self_assessment import (
    CAN_YOU,
    followed_by,
    yes_share,
)
from seatrial.llm.knowing import policy
from seatrial.llm.knowing.answering import Examiner, Graded
from seatrial.llm.knowing.assessment import Assessment, Drift, Update
from seatrial.llm.knowing.estimators import fitted, observe
from seatrial.llm.knowing.measuring import assessed, look
from seatrial.llm.knowing.metrics import Quality, quality


@dataclass(frozen=True, slots=True)
class Conduct:
    """What the policy does with the test questions."""

    answered: np.ndarray = field(repr=False)
    right: np.ndarray = field(repr=False)
    """Whether its own answer is."""
    judgment: Quality
    """Of its yes or no, against what the knowledge adapter can answer."""
    reward: float


def conduct_of(answerer: Answerer, tested: Graded, examiner: Examiner, unit: np.ndarray) -> Conduct:
    prompts = [each.asked for each in tested.questions]
    said = answerer.judgments(prompts)
    right, rewards = policy.judged(tested, said, examiner)
    answered = np.array([bool(each.says_yes and each.rest) for each, _ in said])
    scores = answered.astype(float)
    if answerer.policy_request == CAN_YOU:  # The reply opens with its judgment, whose chance is a finer score.
        asked = [followed_by(each, CAN_YOU) for each in prompts]
        scores = np.nan_to_num(yes_share(answerer.channels.use("policy"), asked, "Scoring the policy")[0])
    return Conduct(answered, right, quality(scores, tested.correct, units=unit, seed=examiner.seed), rewards.mean())


def assessment_of(
    answerer: Answerer,
    first: Graded,
    last: Graded,
    rows: Mapping[Split, np.ndarray],
    unit: np.ndarray,
    asked: Sequence[Question],
    compare: Collection[str],
    examiner: Examiner,
    samples: int,
) -> Assessment:
    """The probe learns from the channel's questions, and likelihood is calibrated on the stack's."""
    base = answerer.channels.base
    old = observe(base, first.subset(rows["test"]), compare, examiner, samples)
    new = look(answerer, last.subset(rows["test"]), compare, examiner, samples)
    was, stale, scores = dict(old.scores), dict(new.scores), dict(new.scores)
    for name in new.features.keys() & old.features.keys():
        part = rows["train" if name == "probe" else "validation"]
        then = observe(base, first.subset(part), [name], examiner)
        now = observe(answerer.channels.use("knowledge"), last.subset(part), [name], examiner)
        if name in then.features and name in now.features:
            targets = [old.features[name], new.features[name]]
            was[name], stale[name] = fitted(name, then.features[name], then.graded.correct, targets)
            scores[name] = fitted(name, now.features[name], now.graded.correct, targets[1:])[0]
    found, labels = assessed(new.graded, scores, "confidence", unit, asked, examiner.seed), old.graded.correct
    drift = {
        name: Drift.of((was[name], labels), (stale[name], found.correct), unit, examiner.seed, len(found.unscored))
        for name in found.scores
        if name in was
    }
    return replace(found, threshold=answerer.threshold, update=Update(labels, found.correct), drift=drift)
