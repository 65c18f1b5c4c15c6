"""What a model's outputs mean: the task, the class of each score, the positive class and the threshold.

Where two readings would give different figures, the caller is asked.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, listing, suggestion, warn
from seatrial.core.wording import count
from seatrial.models.metrics.predictions import NO_CLASS, Indices, Predictions

Task = Literal["classification", "regression"]
MAX_CLASSES = 5_000
_NEGATIVE_OF = {"1": ("0", "-1"), "yes": ("no",), "positive": ("negative",), "pos": ("neg",)}
_ROUNDING = 1e-6


def class_key(value: Any) -> str:
    """What the spellings of one class have in common.

    >>> class_key(1.0), class_key(" 1"), class_key("TRUE"), class_key("cat")
    ('1', '1', '1', 'cat')
    """
    text = str(value).strip()
    if re.fullmatch(r"[-+]?\d+\.\d*(e[-+]?\d+)?", text) and float(text).is_integer():
        return str(int(float(text)))
    return {"true": "1", "false": "0"}.get(text.lower(), text)


class _Cells:
    """A column of classes or amounts."""

    def __init__(self, values: Any, name: str):
        array = values.to_numpy() if isinstance(values, pd.Series) else as_numpy(values)
        array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
        if array.ndim != 1 or not len(array):
            raise InputError(f"{name}: expected one value a row, found the shape {array.shape}.")
        if array.dtype.kind == "U":  # NumPy would have made "nan" of a gap in a list of text.
            array = np.asarray(values, dtype=object).ravel()
        self.name = name
        codes, self.distinct = pd.factorize(array)
        is_blank = [isinstance(each, str) and not each.strip() for each in self.distinct if array.dtype == object]
        self.codes: Indices = np.where(np.isin(codes, np.flatnonzero(is_blank)), -1, codes)
        self.numbers: NDArray[np.float64] | None = None
        """Each distinct value as a number, if all are numbers."""
        with suppress(ValueError, TypeError):
            self.numbers = np.asarray(self.distinct).astype(np.float64)

    @property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool((np.nan_to_num(self.numbers, posinf=0, neginf=0) % 1).any())

    def keys(self) -> dict[str, str]:
        """Each class, with its first spelling."""
        remedy = f"If these are amounts, give {argument('task', 'regression')}."
        require_within(len(self.distinct), MAX_CLASSES, where=self.name, unit="classes", remedy=remedy)
        return {class_key(each): str(each).strip() for each in self.distinct[::-1] if str(each).strip()}

    def indices(self, index_of: dict[str, int]) -> Indices:
        return np.array([*(index_of.get(class_key(each), NO_CLASS) for each in self.distinct), NO_CLASS])[self.codes]

    def amounts(self) -> NDArray[np.float64]:
        """NaN for a gap or a word."""
        numbers = pd.to_numeric(self.distinct, errors="coerce") if self.numbers is None else self.numbers
        amounts = np.append(numbers.astype(np.float64), np.nan)[self.codes]
        return np.where(np.isfinite(amounts), amounts, np.nan)

    def place(self, key: str) -> str:
        return f"{self.name}, row {int((self.indices({key: 0}) == 0).argmax())}"


def interpret(
    labels: Any,
    scores: Any,
    predictions: Any,
    *,
    positive: Any,
    classes: Sequence[Any],
    threshold: float | None,
    task: Task | None,
) -> Predictions:
    """The arguments are those of `evaluate_predictions`."""
    if scores is None and predictions is None:
        raise InputError(f"there is nothing to compare the labels with.\nGive {_outputs()}.")
    truth = _Cells(labels, "labels")
    if (truth.codes < 0).any():
        raise InputError(f"labels, row {int(truth.codes.argmin())}: the label is missing.\nFill it in.")
    called = None if predictions is None else _Cells(predictions, "predictions")
    matrix, columns = _matrix(scores) if scores is not None else (None, [])
    for name, given in {"predictions": called.codes if called else None, "scores": matrix}.items():
        if given is not None and len(given) != len(truth.codes):
            raise InputError(f"{name} has {len(given):,} rows, and labels {len(truth.codes):,}.\nGive one a label.")
    is_for_classes = matrix is not None or positive is not None or threshold is not None or len(classes) > 0
    if task == "regression" and is_for_classes:
        raise InputError(
            "regression takes no scores, classes or threshold.\n"
            f"Give the predicted amounts with {argument('predictions')} alone."
        )
    if called and not is_for_classes and (task or _task(truth, called)) == "regression":
        amounts = truth.amounts()
        if np.isnan(amounts).any():
            raise InputError(f"labels, row {int(np.isnan(amounts).argmax())}: expected a finite number.\nMend it.")
        return Predictions(amounts, called.amounts())
    if truth.has_fractions and task is None:
        raise InputError(
            f"labels has fractions, so they are no classes.\nFor regression give {argument('predictions')}."
        )
    return _classified(truth, called, matrix, columns, positive, classes, threshold)


def _outputs() -> str:
    return f"{argument('scores')} or {argument('predictions')}"


def _task(truth: _Cells, called: _Cells) -> Task:
    if truth.numbers is None:
        return "classification"
    if truth.has_fractions or (len(truth.distinct) > 2 and called.has_fractions):
        return "regression"
    if called.has_fractions:
        raise InputError(
            "predictions has fractions, and the labels are two whole numbers.\n"
            f"Give probabilities with {argument('scores')}, or {argument('task', 'regression')} if these are amounts."
        )
    if len(truth.distinct) > 2:
        raise InputError(
            f"labels holds {len(truth.distinct):,} different whole numbers, which may be classes or amounts.\n"
            f"Give {argument('task', 'classification')} or {argument('task', 'regression')}."
        )
    return "classification"


def _matrix(scores: Any) -> tuple[NDArray[np.float64], list[str]]:
    """The scores, with NaN throughout a row that lacks one, and their columns' names if they have any."""
    if isinstance(scores, pd.Series):
        scores = scores.to_frame(scores.name or "")
    is_frame = isinstance(scores, pd.DataFrame)
    try:
        matrix = scores.to_numpy(np.float64, na_value=np.nan) if is_frame else as_numpy(scores).astype(np.float64)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or not matrix.size:
            raise ValueError(f"found the shape {matrix.shape}")
    except (TypeError, ValueError) as error:
        raise InputError(f"scores: expected a number a row, or one a row and class ({error}).") from error
    is_named = is_frame and not isinstance(scores.columns, pd.RangeIndex)
    matrix = np.where(np.isnan(matrix).any(axis=1, keepdims=True), np.nan, matrix)
    return matrix, list(map(str, scores.columns)) if is_named else []


