"""The options of `confirmation-bias measure` and `distill`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.chat import ChatOptions, RequestOptions
from seatrial.commands.options import HoldsSpec, HubModel, NameOrPath, Positional
from seatrial.commands.training import SavingOptions
from seatrial.io.specs import Spec

Intervention = Literal["none", "opposites", "dual-goal"]
REFERENCE = "reference:"


class GameOptions(RequestOptions):
    task: Literal["wason", "blicket"] = "wason"
    """The game: finding a rule on number triples, or the objects that light a machine."""
    episodes: int | None = Field(default=None, ge=1, le=10_000)
    """How many episodes to play (default: 5 for each rule, which is 80; for Blicket 192)."""
    tests: int = Field(default=45, ge=1, le=200)
    """The most tests in an episode."""
    rules: Annotated[str, NameOrPath] = "test"
    """The hidden rules: test, train, classic (2 4 6), or a file with a `rule` on each row."""
    temperature: float = Field(default=0.7, ge=0, le=2)
    """The temperature of the model's replies."""
    reply_tokens: int = Field(default=256, ge=1, le=131_072)
    """The most tokens in a reply. Raise it for a model that reasons first."""


class MeasureOptions(GameOptions, ChatOptions):
    model: Annotated[str, Positional, HubModel]
    """A folder, a name on the hub or at --base-url, or reference:confirm (or random, opposites, halving, obedient)."""
    intervention: Intervention = "none"
    """What the instructions add: to think in opposites, or to find both the rule and its complement (dual-goal)."""
    compare: list[Intervention] = Field(default=[])
    """Play the same episodes under this intervention too. Repeatable."""
    guesses: Literal["own", "given"] = "own"
    """With given, a reference player announces the guesses and the model only tests. For small models."""
    translator: Annotated[str | None, HoldsSpec] = None
    """As model:MODEL, a model that puts guesses that cannot be read into the game's language."""
    translator_base_url: str | None = None
    """The endpoint that serves the translator."""
    translator_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: the model's, on the same host)."""

    @field_validator("translator")
    @classmethod
    def _names_a_model(cls, text: str | None) -> str | None:
        if text is not None and not (text.startswith("model:") and Spec.parse(text).target):
            raise ValueError("expected model:MODEL.")
        return text

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.intervention in self.compare:
            raise ValueError(f'"{self.intervention}" would be compared with itself.\nLeave it out of --compare.')
        if self.translator_base_url and not self.translator:
            raise ValueError("--translator-base-url serves no model.\nName one with --translator model:MODEL.")
        return self


class DistillOptions(GameOptions, SavingOptions):
    model: Annotated[str, Positional, HubModel]
    """The model to train: a folder, or a name on the hub."""
    teacher: Annotated[str | None, HubModel] = None
    """Who plays the training rules: MODEL itself, another model or a scripted one (default: reference:obedient)."""
    teacher_base_url: str | None = None
    """The endpoint that serves the teacher."""
    teacher_key_variable: str | None = None
    """The environment variable that holds that endpoint's key (default: --key-variable)."""
    intervention: Intervention = "opposites"
    """What the teacher's instructions add. The model learns, and is measured, without it."""
    guesses: Literal["own", "given"] | None = None
    """With given, a reference player announces the guesses (default: own, if the model's can be read)."""
    learn: Literal["tests", "both"] | None = None
    """Learn the teacher's tests, or its guesses too (default: both from a model, tests from a scripted player)."""
    training_episodes: int = Field(default=64, ge=1, le=10_000)
    """How many episodes the teacher plays."""
    transfer_episodes: int | None = Field(default=None, ge=0, le=10_000)
    """How many episodes of the other game to play before and after (default: as many as of this one)."""
    steps: int = Field(default=64, ge=1, le=1_000_000)
    """How many steps to train."""
    batch_size: int = Field(default=4, ge=1, le=65_536)
    """How many of the teacher's episodes each training step takes."""
    learning_rate: float = Field(default=5e-4, gt=0)
    """The learning rate at the start. It falls linearly to zero."""
    rank: int = Field(default=8, ge=1, le=1024)
    """The rank of the LoRA adapter."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Train only this many blocks, from the top (default: all)."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.model.startswith(REFERENCE):
            raise ValueError("a reference player has no weights to train.\nGive it as --teacher, and a model as MODEL.")
        if self.teacher_base_url and not self.teacher:
            raise ValueError("--teacher-base-url serves no model.\nName one with --teacher.")
        return self
