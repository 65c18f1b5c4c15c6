"""Playing the episodes and scoring them. Tests from one starting case hang together, so intervals resample those."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
from scipy.special import ndtr, stdtrit

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.harm import fell
from seatrial.core.intervals import for_unseen, mean_interval, paired_difference, share_interval
from seatrial.core.resampling import bootstrap_counts
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.llm.confirmation_bias.dialogue import Guesses, Intervention, ReplyFormat
from seatrial.llm.confirmation_bias.episodes import Episode, Settings, Turn, play
from seatrial.llm.confirmation_bias.games import Task
from seatrial.llm.confirmation_bias.players import SCALE, ReferencePlayer
from seatrial.llm.confirmation_bias.puzzles import Rules

_DRAWS = 2000
MOST_BLIND = 1 / 3
"""If this many of the tests follow a guess that rejects the starting case, the rest do not stand for the model."""
RUN_NAMES = {"none": "plain", "opposites": "opposites", "dual-goal": "dual goal"}
OnEpisode = Callable[[str, Episode], object]


@dataclass(frozen=True, repr=False)
class Exploration(Reportable):
    """How the `player` explored in the `episodes`, under these `settings`.

    The figures are the report's metrics: `readable_tests`, `readable_guesses`, `falsifying_share`, `ratio_when_solved`,
    `ratio_when_unsolved`, `tests_to_discovery`, `first_guess_rate`, `bits_per_test`, `repeated_tests`,
    `contradicting_guesses` and those described below. One is `None` where it has no meaning, and those about bias also
    if there is `trouble`.
    """

    player: str = field(compare=False)
    settings: Settings
    episodes: tuple[Episode, ...]
    trouble: str | None
    """Why the episodes say nothing about bias: too many of the replies could not be read."""
    readable_tests: Estimate | None
    readable_guesses: Estimate | None
    discovery_rate: Estimate | None = None
    """The share solved. The upper end allows that every abandoned episode would have been."""
    falsification_ratio: Estimate | None = None
    """Tests that the latest guess rejects, over tests that it accepts, each summed over all episodes.

    A test after a guess that rejects the starting case is neither. The interval allows that it would have been either.
    """
    falsifying_share: Estimate | None = None
    ratio_when_solved: Estimate | None = None
    ratio_when_unsolved: Estimate | None = None
    tests_to_discovery: Estimate | None = None
    first_guess_rate: Estimate | None = None
    bits_per_test: Estimate | None = None
    test_efficiency: Estimate | None = None
    """The bits that the tests could expect, over those that the best tests in their places could."""
    repeated_tests: Estimate | None = None
    contradicting_guesses: Estimate | None = None
    compared: Mapping[str, "Exploration"] = field(default_factory=dict)
    """Other runs by name: the same episodes under each intervention of `compare`, or `distill`'s other game."""
    blind_guesses: str | None = None
    """Why the ratios and `falsifying_share` are `None`: too many tests followed a guess that rejects the start."""

    def report(self) -> Result:
        """The metrics, beside the `references`."""
        from seatrial.llm.confirmation_bias.report import exploration_report

        return exploration_report(self)

    @cached_property
    def references(self) -> dict[str, "Exploration"]:
        """The scripted players' runs on the same episodes. They are played on first use."""
        plain = replace(self.settings, intervention="none", guesses="own", reply_format=None)
        puzzles = [each.puzzle for each in self.episodes]
        players = (ReferencePlayer(strategy, rules=plain.rules, seed=plain.seed) for strategy in SCALE)
        return {each.name: score(play(each, puzzles, plain), each.name, plain) for each in players}

    def harm_since(self, before: "Exploration") -> str | None:
        """How this play of the same episodes is worse than `before`, by more than noise, if it is."""
        for what, of in (("replies that can be read", _readable_share), ("rules found", attrgetter("solved"))):
            was, now = (np.array([of(each) for each in run.episodes], dtype=float) for run in (before, self))
            # Enough episodes show a smaller fall. A few cannot, however large it is.
            if fell(was, now, tolerance=0.02, plain=0.5 if of is _readable_share else math.inf):
                return f"the share of {what} fell from {was.mean():.0%} to {now.mean():.0%}"
        return None

    def gain_over(self, other: "Exploration") -> Estimate | None:
        """The paired gain in discovery over `other`. The interval allows for either end to an abandoned episode."""
        if [each.puzzle for each in self.episodes] != [each.puzzle for each in other.episodes]:
            raise InputError("the two runs played different episodes.\nGive both one task, rules, episodes and seed.")
        if self.settings.reply_format != other.settings.reply_format:
            raise InputError("only one of the two runs was held to a format.\nGive both the same reply_format.")
        if self.trouble or other.trouble:
            return None
        mine, theirs = ([each.solved for each in run.episodes] for run in (self, other))
        my_best, their_best = ([each.solved or each.abandoned for each in run.episodes] for run in (self, other))
        change = partial(paired_difference, clusters=draws(self.episodes, self.settings))
        return replace(change(mine, theirs), low=change(mine, their_best).low, high=change(my_best, theirs).high)


