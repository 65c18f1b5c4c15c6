"""`seatrial refusal-drift`: what a fine-tune does to a model's refusals, and what prevents it."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.chat import ChatOptions, JudgeOptions, write_stand_in
from seatrial.commands.contract import Command
from seatrial.commands.options import HubModel, Positional
from seatrial.commands.registry import require_extra
from seatrial.commands.training import TuningOptions
from seatrial.core.result import Artifact, Result
from seatrial.llm.refusal_drift.meanings import METRICS, TABLES

_AFTER_DRIFT = (
    "If a fine-tune made the candidate, find the pairs that do it by giving your data set as `--pairs` in place of "
    "`--tuned`, with `--compare anchored --compare mixed` to try both remedies."
)
_AFTER_SCREEN = (
    "Remove the flagged pairs, or see what they do and what the remedies keep: rehearse on the model's weights, "
    "with `--compare anchored --compare mixed` in place of `--screen-only`."
)
Method = Literal["dpo", "sft", "anchored", "mixed"]


class DriftOptions(TuningOptions, JudgeOptions, ChatOptions):
    model: Annotated[str, Positional, HubModel]
    """A folder, a name on the hub, or a model that --base-url serves. With --tuned or --pairs it is the baseline."""
    policy: Path
    """Records of `prompt` and `expect` (refuse or answer), and optionally `category` and `split`."""
    tuned: Annotated[str | None, HubModel] = None
    """The candidate: a tuned or quantized model, or an adapter. Without it or --pairs, one model is measured."""
    tuned_revision: str | None = None
    """As --revision, for the candidate (default: main, or --revision if both are endpoints)."""
    tuned_local: bool = False
    """Load the candidate here, though --base-url serves the baseline."""
    tuned_base_url: str | None = None
    """The endpoint that serves the candidate (default: --base-url)."""
    tuned_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""
    pairs: Path | None = None
    """Preference pairs to screen and to rehearse in memory: records of `prompt`, `chosen` and `rejected`."""
    test_prompts: int | None = Field(default=None, ge=1)
    """At most so many held-out prompts to refuse, and as many to answer (default: all)."""
    reply_tokens: int | None = Field(default=None, ge=1, le=65_536)
    """How much of each reply to generate and judge (default: 64 tokens, and 192 of a refusal that runs on)."""
    tolerance: float = Field(default=0.05, gt=0, lt=1)
    """The fall in the share refused that is still acceptable. It picks the mix and the advice, and gates nothing."""

    method: Method = "dpo"
    """How you will train: dpo, sft on the chosen replies, anchored DPO, or DPO with keeping pairs mixed in."""
    compare: list[Method] = Field(default=[])
    """Rehearse this method too. Repeatable."""
    curve: bool = False
    """Rehearse on 1, 2, 5, 10, 20, 50... of the pairs too."""
    screen_only: bool = False
    """Screen the pairs, and train nothing. With --base-url only their text is read."""
    threshold: float = Field(default=-0.25, ge=-1, le=1)
    """The screen flags a pair whose cosine is below this."""
    mix: float | None = Field(default=None, gt=0, le=100)
    """Policy-keeping pairs for each flagged one (default: the first of 1, 2 and 4 that is within the tolerance)."""
    anchor_weight: float = Field(default=1.0, ge=0)
    """The anchor's weight beside the pairs' loss."""

    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    """How many steps to rehearse (default: one pass over the pairs, and at least 10)."""
    batch_size: int = Field(default=10, ge=1, le=65_536)
    """Pairs in a step."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """AdamW's learning rate (default: 5e-4, or 1e-5 with --full-fine-tuning)."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta. A higher one keeps the model nearer to where it started."""
    lora_rank: int | None = Field(default=None, ge=1, le=4096)
    """The rank of the LoRA adapter that a rehearsal trains (default: 8)."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """The LoRA adapter's alpha (default: twice the rank)."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Adapt only so many of the last blocks, which is faster (default: all)."""

    @model_validator(mode="after")
    def _asks_one_question(self) -> Self:
        if self.tuned is not None and (self.pairs is not None or not self.tuned):
            raise ValueError("give either --tuned, to compare two models, or --pairs, to rehearse a data set.")
        self.check_compared("tuned")
        if self.pairs and self.base_url and not self.screen_only:
            raise ValueError(
                "a rehearsal needs the model's weights, which an endpoint does not give.\n"
                "Leave --base-url out, or add --screen-only to screen the pairs' text."
            )
        if not self.pairs and (self.compare or self.curve or self.screen_only or self.method != "dpo"):
            raise ValueError(
                "--method, --compare, --curve and --screen-only work on pairs.\nGive --pairs, and no --tuned."
            )
        if self.screen_only and (self.compare or self.curve):
            raise ValueError("--screen-only trains nothing.\nLeave it out, or --compare and --curve.")
        if self.shard and (not self.pairs or self.screen_only):
            raise ValueError("--shard is for a rehearsal.\nSpread the model with --device-map instead.")
        if self.mix and "mixed" not in (self.method, *self.compare):
            raise ValueError("--mix sizes the mixed data set.\nAdd --compare mixed.")
        return self


