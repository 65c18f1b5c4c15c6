import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics as reference

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.intervals import paired_difference, percentile_interval, share_interval
from seatrial.core.result import Metric
from seatrial.core.sharing import shareable
from seatrial.models.metrics import evaluate_predictions, summarize_scores
from seatrial.models.metrics.groups import worst_group
from seatrial.models.metrics.measures import measure
from seatrial.models.metrics.predictions import Predictions
from seatrial.models.metrics.sketches import BUCKETS, sketch_of, sketched_change


def values(evaluation):
    return {name: metric.value for name, metric in evaluation.metrics.items()}


def binary(seed=0, rows=300, lead=1.5, digits=8):
    rng = np.random.default_rng(seed)
    labels = (rng.random(rows) < 0.3).astype(int)
    return labels, special.expit(lead * (labels - 0.5) + rng.normal(size=rows)).round(digits)


def of_classes(labels, predicted, **average):
    return {
        "accuracy": reference.accuracy_score(labels, predicted),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted),
        "mcc": reference.matthews_corrcoef(labels, predicted),
        "f1": reference.f1_score(labels, predicted, **average),
        "precision": reference.precision_score(labels, predicted, **average),
        "recall": reference.recall_score(labels, predicted, **average),
    }


@pytest.mark.parametrize("digits", [1, 8])
def test_two_classes_equal_scikit_learn_with_and_without_ties(digits):
    labels, scores = binary(digits=digits)
    expected = of_classes(labels, scores > 0.5) | {
        "specificity": reference.recall_score(labels, scores > 0.5, pos_label=0),
        "roc_auc": reference.roc_auc_score(labels, scores),
        "average_precision": reference.average_precision_score(labels, scores),
        "log_loss": reference.log_loss(labels, scores),
        "brier": reference.brier_score_loss(labels, scores),
    }
    assert values(evaluate_predictions(labels, scores=scores)) == pytest.approx(expected, abs=1e-12)
    both = np.column_stack([1 - scores, scores])
    assert values(evaluate_predictions(labels, scores=both)) == pytest.approx(expected, abs=1e-12)


def test_several_classes_equal_scikit_learn_whatever_the_order_of_the_columns():
    rng, names = np.random.default_rng(0), np.array(["bird", "cat", "dog", "fish"])
    codes = rng.choice(4, 400, p=[0.5, 0.3, 0.15, 0.05])
    scores, labels = special.softmax(rng.normal(size=(400, 4)) + 1.5 * np.eye(4)[codes], axis=1), names[codes]
    expected = of_classes(labels, names[scores.argmax(axis=1)], average="macro") | {
        "roc_auc": reference.roc_auc_score(labels, scores, multi_class="ovr"),
        "average_precision": reference.average_precision_score(np.eye(4)[codes], scores),
        "log_loss": reference.log_loss(labels, scores),
        "brier": reference.brier_score_loss(labels, scores),
    }
    frame = pd.DataFrame(scores, columns=[f"p_{name}" for name in names]).iloc[:, ::-1]
    assert values(evaluate_predictions(labels, scores=frame)) == pytest.approx(expected)
    assert values(evaluate_predictions(labels, scores=scores, classes=names)) == pytest.approx(expected)
    assert values(evaluate_predictions(codes, scores=scores)) == pytest.approx(expected)
    with pytest.raises(InputError, match="do not say which class"):
        evaluate_predictions(labels, scores=scores)


def test_regression_equals_scikit_learn():
    labels, noise = np.random.default_rng(0).normal(5, size=(2, 200))
    predicted = labels + noise / 10
    assert values(evaluate_predictions(labels, predictions=predicted)) == pytest.approx(
        {
            "mae": reference.mean_absolute_error(labels, predicted),
            "rmse": reference.root_mean_squared_error(labels, predicted),
            "mse": reference.mean_squared_error(labels, predicted),
            "mape": reference.mean_absolute_percentage_error(labels, predicted),
            "r2": reference.r2_score(labels, predicted),
        }
    )


