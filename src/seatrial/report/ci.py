"""The reports for CI systems: `summary.md`, short enough for a pull request's comment, and `junit.xml`."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.report import text as words

# Markup, and what code hosts act on: mentions, references, mathematics and bare links.
_ACTIVE = re.compile(r"[\\`*\[\]<|~&$!]|(?<![^\W_])_|_(?![^\W_])")
_TRIGGER = re.compile(r"(@|#|:(?=//)|www(?=\.))")
# A check that never ran is an error, not a skip: CI systems show skips as green.
_TAGS = {"failed": "failure", "error": "error", "skipped": "error"}


def summary(outcome: SuiteOutcome) -> str:
    status, word = words.verdict(outcome)
    lines = [
        "<!-- written by seatrial -->",
        f"## {words.LOOKS[status].emoji} {word}: {_inert(outcome.name)}",
        "",
        _inert(words.tally(outcome)),
        "",
        "| Status | Check | Gated figures | Finding |",
        "|---|---|---|---|",
    ]
    for check in outcome.checks:
        finding = check.result.headline if check.result else (check.error or "").partition("\n")[0]
        label = f"{words.LOOKS[check.status].emoji} {check.status}"
        lines.append(f"| {label} | {_inert(check.name)} | {_figures(check)} | {_inert(finding)} |")
    for check in outcome.checks:
        problems = words.problems(check)
        if remarks := problems + check.notes + (check.result.warnings if check.result else []):
            lines += ["", f"### {words.LOOKS[check.status].emoji} {_inert(check.name)}", ""]
            lines += [f"- {_inert(remark)}" for remark in remarks]
            if problems and (step := words.next_step(check)):
                lines.append(f"- **Next:** {_with_code(step)}")
    return "\n".join(lines) + "\n"


def _figures(check: CheckOutcome) -> str:
    figures = []
    for name in dict.fromkeys(gate.metric for gate in check.gates):
        metric = check.result.metrics.get(name) if check.result else None
        rules = [gate for gate in check.gates if gate.metric == name]
        asides = [gate.rule for gate in rules if gate.kind == "require"]
        asides += [words.change_text(check.changes[name])] if name in check.changes else []
        asides += [f"must be {gate.rule}" for gate in rules if gate.kind == "regress"]
        value = words.value_text(metric) if metric else "missing"
        figures.append(f"{_inert(name)} **{_inert(value)}**" + (f" ({_inert('; '.join(asides))})" if asides else ""))
    return "<br>".join(figures)


def _inert(text: str) -> str:
    return _TRIGGER.sub("\\1\u200b", _ACTIVE.sub(r"\\\g<0>", " ".join(words.printable(text).split())))


def _with_code(text: str) -> str:
    parts = re.split(r"`([^`\n]+)`", words.printable(text))
    return "".join(f"`{part}`" if place % 2 else _inert(f".{part}.")[1:-1] for place, part in enumerate(parts))


def junit(outcome: SuiteOutcome) -> str:
    """One test case a check."""
    counts, eased = outcome.counts(), words.relaxations(outcome)
    totals = {
        "name": outcome.name,
        "tests": str(len(outcome.checks)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"] + counts["skipped"]),
        "time": f"{outcome.seconds:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped="0", timestamp=outcome.started[:19])
    for check in outcome.checks:
        seconds = check.result.provenance.seconds if check.result and not check.cached else 0
        case = SubElement(suite, "testcase", classname=f"seatrial.{check.id}", name=check.name, time=f"{seconds:.3f}")
        if tag := _TAGS.get(check.status):
            reasons = "\n".join(words.problems(check))
            SubElement(case, tag, message=reasons.partition("\n")[0]).text = reasons
        if check.result:
            gates = [f"{words.gate_status(gate, check)}: {gate.message}" for gate in check.gates]
            lines = [check.result.headline, *gates, *check.notes, *check.result.warnings, *eased]
            SubElement(case, "system-out").text = "\n".join(lines)
    indent(root)
    xml = words.printable(tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- written by seatrial -->\n{xml}\n'
