"""The suite for a saved model and a table. Its checks are run here, so that it runs as it stands."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from seatrial.commands import registry
from seatrial.commands.metrics import MetricsOptions
from seatrial.commands.options import Options, validated
from seatrial.core.errors import InputError, clipped, gathered_warnings, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Metric, Result
from seatrial.core.wording import count, number
from seatrial.engines.model_columns import feature_names
from seatrial.io.model_tables import find_stored
from seatrial.io.predictions import label_cells
from seatrial.io.tables import DataTable, read_table
from seatrial.models.metrics import names
from seatrial.models.metrics.outputs import class_key, usual_positive
from seatrial.suite.execute import execute
from seatrial.suite.init.draft import Draft, DraftCheck, rounded_up
from seatrial.suite.init.margins import REACHES, Tier, margin, tier

_Options = TypeVar("_Options", bound=Options)
_GATED = ("accuracy", "f1", "roc_auc", "log_loss", "mae", "rmse")
_MOST_WORDS, _MOST_NUMBERS, _MOST_GROUPS = 50, 20, 300
_SMALLEST_GROUP = 30
_WIDEST_OF_A_SHARE, _WIDEST_OF_A_LOSS = 0.1, 0.25
_RARE_CLASS = 0.1
# A retraining moves credit between related features that the model uses, and hardly any to the others.
_USED, _MARGIN_OF_USED, _MARGIN_OF_OTHERS = 0.01, 0.05, 0.02
_MOST_GROWTH = 1.5

_OPENING = """\
Written by `seatrial init`. The table must hold rows that the model was not trained on, and stay the same between \
releases, so that they are compared row by row.

  seatrial check --out release-1 --first-release
  seatrial check --out release-2 --baseline release-1 --set model=NEW_MODEL

`regress` says how much worse than the baseline a figure may be. Each margin is 1.5 times the reach of the figure's \
interval on this table, which leaves room for a retraining with another seed. Paths are relative to this file."""
_CLOSING = """\
Other checks for such a model (see `seatrial NAME --help`):
  shap       without `shares`: would a rerun of SHAP give the same reasons?
  chamfer    with `drift`: does a new batch of rows come from the same source?
  graph      does a column leak the target?"""


def tabular_draft(
    model: Path, data: Path, target: str, groups: Sequence[str] | None, stated: Mapping[str, Any]
) -> Draft:
    """`stated` are the options that say how the model and the table are read. Without `groups`, they are chosen."""
    defaults = {"model": model, "file": data, "data": data, "label": target, "target": target, **stated}
    options = _options(MetricsOptions, defaults)
    with gathered_warnings():  # The checks give them again.
        table = read_table(data, options.table_format())
        fitted = options.model_copy(update={"classes": []}).read_model(model)
    defaults["label"] = defaults["target"] = target = table.find(target)
    # The table may lack a rare third class, and a regressor's amounts may take only two values.
    classes = len(getattr(fitted, "classes_", ()))
    is_binary = classes == 2 or (not classes and options.task == "classification")
    if is_binary and "positive" not in stated and (positive := _rarer_of_two(table, target)):
        defaults["positive"] = positive
        warn(f'The suite takes "{clipped(positive)}", the rarer class, as the positive one. Choose with --positive.')
    if groups is None:
        features = [find_stored(table, each) for each in feature_names(fitted) or ()]
        outputs = [each for each in table.columns if names.is_prediction(each) and each not in features]
        groups = _group_columns(
            table, [target, *outputs, *options.drop, *filter(None, [options.item, options.cluster])]
        )
    columns = [table.find(each) for each in groups]
    measured = _run("metrics", defaults | {"group": columns})
    for caution in measured.warnings:
        warn(caution)
    checks = [_quality(measured.metrics, table, target)]
    if columns:
        checks += _Groups(measured, columns).checks(has_rare_class=_shares(table, target).min() < _RARE_CLASS)
    checks += _reasons(defaults)
    used = {key for check in checks for key in registry.find(check.command).load().options.model_fields}
    return Draft(model.stem, _OPENING, {key: defaults[key] for key in defaults if key in used}, checks, {}, _CLOSING)


def _run(command: str, values: Mapping[str, Any]) -> Result:
    entry = registry.find(command)
    return execute(entry, _options(entry.load().options, values))


def _options(kind: type[_Options], values: Mapping[str, Any]) -> _Options:
    plain = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
    return validated(kind, {key: plain[key] for key in plain if key in kind.model_fields})


def _rarer_of_two(table: DataTable, target: str) -> str | None:
    """Where custom does not name the positive class. `metrics` refuses it if the model's scores speak against it."""
    shares = _shares(table, target)
    if len(shares) != 2 or usual_positive(*map(class_key, shares.index)):
        return None
    return str(shares.index[-1]).strip()


def _group_columns(table: DataTable, left_out: Sequence[str]) -> list[str]:
    """The columns with a few values, whether or not the model takes them. Text comes first, and then the fewest."""
    found = []
    for column in table.without(left_out):
        try:
            values = len(pd.unique(table.labels(column, allow_missing=True)))
        except InputError:  # A column of lists.
            continue
        is_number = column not in table.stated_text and not len(table.parsed(column).unreadable)
        if 2 <= values <= (_MOST_NUMBERS if is_number else _MOST_WORDS):
            found.append((is_number, values, column))
    chosen, total = set(), 0
    for _, values, column in sorted(found):
        if (total := total + values) <= _MOST_GROUPS:
            chosen.add(column)
    if len(chosen) < len(found):
        warn(f"Only {len(chosen):,} of the {len(found):,} columns with a few values give groups. Choose with --group.")
    return [column for column in table.columns if column in chosen]


