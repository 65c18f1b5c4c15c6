"""Scores in a table: a column for each metric, or a row for each metric and item."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from seatrial.core.arguments import argument
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE, Range
from seatrial.core.result import ORDER_UNKNOWN, Metric
from seatrial.models.metrics import names
from seatrial.models.metrics.collector import Collector, ScoreLayout, Scores, metric_from_fields, require_few
from seatrial.models.metrics.groups import groupings
from seatrial.models.metrics.items import ScoreTable, find_items, id_column

MAX_FILLED = 10_000_000
_NAME_COLUMNS = ("metric", "name")
_TRUTH = {"true": 1.0, "false": 0.0}
_VERDICTS = _TRUTH | {"yes": 1.0, "no": 0.0, "pass": 1.0, "fail": 0.0, "passed": 1.0, "failed": 0.0}


@dataclass(frozen=True, slots=True)
class Column:
    values: NDArray[np.float64]
    """NaN for a gap or a word."""
    range: Range | None = None


def add_table(collector: Collector, table: ScoreTable) -> None:
    layout = collector.layout
    metric_column = next(filter(None, map(table.lookup, _NAME_COLUMNS)), None)
    if metric_column and table.lookup("value") and not layout.columns:
        _add_long(collector, table, metric_column)
        return
    if layout.figures and len(table) > 1:
        raise InputError(f"{table.name} has {len(table):,} rows.\nGive {argument('figures')} only for one row.")
    if len(table) == 1 and not layout.figures and not id_column(table, layout):
        advice = f"If it holds finished figures, give {argument('figures')}."
        warn(f"{table.name}: its only row was read as one item. {advice}")
    add_columns(collector, table, layout)


def add_columns(collector: Collector, table: ScoreTable, layout: ScoreLayout, prefix: str = "") -> None:
    """The mean of each column of scores."""
    asked = list(dict.fromkeys(map(table.find, layout.columns)))
    labelling = {id_column(table, layout), layout.cluster and table.find(layout.cluster)}
    grouped_by = list(map(table.find, layout.groups))
    labelling |= set(grouped_by)
    candidates = [each for each in table.columns if each not in labelling and not _is_label(table, each)]
    # A column that was not asked for is still a score, and so cannot name the items.
    columns = {each: _scores_in(table, each, each in asked) for each in dict.fromkeys(asked + candidates)}
    scored = {each: scores for each, scores in columns.items() if scores and (each in asked or not asked)}
    require_few(len(scored), table.name)
    if not scored:
        return
    items = find_items(table, layout, [each for each in table.columns if not columns.get(each)])
    groups = groupings({each: table.labels(each, allow_missing=True) for each in grouped_by})
    for column, scores in scored.items():
        name = prefix + (column if table.named or len(scored) > 1 else "score")
        if layout.figures:
            collector.add_figure(name, Metric.of(scores.values[0], range=scores.range), where=table.place(0, column))
        else:
            collector.add_mean(
                name, replace(items.scores(scores.values, column=column), groups=groups), given=scores.range
            )


def _is_label(table: ScoreTable, column: str) -> bool:
    """No id has a fraction: `acc_id` may be an accuracy in distribution."""
    if names.is_input(column) and len(table.parsed(column).unreadable):
        return True
    return names.is_label(column) and not (np.nan_to_num(table.parsed(column).values, posinf=0, neginf=0) % 1).any()


def _scores_in(table: ScoreTable, column: str, is_asked: bool) -> Column | None:
    """None for a column of text. A stray word such as "timeout" is an item without a score."""
    if column in table.stated_text and not is_asked:
        return None
    is_meant = is_asked or names.is_score(column)
    parsed = table.parsed(column)
    values, word_rows = np.array(parsed.values, dtype=np.float64), parsed.unreadable
    numbers, cells = int(np.isfinite(values).sum()), table.values(column)
    if any(isinstance(cells[row], list | dict) for row in word_rows[:100]):
        return _single_entries(table, column, cells, is_meant)
    if not len(word_rows):
        if not numbers and not is_meant and (names.is_prose(column) or names.is_input(column) or any(cells)):
            return None
        is_boolean = all(str(cells[row]).lower() in _TRUTH for row in np.flatnonzero(np.isfinite(values)))
        return Column(values, SHARE if numbers and is_boolean else None)
    words = [str(cells[row]).lower() for row in word_rows]
    verdicts = _VERDICTS if is_meant else _TRUTH
    # Beside numbers, "failed" says that the scoring failed.
    if not numbers and (known := sum(word in verdicts for word in words)) and (is_meant or 2 * known >= len(words)):
        values[word_rows] = [verdicts.get(word, np.nan) for word in words]
        return Column(values, SHARE)
    if is_meant or (numbers and not names.is_prose(column) and len(set(words)) <= 3) or numbers > len(words):
        return Column(values)
    if numbers and not names.is_prose(column):
        advice = f"If it holds scores, give {argument('columns')}."
        warn(f'{table.name}: column "{column}" is mostly text, and was left out. {advice}')
    return None


def _single_entries(table: ScoreTable, column: str, cells: list[object], is_meant: bool) -> Column | None:
    if all(cell is None or (isinstance(cell, list) and len(cell) == 1) for cell in cells) and table.is_numeric(column):
        return Column(np.array([cell[0] if isinstance(cell, list) else None for cell in cells], dtype=np.float64))
    if is_meant:
        warn(f'{table.name}: column "{column}" holds lists, and was left out. Write a row for each score.')
    return None


def _add_long(collector: Collector, table: ScoreTable, metric_column: str) -> None:
    """One row for each metric, or for each metric and item."""
    layout, metrics, value_column = collector.layout, table.labels(metric_column), table.find("value")
    rows_of = defaultdict(list)
    for row, metric in enumerate(metrics.tolist()):
        rows_of[metric].append(row)
    require_few(len(rows_of), table.name)
    scores = _scores_in(table, value_column, is_asked=True) or Column(np.full(len(table), np.nan))
    ends = [end for end in ("low", "high") if table.lookup(end)]
    others = [each for each in table.columns if each not in (metric_column, value_column, *map(table.find, ends))]
    names_items = any(names.is_item_id(each) or names.is_input(each) for each in others)
    if len(rows_of) == len(table) and not (id_column(table, layout) or layout.cluster or names_items):
        bounds = {end: table.numbers([end], allow_missing=True)[:, 0] for end in ends}
        for name, (row,) in rows_of.items():
            fields = {end: bound[row] for end, bound in bounds.items() if not np.isnan(bound[row])}
            figure = metric_from_fields({"value": scores.values[row]} | fields, table.place(row))
            collector.add_figure(name, figure, where=table.place(row))
        return
    items = find_items(table, layout, others, metrics)
    is_named = names_items or any(names.is_id(each) or names.is_row_number(each) for each in others)
    if items.order == ORDER_UNKNOWN or not (is_named or id_column(table, layout) or layout.cluster):
        row = min(rows[1] for rows in rows_of.values() if rows[1:]) if len(rows_of) < len(table) else 0
        raise InputError(
            f"{table.place(row)}: an earlier row has the same metric.\n"
            f"Keep one row for each, or name the column that tells the items apart with {argument('item')}."
        )
    by_metric = {name: items.scores(scores.values, np.array(rows), value_column) for name, rows in rows_of.items()}
    for name, completed in _with_absent_items(by_metric, table.name).items():
        collector.add_mean(name, completed, given=scores.range)


def _with_absent_items(by_metric: dict[str, Scores], file: str) -> dict[str, Scores]:
    """Metrics that share an item were meant to score the same items: a row that one of them lacks is a gap."""
    counts = Counter(item for scores in by_metric.values() for item in scores.items)
    if set(counts.values()) <= {1} or set(counts.values()) == {len(by_metric)}:
        return by_metric
    nodes = {item: node for node, item in enumerate(counts, len(by_metric))}
    edges = np.array([(at, nodes[item]) for at, scores in enumerate(by_metric.values()) for item in scores.items]).T
    graph = coo_array((np.ones(edges.shape[1]), edges), shape=(len(nodes) + len(by_metric),) * 2)
    families = connected_components(graph, directed=False)[1][: len(by_metric)].tolist()
    clusters_of: dict[int, dict[str, str]] = defaultdict(dict)
    for family, scores in zip(families, by_metric.values(), strict=True):
        clusters_of[family] |= scores.clusters or dict.fromkeys(scores.items, "")
    filled = sum(len(clusters_of[family]) for family in families) - edges.shape[1]
    require_within(filled, MAX_FILLED, where=file, unit="absent scores", remedy="Give each set of items its own file.")
    completed, lacking = {}, []
    for family, (name, scores) in zip(families, by_metric.items(), strict=True):
        absent = {item: np.nan for item in clusters_of[family] if item not in scores.items}
        lacking += [name] if absent else []
        completed[name] = replace(
            scores,
            items={**scores.items, **absent},
            clusters=scores.clusters and clusters_of[family],
            place=lambda at, known=scores: known.place(at) if at < len(known.items) else "an absent row",  # type: ignore[misc]
        )
    if lacking:
        warn(
            f"{file}: {listing(lacking, 4)} has no row for some items that other metrics score. "
            "If it does not apply to them, give it a file of its own."
        )
    return completed
