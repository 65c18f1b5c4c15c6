import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import binom, ks_2samp, norm, rankdata

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.data.chamfer import chamfer, drift_test


def people(rows, rng):
    age = rng.integers(18, 80, rows).astype(float)
    age[rng.random(rows) < 0.1] = np.nan
    job = rng.choice(np.array(["clerk", "nurse", "smith", None]), rows, p=[0.5, 0.3, 0.15, 0.05])
    return pd.DataFrame({"job": job, "age": age, "income": rng.lognormal(10, 1, rows), "year": 2020})


def embeddings(rows, rng):
    return np.random.default_rng(0).normal(size=(8, 32))[rng.integers(8, size=rows)] + rng.normal(size=(rows, 32))


def coins(rows, rng):
    return rng.integers(2, size=(rows, 2))


@pytest.mark.parametrize(
    ("source", "trials"),
    [(coins, 60), *(pytest.param(source, 300, marks=pytest.mark.slow) for source in (people, embeddings))],
)
def test_one_source_gives_uniform_p_values(source, trials):
    rng = np.random.default_rng(0)
    found = np.array([drift_test(source(20, rng), source(40, rng), seed=seed).p_value for seed in range(trials)])
    for level in (0.05, 0.5):
        fewest, most = binom.interval(0.998, trials, level)
        assert fewest <= (found <= level).sum() <= most


def test_the_figures_equal_brute_force():
    batch, reference = np.random.default_rng(0).normal(size=(2, 300, 3))
    batch = batch[:200] + np.array([0.8, 0, 0])
    drift = drift_test(batch, reference)
    points = norm.ppf((rankdata(np.vstack([batch, reference]), axis=0) - 0.5) / 500)
    nearest = cdist(points[:200], points[200:]).min(axis=1)
    assert drift.distances == pytest.approx(nearest[drift.rows], abs=1e-4)
    assert drift.rows[0] == nearest.argmax()
    squared = cdist(points, points, "sqeuclidean")
    kernel = np.exp(-squared / squared.mean())
    np.fill_diagonal(kernel, np.nan)
    ours, theirs, across = np.nanmean(kernel[:200, :200]), np.nanmean(kernel[200:, 200:]), kernel[:200, 200:].mean()
    assert drift.effect_size.value == pytest.approx(np.sqrt((ours + theirs - 2 * across) / (1 - theirs)), rel=1e-3)
    shifts = {each.name: each.shift.value for each in drift.columns}
    assert [shifts[name] for name in "012"] == pytest.approx(ks_2samp(batch, reference).statistic)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.3, 1.5])
def test_the_interval_holds_the_effect_size_of_large_samples(shift):
    rng = np.random.default_rng(0)

    def effect(rows):
        return drift_test(rng.normal(shift, size=(rows, 2)), rng.normal(size=(rows, 2))).effect_size

    truth = effect(3000).value if shift else 0
    assert np.mean([each.low <= truth <= each.high for each in map(effect, [60] * 100)]) >= 0.9


@pytest.mark.parametrize("from_reference", [False, True])
def test_a_collapsed_batch_is_drift_although_it_lies_near_the_reference(from_reference):
    rng = np.random.default_rng(0)
    reference, fresh = embeddings(300, rng), embeddings(200, rng)
    batch = (reference if from_reference else fresh)[rng.integers(25, size=200)] + 0.01 * rng.normal(size=(200, 32))
    assert chamfer(batch, reference).mean.value < 1.05 * chamfer(fresh, reference).mean.value
    result = drift_test(batch, reference).report()
    assert result.metrics["p_value"].value == 0.001
    assert "collapsed" in result.headline


def test_a_few_rows_of_a_new_kind_are_found_and_listed_first():
    rng = np.random.default_rng(0)
    batch = embeddings(300, rng)
    batch[:9] = 2 * rng.normal(size=32) + rng.normal(size=(9, 32))
    drift = drift_test(batch, embeddings(300, rng))
    assert drift.p_value < 0.01
    assert sorted(drift.rows[:9]) == list(range(9))


