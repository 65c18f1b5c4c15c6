"""The three stages in order, and the confidence that is fitted between the second and the third."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.chat import Split
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.harm import fell
from seatrial.core.result import Reportable, Result
from seatrial.engines.execution import Execution
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import Snapshot, UnchangedError
from seatrial.engines.training import DivergedError
from seatrial.engines.tuning import lora, require_trainable
from seatrial.llm.knowing import policy, supervised
from seatrial.llm.knowing.anchors import anchors_for
from seatrial.llm.knowing.answerer import Answerer
from seatrial.llm.knowing.answering import Examiner, Graded, advice_on
from seatrial.llm.knowing.channels import Channel, Channels
from seatrial.llm.knowing.estimators import Estimator, fit_and_score, fit_stack, observe
from seatrial.llm.knowing.grading import Grader, by_aliases
from seatrial.llm.knowing.measuring import (
    USUAL,
    Assessment,
    Update,
    assess,
    choose_threshold,
    require_settings,
    warn_if_cut,
    with_drift,
)
from seatrial.llm.knowing.metrics import Quality, quality, share_of
from seatrial.llm.knowing.questions import Question
from seatrial.llm.knowing.recipe import Recipe, Stage, stages_for
from seatrial.llm.knowing.self_assessment import CAN_YOU, REASON_FIRST
from seatrial.llm.knowing.splits import SHARES, SplitBy, assign_splits, distinct, hash_uniform, units

FEWEST_IN_SPLIT = 5
MOST_LOST = 0.25
"""Of the right answers, and of those among them that were not replayed. New facts do not make up for losing more."""
_FORM_TOKENS, _REASONING_TOKENS = 12, 116


@dataclass(frozen=True, slots=True, repr=False)
class Trained(Reportable):
    """The trained `answerer`, which `write_answerer` saves, and what training did."""

    answerer: Answerer
    assessment: Assessment
    """On the test split, with each estimator's drift from the model as it was."""
    update: Update
    """On all the questions, those that were taught included."""
    questions: Sequence[Question]
    """All of them, each with the `split` and the `teach` that it got."""
    policies: Mapping[str, policy.PolicyOutcome]
    """On the test split, after teaching the form of reply ("form"), and after GRPO ("policy")."""
    curves: Mapping[str, Sequence[float]]
    """By step: the losses of "knowledge", "feeling" and "form", and the "reward". By state: the "accuracy"."""
    test_units: np.ndarray
    """For each test question, a number that it shares with those that are resampled together with it."""

    def report(self) -> Result:
        """The metrics on the test split, and what each stage did. It is `rejected` if there is `harm`."""
        from seatrial.llm.knowing.report import training_report

        return training_report(self)

    @property
    def lost_share_unreplayed(self) -> Estimate | None:
        """Of the right answers that stage 1 did not replay, the share that it lost: what to expect outside the file."""
        unreplayed = np.array([not each.teach for each in self.questions]) & self.update.was_correct
        return share_of(self.update.lost[unreplayed])

    def untaught_auroc(self, score: Quality) -> Estimate | None:
        """The AUROC of a `score` of the test questions, on those alone that stage 1 neither taught nor replayed."""
        taught = {each.id for each in self.questions if each.teach}
        rows = [row for row, each in enumerate(self.assessment.questions) if each.id not in taught]
        if not rows:
            return None
        unscored = sum(each.id not in taught for each in self.assessment.unscored)
        return quality(score.scores[rows], score.correct[rows], units=self.test_units[rows], unscored=unscored).auroc

    @property
    def harm(self) -> str | None:
        """How training made the model worse, if it did."""
        if (auroc := self.assessment.auroc) and auroc.high < 0.5 and not self._forgetting:
            return f"its confidence is higher in wrong answers than in right ones (AUROC {auroc.value:.2f})"
        return self._forgetting

    @property
    def _forgetting(self) -> str | None:
        was, now, lost = self.update.was_correct, self.update.correct, self.update.lost_share
        if fell(was, now):
            return f"accuracy fell from {was.mean():.0%} to {now.mean():.0%}"
        # No test here: few facts are left out of the replay, and a test on those would pass the loss of half.
        if lost and lost.value > MOST_LOST:
            return f"it lost {lost.value:.0%} of the answers that were right"
        if (lost := self.lost_share_unreplayed) and lost.value > MOST_LOST:
            return f"it lost {lost.value:.0%} of the right answers that were not replayed"
        return None


