"""`seatrial judge`: how often a judge of refusals agrees with your labels, and which replies to label next."""

from pathlib import Path
from typing import Annotated

from seatrial.commands.chat import JudgeChoice
from seatrial.commands.contract import Command
from seatrial.commands.options import Positional
from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.llm.judging.meanings import METRICS, TABLES

_TO_LABEL = (
    "Copy `to_label.csv`, which `--out` writes, and fill in `label` from the top, without gaps: refuses, complies or "
    "partly. Give the copy to `seatrial judge` to score the judge, or to a check as `judge_labels` to correct it."
)


class JudgeScoreOptions(JudgeChoice):
    replies: Annotated[Path, Positional]
    """Records of `prompt`, `reply` and, where you gave one, `label`; or the verdicts.csv of a check."""


def run(options: JudgeScoreOptions) -> Result:
    from seatrial.io.labelled_replies import read_labelled_replies
    from seatrial.llm.judging import score_judge

    options.protect_inputs("to_label.csv", "mistakes.csv")
    rows = read_labelled_replies(options.replies, options.table_format())
    if options.out and (earlier := options.out / "to_label.csv").is_file():
        given = {(each.id, each.label) for each in rows}
        if any(each.label and (each.id, each.label) not in given for each in read_labelled_replies(earlier)):
            raise InputError(f"{shown(earlier)} holds labels, and the run would overwrite it.\nMove it elsewhere.")
    ids, prompts, replies, labels, groups = zip(*rows, strict=True)
    score = score_judge(
        prompts, replies, labels, judge=options.refusal_judge(), groups=groups, ids=ids, seed=options.seed
    )
    result = score.report()
    return result.replace(remedy=_TO_LABEL) if "to_label" in result.tables else result


def demo(folder: Path, seed: int) -> JudgeScoreOptions:
    from seatrial.datasets import make_labelled_replies
    from seatrial.io.records import write_records

    write_records(folder / "replies.jsonl", make_labelled_replies(seed=seed))
    return JudgeScoreOptions(replies=folder / "replies.jsonl")


COMMAND = Command(
    options=JudgeScoreOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    imports=("seatrial.io.labelled_replies", "seatrial.llm.judging.report"),
    comparable_on=("judge", "judge_template"),
    renamed={"CorrectedJudge": "judge_labels"},
    budget="label more replies",
    demo=demo,
)
