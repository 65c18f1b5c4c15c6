"""Fusion: each row attends to the most similar rows of another view, which carries all views onto the reference's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.federated.multiview.anchors import Labels, link, most_typical, one_hot, place_anchors, unit_rows
from seatrial.federated.multiview.pairs import known_pairs, shared_profiles
from seatrial.federated.multiview.view import View

KEYS = 24
_TEMPERATURE = 0.15
_PASSES = 10
_EXACT_KEYS = 2048
_LEAF_KEYS = 512
_BLOCK = 2048
_PROFILE_STEPS = 3
_FUSED_NEIGHBOURS = 10
_TRIES = 3


@dataclass(frozen=True, slots=True)
class Attention:
    """Two sparse matrices whose rows sum to 1."""

    forward: sparse.csr_array
    """From the reference's rows to the view's."""
    backward: sparse.csr_array


def attend(reference: FloatArray, own: FloatArray, pairs: tuple[Labels, Labels], rng: np.random.Generator) -> Attention:
    """Softmax of the cosine of unit profiles, balanced by Sinkhorn passes. Known `pairs` attend only to each other."""
    reference_rows, own_rows = pairs
    if len(reference_rows) == len(reference) == len(own):
        kernel = sparse.csr_array((len(reference), len(own)), dtype=np.float32)
    else:
        # Both directions, so that no row on either side is left without a partner.
        kernel = _kernel(reference, own, rng).maximum(_kernel(own, reference, rng).T).tocsr()
        kernel = _balanced(kernel)
    return Attention(_pinned(kernel, reference_rows, own_rows), _pinned(kernel.T.tocsr(), own_rows, reference_rows))


def top_keys(queries: FloatArray, keys: FloatArray, rng: np.random.Generator) -> tuple[Labels, FloatArray]:
    """Each query's keys of highest cosine, and those cosines: exact among few keys, else within one cell of a tree."""
    count = min(KEYS, len(keys))
    indices, cosines = np.empty((len(queries), count), np.int32), np.empty((len(queries), count), np.float32)
    for asking, held in _cells(queries, keys, rng):
        cell = keys[held].T
        for start in range(0, len(asking), _BLOCK):
            rows = asking[start : start + _BLOCK]
            scores = queries[rows] @ cell
            best = np.argpartition(scores, -count, axis=1)[:, -count:]
            indices[rows], cosines[rows] = held[best], np.take_along_axis(scores, best, axis=1)
    return indices, cosines


def _cells(queries: FloatArray, keys: FloatArray, rng: np.random.Generator) -> Iterator[tuple[Labels, Labels]]:
    """Halve the keys along their widest direction until few are left, and send each query down with its side."""
    most = _EXACT_KEYS if len(keys) <= _EXACT_KEYS else _LEAF_KEYS
    pending: list[tuple[Labels, Labels]] = [(np.arange(len(queries)), rng.permutation(len(keys)))]
    while pending:
        asking, held = pending.pop()
        if len(held) <= most or len(asking) == 0:
            yield asking, held
            continue
        sample = keys[held[rng.integers(len(held), size=256)]]
        sample = sample - sample.mean(axis=0)
        direction = np.linalg.eigh(sample.T @ sample)[1][:, -1]
        # The jitter shares out rows with one and the same profile, which clusters far apart are full of.
        heights, asked = (
            points[rows] @ direction + 1e-5 * rng.standard_normal(len(rows))
            for points, rows in ((keys, held), (queries, asking))
        )
        half = len(held) // 2
        order = np.argpartition(heights, half)
        high = asked >= heights[order[half]]
        pending += [(asking[~high], held[order[:half]]), (asking[high], held[order[half:]])]


def _kernel(queries: FloatArray, keys: FloatArray, rng: np.random.Generator) -> sparse.csr_array:
    indices, cosines = top_keys(queries, keys, rng)
    starts = np.arange(len(queries) + 1, dtype=np.int32) * indices.shape[1]
    weights = np.exp((cosines.ravel() - 1) / np.float32(_TEMPERATURE))
    return sparse.csr_array((weights, indices.ravel(), starts), shape=(len(queries), len(keys)))


def _balanced(kernel: sparse.csr_array) -> sparse.csr_array:
    """Keeps a few central rows from taking all the attention."""
    kernel = kernel.astype(np.float64)
    rows, columns = np.ones(kernel.shape[0]), np.ones(kernel.shape[1])
    for _ in range(_PASSES):
        rows = 1 / (len(rows) * (kernel @ columns))
        columns = 1 / (len(columns) * (kernel.T @ rows))
    kernel.data *= np.repeat(rows, np.diff(kernel.indptr)) * columns[kernel.indices]
    return kernel


def _pinned(kernel: sparse.csr_array, rows: Labels, partners: Labels) -> sparse.csr_array:
    shares = 1 / np.maximum(kernel.sum(axis=1, dtype=np.float64), 1e-300)
    shares[rows] = 0
    known = sparse.csr_array((np.ones(len(rows)), (rows, partners)), shape=kernel.shape)
    return (sparse.diags_array(shares) @ kernel + known).astype(np.float32)


def attend_by_pairs(reference: View, others: Sequence[View], rng: np.random.Generator) -> dict[str, Attention]:
    views = [reference, *others]
    everything = np.ones(max(view.objects.max() for view in views) + 1, dtype=bool)
    leading, *profiles = shared_profiles(views, everything)
    pairs = [known_pairs(reference, view) for view in others]
    # A reference row asks with all that is known of its object.
    query = leading.copy()
    for (reference_rows, own_rows), profile in zip(pairs, profiles, strict=True):
        query[reference_rows] += profile[own_rows]
    query = unit_rows(query)
    return {
        view.name: attend(query, profiles[index], pairs[index], rng)
        for index, view in enumerate(track(others, "Aligning rows"))
    }


def attend_by_categories(reference: View, view: View, order: Labels, rng: np.random.Generator) -> Attention:
    leading, own = _profile(reference, reference.best.labels), _profile(view, order[view.best.labels])
    return attend(leading, own, known_pairs(reference, view), rng)


def fuse(
    reference: View,
    others: Sequence[View],
    attentions: Mapping[str, Attention],
    blind: NDArray[np.bool_] | None,
    rng: np.random.Generator,
) -> tuple[Labels, FloatArray]:
    """The clusters of the reference's rows, and the joined embeddings in which they were found.

    The `blind` rows are of kinds that no pair vouches for, so what they attend to is left out.
    """
    if not others:
        return reference.best.labels, reference.embedding
    # A mean of several rows is shorter than one, which would set paired and unpaired rows apart.
    carried = [unit_rows(attentions[view.name].forward @ view.embedding) for view in others]
    joined = np.hstack([reference.embedding, *carried])
    if blind is not None:
        joined[blind, reference.embedding.shape[1] :] = 0
    clusters, tries = reference.clusters, []
    for _ in track(range(_TRIES), "Fusing"):
        anchors = place_anchors(joined, clusters, rng)
        if len(anchors) < clusters:
            return reference.best.labels, joined
        tries.append(link(joined, anchors, clusters, _FUSED_NEIGHBOURS).categories(clusters, rng)[0])
    return tries[most_typical(tries, clusters)], joined


def _profile(view: View, labels: Labels) -> FloatArray:
    """How much of each category lies around a row. Roots of shares make unit rows."""
    around = view.best.graph.diffuse(one_hot(labels, view.clusters), _PROFILE_STEPS)
    return unit_rows(np.sqrt(around)).astype(np.float32)
