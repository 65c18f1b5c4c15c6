"""The copy of a result that files meant for sharing hold: no raw row, prompt or reply."""

import hashlib
import re
from collections.abc import Iterable

from seatrial.core.figures import Figure
from seatrial.core.result import LeftOut, Metric, Result

_KEY = re.compile(r"#[0-9a-f]{16}")
MOST_UNEXPLAINED = 20
"""More figures than this that `may_be_a_cell` are taken for a table, and shared only if a rule names them."""
_PRIVATE = re.compile("«[^»]*»?")
_PROMPT_OPTIONS = ("system", "template_option", "request_field")


def item_key(name: str) -> str:
    """A short digest that stands for a name. A key is its own key, so named and digested items pair.

    It has no salt, or no two runs would pair: whoever guesses a name can confirm the guess.

    >>> item_key("ada@example.org") == item_key(item_key("ada@example.org"))
    True
    """
    if _KEY.fullmatch(name):
        return name
    # pandas writes the id 3 as 3.0 once its column has held a gap.
    whole = name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name
    return f"#{hashlib.sha256(whole.encode(errors='replace')).hexdigest()[:16]}"


def private(text: str) -> str:
    """Mark a part of a message that may hold raw data, such as a server's words about a prompt."""
    return f"«{text.replace('»', '>')}»"


def without_private(message: str) -> str:
    """
    >>> without_private(f"status 400: {private('cannot parse your prompt')}.")
    'status 400: «…».'
    """
    return _PRIVATE.sub("«…»", message)


def may_be_a_cell(metric: Metric) -> bool:
    """A bare number with no direction, such as `salary.ada`."""
    return metric.value is not None and metric.interval is None and metric.better is None


def shareable(result: Result) -> Result:
    """The result without what may be raw data, and with a list of what went. A table stays only if marked `shared`."""
    earlier = result.left_out or LeftOut()
    left_out = LeftOut(
        tables=earlier.tables | {name: len(each.rows) for name, each in result.tables.items() if not each.shareable},
        figures=earlier.figures + [each.title for each in result.figures if _is_raw(each)],
        transcripts=earlier.transcripts + sum(each.withheld for each in result.transcripts),
    )
    options = {
        name: item_key(str(value)) if value and name.endswith(_PROMPT_OPTIONS) else value
        for name, value in result.provenance.options.items()
    }
    return result.model_copy(
        update={
            "headline": without_private(result.headline),
            "warnings": list(map(without_private, result.warnings)),
            "remedy": result.remedy and without_private(result.remedy),
            "metrics": {name: keyed(each) for name, each in result.metrics.items()},
            "tables": {name: each.shown() for name, each in result.tables.items() if each.shareable},
            "figures": [each for each in result.figures if not _is_raw(each)],
            "transcripts": [each for each in result.transcripts if not each.withheld],
            "provenance": result.provenance.model_copy(update={"options": options}),
            "left_out": left_out,
            "predictions": None,
        }
    )


def with_replies(result: Result) -> Result:
    """The result of a user who asked for the replies: their tables and transcripts are shown, and shared, whole."""
    tables = {name: each.withholding().shared() if each.withheld else each for name, each in result.tables.items()}
    transcripts = [each.model_copy(update={"withheld": False}) for each in result.transcripts]
    return result.model_copy(update={"tables": tables, "transcripts": transcripts})


def _is_raw(figure: Figure) -> bool:
    return bool(figure.pictures) if figure.raw is None else figure.raw


def keyed(metric: Metric) -> Metric:
    """With a digest for each item's name."""

    def keys(names: Iterable[str]) -> list[str]:
        return [item_key(name) for name in names]

    items, clusters = metric.items, metric.clusters
    return metric.model_copy(
        update={
            "items": items and dict(zip(keys(items), items.values(), strict=True)),
            "reason": metric.reason and without_private(metric.reason),
            "unscored": keys(metric.unscored),
            "groups": metric.groups and {name: keyed(each) for name, each in metric.groups.items()},
            "members": None,
            "clusters": clusters and dict(zip(keys(clusters), keys(clusters.values()), strict=True)),
        }
    )
