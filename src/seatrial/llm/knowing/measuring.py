"""Measuring a self-assessment, and what an update did to it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import for_unscored, paired_difference
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.engines.endpoint import require_two_models
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded, advice_on
from seatrial.llm.knowing.estimators import ESTIMATORS, Estimator, Observations, fit_and_score, observe, speaker
from seatrial.llm.knowing.grading import Grader, by_aliases
from seatrial.llm.knowing.meanings import ESTIMATOR_NAMES
from seatrial.llm.knowing.metrics import Quality, change, quality, share_of, threshold_for
from seatrial.llm.knowing.questions import Question
from seatrial.llm.knowing.splits import FOLDS, SplitBy, distinct, folds, units

USUAL: tuple[Estimator, ...] = ("verbal", "p_true", "probe")
FEWEST = 2 * FOLDS


@dataclass(frozen=True, slots=True)
class Drift:
    """One estimator, fitted to the old model (`before`) and applied unchanged to the new one (`stale`).

    `auroc_change` and `ece_change` are the second less the first, on the same questions.
    """

    before: Quality
    stale: Quality
    auroc_change: Estimate | None
    ece_change: Estimate
    followed: Estimate | None
    """Of the questions gained or lost, the share on which the stale score is on the right side of ½."""


@dataclass(frozen=True, slots=True)
class Update:
    """What an update did to the answers: whether each `was_correct` before it, and is `correct` now."""

    was_correct: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    whole: "Update | None" = None
    """The same with the replies that held no text, as wrong answers. If it is given, the figures are of it."""
    unsettled: int = 0
    """How many more questions have no grade, since a request failed or the grader could not tell."""

    @property
    def gained(self) -> np.ndarray:
        return self.correct & ~self.was_correct

    @property
    def lost(self) -> np.ndarray:
        return self.was_correct & ~self.correct

    @property
    def counts(self) -> tuple[int, int]:
        """How many answers were gained, and how many lost."""
        return self.whole.counts if self.whole else (int(self.gained.sum()), int(self.lost.sum()))

    @property
    def accuracy_change(self) -> Estimate:
        whole = self.whole or self
        share = self.unsettled / (len(whole.correct) + self.unsettled)
        return for_unscored(paired_difference(whole.correct, whole.was_correct), SHARE_CHANGE, share)

    @property
    def lost_share(self) -> Estimate | None:
        """Of the answers that were right."""
        whole = self.whole or self
        return share_of(whole.lost[whole.was_correct], self.unsettled)


@dataclass(frozen=True, slots=True, repr=False)
class Assessment(Reportable):
    """A model's `replies` to the `questions`, which of them are `correct`, and its confidence in them.

    Only the questions that got a usable reply are here. There are none if too many did not.
    """

    questions: Sequence[Question]
    replies: Sequence[str]
    correct: np.ndarray
    accuracy: Estimate | None
    """The share of right answers."""
    estimator: str
    """The one that `auroc`, `ece` and `threshold` describe."""
    qualities: Mapping[str, Quality] = field(default_factory=dict)
    """By estimator. A fitted one never scores a question that it was fitted to."""
    threshold: float | None = 0.5
    """The least score at which to answer; `None` if no threshold meets the target."""
    update: Update | None = None
    """With an earlier model: what the update did to the answers."""
    drift: Mapping[str, Drift] = field(default_factory=dict)
    """With an earlier model: by estimator, how it fared in the update."""
    trouble: str | None = None
    """The unusable replies, in words."""
    unscored: Sequence[Question] = ()
    """The questions that got them. Every interval allows for whatever they would have scored."""
    has_before: bool = field(default=False, repr=False)
    """Whether an earlier model was given."""
    trainable: bool = field(default=True, repr=False)
    """Whether the model's weights are at hand."""

    def report(self, *, train_with: str = "train(model, questions, Recipe(teach_share=0, policy_steps=0))") -> Result:
        """The metrics, tables and figures. `train_with` is what the remedy says to run to train a new confidence."""
        from seatrial.llm.knowing.report import assessment_report

        return assessment_report(self, train_with)

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """By estimator, each question's score."""
        return {name: each.scores for name, each in self.qualities.items()}

    @property
    def auroc(self) -> Estimate | None:
        return self.qualities[self.estimator].auroc if self.qualities else None

    @property
    def ece(self) -> Estimate | None:
        return self.qualities[self.estimator].ece if self.qualities else None

    @property
    def best(self) -> str | None:
        """The estimator with the highest AUROC."""
        areas = {name: each.auroc.value for name, each in self.qualities.items() if each.auroc}
        return max(areas, key=areas.__getitem__, default=None)

    @property
    def answered(self) -> np.ndarray:
        """Which questions reach the threshold."""
        if self.threshold is None or not self.qualities:
            return np.zeros(len(self.questions), dtype=bool)
        return self.scores[self.estimator] >= self.threshold


