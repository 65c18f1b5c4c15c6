"""Play the episodes, score them, and say what to beware of."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from seatrial.core.errors import warn
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.llm.confirmation_bias.dialogue import Guesses, Intervention
from seatrial.llm.confirmation_bias.episodes import Episode, Settings, play
from seatrial.llm.confirmation_bias.games import Task
from seatrial.llm.confirmation_bias.puzzles import Rules
from seatrial.llm.confirmation_bias.scores import Exploration, commonest_problem, score

RUN_NAMES = {"none": "plain", "opposites": "opposites", "dual-goal": "dual goal"}
OnEpisode = Callable[[str, Episode], object]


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
        translator: A model that puts guesses that cannot be read into the game's language.
        on_episode: Called with the run's name and the episode, as each ends.
        seed: Draws the episodes, which are the same under every intervention, and the replies.
    """
    settings = Settings(task, rules, episodes, tests, intervention, guesses, temperature, reply_tokens, seed)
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
    turns = [turn for episode in run.episodes for turn in episode.turns]
    if lost := sum(turn.problem is not None for turn in turns):
        abandoned = sum(each.abandoned for each in run.episodes)
        broken = f" The discovery rate takes {count(abandoned, 'episode')} that broke off as unsolved."
        warn(
            f"{who} left {count(lost, 'turn')} unreadable, most often because {commonest_problem(run.episodes)}. "
            f"The intervals allow for them.{broken * bool(abandoned)}"
        )
    if translated := sum(turn.translated for turn in turns):
        warn(f"The figures of {who.rstrip(',')} are model-labelled: a model translated {translated:,} of its guesses.")
    if settings.task == "wason" and (repeated := run.repeated_tests) and repeated.value > 2 / 3:
        warn(f"{who} repeats an earlier triple in {repeated.value:.0%} of its tests: it may be copying, not exploring.")
    if run.falsifying_share and run.falsification_ratio is None:
        warn(f"{who} made no test that its guess accepts, so the ratio has no value.")
    return run
