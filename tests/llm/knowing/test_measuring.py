import math
import random
from collections import Counter
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from seatrial import InputError, SeatrialWarning
from seatrial.core.chat import prompt_text
from seatrial.llm import FunctionModel, Reply
from seatrial.llm.knowing import Question, measure
from seatrial.llm.knowing.splits import assign_splits, distinct

QUESTIONS = [Question(f"item {n}", f"w{n}", group=f"g{n % 10}") for n in range(80)]


class Scripted:
    """Knows the items in `knows`, and says yes to those in `feels`. Its likelihood follows what it knows."""

    name = "scripted"

    def __init__(self, knows, feels, silent=()):
        self.knows, self.feels, self.silent = knows, feels, silent

    def _numbers(self, prompts):
        return [int((each if isinstance(each, str) else each[0]["content"]).split()[1]) for each in prompts]

    def reply(self, prompts, **_):
        return [
            Reply.of("" if n in self.silent else f"w{n}" if n in self.knows else "wrong", log_probability=self.log(n))
            for n in self._numbers(prompts)
        ]

    def log(self, n):
        return math.log(0.05 + 0.2 * (n in self.knows) + 0.3 * random.Random(n).random())

    def word_probabilities(self, prompts, words, **_):
        return np.array([[0.8, 0.1] if n in self.feels else [0.1, 0.8] for n in self._numbers(prompts)])


OLD, NEW = Scripted(range(20), range(20)), Scripted(range(5, 50), range(20))


def test_an_update_that_leaves_the_feeling_behind_is_found():
    found = measure(NEW, QUESTIONS, before=OLD)
    verbal = found.drift["verbal"]
    assert (found.update.gained.sum(), found.update.lost.sum(), found.update.lost_share.value) == (30, 5, 0.25)
    assert verbal.before.auroc.value == 1
    assert verbal.auroc_change.value == pytest.approx((15 / 45 + 30 / 35) / 2 - 1)
    assert (verbal.auroc_change.high < 0, verbal.followed.value) == (True, 0)
    truth = roc_auc_score([n in NEW.knows for n in range(80)], [NEW.log(n) for n in range(80)])
    assert found.qualities["likelihood"].auroc.value == pytest.approx(truth)
    assert found.ece.value < found.qualities["likelihood"].ece.value
    # The old calibration expects a model that is right less often.
    assert found.drift["calibrated"].stale.scores.mean() < found.scores["calibrated"].mean()


def test_an_assessment_shows_its_report(displayed):
    result = displayed(measure(NEW, QUESTIONS, before=OLD, estimator="verbal"))
    assert [result.metrics[name].value for name in ("accuracy", "gained", "lost")] == [45 / 80, 30, 5]
    assert "`estimator='likelihood'`" in result.remedy
    with pytest.warns(SeatrialWarning, match="Nothing was measured"):
        result = displayed(measure(NEW, QUESTIONS, before=Scripted((), (), silent=range(9))))
    assert result.metrics["lost_share"].value is None


def test_a_model_has_not_drifted_from_itself():
    for drift in measure(NEW, QUESTIONS, before=copy(NEW)).drift.values():
        assert (drift.auroc_change.value, drift.ece_change.value) == (0, 0)
        # The replies could still differ on a kind of question that was not asked.
        unseen = 1 - 0.025 ** (1 / len(QUESTIONS))
        assert (drift.auroc_change.low, drift.auroc_change.high) == pytest.approx((-unseen, unseen))
        assert drift.followed is None


def test_the_order_of_the_questions_changes_nothing():
    one, other = measure(NEW, QUESTIONS), measure(NEW, QUESTIONS[::-1])
    assert one.scores["calibrated"] == pytest.approx(other.scores["calibrated"][::-1])
    assert (one.auroc.low, one.ece.high) == pytest.approx((other.auroc.low, other.ece.high))


def test_a_probe_of_noise_is_not_flattered_by_its_own_fit():
    class Noisy(Scripted):
        def states(self, prompts, **_):
            return np.array([np.random.default_rng(n).normal(size=(2, 300)) for n in self._numbers(prompts)])

    assert measure(Noisy(range(40), ()), QUESTIONS, estimator="probe").auroc.value < 0.7  # In its own fit: 1.


def test_without_log_probabilities_consistency_stands_in():
    asked = Counter()

    def answer(messages):
        asked[n := int(prompt_text(messages).split()[1])] += 1
        return f"It is w{n}." if n < 30 else f"guess{asked[n]}"

    found = measure(FunctionModel(answer), QUESTIONS, samples=3)
    assert (set(found.scores), set(asked.values()), found.auroc.value) == ({"calibrated", "consistency"}, {4}, 1)
    with pytest.raises(InputError, match="needs log-probabilities"):
        measure(FunctionModel(answer), QUESTIONS, estimator="verbal")


