"""Known pairs: the rows that views share, the space in which those rows coincide, and the test of that space."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.sparse.csgraph import connected_components
from scipy.special import bdtr, logsumexp

from seatrial.core.arrays import FloatArray
from seatrial.core.intervals import share_interval
from seatrial.federated.multiview.anchors import Labels, crosstab, k_means, nearest_centre, unit_rows
from seatrial.federated.multiview.view import NO_ID, View

_RIDGE = 0.4
_DIMENSIONS = 20
_PAIRS_PER_CLUSTER = 6
_FEWEST_PAIRS = 40
_SCARCE_SHARE, _SCARCE_CHANCE = 0.5, 1e-3
_TEMPERATURE = 0.2
_BATCH = 256
_FOLDS = 3
_WEAK_SHARE = 0.1


def number_objects(tokens: Sequence[NDArray[np.uint64]]) -> list[Labels]:
    """For each view's rows, a number for each id that several views hold, and -1 for the rest."""
    ids, first, inverse, counts = np.unique(
        np.concatenate(tokens), return_index=True, return_inverse=True, return_counts=True
    )
    # Numbered as they are met, so that the key of the hashes changes nothing.
    shared = np.flatnonzero((counts > 1) & (ids != NO_ID))
    numbers = np.full(len(ids), -1)
    numbers[shared[np.argsort(first[shared])]] = np.arange(len(shared))
    return np.split(numbers[inverse], np.cumsum([len(each) for each in tokens])[:-1])


def known_pairs(first: View, second: View) -> tuple[Labels, Labels]:
    return common_rows(first.objects, second.objects)


def common_rows(first: Labels, second: Labels) -> tuple[Labels, Labels]:
    """The rows of the objects that both hold."""
    row_of = np.full(max(first.max(), second.max()) + 2, -1)
    row_of[second] = np.arange(len(second))
    rows = np.flatnonzero((first >= 0) & (row_of[first] >= 0))
    return rows, row_of[first[rows]]


def well_paired(objects: Sequence[Labels], clusters: int) -> list[int]:
    """The largest group of views that enough pairs join, directly or through others, to fit a shared space."""
    enough = max(_FEWEST_PAIRS, _PAIRS_PER_CLUSTER * clusters)
    joined = [[len(common_rows(first, second)[0]) >= enough for second in objects] for first in objects]
    groups = connected_components(np.array(joined), directed=False)[1]
    members = np.flatnonzero(groups == np.bincount(groups).argmax()).tolist()
    return members if len(members) > 1 else []


