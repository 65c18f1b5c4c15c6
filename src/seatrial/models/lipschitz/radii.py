"""How far each row can move before the network's class for it could change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy, order_digest
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.result import Reportable, Result
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.layers import Certificate, Layer, Network
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.search import certify, fitting_threads
from seatrial.models.lipschitz.sweep import Chain, sweep

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class CertifiedRadii(Reportable):
    """No move shorter than `radius[i]` changes the class that row i is given."""

    radius: NDArray[np.float64]
    """In the input's units, or the scaled input's if the network was read with `after_scaler`."""
    predicted: NDArray[np.intp]
    """Each row's class, as an index into `classes`."""
    classes: tuple[str, ...]
    """The classes' names, in the order of the outputs."""
    correct: NDArray[np.bool_] | None
    """Whether that class is the row's label, if labels were given."""
    _labels: NDArray[Any] | None
    _order: str
    _is_scaled: bool

    def report(self, *, radius: float | None = None) -> Result:
        """The rows' radii and, with labels, the accuracy that is certified at `radius`."""
        from seatrial.models.lipschitz.report import of_radii

        return of_radii(self, radius)

    def accuracy(self, radius: float) -> float:
        """The share of rows that are classified correctly and stay so under every move shorter than `radius`."""
        if self.correct is None:
            raise InputError("certified accuracy needs labels.\nGive them to certified_radii.")
        return float((self.correct & (self.radius >= radius)).mean())


def certified_radii(
    network: Any,
    data: Any,
    labels: Any = None,
    *,
    certificate: Certificate | None = None,
    classes: Sequence[Any] | None = None,
) -> CertifiedRadii:
    """Certify each row of `data` (n, inputs): the least, over rival classes, of its lead over the bound on that lead.

    The class is the largest output of `network`, or the sign of a single logit. `classes` names them, if the network
    does not and they are not 0, 1, 2 and so on. `labels` holds each row's true class. A `certificate` saves the search;
    its multipliers are proved again, not trusted.

    >>> certified_radii([[[3.0, 4.0]]], [[1.0, 0.5], [-2.0, -1.0]]).radius.round(6).tolist()
    [1.0, 2.0]
    """
    network = as_network(network)
    names = _class_names(network, classes)
    rows = network.scaled(data)
    labels = None if labels is None else as_numpy(labels)
    truth = None if labels is None else _class_indices(labels, names, len(rows))
    certificate = certificate or certify(network)
    logits = replace(network, layers=_without_final_squashing(network), scaler=None, features=None)
    bounds = _lead_bounds(Chain.of(logits), certificate)
    radius, predicted = np.empty(len(rows)), np.empty(len(rows), dtype=np.intp)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        with np.errstate(all="ignore"):
            scores = logits(rows[part])
            if network.outputs == 1:
                scores = np.column_stack([np.zeros(len(scores)), scores])
            predicted[part] = scores.argmax(axis=1)
            leads = scores.max(axis=1, keepdims=True) - scores
            reach = np.where(leads > 0, leads / bounds[predicted[part]], 0.0)
        reach[np.arange(len(reach)), predicted[part]] = np.inf
        radius[part] = np.where(np.isfinite(scores).all(axis=1), reach.min(axis=1), 0.0)
    correct, labels = (None, None) if labels is None else (predicted == truth, labels.ravel())
    order = order_digest(replace(network, scaler=None).scaled(data), labels)
    return CertifiedRadii(radius, predicted, names, correct, labels, order, network.scaler is not None)


def _without_final_squashing(network: Network) -> tuple[Layer, ...]:
    """A final sigmoid or tanh changes no decision, and the leads before it give larger radii."""
    *before, last = network.layers
    if last.activation in (Activation("sigmoid"), Activation("tanh")):
        return (*before, replace(last, activation=None))
    return network.layers


def _lead_bounds(chain: Chain, certificate: Certificate) -> NDArray[np.float64]:
    """The Lipschitz bound of output i minus output j, for all pairs from one sweep."""
    outputs = len(chain.weights[-1])
    if chain.constant:
        return np.zeros((max(outputs, 2),) * 2)
    widths = [len(weight) for weight in chain.weights[:-1]]
    given = certificate.multipliers[: len(widths)]
    if [len(each) for each in given] != widths or not all(np.isfinite(each).all() for each in given):
        raise InputError("the certificate belongs to a network of another shape.\nLeave it out, or certify this one.")

    def choose(k: int, _: Any, exponent: int) -> Any:
        return np.ldexp(given[k], max(-500, min(500, 2 * (certificate.exponents[k] - exponent))))

    with fitting_threads(chain):
        proof = sweep(chain, choose)
    gram = proof.output + np.triu(proof.output, 1).T
    if outputs == 1:
        return np.full((2, 2), proof.certificate.bound)
    squares = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return proof.certificate.bound * np.sqrt(np.maximum(squares, 0) + 3 * chain.slack)


def _class_names(network: Network, stated: Sequence[Any] | None) -> tuple[str, ...]:
    if network.classes == ():
        raise InputError("this model does not pick one class for a row, so it has no radii.\nLeave out the labels.")
    count = max(network.outputs, 2)
    names = tuple(map(str, stated if stated is not None else network.classes or range(count)))
    if len(names) != count or len(set(map(_canonical, names))) != count:
        raise InputError(f"the network has {count} classes, found the names {listing(names)}.\nName each one once.")
    return names


def _canonical(label: str) -> str:
    """One spelling for 1, "1", 1.0 and true."""
    label = {"true": "1", "false": "0"}.get(label.lower(), label)
    whole, _, fraction = label.partition(".")
    return whole if whole.removeprefix("-").isdigit() and not fraction.strip("0") else label


def _class_indices(given: NDArray[Any], names: tuple[str, ...], rows: int) -> NDArray[np.intp]:
    if given.shape not in ((rows,), (rows, 1)):
        raise InputError(f"labels: expected one for each of {rows:,} rows, found shape {given.shape}.")
    by_name = {_canonical(name): index for index, name in enumerate(names)}
    indices = np.array([by_name.get(_canonical(str(label)), -1) for label in given.ravel()], dtype=np.intp)
    if (indices < 0).any():
        row = int((indices < 0).argmax())
        raise InputError(
            f'labels: the label "{clipped(str(given.ravel()[row]))}" of row {row} is not a class: {listing(names)}.\n'
            f"Mend the label, or name the network's classes in order with {argument('classes')}."
        )
    return indices