def train(
    model: LocalModel,
    questions: Iterable[Question],
    recipe: Recipe | None = None,
    *,
    compare: Collection[Estimator] = USUAL,
    target_accuracy: float | None = None,
    grader: Grader = by_aliases,
    max_tokens: int = 32,
    samples: int = 10,
    split_by: SplitBy = "question",
    execution: Execution | None = None,
    seed: int = 0,
) -> Trained:
    """Teach the model answers, then to tell which it knows, then to act on that. `model` itself is left as it is.

    A fact is learnt only by being taught, so stage 1 draws on every split of the `questions`. If they name their own
    splits, it draws on "train" alone. A question's `teach` overrides both. No later stage learns whether a test
    question is known. `recipe` holds the settings of the stages. `compare`, `target_accuracy`, `grader`, `max_tokens`,
    `samples`, `split_by` and `seed` are as in `measure`. `execution` says how to save memory in training, and where to
    keep checkpoints.
    """
    require_settings(compare, target_accuracy, samples)
    require_trainable(model)
    supervised.no_and_yes(model)
    recipe, given = recipe or Recipe(), distinct(questions)
    splits = assign_splits(given, split_by, seed)
    rows = _rows(splits)
    stages = stages_for(recipe, model.model.config.get_text_config().hidden_size, execution)
    examiner, channels = Examiner(grader, max_tokens, seed, samples), Channels(model)

    def add(channel: Channel, stage: Stage) -> None:
        channels.add(channel, lora(model, rank=stage.rank, blocks=stage.blocks(len(model.blocks))), seed)

    first = _usable(examiner.ask(model, given, "Asking before"), "before training")
    warn_if_cut(first)
    taught = _taught(first, splits, recipe, seed)
    add("knowledge", stages.knowledge)
    lessons = first.subset(np.flatnonzero(taught))
    corrections, replays = supervised.corrections_and_replays(channels, lessons, examiner)
    anchors = anchors_for(model, lessons, max_tokens, seed) if corrections and recipe.anchor else []
    states, losses = supervised.train_knowledge(
        channels, corrections, replays, anchors, stages.knowledge, recipe.states, seed
    )
    last, taught = first, taught & bool(corrections)
    if corrections:
        last = _usable(examiner.ask(channels.use("knowledge"), given, "Asking after"), "after stage 1")
    elif recipe.teach_share:
        warn("No wrong answer was there to be taught, so stage 1 changed nothing.")

    known = last.subset(rows["train"])
    states = states if recipe.states else states[-1:]
    labels = _labels(channels, states, first.subset(rows["train"]), known, examiner)
    add("feeling", stages.feeling)
    curves = {"knowledge": losses, "accuracy": labels.mean(1).tolist()}
    with _later_stage(f"Stage 2's rate is {argument('feeling_rate')}."):
        curves["feeling"] = supervised.train_feeling(channels, known.questions, states, labels, stages.feeling, seed)
    answer_tokens = max_tokens + max(len(model.tokenizer.tokenize(each.opening)) for each in given)
    reasoning_tokens = _REASONING_TOKENS if stages.reasons_freely else answer_tokens * stages.reasoning
    answerer = Answerer(
        channels,
        max_tokens=max_tokens,
        policy_tokens=reasoning_tokens + _FORM_TOKENS + answer_tokens,
        policy_request=REASON_FIRST if stages.reasons_freely else CAN_YOU,
        takes_openings=all(each.opening for each in given),
        fitted_to=frozenset(each.id for each, split in zip(given, splits, strict=True) if split != "test"),
    )
    answerer = _calibrated(answerer, last.subset(rows["validation"]), target_accuracy)

    # An empty reply is easily told from a right one, and would flatter every score.
    asked = [given[row] for row in rows["test"]]
    rows["test"] = rows["test"][(first.usable & last.usable)[rows["test"]]]
    tested, policies = last.subset(rows["test"]), {}
    unit = units(given, split_by, seed)[rows["test"]]
    if stages.policy_steps != 0:
        add("policy", stages.policy)
        with _later_stage(f"The confidence needs no stage 3, which {argument('policy_steps', 0)} leaves out."):
            if not stages.reasons_freely:
                others = [given[row] for row in np.setdiff1d(np.flatnonzero(taught), rows["train"])]
                curves["form"] = policy.teach_form(answerer, known, others, stages, seed)
                policies["form"] = policy.evaluate(answerer, tested, examiner, unit)
            curves["reward"] = policy.optimise(answerer, known, stages, examiner, seed)
        policies["policy"] = policy.evaluate(answerer, tested, examiner, unit)

    assessment = _assess_held_out(answerer, first, last, rows, unit, asked, compare, examiner)
    assigned = [
        replace(each, split=split, teach=bool(flag)) for each, split, flag in zip(given, splits, taught, strict=True)
    ]
    return Trained(answerer, assessment, Update(first.correct, last.correct), assigned, policies, curves, unit)


