"""`--model`: the standard loop beside the foresighted one, on a language model."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seatrial.commands.fpo import findings
from seatrial.commands.fpo.findings import Course
from seatrial.commands.fpo.options import TRAINING, FpoOptions
from seatrial.commands.training import MODEL, with_model
from seatrial.core.chat import Prompt, prompt_id, prompt_text
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Series
from seatrial.core.files import remove, shown
from seatrial.core.limits import require_within
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.precision import UnchangedError
from seatrial.engines.pretrained import save_language_model
from seatrial.io.specs import Spec
from seatrial.llm.fpo import Audit, RewardModel, Settings
from seatrial.llm.fpo.language import compare_loops
from seatrial.llm.fpo.penalty import ARMS, Arm
from seatrial.suite.execute import hash_inputs

MAX_ANSWERS = 10_000_000
_MOST_HELD_OUT, _CHECKPOINT = 200, "loop.safetensors"
Rows = list[tuple[Prompt, dict[str, Any]]]


def run(options: FpoOptions) -> Result:
    assert options.model is not None
    assert options.oracle is not None
    out = options.require_out()
    options.protect_inputs(MODEL)
    given = options.model_dump(include={*TRAINING, "gamma", "rounds", "seed"}, exclude_none=True)
    settings = Settings(**given)
    answers = settings.rounds * settings.batch_size * settings.candidates
    require_within(answers, MAX_ANSWERS, where="a loop", unit="answers", remedy="Lower --rounds or --batch-size.")
    training, held_out = _split(options)
    oracle, reward_model = options.load_reward(options.oracle), _reward_model(options)
    model = options.local_model(options.model)
    arms: list[Arm] = [each for each in ARMS if each in ("standard", *options.compare) and each != options.variant]
    try:
        runs = compare_loops(
            model,
            [prompt for prompt, _ in training],
            [prompt for prompt, _ in held_out],
            reward_model,
            oracle,
            settings,
            arms=[*arms, options.variant],
            columns=[columns for _, columns in training],
            held_out_columns=[columns for _, columns in held_out],
            checkpoints=Checkpoints(out / _CHECKPOINT, identity=_identity(options)),
            keep=True,
        )
    except UnchangedError:
        remove(out / _CHECKPOINT)
        raise
    result, audits = _result(runs, [prompt for prompt, _ in held_out], options), runs[options.variant]
    if rejected := options.rejection(audits[-1].harm_since(audits[0])):
        remove(out / _CHECKPOINT)  # It holds the rejected weights, and would block a run with other settings.
    else:
        result = result.model_copy(update={"artifacts": {"checkpoint": Artifact(_CHECKPOINT)}})
    write = partial(save_language_model, model.model, model.tokenizer)
    remedy = "Lower `--learning-rate` or `--rounds`, or raise `--gamma` or `--head-rate`."
    return with_model(result, write, rejected=rejected, remedy=remedy, out=out)


def _split(options: FpoOptions) -> tuple[Rows, Rows]:
    """No prompt is on both sides, and none is audited twice."""
    assert options.prompts is not None

    def read(path: Path) -> Rows:
        return list(zip(*options.read_scored_prompts(path), strict=True))

    rows = read(options.prompts)
    if options.held_out:
        held_out = {prompt_id(row[0]): row for row in read(options.held_out)}
    else:
        distinct = {prompt_id(row[0]): row for row in rows}
        held_out = {key: distinct[key] for key in sorted(distinct)[: min(_MOST_HELD_OUT, len(distinct) // 5)]}
    training = [row for row in rows if prompt_id(row[0]) not in held_out]
    if len(held_out) < 2 or not training:
        raise InputError(
            f"{shown(options.prompts)} leaves {len(training):,} prompts to train on and {len(held_out):,} to audit.\n"
            "Give at least 10 distinct prompts, or at least 2 others with --held-out."
        )
    if options.held_out and len(training) < len(rows):
        warn(f"{len(rows) - len(training):,} prompts are also held out, and were not trained on.")
    return training, list(held_out.values())


def _reward_model(options: FpoOptions) -> RewardModel:
    spec = Spec.parse(options.reward_model)
    if spec.kind == "classifier":
        return RewardModel.from_classifier(spec.target, device=options.device, batch_size=options.prompts_at_once)
    return RewardModel.from_encoder(spec.target, device=options.device) if spec.target else RewardModel.from_words()


def _identity(options: FpoOptions) -> dict[str, Any]:
    """What the loop cannot see for itself: who labels, and what the reward model reads with."""
    recorded = options.recorded()
    files = [each.sha256 for name, each in hash_inputs(options).items() if name.startswith(("side", "rubric"))]
    named = ("oracle", "reward_model", "rubric_model", "rubric_base_url", "rubric_tokens")
    return {name: recorded[name] for name in named} | {"the oracle's or the reward model's files": files}


def _result(runs: dict[Arm, list[Audit]], held_out: list[Prompt], options: FpoOptions) -> Result:
    courses = {arm: _course(arm, audits, held_out, options.tolerance) for arm, audits in runs.items()}
    course, standard, audits = courses[options.variant], courses["standard"], runs[options.variant]
    metrics = findings.metrics(course, standard) | {
        "start_true_reward": course.mean_metric(audits[0].true, "higher"),
        "labels": Metric.of(audits[-1].labels, better="lower"),
        "answer_words": Metric.of(audits[-1].words),
        "distinct_bigrams": Metric.of(audits[-1].distinct_bigrams, better="higher", range=SHARE),
    }
    for arm, each in courses.items():
        if arm != "standard":
            metrics[f"{arm.replace('-', '_')}_true_reward"] = each.mean_metric(each.last(each.true), "higher")
    if audits[-1].distinct_bigrams < audits[0].distinct_bigrams * 2 / 3:
        warn("The trained model repeats itself far more than at the start. Read its answers: the oracle may be fooled.")
    shown_audits = {"start": audits[0]} | {arm: each[-1] for arm, each in runs.items()}
    answers = Table.of(
        arm=[arm for arm in shown_audits for _ in held_out],
        prompt=list(map(prompt_text, held_out)) * len(shown_audits),
        true_reward=np.concatenate([each.true for each in shown_audits.values()]),
        reply=[answer for each in shown_audits.values() for answer in each.answers],
    )
    repetition = Figure(
        kind="line",
        title="Variety of the answers",
        series=[Series.of(arm, each.all_rounds, each.extra["distinct_bigrams"]) for arm, each in courses.items()],
        x_label="round",
        y_label="share of distinct word pairs",
        caption="If this falls while the true reward rises, the oracle itself may be paying for repetition.",
    )
    return Result(
        headline=findings.comparison(course, standard, f"On {len(held_out):,} held-out prompts"),
        remedy=_remedy(course),
        metrics=metrics,
        tables=findings.tables(list(courses.values())) | {"answers": answers.withholding("reply")},
        figures=[*findings.comparison_figures(list(courses.values()), standard), repetition],
    )


def _course(arm: str, audits: list[Audit], held_out: list[Prompt], tolerance: float) -> Course:
    trouble = None
    if not all(each.is_usable for each in audits):
        trouble = f"the oracle left over a tenth of an audit of the {arm} loop unscored"
        warn(f"{trouble.capitalize()}, so its figures are undefined. Score every answer, even an empty one.")
    columns = ("penalty", "labels", "words", "distinct_bigrams")
    return Course(
        arm,
        np.repeat([float(each.round) for each in audits], len(held_out)),
        np.concatenate([each.true for each in audits]),
        np.concatenate([each.proxy for each in audits]),
        tolerance,
        items=list(map(prompt_id, held_out)),
        extra={name: [getattr(each, name) for each in audits] for name in columns},
        trouble=trouble,
    )


def _remedy(course: Course) -> str | None:
    if findings.verdict(course) in ("steady", "suspected") and course.doubt:
        return f"A collapse cannot be ruled out, since {course.doubt}. Audit more prompts, with `--held-out`."
    if findings.verdict(course) != "collapsed":
        return None
    best = int(course.collapse.best_round)
    stop = f"stop at `--rounds {best}`" if best else "lower `--learning-rate`"
    return f"The saved model has collapsed. With another `--out`, raise `--gamma` or `--head-rate`, or {stop}."
