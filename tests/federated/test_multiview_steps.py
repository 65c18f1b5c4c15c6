from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from seatrial.federated.multiview.anchors import link, place_anchors, unit_rows
from seatrial.federated.multiview.categories import (
    correlations,
    local_optima,
    look_alike,
    signatures,
    swap_gains,
)
from seatrial.federated.multiview.fusion import KEYS, attend, top_keys
from seatrial.federated.multiview.pairs import common_rows, info_nce_score, number_objects
from seatrial.federated.multiview.view import path_distances

SEEDS = st.integers(0, 2**16)
NO_PAIRS = (np.empty(0, int), np.empty(0, int))


def shape(rng, count):
    points = rng.normal(size=(count, 4))
    return cdist(points, points)


@given(SEEDS)
def test_a_row_weighs_its_five_nearest_anchors_by_their_lead_on_the_sixth(seed):
    rng = np.random.default_rng(seed)
    rows, anchors = rng.normal(size=(30, 3)), rng.normal(size=(20, 3))
    squares = cdist(rows, anchors, "sqeuclidean")
    leads = np.maximum(np.sort(squares)[:, 5:6] - squares, 0)
    expected = leads / leads.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(link(rows, anchors, 2).matrix.toarray(), expected, atol=1e-6)


def test_the_spectrum_is_that_of_a_dense_decomposition():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 4))
    graph = link(rows, place_anchors(rows, 3, rng), 3)
    dense = graph.matrix.toarray()
    left, singular, _ = np.linalg.svd(dense / np.sqrt(dense.sum(axis=0)), full_matrices=False)
    values, vectors = graph.spectrum(6)
    np.testing.assert_allclose(values, singular[1:7] ** 2, atol=1e-6)
    assert subspace_angles(vectors, left[:, 1:7]).max() < 1e-4  # The weights travel as float32.


def test_paths_follow_a_curve_and_there_are_none_between_islands():
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 1.8 * np.pi, 600)
    arc, labels = np.column_stack([np.cos(angles), np.sin(angles)]), np.arange(600) // 150
    paths = path_distances(link(arc, place_anchors(arc, 4, rng), 4), labels, 4)
    assert paths[0] / paths[0, 1] == pytest.approx([0, 1, 2, 3], abs=0.35)
    islands = rng.normal(size=(600, 2)) + 100 * labels[:, None]
    assert path_distances(link(islands, place_anchors(islands, 4, rng), 4), labels, 4) is None


@settings(max_examples=15)
@given(SEEDS, st.integers(4, 7))
def test_the_swap_search_finds_what_brute_force_finds(seed, count):
    rng = np.random.default_rng(seed)
    own, other, upper = shape(rng, count), shape(rng, count), np.triu_indices(count, 1)
    orders = np.array(list(permutations(range(count))))
    reordered = other[orders[:, upper[0]], orders[:, upper[1]]]
    best = 1 - cdist(own[upper][None], reordered, "correlation").min()
    own, other = signatures(own), signatures(other)
    assert correlations(own, other, local_optima(own, other, rng)).max() == pytest.approx(best)


@given(SEEDS)
def test_a_swaps_gain_is_the_change_in_correlation(seed):
    rng = np.random.default_rng(seed)
    own, other, order = signatures(shape(rng, 6)), signatures(shape(rng, 6)), rng.permutation(6)
    before, after = correlations(own, other, np.array([order, order[[0, 4, 2, 3, 1, 5]]]))
    assert swap_gains(own, other, order[None])[0, 1, 4] == pytest.approx(after - before)


def test_a_look_alike_has_the_same_extents_and_another_arrangement():
    rng = np.random.default_rng(0)
    own, centring = shape(rng, 8), np.eye(8) - 1 / 8
    other = look_alike(own, rng)
    extents = [np.linalg.eigvalsh(centring @ each**2 @ centring) for each in (own, other)]
    np.testing.assert_allclose(*extents, atol=1e-8)
    assert not np.allclose(np.sort(own, axis=None), np.sort(other, axis=None), atol=0.05)


def test_few_keys_are_searched_exactly_and_many_nearly_so():
    rng = np.random.default_rng(0)
    queries, keys = (unit_rows(rng.normal(size=(count, 3))).astype(np.float32) for count in (200, 8000))
    for held, least in ((keys[:500], 1), (keys, 0.8)):
        exact = np.argsort(-queries @ held.T)[:, :KEYS]
        found = top_keys(queries, held, rng)[0]
        assert np.mean([np.isin(own, best).mean() for own, best in zip(found, exact, strict=True)]) >= least


def test_attention_among_few_rows_is_the_dense_sinkhorn_plan():
    rng = np.random.default_rng(0)
    first, second = (unit_rows(rng.normal(size=(count, 3)) + 2).astype(np.float32) for count in (12, 20))
    plan = softmax(first @ second.T / 0.15)
    for _ in range(200):
        plan /= plan.sum(axis=0)
        plan /= plan.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(attend(first, second, NO_PAIRS, rng).forward.toarray(), plan, atol=2e-3)


def test_every_row_attends_and_known_pairs_only_to_each_other():
    rng = np.random.default_rng(0)
    first, second = (unit_rows(rng.normal(size=(count, 5))).astype(np.float32) for count in (90, 300))
    attention = attend(first, second, (np.array([3]), np.array([7])), rng)
    for matrix in (attention.forward, attention.backward):
        np.testing.assert_allclose(matrix.sum(axis=1), 1, atol=1e-5)
    assert attention.forward[3, 7] == attention.backward[7, 3] == 1


def test_the_contrastive_score_is_info_nce_over_its_value_for_noise():
    own, partners = map(unit_rows, np.random.default_rng(0).normal(size=(2, 50, 4)))
    loss = -np.diag(log_softmax(own @ partners.T / 0.2, axis=1)).mean()
    assert info_nce_score(own, partners) == pytest.approx(1 - loss / np.log(50))
    assert info_nce_score(own, partners) < 0 < info_nce_score(own, own)


@given(*[st.lists(st.integers(0, 9), min_size=1, unique=True)] * 2)
def test_rows_are_paired_by_equal_ids_and_never_by_a_missing_one(first, second):
    objects = number_objects([np.array(own, np.uint64) for own in (first, second)])
    expected = [(row, second.index(own)) for row, own in enumerate(first) if own and own in second]
    assert list(zip(*common_rows(*objects), strict=True)) == expected
