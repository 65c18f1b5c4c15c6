"""Distillation: a teacher plays under an intervention, and the model learns its moves under the plain instructions."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from seatrial.core.arguments import argument
from seatrial.core.chat import Example
from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import ChatModel
from seatrial.engines.execution import Execution, checkpoints_of, configured
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.llm.confirmation_bias.dialogue import ASK, Dialogue, Guesses, Intervention
from seatrial.llm.confirmation_bias.episodes import PATIENCE, Episode, Settings, play
from seatrial.llm.confirmation_bias.games import Task, difference
from seatrial.llm.confirmation_bias.measuring import Exploration, OnEpisode, explore, score
from seatrial.llm.confirmation_bias.players import ReferencePlayer
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel


Learn = Literal["tests", "both"]


@dataclass(frozen=True, slots=True, repr=False)
class Distillation(Reportable):
    """What distilling did to a model."""

    before: Exploration
    """The model's play on the test rules. Its `compared` holds the other game's, by that game's name."""
    after: Exploration
    """The same after training."""
    teacher: Exploration
    """The teacher's play on the training rules."""
    examples: tuple[Example, ...]
    """Each move that was learnt, after the conversation so far under the plain instructions."""
    losses: tuple[float, ...]
    """The training loss of each step."""
    could_guess: bool = field(default=True, repr=False)
    """False if the guesses were given because the model's own could not be read."""
    keep_worse: bool = field(default=False, repr=False)
    """Whether the model keeps its trained weights even if there is `harm`."""

    def report(self) -> Result:
        """The metrics before and after. It is `rejected` if `harm` gave the model its old weights back."""
        from seatrial.llm.confirmation_bias.report import distillation_report

        return distillation_report(self)

    @property
    def harm(self) -> str | None:
        """How training made the model worse in either game, by more than noise, if it did."""
        harms = {"": self.after.harm_since(self.before)}
        harms |= {
            f" in {game}": run.harm_since(self.before.compared[game]) for game, run in self.after.compared.items()
        }
        return next((harm + where for where, harm in harms.items() if harm), None)


def distill(
    model: "LocalModel",
    teacher: ChatModel | None = None,
    *,
    task: Task = "wason",
    rules: Rules = "test",
    training_rules: Rules = "train",
    episodes: int | None = None,
    training_episodes: int = 64,
    transfer_episodes: int | None = None,
    tests: int = 45,
    intervention: Intervention = "opposites",
    guesses: Guesses | None = None,
    learn: Learn | None = None,
    temperature: float = 0.7,
    reply_tokens: int = 256,
    steps: int = 64,
    batch_size: int = 4,
    learning_rate: float = 5e-4,
    lora_rank: int | None = 8,
    top_blocks: int | None = None,
    keep_worse: bool = False,
    execution: Execution | None = None,
    on_episode: OnEpisode | None = None,
    seed: int = 0,
) -> Distillation:
    """Measure the model, train a LoRA adapter on the teacher's moves, merge it in place, and measure again.

    `task`, `rules`, `episodes`, `tests`, `temperature`, `reply_tokens`, `on_episode` and `seed` are as in `measure`.

    Args:
        model: The model to train. If it measures worse afterwards, it gets its old weights back.
        teacher: The model itself or another one. By default, the scripted player that obeys the intervention.
        training_rules: The rules that the teacher plays. None may equal one of `rules`.
        training_episodes: How many episodes the teacher plays.
        transfer_episodes: How many episodes of the other game to measure on. By default, as many as of this one.
        intervention: What the teacher's instructions add. The model learns, and is measured, without it.
        guesses: "own" or "given". By default the model's own, if they can be read.
        learn: "tests", or "both" tests and guesses. By default only tests from a script, whose guesses name test rules.
        steps: How many steps to train.
        batch_size: The teacher's episodes in a step.
        learning_rate: The rate at the start. It falls linearly to zero.
        lora_rank: The rank of the adapter. `None` trains every weight.
        top_blocks: Train only this many blocks, from the top.
        keep_worse: Keep the trained weights even if they measure worse.
        execution: How to save memory in training, and where to keep checkpoints.
    """
    from seatrial.engines.training import TrainingConfig
    from seatrial.engines.tuning import RejectedError, require_trainable, sft, trainable

    require_trainable(model)
    require_choice((None, "tests", "both"), learn=learn)
    require_range(1, lora_rank=lora_rank, top_blocks=top_blocks)
    config = TrainingConfig(steps=steps, batch_size=batch_size, learning_rate=learning_rate, seed=seed)
    config = configured(config, execution)
    settings = Settings(task, rules, episodes, tests, "none", guesses or "own", temperature, reply_tokens, seed)
    teaching = replace(settings, rules=training_rules, episodes=training_episodes, intervention=intervention)
    require_unseen(teaching.puzzles(), puzzles := settings.puzzles())
    if not (could_guess := guesses is not None or _can_guess(model, settings)):
        settings, teaching = replace(settings, guesses="given"), replace(teaching, guesses="given")
    other: Task = "blicket" if task == "wason" else "wason"
    wanted = len(puzzles) if transfer_episodes is None else transfer_episodes
    transfer = replace(settings, task=other, rules="test", episodes=wanted)

    def measured(stage: str) -> Exploration:
        def run(name: str, game: Settings) -> Exploration:
            return explore(model, game, name, on_episode, who=f"{model.name} ({name})")

        return replace(run(stage, settings), compared={other: run(f"{stage}, {other}", transfer)} if wanted else {})

    teacher = teacher or ReferencePlayer("obedient", rules=training_rules, seed=seed)
    taught, examples = demonstrate(teacher, teaching, learn)
    training = trainable(model, lora_rank, top_blocks=top_blocks, seed=seed, keep=True)
    before = measured("before")
    with suppress(RejectedError), training as (student, as_saved):
        losses = sft(student, examples, config, join=True, checkpoints=checkpoints_of(execution), label="Distilling")
        with as_saved():
            after = measured("after")
        distillation = Distillation(before, after, taught, tuple(examples), tuple(losses), could_guess, keep_worse)
        if distillation.harm and not keep_worse:
            raise RejectedError
    return distillation


