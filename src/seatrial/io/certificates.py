"""A Lipschitz certificate as a JSON file. Its numbers are written in full, so they come back to the last bit."""

import json
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field

from seatrial.core.errors import InputError
from seatrial.core.files import write_text
from seatrial.core.record import Record
from seatrial.io.documents import read_document
from seatrial.models.lipschitz.network.layers import Architecture, Certificate, Schedule

__all__ = ["read_certificate", "write_certificate"]

# A chain of dense layers needs nothing of version 2, so earlier releases can still check its certificate.
_FOR_CHAINS, _FOR_GRAPHS = "seatrial.lipschitz-certificate/1", "seatrial.lipschitz-certificate/2"
_ADVICE = "Give the certificate.json that `seatrial lipschitz --out` wrote."


class _Layer(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    exponent: int
    multipliers: list[Annotated[float, Field(gt=0)]]


class _Proof(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    bound: float = Field(ge=0)
    layers: list[_Layer]
    schedule: Schedule | None = None


class _Stored(_Proof):
    format: str
    stated: Architecture | None = None
    norms: list[_Proof] | None = None


def write_certificate(certificate: Certificate, path: str | PathLike[str]) -> None:
    """Save `certificate` to `path`, so that `verify` can check the bound later without the search."""
    if not np.isfinite([each.bound for each in (certificate, *(certificate.norms or ()))]).all():
        raise InputError(f"{path}: the bound is above 1e308, so there is nothing to certify.\nScale the weights down.")
    norms = None if certificate.norms is None else [_Proof(**_fields(each)) for each in certificate.norms]
    version = _FOR_CHAINS if norms is None and certificate.schedule is None else _FOR_GRAPHS
    stored = _Stored(format=version, stated=certificate.stated, norms=norms, **_fields(certificate))
    content = {"format": version} | stored.model_dump(mode="json", exclude_none=True)
    write_text(Path(path), json.dumps(content, separators=(",", ":")) + "\n")


def _fields(certificate: Certificate) -> dict[str, Any]:
    pairs = zip(certificate.exponents, certificate.multipliers, strict=True)
    layers = [_Layer(exponent=exponent, multipliers=each.tolist()) for exponent, each in pairs]
    return {"bound": certificate.bound, "layers": layers, "schedule": certificate.schedule}


def read_certificate(path: str | PathLike[str]) -> Certificate:
    """Open the certificate at `path`. That does not check it: `verify` does."""
    formats = dict.fromkeys((_FOR_CHAINS, _FOR_GRAPHS), _Stored)
    stored = read_document(Path(path), formats, "a Lipschitz certificate", _ADVICE)
    norms = None if stored.norms is None else tuple(map(_certificate, stored.norms))
    return replace(_certificate(stored), stated=stored.stated, norms=norms)


def _certificate(stored: _Proof) -> Certificate:
    multipliers = tuple(np.array(layer.multipliers) for layer in stored.layers)
    exponents = tuple(layer.exponent for layer in stored.layers)
    return Certificate(stored.bound, multipliers, exponents, schedule=stored.schedule)
