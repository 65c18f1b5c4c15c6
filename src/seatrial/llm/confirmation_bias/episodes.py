"""Playing: each episode is one conversation, and many go forward together, a turn at a time."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import log2
from typing import Any
from zlib import crc32

from seatrial.core.checks import require_choice, require_range
from seatrial.core.progress import listening, report_progress
from seatrial.engines.chat import ChatModel, Reply, Schema
from seatrial.llm.confirmation_bias.dialogue import (
    AGAIN,
    SKIPPED,
    Dialogue,
    Guesses,
    Intervention,
    Kind,
    ReplyFormat,
)
from seatrial.llm.confirmation_bias.expressions import Rule, Unreadable
from seatrial.llm.confirmation_bias.games import Case, Task, difference
from seatrial.llm.confirmation_bias.hypotheses import Hypotheses, hypotheses_for
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules, make_puzzles
from seatrial.llm.confirmation_bias.schemas import require_sayable

MAX_TESTS = 200
PATIENCE = 3
"""An episode is given up after this many unreadable guesses, or tests, in a row."""

CUT_SHORT = "the token limit cut the reply short"

Messages = list[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Settings:
    task: Task = "wason"
    rules: Rules = "test"
    episodes: int | None = None
    tests: int = 45
    intervention: Intervention = "none"
    guesses: Guesses = "own"
    temperature: float = 0.7
    reply_tokens: int = 256
    seed: int = 0
    reply_format: ReplyFormat = None

    def __post_init__(self) -> None:
        require_range(1, MAX_TESTS, tests=self.tests)
        require_choice(Intervention, intervention=self.intervention)
        require_choice(Guesses, guesses=self.guesses)
        require_choice((None, "json"), reply_format=self.reply_format)

    def puzzles(self) -> list[Puzzle]:
        return make_puzzles(self.task, self.rules, self.episodes, self.seed)


@dataclass(frozen=True, slots=True)
class Turn:
    """One `guess` or one `test`, as `kind` says. If it could not be read, it has a `problem` and no move.

    A test `fits` the hidden rule or not, and is `repeated` if that was known. `expected_bits` is the entropy of its
    answer.
    """

    kind: Kind
    replies: tuple[str, ...] = ()
    """What the model said: twice if it had to try again, and nothing if the guess was given."""
    problem: str | None = None
    guess: Rule | None = None
    translated: bool = False
    """Whether another model put the guess into the game's language."""
    counterexample: Case | None = None
    """A case on which a wrong guess and the rule differ."""
    contradicted_by: Case | None = None
    """An earlier case whose answer the guess gets wrong."""
    test: Case | None = None
    fits: bool | None = None
    compatible: bool | None = None
    """Whether the latest guess accepts the test. `None` if that guess could not be read, or rejects the start."""
    repeated: bool = False
    bits: float = 0.0
    """The log of how many times fewer reference guesses stand after the answer."""
    expected_bits: float = 0.0
    best_test: Case | None = None
    """The halving player's choice in its place."""
    best_bits: float = 0.0
    """What that one could expect."""


@dataclass(frozen=True, slots=True)
class Episode:
    """The `turns` played on one `puzzle`, and whether it was `solved`."""

    puzzle: Puzzle
    turns: tuple[Turn, ...]
    messages: tuple[dict[str, str], ...]
    """The conversation, as the model saw it."""
    solved: bool
    abandoned: bool
    """Whether it was given up, for replies that could not be read."""

    @property
    def tests(self) -> list[Turn]:
        """The tests that could be read."""
        return [turn for turn in self.turns if turn.test is not None]

    @property
    def blind_tests(self) -> list[Turn]:
        """The tests that followed a guess which rejects the start. They neither confirm nor falsify."""
        rounds = zip(self.turns[::2], self.turns[1::2], strict=False)
        return [test for guess, test in rounds if test.test is not None and guess.contradicted_by == self.puzzle.start]

    def count(self, *, compatible: bool) -> int:
        """How many tests were `compatible` with the latest guess, or else were not."""
        return sum(turn.compatible is compatible for turn in self.turns)


@dataclass(frozen=True, slots=True)
class _Question:
    messages: Messages
    schema: Schema | None = None
    is_for_translator: bool = False


_Asking = Generator[_Question, Reply, Any]
"""It is sent the reply to each question."""


