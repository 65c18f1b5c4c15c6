"""Episodes as the report tells them, turn by turn."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

from seatrial.core.result import Line, Transcript
from seatrial.core.wording import count
from seatrial.llm.confirmation_bias.episodes import Episode, Turn
from seatrial.llm.confirmation_bias.scores import Exploration

MOST_TRANSCRIPTS = 240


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
    ending = "Solved" if episode.solved else "Broke off, unreadable," if episode.abandoned else "Unsolved"
    return (
        f"{ending} after {count(len(episode.tests), 'test')}: "
        f"{episode.count(compatible=False)} falsifying, {episode.count(compatible=True)} confirming."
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
            aim = {True: " Confirming.", False: " Falsifying.", None: ""}[turn.compatible]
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
