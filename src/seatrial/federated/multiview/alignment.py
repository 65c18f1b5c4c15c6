"""The server's mathematics: from the views' graphs to a cluster for every row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.federated.multiview.anchors import Labels, agreement, best_order, crosstab, one_hot
from seatrial.federated.multiview.categories import FEWEST_FOR_SHAPE, CategoryMatch, match_categories
from seatrial.federated.multiview.contrast import paired_core
from seatrial.federated.multiview.fusion import attend_by_categories, attend_by_pairs, fuse
from seatrial.federated.multiview.pairs import borne_out, vouched_for
from seatrial.federated.multiview.view import View

TRUSTED = 0.5
_FAITHFUL = 0.93


@dataclass(frozen=True, slots=True)
class Placed:
    """What became of one view."""

    view: View
    labels: Labels
    aligned: NDArray[np.bool_]
    """For each row, whether its cluster can be trusted to mean what it does in the reference."""
    confidence: float | None
    """`None` if it has no pairs, and there are too few clusters for a shape."""
    basis: Literal["reference", "pairs", "shape"]
    fused: bool
    contrast: float | None
    """Its score in the contrastive test, if it has enough pairs to take it."""
    match: CategoryMatch | None

    @property
    def is_guess(self) -> bool:
        return self.basis != "reference" and (self.confidence or 0) < TRUSTED

    @property
    def whole_confidence(self) -> float | None:
        """For all of the view: it reaches `TRUSTED` only if no cluster is a guess."""
        if self.confidence is None or self.is_guess or self.aligned.all():
            return self.confidence
        return TRUSTED * self.confidence * float(self.aligned.mean())


@dataclass(frozen=True, slots=True)
class Clustering:
    views: dict[str, Placed]
    reference: str
    renaming: Labels
    """The cluster that each of the reference's own categories became."""
    fused: FloatArray
    """The joined embeddings, for the reference's rows."""

    @property
    def confidence(self) -> float | None:
        """The lowest view's."""
        figures = [placed.whole_confidence for placed in self.views.values() if placed.basis != "reference"]
        return None if None in figures else min(figure or 0.0 for figure in figures)


def align(views: Sequence[View], rng: np.random.Generator) -> Clustering:
    """Well-paired views meet in a shared space. Each of the rest is matched to the reference by its categories."""
    core, tests = paired_core(views, rng)
    reference, matches = _choose_reference(views, core, rng)
    attentions = attend_by_pairs(reference, [view for view in core if view is not reference], rng) if core else {}
    settled = {view.name: vouched_for(view, core) for view in core}
    confidences: dict[str, float | None] = {
        name: tests[name].confidence * float(rows.mean()) for name, rows in settled.items()
    }
    for view in [view for view in views if view.name in matches]:
        found = matches[view.name]
        has_no_shape = found.basis == "shape" and view.clusters < FEWEST_FOR_SHAPE
        confidences[view.name] = None if has_no_shape else found.confidence
        settled[view.name] = found.settled[view.best.labels]
        if found.confidence >= TRUSTED:
            attentions[view.name] = attend_by_categories(reference, view, found.order, rng)
    blind = ~settled[reference.name] if core else None
    leading, fused = fuse(reference, [view for view in views if view.name in attentions], attentions, blind, rng)

    if not core and agreement(leading, reference.best.labels, reference.clusters) < _FAITHFUL:
        # Attention by categories can refine them, but holds no evidence for overturning them.
        leading = reference.best.labels
    leading = _by_size(leading, reference.clusters)
    renaming = best_order(crosstab(reference.best.labels, leading, reference.clusters))
    members = one_hot(leading, reference.clusters)
    votes = {name: attention.backward @ members for name, attention in attentions.items()} | {reference.name: members}
    pooled = _pooled(views, votes)
    placed = {}
    for view in views:
        name, match, by_id = view.name, matches.get(view.name), pooled[view.objects]
        own = votes[name].argmax(axis=1) if name in votes else renaming[matches[name].order[view.best.labels]]
        labels = np.where(by_id.any(axis=1), by_id.argmax(axis=1), own)
        confidence = None if view is reference else confidences[name]
        if confidence and not (match and match.basis == "shape"):
            kept = settled[name] & borne_out(view, labels) & borne_out(view, view.best.labels)
            confidence, settled[name] = confidence * float(kept.sum() / max(settled[name].sum(), 1)), kept
        trusted = np.ones(len(view), bool) if view is reference else settled[name] & ((confidence or 0) >= TRUSTED)
        placed[name] = Placed(
            view,
            labels=labels,
            aligned=trusted | (np.isin(view.objects, reference.objects[reference.objects >= 0]) & (name in votes)),
            confidence=confidence,
            basis="reference" if view is reference else match.basis if match else "pairs",
            fused=name in votes,
            contrast=tests[name].score if name in tests else None,
            match=match,
        )
    return Clustering(placed, reference.name, renaming, fused)


def _choose_reference(
    views: Sequence[View], core: Sequence[View], rng: np.random.Generator
) -> tuple[View, dict[str, CategoryMatch]]:
    """The view with the clearest categories, and the matches to it of all views outside the core.

    If nothing matches it, it may be the odd one out, so the next clearest gets a turn.
    """
    ranked = sorted(core or views, key=lambda view: -view.best.quality)
    tried = []
    for reference in ranked[: 1 if core or len(views) == 2 else 2]:
        placed = {view.name for view in (reference, *core)}
        rest = track([view for view in views if view.name not in placed], "Matching views")
        tried.append((reference, {view.name: match_categories(view, reference, rng) for view in rest}))
        if any(match.confidence >= TRUSTED for match in tried[-1][1].values()):
            return tried[-1]
    return tried[0]


def _pooled(views: Sequence[View], votes: Mapping[str, FloatArray]) -> FloatArray:
    """Each object's votes from all the fused views that hold it. The last row, for "no object", is empty."""
    pooled = np.zeros((max(view.objects.max() for view in views) + 2, views[0].clusters), np.float32)
    for view in views:
        if view.name in votes:
            pooled[view.objects] += votes[view.name]
    pooled[-1] = 0
    return pooled


def _by_size(labels: Labels, clusters: int) -> Labels:
    """Number the clusters from the largest down."""
    return np.argsort(np.argsort(-np.bincount(labels, minlength=clusters), kind="stable"))[labels]
