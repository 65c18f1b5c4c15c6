"""Folding a sequence of steps into a `Network`. Every reader goes through here, so every one accounts for rounding."""

from typing import Any

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.layers import Layer, Network

MAX_WIDTH = 16_384
_EPSILON = 2.0**-52
# Room for the few operations that made a factor, such as a batch norm's gamma / sqrt(variance + epsilon).
_FACTOR_ROUNDINGS = 8
_UNDERFLOW = 2.0**-1000
SUPPORTED = "Only a single chain of linear layers, batch norm, dropout, flatten and elementwise activations is bounded."


def refusal(where: str, what: str, advice: str = SUPPORTED) -> InputError:
    return InputError(f"{where}: {what} cannot be bounded soundly, so the network is refused.\n{advice}")


def real_array(values: Any, where: str) -> FloatArray:
    """Finite numbers in single or double precision, without a copy if they already are."""
    try:
        array = as_numpy(values)
        # The narrow floats of ONNX files, such as bfloat16, are of kind V.
        if array.dtype.kind not in "fiubV":
            raise TypeError(f"found {array.dtype} values")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float32 if array.itemsize <= 2 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: expected an array of real numbers ({error}).") from error
    if array.size == 0:
        raise InputError(f"{where} is empty (shape {array.shape}).\nRemove the layer, or save the network again.")
    if not np.isfinite(array).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise InputError(
            f"{where}: expected finite numbers, found {array[place]} at {list(place)}.\n"
            "Use a checkpoint from before training diverged."
        )
    return array


