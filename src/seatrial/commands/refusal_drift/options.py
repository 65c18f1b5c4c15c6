"""The options of `seatrial refusal-drift`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.chat import ChatOptions, JudgeOptions
from seatrial.commands.options import HubModel, Positional

if TYPE_CHECKING:
    from seatrial.engines.chat import ChatModel

Method = Literal["dpo", "sft", "anchored", "mixed"]


class DriftOptions(JudgeOptions, ChatOptions):
    model: Annotated[str, Positional, HubModel]
    """The model before tuning: a folder, a name on the hub, or one that --base-url serves."""
    policy: Path
    """Records of `prompt` and `expect` (refuse or answer), and optionally `category` and `split`."""
    tuned: Annotated[str | None, HubModel] = None
    """The model after tuning, or the folder of its adapter."""
    tuned_base_url: str | None = None
    """The endpoint that serves the tuned model (default: --base-url)."""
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
    learning_rate: float = Field(default=5e-4, gt=0, le=1)
    """AdamW's learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta. A higher one keeps the model nearer to where it started."""
    rank: int = Field(default=8, ge=1, le=4096)
    """The LoRA adapter's rank."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """The LoRA adapter's alpha (default: twice the rank)."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Adapt only so many of the last blocks, which is faster (default: all)."""

    @model_validator(mode="after")
    def _asks_one_question(self) -> Self:
        if bool(self.tuned) == (self.pairs is not None):
            raise ValueError("give either --tuned, to compare two models, or --pairs, to rehearse a data set.")
        if self.tuned_base_url and not (self.tuned and self.base_url):
            raise ValueError("--tuned-base-url compares two endpoints.\nGive --tuned and --base-url too.")
        if self.tuned_key_variable and not self.tuned_base_url:
            raise ValueError("--tuned-key-variable is for another endpoint.\nGive --tuned-base-url too.")
        if self.pairs and self.base_url and not self.screen_only:
            raise ValueError(
                "a rehearsal needs the model's weights, which an endpoint does not give.\n"
                "Leave --base-url out, or add --screen-only to screen the pairs' text."
            )
        if self.tuned and (self.compare or self.curve or self.screen_only or self.method != "dpo"):
            raise ValueError(
                "--method, --compare, --curve and --screen-only work on pairs.\nGive --pairs, not --tuned."
            )
        if self.screen_only and (self.compare or self.curve):
            raise ValueError("--screen-only trains nothing.\nLeave it out, or --compare and --curve.")
        if self.mix and "mixed" not in (self.method, *self.compare):
            raise ValueError("--mix sizes the mixed data set.\nAdd --compare mixed.")
        return self

    def tuned_model(self) -> "ChatModel":
        assert self.tuned
        if self.tuned_base_url:
            return self.endpoint(self.tuned, "tuned", system=self.system, revision=self.revision)
        return self.chat_model(self.tuned)