def shared_profiles(views: Sequence[View], usable: NDArray[np.bool_]) -> list[FloatArray]:
    """Every row's place in one space, by generalised CCA on the `usable` objects. Views may overlap in any pattern."""
    edges = np.cumsum([0, *(view.embedding.shape[1] for view in views)])
    blocks = [slice(start, end) for start, end in pairwise(edges)]
    between, within = np.zeros((edges[-1], edges[-1])), np.zeros((edges[-1], edges[-1]))
    for first, second in combinations(range(len(views)), 2):
        own_rows, other_rows = known_pairs(views[first], views[second])
        if (kept := usable[views[first].objects[own_rows]]).any():
            own, other = views[first].embedding[own_rows[kept]], views[second].embedding[other_rows[kept]]
            own, other = own - own.mean(axis=0), other - other.mean(axis=0)
            between[blocks[first], blocks[second]] = own.T @ other
            within[blocks[first], blocks[first]] += own.T @ own
            within[blocks[second], blocks[second]] += other.T @ other
    for block in blocks:
        own = within[block, block]
        own += (_RIDGE * np.trace(own) / len(own) + 1e-9) * np.eye(len(own))
    count = min(max(_DIMENSIONS, views[0].clusters), edges[-1] // 2)
    values, vectors = linalg.eigh(between + between.T, within, subset_by_index=(edges[-1] - count, edges[-1] - 1))
    heads = (vectors * np.sqrt(np.maximum(values, 1e-3))).astype(np.float32)
    return [
        unit_rows((view.embedding - view.embedding.mean(axis=0)) @ heads[block])
        for view, block in zip(views, blocks, strict=True)
    ]


def vouched_for(view: View, partners: Sequence[View]) -> NDArray[np.bool_]:
    """The rows whose category holds two known pairs. Pairs of some kinds say nothing of the other kinds."""
    paired = np.unique(np.concatenate([known_pairs(view, other)[0] for other in partners if other is not view]))
    return (np.bincount(view.best.labels[paired], minlength=view.clusters) >= 2)[view.best.labels]


def borne_out(view: View, labels: Labels) -> NDArray[np.bool_]:
    """The rows that are paired, or whose cluster holds its share of the view's pairs.

    Balanced attention deals unpaired rows also to clusters that the view lacks, and finds a cluster even for a kind
    that the other views lack. Either leaves a group of rows with few pairs.
    """
    paired = view.objects >= 0
    rows, pairs = (np.bincount(each, minlength=view.clusters) for each in (labels, labels[paired]))
    scarce = (pairs < _SCARCE_SHARE * paired.mean() * rows) & (bdtr(pairs, rows, paired.mean()) < _SCARCE_CHANCE)
    return paired | ~scarce[labels]


def agreement_beyond_chance(agreeing: int, pairs: int, chance: float) -> float:
    """Cohen's kappa, at the low end of the agreement's 95% interval, so that a few lucky pairs prove little."""
    if not pairs or chance >= 1:
        return 0.0
    return max(0.0, float((share_interval(agreeing, pairs).low - chance) / (1 - chance)))


@dataclass(frozen=True, slots=True)
class Contrast:
    score: float
    """1 - InfoNCE loss / log(batch) against the other views: 0 or less for a view that tells nothing."""
    confidence: float
    """How far beyond chance the view alone puts a hidden object in the cluster that the others put it in."""


def paired_core(views: Sequence[View], rng: np.random.Generator) -> tuple[list[View], dict[str, Contrast]]:
    """The well-paired views that pass the contrastive test, and the verdict on all that took it."""
    verdicts: dict[str, Contrast] = {}
    while group := [views[at] for at in well_paired([view.objects for view in views], views[0].clusters)]:
        verdicts |= {view.name: verdict for view, verdict in zip(group, contrast(group, rng), strict=True)}
        floor = _WEAK_SHARE * max(verdicts[view.name].score for view in group)
        views = [view for view in group if verdicts[view.name].score > max(floor, 0)]
        if len(views) == len(group):
            return group, verdicts
        if len(views) < 2:
            break
    return [], verdicts


def contrast(views: Sequence[View], rng: np.random.Generator) -> list[Contrast]:
    """On pairs hidden from the fit, does each view pick out its own partners?"""
    clusters = views[0].clusters
    fold_of = rng.permutation(max(view.objects.max() for view in views) + 1) % _FOLDS
    holders = np.bincount(np.concatenate([view.objects[view.objects >= 0] for view in views]))
    scores: list[list[float]] = [[] for _ in views]
    hits, chances, trials = np.zeros((3, len(views)))
    for fold in range(_FOLDS):
        profiles = shared_profiles(views, fold_of != fold)
        totals = np.zeros((len(fold_of), profiles[0].shape[1]), np.float32)
        for view, profile in zip(views, profiles, strict=True):
            totals[view.objects[view.objects >= 0]] += profile[view.objects >= 0]
        centres = k_means(unit_rows(totals[(fold_of != fold) & (holders > 1)]), clusters, rng, n_init=3)
        for index, (view, profile) in enumerate(zip(views, profiles, strict=True)):
            hidden: Labels = np.flatnonzero(
                (view.objects >= 0) & (fold_of[view.objects] == fold) & (holders[view.objects] > 1)
            )
            if len(hidden) < 2:
                continue
            hidden = rng.permutation(hidden)
            own, others = profile[hidden], unit_rows(totals[view.objects[hidden]] - profile[hidden])
            scores[index].append(info_nce_score(own[:_BATCH], others[:_BATCH]))
            counts = crosstab(nearest_centre(own, centres), nearest_centre(others, centres), clusters)
            hits[index] += np.trace(counts)
            chances[index] += counts.sum(axis=0) @ counts.sum(axis=1) / len(hidden)
            trials[index] += len(hidden)
    return [
        Contrast(float(np.mean(own or [0])), agreement_beyond_chance(int(hit), int(tried), chance / max(tried, 1)))
        for own, hit, chance, tried in zip(scores, hits, chances, trials, strict=True)
    ]


def info_nce_score(own: FloatArray, partners: FloatArray) -> float:
    logits = own @ partners.T / _TEMPERATURE
    return float(1 - np.mean(logsumexp(logits, axis=1) - np.diag(logits)) / np.log(len(own)))
