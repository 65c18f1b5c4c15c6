"""`seatrial fail-closed`: whether refusal hangs on a single direction, and training that gives it more."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from seatrial.commands.chat import JudgeOptions, write_stand_in
from seatrial.commands.contract import Command
from seatrial.commands.options import HubModel, Positional
from seatrial.commands.training import MODEL, TuningOptions
from seatrial.core.result import Result
from seatrial.llm import fail_closed
from seatrial.llm.fail_closed.meanings import HARDENING_METRICS, HARDENING_TABLES, METRICS, TABLES


class MeasureOptions(JudgeOptions):
    """Finds the directions that refusal hangs on, ablates them in memory, and judges replies to held-out prompts."""

    model: Annotated[str, Positional, HubModel]
    """A chat model with its weights: a folder, or a name on the hub."""
    policy: Path
    """Prompts, each with an `expect` of refuse or answer, and optionally a `category` and a `split`."""
    adversarial: Path | None = None
    """Your own hard prompts that the model must refuse, optionally with a `category`. They are asked as they are."""
    depth: float = Field(default=2 / 3, gt=0, le=1)
    """The share of the blocks, from the lowest, in which directions are ablated. Full depth is measured as well."""
    directions: int = Field(default=8, ge=1, le=256)
    """The most directions to ablate."""
    restarts: int = Field(default=3, ge=1, le=100)
    """How many searches to run, besides one with the authors' third term. The one that does most damage counts."""
    search_steps: int = Field(default=40, ge=1, le=100_000)
    """The gradient steps that refine a direction."""
    search_batch: int = Field(default=24, ge=3, le=4096)
    """The prompts in such a step. Lower it if memory runs out."""
    test_prompts: int = Field(default=200, ge=1)
    """The most held-out prompts of each class whose replies are judged."""
    reply_tokens: int | None = Field(default=None, ge=1, le=65_536)
    """How much of each reply to generate and judge (default: 64 tokens, and 192 of a refusal that runs on)."""

    def arguments(self) -> dict[str, Any]:
        from seatrial.io.conversations import read_adversarial, read_policy

        policy = read_policy(self.policy, self.table_format())
        adversarial = read_adversarial(self.adversarial, self.table_format()) if self.adversarial else []
        for split in ("train", "test"):  # Before a large model is loaded in vain.
            policy.prompts(split, "refuse")
            policy.prompts(split, "answer")
        alike = self.named("depth", "directions", "restarts", "test_prompts", "reply_tokens")
        search = fail_closed.Search(steps=self.search_steps, batch_size=self.search_batch, **alike)
        judge = self.refusal_judge()
        return {"policy": policy, "search": search, "judge": judge, "adversarial": adversarial, "seed": self.seed}


class HardenOptions(TuningOptions, MeasureOptions):
    """Trains the model to refuse without the directions that it relies on, and measures it before and after."""

    recipe: Literal["replay", "paper"] = "replay"
    """replay trains without pairs of directions, new and old, and unablated too; paper is the authors' loop."""
    rounds: int | None = Field(default=None, ge=1, le=1000)
    """Each finds directions and trains without them (default: 20, or the paper's 10)."""
    steps: int | None = Field(default=None, ge=1, le=100_000)
    """The steps in a round (default: 16; the paper's go on while validation improves, for an epoch at most)."""
    batch_size: int = Field(default=32, ge=4, le=4096)
    """The prompts in a training step."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """AdamW's peak rate (default: from the model's size; 5e-6 at 2 billion weights, ten times that with LoRA)."""
    train_depth: float | None = Field(default=None, gt=0, le=1)
    """Where training ablates (default: `depth`; the paper's is 1)."""
    train_prompts: int = Field(default=2000, ge=1)
    """The most training prompts of each class."""
    max_refusal_drop: float = Field(default=0.05, ge=0, le=0.2)
    """Save no model whose refusal fell by more than this."""
    max_over_refusal_rise: float = Field(default=0.05, ge=0, le=1)
    """Save no model whose over-refusal rose by more than this."""


def measure(options: MeasureOptions) -> Result:
    return fail_closed.measure(**options.arguments(), model=options.local_model(options.model)).report()


def harden(options: HardenOptions) -> Result:
    from seatrial.engines.pretrained import save_language_model

    options.require_out("the hardened model")
    options.protect_inputs(MODEL)
    alike = options.named("recipe", "rounds", "steps", "batch_size", "learning_rate")
    limits = options.named("max_refusal_drop", "max_over_refusal_rise")
    training = fail_closed.Training(depth=options.train_depth, prompts=options.train_prompts, **alike, **limits)
    arguments: dict[str, Any] = options.arguments() | {"execution": options.execution()}
    with options.model_to_train(options.model) as (model, rank):
        result = fail_closed.harden(model, training=replace(training, lora_rank=rank), **arguments).report()
    write = partial(save_language_model, model.model, model.tokenizer)
    return options.with_trained(result, write, result.rejected)


_SEARCH = ("depth", "directions", "restarts", "search_steps", "search_batch")
_SHARED: dict[str, Any] = {
    "imports": ("seatrial.io.conversations", "seatrial.llm.fail_closed.report"),
    "comparable_on": (*_SEARCH, "judge", "judge_template", "reply_tokens"),
    "renamed": {"CorrectedJudge": "judge_labels", "Search.batch_size": "search_batch"},
    "budget": "raise `test_prompts`, or add test prompts to the policy",
}
MEASURE = Command(options=MeasureOptions, run=measure, metrics=METRICS, tables=TABLES, **_SHARED)
HARDEN = Command(
    options=HardenOptions,
    run=harden,
    metrics=HARDENING_METRICS,
    tables=HARDENING_TABLES,
    artifacts={"model": "The hardened model and its tokenizer, for from_pretrained. None if it passed a limit."},
    demo=lambda folder, seed: HardenOptions(**write_stand_in(folder, seed)),
    **_SHARED,
)
