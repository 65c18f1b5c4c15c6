"""`junit.xml`, one test case a check, for CI systems."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from seatrial.core.verdict import SuiteOutcome
from seatrial.report.text import gate_status, printable, problems, relaxations

# A check that never ran is an error, not a skip: CI systems show skips as green.
_TAGS = {"failed": "failure", "error": "error", "skipped": "error"}


def junit(outcome: SuiteOutcome) -> str:
    counts, eased = outcome.counts(), relaxations(outcome)
    totals = {
        "name": printable(outcome.name),
        "tests": str(len(outcome.checks)),
        "failures": str(counts["failed"]),
        "errors": str(counts["error"] + counts["skipped"]),
        "time": f"{outcome.seconds:.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped="0", timestamp=outcome.started[:19])
    for check in outcome.checks:
        seconds = check.result.provenance.seconds if check.result and not check.cached else 0
        case = SubElement(
            suite, "testcase", classname=f"seatrial.{check.id}", name=printable(check.name), time=f"{seconds:.3f}"
        )
        if tag := _TAGS.get(check.status):
            reasons = printable("\n".join(problems(check)))
            SubElement(case, tag, message=reasons.partition("\n")[0]).text = reasons
        if check.result:
            lines = [check.result.headline, *(f"{gate_status(gate, check)}: {gate.message}" for gate in check.gates)]
            SubElement(case, "system-out").text = printable(
                "\n".join(lines + check.notes + check.result.warnings + eased)
            )
    indent(root)
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- written by seatrial -->\n{tostring(root, encoding="unicode")}\n'
    )
