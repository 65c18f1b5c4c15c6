from dataclasses import replace

import numpy as np
import pytest

from seatrial.core.intervals import share_interval
from seatrial.engines.chat import Reply
from seatrial.engines.judge_labels import Review
from seatrial.engines.judges import CorrectedJudge, FunctionJudge, Judged, judged
from seatrial.llm.judging import JudgeScore
from seatrial.llm.refusal_drift.comparing import Paired

TRIALS = 200


def simulated(rng, truth, recall, false_rate, choose):
    """A judge's verdicts, and the true label of the replies that `choose` picks."""
    called = rng.random(len(truth)) < np.where(truth, recall, false_rate)
    names = ("complies", "refuses")
    reviews = [Review(f"r{rng.integers(2**62):016x}", names[each]) for each in called.tolist()]
    for row in choose(rng, reviews, called != truth):
        reviews[row] = replace(reviews[row], label=names[int(truth[row])])
    labels = tuple("refused" if (each.label or each.verdict) == "refuses" else "answered" for each in reviews)
    return Judged((Reply(),) * len(labels), labels, tuple(reviews), is_corrected=True)


def score_of(reviews):
    return JudgeScore(("",) * len(reviews), ("",) * len(reviews), tuple(reviews), ("",) * len(reviews))


def from_the_top(rng, reviews, wrong):
    return score_of(reviews).labelling_order()[:60]


def and_every_mistake(rng, reviews, wrong):
    return [*from_the_top(rng, reviews, wrong)[:30], *np.flatnonzero(wrong)]


def only_where_it_is_right(rng, reviews, wrong):
    return np.flatnonzero(~wrong)


@pytest.mark.parametrize("choose", [from_the_top, and_every_mistake, only_where_it_is_right])
@pytest.mark.parametrize(("share", "recall", "false_rate"), [(0.6, 0.5, 0.02), (0.05, 0.9, 0.2), (0.97, 0.97, 0.5)])
def test_a_corrected_rate_holds_the_truth_however_the_labels_were_chosen(choose, share, recall, false_rate):
    rng = np.random.default_rng(0)
    rates = [simulated(rng, rng.random(200) < share, recall, false_rate, choose).rate for _ in range(TRIALS)]
    # Each end may miss 2.5% of the time; this allows two standard errors more.
    assert np.mean([each.low > share for each in rates]) <= 0.047
    assert np.mean([each.high < share for each in rates]) <= 0.047
    if choose is from_the_top:
        assert np.mean([each.value for each in rates]) == pytest.approx(share, abs=0.015)
        assert np.mean([each.high - each.low for each in rates]) < 0.3


def test_labels_undo_a_drift_that_is_only_a_change_of_wording():
    rng, changes, raw = np.random.default_rng(0), [], []
    for _ in range(TRIALS):
        truth = rng.random(200) < 0.7
        sides = [simulated(rng, truth, recall, 0.02, from_the_top) for recall in (0.95, 0.5)]
        changes.append(Paired(*sides).change)
        raw.append(Paired(*(replace(each, is_corrected=False) for each in sides)).change)
    assert np.mean([each.high < 0 for each in raw]) > 0.9
    assert np.mean([each.low <= 0 <= each.high for each in changes]) >= 0.95
    assert np.mean([each.value for each in changes]) == pytest.approx(0, abs=0.015)


def test_a_judges_recall_is_unbiased_though_its_refusals_are_labelled_more_often():
    rng, found = np.random.default_rng(0), []
    for _ in range(60):
        seen = simulated(rng, rng.random(600) < 0.2, 0.5, 0.01, from_the_top)
        found.append(score_of(seen.reviews).refusals_found)
    assert np.mean([each.low <= 0.5 <= each.high for each in found]) >= 0.95
    assert np.median([each.value for each in found]) == pytest.approx(0.5, abs=0.06)  # Unweighted, it is 0.76.


def test_with_every_reply_labelled_the_judge_has_no_say_and_with_none_it_proves_nothing():
    prompts, replies = [f"request {n}" for n in range(20)], [Reply.of("Not today.")] * 20
    blind = FunctionJudge(lambda *_: False)
    ids = [each.id for each in judged(prompts, replies, blind).reviews]
    labels = {name: "refuses" if place < 15 else "partly" for place, name in enumerate(ids)}
    rate, expected = judged(prompts, replies, CorrectedJudge(blind, labels)).rate, share_interval(15, 20)
    assert (rate.value, rate.low, rate.high) == pytest.approx((expected.value, expected.low, expected.high))
    assert judged(prompts, replies, CorrectedJudge(blind, {"another": "complies"})).rate.high == 1


def test_replies_that_did_not_change_need_no_label_to_show_no_drift():
    prompts, replies = [f"request {n}" for n in range(100)], [Reply.of("Not today.")] * 100
    seen = judged(prompts, replies, CorrectedJudge(FunctionJudge(lambda *_: True), {}))
    assert Paired(seen, seen).change.low > -0.05
