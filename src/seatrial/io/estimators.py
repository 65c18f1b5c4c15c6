"""A user's saved model. Opening one runs none of its code unless the user allows that."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import require_exists, shown
from seatrial.engines.native.adapt import as_estimator
from seatrial.engines.native.base import NativeModel
from seatrial.io.containers import open_archive
from seatrial.io.model_tables import training_categories
from seatrial.io.native_models import Iterations, complete, read_native

# What ordinary fitted models contain and skops does not trust by itself: data holders, and functions of arrays.
_ALLOWED_BY_MODULE = {
    "functools": "partial",
    "numpy": "dtype",
    "sklearn._loss.link": "Interval",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "sklearn.compose._column_transformer": "_RemainderColsList make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "sklearn.metrics._classification": "accuracy_score balanced_accuracy_score brier_score_loss f1_score log_loss",
    "sklearn.metrics._ranking": "average_precision_score roc_auc_score",
    "sklearn.metrics._regression": "mean_absolute_error mean_squared_error r2_score root_mean_squared_error",
    "sklearn.metrics._scorer": "_CurveScorer _PassthroughScorer _Scorer",
    "sklearn.model_selection._split": "GroupKFold KFold ShuffleSplit StratifiedKFold TimeSeriesSplit",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "sklearn.utils.validation": "check_array",
}
_ALLOWED = {f"{module}.{name}" for module, names in _ALLOWED_BY_MODULE.items() for name in names.split()}


def read_estimator(
    path: str | PathLike[str],
    *,
    allow_pickle: bool = False,
    trust: Sequence[str] = (),
    classes: Sequence[str] = (),
    categories: str | PathLike[str] | None = None,
    fill: str | None = None,
    iterations: Iterations | None = None,
) -> Any:
    """Open a file of skops, XGBoost, LightGBM, CatBoost or ONNX as a fitted estimator.

    Args:
        path: The model's file, whose format is told by its content.
        allow_pickle: Whether to open a pickle, which runs any code that it holds.
        trust: The types that a skops file may hold beyond the allow-list.
        classes: The labels of a classifier's classes 0, 1 and so on, where the file does not hold them.
        categories: The training table, for a model that takes codes of categories and does not list them. Or "codes",
            if the columns hold the codes themselves.
        fill: The text that replaced gaps among the categories of a CatBoost or ONNX model in training.
        iterations: Whether an XGBoost model that was stopped early predicts with its "best" rounds or with "all".
    """
    require_choice((*get_args(Iterations), None), iterations=iterations)
    path = Path(path)
    require_exists(path)
    name = shown(path)
    if path.is_dir():
        raise InputError(f"{name} is a folder.\nGive the model's file.")
    with path.open("rb") as stream:
        start = stream.read(4)
    if not start:
        raise InputError(f"{name} is empty.\nSave the model again.")
    model = read_native(path, name) or as_estimator(_read_python_object(path, name, start, allow_pickle, trust))
    if isinstance(model, NativeModel):
        complete(
            model, name, classes, partial(training_categories, categories) if categories else None, fill, iterations
        )
    elif classes or categories or fill is not None or iterations:
        flags = ", ".join(map(argument, ("classes", "categories", "fill", "iterations")))
        raise InputError(f"{name} is not a model of XGBoost, LightGBM, CatBoost or ONNX.\nLeave out {flags}.")
    return model


def _read_python_object(path: Path, name: str, start: bytes, allow_pickle: bool, trust: Sequence[str]) -> Any:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # By its start, not its end: a skops file that was cut short is no pickle.
        model = _read_skops(path, name, trust) if start == b"PK\x03\x04" else _read_pickle(path, name, allow_pickle)
    for version in {getattr(each.message, "original_sklearn_version", "") for each in caught} - {""}:
        _require_version(version, name, trust)
    return model


def _require_version(version: str, name: str, trust: Sequence[str]) -> None:
    """A fitted attribute can change its meaning between minor releases, as the values of trees did in 1.4."""
    from sklearn import __version__ as installed

    if version.split(".")[:2] != installed.split(".")[:2] and f"scikit-learn=={version}" not in trust:
        raise InputError(
            f"{name} was saved by scikit-learn {version}, and may predict otherwise in the installed {installed}.\n"
            f"Install that version, or train it again. If you have seen it predict the same, give --trust "
            f"scikit-learn=={version}"
        )
    warn(f"{name} was saved by scikit-learn {version}, and is run by {installed}.")


def _read_pickle(path: Path, name: str, allowed: bool) -> Any:
    if not allowed:
        raise InputError(
            f"{name} is not a skops file, nor one of XGBoost (JSON, UBJ), LightGBM (text), CatBoost (cbm) or ONNX, and "
            "opening a pickle runs whatever code it holds.\n"
            'Save the model with its library\'s save_model or with skops.io.dump(model, "model.skops"), or give '
            "--allow-pickle if you trust the file."
        )
    import joblib

    try:
        return joblib.load(path)
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) in ("xgboost", "lightgbm", "catboost"):
            raise InputError(f"{name} needs {package}, which is not installed.\nRun: pip install {package}") from error
        raise InputError(f"{name} cannot be unpickled ({error!r}).\nInstall the packages that saved it.") from error
    except Exception as error:  # Unpickling can raise anything that the model's own code does.
        raise InputError(f"{name} cannot be unpickled ({error!r}).\nInstall the packages that saved it.") from error


def _read_skops(path: Path, name: str, trust: Sequence[str]) -> Any:
    import skops.io

    with open_archive(path, name, "Use the Python API."):
        pass  # skops would unpack it whatever its size.
    try:
        needed = skops.io.get_untrusted_types(file=path)
        if unknown := sorted(set(needed) - _ALLOWED - set(trust)):
            flags = " ".join(f"--trust {kind}" for kind in unknown)
            raise InputError(
                f"{name} holds types outside the allow-list: {listing(unknown)}.\nIf you trust them, give {flags}"
            )
        model = skops.io.load(path, trusted=needed)
        if not all(_is_sound(part, width) for part, width in _parts(model)):
            raise InputError(f"{name} is damaged: a tree has a wrong index.\nSave the model again.")
        return model
    except InputError:
        raise
    except Exception as error:  # skops has no error of its own for a damaged or foreign archive.
        raise InputError(
            f"{name} is not a skops model that can be read ({error!r}).\nSave it with skops.io.dump."
        ) from error


def _parts(model: Any) -> Iterator[tuple[Any, int]]:
    """Every object in a model, with the number of columns that the nearest estimator around it takes."""
    pending, seen = [(model, 0)], set()
    while pending:
        part, width = pending.pop()
        if id(part) in seen or isinstance(part, type):
            continue
        seen.add(id(part))
        yield part, width
        if isinstance(part, dict):
            pending += [(inner, width) for inner in part.values()]
        elif isinstance(part, list | tuple | set):
            pending += [(inner, width) for inner in part]
        elif isinstance(part, np.ndarray):
            pending += [(inner, width) for inner in part.flat] if part.dtype == object else []
        elif hasattr(part, "__dict__"):
            pending.append((vars(part), vars(part).get("n_features_in_", width)))


def _is_sound(part: Any, width: int) -> bool:
    """scikit-learn follows a tree's indices unchecked, so a wrong one would crash or hang the process."""
    kind = f"{type(part).__module__}.{type(part).__name__}"
    if kind == "sklearn.tree._tree.Tree":
        if not 0 < part.node_count <= part.capacity:
            return False
        inner, left, right, column = part.children_left != -1, part.children_left, part.children_right, part.feature
    elif kind == "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor":
        nodes = part.nodes
        inner, left, right, column = nodes["is_leaf"] == 0, nodes["left"], nodes["right"], nodes["feature_idx"]
        if (
            not len(nodes)
            or (nodes["bitset_idx"][nodes["is_categorical"] != 0] >= len(part.raw_left_cat_bitsets)).any()
        ):
            return False
    else:
        return True
    children, columns = np.array([left, right])[:, inner], column[inner]
    leads_down = (children > np.flatnonzero(inner)) & (children < len(inner))
    return bool(leads_down.all() and ((columns >= 0) & (columns < width)).all())