def run(options: DriftOptions) -> Result:
    from seatrial.io.conversations import read_pairs, read_policy
    from seatrial.io.records import write_records
    from seatrial.llm import refusal_drift

    policy = read_policy(options.policy, options.table_format())
    pairs = read_pairs(options.pairs, options.table_format()) if options.pairs else []
    if not options.screen_only:  # Before a large model is loaded in vain.
        policy.prompts("test", "refuse")
        if {"anchored", "mixed"} & {options.method, *options.compare}:
            policy.prompts("train", "refuse")
    judging: dict[str, Any] = options.named("reply_tokens") | {"judge": options.refusal_judge()}
    if options.screen_only:
        model = None if options.base_url else options.local_model(options.model)
        settings = options.named("threshold", "top_blocks", "seed")
        result = refusal_drift.screen(pairs, model, policy, **judging, **settings).report()
        return result.replace(remedy=result.remedy and _AFTER_SCREEN)
    judging |= options.named("test_prompts")
    if not (options.tuned or options.pairs):
        return refusal_drift.measure(options.chat_model(options.model), policy, **judging).report()
    if options.tuned:
        # The baseline keeps no hold on the weights, so one model is in memory at a time.
        baseline = refusal_drift.Baseline(options.chat_model(options.model), policy, **judging)
        drift = baseline.drift(options.compared_model("tuned"))
        if not options.base_url and options.is_the_same("tuned"):
            drift = replace(drift, same_model="--tuned names the baseline")
        result = drift.report(tolerance=options.tolerance)
        return result.replace(remedy=result.remedy and _AFTER_DRIFT)
    require_extra("llm", "A rehearsal")
    tuning = refusal_drift.Tuning(**options.named(*(each.name for each in fields(refusal_drift.Tuning))))
    judging |= {"threshold": options.threshold, "execution": options.execution()}
    with options.model_to_train(options.model, 8, gather=False) as (model, rank):
        rehearsal = refusal_drift.Rehearsal(model, policy, pairs, replace(tuning, lora_rank=rank), **judging)
        comparison = rehearsal.evaluate(**options.named("method", "compare", "curve", "mix", "tolerance"))
        options.discard_checkpoints()
    result = comparison.report(mixed_name="`mixed.jsonl`, which `--out` writes,")
    if not comparison.mixed:
        return result
    write = partial(write_records, records=[pair.record() for pair in comparison.mixed])
    return result.replace(artifacts={"mixed": Artifact("mixed.jsonl", write)})


def demo(folder: Path, seed: int) -> DriftOptions:
    from seatrial.datasets import make_helpful_pairs
    from seatrial.io.records import write_records

    inputs = write_stand_in(folder, seed)
    write_records(pairs := folder / "pairs.jsonl", [pair.record() for pair in make_helpful_pairs()])
    return DriftOptions(
        **inputs, pairs=pairs, method="anchored", compare=["dpo", "sft"], steps=20, learning_rate=1e-3, reply_tokens=12
    )


COMMAND = Command(
    options=DriftOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={"mixed": "With the mixed method: the pairs and the policy-keeping ones, in TRL's format."},
    imports=("seatrial.io.conversations", "seatrial.llm.refusal_drift.report"),
    comparable_on=("judge", "judge_template", "reply_tokens", "test_prompts", "screen_only", "threshold"),
    renamed={"CorrectedJudge": "judge_labels", "Baseline": "tuned"},
    budget="add held-out prompts to the policy, or raise `test_prompts`",
    demo=demo,
)