@pytest.mark.filterwarnings("ignore")
def test_small_and_degenerate_samples_equal_scikit_learn_and_give_a_report():
    rng = np.random.default_rng(0)
    for _ in range(25):
        count, rows = rng.integers(2, 5), rng.integers(1, 7)
        labels, scores = rng.integers(count, size=rows), rng.dirichlet(np.full(count, 0.05), rows)
        found = evaluate_predictions(labels, scores=scores, classes=range(count), groups={"g": np.arange(rows) % 2})
        expected = of_classes(labels, scores.argmax(axis=1), average="binary" if count == 2 else "macro")
        for name, metric in found.report().metrics.items():
            if metric.value is not None:
                assert metric.estimate().low <= metric.value <= metric.estimate().high
                assert metric.value == pytest.approx(expected.get(name, metric.value))
    for labels, predicted in [([1.5], [1.5]), ([1.5, 2.5], [1.5, 2.5]), ([0.5, 0.5], [0, 1e200])]:
        mae = evaluate_predictions(labels, predictions=predicted).report().metrics["mae"]
        assert mae.value == reference.mean_absolute_error(labels, predicted)


@pytest.mark.parametrize("count", [0, 2, 3])
def test_a_rows_influence_is_what_the_figure_loses_without_it(count):
    rng = np.random.default_rng(count)
    if count:
        labels = rng.integers(count, size=600)
        scores = special.softmax(rng.normal(size=(600, count)) + np.eye(count)[labels], axis=1)
        given = Predictions(labels, scores.argmax(axis=1), scores[:, count == 2 :], tuple("abc"[:count]), True)
    else:
        labels = rng.normal(10, size=600)
        given = Predictions(labels, labels + rng.normal(size=600))
    whole, rests = measure(given, None), [measure(given.take(np.delete(np.arange(600), at)), None) for at in range(8)]
    for name, figure in whole.items():
        lost = [figure.estimate.value - rest[name].estimate.value for rest in rests]
        assert figure.influence[:8] == pytest.approx(lost, abs=0.05 * np.abs(lost).max()), name


@pytest.mark.parametrize(("lead", "levels"), [(1.0, None), (3.3, None), (2.0, 4)])
def test_auc_and_f1_intervals_cover_from_20_positives_alone_and_paired(lead, levels):
    rng, names = np.random.default_rng(0), ("roc_auc", "f1")
    labels = np.arange(50_000) % 5 == 0
    base, versions = rng.normal(size=50_000) + lead * labels, []
    for noise in (0.2, 0.5):
        scores = special.expit(base + noise * rng.normal(size=50_000) - lead / 2)
        scores = np.round(scores * levels) / levels if levels else scores
        versions.append(Predictions(labels * 1, (scores > 0.5) * 1, scores[:, None], ("0", "1")))
    truths = [[reference.roc_auc_score(labels, v.scores), reference.f1_score(labels, v.predicted)] for v in versions]
    held = []
    for _ in range(300):
        rows, buckets = rng.integers(50_000, size=100), rng.integers(BUCKETS, size=100)
        figures = [measure(each.take(rows), None) for each in versions]
        for name, then, now in zip(names, *truths, strict=True):
            old, new = (
                Metric.of(each[name].estimate).model_copy(
                    update={"sketch": sketch_of(each[name].influence, buckets, each[name].step)}
                )
                for each in figures
            )
            change = sketched_change(new, old)
            held += [new.low <= now <= new.high, change.low <= now - then <= change.high]
    assert np.reshape(held, (300, 4)).mean(axis=0).min() >= 0.93


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (4, 5), (12, 3), (45, 0)])
def test_paired_accuracy_from_a_sketch_is_as_narrow_as_from_the_rows(lost, gained):
    labels = np.arange(300) % 2
    then, now = np.arange(300) >= gained, np.arange(300) < 300 - lost
    old, new = (evaluate_predictions(labels, predictions=labels == right).metrics["accuracy"] for right in (then, now))
    change, exact = sketched_change(new, old), paired_difference(now, then)
    assert (change.low, change.high) == pytest.approx((exact.low, exact.high), abs=0.12 * (exact.high - exact.low))


