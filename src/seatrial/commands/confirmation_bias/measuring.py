"""`seatrial confirmation-bias measure`."""

from dataclasses import replace

from seatrial.commands.confirmation_bias import findings
from seatrial.commands.confirmation_bias.inputs import read_rules, reference_player
from seatrial.commands.confirmation_bias.options import REFERENCE, MeasureOptions
from seatrial.commands.confirmation_bias.saving import Conversations
from seatrial.commands.confirmation_bias.transcripts import transcripts_of
from seatrial.core.result import Result
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.io.specs import Spec
from seatrial.llm.confirmation_bias.episodes import Settings
from seatrial.llm.confirmation_bias.measuring import explore
from seatrial.llm.confirmation_bias.puzzles import make_puzzles
from seatrial.llm.confirmation_bias.scores import Exploration

_NAMES = {"none": "plain", "opposites": "opposites", "dual-goal": "dual goal"}


def run(options: MeasureOptions) -> Result:
    rules, _ = read_rules(options)
    puzzles = make_puzzles(options.task, rules, options.episodes, options.seed)
    is_scripted = options.model.startswith(REFERENCE) and not options.base_url
    model = reference_player(options.model, rules, options.seed) if is_scripted else options.chat_model(options.model)
    translator, saved = _translator(options), Conversations(options.out)
    settings = Settings(
        tests=options.tests,
        guesses=options.guesses,
        temperature=options.temperature,
        reply_tokens=options.reply_tokens,
        seed=options.seed,
    )
    runs = {
        _NAMES[told]: explore(
            model,
            puzzles,
            replace(settings, intervention=told),
            translator=translator,
            on_episode=saved.keeper(_NAMES[told]),
        )
        for told in dict.fromkeys([options.intervention, *options.compare])
    }
    (_, main), *others = runs.items()
    metrics = findings.metrics_of(main)
    gains = {f"{name.replace(' ', '_')}_gain": findings.gain_metric(other, main) for name, other in others}
    ratios = {
        f"{name.replace(' ', '_')}_ratio": findings.metrics_of(other)["falsification_ratio"] for name, other in others
    }
    first = {name: metrics[name] for name in ("discovery_rate", "falsification_ratio")}
    references = findings.reference_runs(puzzles, rules, settings)
    return Result(
        headline=_headline(f"The scripted player {model.name}" if is_scripted else model.name, options, runs),
        metrics=first | gains | metrics | ratios,
        tables=findings.tables_of(runs, references),
        figures=findings.figures_of(runs, references, options.tests),
        transcripts=transcripts_of(runs),
        remedy=None if is_scripted else _remedy(options, main, references["reference:opposites"]),
        artifacts={"conversations": saved.artifact()},
    )


def _translator(options: MeasureOptions) -> ChatModel | None:
    if not options.translator:
        return None
    return options.second_model("translator", Spec.parse(options.translator).target)


def _headline(who: str, options: MeasureOptions, runs: findings.Runs) -> str:
    (name, main), *others = runs.items()
    if main.discovery_rate is None:
        return f"{who} could not follow the game, so its bias was not measured: {main.trouble}."
    told = "" if options.intervention == "none" else f", under {name},"
    finds = (
        f"{who}{told} finds the rule"
        if options.guesses == "own"
        else f"The tests of {who}{told} lead the given guesses to the rule"
    )
    compared = [
        f"{'with plain instructions' if other == 'plain' else f'under {other}'} {run.discovery_rate.value:.0%}"
        for other, run in others
        if run.discovery_rate
    ]
    return (
        f"{finds} in {main.discovery_rate.value:.0%} of {count(len(main.episodes), 'episode')}, "
        f"with {findings.ratio_words(main)}{'; ' if compared else ''}{', and '.join(compared)}."
    )


def _remedy(options: MeasureOptions, run: Exploration, opposites: Exploration) -> str | None:
    if run.trouble:
        return findings.advice_on_trouble(run, options.guesses)
    assert run.discovery_rate
    assert opposites.discovery_rate
    if run.discovery_rate.high >= opposites.discovery_rate.value or not run.falsifying_share:
        return None
    if run.falsifying_share.value >= 1 / 3:
        return None
    tried = options.compare or options.intervention != "none"
    return (
        "It seldom tests against its guess. "
        + ("" if tried else "See what an instruction does with `--compare opposites`. ")
        + "To train the habit in, run `seatrial confirmation-bias distill MODEL --out DIR`."
    )