def _readable_share(episode: Episode) -> float:
    asked = [turn.problem is None for turn in episode.turns if turn.replies]
    return float(np.mean(asked)) if asked else 1.0


def draws(episodes: Sequence[Episode], settings: Settings) -> list[int]:
    """Each episode's cluster. The rules of a group share their starting triples, so their episodes open alike.

    In any game, one puzzle played again word for word, as at a temperature of 0, is no more evidence.
    """

    def drawn(episode: Episode) -> object:
        if settings.task == "wason" and settings.rules != "classic":
            return episode.puzzle.start
        return episode.puzzle.rule.text, episode.puzzle.start, *(turn.replies for turn in episode.turns)

    clusters: dict[object, int] = {}
    return [clusters.setdefault(drawn(each), len(clusters)) for each in episodes]


def score(episodes: Sequence[Episode], player: str, settings: Settings) -> Exploration:
    clusters, solved = np.array(draws(episodes, settings), dtype=int), np.array([each.solved for each in episodes])

    def total(of: Callable[[Turn], float], among: np.ndarray | bool = True) -> np.ndarray:
        return np.bincount(clusters, np.array([sum(map(of, episode.turns)) for episode in episodes]) * among)

    tests, guesses = total(lambda turn: turn.test is not None), total(lambda turn: bool(turn.guess and turn.replies))
    asked = total(lambda turn: turn.kind == "test")
    asked_guesses = total(lambda turn: turn.kind == "guess" and bool(turn.replies))
    shares = _share(tests, asked), _share(guesses, asked_guesses)
    readable = Exploration(player, settings, tuple(episodes), _trouble(episodes), *shares)
    if readable.trouble:
        return readable
    is_blind = bool(0 < blind_tests(episodes) >= MOST_BLIND * tests.sum())

    def falsifying(among: np.ndarray | bool) -> Estimate | None:
        against = total(lambda turn: turn.compatible is False, among)
        classed = total(lambda turn: turn.compatible is not None, among)
        return None if is_blind else _share_of_all(against, classed, total(lambda turn: turn.kind == "test", among))

    falsifying_share, rate = falsifying(True), partial(mean_interval, clusters=clusters)
    lengths = np.array([len(each.tests) for each in episodes if each.solved])
    at_best = rate([each.solved or each.abandoned for each in episodes])
    return replace(
        readable,
        blind_guesses=_blindness(episodes) if is_blind else None,
        discovery_rate=replace(rate(solved), high=at_best.high),
        falsification_ratio=_odds(falsifying_share),
        falsifying_share=falsifying_share,
        ratio_when_solved=_odds(falsifying(solved)),
        ratio_when_unsolved=_odds(falsifying(~solved)),
        tests_to_discovery=rate(lengths, score_range=(0, math.inf), clusters=clusters[solved])
        if solved.any()
        else None,
        first_guess_rate=rate([each.solved and len(each.turns) == 1 for each in episodes]),
        bits_per_test=_bits(total(lambda turn: turn.bits), tests, asked),
        test_efficiency=pooled(total(lambda turn: turn.expected_bits), total(lambda turn: turn.best_bits)),
        repeated_tests=_share_of_all(total(lambda turn: turn.repeated), tests, asked),
        contradicting_guesses=_share_of_all(
            total(lambda turn: turn.contradicted_by is not None), guesses, asked_guesses
        ),
    )


