"""A router as bytes: safetensors, whose header holds the settings as JSON. There is no pickle and no query."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
from pydantic import Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from seatrial.core.checks import refuse_later
from seatrial.core.errors import InputError, clipped
from seatrial.core.record import Record
from seatrial.federated.routing.embedding import HASHING, OWN_VECTORS, PLAIN_POOLING
from seatrial.federated.routing.policy import Predictor
from seatrial.federated.routing.rounds import Contribution, RouterConfig, Trained

FORMAT, _WITHOUT_OVERLAP = "seatrial.router/2", "seatrial.router/1"
_ADVICE = "Give the router that `seatrial routing train` or `to_bytes` wrote."
_OWN_POOLING = "sentence-transformers:"
"""Marks an encoder that pools as its files say. In a stored router, a bare name has plain pooling."""
# Each array's axes: a number, or a letter that stands for one size throughout.
_COMMON = {"totals": "m5", "points": "w3", "probe": "p"}
_OVERLAP = {"regions": "gd", "region_records": "mg", "met": "mg"}
_AXES = {
    "ridge": {"mean": "d", "directions": "dr", "grams": "mkk", "moments": "m2k"}
    | {"quality_weights": "mk", "cost_weights": "mk"},
    "kmeans": {"centres": "kd", "cell_sums": "m3k", "cell_quality": "mk", "cell_cost": "mk"},
    "mlp": {"mean": "d", "directions": "di", "trunk": "ir", "trunk_bias": "r"} | {"shared_head": "2k", "heads": "m2k"},
}


class _Header(Record):
    settings: RouterConfig
    models: list[str] = Field(min_length=1)
    contributions: list[Contribution]


def packed(settings: dict[str, Any], trained: Trained) -> bytes:
    predictor, embedding = trained.predictor, _renamed(settings["embedding"], to_store=True)
    header = {
        "format": FORMAT if predictor.knows_overlap else _WITHOUT_OVERLAP,
        "settings": RouterConfig(**settings | {"embedding": embedding}).model_dump(),
        "models": predictor.models,
        "contributions": [asdict(each) for each in trained.contributions],
    }
    arrays = {**predictor.arrays, "points": trained.points, "probe": trained.probe}
    return save({key: np.ascontiguousarray(each) for key, each in arrays.items()}, {"seatrial": json.dumps(header)})


def unpacked(content: bytes, name: str) -> tuple[dict[str, Any], Trained]:
    try:
        metadata = json.loads(
            json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]["seatrial"]
        )
        version = str(metadata["format"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{name} is not a router, or is cut short.\n{_ADVICE}") from error
    if version not in (FORMAT, _WITHOUT_OVERLAP):
        refuse_later(version, name, FORMAT)
        raise InputError(f"{name} is not a router.\n{_ADVICE}")
    try:
        header, arrays = _Header.model_validate(metadata), load(content)
        _require_shapes(arrays, header, _OVERLAP if version == FORMAT else {})
    except (ValidationError, ValueError, KeyError, SafetensorError) as error:
        cause = clipped(" ".join(str(error).split()), 160)
        raise InputError(f"{name} is damaged or cut short ({cause}).\n{_ADVICE}") from error
    points, probe = arrays.pop("points"), arrays.pop("probe")
    predictor = Predictor(header.settings.kind, tuple(header.models), arrays)
    settings = header.settings.model_dump() | {"embedding": _renamed(header.settings.embedding, to_store=False)}
    return settings, Trained(predictor, points, probe, tuple(header.contributions))


def _renamed(embedding: str, *, to_store: bool) -> str:
    dropped, added = (PLAIN_POOLING, _OWN_POOLING) if to_store else (_OWN_POOLING, PLAIN_POOLING)
    if embedding in (HASHING, OWN_VECTORS) or embedding.startswith(dropped):
        return embedding.removeprefix(dropped)
    return added + embedding


def _require_shapes(arrays: dict[str, Any], header: _Header, more: dict[str, str]) -> None:
    sizes = {"m": len(header.models)} | {digit: int(digit) for digit in "235"}
    for key, axes in (_COMMON | more | _AXES[header.settings.kind]).items():
        shape = arrays[key].shape
        fits = len(shape) == len(axes) and all(
            sizes.setdefault(*pair) == pair[1] for pair in zip(axes, shape, strict=True)
        )
        if not (fits and np.isfinite(arrays[key]).all()):
            raise ValueError(f'"{key}" has the wrong shape, or is not finite')
    if not (
        sizes["w"] and sizes["k"] == sizes.get("r", max(sizes["k"], 1) - 1) + 1 and arrays["totals"][:, 0].min() > 0
    ):
        raise ValueError("its arrays do not fit together")
