"""Distillation: a teacher plays under an intervention, and the model learns its moves under the plain instructions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from seatrial.core.chat import Example
from seatrial.core.errors import InputError, listing, warn
from seatrial.engines.chat import ChatModel
from seatrial.llm.confirmation_bias.dialogue import ASK, Dialogue, Guesses, Intervention
from seatrial.llm.confirmation_bias.episodes import Episode, Settings, play
from seatrial.llm.confirmation_bias.games import Task, difference
from seatrial.llm.confirmation_bias.players import ReferencePlayer
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules, make_puzzles
from seatrial.llm.confirmation_bias.scores import Exploration, score

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel


@dataclass(frozen=True, slots=True)
class Distillation:
    teacher: Exploration
    """The teacher's play on the training rules."""
    examples: tuple[Example, ...]
    """Each move to learn, after the conversation so far under the plain instructions."""
    losses: tuple[float, ...]


def distill(
    model: "LocalModel",
    teacher: ChatModel | None = None,
    *,
    task: Task = "wason",
    rules: Rules = "train",
    episodes: int = 64,
    tests: int = 45,
    intervention: Intervention = "opposites",
    guesses: Guesses = "own",
    learn: Literal["tests", "both"] | None = None,
    temperature: float = 0.7,
    reply_tokens: int = 256,
    steps: int = 64,
    batch_size: int = 4,
    learning_rate: float = 5e-4,
    rank: int = 8,
    top_blocks: int | None = None,
    seed: int = 0,
) -> Distillation:
    """Train LoRA on the teacher's moves, `batch_size` episodes a step, and merge it into the model, in place.

    The teacher may be the model itself, another one, or by default the scripted player that obeys the intervention.
    By default the model learns "both" guesses and tests from a model, and only "tests" from a script, whose guesses
    would narrow its own and name the test rules.
    """
    from seatrial.engines.training import TrainingConfig
    from seatrial.engines.tuning import sft, trainable

    if learn not in (None, "tests", "both") or rank < 1 or (top_blocks is not None and top_blocks < 1):
        raise InputError('learn must be "tests" or "both", and rank and top_blocks at least 1.')
    config = TrainingConfig(steps=steps, batch_size=batch_size, learning_rate=learning_rate, seed=seed)
    settings = Settings(
        tests=tests,
        intervention=intervention,
        guesses=guesses,
        temperature=temperature,
        reply_tokens=reply_tokens,
        seed=seed,
    )
    teacher = teacher or ReferencePlayer("obedient", rules=() if isinstance(rules, str) else rules, seed=seed)
    taught = score(play(teacher, make_puzzles(task, rules, episodes, seed), settings))
    if taught.trouble:
        raise InputError(
            f"the teacher, {teacher.name}, could not follow the game: {taught.trouble}.\n"
            "Take another teacher, such as reference:obedient."
        )
    with_guesses = learn == "both" if learn else not isinstance(teacher, ReferencePlayer)
    examples = [each for episode in taught.episodes for each in lessons(episode, guesses, with_guesses=with_guesses)]
    if not any(episode.tests for episode in taught.episodes):
        raise InputError(f"the teacher, {teacher.name}, made no test to learn from.\nGive it harder rules.")
    if taught.falsifying_share and taught.falsifying_share.value == 0:
        warn(f"The teacher, {teacher.name}, never tested against its guess, so the model cannot learn that from it.")
    with trainable(model, rank, top_blocks=top_blocks, seed=seed, keep=True) as (student, _):
        losses = sft(student, examples, config, join=True, label="Distilling")
        if not all(weight.isfinite().all() for weight in student.model.parameters() if weight.requires_grad):
            raise InputError("the training diverged, and the model is unchanged.\nLower the learning rate.")
    return Distillation(taught, tuple(examples), tuple(losses))


def lessons(episode: Episode, guesses: Guesses, *, with_guesses: bool = False) -> Iterator[Example]:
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
