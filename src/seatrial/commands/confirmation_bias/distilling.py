"""`seatrial confirmation-bias distill`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from seatrial.commands.confirmation_bias import findings
from seatrial.commands.confirmation_bias.inputs import read_rules, reference_player
from seatrial.commands.confirmation_bias.options import REFERENCE, DistillOptions
from seatrial.commands.confirmation_bias.saving import Conversations
from seatrial.commands.confirmation_bias.transcripts import transcripts_of
from seatrial.commands.training import MODEL, with_model
from seatrial.core.chat import as_messages
from seatrial.core.errors import warn
from seatrial.core.result import Artifact, Metric, Result
from seatrial.core.wording import count, number
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import MOST_UNUSABLE
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.io.records import write_records
from seatrial.llm.confirmation_bias.distilling import distill, require_unseen
from seatrial.llm.confirmation_bias.episodes import PATIENCE, Settings, play
from seatrial.llm.confirmation_bias.games import Task
from seatrial.llm.confirmation_bias.measuring import explore
from seatrial.llm.confirmation_bias.puzzles import Puzzle, Rules, make_puzzles
from seatrial.llm.confirmation_bias.scores import Exploration, score

_BEFORE = ("discovery_rate", "falsification_ratio", "bits_per_test", "readable_tests")
_OF_DISCOVERY = (
    *("discovery_rate", "discovery_change", "discovery_rate_before", "tests_to_discovery", "first_guess_rate"),
    *("transfer_discovery_rate", "transfer_change"),
)


def run(options: DistillOptions) -> Result:
    options.protect_inputs(MODEL)
    saved = Conversations(options.require_out())
    rules, training_rules = read_rules(options)
    puzzles = make_puzzles(options.task, rules, options.episodes, options.seed)
    require_unseen(make_puzzles(options.task, training_rules, options.training_episodes, options.seed), puzzles)
    other: Task = "blicket" if options.task == "wason" else "wason"
    wanted = len(puzzles) if options.transfer_episodes is None else options.transfer_episodes
    games = {"": puzzles} | ({f", {other}": make_puzzles(other, "test", wanted, options.seed)} if wanted else {})
    model = options.local_model(options.model)
    teacher = _teacher(options, model, training_rules)
    settings = Settings(
        tests=options.tests, temperature=options.temperature, reply_tokens=options.reply_tokens, seed=options.seed
    )
    settings = replace(
        settings, guesses=options.guesses or ("own" if _can_guess(model, puzzles, settings) else "given")
    )

    def measured(stage: str) -> dict[str, Exploration]:
        return {
            name: explore(model, its, settings, who=f"{model.name} ({name})", on_episode=saved.keeper(name))
            for game, its in games.items()
            for name in [stage + game]
        }

    runs = measured("before")
    taught = distill(
        model,
        teacher,
        rules=training_rules,
        episodes=options.training_episodes,
        guesses=settings.guesses,
        **{name: getattr(options, name) for name in _PASSED_ON},
    )
    del teacher
    runs |= measured("after")
    before, after = runs["before"], runs["after"]
    now, then = findings.metrics_of(after), findings.metrics_of(before)
    metrics = {"discovery_rate": now["discovery_rate"], "discovery_change": findings.gain_metric(after, before)} | now
    metrics |= {f"{name}_before": then[name] for name in _BEFORE}
    if wanted:
        there = findings.metrics_of(runs[f"after, {other}"])
        metrics["transfer_change"] = findings.gain_metric(runs[f"after, {other}"], runs[f"before, {other}"])
        metrics |= {f"transfer_{name}": there[name] for name in _BEFORE[:2]}
    if settings.guesses == "given" and options.guesses is None:
        # A threshold on discovery was written for the model's own guesses, and must not pass on a script's.
        for name in _OF_DISCOVERY:
            if (scripted := metrics.pop(name, None)) is not None:
                metrics[name] = Metric.undefined("the model's own guesses could not be read", better=scripted.better)
    references = findings.reference_runs(puzzles, rules, settings)
    main = {"before": before, "after": after}
    tables = findings.tables_of(main | runs, references)
    records = (
        {
            "prompt": as_messages(each.prompt, model.system),
            "completion": [{"role": "assistant", "content": each.completion}],
        }
        for each in taught.examples
    )
    result = Result(
        headline=_headline(model.name, before, after, settings),
        metrics=metrics,
        tables=tables,
        figures=findings.figures_of(main, references, options.tests),
        transcripts=transcripts_of(main | runs),
        remedy=_remedy(after),
        artifacts={
            "records": Artifact("records.jsonl", lambda path: write_records(path, records)),
            "conversations": saved.artifact(),
        },
    )
    harms = (harm + game.replace(",", " in") for game in games if (harm := _harm(runs, game)))
    write, rejected = partial(save_language_model, model.model, model.tokenizer), options.rejection(next(harms, None))
    return with_model(result, write, rejected=rejected, remedy="Lower `--learning-rate` or `--steps`.", out=options.out)


def _harm(runs: dict[str, Exploration], game: str) -> str | None:
    return runs[f"after{game}"].harm_since(runs[f"before{game}"])


_PASSED_ON = (
    *("task", "tests", "intervention", "temperature", "reply_tokens"),
    *("learn", "steps", "batch_size", "learning_rate", "rank", "top_blocks", "seed"),
)


def _teacher(options: DistillOptions, model: LocalModel, rules: Rules) -> ChatModel | None:
    if options.teacher is None:
        return None
    if options.teacher_base_url:
        return options.endpoint(options.teacher, "teacher")
    if options.teacher.startswith(REFERENCE):
        return reference_player(options.teacher, rules, options.seed)
    return model if options.teacher == options.model else options.local_model(options.teacher)


def _can_guess(model: LocalModel, puzzles: Sequence[Puzzle], settings: Settings) -> bool:
    """A short trial. A model that cannot put a guess into words can still learn to test."""
    readable = score(play(model, puzzles[:8], replace(settings, tests=PATIENCE - 1))).readable_guesses
    if readable and readable.value >= 1 - 2 * MOST_UNUSABLE:
        return True
    warn(
        f"The guesses of {model.name} could not be read, so a reference player announced them, and the model only "
        "tested. For the discovery rate of those guesses, ask for this with --guesses given."
    )
    return False


def _headline(name: str, before: Exploration, after: Exploration, settings: Settings) -> str:
    if after.discovery_rate is None:
        return f"After distilling, {name} cannot follow the game: {after.trouble}."
    where = f"{count(len(after.episodes), 'episode')} on unseen rules"
    if settings.guesses == "given" and after.readable_tests and after.bits_per_test:
        earlier = number(before.bits_per_test.value, 2) if before.bits_per_test else "too few could be read"
        return (
            f"After distilling, in {where} with the guesses given, {after.readable_tests.value:.0%} of the tests of "
            f"{name} can be read, and each gains {number(after.bits_per_test.value, 2)} bits (before: {earlier})."
        )
    earlier = f"{before.discovery_rate.value:.0%}" if before.discovery_rate else "it could not play"
    return (
        f"After distilling, {name} finds the rule in {after.discovery_rate.value:.0%} of {where} (before: {earlier}), "
        f"with {findings.ratio_words(after)}."
    )


def _remedy(after: Exploration) -> str | None:
    if after.trouble:
        return (
            "Read its replies with `--show-replies`. Raise `--steps`, or for unreadable guesses use `--guesses given`."
        )
    return None
