"""`seatrial foam`: would the FOAM optimizer train a model on this text better than AdamW?"""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.foam.options import FoamOptions
from seatrial.core.result import Result


def run(options: FoamOptions) -> Result:
    from seatrial.commands.foam.findings import describe
    from seatrial.commands.foam.sweep import Sweep, entrants
    from seatrial.commands.foam.task import prepare

    sweep = Sweep(prepare(options), options)
    result = describe(sweep.all_trials(entrants(options)), options, sweep.task.unit, sweep.untrained_loss())
    sweep.close()
    return result


def demo(folder: Path, seed: int) -> FoamOptions:
    from seatrial.engines.tiny import sample_text

    text = folder / "text.txt"
    text.write_text(sample_text(), encoding="utf-8")
    rates = [0.001, 0.003, 0.01, 0.03, 0.1]
    return FoamOptions(text=text, learning_rate=rates, steps=120, layers=1, width=48, context=16, windows=128)


COMMAND = Command(
    options=FoamOptions,
    run=run,
    metrics={
        "validation_loss": "FOAM's held-out loss at its best rate, as the mean over the seeds.",
        "gain": "AdamW's loss at its own best rate, minus FOAM's. Above 0, FOAM helps.",
        "step_share": "The share of the steps after which FOAM has reached AdamW's final loss.",
        "state_bytes": "The size of FOAM's state for this model.",
        "time_share": "FOAM's training time to AdamW's final loss, over AdamW's. It depends on the machine.",
        "state_ratio": "FOAM's state over AdamW's.",
        "best_rate": "The learning rate that suited FOAM best.",
        "rate_range": "The highest over the lowest of the rates at which FOAM beat the best AdamW; 0 if it did not.",
        "gain_over_muon": "Muon's loss at its own best rate, minus FOAM's.",
    },
    tables={
        "optimizers": "Each optimizer at its best rate, and what it needs to match AdamW's final loss.",
        "runs": "Every run. Rates are chosen by `choosing_loss`, on other windows than `validation_loss`.",
        "curves": "The held-out loss in the course of every run.",
    },
    imports=("seatrial.commands.foam.findings",),
    comparable_on=("steps", "batch_size", "context", "layers", "width", "heads", "windows"),
    budget="raise `seeds`",
    demo=demo,
)
