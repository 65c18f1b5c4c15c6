"""How far each row can move before the network's class for it could change."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy, order_digest
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.result import Reportable, Result
from seatrial.models.lipschitz.leads import is_no_logit, lead_bounds, logits_of
from seatrial.models.lipschitz.local.rows import MAX_BYTES, NORMS, LocalCertificate, LocalRows
from seatrial.models.lipschitz.local.verifier import Norm
from seatrial.models.lipschitz.network.builder import refusal
from seatrial.models.lipschitz.network.layers import Certificate, Network
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.network.steps import LayerNorm
from seatrial.models.lipschitz.search import certify
from seatrial.models.lipschitz.verifier import verified_bound

LOCAL_BUDGET = 3e12
"""The most floating-point operations that local bounds take unasked."""
_NEURONS_AT_ONCE = 1 << 22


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
    norm: Norm
    """The norm in which moves are measured."""
    global_radius: NDArray[np.float64]
    """What the bound over all inputs gives alone. `radius` is never below it."""
    local_certificate: LocalCertificate | None
    """If local bounds were used: the proofs of the radii that they raised, which `verified_radii` checks."""
    _skipped_cost: float | None
    """If local bounds were left out for their cost alone: that cost."""
    _has_global: bool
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
    norm: Norm = "euclidean",
    local: bool | None = None,
    seed: int = 0,
) -> CertifiedRadii:
    """Certify each row: the least, over rival classes, of its lead over the bound on that lead.

    Args:
        network: Anything that `as_network` takes. The class is its largest output, or the sign of a single logit.
        data: The rows (n, inputs), or images as the network takes them.
        labels: Each row's true class. A row that is classified wrongly then gets no local bound.
        certificate: That of the global bound, which saves its search. Its multipliers are proved again, not trusted.
        classes: The classes' names in order, if the network does not name them and they are not 0, 1, 2 and so on.
        norm: How a move is measured: "euclidean", or "max" for the largest change of any one input.
        local: Whether to bound the network on a ball around each row too. The default does where that is affordable.
        seed: The source of all randomness.

    >>> certified_radii([[[3.0, 4.0]]], [[1.0, 0.5], [-2.0, -1.0]]).radius.round(6).tolist()
    [1.0, 2.0]
    """
    require_choice(NORMS, norm=norm)
    network = as_network(network, input_shape=item_shape(network, data))
    if not has_global_bound(network):
        if local is False:
            raise refuse_layer_norm(network, f"Leave out {argument('local', False)}.")
        local = True
    radii = _global_radii(network, data, labels, classes, norm, lambda: certificate or certify(network, seed=seed))
    if local is False:
        return radii
    chosen = np.flatnonzero(np.isfinite(radii.radius) & (True if radii.correct is None else radii.correct))
    balls = LocalRows(logits_of(network).graph, norm)
    if not local and balls.bytes > MAX_BYTES:
        return radii
    if not local and balls.cost * len(chosen) > LOCAL_BUDGET:
        return replace(radii, _skipped_cost=balls.cost * len(chosen))
    return _raised(radii, balls.radii(network.scaled(data), radii.predicted, radii.radius, chosen, seed))


def verified_radii(
    network: Any,
    data: Any,
    labels: Any = None,
    *,
    local_certificate: LocalCertificate,
    certificate: Certificate | None = None,
    classes: Sequence[Any] | None = None,
) -> CertifiedRadii:
    """The radii that saved proofs show, with no search. Raises `InputError` if one of them does not hold.

    `local_certificate` is that of a `CertifiedRadii` for the same `network` and `data`. A row that it does not cover
    gets its radius from `certificate`, or else 0. `labels` and `classes` are as in `certified_radii`.
    """
    network, norm = as_network(network, input_shape=item_shape(network, data)), local_certificate.norm
    require_choice(NORMS, norm=norm)
    if certificate:
        verified_bound(network, certificate)
    radii = _global_radii(network, data, labels, classes, norm, lambda: certificate)
    LocalRows(logits_of(network).graph, norm).check(network.scaled(data), radii.predicted, local_certificate)
    return _raised(radii, local_certificate)


def has_global_bound(network: Network) -> bool:
    return not any(isinstance(step, LayerNorm) for step in network.graph.steps)


def refuse_layer_norm(network: Network, remedy: str) -> InputError:
    name = next(step.name for step in network.graph.steps if isinstance(step, LayerNorm))
    return refusal(f'layer "{clipped(name)}"', "over all inputs, a layer norm", f"It has only local bounds. {remedy}")


def item_shape(model: Any, data: Any) -> tuple[int, ...] | None:
    """A torch module with convolutions takes its input's shape from the data."""
    is_convolutional = hasattr(model, "named_modules") and any(each.ndim > 2 for each in model.parameters())
    return tuple(data.shape[1:]) if is_convolutional and getattr(data, "ndim", 0) > 2 else None


def _raised(radii: CertifiedRadii, certificate: LocalCertificate) -> CertifiedRadii:
    radius = radii.radius.copy()
    for row, claim in certificate.rows.items():
        radius[row] = max(radius[row], claim.radius)
    return replace(radii, radius=radius, local_certificate=certificate)


def _global_radii(
    network: Network,
    data: Any,
    labels: Any,
    classes: Sequence[Any] | None,
    norm: Norm,
    find_certificate: Callable[[], Certificate | None],
) -> CertifiedRadii:
    """The certificate is asked for only once the rows and labels are known to be good."""
    names, rows, logits = _class_names(network, classes), network.scaled(data), logits_of(network)
    labels = None if labels is None else as_numpy(labels)
    truth = None if labels is None else _class_indices(labels, names, len(rows))
    certificate = find_certificate() if has_global_bound(network) else None
    bounds = lead_bounds(logits, certificate) if certificate else np.full((len(names), 1), np.inf)
    if norm == "max":
        bounds = bounds * math.sqrt(network.inputs) * (1 + 2.0**-50)
    radius, predicted = np.empty(len(rows)), np.empty(len(rows), dtype=np.intp)
    at_once = max(1, _NEURONS_AT_ONCE // max(map(math.prod, logits.graph.shapes)))
    for start in range(0, len(rows), at_once):
        part = slice(start, start + at_once)
        with np.errstate(all="ignore"):
            scores = logits.graph(rows[part])
            if network.outputs == 1:
                scores = np.column_stack([np.zeros(len(scores)), scores])
            predicted[part] = scores.argmax(axis=1)
            leads = scores.max(axis=1, keepdims=True) - scores
            reach = np.where(leads > 0, leads / bounds[predicted[part]], 0.0)
        reach[np.arange(len(reach)), predicted[part]] = np.inf
        radius[part] = np.where(np.isfinite(scores).all(axis=1), reach.min(axis=1), 0.0)
    correct, labels = (None, None) if labels is None else (predicted == truth, labels.ravel())
    order, is_scaled = order_digest(replace(network, scaler=None).scaled(data), labels), network.scaler is not None
    return CertifiedRadii(
        radius, predicted, names, correct, norm, radius, None, None, bool(certificate), labels, order, is_scaled
    )


def _class_names(network: Network, stated: Sequence[Any] | None) -> tuple[str, ...]:
    if network.classes == ():
        raise InputError("this model does not pick one class for a row, so it has no radii.\nLeave out the labels.")
    if network.outputs == 1 and not network.head and is_no_logit(logits_of(network).graph):
        raise InputError(
            "the network's one output is always positive, or made from a probability, so its sign is no class.\n"
            "End the network at its logit, or at that logit's sigmoid."
        )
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