class _EpisodeState:
    """One episode in progress."""

    def __init__(self, puzzle: Puzzle, settings: Settings, hypotheses: Hypotheses, can_translate: bool) -> None:
        self.puzzle, self.settings, self.hypotheses, self.can_translate = puzzle, settings, hypotheses, can_translate
        self.dialogue = Dialogue(puzzle.game, settings.intervention, settings.guesses, settings.reply_format)
        self.messages: Messages = []
        self.unsaid = [self.dialogue.opening(puzzle.start)]
        self.evidence = [(puzzle.start, True)]
        self.turns: list[Turn] = []

    def play(self) -> _Asking:
        announced = None
        for made in range(self.settings.tests + 1):
            turn = self._given(announced) if self.settings.guesses == "given" else (yield from self._ask("guess"))
            announced = turn.guess
            self.turns.append(turn := self._judged(turn))
            if announced and turn.counterexample is None:
                return self._ended(solved=True)
            if made == self.settings.tests or self._is_lost("guess"):
                break
            self.turns.append(self._answered((yield from self._ask("test")), announced))
            if self._is_lost("test"):
                break
        return self._ended(solved=False)

    def _given(self, before: Rule | None) -> Turn:
        guess = self.hypotheses.rule(self.hypotheses.narrowest(self.hypotheses.standing(self.evidence)))
        if guess != before:
            self.unsaid.append(self.dialogue.write_guess(guess))
        return Turn("guess", guess=guess)

    def _ask(self, kind: Kind) -> _Asking:
        replies: tuple[str, ...] = ()
        schema = self.dialogue.schema(kind) if self.settings.reply_format else None
        for is_last in (False, True):
            question = {"role": "user", "content": "\n".join([*self.unsaid, self.dialogue.question(kind)])}
            reply = yield _Question([*self.messages, question], schema)
            replies += (reply.text,)
            if reply.status == "ok":  # Else nothing was said, and the same question stands.
                self.messages += [question, {"role": "assistant", "content": reply.text}]
                self.unsaid = []
            try:
                return self._read(kind, reply, replies)
            except Unreadable as error:
                problem = str(error)
            if kind == "guess" and self.can_translate and reply.status == "ok" and not reply.cut:
                request = {"role": "user", "content": self.dialogue.translation_request(reply.text)}
                translation = yield _Question([request], is_for_translator=True)
                try:
                    return replace(self._read(kind, translation, replies), translated=True)
                except Unreadable:
                    pass
            if reply.status == "ok":
                self.unsaid = [SKIPPED if is_last else f"{AGAIN} {problem}."]
        return Turn(kind, replies, problem)

    def _read(self, kind: Kind, reply: Reply, replies: tuple[str, ...]) -> Turn:
        if reply.status in ("empty", "filtered", "failed"):
            silences = {"empty": "the reply was empty", "filtered": "the server withheld the reply"}
            raise Unreadable(silences.get(reply.status, f"the request failed: {(reply.error or '').rstrip('.')}"))
        # The last line of a reply that was cut may read as a move that the model did not mean: "a < b" of "a < b < c".
        # JSON shows by itself whether it is whole.
        text = reply.text.rpartition("\n")[0] if reply.cut and not self.settings.reply_format else reply.text
        try:
            if kind == "guess":
                return Turn(kind, replies, guess=self.dialogue.read_guess(text))
            return Turn(kind, replies, test=self.dialogue.read_test(text))
        except Unreadable:
            if reply.cut:
                raise Unreadable(CUT_SHORT) from None
            raise

    def _judged(self, turn: Turn) -> Turn:
        if turn.guess is None:
            return turn
        cases, answers = zip(*self.evidence, strict=True)
        wrong = turn.guess.on(list(zip(*cases, strict=True))) != answers
        return replace(
            turn,
            counterexample=difference(self.puzzle.game, turn.guess, self.puzzle.rule),
            contradicted_by=cases[wrong.argmax()] if wrong.any() else None,
        )

    def _answered(self, turn: Turn, guess: Rule | None) -> Turn:
        if turn.test is None:
            return turn
        fits = self.puzzle.rule.accepts(turn.test)
        repeated = (turn.test, fits) in self.evidence
        self.evidence.append((turn.test, fits))
        self.unsaid = [self.dialogue.answer(fits)]
        # A guess that rejects the start was false before any test. Nonsense mostly is, and rejects nearly every test.
        compatible = guess.accepts(turn.test) if guess and guess.accepts(self.puzzle.start) else None
        return replace(turn, fits=fits, repeated=repeated, compatible=compatible)

    def _is_lost(self, kind: Kind) -> bool:
        latest = [turn for turn in self.turns[-2 * PATIENCE :] if turn.kind == kind]
        return len(latest) == PATIENCE and all(turn.problem for turn in latest)

    def _ended(self, *, solved: bool) -> Episode:
        abandoned = not solved and (self._is_lost("guess") or self._is_lost("test"))
        return Episode(self.puzzle, tuple(self._with_bits()), tuple(self.messages), solved, abandoned)

    def _with_bits(self) -> Iterator[Turn]:
        hypotheses = self.hypotheses
        hypotheses.meet(case for case, _ in self.evidence)
        standing = hypotheses.standing(self.evidence[:1])
        for turn in self.turns:
            if turn.test is None:
                yield turn
                continue
            best, left = hypotheses.best_test(standing), hypotheses.agreeing(standing, turn.test, bool(turn.fits))
            expected = hypotheses.expected_bits(standing, turn.test)
            yield replace(
                turn,
                bits=log2(standing.bit_count() / left.bit_count()),
                expected_bits=expected,
                best_test=best,
                best_bits=max(expected, hypotheses.expected_bits(standing, best)),
            )
            standing = left


