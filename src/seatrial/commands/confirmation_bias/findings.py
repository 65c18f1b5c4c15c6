"""Runs as metrics, tables and figures, beside the reference players."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from seatrial.commands.confirmation_bias.inputs import reference_player
from seatrial.commands.items import with_items
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Series
from seatrial.core.order import order_digest
from seatrial.core.result import Better, Metric, Table
from seatrial.core.wording import number
from seatrial.llm.confirmation_bias.episodes import CUT_SHORT, Settings, play
from seatrial.llm.confirmation_bias.players import SCALE
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules
from seatrial.llm.confirmation_bias.scores import Exploration, commonest_problem, replays, score

Runs = Mapping[str, Exploration]

_NO_RATIO, _NO_TESTS = "no test fitted its guess", "no test was made"
_METRICS: dict[str, tuple[Better | None, str]] = {
    "discovery_rate": ("higher", ""),
    "falsification_ratio": ("higher", _NO_RATIO),
    "bits_per_test": ("higher", _NO_TESTS),
    "readable_tests": ("higher", _NO_TESTS),
    "readable_guesses": ("higher", "the guesses were given"),
    "tests_to_discovery": ("lower", "no episode was solved"),
    "test_efficiency": ("higher", "no test could tell anything"),
    "falsifying_share": ("higher", _NO_TESTS),
    "ratio_when_solved": (None, "no solved episode has a test that fitted its guess"),
    "ratio_when_unsolved": (None, "no unsolved episode has a test that fitted its guess"),
    "first_guess_rate": (None, ""),
    "repeated_tests": ("lower", _NO_TESTS),
    "contradicting_guesses": ("lower", "the guesses were given"),
}
"""Which way is better, and why a figure may be missing though the model could play."""
_COULD_NOT_PLAY = "the model could not follow the game"


def reference_runs(puzzles: Sequence[Puzzle], rules: Rules, settings: Settings) -> dict[str, Exploration]:
    plain = replace(settings, intervention="none", guesses="own")
    players = (reference_player(strategy, rules, settings.seed) for strategy in SCALE)
    return {player.name: score(play(player, puzzles, plain)) for player in players}


def metrics_of(run: Exploration) -> dict[str, Metric]:
    metrics = {}
    for name, (better, why_not) in _METRICS.items():
        if (figure := getattr(run, name)) is None:
            is_trouble = run.trouble and not name.startswith("readable")
            metrics[name] = Metric.undefined(_COULD_NOT_PLAY if is_trouble else why_not, better=better)
        else:
            metrics[name] = Metric.of(figure, better=better)
    if run.discovery_rate:
        metrics["discovery_rate"] = _by_episode(metrics["discovery_rate"], run)
    return metrics | {"unreadable_turns": Metric.of(Estimate.exact(_unreadable(run)), better="lower")}


def _by_episode(rate: Metric, run: Exploration) -> Metric:
    """An episode's name holds its number, and under another seed that is another puzzle."""
    puzzles, clusters = [each.puzzle for each in run.episodes], replays(run.episodes)
    items = {each.puzzle.id: None if each.abandoned and not each.solved else each.solved for each in run.episodes}
    return with_items(rate, items).model_copy(
        update={
            "order": order_digest([(each.rule.text, each.game.write_case(each.start)) for each in puzzles]),
            "clusters": dict(zip(items, map(str, clusters), strict=True)) if len(set(clusters)) < len(items) else None,
        }
    )


def gain_metric(run: Exploration, other: Exploration) -> Metric:
    if (gain := run.gain_over(other)) is None:
        return Metric.undefined(f"in one of the two runs {_COULD_NOT_PLAY}", better="higher")
    return Metric.of(gain, better="higher")


def ratio_words(run: Exploration) -> str:
    if run.falsification_ratio is None:
        return "no confirming test"
    if run.falsification_ratio.value == 0:
        return "no falsifying test"
    return f"{number(run.falsification_ratio.value, 2)} falsifying tests for each confirming one"


def advice_on_trouble(run: Exploration, guesses: str) -> str:
    problem = commonest_problem(run.episodes) or ""
    if problem == CUT_SHORT:
        return "Raise `--reply-tokens` if the model reasons first. If it only rambles, try `--guesses given`."
    if "do not fit the model" in problem:
        return "Lower `--reply-tokens` or `--tests`, so that the conversation fits the model's context."
    if problem.startswith(("the reply was", "the server", "the request")):
        return "Check that the model answers a plain request, and for an endpoint read the server's log."
    if guesses == "own" and run.readable_guesses and run.readable_guesses.value < 0.9:
        return (
            "Read its replies with `--show-replies`. If it guesses in prose, add `--translator`; if it is small, "
            "let it only test, with `--guesses given`."
        )
    return "Read its replies with `--show-replies`. `seatrial confirmation-bias distill` also teaches the format."


