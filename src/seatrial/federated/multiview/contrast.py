"""The contrastive test of paired views: on pairs hidden from the fit, does a view pick out its own partners?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from seatrial.core.arrays import FloatArray
from seatrial.federated.multiview.anchors import Labels, crosstab, k_means, nearest_centre, unit_rows
from seatrial.federated.multiview.pairs import agreement_beyond_chance, shared_profiles, well_paired
from seatrial.federated.multiview.view import View

_TEMPERATURE = 0.2
_BATCH = 256
_FOLDS = 3
_WEAK_SHARE = 0.1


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