def test_repeats_in_a_cluster_narrow_nothing():
    labels, scores = binary(rows=80)
    once = evaluate_predictions(labels, scores=scores).metrics
    repeated = evaluate_predictions(labels.repeat(5), scores=scores.repeat(5), clusters=np.arange(80).repeat(5)).metrics
    for name, metric in once.items():
        assert repeated[name].high - repeated[name].low == pytest.approx(metric.high - metric.low, rel=0.1), name


def test_the_positive_class_is_asked_for_and_a_score_of_the_other_class_is_refused():
    labels, scores = binary()
    words, expected = np.array(["stay", "leave"])[labels], values(evaluate_predictions(labels, scores=scores))
    with pytest.raises(InputError, match="either may be the positive"):
        evaluate_predictions(words, scores=scores)
    with pytest.raises(InputError, match="may be for the other class"):
        evaluate_predictions(words, scores=scores, positive="stay")
    with pytest.raises(InputError, match='seem to be for "0"'):
        evaluate_predictions(labels, scores=pd.Series(scores, name="proba_0"))
    assert values(evaluate_predictions(words, scores=scores, positive="leave")) == expected
    stated = evaluate_predictions(words, scores=1 - scores, positive="leave", classes=["leave", "stay"])
    assert values(stated) == pytest.approx(expected)
    for spelling in (["no", "yes"], [False, True], ["FALSE", "TRUE"], [-1, 1], ["0.0", "1.0"]):
        assert values(evaluate_predictions(np.array(spelling)[labels], scores=scores)) == expected


@pytest.mark.parametrize(
    ("labels", "given", "message"),
    [
        ([1, 2, 3], {"predictions": [1, 2, 2]}, "classes or amounts"),
        ([0, 1, 1], {"predictions": [0.2, 0.9, 0.6]}, "Give probabilities with `scores`"),
        ([1, 2, 3], {"predictions": [0, 1, 2], "task": "classification"}, 'row 0: the prediction "0" is no label'),
        (["no", "yes"], {"predictions": ["no", "timeout"]}, 'row 1: the prediction "timeout" is no label'),
        (["Yes", "yes", "no"], {"predictions": ["yes"] * 3}, "look like one class"),
        ([">50K", ">50K.", "<=50K"], {"scores": [1, 1, 0], "positive": ">50K"}, "look like one class"),
        ([0, 1, 2], {"scores": [0.1, 0.5, 0.9]}, "3 classes"),
        ([1, 2, 3], {"scores": np.eye(3)}, "do not say which class"),
        ([0, None, 1], {"scores": [0.1, 0.5, 0.9]}, "row 1: the label is missing"),
        ([0, 1], {"scores": [0.1]}, "has 1 rows"),
        ([0, 1], {"scores": [0.1, 0.9], "threshold": 50}, "no probability"),
        ([0, 1], {"predictions": [0, 1], "threshold": 0.3}, "needs scores"),
        ([0, 1], {"scores": [0.1, 0.9], "items": ["a", "a"]}, "same id"),
        ([0, 1], {}, "nothing to compare"),
    ],
)
def test_what_could_give_a_wrong_figure_is_refused(labels, given, message):
    with pytest.raises(InputError, match=message):
        evaluate_predictions(labels, **given)


def test_a_figure_that_the_outputs_cannot_give_is_undefined():
    labels, scores = binary()
    of_labels = values(evaluate_predictions(labels, predictions=scores > 0.5))
    assert {name for name in of_labels if of_labels[name] is None} == {
        "roc_auc",
        "average_precision",
        "log_loss",
        "brier",
    }
    margins = values(evaluate_predictions(labels, scores=special.logit(scores)))
    assert {name for name in margins if margins[name] is not None} == {"roc_auc", "average_precision"}
    assert values(evaluate_predictions(labels, scores=special.logit(scores), threshold=0))["f1"] == of_labels["f1"]


def test_rows_without_a_prediction_count_as_wrong():
    labels, scores = binary()
    gaps = np.abs(scores - labels) > 0.7  # The model gave up on its worst rows.
    with pytest.warns(SeatrialWarning, match="have no prediction"):
        found = evaluate_predictions(labels, scores=np.where(gaps, np.nan, scores)).metrics
    assert found["roc_auc"].value == pytest.approx(reference.roc_auc_score(labels, np.where(gaps, 1 - labels, scores)))
    assert found["accuracy"].value == reference.accuracy_score(labels, scores > 0.5)
    assert found["accuracy"].high > found["accuracy"].value + gaps.mean()
    assert found["log_loss"].value is None
    with pytest.warns(SeatrialWarning):
        assert set(values(evaluate_predictions([0.5, 1.5], predictions=[0.5, None])).values()) == {None}


