"""`seatrial confirmation-bias`: whether a model tests its guesses or only confirms them, and training it to test."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.chat import ChatOptions, RequestOptions
from seatrial.commands.contract import Command
from seatrial.commands.options import HoldsSpec, HubModel, NameOrPath, Positional
from seatrial.commands.training import MODEL, SavingOptions, TuningOptions
from seatrial.core.errors import InputError
from seatrial.core.result import Artifact, Result
from seatrial.io.specs import Spec
from seatrial.llm import confirmation_bias
from seatrial.llm.confirmation_bias import meanings

Intervention = Literal["none", "opposites", "dual-goal"]
REFERENCE = "reference:"
_GAME = ("task", "episodes", "tests", "intervention", "guesses", "temperature", "reply_tokens", "seed")
_TRAINING = ("training_episodes", "learn", "steps", "batch_size", "learning_rate", "top_blocks")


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

    def read_rules(self) -> tuple[Any, Any]:
        """The rules to measure on, and those to train on."""
        from seatrial.io.rule_games import read_rules

        if self.rules in ("test", "train", "classic"):
            return self.rules, "train"
        if not (path := Path(self.rules)).exists() and path.name == self.rules and "." not in self.rules:
            raise InputError(f'--rules: "{self.rules}" is no file.\nGive one, or test, train or classic.')
        return read_rules(path, self.table_format())


class MeasureOptions(GameOptions, ChatOptions):
    model: Annotated[str, Positional, HubModel]
    """A folder, a name on the hub or at --base-url, or reference:confirm (or random, opposites, halving, obedient)."""
    intervention: Intervention = "none"
    """What the instructions add: to think in opposites, or to find both the rule and its complement (dual-goal)."""
    compare: list[Intervention] = Field(default=[])
    """Play the same episodes under this intervention too. Repeatable."""
    guesses: Literal["own", "given"] = "own"
    """With given, a reference player announces the guesses and the model only tests. For small models."""
    reply_format: Literal["json"] | None = None
    """With json, hold each move to a JSON schema, after any reasoning. For small models (default: free replies)."""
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
        if self.translator and self.reply_format:
            raise ValueError("a held guess needs no translator.\nLeave out --translator or --reply-format.")
        if self.translator_base_url and not self.translator:
            raise ValueError("--translator-base-url serves no model.\nName one with --translator model:MODEL.")
        return self


class DistillOptions(TuningOptions, GameOptions, SavingOptions):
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
    lora_rank: int | None = Field(default=None, ge=1, le=1024)
    """The rank of the LoRA adapter that is trained, and then merged into the model (default: 8)."""
    top_blocks: int | None = Field(default=None, ge=1)
    """Train only this many blocks, from the top (default: all)."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.model.startswith(REFERENCE):
            raise ValueError("a reference player has no weights to train.\nGive it as --teacher, and a model as MODEL.")
        if self.teacher_base_url and not self.teacher:
            raise ValueError("--teacher-base-url serves no model.\nName one with --teacher.")
        return self


def measure(options: MeasureOptions) -> Result:
    from seatrial.io.rule_games import EpisodeLog

    (rules, _), log, name = options.read_rules(), EpisodeLog(options.out), options.model
    is_scripted = name.startswith(REFERENCE) and not options.base_url
    model = _scripted(name, rules, options.seed) if is_scripted else options.chat_model(name)
    named = options.named(*_GAME, "compare", "reply_format")
    if options.translator:
        named["translator"] = options.second_model("translator", Spec.parse(options.translator).target)
    run = confirmation_bias.measure(model, rules=rules, on_episode=log.add, **named)
    return run.report().replace(artifacts={"conversations": Artifact("conversations.jsonl", log.write)})


def distill(options: DistillOptions) -> Result:
    from seatrial.engines.pretrained import save_language_model
    from seatrial.io.rule_games import EpisodeLog, write_examples

    options.protect_inputs(MODEL)
    log = EpisodeLog(options.require_out())
    named = options.named(*_GAME, *_TRAINING, "transfer_episodes", "keep_worse")
    named["rules"], named["training_rules"] = options.read_rules()
    with options.model_to_train(options.model, 8) as (model, rank):
        if (name := options.teacher) and options.teacher_base_url:
            named["teacher"] = options.endpoint(name, "teacher")
        elif name and name.startswith(REFERENCE):
            named["teacher"] = _scripted(name, named["training_rules"], options.seed)
        elif name:
            named["teacher"] = model if name == options.model else options.local_model(name)
        named |= {"lora_rank": rank, "execution": options.execution()}
        distillation = confirmation_bias.distill(model, on_episode=log.add, **named)
    artifacts = {
        "records": Artifact("records.jsonl", partial(write_examples, distillation.examples, model.system)),
        "conversations": Artifact("conversations.jsonl", log.write),
    }
    result = distillation.report().replace(artifacts=artifacts)
    write = partial(save_language_model, model.model, model.tokenizer)
    return options.with_trained(result, write, result.rejected)


def _scripted(name: Any, rules: Any, seed: int) -> Any:
    return confirmation_bias.ReferencePlayer(name.removeprefix(REFERENCE), rules=rules, seed=seed)


MEASURE = Command(
    options=MeasureOptions,
    run=measure,
    metrics=meanings.MEASURE_METRICS,
    tables=meanings.TABLES,
    artifacts={"conversations": "Every episode's messages, as JSON Lines."},
    imports=("seatrial.io.rule_games", "seatrial.llm.confirmation_bias.report"),
    comparable_on=("task", "rules", "tests", "intervention", "guesses", "temperature", "reply_format"),
    renamed={"Episode.messages": "show_replies", "intervention": "compare"},
    budget="raise `episodes`",
    demo=lambda folder, seed: MeasureOptions(model="reference:obedient", compare=["opposites", "dual-goal"]),
)
DISTILL = Command(
    options=DistillOptions,
    run=distill,
    metrics=meanings.DISTILL_METRICS,
    tables=meanings.TABLES,
    artifacts={
        "model": "The distilled model and its tokenizer, for from_pretrained.",
        "records": "What it was trained on, as TRL's prompt-completion records.",
        **MEASURE.artifacts,
    },
    imports=(*MEASURE.imports, "seatrial.engines.tuning"),
    comparable_on=("task", "rules", "tests", "guesses", "temperature"),
    renamed={"Episode.messages": "show_replies"},
    budget="raise `episodes`",
)
