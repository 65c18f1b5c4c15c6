from itertools import product
from math import factorial

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

from seatrial import InputError
from seatrial.models.shap import compare_reasons, feature_shares

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 5)), columns=list("abcde"))
TARGET = DATA.a * DATA.b + DATA.c + DATA.d / 2


def brute_force(function, table=DATA):
    """The Shapley values of every row against the whole table, from all coalitions."""
    cells, (count, width) = table.to_numpy(), table.shape
    values = np.zeros((count, width))
    for members in map(np.array, product([False, True], repeat=width)):
        mixed = pd.DataFrame(np.where(members, cells[:, None], cells).reshape(-1, width), columns=table.columns)
        worth, size = np.reshape(function(mixed), (count, count)).mean(axis=1), members.sum()
        for feature, is_member in enumerate(members):
            others = size - is_member
            weight = factorial(others) * factorial(width - others - 1) / factorial(width)
            values[:, feature] += (1 if is_member else -1) * weight * worth
    return values


def shares(values):
    return np.abs(values) / np.abs(values).sum(axis=1, keepdims=True)


def differs(first, second, k):
    return (np.sort(np.argsort(-np.abs(first))[:, :k]) != np.sort(np.argsort(-np.abs(second))[:, :k])).any(axis=1)


def old(rows):
    return np.tanh(rows.a * rows.b + rows.c + rows.d / 2)


def new(rows):
    return np.tanh(rows.a * rows.b + rows.c + rows.d / 2 + 0.8 * rows.e)


def test_trees_with_other_columns_equal_brute_force(displayed):
    before = RandomForestRegressor(3, max_depth=4, random_state=0).fit(DATA[list("dcba")], TARGET)
    after = RandomForestRegressor(3, max_depth=4, random_state=0).fit(DATA[list("abce")], TARGET + DATA.e)
    then, now = (brute_force(lambda rows, m=m: m.predict(rows[m.feature_names_in_])) for m in (before, after))
    change = compare_reasons(after, before, DATA, k=2)
    assert change.new.values.sort_index().to_numpy() == pytest.approx(now, abs=1e-9)
    assert change.old.values.sort_index().to_numpy() == pytest.approx(then, abs=1e-9)
    assert [change.gains[name].value for name in DATA] == pytest.approx((shares(now) - shares(then)).mean(axis=0))
    assert (change.by_row.sort_index()["verdict"] == "changed").tolist() == differs(now, then, 2).tolist()
    assert (change.gainer, change.new.shares["d"].high, change.old.shares["e"].high) == ("e", 0, 0)
    assert change.gains["d"].high < 0 < change.largest_gain.low
    assert "The share of e rose from 0.0%" in displayed(change).headline
    assert displayed(feature_shares(after, DATA)).metrics["share.e"].value == pytest.approx(shares(now)[:, 4].mean())


def test_one_model_twice_has_no_change_though_reruns_differ():
    change = compare_reasons(old, old, DATA, k=2, background_size=20)
    assert set(change.by_row["verdict"]) == {"same"}
    assert change.largest_gain.value == change.share_moved.value == 0
    assert change.rerun_changed.low > 0.05


def test_a_function_and_its_own_trees_are_not_told_apart():
    """One is solved and the other sampled, so here the noise does not cancel."""
    forest = RandomForestRegressor(3, max_depth=4, random_state=0).fit(DATA, TARGET)
    change = compare_reasons(lambda rows: forest.predict(rows), forest, DATA, k=2)
    assert (change.old.is_exact, change.new.is_exact) == (True, False)
    assert change.reasons_changed.value == change.largest_gain.low == 0


def test_sampled_verdicts_agree_with_brute_force():
    truth = differs(brute_force(new), brute_force(old), 2)
    change = compare_reasons(new, old, DATA, k=2)
    verdict = change.by_row.sort_index()["verdict"].to_numpy()
    assert truth[verdict == "changed"].all()
    assert not truth[verdict == "same"].any()
    assert (verdict == "changed").sum() > 0.6 * truth.sum()
    assert change.reasons_changed.low < truth.mean() < change.reasons_changed.high


def test_intervals_hold_every_true_gain_at_once():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(4000, 8)))
    weights = np.ones(8), np.array([1.5, 1, 1, 1, 1, 1, 1, 0.5])
    now, then = (shares((table - table.mean()).to_numpy() * each).mean(axis=0) for each in weights[::-1])
    held = []
    for seed in range(20):
        change = compare_reasons(
            lambda rows: rows @ weights[1], lambda rows: rows @ weights[0], table.to_numpy(), rows=100, seed=seed
        )
        held.append(
            all(change.gains[str(at)].low <= gain <= change.gains[str(at)].high for at, gain in enumerate(now - then))
        )
        assert change.largest_gain.low <= (now - then).max() <= change.largest_gain.high
    assert sum(held) >= 19


def test_classes_are_matched_by_name():
    labels = np.select([DATA.a > 0.5, DATA.b > 0], ["x", "y"], "z")
    forest = RandomForestClassifier(3, random_state=0).fit(DATA, labels)

    class Reordered:
        classes_ = forest.classes_[::-1]

        def predict_proba(self, rows):
            return forest.predict_proba(rows)[:, ::-1]

    assert compare_reasons(forest, Reordered(), DATA, rows=40).share_moved.value < 0.05
    with pytest.raises(InputError, match="the same classes"):
        compare_reasons(forest, LogisticRegression().fit(DATA, labels == "x"), DATA, rows=10)


def test_a_model_must_be_fitted():
    with pytest.raises(InputError, match="not fitted"):
        feature_shares(LogisticRegression(), DATA)


def test_a_constant_model_has_no_reasons():
    assert feature_shares(lambda rows: np.zeros(len(rows)), DATA).report().headline == "No feature moves the model."


def test_an_additive_model_behind_a_link_is_sampled_with_little_noise():
    table = pd.DataFrame(np.random.default_rng(0).integers(5, size=(1500, 3)), columns=[*"abc"])

    def model(rows):
        chance = 1 / (1 + np.exp(2.5 - 0.6 * rows.a - 0.3 * (rows.b - 2) ** 2))
        return np.column_stack([1 - chance, chance])

    values = feature_shares(model, table, rows=40).values
    rows, chance = table.loc[values.index], lambda rows: model(rows)[:, 1].mean()
    # With two features at work, a's value is the mean of its gain before and after b.
    truth = [
        (chance(table.assign(a=a)) - chance(table) + chance(table.assign(a=a, b=b)) - chance(table.assign(b=b))) / 2
        for a, b in zip(rows.a, rows.b, strict=True)
    ]
    assert np.abs(values["a"] - truth).max() < 0.005  # Plain sampling of 100 rows has a standard error of 0.017.
    assert not values["c"].any()