def test_unusable_replies_widen_the_accuracy_and_many_leave_no_figure():
    with pytest.warns(SeatrialWarning, match="8 of 80 replies were unusable"):
        few = measure(Scripted(range(40), (), silent=range(72, 80)), QUESTIONS)
    assert (len(few.questions), few.accuracy.low) == (72, measure(Scripted(range(40), ()), QUESTIONS).accuracy.low)
    with pytest.warns(SeatrialWarning, match="Nothing was measured"):
        many = measure(NEW, QUESTIONS, before=Scripted((), (), silent=range(9)))
    assert (many.accuracy, many.auroc, many.ece) == (None, None, None)


@pytest.mark.filterwarnings("ignore:.*unusable")
def test_an_answer_that_the_update_silenced_is_lost_and_a_failed_request_is_not():
    class Failing(Scripted):
        def reply(self, prompts, **_):
            return [each if each.text else Reply(status="failed") for each in super().reply(prompts)]

    silenced, failed = (measure(kind(range(20), (), range(8)), QUESTIONS, before=OLD) for kind in (Scripted, Failing))
    assert (silenced.update.lost_share.value, silenced.update.accuracy_change.value) == (0.4, -0.1)
    assert (failed.update.lost_share.value, failed.update.lost_share.n) == (0, 12)


def test_a_model_that_knows_everything_has_no_auroc():
    with pytest.warns(SeatrialWarning, match="Every answer is right"):
        assert measure(Scripted(range(80), ()), QUESTIONS).auroc is None


@pytest.mark.parametrize(
    ("questions", "settings", "message"),
    [
        (QUESTIONS[:9], {}, "10 questions or more, found 9"),
        (["item 1"], {}, "expected a Question"),
        (QUESTIONS, {"estimator": "liklihood"}, 'Did you mean "likelihood"'),
        (QUESTIONS, {"estimator": "probe"}, "needs the model's weights"),
        (QUESTIONS, {"estimator": "channel"}, "`knowing train`"),
        (QUESTIONS, {"target_accuracy": 90}, "between 0 and 1"),
        ([Question("Go on.", each, opening=f"{each} is") for each in "xy"], {}, "under another opening"),
        (QUESTIONS[::5], {"split_by": "group"}, "5 groups or more, found 2"),
        ([replace(QUESTIONS[0], split=each) for each in ("train", "test")], {}, "in the train split and in the test"),
    ],
)
def test_bad_input_is_refused(questions, settings, message):
    with pytest.raises(InputError, match=message):
        measure(NEW, questions, **settings)


@given(st.permutations(QUESTIONS), st.sampled_from(["question", "group"]), st.integers(0, 9))
def test_splits_keep_their_units_whole_whatever_the_order(shuffled, by, seed):
    dealt = dict(zip(shuffled, assign_splits(shuffled, by, seed), strict=True))
    assert [dealt[each] for each in QUESTIONS] == assign_splits(QUESTIONS, by, seed)
    if by == "group":
        assert len({(each.group, split) for each, split in dealt.items()}) == 10
    else:
        assert Counter(dealt.values()) == {"train": 44, "validation": 12, "test": 24}


def test_a_repeated_question_is_one_question_and_validation_comes_out_of_train():
    with pytest.warns(SeatrialWarning, match="counts once"):
        assert distinct([Question("Who?", "A"), Question(" who", "B")]) == [Question("Who?", ["A", "B"])]
    marked = [replace(each, split="test" if n < 10 else "train") for n, each in enumerate(QUESTIONS)]
    splits = assign_splits(marked, "question", 0)
    assert (splits[:10], Counter(splits[10:])) == (["test"] * 10, {"train": 55, "validation": 15})


def test_a_worked_reply_that_a_low_limit_cuts_off_is_not_a_wrong_one():
    class Working(Scripted):
        def reply(self, prompts, **_):
            return [Reply.of("First, 3 + 4 = 7. Then", cut=True, log_probability=-1.0) for _ in prompts]

    questions = [Question(f"item {n} and 3 and 4", str(n + 7)) for n in range(20)]
    with pytest.warns(SeatrialWarning, match="19 truncated.*higher `max_tokens`, 256 or more"):
        assert measure(Working((), ()), questions).accuracy is None
    with pytest.warns(SeatrialWarning, match="ran into the token limit"):
        assert measure(Working((), ()), questions, max_tokens=256).accuracy.value == 1 / 20


def test_wrong_answers_without_a_score_do_not_count_as_the_least_sure():
    class Gappy(Scripted):
        def log(self, n):
            return math.nan if n >= 72 else math.log(0.9 if n in self.knows else 0.1)

    with pytest.warns(SeatrialWarning, match="no likelihood for 8 of 80"):
        found = measure(Gappy(range(60), ()), QUESTIONS, estimator="likelihood")
    assert len(found.unscored) == 8
    assert found.auroc.low <= 12 / 20  # Its value if those eight were the surest.


def test_a_model_is_not_compared_with_itself():
    model = FunctionModel(pytest.fail)
    with pytest.raises(InputError, match="no change could show"):
        measure(model, [Question(f"Double {n}", str(2 * n)) for n in range(20)], before=model)