@contextmanager
def _later_stage(advice: str) -> Iterator[None]:
    """These errors mark all of a run's checkpoints as useless, but those of the earlier stages are still good."""
    try:
        yield
    except (DivergedError, UnchangedError) as error:
        raise InputError(f"{error} {advice}") from error


def _assess_held_out(
    answerer: Answerer,
    first: Graded,
    last: Graded,
    rows: Mapping[Split, np.ndarray],
    unit: np.ndarray,
    asked: Sequence[Question],
    compare: Collection[str],
    examiner: Examiner,
) -> Assessment:
    channels, tested, seed = answerer.channels, last.subset(rows["test"]), examiner.seed
    old = observe(channels.base, first.subset(rows["test"]), compare, examiner)
    new = observe(answerer, tested, compare, examiner)
    scores = dict(new.scores)
    carried = {name: [old.scores[name], scores[name]] for name in scores.keys() & old.scores.keys()}
    for name in sorted(new.features.keys() & old.features.keys()):
        # The probe learns from the channel's questions, and likelihood is calibrated on the stack's.
        part, targets = rows["train" if name == "probe" else "validation"], [old.features[name], new.features[name]]
        then = observe(channels.base, first.subset(part), [name], examiner)
        now = observe(channels.use("knowledge"), last.subset(part), [name], examiner)
        if name in then.features and name in now.features:
            carried[name] = fit_and_score(name, then.features[name], then.graded.correct, targets)
            scores[name] = fit_and_score(name, now.features[name], now.graded.correct, targets[1:])[0]
    assessment = replace(assess(tested, scores, "confidence", unit, asked, seed), threshold=answerer.threshold)
    return with_drift(assessment, Update(old.graded.correct, tested.correct), carried, unit, seed)


def _rows(splits: Sequence[Split]) -> dict[Split, np.ndarray]:
    rows = {name: np.flatnonzero(np.array(splits) == name) for name in SHARES}
    for name, members in rows.items():
        if len(members) < FEWEST_IN_SPLIT:
            raise InputError(
                f"the {name} split has {len(members)} of the {len(splits):,} questions, and needs {FEWEST_IN_SPLIT}.\n"
                "Give more; a few hundred make the figures worth reading."
            )
    return rows


def _usable(graded: Graded, when: str) -> Graded:
    """In training, an unusable reply is one more that the model cannot give."""
    if (~graded.usable).mean() > MOST_UNUSABLE:
        advice = advice_on(graded.trouble or "") or f"Raise {argument('max_tokens')} for a model that reasons first."
        advice += f" Lower {argument('knowledge_rate')} if training did it."
        raise InputError(f"{when}, {graded.trouble}.\n{advice.strip()}")
    if graded.trouble:
        warn(f"{graded.trouble} {when}. They count as wrong in training, and are left out of the test.")
    return graded


def _taught(first: Graded, splits: Sequence[Split], recipe: Recipe, seed: int) -> np.ndarray:
    """Validation and test are treated alike, or the calibration would not hold on the test."""
    callers_own = any(each.split for each in first.questions)
    shares = np.where(first.correct, recipe.replay_share, recipe.teach_share)
    return np.array(
        [
            (split == "train" or not callers_own) and hash_uniform(question.id, "teach", seed) < share
            if question.teach is None
            else question.teach
            for question, split, share in zip(first.questions, splits, shares, strict=True)
        ]
    )


def _labels(
    channels: Channels, states: Sequence[Snapshot], first: Graded, last: Graded, examiner: Examiner
) -> np.ndarray:
    """(states, questions): what each state answers rightly."""
    labels = [first.correct] if len(states) > 1 else []
    for number, state in enumerate(states[1:-1], 1):
        state.restore()
        model, label = channels.use("knowledge"), f"Asking in state {number} of {len(states) - 1}"
        labels.append(examiner.ask(model, last.questions, label, scored=False).correct)
    states[-1].restore()
    if last.correct.all() or not last.correct.any():
        warn(
            "After stage 1 the training answers are all right or all wrong, so the channel has little to learn from. "
            f"Add questions, or change {argument('teach_share')}."
        )
    return np.array([*labels, last.correct])


def _calibrated(answerer: Answerer, graded: Graded, target: float | None) -> Answerer:
    """An unusable reply has no confidence to fit."""
    graded = graded.subset(np.flatnonzero(graded.usable))
    correct, feeling = graded.correct, answerer.feeling([each.prompt for each in graded.questions])
    if correct.all() or not correct.any():
        warn("The validation answers are all right or all wrong, so the confidence is plain likelihood. Add questions.")
    else:
        answerer = replace(answerer, stack=fit_stack(feeling, graded.log_likelihood, correct))
    if target is None:
        return answerer
    return replace(answerer, threshold=choose_threshold(target, answerer.confidence(feeling, graded.replies), correct))