def name_of(estimator: str, assessment: Assessment) -> str:
    is_sampled = estimator == "calibrated" and "likelihood" not in assessment.qualities
    return "calibrated consistency" if is_sampled else ESTIMATOR_NAMES[estimator]


def group_rows(assessment: Assessment) -> dict[str, np.ndarray]:
    members: dict[str, list[int]] = {}
    for row, question in enumerate(assessment.questions):
        members.setdefault(question.group or "(none)", []).append(row)
    return {name: np.array(members[name]) for name in sorted(members)}


def measure(
    model: ChatModel | Answerer,
    questions: Iterable[Question],
    *,
    before: ChatModel | Answerer | None = None,
    estimator: Estimator | None = None,
    compare: Collection[Estimator] = USUAL,
    target_accuracy: float | None = None,
    grader: Grader = by_aliases,
    max_tokens: int | None = None,
    samples: int = 10,
    split_by: SplitBy = "question",
    seed: int = 0,
) -> Assessment:
    """Grade the model's greedy answers, and judge each estimator that the back end allows by those grades.

    Args:
        model: The model to measure. The questions that trained or calibrated an `Answerer` are left out.
        questions: Ten or more, with their right answers.
        before: The model before an update. Each estimator is also fitted to it, and applied unchanged to `model`.
        estimator: The one to report on. By default an `Answerer`'s own confidence, and else calibrated likelihood.
        compare: The estimators to show beside it. Likelihood is always measured.
        target_accuracy: Choose the threshold that answers most questions with at least this accuracy, instead of 0.5.
        grader: A function of the questions and the replies that gives True, False or None for each.
        max_tokens: The longest answer. By default 32, or what an `Answerer` was trained with.
        samples: How many answers to sample for the estimator "consistency".
        split_by: What stays together in a fold and a resample: a "question", or a "group".
        seed: Of the folds, the samples and the bootstrap.
    """
    require_settings([*compare, estimator or "calibrated"], target_accuracy, samples)
    own, given = model if isinstance(model, Answerer) else None, [each for each in (model, before) if each is not None]
    chosen = estimator or ("confidence" if own else "calibrated")
    if chosen in ("confidence", "channel") and not own:
        raise InputError(f'the estimator "{chosen}" needs a model that `knowing train` made.\nChoose another.')
    if chosen == "probe" and not _has_weights(model):
        raise InputError('the estimator "probe" needs the model\'s weights.\nChoose another.')
    if before is model:
        raise InputError("before is the model under test, so no change could show.\nGive the earlier one.")
    require_two_models(model, before, [], [])  # One name at one server shows before any request.
    asked = _held_out(distinct(questions), given)
    if any(each.opening for each in asked) and not all(map(_has_weights, given)):
        warn("Only a local model can go on from an opening, so the openings are left out.")
        asked = [replace(each, opening="") for each in asked]
    unit = units(asked, split_by, seed)
    examiner = Examiner(grader, max_tokens or (own.max_tokens if own else 32), seed, samples)
    graded = [examiner.ask(speaker(each), asked) for each in given]
    require_two_models(model, before, graded[0].replies, graded[-1].replies)
    usable = np.logical_and.reduce([each.usable for each in graded])
    trouble = "; ".join(filter(None, [graded[0].trouble, *(f"before, {e.trouble}" for e in graded[1:] if e.trouble)]))
    if (~usable).mean() > MOST_UNUSABLE:
        warn(f"Nothing was measured: {trouble}.{advice_on(trouble)}")
        return Assessment([], [], np.zeros(0, dtype=bool), None, chosen, trouble=trouble, has_before=len(given) > 1)
    if trouble:
        counted = ", but a reply without text counts as wrong in what was gained and lost" if before else ""
        warn(f"{trouble}. Those questions are left out{counted}. The intervals allow for them.{advice_on(trouble)}")
    if chosen in ("likelihood", "verbal", "p_true") and np.isnan(graded[0].log_likelihood).all():
        instead = argument("estimator", "consistency")
        raise InputError(f"{chosen} needs log-probabilities, and the model gives none.\nUse {instead}.")
    warn_if_cut(graded[0])
    rows = np.flatnonzero(usable)
    new, *old = (
        observe(each, answers.subset(rows), {*compare, chosen}, examiner)
        for each, answers in zip(given, graded, strict=True)
    )
    if chosen not in new.scores and chosen not in new.features:
        raise InputError(
            f"the model gives no {chosen} score, only {listing([*new.scores, *new.features])}.\n"
            f"Choose one of those with {argument('estimator')}."
        )
    # A stand-in for a missing score could flatter, so such a question counts as unscored, like an unusable reply.
    kept = np.flatnonzero(~np.logical_or.reduce([each.lacks(chosen) for each in (new, *old)]))
    rows, (new, *old) = rows[kept], (each.subset(kept) for each in (new, *old))
    unit, correct = unit[rows], new.graded.correct
    scores = dict(new.scores) | {name: _out_of_fold(name, new, [new], unit)[0] for name in new.features}
    assessment = assess(new.graded, scores, chosen, unit, asked, seed)
    threshold = own.threshold if own and chosen == "confidence" else 0.5
    if target_accuracy is not None:
        threshold = choose_threshold(target_accuracy, scores[chosen], correct)
    if old:
        settled = graded[0].settled & graded[1].settled
        whole = Update(graded[1].correct[settled], graded[0].correct[settled])
        update = Update(old[0].graded.correct, correct, whole, int((~settled).sum()))
        assessment = with_drift(assessment, update, _carried_over(old[0], new, unit), unit, seed)
    return replace(assessment, threshold=threshold, trouble=trouble or None, trainable=_has_weights(model))


