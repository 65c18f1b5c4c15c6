import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group, special_ortho_group
from sklearn.datasets import load_digits

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.data.procrustes import align
from seatrial.datasets import make_seashell_scan

pytestmark = pytest.mark.filterwarnings("error")


def cloud(n, d, exponent=1.0, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)) * np.arange(1, d + 1) ** (-exponent / 2)


def planted(x, noise=0.0, seed=1, rotation=None):
    """A turned, shifted, shuffled and noisy copy, each row's place in it, and the turn."""
    random = np.random.default_rng(seed)
    rotation = ortho_group.rvs(x.shape[1], random_state=random) if rotation is None else rotation
    places, y = random.permutation(len(x)), np.empty_like(x)
    y[places] = x @ rotation + 3 + noise * np.sqrt(x.var(axis=0).mean()) * random.normal(size=x.shape)
    return y, places, rotation


def with_clutter(points, seed):
    spread = 5 * np.sqrt(points.var(axis=0).mean())
    clutter = np.random.default_rng(seed).normal(size=(len(points) // 10, points.shape[1]))
    return np.vstack([points, points.mean(axis=0) + spread * clutter])


def quietly(*clouds, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SeatrialWarning)
        return align(*clouds, **options)


def torus():
    u, v = (grid.ravel() for grid in np.meshgrid(np.arange(36) * np.pi / 18, np.arange(12) * np.pi / 6))
    return np.column_stack([(1 + 0.3 * np.cos(v)) * np.cos(u), (1 + 0.3 * np.cos(v)) * np.sin(u), 0.3 * np.sin(v)])


@pytest.mark.parametrize("d", [1, 2, 3, 4, 5, 12, 70, 200])
def test_without_noise_the_planted_matching_and_map_come_back(d):
    x = cloud(300, d)
    y, places, rotation = planted(x, rotation=-np.eye(1) if d == 1 else None)
    fit = align(x, y)
    assert fit.trusted
    assert fit.rms_residual < 1e-8
    np.testing.assert_array_equal(fit.matching, places)
    np.testing.assert_allclose(fit.transform.rotation, rotation, atol=1e-8)
    new = cloud(5, d, seed=9)
    np.testing.assert_allclose(fit.transform(new), new @ rotation + 3, atol=1e-8)
    np.testing.assert_allclose(fit.transform.inverse()(new @ rotation + 3), new, atol=1e-8)


@pytest.mark.parametrize(("d", "exponent", "noise"), [(50, 1, 0.8), (50, 0, 0.3), (10, 1, 0.3), (3, 1, 0.03)])
def test_noisy_rows_are_matched_as_well_as_by_an_oracle_that_knows_the_map(d, exponent, noise):
    x = cloud(500, d, exponent)
    y, places, rotation = planted(x, noise)
    oracle = linear_sum_assignment(cdist(x @ rotation + 3, y, "sqeuclidean"))[1]
    fit = align(x, y)
    assert fit.trusted
    assert (fit.matching == places).mean() >= (oracle == places).mean() - 0.01


def test_whitened_clouds_which_have_no_axes_are_matched_by_landmarks():
    x = np.linalg.svd(cloud(400, 40) - cloud(400, 40).mean(axis=0), full_matrices=False).U
    y, places, _ = planted(x, 0.2)
    np.testing.assert_array_equal(align(x, y).matching, places)


@pytest.mark.parametrize("d", [3, 30])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_random_half_finds_its_rows_whichever_cloud_comes_first(d, swapped):
    x = cloud(800, d)
    y, places, rotation = planted(x, 0.003 * d)
    if swapped:
        fit = align(y, x[:400])
        np.testing.assert_array_equal(fit.matching[places], np.r_[np.arange(400), [-1] * 400])
        np.testing.assert_array_equal(np.isnan(fit.distances), fit.matching < 0)
    else:
        fit = align(x[:400], y)
        np.testing.assert_array_equal(fit.matching, places[:400])
    np.testing.assert_allclose(fit.transform.rotation, rotation.T if swapped else rotation, atol=0.02)


@pytest.mark.parametrize("d", [3, 10, 50])
@pytest.mark.parametrize("sides", ["y", "both"])
def test_a_tenth_of_far_clutter_does_not_break_the_match(d, sides):
    x = cloud(500, d)
    y, places, _ = planted(x, 0.004 * d)
    fit = quietly(with_clutter(x, 5) if sides == "both" else x, with_clutter(y, 6))
    assert fit.trusted
    assert (fit.matching[:500] == places).mean() >= 0.99
    np.testing.assert_array_equal(fit.outliers, np.arange(len(fit.outliers)) >= 500)


def test_a_weak_axis_that_clutter_turned_the_wrong_way_round_is_turned_back():
    x, random = cloud(2000, 10), np.random.default_rng(1)
    rotation, places, y = ortho_group.rvs(10, random_state=random), random.permutation(2000), np.empty_like(x)
    y[places] = x @ rotation + 0.2 * np.sqrt(x.var(axis=0).mean()) * random.normal(size=x.shape)
    random.permutation(2000)  # With these draws the first map pairs 77% of the rows, and stands out.
    assert (align(x, with_clutter(y, random)).matching == places).mean() >= 0.999


def test_a_sentinel_value_in_one_row_is_an_outlier_and_spoils_nothing():
    x = cloud(300, 12)
    y, places, rotation = planted(x, 0.05)
    y[places[7], 2] = -1e9
    with pytest.warns(SeatrialWarning, match="In 1 of 300 pairs"):
        fit = align(x, y)
    assert np.flatnonzero(fit.outliers).tolist() == [7]
    np.testing.assert_array_equal(fit.matching, places)
    np.testing.assert_allclose(fit.transform.rotation, rotation, atol=0.02)


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("rows", [200, 400])
def test_scale_is_fitted_only_when_asked_for(d, rows):
    x = cloud(400, d)
    y, places, _ = planted(x, 0.01)
    y = 25.4 * y[places[:rows]]
    fit = align(x, y, scale=True)
    assert fit.transform.scale == pytest.approx(25.4, rel=2e-3)
    np.testing.assert_array_equal(fit.matching[:rows], np.arange(rows))
    distances = cdist(fit.transform(x), y)  # The smaller cloud's rows choose among those of the larger.
    runners_up = np.sort(distances if rows == 400 else distances.T, axis=1)[:, 1]
    np.testing.assert_allclose(fit.runner_up[:rows], runners_up, rtol=1e-2)


def test_other_units_are_named_as_the_likely_cause():
    x = cloud(120, 3)
    with pytest.warns(SeatrialWarning, match=r"25\.4 times as wide"):
        fit = align(x, 25.4 * x)
    assert fit.transform.scale == 1


@pytest.mark.slow
def test_other_units_are_not_taken_for_too_few_rows():
    x = cloud(300, 100, exponent=0.5)
    y, places, _ = planted(x, 0.7)
    pairs = np.column_stack([np.arange(120), places[:120]])
    with pytest.warns(SeatrialWarning, match="other units"):
        fit = align(x, 0.3 * y, pairs=pairs)
    assert fit.doubt == "unclear"
    np.testing.assert_array_equal(fit.matching, places)
    assert align(x, 0.3 * y, pairs=pairs, scale=True).trusted


def test_clouds_of_one_point_a_column_are_matched_when_that_is_stated():
    y, places, _ = planted(cloud(60, 3))
    np.testing.assert_array_equal(align(cloud(60, 3).T, y.T, point_per="column").matching, places)


@pytest.mark.parametrize("d", [2, 3, 8])
@pytest.mark.parametrize("seed", range(3))
def test_without_reflection_a_turn_is_found_and_a_mirror_is_never_returned(d, seed):
    x, turn = cloud(110, d, seed=seed), special_ortho_group.rvs(d, random_state=seed)
    y, places, _ = planted(x, 0.002, rotation=turn)
    np.testing.assert_array_equal(align(x, y, reflection=False).matching, places)
    mirrored = quietly(x, y * np.r_[-1, np.ones(d - 1)], reflection=False)
    assert np.linalg.det(mirrored.transform.rotation) == pytest.approx(1)
    assert mirrored.rms_residual > 0.05


def test_a_flat_cloud_in_space_is_mirrored_by_a_turn():
    x = np.pad(cloud(100, 2), ((0, 0), (0, 1)))
    fit = align(x, x * [-1, 1, 1], reflection=False)
    np.testing.assert_allclose(fit.transform.rotation, np.diag([-1, 1, -1]), atol=1e-9)


@pytest.mark.parametrize("x", [load_digits().data[:300], cloud(40, 150)], ids=["constant columns", "few rows"])
def test_clouds_that_leave_dimensions_empty_are_matched_and_the_map_is_called_arbitrary_there(x):
    y, places, _ = planted(x, 0.05)
    with pytest.warns(SeatrialWarning, match="the map is arbitrary"):
        fit = align(x, y)
    assert fit.trusted
    np.testing.assert_array_equal(fit.matching, places)


def mirror_images(d):
    half = cloud(150, d)
    return np.vstack([half, half * np.where(np.arange(d) < d - 2, 1, -1)])


def five_arms():
    arm = cloud(60, 2) @ [1, 1j] + 2
    points = (arm[:, None] * np.exp(2j * np.pi * np.arange(5) / 5)).ravel()
    return np.column_stack([points.real, points.imag])


SYMMETRIC = {
    "torus": torus(),
    "five arms": five_arms(),
    "hypercube": np.array(list(itertools.product([0.0, 1.0], repeat=7))),
    "mirrored weak axes": mirror_images(30),
}


@pytest.mark.parametrize("shape", SYMMETRIC)
@pytest.mark.parametrize("noise", [0, 0.005])
def test_a_symmetric_shape_gets_the_planted_residual_and_a_warning(shape, noise):
    x = SYMMETRIC[shape]
    y, places, rotation = planted(x, noise)
    with pytest.warns(SeatrialWarning, match="symmetric"):
        fit = align(x, y)
    assert fit.doubt == "symmetric"
    assert fit.rms_residual <= 1.1 * np.sqrt(((x @ rotation + 3 - y[places]) ** 2).sum(axis=1).mean()) + 1e-9


@pytest.mark.parametrize(("shape", "noise"), [("five arms", 0.02), ("hypercube", 0.005), ("hypercube", 0.02)])
def test_a_symmetric_shape_is_not_trusted_whichever_map_is_found_first(shape, noise):
    x = SYMMETRIC[shape]
    with pytest.warns(SeatrialWarning, match="symmetric"):
        assert not any(align(x, planted(x, noise, seed)[0]).trusted for seed in range(20))


def grid(*sides):
    return np.array(list(itertools.product(*map(range, sides))), float)


def crop_and_whole(whole, share, seed, noise=0.02):
    """The rows on one side of a plane, a turned and noisy copy of all rows, and each cropped row's place in it."""
    y, places, _ = planted(whole, noise / np.sqrt(whole.var(axis=0).mean()), seed)
    rows = np.argsort(whole @ np.random.default_rng(seed).normal(size=whole.shape[1]))[: int(share * len(whole))]
    return whole[rows], y, places[rows]


@pytest.mark.parametrize(("sides", "seed"), [((30, 20), 8), ((30, 20), 2), ((12, 9, 7), 4), ((4, 3, 3, 2, 2), 0)])
def test_a_crop_of_a_grid_gets_the_planted_residual_and_is_not_trusted(sides, seed):
    x, y, _ = crop_and_whole(grid(*sides), 0.5, seed)
    fit = quietly(x, y)
    assert fit.doubt == "symmetric"
    assert fit.rms_residual == pytest.approx(0.02 * np.sqrt(len(sides)), rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_a_crop_of_a_grid_with_empty_sites_fits_in_one_place_and_is_trusted_there(seed):
    whole = grid(18, 14)
    x, y, places = crop_and_whole(whole[np.random.default_rng(seed).random(len(whole)) < 0.9], 0.5, seed)
    fit = align(x, y)
    assert fit.trusted
    np.testing.assert_array_equal(fit.matching, places)


def test_two_crops_of_a_lattice_of_which_one_fits_into_the_other_by_chance_need_known_pairs():
    sites = grid(16, 12)
    whole, height = sites @ [[1, 0.1], [0.3, 1.2]], sites @ [1, 0.71]
    ours, theirs = np.argsort(height)[:160], np.argsort(-height)[:180]
    y, places, _ = planted(whole[theirs], 0.002)
    fit = quietly(whole[ours], y)
    assert not fit.outliers.any()  # Half a turn lays one crop wholly on the other, with every row wrong.
    assert fit.doubt == "misfit"
    x, y, places = crop_and_whole(whole[ours], 0.9, 0)
    rows = np.array([0, 30, 60, 100])
    pinned = align(x, y, pairs=np.column_stack([rows, places[rows]]))
    assert pinned.trusted
    np.testing.assert_array_equal(pinned.matching, places)


@pytest.mark.parametrize(("seed", "lean"), [(0, 0.4), (5, 0.4), (1, 0.0)])
def test_two_opposite_crops_of_a_mirrored_shape_are_not_trusted_for_overlapping_most_in_the_mirror(seed, lean):
    half = np.random.default_rng(seed).normal(size=(150, 3)) * [3, 2, 1]
    whole = np.vstack([half, half * [-1, 1, 1]])
    height = whole @ [1, lean, 0]
    y, _, _ = planted(whole[np.argsort(-height)[:260]], 0.003)
    assert not quietly(whole[np.argsort(height)[:245]], y).trusted


def test_a_grid_too_large_to_try_every_place_is_trusted_only_with_known_pairs():
    whole = grid(62, 55)
    x, y, places = crop_and_whole(whole[np.random.default_rng(0).random(len(whole)) < 0.95], 0.2, 0)
    assert not quietly(x, y).trusted
    rows = np.array([0, 200, 400, 600])
    fit = align(x, y, pairs=np.column_stack([rows, places[rows]]))
    np.testing.assert_array_equal(fit.matching, places)


def test_a_large_noisy_cloud_that_fills_a_box_is_no_lattice():
    x = np.random.default_rng(0).random((3100, 3)) * [3, 2, 1]
    y, places, _ = planted(x, 0.036)
    fit = align(x[:3050], y)
    assert fit.trusted
    assert (fit.matching == places[:3050]).mean() > 0.9


def test_a_residual_far_above_the_noise_of_a_lattice_is_not_trusted():
    x = grid(14, 10)[np.random.default_rng(0).random(140) < 0.8]
    with pytest.warns(SeatrialWarning, match="times the noise"):
        assert align(x, planted(x * [1.02, 1], 0.0003)[0]).doubt == "misfit"


def test_a_crop_of_a_large_shape_is_not_laid_on_its_rough_mirror_image():
    half = np.random.default_rng(0).random((1600, 3)) * [3, 2, 0.6]
    half[:, 2] += 0.1 + half[:, 0] * half[:, 1] / 20
    whole = np.vstack([half, half * [1, 1, -1] + 0.004 * np.random.default_rng(1).normal(size=half.shape)])
    for seed in (6, 11):  # The first map found is the mirror image.
        x, y, places = crop_and_whole(whole, 0.8, seed, noise=0.004)
        assert (align(x, y).matching == places).mean() > 0.99


def test_one_side_of_a_shape_finds_its_place():
    x, y, places = crop_and_whole(cloud(300, 3), 0.4, 0, noise=0.002)
    np.testing.assert_array_equal(align(x, y).matching, places)


@pytest.mark.parametrize("seed", range(3))
def test_a_mirror_across_a_weak_axis_is_a_rival_under_noise(seed):
    half = cloud(150, 20, seed=seed)
    x = np.vstack([half, half * np.r_[np.ones(19), -1]])
    assert quietly(x, planted(x, 0.06, seed)[0]).doubt == "symmetric"


def test_a_shape_that_is_only_nearly_symmetric_is_matched_and_trusted():
    x = np.vstack([mirror_images(3), cloud(15, 3, seed=4)])
    y, places, _ = planted(x, 0.005)
    fit = align(x, y)
    assert fit.trusted
    np.testing.assert_array_equal(fit.matching, places)


def test_known_pairs_choose_among_the_symmetries():
    y, places, _ = planted(torus(), 0.005)
    rows = np.array([3, 100, 200, 340])
    fit = align(torus(), y, pairs=np.column_stack([rows, places[rows]]))
    assert fit.trusted
    np.testing.assert_array_equal(fit.matching, places)


@pytest.mark.parametrize(("wrong", "doubt"), [(1, None), (5, "contradicted")])
def test_known_pairs_that_the_map_contradicts_are_reported(wrong, doubt):
    x = cloud(100, 3)
    y, places, _ = planted(x, 0.001)
    with pytest.warns(SeatrialWarning, match=f"contradicts {wrong} of"):
        fit = align(x, y, pairs=np.column_stack([np.arange(5), np.r_[places[10 : 10 + wrong], places[wrong:5]]]))
    assert fit.doubt == doubt
    np.testing.assert_array_equal(fit.matching, places)


def test_known_pairs_rescue_a_flat_spectrum_under_heavy_noise():
    x = cloud(400, 40, exponent=0)
    y, places, _ = planted(x, 0.7)
    fit = align(x, y, pairs=np.column_stack([np.arange(20), places[:20]]))
    np.testing.assert_array_equal(fit.matching, places)


@pytest.mark.parametrize(("n", "d"), [(200, 2), (200, 3), (150, 20), (12, 50), (40, 50), (8, 3)])
def test_unrelated_clouds_are_not_trusted(n, d):
    with pytest.warns(SeatrialWarning, match="Do not trust"):
        fit = align(cloud(n, d, seed=1), cloud(n, d, seed=2))
    assert fit.doubt in ("unclear", "few_rows")


def test_a_flat_spectrum_is_named_as_the_cause():
    x = cloud(200, 12, exponent=0)
    with pytest.warns(SeatrialWarning, match="spectrum is too flat"):
        align(x, planted(x, 1.2)[0])


@pytest.mark.parametrize(("factor", "offset"), [(1e-170, 0), (1e170, 0), (1, 1e6)])
def test_units_and_a_far_origin_change_nothing(factor, offset):
    x = cloud(200, 8)
    y, _, _ = planted(x, 0.1)
    plain, moved = align(x, y), align(x * factor + offset, y * factor - offset)
    np.testing.assert_array_equal(moved.matching, plain.matching)
    assert moved.rms_residual / factor == pytest.approx(plain.rms_residual, rel=1e-6)


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(2, 9))
def test_shuffling_and_turning_an_input_leave_the_residual_as_it_was(seed, d):
    x = cloud(120, d, seed=seed)
    y, _, _ = planted(x, 0.002, seed)
    again, _, _ = planted(y, seed=seed + 1)
    assert align(x, again).rms_residual == pytest.approx(align(x, y).rms_residual, rel=1e-6)


@settings(max_examples=20)
@given(st.data(), st.integers(1, 6), st.booleans(), st.booleans())
def test_any_small_clouds_get_a_one_to_one_matching_and_a_residual_that_follows_from_it(data, d, reflection, scale):
    clouds = arrays(float, st.tuples(st.integers(2, 7), st.just(d)), elements=st.integers(-3, 3))
    x, y = (data.draw(clouds.filter(lambda points: np.ptp(points, axis=0).any())) for _ in "xy")
    fit = quietly(x, y, reflection=reflection, scale=scale, point_per="row")
    rows = np.flatnonzero(fit.matching >= 0)
    assert len(set(fit.matching[rows])) == len(rows) == min(len(x), len(y))
    np.testing.assert_allclose(fit.transform.rotation @ fit.transform.rotation.T, np.eye(d), atol=1e-9)
    assert reflection or np.linalg.det(fit.transform.rotation) > 0
    distances = np.linalg.norm(fit.transform(x[rows]) - y[fit.matching[rows]], axis=1)
    np.testing.assert_allclose(fit.distances[rows], distances, atol=1e-9)
    assert fit.rms_residual == pytest.approx(np.sqrt((distances**2).mean()), abs=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_six_noisy_rows_reach_the_optimum_over_all_permutations(seed):
    x = cloud(6, 3, seed=seed)
    y, _, _ = planted(x, 0.2, seed)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    orders = map(list, itertools.permutations(range(6)))
    least = min(((x @ orthogonal_procrustes(x, y[order])[0] - y[order]) ** 2).sum() for order in orders)
    assert 6 * quietly(x, y).rms_residual ** 2 == pytest.approx(least)


@pytest.mark.parametrize(("n", "d", "noise"), [(11_000, 24, 0.2), (5_000, 3, 0.005)])
def test_large_clouds_are_matched_alike_on_any_number_of_cores(n, d, noise):
    x = cloud(n, d).astype(np.float32)
    y, places, _ = planted(x, noise)
    one, two = align(x, y, jobs=1), align(x, y, jobs=2)
    assert (one.matching == places).mean() >= 0.999
    np.testing.assert_array_equal(one.matching, two.matching)
    assert one.rms_residual == pytest.approx(two.rms_residual, rel=1e-9)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (cloud(5, 2), cloud(5, 3), {}, "x has 2 dimensions, and y has 3"),
        (cloud(5, 2), [[0, 1], [2, np.nan]], {}, "y, row 1, column 1"),
        (np.empty((0, 2)), cloud(5, 2), {}, "x is empty"),
        (cloud(5, 2), np.ones((5, 2)), {}, "y holds only one distinct point"),
        (cloud(2, 9000), cloud(2, 9000), {"point_per": "row"}, "9,000 dimensions is over the limit"),
        (cloud(3, 90), cloud(3, 70), {}, "3 points in 90 dimensions, or 90 points in 3"),
        (cloud(5, 2), cloud(4, 2), {"pairs": [[4, 4]]}, "y has no row 4"),
        (cloud(5, 2), cloud(4, 2), {"pairs": [[0.5, 1]]}, "x has no row 0.5"),
        (cloud(5, 2), cloud(4, 2), {"pairs": [1, 2]}, "expected two columns"),
        (cloud(5, 2), cloud(4, 2), {"pairs": [[1, 2], [3]]}, "all of one length"),
    ],
)
def test_bad_input_is_refused(x, y, options, message):
    with pytest.raises(InputError, match=message):
        align(x, y, **options)


def test_the_map_refuses_points_of_another_dimension():
    with pytest.raises(InputError, match=r"takes \(n, 3\)"):
        align(cloud(9, 3), cloud(9, 3)).transform(cloud(4, 2))


def test_an_alignment_shows_its_report(displayed):
    with pytest.warns(SeatrialWarning, match="In 100 of 1,700 pairs"):
        result = displayed(align(*make_seashell_scan()))
    assert (result.metrics["trusted"].value, result.metrics["outlier_share"].value) == (1, 100 / 1700)
    assert result.warnings == ["In 100 of 1,700 pairs the rows lie too far apart to be the same point."]


def test_advice_names_the_arguments_that_were_not_yet_tried(displayed):
    grid = np.argwhere(np.ones((12, 10)))
    assert "with `reflection=False`, or give rows" in displayed(quietly(grid, grid)).remedy
    assert "reflection" not in quietly(grid, grid, reflection=False).report().remedy


def test_half_of_a_shape_that_is_symmetric_but_for_one_inner_part_is_trusted():
    random = np.random.default_rng(0)
    half = random.normal(size=(150, 3)) * [3, 2, 1]
    whole = np.vstack([half, half * [-1, 1, 1], random.normal(size=(80, 3)) * 0.5 + [1.5, 0, 0]])
    y, places, _ = planted(whole, 0.003)
    rows = random.permutation(len(whole))[:190]
    assert (align(whole[rows], y).matching == places[rows]).all()
