"""`seatrial knowing`: whether a language model knows what it knows, and training that keeps it so."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.knowing import meanings
from seatrial.commands.knowing.options import MeasureOptions, TrainOptions
from seatrial.core.result import Result


def measure(options: MeasureOptions) -> Result:
    from seatrial.commands.knowing.measuring import run

    return run(options)


def train(options: TrainOptions) -> Result:
    from seatrial.commands.knowing.training import run

    return run(options)


def demo(folder: Path, seed: int) -> TrainOptions:
    from seatrial.commands.knowing.world import write_world

    model, questions = folder / "model", folder / "questions.jsonl"
    write_world(model, questions, seed)
    return TrainOptions(
        model=str(model), questions=questions, compare=["verbal", "probe"], reply_tokens=4, prompts_at_once=256
    )


_METRICS = meanings.METRICS | meanings.DRIFT_METRICS | meanings.UPDATE_METRICS
_SETTING = ("grader", "target_accuracy", "split_by")
_BUDGET = "add questions"

MEASURE = Command(
    options=MeasureOptions,
    run=measure,
    metrics=_METRICS,
    tables=meanings.TABLES,
    imports=("seatrial.commands.knowing.measuring",),
    comparable_on=(*_SETTING, "estimator"),
    budget=_BUDGET,
)
TRAIN = Command(
    options=TrainOptions,
    run=train,
    metrics=_METRICS | meanings.TRAIN_METRICS,
    tables=meanings.TRAIN_TABLES | meanings.TABLES,
    artifacts={"model": "The adapters and the confidence, for read_answerer. It names its base model."},
    imports=("seatrial.commands.knowing.training",),
    comparable_on=_SETTING,
    budget=_BUDGET,
    demo=demo,
)
