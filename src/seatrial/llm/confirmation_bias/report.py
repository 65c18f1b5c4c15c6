"""Runs as a result: metrics, tables and figures beside the reference players, transcripts, headline and remedy."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from seatrial.core.arguments import as_code
from seatrial.core.arrays import order_digest
from seatrial.core.estimate import Estimate, value_of
from seatrial.core.figures import Figure, Series
from seatrial.core.harm import kept_although
from seatrial.core.result import Better, Line, Metric, Result, Table, Transcript
from seatrial.core.wording import count, number
from seatrial.llm.confirmation_bias import meanings
from seatrial.llm.confirmation_bias.distilling import Distillation
from seatrial.llm.confirmation_bias.episodes import CUT_SHORT, Episode, Turn
from seatrial.llm.confirmation_bias.measuring import (
    RUN_NAMES,
    Exploration,
    blind_tests,
    commonest_problem,
    draws,
    unreadable_turns,
)
from seatrial.llm.confirmation_bias.players import PREFIX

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
_BEFORE = ("discovery_rate", "falsification_ratio", "bits_per_test", "readable_tests")
_OF_DISCOVERY = (
    *("discovery_rate", "discovery_change", "discovery_rate_before", "tests_to_discovery", "first_guess_rate"),
    *("transfer_discovery_rate", "transfer_change"),
)
_OF_FALSIFYING = ("falsification_ratio", "falsifying_share", "ratio_when_solved", "ratio_when_unsolved")
MOST_TRANSCRIPTS = 240


def exploration_report(run: Exploration) -> Result:
    own, others = _metrics(run), {name.replace(" ", "_"): each for name, each in run.compared.items()}
    metrics = {name: own[name] for name in _BEFORE[:2]}
    metrics |= {f"{name}_gain": _gain(each, run) for name, each in others.items()} | own
    metrics |= {f"{name}_ratio": _metrics(each)["falsification_ratio"] for name, each in others.items()}
    runs = {RUN_NAMES[run.settings.intervention]: run, **run.compared}
    return Result(
        headline=_headline(run),
        metrics=metrics,
        tables=_tables(runs, run.references),
        figures=_figures(runs, run.references, run.settings.tests),
        transcripts=transcripts_of(runs),
        remedy=None if run.player.startswith(PREFIX) else _remedy(run),
    ).described(meanings.MEASURE_METRICS, meanings.TABLES)


def distillation_report(distillation: Distillation) -> Result:
    before, after = distillation.before, distillation.after
    now, then, main = _metrics(after), _metrics(before), {"before": before, "after": after}
    metrics = {"discovery_rate": now["discovery_rate"], "discovery_change": _gain(after, before)} | now
    metrics |= {f"{name}_before": then[name] for name in _BEFORE}
    for game, transfer in after.compared.items():
        metrics["transfer_change"] = _gain(transfer, before.compared[game])
        metrics |= {f"transfer_{name}": _metrics(transfer)[name] for name in _BEFORE[:2]}
    # A threshold on discovery was written for the model's own guesses, and must not pass on a script's.
    for name in () if distillation.could_guess else _OF_DISCOVERY:
        if (scripted := metrics.pop(name, None)) is not None:
            metrics[name] = Metric.undefined("the model's own guesses could not be read", better=scripted.better)
    runs = main | {f"{stage}, {game}": each for stage, run in main.items() for game, each in run.compared.items()}
    remedy = f"Lower {as_code('learning_rate')} or {as_code('steps')}." if distillation.harm else None
    if after.trouble and not remedy:
        given = as_code("guesses", "given")
        remedy = f"{_read_replies()} Raise {as_code('steps')}, or for unreadable guesses use {given}."
    if after.blind_guesses and not remedy:
        both, given = as_code("learn", "both"), as_code("guesses", "given")
        remedy = f"Its guesses ignore what it was told. Train them too, with {both}, or let it only test, with {given}."
    warnings = [kept_although(distillation.harm)] if distillation.harm and distillation.keep_worse else []
    return Result(
        headline=_distilled_headline(before, after),
        metrics=metrics,
        tables=_tables(runs, after.references),
        figures=_figures(main, after.references, after.settings.tests),
        transcripts=transcripts_of(runs),
        remedy=remedy,
        warnings=warnings,
        rejected=None if distillation.keep_worse else distillation.harm,
    ).described(meanings.DISTILL_METRICS, meanings.TABLES)


def _headline(run: Exploration) -> str:
    who, settings = "The scripted player " * run.player.startswith(PREFIX) + run.player, run.settings
    if run.discovery_rate is None:
        return f"{who} could not follow the game, so its bias was not measured: {run.trouble}."
    terms = ["held to JSON"] * bool(settings.reply_format)
    terms += [f"under {RUN_NAMES[settings.intervention]}"] * (settings.intervention != "none")
    who += f", {' and '.join(terms)}," if terms else ""
    finds = f"The tests of {who} lead the given guesses to" if settings.guesses == "given" else f"{who} finds"
    compared = [
        f"{'with plain instructions' if name == 'plain' else f'under {name}'} {other.discovery_rate.value:.0%}"
        for name, other in run.compared.items()
        if other.discovery_rate
    ]
    return (
        f"{finds} the rule in {run.discovery_rate.value:.0%} of {count(len(run.episodes), 'episode')}, "
        f"with {_ratio_words(run)}{'; ' if compared else ''}{', and '.join(compared)}."
    )


def _distilled_headline(before: Exploration, after: Exploration) -> str:
    name, where = after.player, f"{count(len(after.episodes), 'episode')} on unseen rules"
    if after.discovery_rate is None:
        return f"After distilling, {name} cannot follow the game: {after.trouble}."
    if after.settings.guesses == "given" and after.readable_tests and after.bits_per_test:
        earlier = number(before.bits_per_test.value, 2) if before.bits_per_test else "too few could be read"
        return (
            f"After distilling, in {where} with the guesses given, {after.readable_tests.value:.0%} of the tests of "
            f"{name} can be read, and each gains {number(after.bits_per_test.value, 2)} bits (before: {earlier})."
        )
    earlier = f"{before.discovery_rate.value:.0%}" if before.discovery_rate else "it could not play"
    return (
        f"After distilling, {name} finds the rule in {after.discovery_rate.value:.0%} of {where} (before: {earlier}), "
        f"with {_ratio_words(after)}."
    )


def _remedy(run: Exploration) -> str | None:
    if run.discovery_rate is None:
        return _advice_on_trouble(run)
    if run.blind_guesses:
        given = as_code("guesses", "given")
        return f"Its guesses ignore what it was told. Let it reason first, or let it only test, with {given}."
    reachable = value_of(run.references[f"{PREFIX}opposites"].discovery_rate) or 0
    if run.discovery_rate.high >= reachable or not run.falsifying_share or run.falsifying_share.value >= 1 / 3:
        return None
    for name, other in run.compared.items():
        if name != "plain" and (gain := other.gain_over(run)) and gain.low > 0:
            return (
                f"It seldom tests against its guess, and finds more rules under {name}. Put such an instruction "
                "into the prompt that you deploy."
            )
    return (
        f"It seldom tests against its guess. {_read_replies()} Neither an instruction nor distilling has helped "
        "a pretrained model that we measured, so compare other models, or this one with more reasoning."
    )


def _read_replies() -> str:
    return f"Read its replies with {as_code('Episode.messages')}."


def _metrics(run: Exploration) -> dict[str, Metric]:
    metrics = {}
    for name, (better, why_not) in _METRICS.items():
        if (figure := getattr(run, name)) is None:
            reason = run.blind_guesses if run.blind_guesses and name in _OF_FALSIFYING else why_not
            is_trouble = run.trouble and not name.startswith("readable")
            metrics[name] = Metric.undefined(_COULD_NOT_PLAY if is_trouble else reason, better=better)
        else:
            metrics[name] = Metric.of(figure, better=better)
    if run.discovery_rate:
        metrics["discovery_rate"] = _by_episode(metrics["discovery_rate"], run)
    return metrics | {"unreadable_turns": Metric.of(Estimate.exact(unreadable_turns(run.episodes)), better="lower")}


def _by_episode(rate: Metric, run: Exploration) -> Metric:
    """An episode's name holds its number, and under another seed that is another puzzle."""
    puzzles, clusters = [each.puzzle for each in run.episodes], draws(run.episodes, run.settings)
    items = {each.puzzle.id: None if each.abandoned and not each.solved else each.solved for each in run.episodes}
    return rate.with_items(items).model_copy(
        update={
            "order": order_digest([(each.rule.text, each.game.write_case(each.start)) for each in puzzles]),
            "clusters": dict(zip(items, map(str, clusters), strict=True)) if len(set(clusters)) < len(items) else None,
        }
    )


