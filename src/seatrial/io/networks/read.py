"""A network, whose format is told by its content, and a table of its inputs."""

from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from seatrial.core.checks import require_choice, require_range, require_within
from seatrial.core.errors import InputError, listing
from seatrial.core.files import require_exists, shown
from seatrial.io.containers import MAX_BYTES, binary_format, open_archive
from seatrial.io.estimators import read_estimator
from seatrial.io.networks.weights import FORMATS, TOO_LARGE, from_tensors, read_npy, read_npz, read_safetensors
from seatrial.io.tables import TableFormat, read_table
from seatrial.models.lipschitz.network.layers import Architecture, Certificate, Network
from seatrial.models.lipschitz.network.models import from_estimator, names_of

_TENSOR_READERS = {"safetensors": read_safetensors, "npz": read_npz, "npy": read_npy}
_PICKLE_SUFFIXES = {".pkl", ".pickle", ".joblib"}


def read_network(
    path: str | PathLike[str],
    *,
    activation: str | Sequence[str] | None = None,
    layers: Sequence[str] = (),
    transposed: bool | None = None,
    batch_norm: Literal["before", "after"] | None = None,
    batch_norm_epsilon: float | None = None,
    logits: bool = False,
    after_scaler: bool = False,
    allow_pickle: bool = False,
    trust: Sequence[str] = (),
) -> Network:
    """Read the network at `path`, or raise `InputError` naming the first step that cannot be bounded.

    A file of weights alone is refused until you state its `activation`, and thereby that it is a plain chain of
    layers, in the order of their names' numbers or of `layers`. State also whether the matrices are `transposed`
    (inputs by outputs) if the shapes fit both ways, and for a batch norm, its `batch_norm_epsilon` and, as
    `batch_norm`, whether it stands "before" or "after" the activation. `logits` and `after_scaler` are as in
    `as_network`. `allow_pickle` opens a pickle, which runs its code. `trust` names more types for a skops file.
    """
    path = Path(path)
    kind, name = format_of(path), shown(path)
    require_choice(("before", "after", None), batch_norm=batch_norm)
    require_range(0, batch_norm_epsilon=batch_norm_epsilon)
    stated = Architecture(names_of(activation), tuple(layers), transposed, batch_norm, batch_norm_epsilon)
    if kind in _TENSOR_READERS:
        return from_tensors(_TENSOR_READERS[kind](path), name, stated, logits=logits, after_scaler=after_scaler)
    if activation or layers or transposed or batch_norm or batch_norm_epsilon is not None:
        raise InputError(
            f"{name} shows its own architecture.\n"
            "Leave out --activation, --layer, --transposed and --batch-norm, which are for files of weights alone."
        )
    if kind == "estimator":
        model = read_estimator(path, allow_pickle=allow_pickle, trust=trust)
        return from_estimator(model, name, after_scaler=after_scaler)
    from seatrial.io.networks.onnx_graph import read_onnx

    return read_onnx(path, logits=logits, after_scaler=after_scaler)


def recorded_architecture(path: Path, certificate: Certificate | None) -> dict[str, Any]:
    """For a file of weights alone, the arguments of `read_network` that its certificate recorded."""
    stated = certificate and certificate.stated
    return asdict(stated) if stated and format_of(path) in _TENSOR_READERS else {}


def read_rows(
    path: Path | None, stated: TableFormat, network: Network, target: str | None, drop: list[str]
) -> tuple[Any, Any]:
    """A table's rows as the network takes them, and their labels. `None` for what is not given."""
    if path is None:
        return None, None
    table = read_table(path, stated)
    columns = table.without([*drop, *([] if target is None else [target])])
    rows = table.numbers(network.features if network.features and table.named else columns)
    if rows.shape[1] != network.inputs:
        raise InputError(
            f"{table.name} has {rows.shape[1]:,} input columns ({listing(columns, 6)}), and the network takes "
            f"{network.inputs:,}.\nName the labels' column with --target, and leave others out with --drop."
        )
    return rows, None if target is None else table.labels(target)


def side_files(path: Path) -> list[Path]:
    """The files that hold an ONNX model's external weights. A file that cannot be read is left to `read_network`."""
    try:
        if format_of(path) != "onnx":
            return []
        from seatrial.io.networks.onnx_file import external_files, parse

        return [file for file in external_files(parse(path), path) if file.is_file()]
    except InputError:
        return []


def format_of(path: Path) -> str:
    """One of "onnx", "estimator", or a key of `_TENSOR_READERS`."""
    require_exists(path)
    name = shown(path)
    if not path.is_file():
        raise InputError(f"{name} is {'a folder' if path.is_dir() else 'not a regular file'}.\n{FORMATS}")
    require_within(path.stat().st_size, MAX_BYTES, where=name, unit="bytes", remedy=TOO_LARGE)
    with path.open("rb") as stream:
        kind, start = binary_format(stream), stream.read(64)
    if not start:
        raise InputError(f"{name} is empty.\nSave the network again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself.\nRun: git lfs pull")
    if start.startswith(b"\x89HDF"):
        raise InputError(f"{name} is an HDF5 file.\nExport the model to ONNX.")
    if kind in _TENSOR_READERS:
        return kind
    if kind == "zip":
        return _archive_format(path)
    return "estimator" if start.startswith(b"\x80") or _PICKLE_SUFFIXES & set(path.suffixes) else "onnx"


def _archive_format(path: Path) -> str:
    with open_archive(path, shown(path), TOO_LARGE) as archive:
        members = archive.namelist()
    if "schema.json" in members:
        return "estimator"
    if any(member.endswith("/data.pkl") for member in members):
        raise InputError(
            f"{shown(path)} is a torch pickle, which can run code when it is opened.\n"
            "Export the model with torch.onnx.export, or give the module itself to lipschitz_bound in Python."
        )
    if not all(member.endswith(".npy") for member in members):
        raise InputError(f"{shown(path)} is an archive of something other than arrays.\n{FORMATS}")
    return "npz"
