"""A file of weights alone, as the chain of layers that the user states. Every array must find a place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, permutations
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped, listing, suggestion
from seatrial.core.files import shown
from seatrial.io.containers import open_archive, open_safetensors, read_array
from seatrial.io.spelling import natural_key
from seatrial.models.lipschitz.network.builder import NetworkBuilder, refusal
from seatrial.models.lipschitz.network.layers import Architecture, Network
from seatrial.models.lipschitz.network.models import activations_after

Tensors = dict[str, NDArray[Any]]
FORMATS = "Give an ONNX, safetensors, NPZ or skops file."
TOO_LARGE = "Load the weights yourself, and give them to lipschitz_bound in Python."
_UNQUANTISED = ("F64", "F32", "F16", "BF16", "I64", "I32")
_ROLES = {
    "weight": "weights|weight|kernel|coefs|coef|gamma|w",
    "bias": "biases|bias|intercepts|intercept|beta|b",
    "mean": "running_mean",
    "variance": "running_var",
    "counter": "num_batches_tracked",
}
_ROLE = re.compile(
    "(?<![a-z])(?:" + "|".join(f"(?P<{role}>{words})" for role, words in _ROLES.items()) + ")(?![a-z])", re.IGNORECASE
)
# Matrices that chain like a linear layer's, but belong to something else.
_NOT_LINEAR = re.compile(
    r"emb(ed|\b)|attn|attention|lstm|gru|rnn|weight_(ih|hh|orig|[guv]\b)|parametrizations|lora|_proj\b|"
    r"skip|shortcut|downsample|residual|res_?block",
    re.IGNORECASE,
)
_USE_ONNX = "Export the model to ONNX, which shows its architecture."
_STATE_ORDER = "Name every layer in order, each with --layer."
_NO_CHAIN = f"{_STATE_ORDER} If they form no chain: {_USE_ONNX}"


def read_safetensors(path: Path) -> Tensors:
    tensors = {}
    with open_safetensors(path, shown(path)) as file:
        metadata = file.metadata() or {}
        for key in file.offset_keys():
            if (kind := file.get_slice(key).get_dtype()) not in _UNQUANTISED:
                raise _quantised(path, key, kind)
            tensors[key] = file.get_tensor(key).astype(np.float32) if kind == "BF16" else file.get_tensor(key)
    # Of tied weights, `save_model` keeps one, and lists the others' names in the metadata.
    return {key: tensors[kept] for key, kept in metadata.items() if kept in tensors} | tensors


def _quantised(path: Path, key: str, kind: object) -> InputError:
    return InputError(
        f'{shown(path)}, tensor "{clipped(key)}": {kind} values may be quantised, and their scale is not known.\n'
        "Save the weights as floats of 16 bits or more."
    )


def _read_array(stream: IO[bytes], path: Path, key: str, where: str) -> NDArray[Any]:
    array = read_array(stream, where, TOO_LARGE)
    if array.dtype.kind in "iub" and array.itemsize <= 2:
        raise _quantised(path, key, array.dtype)
    return array


def read_npz(path: Path) -> Tensors:
    name, tensors = shown(path), {}
    with open_archive(path, name, TOO_LARGE) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            if key in tensors:
                raise InputError(f'{name} has two arrays named "{clipped(key)}".\nSave it again.')
            with archive.open(member) as stream:
                tensors[key] = _read_array(stream, path, key, f'{name}, array "{clipped(key)}"')
    return tensors


def read_npy(path: Path) -> Tensors:
    with path.open("rb") as stream:
        return {"weight": _read_array(stream, path, "weight", shown(path))}


class _SeveralOrders(InputError):
    """The layers do chain, so this way of storing them cannot be ruled out."""


@dataclass
class _Part:
    """A linear layer or a batch norm."""

    name: str
    arrays: Tensors = field(default_factory=dict)

    @property
    def is_norm(self) -> bool:
        return "variance" in self.arrays

    @property
    def numbers(self) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d{1,18}", self.name)]

    @property
    def pattern(self) -> str:
        return re.sub(r"\d+", "#", self.name)


def from_tensors(tensors: Tensors, source: str, stated: Architecture, **reading: bool) -> Network:
    parts = _parts(tensors, source)
    if not stated.layers and (telling := _stranger(tensors)):
        advice = f"Remove it if it is no part of the network. {_USE_ONNX} Or, for a plain chain: {_STATE_ORDER}"
        raise refusal(f'{source}, tensor "{clipped(telling)}"', "what by its name is no plain linear layer", advice)
    if all(part.is_norm for part in parts):
        raise InputError(f"{source} holds no weight matrix.\nSave each layer's weights as a 2-D array.")
    chains = _chains(parts, source, stated)
    _require_stated(chains, source, stated)
    ((transposed, parts),) = chains.items()
    stated = replace(stated, layers=tuple(part.name for part in parts), transposed=transposed)
    return _built(parts, source, stated, reading)


def _chains(parts: list[_Part], source: str, stated: Architecture) -> dict[bool, list[_Part]]:
    """The parts in order, for each way of storing a matrix that the shapes and the user allow."""
    chains, failures = {}, []
    for transposed in (False, True):
        turned = [_Part(part.name, {role: each.T for role, each in part.arrays.items()}) for part in parts]
        laid = turned if transposed else parts
        try:
            ordered = _stated_order(laid, stated.layers, source) if stated.layers else _inferred_order(laid, source)
            _require_chain(ordered, source)
            chains[transposed] = ordered
        except InputError as error:
            failures.append((transposed, error))
    unsettled = [
        error for way, error in failures if isinstance(error, _SeveralOrders) and stated.transposed != (not way)
    ]
    if unsettled:
        raise unsettled[0]
    if stated.transposed is None and chains:
        return chains
    if stated.transposed in chains:
        return {bool(stated.transposed): chains[bool(stated.transposed)]}
    if chains:
        flag = "--no-transposed" if stated.transposed else "--transposed"
        raise InputError(f"{source}: the shapes chain only the other way round.\nGive {flag}.")
    raise dict(failures)[bool(stated.transposed)]


def _require_stated(chains: dict[bool, list[_Part]], source: str, stated: Architecture) -> None:
    """Ask at once for all that the file does not show."""
    parts, wanted = next(iter(chains.values())), []
    if not stated.activation:
        wanted.append("--activation, such as relu, gelu or none")
    if len(chains) > 1:
        wanted.append("--transposed if matrices are stored inputs by outputs (Keras), or --no-transposed (torch)")
    if any(part.is_norm for part in parts):
        if stated.batch_norm is None:
            wanted.append("--batch-norm before or --batch-norm after, for its place beside the activation")
        if stated.batch_norm_epsilon is None:
            wanted.append("--batch-norm-epsilon (torch's default is 1e-5)")
    if wanted:
        raise InputError(
            f"{source} holds weights alone, which do not show the architecture.\n{_USE_ONNX} Or, if the network is the "
            f"plain chain {listing(part.name for part in parts)}, with no skip connection or other step, say so "
            f"with: {'; '.join(wanted)}."
        )


def _built(parts: list[_Part], source: str, stated: Architecture, reading: dict[str, bool]) -> Network:
    linear = [part for part in parts if not part.is_norm]
    builder = NetworkBuilder(source, linear[0].arrays["weight"].shape[1], **reading)
    steps, waiting, remaining = [], None, iter(activations_after(len(linear), stated.activation))
    for before, part in pairwise([None, *parts, None]):
        if waiting and before and not (part and part.is_norm and stated.batch_norm == "before"):
            builder.activation(before.name, waiting)
            steps.append(str(waiting))
            waiting = None
        if part and part.is_norm:
            assert stated.batch_norm_epsilon is not None
            mean, variance, gain, offset = map(part.arrays.get, ("mean", "variance", "weight", "bias"))
            builder.batch_norm(part.name, mean, variance, stated.batch_norm_epsilon, gain, offset)
            steps.append(f'batch norm "{clipped(part.name)}" (epsilon {stated.batch_norm_epsilon:g})')
        elif part:
            builder.linear(part.name, part.arrays["weight"], part.arrays.get("bias"))
            steps.append(f'"{clipped(part.name)}"')
            waiting = next(remaining)
    if len(steps) > 17:
        steps[12:-4] = [f"{len(steps) - 16} more steps"]
    in_words = (
        f"{source} holds weights alone. The bound is for the network as you stated it: {' → '.join(steps)} and nothing "
        f"else, with matrices stored {'inputs by outputs' if stated.transposed else 'outputs by inputs'}."
    )
    return builder.finish(assumptions=(in_words,), stated=stated)


def _stranger(tensors: Tensors) -> str | None:
    """An array that might fit into the chain by its shape, while its name says that it does not belong."""
    matrices = sorted(key for key, array in tensors.items() if array.ndim == 2)
    # Beside "0.weight": its mask, scale or average, as in "0.weight_mask" and "ema.0.weight".
    known = set(matrices)
    copies = (
        key
        for key in matrices
        if any(key[: mark.start()] in known for mark in re.finditer(r"[._/](?=\D)", key))
        or any(key[mark.end() :] in known for mark in re.finditer(r"\.", key))
    )
    # Beside "W1" and "W2": data, as in "X_test".
    unnamed = [key for key in matrices if not _ROLE.search(key)]
    odd = unnamed if len(unnamed) < len(matrices) else []
    return next(chain(filter(_NOT_LINEAR.search, sorted(tensors)), copies, odd), None)


def _parts(tensors: Tensors, source: str) -> list[_Part]:
    parts: dict[str, _Part] = {}
    for key in sorted(tensors, key=natural_key):
        array, where = tensors[key], f'{source}, tensor "{clipped(key)}"'
        if array.ndim > 2:
            raise refusal(where, f"a convolution or other array of shape {array.shape}", _USE_ONNX)
        if matches := list(_ROLE.finditer(key))[-1:]:
            role, name = str(matches[0].lastgroup), key[: matches[0].start()] + key[matches[0].end() :]
            name = re.sub(r"([._/])[._/]+", r"\1", name.removesuffix(":0")).strip("._/")
        elif array.ndim == 1 and re.fullmatch(r"arr_\d{1,18}", key) and f"arr_{int(key[4:]) - 1}" in parts:
            role, name = "bias", f"arr_{int(key[4:]) - 1}"
        else:
            role, name = "weight", key
        part = parts.setdefault(name, _Part(name or "weight"))
        if role in part.arrays:
            raise refusal(where, f'a second {role} for layer "{clipped(part.name)}"', _USE_ONNX)
        part.arrays[role] = array
    for part in parts.values():
        _require_known(part, source)
    return list(parts.values())


def _require_known(part: _Part, source: str) -> None:
    where, roles = f'{source}, layer "{clipped(part.name)}"', part.arrays.keys()
    if part.is_norm and "mean" in roles and all(array.ndim <= 1 for array in part.arrays.values()):
        return
    if "weight" not in roles or not roles <= {"weight", "bias"}:
        raise refusal(where, f"a layer that has only {listing(roles)}", _USE_ONNX)
    if part.arrays["weight"].ndim != 2:
        what = f"an array of shape {part.arrays['weight'].shape}, as of a layer norm, a PReLU or a scaler,"
        raise refusal(where, what, f"Remove it if it is no part of the network. Otherwise: {_USE_ONNX}")


def _stated_order(parts: list[_Part], order: Sequence[str], source: str) -> list[_Part]:
    named = {part.name: part for part in parts}
    stated = []
    for name in order:
        bare = name if name in named else _ROLE.sub("", name).strip("._/")
        if bare not in named:
            raise InputError(f'{source} has no layer "{clipped(name)}".\n{suggestion(name, named)}')
        stated.append(named[bare])
    if left_out := named.keys() - {part.name for part in stated}:
        raise InputError(f"{source}: --layer leaves out {listing(sorted(left_out))}.\n{_STATE_ORDER}")
    return stated


def _inferred_order(parts: list[_Part], source: str) -> list[_Part]:
    parts = sorted(parts, key=lambda part: natural_key(part.name))
    if len({part.pattern for part in parts}) == 1:
        return parts
    linear = _linear_order([part for part in parts if not part.is_norm], source)
    ordered = list(linear)
    for norm in (part for part in reversed(parts) if part.is_norm):
        # bn2 follows fc2, and in a Sequential, net.4 follows the nearest net.N below it.
        siblings = [part for part in linear if part.pattern == norm.pattern and part.numbers < norm.numbers]
        owners = siblings[-1:] or [part for part in linear if part.numbers == norm.numbers and norm.numbers]
        if len(owners) != 1:
            raise InputError(f'{source} does not show where batch norm "{clipped(norm.name)}" stands.\n{_STATE_ORDER}')
        ordered.insert([part.name for part in ordered].index(owners[0].name) + 1, norm)
    return ordered


def _linear_order(linear: list[_Part], source: str) -> list[_Part]:
    """Layers of one naming pattern go by their numbers, and the patterns in the one order in which they chain."""
    runs: dict[str, list[_Part]] = {}
    for part in linear:
        # Keras names its layers dense, dense_1, dense_2.
        runs.setdefault(part.pattern.removesuffix("_#"), []).append(part)
    if len(runs) == 1:
        return linear
    orders = ([part for run in order for part in run] for order in permutations(runs.values()))
    chained = [order for order in orders if _first_break(order) is None] if len(runs) <= 6 else []
    if len(chained) == 1:
        return chained[0]
    names = listing(part.name for part in linear)
    if chained:
        raise _SeveralOrders(f"{source}: the layers {names} fit together in more than one order.\n{_STATE_ORDER}")
    raise InputError(f"{source}: the layers {names} were not found to form a chain.\n{_NO_CHAIN}")


def _first_break(linear: list[_Part]) -> tuple[_Part, _Part] | None:
    def fit(first: _Part, second: _Part) -> bool:
        return bool(len(first.arrays["weight"]) == second.arrays["weight"].shape[1])

    return next((pair for pair in pairwise(linear) if not fit(*pair)), None)


def _require_chain(parts: list[_Part], source: str) -> None:
    linear = [part for part in parts if not part.is_norm]
    if broken := _first_break(linear):
        first, second = broken
        raise InputError(
            f'{source}: layer "{clipped(first.name)}" gives {len(first.arrays["weight"]):,} values, and the next, '
            f'"{clipped(second.name)}", takes {second.arrays["weight"].shape[1]:,}.\n{_NO_CHAIN}'
        )
    for part in linear:
        outputs, bias = len(part.arrays["weight"]), part.arrays.get("bias")
        if bias is not None and bias.size != outputs:
            raise InputError(
                f'{source}, layer "{clipped(part.name)}", bias: expected {outputs:,} values, found shape {bias.shape}.'
                f"\n{_USE_ONNX}"
            )
