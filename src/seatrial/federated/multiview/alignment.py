"""The server's mathematics: from the views' graphs to a cluster for every row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.progress import track
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.federation import Traffic
from seatrial.federated.multiview.anchors import Labels, agreement, best_order, crosstab, one_hot
from seatrial.federated.multiview.categories import FEWEST_FOR_SHAPE, CategoryMatch, match_categories
from seatrial.federated.multiview.fusion import attend_by_categories, attend_by_pairs, fuse
from seatrial.federated.multiview.pairs import borne_out, paired_core, vouched_for
from seatrial.federated.multiview.view import View

TRUSTED = 0.5
_FAITHFUL = 0.93


@dataclass(frozen=True, slots=True)
class AlignedView:
    """A view, with its rows' clusters and how surely they are aligned."""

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

    def caution(self, reference: str) -> str | None:
        """Why its alignment is a guess, if it is."""
        view, marked = self.view, int((~self.aligned).sum())
        start = f'The alignment of "{view.name}" with "{reference}" is a guess'
        outcome = f" {count(marked, 'row is', 'rows are')} marked as unaligned." if marked else ""
        if not self.is_guess:
            unpaired = "too few known pairs lie in them, as when one of the views lacks them"
            why = "another match fits as well" if self.basis == "shape" else unpaired
            return f"{start} for some clusters: {why}.{outcome}" if marked else None
        if self.confidence is None:
            return f"{start}: {view.clusters} clusters have too little shape to be matched without known pairs."
        if self.basis == "shape":
            why = "their clusters are arranged differently, or alike in several ways"
        elif self.fused:
            why = "the views often put a hidden pair in different clusters, or some clusters hold no pairs"
        elif self.contrast is not None:
            why = "its rows tell little about their stated partners, so it is noise or the pairing is wrong"
        else:
            why = f"{count(int((view.objects >= 0).sum()), 'known pair')} did not settle which cluster is which"
        return f"{start} (confidence {self.confidence:.2f}): {why}.{outcome}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Clustering(Reportable):
    """The clusters of all views, which were aligned to the one named `reference` with this `seed`."""

    views: dict[str, AlignedView]
    """By name: each row's cluster (`labels`), whether that means the same in the other views (`aligned`), and more."""
    reference: str
    renaming: Labels
    """The cluster that each of the reference's own categories became."""
    fused: FloatArray
    """The joined embeddings, for the reference's rows."""
    seed: int
    traffic: Traffic = field(default_factory=lambda: Traffic({}, {}))
    """The size of the messages."""

    @property
    def confidence(self) -> float | None:
        """The lowest view's."""
        figures = [each.whole_confidence for each in self.views.values() if each.basis != "reference"]
        return None if None in figures else min(figure or 0.0 for figure in figures)

    def report(self) -> Result:
        """The confidence, each row's cluster, and pictures of how the views agree."""
        from seatrial.federated.multiview.report import report

        return report(self)


def align(views: Sequence[View], seed: int) -> Clustering:
    """Well-paired views meet in a shared space. Each of the rest is matched to the reference by its categories."""
    rng = np.random.default_rng(seed)
    core, tests = paired_core(views, rng)
    reference, matches = _choose_reference(views, core, rng)
    attentions = attend_by_pairs(reference, [view for view in core if view is not reference], rng) if core else {}
    settled = {view.name: vouched_for(view, core) for view in core}
    confidences: dict[str, float | None] = {
        name: tests[name].confidence * float(rows.mean()) for name, rows in settled.items()
    }
    for view in [view for view in views if view.name in matches]:
        by_categories = matches[view.name]
        has_no_shape = by_categories.basis == "shape" and view.clusters < FEWEST_FOR_SHAPE
        confidences[view.name] = None if has_no_shape else by_categories.confidence
        settled[view.name] = by_categories.settled[view.best.labels]
        if by_categories.confidence >= TRUSTED:
            attentions[view.name] = attend_by_categories(reference, view, by_categories.order, rng)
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
    alignments = {}
    for view in views:
        name, match, by_id = view.name, matches.get(view.name), pooled[view.objects]
        own = votes[name].argmax(axis=1) if name in votes else renaming[matches[name].order[view.best.labels]]
        labels = np.where(by_id.any(axis=1), by_id.argmax(axis=1), own)
        confidence = None if view is reference else confidences[name]
        if confidence and not (match and match.basis == "shape"):
            kept = settled[name] & borne_out(view, labels) & borne_out(view, view.best.labels)
            confidence, settled[name] = confidence * float(kept.sum() / max(settled[name].sum(), 1)), kept
        trusted = np.ones(len(view), bool) if view is reference else settled[name] & ((confidence or 0) >= TRUSTED)
        alignments[name] = AlignedView(
            view,
            labels=labels,
            aligned=trusted | (np.isin(view.objects, reference.objects[reference.objects >= 0]) & (name in votes)),
            confidence=confidence,
            basis="reference" if view is reference else match.basis if match else "pairs",
            fused=name in votes,
            contrast=tests[name].score if name in tests else None,
            match=match,
        )
    return Clustering(alignments, reference.name, renaming, fused, seed)


def _choose_reference(
    views: Sequence[View], core: Sequence[View], rng: np.random.Generator
) -> tuple[View, dict[str, CategoryMatch]]:
    """The view with the clearest categories, and the matches to it of all views outside the core.

    If nothing matches it, it may be the odd one out, so the next clearest gets a turn.
    """
    ranked = sorted(core or views, key=lambda view: -view.best.quality)
    tried = []
    for reference in ranked[: 1 if core or len(views) == 2 else 2]:
        done = {view.name for view in (reference, *core)}
        rest = track([view for view in views if view.name not in done], "Matching views")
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