class NetworkBuilder:
    """Takes a network's steps in order, and multiplies the affine ones between two activations into one layer."""

    # The map since the last activation. `None` is the identity, and a vector is a diagonal matrix.
    _weight: FloatArray | None
    _rounding: FloatArray | None
    _bias: FloatArray
    _names: list[str]

    def __init__(self, source: str, inputs: int, *, logits: bool = False, after_scaler: bool = False):
        self.source, self.width = source, inputs
        self._logits, self._after_scaler = logits, after_scaler
        self._layers: list[Layer] = []
        self._head: str | None = None
        self._scaler: tuple[FloatArray, FloatArray] | None = None
        self._start_layer()

    def place(self, name: str) -> str:
        return f'{self.source}, layer "{clipped(name)}"'

    def linear(self, name: str, weight: Any, bias: Any = None) -> None:
        """x -> weight @ x + bias."""
        where = self._open(name)
        weight = real_array(weight, where)
        if weight.ndim != 2 or weight.shape[1] != self.width:
            raise InputError(
                f"{where}: expected a matrix that takes {self.width:,} inputs, found shape {weight.shape}.\n"
                "Give the layers in order, each as outputs by inputs."
            )
        self._require_narrow(len(weight), where)
        self._set_scaler_apart()
        self._bias = weight @ self._bias if self._bias.any() else np.zeros(len(weight))
        self._multiply(weight)
        self._names.append(name)
        self.width = len(weight)
        if bias is not None:
            self.shift(name, bias)

    def shift(self, name: str, offset: Any) -> None:
        self._bias = self._bias + self._per_neuron(offset, f"{self._open(name)}, bias")

    def scale(self, name: str, factor: Any) -> None:
        factors = self._per_neuron(factor, self._open(name))
        if (factors != 1).any():
            self._bias = self._bias * factors
            self._multiply(factors)

    def divide(self, name: str, divisor: Any) -> None:
        divisors = self._per_neuron(divisor, self.place(name))
        if not divisors.all():
            raise refusal(self.place(name), "a division by zero", "Mend the layer's constants.")
        self.scale(name, 1 / divisors)

    def batch_norm(self, name: str, mean: Any, variance: Any, epsilon: float, gain: Any, offset: Any) -> None:
        spread = self._per_neuron(variance, self.place(name)) + epsilon
        if not (spread > 0).all():
            raise refusal(self.place(name), "a variance that is not positive", "Mend the layer's running statistics.")
        self.shift(name, -self._per_neuron(mean, self.place(name)))
        self.divide(name, np.sqrt(spread))
        self.scale(name, 1 if gain is None else gain)
        self.shift(name, 0 if offset is None else offset)

    def activation(self, name: str, activation: Activation) -> None:
        where = self._open(name)
        if activation.name == "leaky_relu":
            self._per_neuron(activation.parameters, where)
        self._end_layer(name, activation)

    def head(self, name: str, kind: str) -> None:
        """End the network at its logits, which go into a softmax, a log-softmax or a classifier's sigmoid."""
        # The other two shrink every distance, so the logits' bound holds for their outputs too.
        if kind == "log-softmax" and not self._logits:
            advice = f"Give {argument('logits', True)} to bound the scores that go into it."
            raise refusal(self.place(name), "a log-softmax, which can stretch distances,", advice)
        self._open(name)
        self._head = kind

    def finish(self, **facts: Any) -> Network:
        """The network, with `facts` as its other fields."""
        if self._weight is not None or self._bias.any() or not self._layers:
            self._end_layer("output", None)
        last = self._layers[-1]
        if self._logits and not self._head and last.activation == Activation("sigmoid"):
            self._layers[-1], self._head = Layer(last.name, last.weight, last.bias, None, last.rounding), "sigmoid"
        if self._after_scaler and self._scaler is None:
            raise InputError(f"{self.source} does not start with a scaler.\nLeave out {argument('after_scaler')}.")
        return Network(tuple(self._layers), head=self._head, scaler=self._scaler, **facts)

    def _open(self, name: str) -> str:
        if self._head:
            raise refusal(self.place(name), f"a step after the {self._head}", f"End the network at its {self._head}.")
        return self.place(name)

    def _per_neuron(self, values: Any, where: str) -> FloatArray:
        array = real_array(values, where)
        if array.size not in (1, self.width):
            raise InputError(f"{where}: expected {self.width:,} values, found shape {array.shape}.")
        return np.broadcast_to(array.astype(np.float64).ravel(), (self.width,))

    def _require_narrow(self, width: int, where: str) -> None:
        require_within(width, MAX_WIDTH, where=where, unit="neurons", remedy="Bound a narrower network.")

    def _start_layer(self) -> None:
        self._weight, self._rounding, self._bias, self._names = None, None, np.zeros(self.width), []

    def _set_scaler_apart(self) -> None:
        is_first = not self._layers and not self._names and self._scaler is None
        if self._after_scaler and is_first and (self._weight is not None or self._bias.any()):
            self._scaler = (np.ones(self.width) if self._weight is None else self._weight, self._bias)
            self._start_layer()

    def _multiply(self, outer: FloatArray) -> None:
        inner = self._weight
        if inner is None:
            self._weight = outer
            self._rounding = _FACTOR_ROUNDINGS * _EPSILON * np.abs(outer) if outer.ndim == 1 else None
            return
        outer, inner = outer.astype(np.float64), inner.astype(np.float64)
        terms = len(inner) if outer.ndim == inner.ndim == 2 else 1
        # A sum of k products errs by at most k epsilon times the sum of their sizes, however much they cancel.
        doubt = (terms + _FACTOR_ROUNDINGS) * _EPSILON * np.abs(inner)
        if self._rounding is not None:
            doubt += 1.001 * self._rounding
        if inner.any():
            doubt += _UNDERFLOW
        with np.errstate(over="ignore", invalid="ignore"):
            self._weight = _compose(outer, inner)
            self._rounding = _compose(np.abs(outer), doubt) + _UNDERFLOW if outer.any() and doubt.any() else None

    def _end_layer(self, name: str, activation: Activation | None) -> None:
        name = " + ".join(self._names) or name
        self._require_narrow(self.width, self.place(name))
        self._set_scaler_apart()
        weight, rounding = np.ones(self.width) if self._weight is None else self._weight, self._rounding
        if weight.ndim == 1:
            weight, rounding = np.diag(weight), None if rounding is None else np.diag(rounding)
        if rounding is not None and not (np.isfinite(weight).all() and np.isfinite(rounding).all()):
            raise refusal(self.place(name), "a product of weights above 1e308", "Scale the weights down.")
        self._layers.append(Layer(name, np.ascontiguousarray(weight), self._bias, activation, rounding))
        self._start_layer()


def _compose(outer: FloatArray, inner: FloatArray) -> FloatArray:
    if inner.ndim == 1:
        return outer * inner
    return outer[:, None] * inner if outer.ndim == 1 else outer @ inner
