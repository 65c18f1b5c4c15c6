"""A Lipschitz certificate as a JSON file. Its numbers are written in full, so they come back to the last bit."""

import json
from os import PathLike
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown, write_text
from seatrial.core.formats import refuse_later
from seatrial.core.limits import require_within
from seatrial.core.network.layers import Certificate
from seatrial.core.record import Record

__all__ = ["read_certificate", "write_certificate"]

_FORMAT = "seatrial.lipschitz-certificate/1"
_MAX_BYTES = 256 << 20
_ADVICE = "Give the certificate.json that `seatrial lipschitz --out` wrote."


class _Layer(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    exponent: int
    multipliers: list[Annotated[float, Field(gt=0)]]


class _Stored(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    format: str = _FORMAT
    bound: float = Field(ge=0)
    layers: list[_Layer]


def write_certificate(certificate: Certificate, path: str | PathLike[str]) -> None:
    """Save a certificate, so that `verify` can check the bound later without the search."""
    if not np.isfinite(certificate.bound):
        raise InputError(f"{path}: the bound is above 1e308, so there is nothing to certify.\nScale the weights down.")
    pairs = zip(certificate.exponents, certificate.multipliers, strict=True)
    layers = [_Layer(exponent=exponent, multipliers=each.tolist()) for exponent, each in pairs]
    write_text(Path(path), _Stored(bound=certificate.bound, layers=layers).model_dump_json() + "\n")


def read_certificate(path: str | PathLike[str]) -> Certificate:
    """Open a saved certificate. That does not check it: `verify` does."""
    path = Path(path)
    require_exists(path)
    name = shown(path)
    require_within(path.stat().st_size, _MAX_BYTES, where=name, unit="bytes", remedy=_ADVICE)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read as JSON ({error}).\n{_ADVICE}") from error
    version = str(content.get("format")) if isinstance(content, dict) else ""
    if version != _FORMAT:
        refuse_later(version, name, _FORMAT)
        raise InputError(f"{name} is not a Lipschitz certificate.\n{_ADVICE}")
    try:
        stored = _Stored.model_validate(content)
    except ValidationError as error:
        place, problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
        raise InputError(f"{name} is damaged at {'.'.join(map(str, place))}: {problem}.\n{_ADVICE}") from error
    multipliers = tuple(np.array(layer.multipliers) for layer in stored.layers)
    return Certificate(stored.bound, multipliers, tuple(layer.exponent for layer in stored.layers))
