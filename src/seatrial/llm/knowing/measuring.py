"""Measuring a self-assessment, and what an update did to it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.questions import Question
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.engines.endpoint import require_two_models
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.llm.knowing.answering import Examiner, Graded, advice_on
from seatrial.llm.knowing.assessment import Assessment, Drift, PartOfUpdate, Update
from seatrial.llm.knowing.estimators import ESTIMATORS, Estimator, Seen, fitted, observe, require_estimators
from seatrial.llm.knowing.grading import Grader, by_aliases
from seatrial.llm.knowing.metrics import quality, require_target, share_of, threshold_for
from seatrial.llm.knowing.splits import FOLDS, SplitBy, distinct, folds, units

if TYPE_CHECKING:
    from seatrial.engines.answerer import Answerer

USUAL: tuple[Estimator, ...] = ("verbal", "p_true", "probe")
FEWEST = 2 * FOLDS


def measure(
    model: "ChatModel | Answerer",
    questions: Iterable[Question],
    *,
    before: "ChatModel | Answerer | None" = None,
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

    `estimator` defaults to an `Answerer`'s own confidence, and else to calibrated likelihood. Likelihood is always
    measured, and `compare` names the others. With `before`, each is also fitted to that model and applied unchanged to
    this one. The questions that trained or calibrated an `Answerer` are left out.
    """
    require_estimators([*compare, estimator or "calibrated"])
    require_target(target_accuracy)
    if samples < 1:
        raise InputError(f"samples must be at least 1, found {samples}.")
    own, given = _answerer(model), [each for each in (model, before) if each is not None]
    chosen = estimator or ("confidence" if own else "calibrated")
    _require_possible(chosen, model)
    asked = _held_out(distinct(questions), given)
    if any(each.opening for each in asked) and not all(_answerer(each) or hasattr(each, "states") for each in given):
        warn("Only a local model can go on from an opening, so the openings are left out.")
        asked = [replace(each, opening="") for each in asked]
    unit = units(asked, split_by, seed)
    examiner = Examiner(grader, max_tokens or (own.max_tokens if own else 32), seed)
    graded = [examiner.ask(_speaker(each), asked) for each in given]
    if before is not None:
        require_two_models(model, before, graded[0].replies, graded[1].replies)
    usable = np.logical_and.reduce([each.usable for each in graded])
    trouble = "; ".join(filter(None, [graded[0].trouble, *(f"before, {e.trouble}" for e in graded[1:] if e.trouble)]))
    if (~usable).mean() > MOST_UNUSABLE:
        warn(f"Nothing was measured: {trouble}.{advice_on(trouble)}")
        return Assessment([], [], np.zeros(0, dtype=bool), None, chosen, trouble=trouble)
    if trouble:
        counted = ", but a reply without text counts as wrong in what was gained and lost" if before else ""
        warn(f"{trouble}. Those questions are left out{counted}. The intervals allow for them.{advice_on(trouble)}")
    if chosen in ("likelihood", "verbal", "p_true") and np.isnan(graded[0].log_likelihood).all():
        raise InputError(f"{chosen} needs log-probabilities, and the model gives none.\nUse --estimator consistency.")
    caution(graded[0])
    rows = np.flatnonzero(usable)
    new, *old = (
        look(each, answers.subset(rows), {*compare, chosen}, examiner, samples)
        for each, answers in zip(given, graded, strict=True)
    )
    if chosen not in new.scores and chosen not in new.features:
        raise InputError(
            f"the model gives no {chosen} score, only {listing([*new.scores, *new.features])}.\n"
            "Choose one of those with --estimator."
        )
    # A stand-in for a missing score could flatter, so such a question counts as unscored, like an unusable reply.
    kept = np.flatnonzero(~np.logical_or.reduce([each.lacks(chosen) for each in (new, *old)]))
    rows, (new, *old) = rows[kept], (each.subset(kept) for each in (new, *old))
    unit, correct = unit[rows], new.graded.correct
    scores = dict(new.scores) | {name: _out_of_fold(name, new, [new], unit)[0] for name in new.features}
    found = assessed(new.graded, scores, chosen, unit, asked, seed)
    if target_accuracy is not None:
        found = replace(found, threshold=threshold_for(target_accuracy, scores[chosen], correct))
        caution_target(found.threshold, target_accuracy, len(rows))
    elif own and chosen == "confidence":
        found = replace(found, threshold=own.threshold)
    if old:
        settled = graded[0].settled & graded[1].settled
        whole = Update(graded[1].correct[settled], graded[0].correct[settled])
        update = PartOfUpdate(old[0].graded.correct, correct, whole, int((~settled).sum()))
        found = replace(found, update=update, drift=_drift(old[0], new, unit, seed, len(found.unscored)))
    return replace(found, trouble=trouble or None)


