"""Any library's fitted model as an estimator or a function of rows."""

from typing import Any

from seatrial.engines.native.catboost_model import CatBoostModel
from seatrial.engines.native.lightgbm_model import LightGBMModel
from seatrial.engines.native.onnx_model import OnnxModel
from seatrial.engines.native.torch_model import TorchFunction
from seatrial.engines.native.xgboost_model import XGBoostModel


def as_estimator(model: Any) -> Any:
    """A fitted model of XGBoost, LightGBM, CatBoost, ONNX or torch behind our interface, and anything else as it is."""
    if is_from(model, "torch") and hasattr(model, "parameters"):
        return TorchFunction(model)
    if is_from(model, "onnx") and hasattr(model, "graph"):
        return OnnxModel(model)
    for library, adapter in (("xgboost", XGBoostModel), ("lightgbm", LightGBMModel), ("catboost", CatBoostModel)):
        # A user's subclass may predict in its own way.
        if type(model).__module__.partition(".")[0] == library and _is_fitted(model):
            return adapter(model)
    return model


def is_from(model: Any, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def _is_fitted(model: Any) -> bool:
    check = getattr(model, "is_fitted", None) or getattr(model, "__sklearn_is_fitted__", None)
    return bool(check()) if check else type(model).__name__ == "Booster"
