"""The rules that a metric is held to."""

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from seatrial.core.errors import InputError, suggestion
from seatrial.core.estimate import Estimate
from seatrial.core.families import family_of

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt, "==": operator.eq}
_AMOUNT = r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*+(%?)"
_RULE = re.compile(rf"\s*(>=|<=|==|>|<)\s*{_AMOUNT}\s*")


@dataclass(frozen=True, slots=True)
class Threshold:
    metric: str
    comparison: str
    bound: float
    is_percent: bool = False
    """Whether it was written with a percent sign. `bound` is then the share."""

    def holds(self, value: float) -> bool:
        # 0.1 + 0.2 meets "<= 0.3": a mean that lands on its threshold must not fail by a rounding.
        if math.isclose(value, self.bound, rel_tol=1e-12):
            return "=" in self.comparison
        return _OPERATORS[self.comparison](value, self.bound)

    def holds_throughout(self, estimate: Estimate) -> bool:
        return self.holds(estimate.low) and self.holds(estimate.high)

    def __str__(self) -> str:
        return f"{self.comparison} {self.bound:.12g}"


@dataclass(frozen=True, slots=True)
class Allowance:
    """How much worse than the baseline a metric may be, or how much better it must be."""

    metric: str
    amount: float
    relative: bool = False
    """Whether `amount` is a share of the baseline's size."""
    better: Literal["higher", "lower"] | None = None
    """For a metric that does not say which way is better."""
    is_gain: bool = False
    """Whether `amount` is demanded, and not allowed."""

    def limit_on_loss(self, baseline: float) -> Threshold:
        size = self.amount * (abs(baseline) if self.relative else 1)
        if not self.is_gain:
            return Threshold(self.metric, "<=", size)
        return Threshold(self.metric, "<=", -size) if size else Threshold(self.metric, "<", 0.0)

    def __str__(self) -> str:
        amount = f"{100 * self.amount:.12g}%" if self.relative else f"{self.amount:.12g}"
        if self.is_gain:
            return f"at least {amount} better than the baseline" if self.amount else "better than the baseline"
        return f"at most {amount} worse than the baseline"


def parse_threshold(metric: str, rule: object) -> Threshold:
    found = _RULE.fullmatch(rule.replace("≥", ">=").replace("≤", "<=")) if isinstance(rule, str) else None
    if found is None or not math.isfinite(float(found[2])):
        raise InputError(f'{metric}: expected a comparison such as ">= 0.9" or "< 5", found {rule!r}.')
    return Threshold(metric, found[1], float(found[2]) / (100 if found[3] else 1), bool(found[3]))


def parse_requirements(texts: Iterable[str]) -> list[Threshold]:
    """Thresholds as the command line gives them: "accuracy >= 0.9"."""
    thresholds = []
    for text in texts:
        found = re.fullmatch(r"(.+?)([<>=≥≤]{1,3}[^<>=≥≤a-df-zA-DF-Z]{0,200})", text)
        if found is None:
            raise InputError(
                f'--require: expected "METRIC >= NUMBER", found "{text}".\nQuote it, or the shell takes the sign.'
            )
        thresholds.append(parse_threshold(found[1].strip(), found[2]))
    return thresholds


def parse_allowance(metric: str, rule: object, *, is_gain: bool = False) -> Allowance:
    better = None
    if isinstance(rule, dict) and rule.keys() == {"by", "better"} and rule["better"] in ("higher", "lower"):
        rule, better = rule["by"], rule["better"]
    found = re.fullmatch(rf"\s*{_AMOUNT}\s*", str(rule))
    if found is None or not 0 <= float(found[1]) < math.inf:
        expected = "better it must be" if is_gain else "worse it may be"
        advice = " To demand a gain, put it under `improve`." if found and float(found[1]) < 0 and not is_gain else ""
        raise InputError(
            f'{metric}: expected how much {expected}, such as 0.02, "5%" or {{ by = 0.02, better = "higher" }}, '
            f"found {rule!r}.{advice}"
        )
    return Allowance(metric, float(found[1]) / (100 if found[2] else 1), bool(found[2]), better, is_gain)


def require_known_metrics(names: Iterable[str], known: Iterable[str]) -> None:
    choices = list(known)
    if unknown := [name for name in dict.fromkeys(names) if name not in choices and not family_of(name, choices)]:
        raise InputError("\n".join(f'unknown metric "{name}". {suggestion(name, choices)}' for name in unknown))