def _classified(
    truth: _Cells,
    called: _Cells | None,
    scores: NDArray[np.float64] | None,
    columns: list[str],
    positive: Any,
    classes: Sequence[Any],
    threshold: float | None,
) -> Predictions:
    spelt = truth.keys()
    _require_one_spelling(truth, spelt)
    stated = [class_key(each) for each in classes]
    if len(set(stated)) < len(stated) or len(stated) == 1:
        raise InputError(f"{argument('classes')}: expected each class once, found {listing(classes)}.")
    if stated and (stray := sorted(spelt.keys() - set(stated))):
        raise InputError(
            f'{truth.place(stray[0])}: the label "{clipped(spelt[stray[0]])}" is not among {argument("classes")}, '
            f"{listing(classes)}.\nName every class as the labels spell it."
        )
    spelt = dict(zip(stated, map(str, classes), strict=True)) | spelt
    wanted = None if positive is None else class_key(positive)
    width = 0 if scores is None else scores.shape[1]
    # The class of each of the model's outputs, where that is known.
    outputs = stated or (_column_classes(columns, spelt) if width > 1 else [])
    known = outputs or _classes_met(spelt, called, wanted)
    if width > 2 and not outputs and spelt.keys() <= set(numbered := list(map(str, range(width)))) and not columns:
        known = outputs = numbered
    if width and width != len(known) and (width, len(known)) != (1, 2):
        raise InputError(
            f"labels has {count(len(known), 'class', 'classes')}, {listing(_shown(known, spelt), 6)}, for "
            f"{count(width, 'column')} of scores.\nMend any misspelt label, or give a column for each class."
        )
    if len(known) == 2:
        wanted = _positive(known, spelt, wanted, outputs)
        order = sorted(known, key=lambda key: key == wanted)
        is_assumed, outputs = not outputs, outputs or order
        if is_assumed and scores is not None:
            _require_named_for(order, columns, spelt)
    elif wanted is not None or threshold is not None:
        raise InputError(
            f"labels has {count(len(known), 'class', 'classes')}, {listing(_shown(known, spelt), 6)}, and a positive "
            "class or a threshold is for two.\nMend any misspelt label, or leave that out."
        )
    elif width and not outputs:
        raise InputError(f"the scores do not say which class each is for.\n{_state_classes(known, spelt)}")
    else:
        order, is_assumed = sorted(known, key=lambda key: (len(key) if key.isdecimal() else 0, key)), False

    index_of = {key: index for index, key in enumerate(order)}
    labels, predicted, are_probabilities = truth.indices(index_of), None, False
    if called:
        numbered_as = outputs if stated or len(order) == 2 else []
        predicted = called.indices(_predicted_indices(called, index_of, numbered_as, spelt))
    if scores is not None:
        if predicted is not None and width == 1:
            _require_not_confidence(scores[:, 0], predicted == index_of[outputs[-1]], predicted == index_of[outputs[0]])
        elif width == 1 and threshold is None and "confidence" in "".join(columns).casefold():
            _require_not_confidence(scores[:, 0], labels == 1, labels == 0)
        scores, are_probabilities = _arranged(scores, outputs, order)
        if threshold is not None or predicted is None:
            predicted = _decided(scores, threshold, are_probabilities or width > 1, are_probabilities)
    elif threshold is not None:
        raise InputError(f"{argument('threshold')} needs scores, and there are only predicted classes.")
    settled = Predictions(labels, predicted, scores, tuple(_shown(order, spelt)), are_probabilities)
    if is_assumed and (scores is not None or (called and not called.keys().keys() <= index_of.keys())):
        _require_not_inverted(settled)
    return settled


