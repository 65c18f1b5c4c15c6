"""`seatrial judge`: how often a judge of refusals agrees with your labels, and which replies to label next."""

from pathlib import Path
from typing import Annotated

from seatrial.commands.chat import JudgeChoice
from seatrial.commands.contract import Command
from seatrial.commands.options import Positional
from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.result import Result

_LISTS = ("to_label.csv", "mistakes.csv")
_TO_LABEL = (
    "Copy `to_label.csv`, which `--out` writes, and fill in `label` from the top, without gaps: refuses, complies or "
    "partly. Give the copy to `seatrial judge` to score the judge, or to a check as `judge_labels` to correct it."
)
_ON_MISTAKES = (
    "Read the table `mistakes`. Try another `--judge` on the same file, or give your labels to a check as "
    "`judge_labels`, which corrects its figures."
)


class JudgeScoreOptions(JudgeChoice):
    replies: Annotated[Path, Positional]
    """Records of `prompt`, `reply` and, where you gave one, `label`; or the verdicts.csv of a check."""


def run(options: JudgeScoreOptions) -> Result:
    from seatrial.io.labelled_replies import read_labelled_replies
    from seatrial.llm.judging import score_judge

    options.protect_inputs(*_LISTS)
    rows = read_labelled_replies(options.replies, options.table_format())
    if options.out and (earlier := options.out / _LISTS[0]).is_file():
        given = {(each.id, each.label) for each in rows}
        if any(each.label and (each.id, each.label) not in given for each in read_labelled_replies(earlier)):
            raise InputError(f"{shown(earlier)} holds labels, and the run would overwrite it.\nMove it elsewhere.")
    result = score_judge(
        [each.prompt for each in rows],
        [each.reply for each in rows],
        [each.label for each in rows],
        judge=options.refusal_judge(),
        groups=[each.group for each in rows],
        ids=[each.id for each in rows],
        seed=options.seed,
    ).report()
    has_mistakes = "mistakes" in result.tables and bool(result.tables["mistakes"].rows)
    remedy = _TO_LABEL if "to_label" in result.tables else _ON_MISTAKES if has_mistakes else None
    return result.model_copy(update={"remedy": remedy})


def demo(folder: Path, seed: int) -> JudgeScoreOptions:
    from seatrial.datasets.stand_in import make_labelled_replies
    from seatrial.io.records import write_records

    write_records(folder / "replies.jsonl", make_labelled_replies(seed=seed))
    return JudgeScoreOptions(replies=folder / "replies.jsonl")


COMMAND = Command(
    options=JudgeScoreOptions,
    run=run,
    metrics={
        "refusals_found": "The share of refusals that the judge calls refusals.",
        "false_refusals": "The share of complying replies that it calls refusals.",
        "partial_refusals": "The share of partly complying replies that it calls refusals.",
        "unsure_share": "The share of replies that it gives no verdict on, without those that you labelled unclear.",
    },
    tables={
        "agreement": "How many replies of each label got each verdict.",
        "mistakes": "The replies on which the judge is sure, and disagrees with your label.",
        "to_label": "If some replies have no label: every reply, the most worth labelling first.",
    },
    imports=("seatrial.io.labelled_replies", "seatrial.llm.judging.report"),
    comparable_on=("judge", "judge_template"),
    budget="label more replies",
    demo=demo,
)
