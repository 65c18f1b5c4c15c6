"""The proofs of local radii as a safetensors file."""

from os import PathLike
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from seatrial.core.checks import refuse_later
from seatrial.core.errors import InputError
from seatrial.core.files import replacing, require_exists, shown
from seatrial.io.containers import binary_format, damaged, open_safetensors
from seatrial.models.lipschitz.local.rows import NORMS, LocalCertificate, LocalRadius
from seatrial.models.lipschitz.local.verifier import LocalProof

__all__ = ["read_local_certificate", "write_local_certificate"]

_FORMAT = "seatrial.local-certificate/1"
_TYPES_AND_AXES = {"row": ("I64", 1), "radius": ("F64", 1), "ball": ("F64", 1), "multipliers": ("F64", 2)}


def write_local_certificate(certificate: LocalCertificate, path: str | PathLike[str]) -> None:
    """Save `certificate` to `path`, so that `verified_radii` can check the radii later without the search."""
    claims = certificate.rows.values()
    arrays = {
        "row": np.array(list(certificate.rows), np.int64),
        "radius": np.array([each.radius for each in claims], np.float64),
        "ball": np.array([each.proof.ball for each in claims], np.float64),
        "multipliers": np.array([each.proof.multipliers for each in claims] or np.empty((0, 0)), np.float64),
    }
    with replacing(Path(path)) as partial:
        partial.write_bytes(save(arrays, {"format": _FORMAT, "norm": certificate.norm}))


def read_local_certificate(path: str | PathLike[str]) -> LocalCertificate:
    """Open the proofs at `path`. That does not check them: `verified_radii` does."""
    require_exists(path := Path(path))
    name = shown(path)
    other = InputError(
        f"{name} is not a certificate of local radii.\n"
        "Give the radii.safetensors that `seatrial lipschitz --out` wrote."
    )
    if not path.is_file():
        raise other
    with path.open("rb") as stream:
        if binary_format(stream) != "safetensors":
            raise other
    with open_safetensors(path, name) as file:
        header = file.metadata() or {}
        refuse_later(header.get("format"), name, _FORMAT)
        if header.get("format") != _FORMAT:
            raise other
        parts = {key: file.get_slice(key) for key in _TYPES_AND_AXES}
        found = {key: (part.get_dtype(), len(part.get_shape())) for key, part in parts.items()}
        if found != _TYPES_AND_AXES or header.get("norm") not in NORMS:
            raise damaged(name, "its arrays or its norm are not those of the format")
        columns = zip(*map(file.get_tensor, _TYPES_AND_AXES), strict=True)
        rows = {
            int(row): LocalRadius(float(radius), LocalProof(float(ball), each)) for row, radius, ball, each in columns
        }
    return LocalCertificate(header["norm"], rows)