def _shown(keys: Sequence[str], spelt: dict[str, str]) -> list[str]:
    return [spelt.get(key, key) for key in keys]


def _state_classes(known: Sequence[str], spelt: dict[str, str]) -> str:
    return (
        f"Name the label of each output, in the model's order, with {argument('classes')}: "
        f"the labels are {listing(_shown(sorted(known), spelt))}."
    )


def _require_one_spelling(truth: _Cells, spelt: dict[str, str]) -> None:
    first: dict[str, str] = {}
    for key in spelt:
        # One letter in two cases, as in handwriting, is two classes.
        if len(key) > 1 and (twin := first.setdefault(key.casefold().rstrip("."), key)) != key:
            raise InputError(
                f"{truth.place(key)}: the labels {listing([spelt[key], spelt[twin]])} look like one class.\n"
                "Spell each class in one way."
            )


def _column_classes(columns: list[str], spelt: dict[str, str]) -> list[str]:
    """The class of each column, if their names say so for every label: `cat`, `p_cat` or `proba[cat]`."""
    if spelt.keys() <= set(keys := list(map(class_key, columns))) and len(set(keys)) == len(keys):
        return keys
    named = [_class_named(column, spelt) for column in columns]
    keys = [key or column for key, column in zip(named, columns, strict=True)]
    return keys if spelt.keys() <= set(keys) and len(set(keys)) == len(keys) else []


def _class_named(column: str, spelt: dict[str, str]) -> str | None:
    def ends_with(name: str) -> bool:
        start = r"(^|[\s_.:=\[(]|^(p|prob|proba|probability|score|class)(?=\d))"
        return bool(re.search(rf"{start}{re.escape(name)}[\])]?$", column, re.IGNORECASE))

    return max((key for key in spelt if ends_with(key) or ends_with(spelt[key])), key=len, default=None)


def _require_named_for(order: list[str], columns: list[str], spelt: dict[str, str]) -> None:
    """The last column is about to be taken for the positive class's."""
    if columns and _class_named(columns[-1], {key: spelt.get(key, key) for key in order}) == order[0]:
        negative, positive = _shown(order, spelt)
        raise InputError(
            f'the scores in "{columns[-1]}" seem to be for "{clipped(negative)}", and the positive class is '
            f'"{clipped(positive)}".\nName both labels with {argument("classes")}, that of the scores last.'
        )


def _classes_met(spelt: dict[str, str], called: _Cells | None, wanted: str | None) -> list[str]:
    """The labels' classes, and those that the sample lacks but that there must be."""
    known = list(spelt)
    predicted = called.keys() if called else {}
    if len(known) == 1:
        pairs = [(negative, key) for key, negatives in _NEGATIVE_OF.items() for negative in negatives]
        usual = next((pair for pair in pairs if known[0] in pair), ())
        others = [key for key in (*([wanted] if wanted else []), *predicted, *usual) if key != known[0]]
        if not others:
            raise InputError(f"labels holds one class only.\nName both with {argument('classes')}.")
        return [*known, others[0]]
    strays = predicted.keys() - spelt.keys()
    # If a label is never predicted, a stray may be that class under another name.
    if len(known) > 2 and strays and spelt.keys() <= predicted.keys():
        warn(f"No label is {listing(sorted(strays), 4)}, which some rows are predicted as. It counts as a class.")
        return [*known, *strays]
    return known


def usual_positive(first: str, second: str) -> str | None:
    """Of two class keys, the one that is positive by custom, as 1 is beside 0."""
    pairs = (first, second), (second, first)
    return next((key for key, other in pairs if other.casefold() in _NEGATIVE_OF.get(key.casefold(), ())), None)


