"""A Lipschitz certificate as a JSON file. Its numbers are written in full, so they come back to the last bit."""

from os import PathLike
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from seatrial.core.errors import InputError
from seatrial.core.files import write_text
from seatrial.core.record import Record
from seatrial.io.documents import read_document
from seatrial.models.lipschitz.network.layers import Architecture, Certificate

__all__ = ["read_certificate", "write_certificate"]

_FORMAT = "seatrial.lipschitz-certificate/1"
_ADVICE = "Give the certificate.json that `seatrial lipschitz --out` wrote."


class _Layer(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    exponent: int
    multipliers: list[Annotated[float, Field(gt=0)]]


class _Stored(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    format: str = _FORMAT
    bound: float = Field(ge=0)
    stated: Architecture | None = None
    layers: list[_Layer]


def write_certificate(certificate: Certificate, path: str | PathLike[str]) -> None:
    """Save `certificate` to `path`, so that `verify` can check the bound later without the search."""
    if not np.isfinite(certificate.bound):
        raise InputError(f"{path}: the bound is above 1e308, so there is nothing to certify.\nScale the weights down.")
    pairs = zip(certificate.exponents, certificate.multipliers, strict=True)
    layers = [_Layer(exponent=exponent, multipliers=each.tolist()) for exponent, each in pairs]
    stored = _Stored(bound=certificate.bound, stated=certificate.stated, layers=layers)
    write_text(Path(path), stored.model_dump_json(exclude_none=True) + "\n")


def read_certificate(path: str | PathLike[str]) -> Certificate:
    """Open the certificate at `path`. That does not check it: `verify` does."""
    stored = read_document(Path(path), {_FORMAT: _Stored}, "a Lipschitz certificate", _ADVICE)
    multipliers = tuple(np.array(layer.multipliers) for layer in stored.layers)
    return Certificate(stored.bound, multipliers, tuple(layer.exponent for layer in stored.layers), stored.stated)
