"""How often the intervals of `seatrial metrics` hold the truth: alone, paired with a baseline, and over groups.

    python benchmarks/bench_metrics.py [coverage] [percentiles] [groups] [size] [--runs 500]

The truth is scikit-learn's figure on a population of 400,000 rows, from which each run draws a sample.
"""

import argparse
import time
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics as reference

from seatrial.core.intervals import Z_95, share_interval
from seatrial.core.result import Metric
from seatrial.core.sharing import shareable
from seatrial.core.verdict import SuiteOutcome
from seatrial.models.metrics import evaluate_predictions
from seatrial.models.metrics.breakdown import part_of, percentile_change
from seatrial.models.metrics.groups import worst_group
from seatrial.models.metrics.measures import direction, measure
from seatrial.models.metrics.predictions import Predictions
from seatrial.models.metrics.sketches import BUCKETS, sketch_of, sketched_change
from seatrial.suite.baseline import compare
from seatrial.suite.differences import two_samples
from seatrial.suite.gate import judge

POPULATION = 400_000
CLASS_METRICS = ("roc_auc", "f1", "average_precision", "balanced_accuracy", "mcc", "accuracy")
AMOUNT_METRICS = ("mae", "rmse", "r2")


def binary(rng, share, lead, *, levels=None, missed=0.0, spread=1.0, noise=0.3, broken=0.0, fall=1):
    """Two versions' predictions. `missed` positives look like negatives to both; `broken` ones fall in the second."""
    labels = (rng.random(POPULATION) < share).astype(np.intp)
    seen = labels * (rng.random(POPULATION) >= missed)
    base = rng.normal(size=POPULATION) * np.where(labels, spread, 1)
    versions = []
    for shown in (seen, seen * (1 - fall * (rng.random(POPULATION) < broken))):
        scores = expit(lead * (base + lead * shown + noise * rng.normal(size=POPULATION) - lead / 2) + np.log(share))
        scores = np.round(scores * (levels - 1)) / (levels - 1) if levels else scores
        versions.append(Predictions(labels, (scores > 0.3).astype(np.intp), scores[:, None], ("0", "1"), False))
    return versions


def four_classes(rng):
    labels = rng.choice(4, POPULATION, p=[0.5, 0.25, 0.15, 0.1])
    base = rng.normal(size=(POPULATION, 4)) + 2 * np.eye(4)[labels]
    scores = [base + 0.3 * rng.normal(size=base.shape) for _ in range(2)]
    return [Predictions(labels, each.argmax(axis=1), each, tuple("abcd"), False) for each in scores]


def amounts(rng, draw):
    signal = rng.normal(size=POPULATION) * 3
    labels = signal + draw(size=POPULATION)
    return [Predictions(labels, signal + noise * rng.normal(size=POPULATION)) for noise in (0.3, 0.4)]


def populations():
    """By name: two versions' predictions, the share of the rarest class, and the rows of a cluster."""
    rng = np.random.default_rng(0)
    yield "AUC 0.7", binary(rng, 0.3, 0.8), 0.3, 1
    yield "AUC 0.9", binary(rng, 0.1, 1.9), 0.1, 1
    yield "AUC 0.99", binary(rng, 0.1, 3.4), 0.1, 1
    yield "AUC 0.999, balanced", binary(rng, 0.5, 4.6), 0.5, 1
    yield "5 distinct scores", binary(rng, 0.1, 2.5, levels=5), 0.1, 1
    yield "unequal spread", binary(rng, 0.1, 3, spread=2.5), 0.1, 1
    yield "8% of positives hidden", binary(rng, 0.1, 5, missed=0.08), 0.1, 1
    yield "8% of positives lost", binary(rng, 0.1, 3, noise=0.05, broken=0.08), 0.1, 1
    yield "12% of positives last", binary(rng, 0.1, 3, noise=0.05, broken=0.12, fall=3), 0.1, 1
    yield "each row 4 times", binary(rng, 0.2, 1.9), 0.2, 4
    yield "4 classes", four_classes(rng), 0.1, 1
    yield "normal errors", amounts(rng, rng.normal), 1, 1
    yield "t(5) errors", amounts(rng, partial(rng.standard_t, 5)), 1, 1


def truth(given):
    y, predicted = given.labels, given.predicted
    if not given.classes:
        functions = reference.mean_absolute_error, reference.root_mean_squared_error, reference.r2_score
        return {name: function(y, predicted) for name, function in zip(AMOUNT_METRICS, functions, strict=True)}
    is_binary = len(given.classes) == 2
    marks, scores = (y, given.scores[:, 0]) if is_binary else (np.eye(len(given.classes))[y], given.scores)
    return {
        "roc_auc": reference.roc_auc_score(marks, scores),
        "f1": reference.f1_score(y, predicted, average="binary" if is_binary else "macro"),
        "average_precision": reference.average_precision_score(marks, scores),
        "balanced_accuracy": reference.balanced_accuracy_score(y, predicted),
        "mcc": reference.matthews_corrcoef(y, predicted),
        "accuracy": reference.accuracy_score(y, predicted),
    }


def as_metric(name, figure, buckets):
    sketch = sketch_of(figure.influence, buckets, figure.step)
    return Metric.of(figure.estimate, better=direction(name)).model_copy(update={"sketch": sketch})