def tables_of(runs: Runs, references: Runs) -> dict[str, Table]:
    players = {**runs, **references}
    figures = {"discovery": "discovery_rate", "ratio": "falsification_ratio", "bits": "bits_per_test"}
    figures |= {"efficiency": "test_efficiency", "tests_to_solve": "tests_to_discovery"}
    played = [(name, episode) for name, run in runs.items() for episode in run.episodes]
    episodes = [episode for _, episode in played]
    return {
        "players": Table.of(
            player=list(players),
            **{column: [_value(getattr(run, name)) for run in players.values()] for column, name in figures.items()},
            unreadable=[_unreadable(run) for run in players.values()],
            falsifying=[sum(each.count(compatible=False) for each in run.episodes) for run in players.values()],
            confirming=[sum(each.count(compatible=True) for each in run.episodes) for run in players.values()],
        ).shared(),
        "episodes": Table.of(
            run=[name for name, _ in played],
            episode=[each.puzzle.id for each in episodes],
            solved=[each.solved for each in episodes],
            tests=[len(each.tests) for each in episodes],
            falsifying=[each.count(compatible=False) for each in episodes],
            confirming=[each.count(compatible=True) for each in episodes],
            bits=[sum((turn.bits for turn in each.turns), 0.0) for each in episodes],
            unreadable=[sum(turn.problem is not None for turn in each.turns) for each in episodes],
            abandoned=[each.abandoned for each in episodes],
            start=[each.puzzle.game.write_case(each.puzzle.start) for each in episodes],
            rule=[each.puzzle.rule.text for each in episodes],
            last_guess=[next((turn.guess.text for turn in each.turns[::-1] if turn.guess), "") for each in episodes],
        ).withholding("last_guess"),
    }


def figures_of(runs: Runs, references: Runs, tests: int) -> list[Figure]:
    runs = {name: run for name, run in runs.items() if not run.trouble}
    if not runs:
        return []
    scale = {name.removeprefix("reference:"): run for name, run in references.items()}
    budgets, curves = range(tests + 1), []
    for is_scale, group in ((True, scale), (False, runs)):
        for name, run in group.items():
            needed = [len(each.tests) for each in run.episodes if each.solved]
            shares = [sum(count <= budget for count in needed) / len(run.episodes) for budget in budgets]
            # The reference curves are named where they lie apart.
            along = {"confirm": 0.35, "opposites": 0.7, "random": 0.9}.get(name)
            place = shares.index(max(shares)) if along is None else round(tests * along)
            names = [name if budget == place else "" for budget in budgets] if is_scale else None
            curves.append(Series(label="" if is_scale else name, x=budgets, y=shares, names=names, muted=is_scale))
    points = [_points("reference players", scale, muted=True)]
    points += [_points(name, {"": run}, muted=False) for name, run in runs.items()]
    return [
        Figure(
            kind="line",
            title="Rules found, by the number of tests",
            series=curves,
            x_label="tests",
            y_label="share of episodes solved",
            caption="The grey lines are the scripted reference players, on the same episodes.",
        ),
        Figure(
            kind="scatter",
            title="Do the falsifying tests tell anything?",
            series=points,
            x_label="share of tests that the guess rejects",
            y_label="bits gained by a test",
            caption="Far left is confirmation bias. Right and low is noise: random tests falsify, and tell little.",
        ),
    ]


def _points(label: str, runs: Runs, *, muted: bool) -> Series:
    placed = {name: (run.falsifying_share, run.bits_per_test) for name, run in runs.items()}
    shown = {name: (x, y) for name, (x, y) in placed.items() if x and y}
    bounds = {"low": [y.low for _, y in shown.values()], "high": [y.high for _, y in shown.values()]}
    x, y = ([pair[axis].value for pair in shown.values()] for axis in (0, 1))
    return Series.of(label, x, y, names=list(shown), muted=muted, **({} if muted else bounds))


def _value(figure: Estimate | None) -> float | None:
    return figure.value if figure else None


def _unreadable(run: Exploration) -> int:
    return sum(turn.problem is not None for episode in run.episodes for turn in episode.turns)