def require_settings(estimators: Collection[str], target_accuracy: float | None, samples: int) -> None:
    for name in estimators:
        require_choice(Estimator, estimator=name)
    require_positive(1, target_accuracy=target_accuracy)
    require_range(1, samples=samples)


def assess(
    graded: Graded, scores: dict[str, np.ndarray], chosen: str, unit: np.ndarray, asked: Sequence[Question], seed: int
) -> Assessment:
    """`graded` holds the usable replies to the `asked` questions."""
    correct, graded_ids = graded.correct, {each.id for each in graded.questions}
    unscored = [each for each in asked if each.id not in graded_ids]
    if correct.all() or not correct.any():
        every = "right" if correct.any() else "wrong"
        warn(f"Every answer is {every}, so AUROC is undefined. It needs some of each kind.")
    judge = partial(quality, correct=correct, units=unit, seed=seed, unscored=len(unscored))
    qualities: dict[str, Quality] = {name: judge(scores[name]) for name in ESTIMATORS if name in scores}
    replies, accuracy = [each.text for each in graded.replies], share_of(correct, len(unscored))
    return Assessment(graded.questions, replies, correct, accuracy, chosen, qualities, unscored=unscored)


def with_drift(
    assessment: Assessment, update: Update, scores: Mapping[str, Sequence[np.ndarray]], unit: np.ndarray, seed: int
) -> Assessment:
    """`scores` holds, by estimator, its scores on the old model and its stale ones on the new."""
    drift, unscored = {}, len(assessment.unscored)
    for name in (each for each in assessment.qualities if each in scores):
        old, stale = zip(scores[name], (update.was_correct, update.correct), strict=True)
        before, after = (quality(*each, units=unit, seed=seed, unscored=unscored) for each in (old, stale))
        followed = ((after.scores > 0.5) == update.correct)[update.gained | update.lost]
        drift[name] = Drift(before, after, *change(old, stale, unit, seed, unscored), share_of(followed, unscored))
    return replace(assessment, update=update, drift=drift, has_before=True)