def _shares(table: DataTable, target: str) -> pd.Series:
    return pd.Series(label_cells(table, target, allow_missing=False)).value_counts(normalize=True)


def _usable(metrics: Mapping[str, Metric], name: str) -> bool:
    return name in metrics and metrics[name].value is not None and 0 < margin(metrics[name]) < math.inf


def _quality(metrics: Mapping[str, Metric], table: DataTable, target: str) -> DraftCheck:
    # A margin as wide as the figure's whole range is a rule that nothing could fail.
    regress = {
        name: margin(metrics[name])
        for name in _GATED
        if _usable(metrics, name) and (metrics[name].better == "lower" or margin(metrics[name]) < 0.5)
    }
    guessing = {"roc_auc": 0.5, "balanced_accuracy": 1 / len(_shares(table, target)), "r2": 0.0}
    name = next((each for each in guessing if _usable(metrics, each)), None)
    if name is None or not regress:
        raise InputError(f"{table.name}: its {count(len(table), 'row')} cannot decide any rule.\nGive more rows.")
    estimate = metrics[name].estimate()
    floor = max(round(guessing[name], 3), math.floor(100 * (estimate.value - 3 * margin(metrics[name]))) / 100)
    if estimate.low <= floor:
        warn(f"The check will fail: {name} may be as low as {number(estimate.low)}, which is no better than a guess.")
    return DraftCheck(
        "quality",
        "The model is as good as before",
        "metrics",
        {"require": {name: f"> {floor:g}"}, "regress": regress},
        f"{name} is {number(estimate.value, 3)} today. Its floor stops small losses from adding up over many releases.",
    )


@dataclass(frozen=True, slots=True)
class _Groups:
    measured: Result
    columns: list[str]

    def checks(self, *, has_rare_class: bool) -> Iterator[DraftCheck]:
        metrics = self.measured.metrics
        name = "accuracy" if "accuracy" in metrics else "mae"
        if not _usable(metrics, name):
            return
        widest = _WIDEST_OF_A_SHARE if name == "accuracy" else _WIDEST_OF_A_LOSS * metrics[name].estimate().value
        large, gated = self._tier(name, widest / 2.5), self._tier(name, widest)
        if large and gated and large.groups < gated.groups:
            yield self._check("large-groups", "No large group got worse", name, large)
        if gated:
            yield self._check("groups", "No group got much worse", name, gated)
        # Accuracy hardly moves when a rare class is missed.
        if name == "accuracy" and has_rare_class and (rare := self._tier("balanced_accuracy", 2 * widest)):
            yield self._check("rare-class", "No group's rare class is missed more often", "balanced_accuracy", rare)
        rest = sum(size >= _SMALLEST_GROUP for size in self._sizes().values()) - (gated.groups if gated else 0)
        if rest:
            keys = {"group": self.columns, "min_group_size": _SMALLEST_GROUP, "advisory": True}
            yield DraftCheck(
                "small-groups",
                "No small group got much worse",
                "metrics",
                keys | {"regress": {f"worst_group_{name}": rounded_up(1.5 * widest)}},
                f"This adds {count(rest, 'group')} too small to decide on, so it only warns.",
            )

    def _sizes(self) -> dict[str, int]:
        table = self.measured.tables["groups"]
        return dict(zip(table.column("group"), table.column("rows"), strict=True))

    def _tier(self, name: str, widest: float) -> Tier | None:
        return tier(self.measured.metrics[f"worst_group_{name}"].groups or {}, self._sizes(), widest, _SMALLEST_GROUP)

    def _check(self, check_id: str, title: str, name: str, held: Tier) -> DraftCheck:
        keys = {"group": self.columns, "min_group_size": held.min_group_size}
        note = f"Compared one by one: {count(held.groups, 'group')} of at least {held.min_group_size:,} rows."
        return DraftCheck(check_id, title, "metrics", keys | {"regress": {f"worst_group_{name}": held.margin}}, note)


def _inheritance(name: str, shares: Mapping[str, Estimate]) -> float:
    """What a leading feature may take over from one that says much the same, as a retraining lets it."""
    largest_other = max((each.value for other, each in shares.items() if other != name), default=0.0)
    return min(_MOST_GROWTH * shares[name].value, largest_other)


def _reasons(defaults: Mapping[str, Any]) -> Iterator[DraftCheck]:
    try:
        shares = _run("shap", {**defaults, "shares": True}).metrics
    except InputError as error:
        warn(f"The suite does not check the model's reasons, since `seatrial shap --shares` stops: {error}")
        return
    estimates = {name: each.estimate() for name, each in shares.items() if name.startswith("share.")}
    used = {name: each for name, each in estimates.items() if each.value >= _USED}
    others = [each.high - each.value for name, each in estimates.items() if name not in used]
    # With few rows, even a share that is 0 in all of them may be some points.
    unseen = mean_interval([0.0] * max(each.n or 1 for each in estimates.values()), score_range=SHARE).high
    reaches = {name: max(each.high - each.value, unseen) for name, each in used.items()}
    regress = {
        name: rounded_up(max(_MARGIN_OF_USED, REACHES * reach, _inheritance(name, estimates)))
        for name, reach in reaches.items()
    }
    regress["share.*"] = rounded_up(max(_MARGIN_OF_OTHERS, REACHES * max([unseen, *others])))
    yield DraftCheck(
        "reasons",
        "The model leans on the same features",
        "shap",
        {"shares": True, "regress": regress},
        "How far each column's share of the SHAP values may rise. The last rule is for those that the model hardly "
        "uses or does not take, and for new ones.",
    )