def test_each_group_has_its_own_figures_and_small_ones_are_left_out_only_on_request():
    labels, scores = binary()
    region = pd.Series(["north"] * 200 + [None] * 94 + ["isle"] * 6, name="region")
    scores[-6:] = 1 - labels[-6:]
    found = evaluate_predictions(labels, scores=scores, groups=region)
    assert found.groups["region=(empty)"]["roc_auc"].value == pytest.approx(
        reference.roc_auc_score(labels[200:294], scores[200:294])
    )
    assert (found.metrics["worst_group_accuracy"].value, found.metrics["worst_group_brier"].subject) == (
        0,
        "region=isle",
    )
    with pytest.warns(SeatrialWarning, match="leave out 1 group .*`tiny_groups`"):
        report = evaluate_predictions(labels, scores=scores, groups=region, min_group_size=50).report()
    assert report.metrics["worst_group_accuracy"].value > 0.6
    assert report.tables["tiny_groups"].rows[0][:4] == ["region=isle", 6, False, 0]
    assert "isle" not in shareable(report).model_dump_json()


def test_the_confidence_in_the_predicted_class_is_not_taken_for_a_score():
    labels, scores = binary()
    with pytest.raises(InputError, match="its row's predicted class"):
        evaluate_predictions(labels, scores=np.maximum(scores, 1 - scores), predictions=scores > 0.5)
    with pytest.raises(InputError, match="its row's predicted class"):
        evaluate_predictions(labels, scores=pd.Series(np.maximum(scores, 1 - scores), name="Confidence"))
    high = evaluate_predictions(labels, scores=0.5 + scores / 2, predictions=scores > 0.5)
    assert high.metrics["roc_auc"].value == pytest.approx(reference.roc_auc_score(labels, scores))


def test_a_group_without_a_figure_leaves_the_worst_undefined():
    labels, scores = binary()
    worst = evaluate_predictions(labels, scores=scores, groups={"same": labels}).metrics["worst_group_roc_auc"]
    assert worst.reason == "in the group same=0, all rows are of one class"


def test_the_worst_of_30_equal_groups_covers_their_share():
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        figures = {str(at): Metric.of(share_interval(hits, 100)) for at, hits in enumerate(rng.binomial(100, 0.8, 30))}
        worst = worst_group(figures, "higher", "")
        held.append([each.low <= 0.8 <= each.high for each in (worst, figures[worst.subject])])
    ours, uncorrected = np.mean(held, axis=0)
    assert ours >= 0.95 > 0.7 > uncorrected


@pytest.mark.parametrize(("percentile", "size"), [(50, 10), (90, 101), (95, 400), (99, 1000)])
def test_a_percentile_is_numpys_between_scipys_order_statistics(percentile, size):
    scores = np.random.default_rng(0).lognormal(size=size)
    ends = stats.quantile_test(scores, p=percentile / 100).confidence_interval()
    found = percentile_interval(scores, percentile)
    assert (found.value, found.low, found.high) == pytest.approx((np.percentile(scores, percentile), *ends))


def test_time_outs_count_against_a_percentile_and_repeats_widen_it():
    def summary(latency, **more):
        with warnings.catch_warnings(action="ignore"):
            frame = pd.DataFrame({"latency": latency, "host": [f"h{at // 10}" for at in range(400)]})
            return summarize_scores(frame, percentiles=[50, 99.5], **more).metrics

    latency = np.arange(400.0)
    found = summary(np.where(latency < 20, np.nan, latency))
    assert (found["latency_p50"].value, found["latency_p99_5"].value) == (219.5, None)
    alone, clustered = (summary(latency, cluster=each)["latency_p50"] for each in (None, "host"))
    assert clustered.high - clustered.low > 2.5 * (alone.high - alone.low)