@pytest.mark.parametrize(
    ("column", "value"), [("job", "pilot"), ("job", None), ("age", np.nan), ("income", -1), ("year", 2021)]
)
def test_the_column_that_moved_is_named(column, value):
    rng = np.random.default_rng(0)
    batch = people(200, rng)
    batch.loc[:40, column] = value
    drift = drift_test(batch, people(200, rng))
    assert drift.p_value < 0.01
    assert [each.name for each in drift.columns if each.p_value < 0.05] == [column]


def test_one_new_category_among_many_is_drift():
    batch, reference = (
        pd.DataFrame(each).astype(str) for each in np.random.default_rng(0).integers(30, size=(2, 400, 8))
    )
    batch.loc[:19, 3] = "new"
    drift = drift_test(batch, reference)
    assert (drift.p_value < 0.01, drift.columns[0].name) == (True, "3")


def test_columns_that_lost_their_dependence_are_drift():
    rng = np.random.default_rng(0)
    batch, reference = rng.normal(size=(2, 200, 1)) + 0.5 * rng.normal(size=(2, 200, 2))
    rng.shuffle(batch[:, 0])
    drift = drift_test(batch, reference)
    assert drift.p_value < 0.01 < drift.columns[0].p_value


def test_units_and_the_order_of_named_columns_do_not_matter():
    rng = np.random.default_rng(0)
    samples = people(60, rng), people(80, rng)
    batch, reference = (each.assign(income=np.log(each.income) * 1e-9) for each in samples)
    assert drift_test(batch, reference.iloc[:, ::-1]).signs == drift_test(*samples).signs


def test_single_precision_is_no_drift_and_a_change_in_the_last_digits_is():
    rng = np.random.default_rng(0)
    batch, reference = rng.integers(4, size=(2, 200, 2)) * [0.1, 0] + 0.1
    assert drift_test(batch, reference.astype(np.float32)).p_value == drift_test(batch, reference).p_value > 0.05
    batch, reference = 1000 + 1e-7 * rng.normal(size=(2, 200, 1))
    assert drift_test(batch + 1e-7, reference).p_value == 0.001


def test_the_angular_metric_ignores_lengths():
    batch, reference = np.random.default_rng(0).normal(size=(2, 100, 5))
    assert drift_test(3 * batch, reference).p_value < 0.01 < drift_test(3 * batch, reference, metric="angular").p_value


def test_too_few_rows_give_no_p_value_to_pass_on():
    batch, reference = np.random.default_rng(0).normal(size=(2, 20, 3))
    result = drift_test(batch, reference).report()
    assert result.metrics["p_value"].value is None
    assert "154 in each sample" in result.remedy
    assert drift_test(batch + 9, reference).report().metrics["p_value"].value == 0.001


def test_a_large_sample_is_drawn_from_all_of_its_rows():
    batch, reference = np.random.default_rng(0).normal(size=(2, 1000, 2))
    batch[700:] += 9
    with pytest.warns(SeatrialWarning, match="drew 200 of the batch's 1,000"):
        drift = drift_test(batch, reference[:200], max_rows=200)
    assert drift.p_value < 0.01
    assert drift.rows[:20].min() >= 700


def test_constant_samples():
    same = drift_test(np.ones((160, 2)), np.ones((160, 2)))
    assert same.p_value > 0.05
    assert same.report().metrics["effect_size"].value is None
    assert drift_test(np.zeros((160, 2)), np.ones((160, 2))).report().metrics["p_value"].value == 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:3], "batch has 3 rows"),
        (lambda rows: rows.drop(columns="age"), "columns differ.*age"),
        (lambda rows: rows.assign(age="old"), 'batch, column "age": found text'),
        (lambda rows: rows.assign(income=np.inf), 'row 0, column "income": expected a finite number'),
        (lambda rows: rows.assign(job=[f"id{row}" for row in range(300)]), "occur only once"),
    ],
)
def test_bad_samples_are_refused(change, message):
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match=message):
        drift_test(change(people(300, rng)), people(100, rng))


def test_the_expected_mean_holds_that_of_the_source():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(100, 4))
    truth = cdist(rng.normal(size=(50_000, 4)), reference).min(axis=1).mean()
    means = [chamfer(batch, reference).expected_mean for batch in rng.normal(size=(100, 50, 4))]
    assert np.mean([each.low <= truth <= each.high for each in means]) >= 0.9
    assert np.mean([each.high - each.low for each in means]) < 0.5 * truth
