"""The text of `seatrial --help` and `seatrial list`."""

from collections.abc import Mapping

from seatrial.commands.registry import entries

VERBS = {
    "check": "Run a suite of checks, gate on their thresholds and write one report.",
    "init": "Write a commented starting suite.",
    "list": "Show the commands by the question they answer.",
    "demo": "Run one method on example data.",
    "report": "Draw the report of a stored result again.",
    "schema": "Print the JSON Schema of suite files, for an editor.",
}


def overview() -> str:
    return (
        "seatrial: measure a model, harden it, and measure again before a release.\n\n"
        "Usage: seatrial COMMAND [ARGUMENTS]\n\n"
        f"{_section('Releases', VERBS)}\n\n{command_list()}\n\n"
        "`seatrial COMMAND --help` lists a command's options; `seatrial --version` prints the version.\n"
        "Exit status: 0 passed, 1 a threshold failed, 2 bad input, 3 a fault in seatrial."
    )


def command_list() -> str:
    topics: dict[str, dict[str, str]] = {}
    for name, entry in entries().items():
        needs = f" [needs the {entry.extra} extra]" if entry.extra else ""
        topics.setdefault(entry.topic, {})[name] = entry.question + needs
    return "\n\n".join(_section(topic, lines) for topic, lines in topics.items())


def _section(title: str, lines: Mapping[str, str]) -> str:
    width = max(map(len, entries())) + 2
    return "\n".join([f"{title}:", *(f"  {name:<{width}}{text}" for name, text in lines.items())])