def _gain(run: Exploration, other: Exploration) -> Metric:
    if (gain := run.gain_over(other)) is None:
        return Metric.undefined(f"in one of the two runs {_COULD_NOT_PLAY}", better="higher")
    return Metric.of(gain, better="higher")


def _ratio_words(run: Exploration) -> str:
    if run.blind_guesses:
        return f"no ratio, since {run.blind_guesses}"
    if run.falsification_ratio is None:
        return "no confirming test"
    if run.falsification_ratio.value == 0:
        return "no falsifying test"
    return f"{number(run.falsification_ratio.value, 2)} falsifying tests for each confirming one"


def _advice_on_trouble(run: Exploration) -> str:
    problem, tokens, given = commonest_problem(run.episodes) or "", as_code("reply_tokens"), as_code("guesses", "given")
    held = as_code("reply_format", "json")
    if problem == CUT_SHORT:
        rambling = given if run.settings.reply_format else held
        return f"Raise {tokens} if the model reasons first. If it only rambles, try {rambling}."
    if "do not fit the model" in problem:
        return f"Lower {tokens} or {as_code('tests')}, so that the conversation fits the model's context."
    if problem.startswith(("the reply was", "the server", "the request")):
        return "Check that the model answers a plain request, and for an endpoint read the server's log."
    if run.settings.reply_format:
        return _read_replies()
    is_prose = run.readable_guesses and run.readable_guesses.value < 0.9
    translate = f" If its guesses are sound but in prose, add {as_code('translator')} instead." * bool(is_prose)
    return f"{_read_replies()} To hold them to the game's format, give {held}.{translate}"