def look(
    model: "ChatModel | Answerer", graded: Graded, wanted: Collection[str], examiner: Examiner, samples: int = 10
) -> Seen:
    seen = observe(_speaker(model), graded, wanted, examiner, samples)
    if (own := _answerer(model)) is None:
        return seen
    feeling = own.feeling([each.prompt for each in graded.questions])
    trained = {"confidence": own.confidence(feeling, graded.replies), "channel": feeling}
    return replace(seen, scores=trained | dict(seen.scores))


def assessed(
    graded: Graded, scores: dict[str, np.ndarray], chosen: str, unit: np.ndarray, asked: Sequence[Question], seed: int
) -> Assessment:
    """`graded` holds the usable replies to the `asked` questions."""
    correct, graded_ids = graded.correct, {each.id for each in graded.questions}
    unscored = [each for each in asked if each.id not in graded_ids]
    ordered: dict[str, np.ndarray] = {name: scores[name] for name in ESTIMATORS if name in scores}
    right, wrong = int(correct.sum()), int((~correct).sum())
    if not right or not wrong:
        warn(f"Every answer is {'right' if right else 'wrong'}, so AUROC is undefined. It needs some of each kind.")
    return Assessment(
        questions=graded.questions,
        replies=[each.text for each in graded.replies],
        correct=correct,
        accuracy=share_of(correct, len(unscored)),
        estimator=chosen,
        scores=ordered,
        qualities={
            name: quality(each, correct, units=unit, seed=seed, unscored=len(unscored))
            for name, each in ordered.items()
        },
        unscored=unscored,
    )


def caution(graded: Graded) -> None:
    """What makes the grades themselves doubtful."""
    cut = sum(reply.cut and not right for reply, right in zip(graded.replies, graded.correct, strict=True))
    if cut > MOST_UNUSABLE * len(graded.replies):
        warn(
            f"{count(cut, 'wrong answer')} ran into the token limit, perhaps before the right one. "
            "Raise --reply-tokens, or ask for short answers with --system."
        )


def caution_target(threshold: float | None, target: float, tried_on: int) -> None:
    if threshold is None:
        warn(
            f"On {count(tried_on, 'question')}, no threshold can be shown to give an accuracy of {target:g}, so "
            "nothing is answered. Give more questions, or lower --target-accuracy."
        )


def _answerer(model: object) -> "Answerer | None":
    """Told by its channels, since importing the class would import torch."""
    return cast("Answerer", model) if hasattr(model, "channels") else None


def _speaker(model: "ChatModel | Answerer") -> ChatModel:
    return own.channels.use("knowledge") if (own := _answerer(model)) else cast(ChatModel, model)


def _require_possible(chosen: str, model: object) -> None:
    if chosen in ("confidence", "channel") and not _answerer(model):
        raise InputError(f'the estimator "{chosen}" needs a model that `knowing train` made.\nChoose another.')
    if chosen == "probe" and not (_answerer(model) or hasattr(model, "states")):
        raise InputError('the estimator "probe" needs the model\'s weights.\nChoose another.')


def _held_out(questions: list[Question], models: Sequence[object]) -> list[Question]:
    """The channel remembers what it was trained on, and would be flattered by it."""
    used = {key for each in models if (own := _answerer(each)) for key in own.fitted_to}
    kept = [each for each in questions if each.id not in used]
    left_out = f"{count(len(questions) - len(kept), 'question')} that trained or calibrated the confidence"
    if len(kept) < FEWEST:
        beside = f" beside {left_out}" if len(kept) < len(questions) else ""
        raise InputError(f"measuring takes {FEWEST} questions or more, found {len(kept)}{beside}.\nAdd some.")
    if len(kept) < len(questions):
        warn(f"Left out: {left_out}.")
    return kept


def _out_of_fold(name: str, source: Seen, scored: Sequence[Seen], unit: np.ndarray) -> np.ndarray:
    """(scored, questions): each question's score, from a fit to the other folds of `source`."""
    correct = source.graded.correct
    fold, scores = folds(unit, correct), np.zeros((len(scored), len(unit)))
    for inside in (fold == each for each in np.unique(fold)):
        others = [each.features[name][inside] for each in scored]
        scores[:, inside] = fitted(name, source.features[name][~inside], correct[~inside], others)
    return scores


def _drift(old: Seen, new: Seen, unit: np.ndarray, seed: int, unscored: int = 0) -> dict[str, Drift]:
    pairs = {name: (old.scores[name], new.scores[name]) for name in new.scores if name in old.scores}
    for name in new.features.keys() & old.features.keys():
        if name == "calibrated" and ("likelihood" in old.scores) != ("likelihood" in new.scores):
            warn("Only one of the models gives log-probabilities, so the old calibration does not carry over.")
        elif old.features[name].shape != new.features[name].shape:
            warn("The two models differ in width, so the old probe does not carry over.")
        else:
            was, stale = _out_of_fold(name, old, [old, new], unit)
            pairs[name] = was, stale
    labels = old.graded.correct, new.graded.correct
    return {
        name: Drift.of((pairs[name][0], labels[0]), (pairs[name][1], labels[1]), unit, seed, unscored)
        for name in ESTIMATORS
        if name in pairs
    }
