"""The MLP router: one hidden layer on the queries' main directions; each model's head is a shared one plus its own."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from seatrial.federated.routing.embedding import Vectors, project
from seatrial.federated.routing.log import (
    LEAST_COST_SHARE,
    Floats,
    Indices,
    Log,
    cost_unit,
    model_means,
)

Weights = dict[str, NDArray[Any]]
HIDDEN = 64
RATES = {"trunk": 1e-2, "trunk_bias": 3e-3, "shared_head": 3e-3, "heads": 1.5e-3}
EPOCHS, _BATCH = 3, 64


def initial(width: int, models: int, rng: np.random.Generator) -> Weights:
    """The heads start at zero, which is the blind router. A head's last column is its bias."""
    return {
        "trunk": rng.normal(0, 0.3, (width, HIDDEN)).astype(np.float32),
        "trunk_bias": np.zeros(HIDDEN, np.float32),
        "shared_head": np.zeros((2, HIDDEN + 1), np.float32),
        "heads": np.zeros((models, 2, HIDDEN + 1), np.float32),
    }


def predict(arrays: Mapping[str, Any], vectors: Vectors) -> tuple[Floats, Floats]:
    quality, cost = model_means(arrays["totals"])
    hidden, heads = _hidden(arrays, vectors), arrays["heads"] + arrays["shared_head"]
    relative = np.maximum(1 + hidden @ heads[:, 1].T, LEAST_COST_SHARE)
    return expit(logit(quality) + hidden @ heads[:, 0].T), cost * relative


def loss_and_gradient(arrays: Mapping[str, Any], log: Log, model: Indices, rows: Indices) -> tuple[float, Weights]:
    """The summed cross-entropy of quality and Huber loss of relative cost. `model` is each record's head."""
    model, vectors = model[rows], log.vectors[log.query[rows]]
    quality, cost = (mean[model] for mean in model_means(arrays["totals"]))
    hidden, heads = _hidden(arrays, vectors), arrays["heads"][model] + arrays["shared_head"]
    outputs = np.einsum("nh,nth->nt", hidden, heads)
    logits = logit(quality) + outputs[:, 0]
    excess = (1 + outputs[:, 1] - log.cost[rows] / cost_unit(cost)) * (cost > 0)
    held = excess.clip(-1, 1)
    loss = np.logaddexp(0, logits) - log.quality[rows] * logits + held * (excess - held / 2)

    slopes = np.column_stack([expit(logits) - log.quality[rows], held]).astype(hidden.dtype)
    by_record = slopes[:, :, None] * hidden[:, None, :]
    membership = (np.arange(len(arrays["heads"]))[:, None] == model).astype(hidden.dtype)
    back = (np.einsum("nt,nth->nh", slopes, heads) * (hidden > 0))[:, :-1]
    return float(loss.sum()), {
        "trunk": project(arrays, vectors).T @ back,
        "trunk_bias": back.sum(axis=0),
        "shared_head": by_record.sum(axis=0),
        "heads": np.tensordot(membership, by_record, 1),
    }


def total_loss(arrays: Mapping[str, Any], log: Log, model: Indices, rows: Indices) -> float:
    return sum(loss_and_gradient(arrays, log, model, rows[at : at + 4096])[0] for at in range(0, len(rows), 4096))


def trained(
    arrays: Mapping[str, Any], log: Log, model: Indices, rows: Indices, parts: Sequence[str], rng: np.random.Generator
) -> Weights:
    """These parts after a few passes of a fresh Adam over the rows."""
    moved = {part: arrays[part].copy() for part in parts}
    current = {**arrays, **moved}
    first, second = ({part: np.zeros_like(moved[part]) for part in parts} for _ in range(2))
    # Even batches: Adam takes as long a step on a remainder of two records as on a full batch.
    passes = [np.array_split(rng.permutation(rows), -(-len(rows) // _BATCH)) for _ in range(EPOCHS)]
    for step, batch in enumerate(chain(*passes), 1):
        gradient = loss_and_gradient(current, log, model, batch)[1]
        for part in parts:
            first[part] += 0.1 * (gradient[part] - first[part])
            second[part] += 0.001 * (gradient[part] ** 2 - second[part])
            rate = RATES[part] * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            moved[part] -= rate * first[part] / (np.sqrt(second[part]) + 1e-6)
    return moved


def average(before: Weights, updates: Sequence[Weights], counts: Sequence[Floats]) -> Weights:
    """FedAvg by clients' sizes, but each model's head by their counts of that model. One that nobody has stays."""
    merged, sizes = dict(before), [each.sum() for each in counts]
    for part in updates[0].keys() - {"heads"}:
        merged[part] = np.average([update[part] for update in updates], 0, sizes).astype(before[part].dtype)
    shares = np.array(counts) / np.maximum(np.sum(counts, axis=0), 1)
    moves = np.array([update["heads"] - before["heads"] for update in updates])
    merged["heads"] = (before["heads"] + np.einsum("cm,cmth->mth", shares, moves)).astype(before["heads"].dtype)
    return merged


def _hidden(arrays: Mapping[str, Any], vectors: Vectors) -> NDArray[Any]:
    active = np.maximum(project(arrays, vectors) @ arrays["trunk"] + arrays["trunk_bias"], 0)
    return np.column_stack([active, np.ones(len(active), active.dtype)])