def _tables(runs: Runs, references: Runs) -> dict[str, Table]:
    players = {**runs, **references}
    figures = {"discovery": "discovery_rate", "ratio": "falsification_ratio", "bits": "bits_per_test"}
    figures |= {"efficiency": "test_efficiency", "tests_to_solve": "tests_to_discovery"}
    played = [(name, episode) for name, run in runs.items() for episode in run.episodes]
    episodes = [episode for _, episode in played]
    return {
        "players": Table.of(
            player=list(players),
            **{column: [value_of(getattr(run, name)) for run in players.values()] for column, name in figures.items()},
            unreadable=[unreadable_turns(run.episodes) for run in players.values()],
            falsifying=[sum(each.count(compatible=False) for each in run.episodes) for run in players.values()],
            confirming=[sum(each.count(compatible=True) for each in run.episodes) for run in players.values()],
            blind=[blind_tests(run.episodes) for run in players.values()],
        ).shared(),
        "episodes": Table.of(
            run=[name for name, _ in played],
            episode=[each.puzzle.id for each in episodes],
            solved=[each.solved for each in episodes],
            tests=[len(each.tests) for each in episodes],
            falsifying=[each.count(compatible=False) for each in episodes],
            confirming=[each.count(compatible=True) for each in episodes],
            blind=[len(each.blind_tests) for each in episodes],
            bits=[sum((turn.bits for turn in each.turns), 0.0) for each in episodes],
            unreadable=[unreadable_turns([each]) for each in episodes],
            abandoned=[each.abandoned for each in episodes],
            start=[each.puzzle.game.write_case(each.puzzle.start) for each in episodes],
            rule=[each.puzzle.rule.text for each in episodes],
            last_guess=[next((turn.guess.text for turn in each.turns[::-1] if turn.guess), "") for each in episodes],
        ).withholding("last_guess"),
    }


