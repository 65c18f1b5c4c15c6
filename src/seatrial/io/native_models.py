"""The files that XGBoost, LightGBM, CatBoost and ONNX exporters save. Each is opened by its own library."""

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped
from seatrial.engines.native.base import NativeModel
from seatrial.engines.native.catboost_model import CatBoostModel
from seatrial.engines.native.lightgbm_model import LightGBMModel
from seatrial.engines.native.onnx_model import OnnxModel
from seatrial.engines.native.xgboost_model import XGBoostModel

Iterations = Literal["best", "all"]


def read_native(path: Path, name: str) -> NativeModel | None:
    """The model in a file of one of these libraries, told by its start; `None` for any other file."""
    with path.open("rb") as stream:
        start = stream.read(4096)
    for pattern, library, package, read in _FORMATS:
        if re.match(pattern, start):
            try:
                module = import_module(package)
            except ImportError as error:
                raise InputError(
                    f"{name} is a model of {library}, and {package} is not installed.\nRun: pip install {package}"
                ) from error
            try:
                return read(module, path)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
            except Exception as error:  # Each library has errors of its own.
                cause = clipped(re.sub(r"^\[.*?\] \S+ ", "", str(error).strip().partition("\n")[0]), 200)
                raise InputError(
                    f"{name} cannot be read by {package} {module.__version__} ({cause}).\n"
                    "Save the model again, or install the version that saved it."
                ) from error
    if start.lstrip().startswith(b"{"):
        raise InputError(
            f"{name} is JSON, but not a model that XGBoost saved.\nUse the library's save_model, not dump_model, "
            "and CatBoost's default format, cbm."
        )
    return None


def _xgboost(xgboost: Any, path: Path) -> NativeModel:
    # As bytes, since it would tell JSON from UBJ by the file's name.
    return XGBoostModel(xgboost.Booster(model_file=bytearray(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))))


def _lightgbm(lightgbm: Any, path: Path) -> NativeModel:
    text = path.read_text(encoding="utf-8-sig")
    # It aborts the process on a file that was cut short, or silently loses the categories at its end.
    if "\nend of parameters" not in text:
        raise InputError("the file is cut short.\nSave the model again.")
    # It finds each tree by these lengths, and aborts if an editor has changed one. Without them it reads line by line.
    return LightGBMModel(lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1)))


def _catboost(catboost: Any, path: Path) -> NativeModel:
    return CatBoostModel(catboost.CatBoost().load_model(str(path)))


def _onnx(_: Any, path: Path) -> NativeModel:
    import onnx

    return OnnxModel(onnx.load(path, format="protobuf"))


_FORMATS: list[tuple[bytes, str, str, Callable[[Any, Path], NativeModel]]] = [
    (rb'(?s)(\xef\xbb\xbf)?\s*\{.{0,64}learner["{]', "XGBoost", "xgboost", _xgboost),
    (rb"(\xef\xbb\xbf)?tree\r?\n", "LightGBM", "lightgbm", _lightgbm),
    (rb"CBM1", "CatBoost", "catboost", _catboost),
    (rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a]", "ONNX", "onnxruntime", _onnx),
]


def complete(
    model: NativeModel,
    name: str,
    classes: Sequence[str],
    categories: Callable[[NativeModel], dict[int, list[Any]]] | None,
    fill: str | None,
    iterations: Iterations | None,
) -> None:
    """Add what the user says and the model's file does not."""
    if isinstance(model, XGBoostModel):
        if iterations:
            model.rounds = model.best_rounds if iterations == "best" else model.all_rounds
        elif model.best_rounds < model.all_rounds and not model.is_from_wrapper:
            raise InputError(
                f"{name} was stopped early, and does not say whether it is served with its best {model.best_rounds} "
                f"rounds or all {model.all_rounds}.\nGive {argument('iterations', 'best')}, as XGBClassifier and "
                f"XGBRegressor predict, or {argument('iterations', 'all')}, as Booster.predict does."
            )
    if classes:
        model.name_classes(_typed(classes), name)
    model.fill = fill
    if categories:
        model.categories = categories(model) | model.categories


def _typed(labels: Sequence[str]) -> list[Any]:
    """Labels that are all whole numbers are those numbers, as in a table."""
    return (
        pd.to_numeric(labels).tolist()
        if all(re.fullmatch(r"0|-?[1-9]\d*", str(each)) for each in labels)
        else list(labels)
    )