def _can_guess(model: ChatModel, settings: Settings) -> bool:
    """A short trial. A model that cannot put a guess into words can still learn to test."""
    trial = replace(settings, tests=PATIENCE - 1)
    readable = score(play(model, trial.puzzles()[:8], trial), model.name, trial).readable_guesses
    if readable and readable.value >= 1 - 2 * MOST_UNUSABLE:
        return True
    warn(
        f"The guesses of {model.name} could not be read, so a reference player announced them, and the model only "
        f"tested. For the discovery rate of those guesses, ask for this with {argument('guesses', 'given')}."
    )
    return False


def demonstrate(teacher: ChatModel, settings: Settings, learn: Learn | None) -> tuple[Exploration, list[Example]]:
    """The teacher's play, and the examples to learn from it."""
    run = score(play(teacher, settings.puzzles(), settings), teacher.name, settings)
    if run.trouble:
        raise InputError(
            f"the teacher, {teacher.name}, could not follow the game: {run.trouble}.\n"
            "Take another teacher, such as reference:obedient."
        )
    if not any(episode.tests for episode in run.episodes):
        raise InputError(f"the teacher, {teacher.name}, made no test to learn from.\nGive it harder rules.")
    if run.blind_guesses:
        warn(f"The teacher, {teacher.name}, may have nothing to teach: {run.blind_guesses}.")
    if run.falsifying_share and run.falsifying_share.value == 0:
        warn(f"The teacher, {teacher.name}, never tested against its guess, so the model cannot learn that from it.")
    both = learn == "both" if learn else not isinstance(teacher, ReferencePlayer)
    return run, [
        each for episode in run.episodes for each in training_examples(episode, settings.guesses, with_guesses=both)
    ]


def training_examples(episode: Episode, guesses: Guesses, *, with_guesses: bool = False) -> Iterator[Example]:
    """The teacher's moves as if made under the plain instructions, without its other words and its retries."""
    plain = Dialogue(episode.puzzle.game, "none", guesses)
    messages: list[dict[str, str]] = []
    unsaid, announced = [plain.opening(episode.puzzle.start)], None
    for turn in episode.turns:
        question = {"role": "user", "content": "\n".join([*unsaid, ASK[turn.kind]])}
        if turn.test is not None:
            yield Example([*messages, question], plain.write_test(turn.test))
            messages += [question, {"role": "assistant", "content": plain.write_test(turn.test)}]
            unsaid = [plain.answer(bool(turn.fits))]
        elif turn.guess and guesses == "own":
            if with_guesses:
                yield Example([*messages, question], plain.write_guess(turn.guess))
            messages += [question, {"role": "assistant", "content": plain.write_guess(turn.guess)}]
            unsaid = []
        elif turn.guess and turn.guess != announced:
            unsaid.append(plain.write_guess(turn.guess))
            announced = turn.guess


def require_unseen(training: Iterable[Puzzle], testing: Iterable[Puzzle]) -> None:
    """A rule that was trained on, however it is written, would flatter the distilled model."""
    trained = {(each.game, each.rule) for each in training}
    tested = {(each.game, each.rule): each.name for each in testing}
    if seen := [
        name
        for (game, rule), name in tested.items()
        if any(game == its and difference(game, rule, other) is None for its, other in trained)
    ]:
        raise InputError(
            f"these test rules are also training rules: {listing(seen)}.\n"
            'Remove them, or give training rules of your own, with the split "train".'
        )