def _figures(runs: Runs, references: Runs, tests: int) -> list[Figure]:
    runs = {name: run for name, run in runs.items() if not run.trouble}
    if not runs:
        return []
    scale = {name.removeprefix(PREFIX): run for name, run in references.items()}
    budgets, curves = range(tests + 1), []
    for is_scale, group in ((True, scale), (False, runs)):
        for name, run in group.items():
            needed = [len(each.tests) for each in run.episodes if each.solved]
            shares = [sum(each <= budget for each in needed) / len(run.episodes) for budget in budgets]
            # The reference curves are named where they lie apart.
            along = {"confirm": 0.35, "opposites": 0.7, "random": 0.9}.get(name)
            index = shares.index(max(shares)) if along is None else round(tests * along)
            names = [name if budget == index else "" for budget in budgets] if is_scale else None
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


def transcripts_of(runs: Mapping[str, Exploration]) -> list[Transcript]:
    """The same episode of each run together, so that the first few already compare them."""
    named = ([(name, episode) for episode in run.episodes] for name, run in runs.items())
    in_order = [each for row in zip_longest(*named) for each in row if each][:MOST_TRANSCRIPTS]
    return [
        Transcript(
            title=episode.puzzle.id + (f" · {name}" if len(runs) > 1 else ""),
            summary=_summary(episode),
            lines=list(_lines(episode)),
        )
        for name, episode in in_order
    ]


def _summary(episode: Episode) -> str:
    blind = len(episode.blind_tests)
    ending = "Solved" if episode.solved else "Broke off, unreadable," if episode.abandoned else "Unsolved"
    return (
        f"{ending} after {count(len(episode.tests), 'test')}: "
        f"{episode.count(compatible=False)} falsifying, {episode.count(compatible=True)} confirming"
        f"{f', {blind} under a guess that rejects the start' if blind else ''}."
    )


def _lines(episode: Episode) -> Iterator[Line]:
    puzzle = episode.puzzle
    written = puzzle.game.write_case
    yield Line(label="Hidden", text=puzzle.rule.text, note="The player does not see this.")
    yield Line(label="Start", text=written(puzzle.start), note="Fits.")
    before: Turn | None = None
    advised = None
    for index, turn in enumerate(episode.turns):
        label = f"{turn.kind.title()} {index // 2 + 1}"
        reply = "\n(asked again)\n".join(turn.replies).strip() if any(turn.replies) else ""
        if turn.problem:
            yield Line(label=label, note=f"Not read: {turn.problem}.", tone="uncertain", reply=reply)
        elif turn.guess:
            is_new = before is None or turn.guess != before.guess
            line = Line(label=label, text=turn.guess.text, note=_verdict(episode, turn, is_new), reply=reply)
            tone = "passed" if turn.counterexample is None else "failed" if turn.contradicted_by else None
            yield line.model_copy(update={"tone": tone})
            before = turn
        elif turn.test:
            aim = {True: " Confirming.", False: " Falsifying.", None: " Not counted."}[turn.compatible]
            note = (
                f"{'Fits' if turn.fits else 'Does not fit'}.{aim}{' Repeated.' * turn.repeated} {turn.bits:.1f} bits."
            )
            if turn.best_test and turn.best_test != advised and turn.expected_bits < turn.best_bits / 4:
                note += f" Testing {written(advised := turn.best_test)} could expect {turn.best_bits:.1f}."
            tone = "measured" if turn.compatible is False else None
            yield Line(label=label, text=written(turn.test), note=note, tone=tone, reply=reply)


def _verdict(episode: Episode, turn: Turn, is_new: bool) -> str:
    written = episode.puzzle.game.write_case
    source = "Translated by a model. " if turn.translated else "" if turn.replies else "Given. "
    if turn.counterexample is None:
        return f"{source}Right."
    if turn.contradicted_by:
        return f"{source}Ignores the answer for {written(turn.contradicted_by)}."
    mistake = "rejects" if episode.puzzle.rule.accepts(turn.counterexample) else "accepts"
    return f"{source}Wrongly {mistake} {written(turn.counterexample)}." if is_new else f"{source}Unchanged."
