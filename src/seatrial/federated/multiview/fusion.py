"""Fusion: the views' rows, carried onto the reference's by attention, make one anchor graph and one set of clusters."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.federated.multiview.anchors import Labels, link, most_typical, one_hot, place_anchors, unit_rows
from seatrial.federated.multiview.attention import Attention, attend
from seatrial.federated.multiview.pairs import known_pairs, shared_profiles
from seatrial.federated.multiview.view import View

_PROFILE_STEPS = 3
_FUSED_NEIGHBOURS = 10
_TRIES = 3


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
