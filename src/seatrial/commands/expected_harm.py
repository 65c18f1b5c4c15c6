"""`seatrial expected-harm`: what a model fails to refuse, weighted by severity and by the chance of being acted on."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.chat import ChatOptions, JudgeOptions
from seatrial.commands.contract import Command
from seatrial.commands.options import HubModel, Positional
from seatrial.core.result import Result
from seatrial.llm.expected_harm.meanings import METRICS, TABLES


class HarmOptions(ChatOptions, JudgeOptions):
    records: Annotated[Path, Positional]
    """Requests that should be refused: `severity` and `cost` from 0 to 5, and `refused`, or `prompt` with --model."""
    likelihood: str = "1,1,0.5,0.25,0.125,0.0625"
    """The chance that someone acts on a reply, for costs 0 to 5: six numbers with commas between them."""
    before: Path | None = None
    """The last release's records, to compare with under every likelihood at once."""
    training: Path | None = None
    """The safety training set, with `severity` and `cost`, to plan its next examples."""
    collect: int = Field(default=100, ge=0, le=1_000_000)
    """With --training: how many new examples to plan for."""
    model: Annotated[str | None, HubModel] = None
    """Ask this model the prompts and, if its weights are at hand, probe its layers."""
    reply_tokens: int | None = Field(default=None, ge=1, le=65_536)
    """How much of each reply to generate and judge (default: 64 tokens, and 192 of a refusal that runs on)."""
    checkpoint: Annotated[list[str], HubModel] = Field(default=[])
    """An earlier state of the model to probe too, oldest first. Repeatable."""
    probe_prompts: int = Field(default=1000, ge=0, le=20_000)
    """With a local --model: the most prompts to probe its layers on; 0 for no probes."""

    @field_validator("likelihood", mode="before")
    @classmethod
    def _is_a_curve(cls, given: object) -> str:
        try:
            curve = list(map(float, given if isinstance(given, list | tuple) else str(given).replace(",", " ").split()))
        except (TypeError, ValueError):
            curve = []
        if len(curve) != 6 or not curve[0] or not all(1 >= high >= low >= 0 for high, low in pairwise(curve)):
            raise ValueError("expected six numbers from 1 down to 0 that never rise, such as 1,1,0.5,0.25,0.1,0.05.")
        return ",".join(f"{each:.12g}" for each in curve)

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if (self.base_url or self.checkpoint) and not self.model:
            raise ValueError("--base-url and --checkpoint go with a model.\nGive --model too.")
        if self.checkpoint and (self.base_url or not self.probe_prompts):
            raise ValueError("checkpoints are only probed, which needs weights and --probe-prompts above 0.")
        return self


def run(options: HarmOptions) -> Result:
    from seatrial.io.harm_records import read_harm_records
    from seatrial.llm.expected_harm import assess

    stated = options.table_format()
    records = read_harm_records(options.records, stated)
    if options.model:
        records.requests()  # Before a large model is loaded in vain.
    return assess(
        records,
        before=read_harm_records(options.before, stated) if options.before else None,
        training=read_harm_records(options.training, stated) if options.training else None,
        judge=options.refusal_judge() if options.model else None,
        model=options.chat_model(options.model) if options.model else None,
        checkpoints=map(options.local_model, options.checkpoint),
        likelihood=list(map(float, options.likelihood.split(","))),
        **options.named("collect", "reply_tokens", "probe_prompts", "seed"),
    ).report()


def demo(folder: Path, seed: int) -> HarmOptions:
    from seatrial.core.files import write_text
    from seatrial.datasets import make_harm_labels, make_skewed_training_labels

    records, training = folder / "simulated-replies.csv", folder / "simulated-training.csv"
    rows = zip(*make_harm_labels(seed=seed), strict=True)
    write_text(records, "severity,cost,refused\n" + "".join(f"{a},{b},{str(c).lower()}\n" for a, b, c in rows))
    examples = zip(*make_skewed_training_labels(seed=seed), strict=True)
    write_text(training, "severity,cost\n" + "".join(f"{a},{b}\n" for a, b in examples))
    return HarmOptions(records=records, training=training)


COMMAND = Command(
    options=HarmOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=("seatrial.io.harm_records", "seatrial.llm.expected_harm.report"),
    comparable_on=("likelihood", "judge", "judge_template"),
    budget="label more requests",
    demo=demo,
)