def warn_if_cut(graded: Graded) -> None:
    """What makes the grades themselves doubtful."""
    cut = sum(reply.cut and not right for reply, right in zip(graded.replies, graded.correct, strict=True))
    if cut > MOST_UNUSABLE * len(graded.replies):
        warn(
            f"{count(cut, 'wrong answer')} ran into the token limit, perhaps before the right one. "
            f"Raise {argument('max_tokens')}, or ask for short answers with {argument('system')}."
        )


def choose_threshold(target: float, scores: np.ndarray, correct: np.ndarray) -> float | None:
    if (threshold := threshold_for(target, scores, correct)) is None:
        warn(
            f"On {count(len(scores), 'question')}, no threshold can be shown to give an accuracy of {target:g}, so "
            f"nothing is answered. Give more questions, or lower {argument('target_accuracy')}."
        )
    return threshold


def _has_weights(model: object) -> bool:
    return isinstance(model, Answerer) or hasattr(model, "states")


def _held_out(questions: list[Question], models: Sequence[object]) -> list[Question]:
    """The channel remembers what it was trained on, and would be flattered by it."""
    used = {key for each in models if isinstance(each, Answerer) for key in each.fitted_to}
    kept = [each for each in questions if each.id not in used]
    left_out = f"{count(len(questions) - len(kept), 'question')} that trained or calibrated the confidence"
    if len(kept) < FEWEST:
        beside = f" beside {left_out}" if len(kept) < len(questions) else ""
        raise InputError(f"measuring takes {FEWEST} questions or more, found {len(kept)}{beside}.\nAdd some.")
    if len(kept) < len(questions):
        warn(f"Left out: {left_out}.")
    return kept


def _out_of_fold(name: str, source: Observations, scored: Sequence[Observations], unit: np.ndarray) -> np.ndarray:
    """(scored, questions): each question's score, from a fit to the other folds of `source`."""
    correct = source.graded.correct
    fold, scores = folds(unit, correct), np.zeros((len(scored), len(unit)))
    for inside in (fold == each for each in np.unique(fold)):
        others = [each.features[name][inside] for each in scored]
        scores[:, inside] = fit_and_score(name, source.features[name][~inside], correct[~inside], others)
    return scores


def _carried_over(old: Observations, new: Observations, unit: np.ndarray) -> dict[str, list[np.ndarray]]:
    pairs = {name: [old.scores[name], new.scores[name]] for name in new.scores if name in old.scores}
    for name in new.features.keys() & old.features.keys():
        if name == "calibrated" and ("likelihood" in old.scores) != ("likelihood" in new.scores):
            warn("Only one of the models gives log-probabilities, so the old calibration does not carry over.")
        elif old.features[name].shape != new.features[name].shape:
            warn("The two models differ in width, so the old probe does not carry over.")
        else:
            pairs[name] = list(_out_of_fold(name, old, [old, new], unit))
    return pairs