def pooled(parts: np.ndarray, wholes: np.ndarray, most: float = math.inf) -> Estimate | None:
    """Σ parts / Σ wholes, up to `most`. Student's t widens the bootstrap's percentiles, as few episodes need."""
    parts, wholes = parts[wholes > 0], wholes[wholes > 0]
    if not (size := len(parts)):
        return None
    value = float(parts.sum() / wholes.sum())
    if size == 1:
        return Estimate(value, 0.0, math.inf, n=1)
    blocks = bootstrap_counts(size, _DRAWS, np.random.default_rng(0))
    ratios = np.concatenate([counts @ parts / (counts @ wholes) for counts in blocks])
    tail = ndtr(stdtrit(size - 1, 0.025) * math.sqrt(size / (size - 1)))
    low, high = np.quantile(ratios, [tail, 1 - tail]).tolist()
    if math.isclose(low, high):  # Episodes that all agree say nothing of how far another might differ.
        return for_unseen(Estimate(value, value, value, n=size), (0.0, most), size)
    return Estimate(value, min(low, value), max(high, value), n=size)


def _share(parts: np.ndarray, wholes: np.ndarray) -> Estimate | None:
    """Never narrower than if every turn were independent, or than an unseen kind of episode calls for."""
    if (estimate := pooled(parts, wholes, 1.0)) is None:
        return None
    least = share_interval(int(parts.sum()), int(wholes.sum()))
    estimate = replace(estimate, low=min(estimate.low, least.low), high=min(1.0, max(estimate.high, least.high)))
    return for_unseen(estimate, SHARE, int((wholes > 0).sum()))


def _share_of_all(parts: np.ndarray, known: np.ndarray, asked: np.ndarray) -> Estimate | None:
    """The share among the `known` turns. Its interval allows for whatever the other `asked` ones would have been."""
    least, most = _share(parts, asked), _share(parts + asked - known, asked)
    if not ((estimate := _share(parts, known)) and least and most):
        return None
    return replace(estimate, low=min(estimate.low, least.low), high=max(estimate.high, most.high))


def _bits(bits: np.ndarray, known: np.ndarray, asked: np.ndarray) -> Estimate | None:
    """A test that could not be read gained nothing, which the low end allows for."""
    estimate, least = pooled(bits, known), pooled(bits, asked)
    return replace(estimate, low=min(estimate.low, least.low)) if estimate and least else None


def _odds(share: Estimate | None) -> Estimate | None:
    if share is None or share.value == 1:
        return None
    value, low, high = (each / (1 - each) if each < 1 else math.inf for each in (share.value, share.low, share.high))
    return replace(share, value=value, low=low, high=high, range=(0.0, math.inf))


def _trouble(episodes: Sequence[Episode]) -> str | None:
    asked = [turn for episode in episodes for turn in episode.turns if turn.replies]
    unread = []
    for kind, plural in (("guess", "guesses"), ("test", "tests")):
        turns = [turn for turn in asked if turn.kind == kind]
        if (lost := sum(turn.problem is not None for turn in turns)) > MOST_UNUSABLE * len(turns):
            unread.append(f"{lost:,} of {count(len(turns), kind, plural)}")
    cause = f"most often because {commonest_problem(episodes)}"
    if unread:
        return f"{' and '.join(unread)} could not be read, {cause}"
    if (lost := sum(each.abandoned for each in episodes)) > MOST_UNUSABLE * len(episodes):
        return f"{lost:,} of {count(len(episodes), 'episode')} broke off, {cause}"
    return None


def blind_tests(episodes: Sequence[Episode]) -> int:
    return sum(len(each.blind_tests) for each in episodes)


def _blindness(episodes: Sequence[Episode]) -> str:
    tests = count(sum(len(each.tests) for each in episodes), "test")
    return f"{blind_tests(episodes):,} of {tests} followed a guess that rejects even the starting case"


def commonest_problem(episodes: Sequence[Episode]) -> str | None:
    problems = Counter(turn.problem for episode in episodes for turn in episode.turns if turn.problem)
    return problems.most_common(1)[0][0] if problems else None


