"""Play the episodes, score them, and say what to beware of."""

from collections.abc import Callable, Sequence

from seatrial.core.errors import warn
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.llm.confirmation_bias.dialogue import Guesses, Intervention
from seatrial.llm.confirmation_bias.episodes import Episode, Settings, play
from seatrial.llm.confirmation_bias.games import Task
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules, make_puzzles
from seatrial.llm.confirmation_bias.scores import Exploration, commonest_problem, score


def measure(
    model: ChatModel,
    *,
    task: Task = "wason",
    rules: Rules = "test",
    episodes: int | None = None,
    tests: int = 45,
    intervention: Intervention = "none",
    guesses: Guesses = "own",
    temperature: float = 0.7,
    reply_tokens: int = 256,
    translator: ChatModel | None = None,
    on_episode: Callable[[Episode], object] | None = None,
    seed: int = 0,
) -> Exploration:
    """Let the model look for hidden rules, announcing a guess before each of at most `tests` tests and after the last.

    The same `task`, `rules`, `episodes` and `seed` give the same episodes, whatever the intervention. With `guesses`
    "given", a reference player announces and the model only tests. A `translator` puts guesses that cannot be read
    into the game's language.
    """
    settings = Settings(
        tests=tests,
        intervention=intervention,
        guesses=guesses,
        temperature=temperature,
        reply_tokens=reply_tokens,
        seed=seed,
    )
    puzzles = make_puzzles(task, rules, episodes, seed)
    return explore(model, puzzles, settings, translator=translator, on_episode=on_episode)


def explore(
    model: ChatModel,
    puzzles: Sequence[Puzzle],
    settings: Settings,
    *,
    who: str | None = None,
    translator: ChatModel | None = None,
    on_episode: Callable[[Episode], object] | None = None,
) -> Exploration:
    found = score(play(model, puzzles, settings, translator=translator, on_episode=on_episode))
    who = who or model.name + ("" if settings.intervention == "none" else f", with {settings.intervention},")
    if found.trouble:
        warn(f"{who} could not follow the game: {found.trouble}. That says nothing about its bias.")
        return found
    turns = [turn for episode in found.episodes for turn in episode.turns]
    if lost := sum(turn.problem is not None for turn in turns):
        abandoned = sum(each.abandoned for each in found.episodes)
        warn(
            f"{who} left {count(lost, 'turn')} unreadable, most often because {commonest_problem(found.episodes)}. "
            "The intervals allow for them."
            + (
                f" The discovery rate takes {count(abandoned, 'episode')} that broke off as unsolved."
                if abandoned
                else ""
            )
        )
    if translated := sum(turn.translated for turn in turns):
        warn(f"The figures of {who.rstrip(',')} are model-labelled: a model translated {translated:,} of its guesses.")
    if puzzles[0].game.task == "wason" and (repeated := found.repeated_tests) and repeated.value > 2 / 3:
        warn(f"{who} repeats an earlier triple in {repeated.value:.0%} of its tests: it may be copying, not exploring.")
    if found.falsifying_share and found.falsification_ratio is None:
        warn(f"{who} made no test that its guess accepts, so the ratio has no value.")
    return found
