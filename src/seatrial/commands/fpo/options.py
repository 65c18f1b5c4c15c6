"""The options of `seatrial fpo`, which watches a log, simulates a loop, or runs one on a language model."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.options import HoldsSpec, HubModel
from seatrial.commands.rewards import DEFAULT_ENCODER, RewardOptions, checked_reward
from seatrial.commands.training import SavingOptions
from seatrial.io.specs import Spec

Mode = Literal["log", "environment", "model"]
_LOOP = {"variant", "gamma", "rounds", "compare"}
TRAINING = {
    *("batch_size", "candidates", "reply_tokens", "temperature", "top_p", "learning_rate", "rank", "top_blocks"),
    *("head_rate", "oracle_scale", "warm_up", "audits"),
}
_OWN: dict[Mode, set[str]] = {
    "log": {"round_column", "proxy_column", "audited_column", "arm"},
    "environment": {*_LOOP, "label_noise", "seeds", "sweep"},
    "model": {*_LOOP, *TRAINING, "prompts", "held_out", "oracle", "reward_model", "keep_worse"},
}


class FpoOptions(RewardOptions, SavingOptions):
    log: Path | None = None
    """Your own loop's log: a table with the columns round, proxy and audited (higher is better)."""
    environment: Literal["linear", "best-of-n", "neural"] | None = None
    """Simulate the loop where the truth is known (default, without a log or a model: linear)."""
    model: Annotated[str | None, HubModel] = None
    """Run the loop on this language model: a folder or a name on the hub."""
    tolerance: float = Field(default=0.15, ge=0, lt=1)
    """The share of its gain that a loop may give back before that is a collapse."""

    round_column: str | None = None
    """The log's column of rounds, if it has another name."""
    proxy_column: str | None = None
    """Its column of the reward model's scores, likewise."""
    audited_column: str | None = None
    """Its column of audited scores, likewise."""
    arm: str | None = None
    """Which loop to judge, if the log's column "arm" names several."""

    variant: Literal["relaxed", "practical"] = "relaxed"
    """The foresighted score: relaxed needs a label for every candidate, and practical for none."""
    gamma: float | None = Field(default=None, ge=0, le=1e6)
    """The weight of its penalty (default: the environment's own; on a model 8 if relaxed, and 1 if practical)."""
    rounds: int | None = Field(default=None, ge=1, le=100_000)
    """How many rounds (default: the environment's own, and 125 on a model)."""
    compare: list[Literal["practical", "relaxed", "labels-only"]] = Field(default=[])
    """On a model, one more arm to run beside the standard one; an environment runs all. Repeatable."""

    label_noise: float = Field(default=0.0, ge=0, le=1e6)
    """The standard deviation of the noise in an environment's labels."""
    seeds: int = Field(default=20, ge=2, le=1000)
    """How many runs of the environment."""
    sweep: list[Annotated[float, Field(ge=0, le=1e6)]] = Field(default=[], max_length=50)
    """Another gamma to try in the environment. Repeatable."""

    prompts: Path | None = None
    """The prompts to train on, with any columns that the oracle needs."""
    held_out: Path | None = None
    """The prompts to audit on (default: a fifth of the prompts, at most 200, which training then leaves out)."""
    oracle: Annotated[str | None, HoldsSpec] = None
    """What stands for people's judgement: python:FILE.py:FUNCTION, classifier:MODEL, judge:RUBRIC_FILE or a rule."""
    reward_model: Annotated[str, HoldsSpec] = f"encoder:{DEFAULT_ENCODER}"
    """What the loop retrains: the head of classifier:MODEL, or a new head on encoder:MODEL or on `words`."""
    batch_size: int = Field(default=4, ge=1, le=1024)
    """Prompts in a round."""
    candidates: int = Field(default=8, ge=2, le=256)
    """Answers sampled for each."""
    reply_tokens: int = Field(default=32, ge=1, le=65_536)
    """The most tokens of an answer."""
    temperature: float = Field(default=0.8, gt=0)
    """Of the sampling."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Likewise."""
    learning_rate: float = Field(default=2e-4, gt=0)
    """The policy's."""
    rank: int = Field(default=16, ge=0, le=1024)
    """Of the LoRA adapters; 0 trains every weight."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Adapt only so many of the top blocks, which is faster."""
    head_rate: float = Field(default=1.0, ge=0, le=8)
    """The reward model's step size, relative to the size of its features."""
    oracle_scale: float | None = Field(default=None, gt=0)
    """The difference in the oracle's score that counts as one logit (default: its spread on the starting model)."""
    warm_up: int = Field(default=64, ge=1, le=100_000)
    """How many labelled pairs a new head is first fitted to."""
    audits: int = Field(default=10, ge=1, le=1000)
    """How often to score the held-out prompts after the start."""

    @property
    def mode(self) -> Mode:
        return "log" if self.log else "environment" if self.model is None else "model"

    @field_validator("oracle")
    @classmethod
    def _is_a_reward(cls, text: str | None) -> str | None:
        return text if text is None else checked_reward(text)

    @field_validator("reward_model")
    @classmethod
    def _has_a_head(cls, text: str) -> str:
        spec = Spec.parse(text)
        if (spec.kind, bool(spec.target)) not in (("classifier", True), ("encoder", True), ("words", False)):
            raise ValueError("expected classifier:MODEL, encoder:MODEL or words.")
        return text

    @model_validator(mode="after")
    def _is_one_job(self) -> Self:
        if sum(each is not None for each in (self.log, self.environment, self.model)) > 1:
            raise ValueError("give only one of --log, --environment and --model.")
        for name in sorted(set().union(*_OWN.values()) - _OWN[self.mode]):
            if getattr(self, name) != type(self).model_fields[name].default:
                homes = " or ".join(f"--{mode}" for mode, names in _OWN.items() if name in names)
                raise ValueError(f"--{name.replace('_', '-')} goes with {homes}.\nGive that too, or leave it out.")
        if self.mode == "model" and not (self.prompts and self.oracle):
            raise ValueError("--model needs --prompts FILE, and an --oracle that labels the answers.")
        if self.top_blocks and not self.rank:
            raise ValueError("--top-blocks places adapters, and --rank 0 has none.\nLeave one of them out.")
        return self
