"""`seatrial knowing train`."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seatrial.commands.knowing.figures import figures_of, training_figure
from seatrial.commands.knowing.findings import (
    auroc_of,
    came_apart,
    drift_metrics,
    fallen,
    metric,
    metrics_of,
    standing,
    update_metrics,
)
from seatrial.commands.knowing.options import TrainOptions
from seatrial.commands.knowing.tables import mean, ranking, table_of, tables_of
from seatrial.commands.training import MODEL, with_model
from seatrial.core.errors import warn
from seatrial.core.result import Metric, Result, Table
from seatrial.io.answerers import base_of, write_answerer
from seatrial.io.questions import read_questions
from seatrial.llm.knowing import Quality, Recipe
from seatrial.llm.knowing.metrics import share_of
from seatrial.llm.knowing.training import Trained, train

_MOST_LOST = 0.1


def run(options: TrainOptions) -> Result:
    _require_room(options)
    questions = read_questions(options.questions, options.table_format())
    stated = options.model_dump(include={each.name for each in fields(Recipe)})
    recipe = Recipe(reasoning={"auto": None, "short": False, "reasoned": True}[options.policy_form], **stated)
    arguments = options.shared()
    trained = train(options.local_model(options.model), questions, recipe, **arguments)
    found, metrics = trained.assessment, _metrics(trained)
    _caution(metrics)
    result = Result(
        headline=_headline(trained),
        metrics=metrics,
        tables={"stages": stages_table(trained).shared()} | tables_of(found) | {"teaching": _teaching(trained)},
        figures=[*figures_of(found, "verbal"), training_figure(trained.curves)],
    )
    write = partial(write_answerer, trained.answerer, base=options.model)
    remedy = "Lower `--knowledge-rate` or `--knowledge-epochs`, or raise `--replay-share`."
    return with_model(result, write, rejected=options.rejection(trained.harm), remedy=remedy, out=options.out)


def _require_room(options: TrainOptions) -> None:
    options.require_out()
    below = base_of(Path(options.model))
    options.protect_inputs(MODEL, also=[Path(below)] if below else [])


def _caution(metrics: dict[str, Metric]) -> None:
    if (lost := metrics["lost_share"].value or 0) > _MOST_LOST:
        warn(
            f"Stage 1 lost {lost:.0%} of the answers that were right. "
            "Replay more of them, or lower --knowledge-rate or --knowledge-epochs."
        )
    shipped = metrics["selective_accuracy"].low or 0
    if "policy_accuracy" in metrics and (metrics["policy_accuracy"].high or 0) < shipped:
        warn("The policy of stage 3 answers worse than the confidence does. Keep to the confidence, the default.")


def _metrics(trained: Trained) -> dict[str, Metric]:
    found, update = trained.assessment, trained.update
    own, left_alone = metrics_of(found), np.array([not each.teach for each in trained.questions])
    metrics = {name: own[name] for name in ("auroc", "ece", "accuracy", "likelihood_auroc")}
    metrics |= {"channel_auroc": auroc_of("channel", found)} | own | update_metrics(update)
    unreplayed = share_of(update.lost[left_alone & update.was_correct])
    metrics["lost_share_unreplayed"] = metric(unreplayed, "lower", "every right answer was replayed")
    if "verbal" in found.drift:
        metrics |= drift_metrics(found, "verbal")
    if policy := trained.conduct.get("policy"):
        unscored = len(found.unscored)
        metrics["policy_coverage"] = metric(share_of(policy.answered, unscored), "higher")
        metrics["policy_accuracy"] = metric(
            share_of(policy.right[policy.answered], unscored), "higher", "it answers nothing"
        )
    return metrics


def stages_table(trained: Trained) -> Table:
    found, rows = trained.assessment, []

    def add(stage: str, score: str, quality: Quality, answered: np.ndarray, right: np.ndarray, **more: Any) -> None:
        outcome = {"coverage": mean(answered), "selective_accuracy": mean(right[answered])}
        rows.append({"stage": stage, "score": score} | ranking(quality) | outcome | more)

    def add_score(stage: str, name: str) -> None:
        if name in found.scores:
            add(stage, name, found.qualities[name], found.scores[name] >= 0.5, found.correct)

    if found.update and (drift := found.drift.get("verbal")):
        add("before", "verbal", drift.before, drift.old_scores >= 0.5, found.update.was_correct)
    add_score("1 knowledge", "verbal")
    add_score("1 knowledge", "likelihood")
    add_score("2 feeling", "channel")
    for name, each in trained.conduct.items():
        add(f"3 {name}", "judgment", each.judgment, each.answered, each.right, reward=each.reward)
    add("shipped", "confidence", found.qualities["confidence"], found.answered, found.correct)
    return table_of(rows)


def _teaching(trained: Trained) -> Table:
    """The facts that were lost come first."""
    update = trained.update
    order = np.argsort(~update.lost, kind="stable")
    asked = [trained.questions[row] for row in order]
    return Table.of(
        question=[each.text for each in asked],
        split=[each.split for each in asked],
        taught=[each.teach for each in asked],
        was_correct=update.was_correct[order],
        correct=update.correct[order],
    )


def _headline(trained: Trained) -> str:
    found, update = trained.assessment, trained.update
    held_out = f"{len(found.questions):,} test questions, {standing(found)}."
    if not trained.curves["knowledge"]:
        return f"On {held_out}"
    stale = f", and {came_apart(found, 'verbal')}" if "verbal" in fallen(found) else ""
    was, now = update.was_correct.mean(), update.correct.mean()
    return f"Teaching took accuracy from {was:.0%} to {now:.0%}{stale}; on {held_out}"