def _positive(known: list[str], spelt: dict[str, str], wanted: str | None, outputs: list[str]) -> str:
    if wanted is not None:
        if wanted not in known:
            choices = suggestion(wanted, _shown(known, spelt))
            raise InputError(f'{argument("positive")}: no label is "{clipped(wanted)}".\n{choices}')
        return wanted
    if usual := usual_positive(*known):
        return usual
    also = "" if outputs else " It is also taken as the class of a single score, and as a model's class 1."
    raise InputError(
        f"labels has the classes {listing(_shown(sorted(known), spelt))}, and either may be the positive one.\n"
        f"Name it with {argument('positive')}.{also}"
    )


def _predicted_indices(
    called: _Cells, index_of: dict[str, int], outputs: list[str], spelt: dict[str, str]
) -> dict[str, int]:
    predicted = called.keys()
    # True is the second output even where a label is 1, as of the labels 1 and 2.
    if predicted.keys() <= index_of.keys() and (called.distinct.dtype != bool or index_of.keys() == {"0", "1"}):
        return index_of
    numbered = {str(place): index_of[key] for place, key in enumerate(outputs)}
    if predicted.keys() <= numbered.keys():
        return numbered
    stray = min(predicted.keys() - index_of.keys())
    advice = "Spell it as the labels do, or empty the cell if the row has no prediction."
    if all(key.isdecimal() for key in predicted):
        advice = _state_classes(list(index_of), spelt)
    raise InputError(f'{called.place(stray)}: the prediction "{clipped(predicted[stray])}" is no label.\n{advice}')


def _arranged(scores: NDArray[np.float64], outputs: list[str], order: list[str]) -> tuple[NDArray[np.float64], bool]:
    """The scores as `Predictions` holds them, and whether they are probabilities."""
    whole, width = scores[~np.isnan(scores[:, 0])], scores.shape[1]
    are_probabilities = bool(((whole >= -_ROUNDING) & (whole <= 1 + _ROUNDING)).all())
    if width > 1:  # They may have been saved with two decimals.
        are_probabilities &= bool((np.abs(whole.sum(axis=1) - 1) <= min(0.005 * width, 0.05) + _ROUNDING).all())
    scores = np.clip(scores, 0, 1) if are_probabilities else scores
    if width == 1:
        return (scores if outputs == order else are_probabilities - scores), are_probabilities
    place = {key: index for index, key in enumerate(outputs)}
    scores = scores[:, [place[key] for key in order]]
    if width == 2:
        scores = scores[:, 1:] if are_probabilities else scores[:, 1:] - scores[:, :1]
    return scores, are_probabilities


def _decided(
    scores: NDArray[np.float64], threshold: float | None, can_compare: bool, are_probabilities: bool
) -> Indices | None:
    if threshold is not None:
        if are_probabilities and not 0 <= threshold <= 1:
            raise InputError(f"{argument('threshold')}: {threshold:g} is no probability, and the scores are.")
        predicted = scores[:, 0] >= threshold
    elif not can_compare:
        return None
    elif scores.shape[1] == 1:
        predicted = scores[:, 0] > are_probabilities / 2
    else:
        predicted = scores.argmax(axis=1)
    return np.where(np.isnan(scores[:, 0]), NO_CLASS, predicted)


def _require_not_confidence(scores: NDArray[np.float64], above: NDArray[np.bool_], below: NDArray[np.bool_]) -> None:
    """Many a pipeline saves the predicted class with its own probability. No threshold then parts the two classes."""
    high, low = (scores[rows & ~np.isnan(scores)] for rows in (above, below))
    if len(high) and len(low) and min(high.min(), low.min()) >= 0.5 and high.min() < low.max() <= 1:
        raise InputError(
            "no score is below 0.5, so each seems to be the probability of its row's predicted class.\n"
            "Give that of the positive class, which is 1 minus the score where the other is predicted, or leave "
            f"{argument('scores')} out."
        )


def _require_not_inverted(settled: Predictions) -> None:
    """An inverted figure rises as the model gets worse, so it would pass a comparison with the baseline."""
    scored = settled.take(np.flatnonzero(~settled.gaps()))
    scores = scored.predicted if scored.scores is None else scored.scores[:, 0]
    is_positive = scored.labels == 1
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    # Mann and Whitney's test, at 2.5%.
    lead = pd.Series(scores).rank()[is_positive].sum() - positives * (positives + negatives + 1) / 2
    if lead < -1.96 * (positives * negatives * (positives + negatives + 1) / 12) ** 0.5:
        negative, positive = map(clipped, settled.classes)
        raise InputError(
            f'the rows of "{positive}" score below those of "{negative}", so the outputs may be for the other class.\n'
            f"Name both labels with {argument('classes')}: first a model's class 0, then its class 1, which is the "
            "one that a single score is for."
        )