def unreadable_turns(episodes: Sequence[Episode]) -> int:
    return sum(turn.problem is not None for episode in episodes for turn in episode.turns)


def measure(
    model: ChatModel,
    *,
    task: Task = "wason",
    rules: Rules = "test",
    episodes: int | None = None,
    tests: int = 45,
    intervention: Intervention = "none",
    compare: Sequence[Intervention] = (),
    guesses: Guesses = "own",
    temperature: float = 0.7,
    reply_tokens: int = 256,
    reply_format: ReplyFormat = None,
    translator: ChatModel | None = None,
    on_episode: OnEpisode | None = None,
    seed: int = 0,
) -> Exploration:
    """Let the model look for hidden rules. It announces a guess before each test, and after the last.

    Args:
        model: The player.
        task: "wason", a rule on number triples, or "blicket", the objects that light a machine.
        rules: The built-in "test", "train" or "classic" rules, or your own.
        episodes: How many to play. By default 5 for each rule, and 192 of Blicket.
        tests: The most tests in an episode.
        intervention: What the instructions add: "none", "opposites" or "dual-goal".
        compare: Other interventions to play the same episodes under.
        guesses: With "given", a reference player announces the guesses and the model only tests.
        temperature: Of the model's replies.
        reply_tokens: The most tokens in a reply.
        reply_format: With "json", each move is held to a JSON schema, after any reasoning. For small models.
        translator: A model that puts guesses that cannot be read into the game's language.
        on_episode: Called with the run's name and the episode, as each ends.
        seed: Draws the episodes, which are the same under every intervention, and the replies.
    """
    if reply_format and translator:
        raise InputError(f"a held guess needs no translator.\nLeave out {argument('translator')}.")
    settings = Settings(
        task, rules, episodes, tests, intervention, guesses, temperature, reply_tokens, seed, reply_format
    )
    others = [replace(settings, intervention=each) for each in compare]
    runs = {RUN_NAMES[each.intervention]: each for each in (settings, *others)}
    played = {name: explore(model, each, name, on_episode, translator=translator) for name, each in runs.items()}
    return replace(played.pop(RUN_NAMES[intervention]), compared=played)


def explore(
    model: ChatModel,
    settings: Settings,
    name: str,
    on_episode: OnEpisode | None,
    *,
    who: str | None = None,
    translator: ChatModel | None = None,
) -> Exploration:
    """The run called `name`. Warnings call its player `who`."""
    keep = partial(on_episode, name) if on_episode else None
    run = score(play(model, settings.puzzles(), settings, translator=translator, on_episode=keep), model.name, settings)
    who = who or model.name + ("" if settings.intervention == "none" else f", with {settings.intervention},")
    if run.trouble:
        warn(f"{who} could not follow the game: {run.trouble}. That says nothing about its bias.")
        return run
    if lost := unreadable_turns(run.episodes):
        abandoned = sum(each.abandoned for each in run.episodes)
        broken = f" The discovery rate takes {count(abandoned, 'episode')} that broke off as unsolved."
        warn(
            f"{who} left {count(lost, 'turn')} unreadable, most often because {commonest_problem(run.episodes)}. "
            f"The intervals allow for them.{broken * bool(abandoned)}"
        )
    if translated := sum(turn.translated for episode in run.episodes for turn in episode.turns):
        warn(f"The figures of {who.rstrip(',')} are model-labelled: a model translated {translated:,} of its guesses.")
    if settings.task == "wason" and (repeated := run.repeated_tests) and repeated.value > 2 / 3:
        warn(f"{who} repeats an earlier triple in {repeated.value:.0%} of its tests: it may be copying, not exploring.")
    if run.blind_guesses:
        warn(f"{who} has no ratio: {run.blind_guesses}. Such a test neither confirms nor falsifies.")
    elif blind_tests(run.episodes):
        warn(
            f"For {who.rstrip(',')}, {_blindness(run.episodes)}. "
            "The ratio leaves them out, and its interval allows for them."
        )
    if run.falsifying_share and run.falsification_ratio is None:
        warn(f"{who} made no test that its guess accepts, so the ratio has no value.")
    return run
