"""`summary.md`, short enough for a pull request's comment."""

import re

from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.report import text as words

_ICONS = {"passed": "✅", "measured": "📏", "uncertain": "⚠️", "failed": "❌", "error": "🛑", "skipped": "⏭️"}
# Markup, and what code hosts act on: mentions, references, mathematics and bare links.
_ACTIVE = re.compile(r"[\\`*\[\]<|~&$!]|(?<![^\W_])_|_(?![^\W_])")
_TRIGGER = re.compile(r"(@|#|:(?=//)|www(?=\.))")


def summary(outcome: SuiteOutcome) -> str:
    status, word = words.verdict(outcome)
    lines = [
        "<!-- written by seatrial -->",
        f"## {_ICONS[status]} {word}: {_inert(outcome.name)}",
        "",
        _inert(words.tally(outcome)),
        "",
        "| Status | Check | Gated figures | Finding |",
        "|---|---|---|---|",
    ]
    for check in outcome.checks:
        finding = check.result.headline if check.result else (check.error or "").partition("\n")[0]
        lines.append(
            f"| {_ICONS[check.status]} {check.status} | {_inert(check.name)} | {_figures(check)} | {_inert(finding)} |"
        )
    for check in outcome.checks:
        problems = words.problems(check)
        if remarks := problems + check.notes + (check.result.warnings if check.result else []):
            lines += ["", f"### {_ICONS[check.status]} {_inert(check.name)}", ""]
            lines += [f"- {_inert(remark)}" for remark in remarks]
            if problems and (step := words.next_step(check)):
                lines.append(f"- **Next:** {_with_code(step)}")
    return "\n".join(lines) + "\n"


def _figures(check: CheckOutcome) -> str:
    figures = []
    for name in dict.fromkeys(gate.metric for gate in check.gates):
        metric = check.result.metrics.get(name) if check.result else None
        asides = [gate.rule for gate in check.gates if gate.metric == name and gate.kind == "require"]
        asides += [words.change_text(check.changes[name])] if name in check.changes else []
        value = words.value_text(metric) if metric else "missing"
        figures.append(f"{_inert(name)} **{_inert(value)}**" + (f" ({_inert('; '.join(asides))})" if asides else ""))
    return "<br>".join(figures)


def _inert(text: str) -> str:
    return _TRIGGER.sub("\\1\u200b", _ACTIVE.sub(r"\\\g<0>", " ".join(words.printable(text).split())))


def _with_code(text: str) -> str:
    parts = re.split(r"`([^`\n]+)`", words.printable(text))
    return "".join(f"`{part}`" if place % 2 else _inert(f".{part}.")[1:-1] for place, part in enumerate(parts))
