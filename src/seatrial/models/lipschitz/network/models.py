"""Networks from objects in memory: weight matrices, scikit-learn MLPs and torch modules."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.builder import NetworkBuilder, real_array, refusal
from seatrial.models.lipschitz.network.layers import Architecture, Network

LINEAR = ("identity", "linear", "none")


def as_network(
    model: Any,
    *,
    activation: str | Sequence[str] | None = None,
    biases: Sequence[Any] | None = None,
    input_shape: Sequence[int] | None = None,
    logits: bool = False,
    after_scaler: bool = False,
) -> Network:
    """Read `model`: a torch module, a scikit-learn MLP (alone or after scalers), or a list of weight matrices.

    A list of matrices, each outputs by inputs, defines a plain chain. Only it takes `biases` and `activation`: one name
    for all hidden layers (default: "relu"), or one for each and optionally the output.
    A torch module that takes images or sequences needs `input_shape`, that of one item, such as (3, 32, 32).
    `logits` bounds the scores before a final log-softmax or sigmoid. `after_scaler` measures the input after the scaler
    that the model starts with. Any step that cannot be bounded raises `InputError`.

    >>> as_network([[[1.0, -1.0]], [[2.0]]], activation="relu")([[3.0, 1.0]]).tolist()
    [[4.0]]
    """
    if input_shape is not None and not hasattr(model, "named_modules"):
        raise InputError("input_shape is for a torch module.\nThis model shows its own.")
    if isinstance(model, list | tuple):
        return _from_matrices(model, activation, biases, logits=logits, after_scaler=after_scaler)
    if activation is not None or biases is not None:
        raise InputError("activation and biases are for a list of weight matrices.\nThis model has its own.")
    if isinstance(model, Network):
        if logits or after_scaler:
            raise InputError("logits and after_scaler apply while a network is read.\nGive them to its reader.")
        return model
    if hasattr(model, "named_modules"):
        from seatrial.models.lipschitz.network.torch_modules import from_torch

        return from_torch(model, input_shape, logits=logits, after_scaler=after_scaler)
    if hasattr(model, "get_params"):
        return from_estimator(model, "model", after_scaler=after_scaler)
    raise InputError(
        f"expected a torch module, a scikit-learn MLP or a list of weight matrices, found {type(model).__name__}.\n"
        "Open a file with seatrial.io.networks.read_network."
    )


def names_of(activation: str | Sequence[str] | None) -> tuple[str, ...]:
    return (activation,) if isinstance(activation, str) else tuple(activation or ())


def activations_after(layers: int, names: Sequence[str]) -> list[Activation | None]:
    """What follows each layer, from one name for all hidden layers, one for each, or one more for the output."""
    parsed = [None if name.strip().lower() in LINEAR else Activation.parse(name) for name in names]
    if len(parsed) == 1 and layers > 1:
        parsed *= layers - 1
    if len(parsed) not in (layers - 1, layers):
        raise InputError(
            f"{count(len(parsed), 'activation')} for {count(layers - 1, 'hidden layer')}.\n"
            "Give one for all of them or one for each, and one more if the output has one."
        )
    return [*parsed, None][:layers]


def _from_matrices(
    matrices: Sequence[Any], activation: str | Sequence[str] | None, biases: Sequence[Any] | None, **reading: bool
) -> Network:
    if not matrices or (first := real_array(matrices[0], 'weights, layer "1"')).ndim != 2:
        raise InputError("weights: expected a list of matrices, each outputs by inputs.\nPut a lone matrix in a list.")
    if biases is not None and len(biases) != len(matrices):
        raise InputError(f"{len(biases)} biases for {count(len(matrices), 'layer')}.\nGive one, or None, for each.")
    names = names_of(activation) or (("relu",) if len(matrices) > 1 else ())
    builder = NetworkBuilder("weights", first.shape[1], **reading)
    for index, (matrix, after) in enumerate(zip(matrices, activations_after(len(matrices), names), strict=True)):
        builder.linear(str(index + 1), matrix, None if biases is None else biases[index])
        if after:
            builder.activation(str(index + 1), after)
    return builder.finish(stated=Architecture(names) if names else None)


def from_estimator(model: Any, source: str, *, after_scaler: bool = False) -> Network:
    """A classifier's outputs are its logits."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    *scalers, (name, mlp) = list(_steps("model", model)) or [("model", model)]
    # Exact types throughout: a subclass can compute anything.
    if type(mlp) not in (MLPClassifier, MLPRegressor):
        advice = "Give an MLPClassifier or an MLPRegressor, alone or after scalers in a Pipeline."
        raise refusal(f'{source}, step "{name}"', type(mlp).__name__, advice)
    if not hasattr(mlp, "coefs_"):
        raise InputError(f"{source} is not fitted.\nCall fit first.")
    builder = NetworkBuilder(source, mlp.coefs_[0].shape[0], after_scaler=after_scaler)
    for step, scaler in scalers:
        _add_scaler(builder, step, scaler)
    after_each = activations_after(len(mlp.coefs_), [mlp.activation] * (len(mlp.coefs_) - 1))
    for index, (weight, bias, after) in enumerate(zip(mlp.coefs_, mlp.intercepts_, after_each, strict=True), 1):
        builder.linear(f"dense {index}", weight.T, bias)
        if after:
            builder.activation(f"dense {index}", after)
    if mlp.out_activation_ in ("softmax", "logistic"):
        builder.head(name, mlp.out_activation_.replace("logistic", "sigmoid"))
    elif mlp.out_activation_ != "identity":
        raise refusal(builder.place(name), f'the output activation "{mlp.out_activation_}"')
    picks_one = mlp.out_activation_ == "softmax" or (mlp.out_activation_ == "logistic" and mlp.n_outputs_ == 1)
    features = getattr(scalers[0][1] if scalers else mlp, "feature_names_in_", None)
    return builder.finish(
        classes=tuple(map(str, mlp.classes_)) if picks_one else (),
        features=None if features is None else tuple(features),
    )


def _steps(name: str, model: Any) -> Iterator[tuple[str, Any]]:
    from sklearn.pipeline import Pipeline

    if type(model) is Pipeline:
        for step in model.steps:
            yield from _steps(*step)
    elif model not in (None, "passthrough"):
        yield name, model


def _add_scaler(builder: NetworkBuilder, name: str, scaler: Any) -> None:
    from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

    kind = type(scaler)
    if kind not in (StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler):
        advice = "Only the standard, robust, min-max and max-abs scalers are folded in. Give the MLP step alone."
        raise refusal(f'{builder.source}, step "{name}"', kind.__name__, advice)
    if not hasattr(scaler, "scale_"):
        raise InputError(f'{builder.source}, step "{name}" is not fitted.\nCall fit first.')
    if kind is MinMaxScaler:
        builder.scale(name, scaler.scale_)
        builder.shift(name, scaler.min_)
    else:
        if kind is StandardScaler and scaler.with_mean:
            builder.shift(name, -scaler.mean_)
        if kind is RobustScaler and scaler.with_centering:
            builder.shift(name, -scaler.center_)
        if getattr(scaler, "with_std", True) and getattr(scaler, "with_scaling", True):
            builder.divide(name, np.asarray(scaler.scale_))
    if getattr(scaler, "clip", False):
        builder.activation(name, Activation("clip", getattr(scaler, "feature_range", (-1, 1))))
