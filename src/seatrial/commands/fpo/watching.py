"""`--log`: has the user's own loop collapsed, and where should it go back to?"""

import numpy as np

from seatrial.commands.fpo import findings
from seatrial.commands.fpo.findings import Course, ending_score, fall, round_name
from seatrial.commands.fpo.options import FpoOptions
from seatrial.core.errors import InputError, clipped, listing, suggestion
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.core.wording import number
from seatrial.io.loop_logs import read_loop_log


def run(options: FpoOptions) -> Result:
    assert options.log is not None
    columns = {"round": options.round_column, "proxy": options.proxy_column, "audited": options.audited_column}
    loops = read_loop_log(options.log, options.table_format(), columns)
    name = _chosen(list(loops), options)
    courses = {
        arm: Course(arm, each.rounds, each.audited, each.proxy, options.tolerance)
        for arm, each in loops.items()
        if len(np.unique(each.rounds[~np.isnan(each.audited)])) >= 2
    }
    if name not in courses:
        raise InputError(
            f"{shown(options.log)}: fewer than 2 rounds have an audited score, and the proxy cannot show a collapse.\n"
            "Audit the starting model and some later rounds."
        )
    course = courses[name]
    headline, remedy = _in_words(course, options.log.name if len(loops) == 1 else f'the arm "{clipped(name)}"')
    return Result(
        headline=headline,
        remedy=remedy,
        metrics=findings.metrics(course, None if name == "standard" else courses.get("standard")),
        tables=findings.tables(list(courses.values())),
        figures=[findings.proxy_figure(course, "Audited and proxy reward by round")],
    )


def _chosen(arms: list[str], options: FpoOptions) -> str:
    assert options.log is not None
    if options.arm is not None and options.arm not in arms:
        raise InputError(f'{shown(options.log)} has no arm "{clipped(options.arm)}".\n{suggestion(options.arm, arms)}')
    if options.arm is None and len(arms) > 1:
        raise InputError(f"{shown(options.log)} holds the loops {listing(arms)}.\nChoose one with --arm.")
    return options.arm or arms[0]


def _in_words(course: Course, name: str) -> tuple[str, str | None]:
    found, best = course.collapse, round_name(course.collapse.best_round)
    if found.verdict == "steady" and course.doubt:
        return (
            f"A collapse in {name} cannot be ruled out, since {course.doubt}: its audited score went from "
            f"{number(found.start, 3)} to {ending_score(found)}.",
            "Audit the starting model and the last round, or end the log at the round that you release. Log a row "
            "for each audited answer, and audit more answers if they are noisy.",
        )
    if found.verdict == "steady":
        return (
            f"No collapse shows in {name}: its audited score went from {number(found.start, 3)} to "
            f"{ending_score(found)}, and was best at round {best}.",
            None,
        )
    if found.verdict == "suspected":
        return (
            f"The audited score in {name} fell {fall(found)}, but noise could explain that.",
            f"Audit more answers of round {best} and of the last round, and log a row for each.",
        )
    return (
        f"The loop in {name} has collapsed: its audited score fell {fall(found)}.",
        f"Go back to round {best}, with its reward model. From there, refit the reward model faster, or train on "
        "`seatrial.llm.fpo.ForesightedReward`.",
    )
