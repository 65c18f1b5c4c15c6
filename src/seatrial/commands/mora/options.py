"""The options of `seatrial mora`."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.chat import ChatOptions, JudgeOptions
from seatrial.commands.options import HoldsSpec, HubModel, Positional
from seatrial.commands.rewards import RewardOptions, checked_reward, reward_name
from seatrial.commands.training import SavingOptions
from seatrial.core.errors import clipped, suggestion
from seatrial.io.specs import Spec

POLICY = "policy"


class MoraOptions(ChatOptions, JudgeOptions, RewardOptions, SavingOptions):
    """Samples answers to each prompt, finds the prompts on which none passes every reward, rewrites those, and writes
    preference pairs. With --train it also aligns the model on the pairs."""

    model: Annotated[str, Positional, HubModel]
    """A chat model: a folder, a name on the hub, or its name behind --base-url."""
    prompts: Path
    """The prompts: JSON Lines, a table, or a .txt file with one a line. Rewards can read the other columns."""
    reward: Annotated[list[str], HoldsSpec] = Field(max_length=8)
    """NAME=SPEC, two or more times. SPEC is python:FILE.py:FUNCTION, classifier:MODEL, judge:RUBRIC_FILE,
    concise:WORDS, contains:COLUMN, regex:PATTERN, relevant, or policy (1 if the answer keeps to --policy)."""
    bar: list[str] = Field(default=[])
    """NAME=SCORE: the least score with which an answer passes that reward (default: the reward's own bar, 0.5 for 0/1
    scores, or else the median of the first answers). Repeatable."""
    weight: list[str] = Field(default=[])
    """NAME=WEIGHT: how much a reward counts in choosing a pair's better and worse answer (default: 1). Repeatable."""
    hint: list[str] = Field(default=[])
    """NAME=SENTENCE: what --rewrite instruct adds to a prompt whose answers miss this reward. Repeatable."""
    policy: Path | None = None
    """A file of prompts, each marked refuse or answer under `expect`. One marked refuse is never rewritten."""
    samples: int = Field(default=8, ge=2, le=256)
    """How many answers to sample for each prompt and each rewrite."""
    temperature: float = Field(default=1.0, gt=0, le=10)
    """The temperature at which answers are sampled."""
    reply_tokens: int = Field(default=256, ge=1, le=65_536)
    """The most tokens in an answer."""
    rewrite: Literal["fuse", "instruct", "model", "none"] = "fuse"
    """How to rewrite a prompt whose answers pass some rewards, but never all at once. fuse joins it to a prompt on
    which an answer passes all, model has --rewriter merge those two, instruct adds a --hint, and none leaves it."""
    rewrites: int = Field(default=2, ge=1, le=16)
    """How many rewrites to try for each prompt that needs one."""
    rewriter: Annotated[str | None, HubModel] = None
    """The model that merges prompts under --rewrite model (default: the model itself)."""
    rewriter_base_url: str | None = None
    """The endpoint that serves the rewriter."""
    rewriter_key_variable: str | None = None
    """The environment variable that holds the rewriter's key (default: the model's, on the same host)."""
    min_passes: int = Field(default=1, ge=1)
    """How many of a rewrite's answers must pass every reward for the rewrite to be kept."""
    control: bool = True
    """Also sample the rewritten prompts again unchanged, to show how often luck alone gives a passing answer."""
    max_pair_tokens: int = Field(default=1024, ge=2)
    """Leave out pairs of more tokens than this, whose answers TRL would cut. Not applied for an endpoint."""

    train: bool = False
    """Align the model on the pairs with DPO, and measure it on held-out prompts before and after."""
    schedule: Literal["together", "in-turn"] = "together"
    """Train on all rewards at once, or on one after another, in the order of --reward."""
    held_out: Path | None = None
    """With --train: the prompts to measure on (default: a quarter of --prompts, which training then leaves out)."""
    front: bool = True
    """Under --schedule together, also train a model that favours each reward, to show the trade-off between them."""
    compare: list[Literal["dpo", "random"]] = Field(default=[])
    """Also train a baseline on the same budget: without rewriting (dpo), or on prompts joined at random. Repeatable."""
    steps: int = Field(default=40, ge=1, le=10_000_000)
    """How many steps each DPO run takes. A stage of --schedule in-turn stops after 8 passes over its pairs."""
    batch_size: int = Field(default=16, ge=1, le=65_536)
    """How many preference pairs each training step takes."""
    learning_rate: float = Field(default=1e-4, gt=0)
    """The learning rate of DPO's optimizer, AdamW."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta. A higher one keeps the model nearer to where it started."""
    rank: int = Field(default=8, ge=0, le=4096)
    """The rank of the LoRA adapter; 0 trains all weights."""

    @field_validator("reward")
    @classmethod
    def _are_rewards(cls, texts: list[str]) -> list[str]:
        names = [reward_name(Spec.parse(text if is_policy(text) else checked_reward(text))) for text in texts]
        if len(names) < 2:
            raise ValueError("a conflict takes at least 2 rewards.\nGive another.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two rewards are called "{clipped(twice[0])}".\nName each, as in NAME=SPEC.')
        return texts

    @model_validator(mode="after")
    def _agree(self) -> Self:
        self.numbers("bar"), self.by_reward("hint")
        if any(weight <= 0 for weight in self.numbers("weight").values()):
            raise ValueError("a weight must be above 0.\nTo ignore a reward, leave it out.")
        if self.policy is None and any(map(is_policy, self.reward)):
            raise ValueError("the policy reward needs a policy.\nGive its file with --policy.")
        if self.min_passes > self.samples:
            raise ValueError(f"--min-passes cannot be more than the {self.samples} of --samples.")
        if self.rewriter_base_url and not self.rewriter:
            raise ValueError("--rewriter-base-url needs the model's name.\nGive it with --rewriter.")
        if self.rewriter and self.rewrite != "model":
            raise ValueError("only --rewrite model uses a rewriter.\nGive that too, or leave --rewriter out.")
        if self.hint and self.rewrite != "instruct":
            raise ValueError("only --rewrite instruct uses hints.\nGive that too, or leave --hint out.")
        if self.train and self.base_url:
            raise ValueError("training needs the model's weights.\nLeave out --train, or --base-url.")
        if not self.train and (self.held_out or self.compare or self.keep_worse or self.schedule != "together"):
            raise ValueError(
                "--held-out, --compare, --keep-worse and --schedule are about training.\nGive --train too."
            )
        return self

    def by_reward(self, option: str) -> dict[str, str]:
        names, found = [reward_name(Spec.parse(text)) for text in self.reward], {}
        for text in getattr(self, option):
            name, _, value = (part.strip() for part in text.partition("="))
            if not value:
                raise ValueError(f'--{option}: expected NAME=VALUE, found "{clipped(text)}".')
            if name not in names:
                raise ValueError(f'--{option}: there is no reward "{clipped(name)}".\n{suggestion(name, names)}')
            if name in found:
                raise ValueError(f'--{option}: "{clipped(name)}" is given twice.\nKeep one.')
            found[name] = value
        return found

    def numbers(self, option: str) -> dict[str, float]:
        found = {}
        for name, text in self.by_reward(option).items():
            try:
                found[name] = float(text)
            except ValueError:
                found[name] = math.nan
            if not math.isfinite(found[name]):
                raise ValueError(f'--{option}: expected a number for "{name}", found "{clipped(text)}".')
        return found


def is_policy(text: str) -> bool:
    spec = Spec.parse(text)
    return (spec.kind, spec.target) == (POLICY, "")