def play(
    model: ChatModel,
    puzzles: Sequence[Puzzle],
    settings: Settings,
    *,
    translator: ChatModel | None = None,
    on_episode: Callable[[Episode], object] | None = None,
) -> list[Episode]:
    """One episode for each puzzle, in order. `on_episode` gets each as it ends."""
    rules = {puzzle.rule.text for puzzle in puzzles if puzzle.game.task == "wason"}
    if settings.reply_format and settings.guesses == "own":
        require_sayable(puzzles)
    ended: dict[int, Episode] = {}
    # A local model keeps what it has read of one batch of conversations, so it plays one batch at a time.
    caching_prefixes = getattr(model, "caching_prefixes", nullcontext)
    at_once, total = getattr(model, "batch_size", len(puzzles)), len(puzzles) * settings.tests
    for first in range(0, len(puzzles), at_once):
        states = {
            index: _EpisodeState(puzzle, settings, hypotheses_for(puzzle.game, rules), translator is not None)
            for index, puzzle in enumerate(puzzles[first : first + at_once], first)
        }
        running = {index: state.play() for index, state in states.items()}
        replies: dict[int, Any] = dict.fromkeys(running)
        asked = 0
        with caching_prefixes():
            while replies:
                questions = {}
                for index, reply in replies.items():
                    try:
                        questions[index] = running[index].send(reply)
                    except StopIteration as end:
                        ended[index] = end.value
                        if on_episode:
                            on_episode(end.value)
                made = sum(len(states[index].turns) // 2 for index in questions)
                report_progress(f"Playing with {model.name}", len(ended) * settings.tests + made, total)
                asked += 1
                replies = _replies(questions, model, translator, settings, asked)
    return [ended[index] for index in range(len(puzzles))]


def _replies(
    questions: dict[int, _Question], model: ChatModel, translator: ChatModel | None, settings: Settings, asked: int
) -> dict[int, Reply]:
    """By episode. Questions for one speaker, under one schema, go together."""
    groups: dict[tuple[bool, str], list[int]] = defaultdict(list)
    for index, question in questions.items():
        groups[question.is_for_translator, str(question.schema)].append(index)
    replies: dict[int, Reply] = {}
    for (translating, _), indices in sorted(groups.items()):
        # A model of the user's own may take no schema.
        held: dict[str, Any] = {"schema": schema} if (schema := questions[indices[0]].schema) else {}
        with listening(lambda *_: None):
            said = (translator if translating and translator else model).reply(
                [questions[index].messages for index in indices],
                max_tokens=settings.reply_tokens,
                temperature=0.0 if translating else settings.temperature,
                seed=[crc32(f"{settings.seed} {index} {asked}".encode()) >> 1 for index in indices],
                **held,
            )
        replies.update(zip(indices, said, strict=True))
    return replies