def coverage(runs):
    """One pass serves the single and the paired intervals. The textbook's is the value ± 1.96 errors: DeLong's AUC."""
    lines = []
    for population, versions, share, repeats in populations():
        then, now = map(truth, versions)
        for positives in (20, 50, 200):
            rng, size, tallies = np.random.default_rng(positives), round(positives / share), defaultdict(list)
            clusters = np.repeat(np.arange(size), repeats) if repeats > 1 else None
            for _ in range(runs):
                rows, buckets = (
                    np.repeat(rng.integers(POPULATION, size=size), repeats),
                    rng.integers(BUCKETS, size=size),
                )
                old, new = (measure(each.take(rows), clusters) for each in versions)
                for name in now:
                    before, metric = (as_metric(name, each[name], buckets) for each in (old, new))
                    own, paired, apart = metric.estimate(), sketched_change(metric, before), two_samples(metric, before)
                    error, moved = Z_95 * np.linalg.norm(new[name].influence), now[name] - then[name]
                    is_higher = direction(name) == "higher"
                    tallies[name].append(
                        {
                            "covers": own.low <= now[name] <= own.high,
                            "false_pass": own.low > now[name] if is_higher else own.high < now[name],
                            "textbook": abs(own.value - now[name]) <= error,
                            "width": own.high - own.low,
                            "textbook_width": 2 * error,
                            "paired_covers": paired.low <= moved <= paired.high,
                            "paired_false_pass": paired.low > moved if is_higher else paired.high < moved,
                            "paired_width": paired.high - paired.low,
                            "two_sample_width": apart.high - apart.low,
                        }
                    )
            key = {"population": population, "positives": positives}
            lines += [{"metric": name, **key, **pd.DataFrame(each).mean()} for name, each in tallies.items()]
    table = pd.DataFrame(lines)
    table["width"] /= table.pop("textbook_width")
    table["paired_width"] /= table.pop("two_sample_width")
    print(table.sort_values("metric", kind="stable").round(3).to_string(index=False))
    worst = {
        "covers": "min",
        "false_pass": "max",
        "textbook": "min",
        "paired_covers": "min",
        "paired_false_pass": "max",
    }
    print(table.groupby("metric", sort=False).agg(worst).round(3).to_string())
    print(table.groupby(["metric", "positives"], sort=False)[["width", "paired_width"]].median().unstack().round(2))


def percentiles(runs):
    rng = np.random.default_rng(0)
    base = rng.normal(size=POPULATION)
    for noise, step in ((0.1, 0), (0.5, 0), (0.1, 5)):
        versions = [np.exp(3 + scale * base + noise * rng.normal(size=POPULATION)) for scale in (0.8, 0.85)]
        versions = [np.round(each / step) * step if step else each for each in versions]
        for percentile, size in ((50, 30), (50, 500), (95, 100), (95, 500), (99, 1000)):
            then, now = (np.percentile(each, percentile) for each in versions)
            names, tallies = list(map(str, range(size))), []
            for _ in range(runs):
                rows = rng.integers(POPULATION, size=size)
                old, new = (
                    Metric.of(0, items=dict(zip(names, each[rows], strict=True)), better="lower") for each in versions
                )
                before, metric = (part_of(each, None, percentile) for each in (old, new))
                own, paired = metric.estimate(), percentile_change(new, old, names, percentile)
                apart = two_samples(metric, before)
                held = own.low <= now <= own.high, paired.low <= now - then <= paired.high, paired.high < now - then
                tallies.append([*held, paired.high - paired.low, apart.high - apart.low])
            covers, paired_covers, false_pass, width, apart = np.mean(tallies, axis=0)
            print(
                f"p{percentile} of {size}, noise {noise}, rounded to {step}: covers {covers:.1%}; paired "
                f"{paired_covers:.1%}, false passes {false_pass:.1%}, {width / apart:.2f} of two samples' width"
            )


def groups(runs):
    rng = np.random.default_rng(0)
    for name, shares in {"equal": np.full(30, 0.85), "one low": np.append(0.6, np.full(29, 0.85))}.items():
        for size in (20, 300):
            held = []
            for _ in range(runs):
                hits = rng.binomial(size, shares).tolist()
                figures = {str(at): Metric.of(share_interval(each, size)) for at, each in enumerate(hits)}
                worst = worst_group(figures, "higher", "")
                own = figures[worst.subject]
                held.append([each.low <= shares.min() <= each.high for each in (worst, own)])
            print(f"30 groups of {size}, {name}: covers {np.mean(held, axis=0).round(3)} (ours, the worst's own)")


def size():
    rng = np.random.default_rng(0)
    for rows in (16_000, 100_000, 1_000_000):
        labels = rng.random(rows) < 0.25
        columns = {name: rng.integers(10, size=rows) for name in "abc"}
        scores = [expit(2 * labels - 2 + rng.normal(size=rows))]
        scores.append(expit(np.log(scores[0] / (1 - scores[0])) + 0.2 * rng.normal(size=rows)))
        started = time.process_time()
        old, new = (
            evaluate_predictions(labels, scores=s, groups=columns, items=np.arange(rows)).report() for s in scores
        )
        seconds, shared = (time.process_time() - started) / 2, shareable(old)
        checks = [judge("q", "", None, shared, [], [])]
        change = compare("q", new, SuiteOutcome(name="", passed=True, exit_status=0, checks=checks), None).changes
        apart = two_samples(new.metrics["roc_auc"], old.metrics["roc_auc"])
        ratio = (change["roc_auc"].high - change["roc_auc"].low) / (apart.high - apart.low)
        print(
            f"{rows:,} rows with ids, 30 groups: {seconds:.1f} CPU s, {len(shared.model_dump_json()) / 1e6:.2f} MB "
            f"shared; the paired AUC interval has {ratio:.2f} of two samples' width"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["coverage", "percentiles", "groups", "size"])
    parser.add_argument("--runs", type=int, default=500)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    simulations = {each.__name__: partial(each, given.runs) for each in (coverage, percentiles, groups)}
    for part in given.parts:
        (simulations | {"size": size})[part]()
