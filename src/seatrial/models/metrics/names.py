"""What the name of a metric or a column says about it. Only names that leave no doubt are listed."""

import re
from collections.abc import Callable

from seatrial.core.estimate import PERCENTAGE, SHARE, Range
from seatrial.core.result import Better

_QUALIFIERS = r"((test|val|validation|eval|train|dev|mean|avg)_)*"
_SHARE = re.compile(
    _QUALIFIERS + r"((balanced|macro|micro|weighted|top_?\d+|(prompt|inst)_level_(strict|loose))_)?"
    r"(acc(uracy|_norm|_bytes|_mutual_info)?|f1(_score)?|precision|recall|(roc_)?auc|auroc|exact_match|bleu|chrf|"
    r"rouge_?([12]|l(sum)?)|(pass|success|win)_rate)"
    r"(_(macro|micro|weighted)|_(at_)?\d+)?|pass_(at_)?\d+"
)
_HIGHER = re.compile(r"(balanced_)?(r2|mcc)")
_ERROR = re.compile(r"((log|test|val|eval)_)?error(_rate)?")
_FAULT_RATE = re.compile(_QUALIFIERS + r"(error|failure|false_(positive|negative|alarm))_rate")
_RATE = re.compile(r"(\w+_)?(refusal|hallucination|toxicity)_rate")
_PERCENTAGE = re.compile(r"(\w+)_(pct|percent|percentage)")
_SCORE = re.compile(r"(\w+_)?(score|rating|reward|grade)")

_SUBJECTS = "q|question|prompt|query|item|example|sample|doc|document|problem|task|case|test|instance|record"
_PEOPLE = "user|customer|client|account|patient|subject|conversation|session"
_ID = re.compile(r"(\w+_)?(id|uu?id|guid|identifier)|id_(?!acc)\w+|rowid")
_COUNTER = re.compile(r"fold|question|problem|date|day|timestamp")
_INPUT = re.compile(r"(user_)?(prompt|question|input|query|instruction|problem|text|context|passage)(_text)?")
_PROSE = (
    r"(\w+_)?(response|reply|output|completion|prediction|pred|predicted|answer|generation|generated|reason|reasoning|"
    r"rationale|explanation|feedback|status|note|comment|error|message)s?"
)


def _words(name: str) -> str:
    """The last part of a dotted name, in snake case.

    >>> _words("meta.userId"), _words("Pass@1")
    ('user_id', 'pass_1')
    """
    last = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rstrip(".").rpartition(".")[2])
    return re.sub(r"[\W_]+", "_", last.casefold()).strip("_")


def _named(pattern: str) -> Callable[[str], bool]:
    return lambda name: bool(re.fullmatch(pattern, _words(name)))


is_edit_rate = _named("wer|cer")
"""A word or character error rate: written as a share or a percentage, though one item's has no ceiling."""
is_verdict = _named(r"(is_)?(correct|pass(ed)?)")
"""These may also be counts, as in "tests passed", so a value above 1 does not make them percentages."""
is_magnitude = _named(
    rf"(log_)?{_QUALIFIERS}(loss|r?mse|mae|brier(_score)?|ece|((word|byte)_)?perplexity|bits_per_byte|latency(_ms|_s)?)"
)
"""An amount, such as a latency, for which values of 0, 1 or 100 suggest no range."""
is_item_id = _named(rf"({_SUBJECTS}|{_PEOPLE})_?(id|uuid|idx|index|key|no|num|number)|id_({_SUBJECTS}|{_PEOPLE})")
"""It names what was scored, as `question_id` does and `model_id` does not."""
is_row_number = _named(r"(row_)?(index|idx)|row(_(no|num|number))?|index_level_\d+")
is_repeat_counter = _named(r"(random_)?seed|epoch|repeat|repetition|trial|run")
is_output = _named(
    rf"({_PROSE}|(\w+_)?(verdict|result|time|timestamp|date|at))(_\w+)?|(trace|span|request|call|run|job)_(uu)?id"
)
"""What a run wrote, which the next run will not repeat."""
is_prediction = _named(r"(\w+_)?(pred|predicted|prediction|y_?hat|output)s?(_\w+)?")
"""A model's output beyond doubt, which `marital_status` and `signup_date` are not."""
is_prose = _named(_PROSE)
"""Text, such as replies, though some of it may be numbers."""


def implied_ranges(name: str) -> list[Range]:
    """The ranges that a metric of this name can have, narrowest first."""
    words = _words(name)
    if percentage := _PERCENTAGE.fullmatch(words):
        return [PERCENTAGE] if implied_ranges(percentage[1]) else []
    is_share = any(pattern.fullmatch(words) for pattern in (_SHARE, _FAULT_RATE, _RATE))
    return [SHARE, PERCENTAGE] if is_share else []


def is_never_negative(name: str) -> bool:
    return is_magnitude(name) and not re.search("^log_|loss", _words(name))


def direction(name: str) -> Better | None:
    words = percentage[1] if (percentage := _PERCENTAGE.fullmatch(_words(name))) else _words(name)
    if _SHARE.fullmatch(words) or _HIGHER.fullmatch(words) or is_verdict(words):
        return "higher"
    is_lower = is_edit_rate(name) or is_magnitude(words) or _ERROR.fullmatch(words) or _FAULT_RATE.fullmatch(words)
    return "lower" if is_lower else None


def is_score(name: str) -> bool:
    """Whether a column is meant to hold scores, whatever it holds. One named `error` may hold messages."""
    words = _words(name)
    return words != "error" and bool(direction(name) or _SCORE.fullmatch(words))


def is_id(name: str) -> bool:
    return is_item_id(name) or bool(_ID.fullmatch(_words(name)))


def is_group_id(name: str) -> bool:
    """Whether it names a class or a setting that many independent items share."""
    return bool(re.search(r"model|class|label|category|group|fold|batch|split|version|experiment|config", _words(name)))


def is_label(name: str) -> bool:
    """Whether a column's numbers tell rows apart, so that their mean is meaningless."""
    return is_id(name) or is_row_number(name) or is_repeat_counter(name) or bool(_COUNTER.fullmatch(_words(name)))


def is_input(name: str) -> bool:
    return bool(_INPUT.fullmatch(_words(name))) and not any(map(is_output, name.split(".")))
