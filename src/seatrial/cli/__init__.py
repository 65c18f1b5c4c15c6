"""The command line. Until a command is chosen it imports only the standard library, so help is instant."""

import os
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module

from seatrial._version import __version__
from seatrial.commands import registry
from seatrial.core.errors import BAD_INPUT, INTERRUPTED, OUR_FAULT, PASSED, InputError, suggestion
from seatrial.core.files import explaining_full_disk

__all__ = ["main"]
VERBS = {
    "check": "Run a suite of checks, gate on their thresholds and write one report.",
    "init": "Write a first suite, with the checks that apply to your model.",
    "list": "Show the commands by the question they answer.",
    "demo": "Run one method on example data.",
    "report": "Draw the report of a stored result again.",
    "schema": "Print the JSON Schema of suite files, for an editor.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `seatrial` with these `arguments` (default: the process's own), and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # A narrow console encoding must not turn a result into a crash.
    try:
        with explaining_full_disk():
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()
        return status
    except InputError as error:
        from seatrial.report.text import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has gone; keep Python's last flush quiet, and exit as SIGPIPE would.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        traceback.print_exc()
        print("error: this is a fault in seatrial, not in your input. Please report the lines above.", file=sys.stderr)
        return OUR_FAULT


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        if words[1:]:
            return _dispatch([*words[1:], "--help"])
        print(_overview())
        return PASSED
    if words[0] in ("-V", "--version"):
        print(f"seatrial {__version__}")
        return PASSED
    if words[0] == "init":
        return import_module("seatrial.cli.init").init(words[1:])
    if words[0] in VERBS:
        return getattr(import_module("seatrial.cli.verbs"), words[0].replace("list", "list_commands"))(words[1:])

    known = registry.entries()
    groups = [name.split()[0] for name in known]
    if words[0] not in groups:
        from seatrial.cli.parsing import stated_out
        from seatrial.io.results import RESULT_FILE, SUITE_FILE
        from seatrial.suite.out_folder import unless_refused

        with unless_refused(out := stated_out(words), RESULT_FILE), unless_refused(out, SUITE_FILE):
            raise InputError(f'unknown command "{words[0]}".\n{suggestion(words[0], [*VERBS, *groups])}')
    length = 2 if " ".join(words[:2]) in known else 1
    if length == 1 and words[0] not in known and words[1:] in (["-h"], ["--help"]):
        for name, entry in known.items():
            if name.split()[0] == words[0]:
                print(f"seatrial {name}: {entry.question}")
        return PASSED

    from seatrial.cli.single import run_command

    return run_command(registry.find(" ".join(words[:length])), words[length:])


def _overview() -> str:
    return (
        "seatrial: measure a model, harden it, and measure again before a release.\n\n"
        "Usage: seatrial COMMAND [ARGUMENTS]\n\n"
        f"{_section('Releases', VERBS)}\n\n{command_list()}\n\n"
        "`seatrial COMMAND --help` lists a command's options; `seatrial --version` prints the version.\n"
        "Exit status: 0 passed, 1 a threshold failed, 2 bad input, 3 a fault in seatrial."
    )


def command_list() -> str:
    topics: dict[str, dict[str, str]] = {}
    for name, entry in registry.entries().items():
        needs = f" [needs the {entry.extra} extra]" if entry.extra else ""
        topics.setdefault(entry.topic, {})[name] = entry.question + needs
    return "\n\n".join(_section(topic, lines) for topic, lines in topics.items())


def _section(title: str, lines: Mapping[str, str]) -> str:
    width = max(map(len, registry.entries())) + 2
    return "\n".join([f"{title}:", *(f"  {name:<{width}}{text}" for name, text in lines.items())])
