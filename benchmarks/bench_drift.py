"""The drift test's false alarms, power and time, beside an MMD test and a domain classifier.

The data folder needs text/ and tabular/adult_income.csv. Each corpus is cut in two. In each setting, a peer gets the
variant that had the most power on the first halves, and all tests are then measured on the second. Times are CPU time
on one thread.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from harness import cpu_timed, print_table, run_parts
from lightgbm import LGBMClassifier
from scipy.stats import mannwhitneyu
from sentence_embeddings import MINILM, embeddings
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances
from threadpoolctl import threadpool_limits

from seatrial.data.chamfer import drift_test

LEVEL, SPLITS = 0.05, 1000
TUNING_TRIALS, TRIALS = 30, 100


def contrasts(labels, rng):
    """(rows, splits): the centred labels, and then shuffles of them."""
    shuffled = rng.permuted(np.tile(labels, (SPLITS - 1, 1)), axis=1)
    return (np.vstack([labels, shuffled]).T - labels.mean()).astype(np.float32)


def gaussian_kernel(points, width):
    squared = euclidean_distances(points, squared=True)
    return np.exp(squared / np.float32(-width * np.median(squared[:200])))


def mmd(points, labels, rng, width):
    """Gretton's unbiased statistic, with a bandwidth of `width` median squared distances."""
    kernel, splits = gaussian_kernel(points, width), contrasts(labels, rng)
    np.fill_diagonal(kernel, 0)
    # The unbiased statistic of unequal samples is this quadratic form of the U-centred kernel.
    sums = kernel.sum(axis=1) / (len(kernel) - 2)
    kernel += sums.sum() / (len(kernel) - 1) - sums - sums[:, None]
    np.fill_diagonal(kernel, 0)
    statistics = np.einsum("ij,ij->j", splits, kernel @ splits)
    return (statistics >= statistics[0]).mean()


def held_out(points, labels, rng, model):
    """The usual domain classifier: trained on half of the rows, with a rank test of its AUC on the others."""
    train, test = np.array_split(rng.permutation(len(points)), 2)
    scores = model.fit(points[train], labels[train]).predict_proba(points[test])[:, 1]
    return mannwhitneyu(scores[labels[test]], scores[~labels[test]], alternative="greater").pvalue


def kernel_ridge(points, labels, rng, penalty, tail):
    """A classifier that wastes no rows: leave-one-out scores in closed form, refitted for each permutation.

    With `tail`, only the scores of the most suspect rows count, which suits a small share of new rows.
    """
    splits = contrasts(labels, rng)
    inverse = np.linalg.inv(gaussian_kernel(points, 1) + penalty * np.eye(len(points), dtype=np.float32))
    scores = splits - inverse @ splits / inverse.diagonal()[:, None]
    if tail:
        scores = np.maximum(scores - 2 * scores.std(axis=0), 0)
    statistics = np.einsum("ij,ij->j", splits, scores)
    return (statistics >= statistics[0]).mean()


BOOSTED = LGBMClassifier(n_estimators=30, num_leaves=8, max_bin=15, colsample_bytree=0.5, n_jobs=1, verbose=-1)
PEERS = {
    "MMD": {f"width {width}": partial(mmd, width=width) for width in (0.1, 0.2, 0.4, 1, 4)},
    "classifier": {
        "LightGBM": partial(held_out, model=BOOSTED),
        **{f"logistic {c}": partial(held_out, model=LogisticRegression(C=c)) for c in (0.001, 0.1)},
        **{
            f"ridge {penalty}{', tail' * tail}": partial(kernel_ridge, penalty=penalty, tail=tail)
            for penalty, tail in [(1, False), (1, True), (10, True), (100, True)]
        },
    },
}


def peer_p_value(test, batch, reference, seed):
    points = pd.concat([pd.DataFrame(batch), pd.DataFrame(reference)])
    if isinstance(batch, pd.DataFrame):
        points = pd.get_dummies(points, dummy_na=True)
    points = points.to_numpy(np.float32)
    points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-6)
    return test(points, np.arange(len(points)) < len(batch), np.random.default_rng(seed))


def our_p_value(batch, reference, seed):
    return drift_test(batch, reference, seed=seed).p_value


def p_values(test, draw, seeds):
    """And the median seconds that a test took."""
    runs = [cpu_timed(partial(test, *draw(np.random.default_rng(seed)), seed)) for seed in seeds]
    return np.array([p for _, p in runs]), float(np.median([seconds for seconds, _ in runs]))


def compared(draw):
    """The cells of one row. `draw(half, rng)` gives a batch and a reference."""
    tests = {"seatrial": ("", our_p_value)}
    for peer, variants in PEERS.items():
        tuning = {
            name: p_values(partial(peer_p_value, test), partial(draw, 0), range(TUNING_TRIALS))[0]
            for name, test in variants.items()
        }
        # The mean log p-value ranks the variants with less noise than a count of alarms.
        best = min(tuning, key=lambda name: np.log(np.maximum(tuning[name], 1 / SPLITS)).mean())
        tests[peer] = f" ({best})", partial(peer_p_value, variants[best])
    cells = []
    for variant, test in tests.values():
        found, seconds = p_values(test, partial(draw, 1), range(1000, 1000 + TRIALS))
        cells.append(f"{(found <= LEVEL).mean():.0%} in {1000 * seconds:.0f} ms{variant}")
    return cells


def corpora(data):
    sizes = {"wikitext2-test": 4000, "wikitext2-valid": 4000, "tinyshakespeare": 2000}
    return [np.split(embeddings(data / "text" / f"{name}.txt", MINILM, rows), 2) for name, rows in sizes.items()]


def two_samples(rows, n, m, rng):
    drawn = rows.take(rng.choice(len(rows), n + m, replace=False), axis=0)
    return drawn[:n].copy(), drawn[n:]


def mixed(source, other, n, m, half, rng):
    batch, reference = two_samples(source[half], n, m, rng)
    batch[: n // 20] = rng.choice(other[half], n // 20, replace=False)
    return batch, reference


def sentences(data):
    articles, other_articles, plays = corpora(data)
    rows = [
        [name, f"{n} and {m}", *compared(partial(mixed, articles, other, n, m))]
        for name, other, n, m in [
            ("5% Shakespeare", plays, 100, 400),
            ("5% Shakespeare", plays, 200, 200),
            ("5% Shakespeare", plays, 400, 400),
            ("5% other articles", other_articles, 400, 400),
        ]
    ]
    print_table(["batch", "rows", "seatrial", *PEERS], rows)


def collapse(data):
    articles = corpora(data)[0]

    def draw(points, share, half, rng):
        batch, reference = two_samples(articles[half], 200, 200, rng)
        copies = round(share * len(batch))
        batch[-copies:] = batch[rng.integers(points, size=copies)]
        return batch, reference

    settings = {"all rows copies of 20": (20, 1.0), "5% copies of one row": (1, 0.05)}
    rows = [[name, *compared(partial(draw, *setting))] for name, setting in settings.items()]
    print_table(["batch of 200, and 200", "seatrial", *PEERS], rows)


def adult(data):
    people = pd.read_csv(data / "tabular" / "adult_income.csv")
    return people[::2], people[1::2]


def tables(data):
    halves = adult(data)

    def draw(change, half, rng):
        batch, reference = two_samples(halves[half], 400, 400, rng)
        return pd.concat([change(batch[:20], halves[half], rng), batch[20:]]), reference

    changes = {
        "5% with a new occupation": lambda rows, *_: rows.assign(occupation="Pilot"),
        "5% with hours a day": lambda rows, *_: rows.assign(hours_per_week=rows.hours_per_week // 5),
        "5% over 65": lambda rows, people, rng: people[people.age > 65].sample(len(rows), random_state=rng),
    }
    rows = [[name, *compared(partial(draw, change))] for name, change in changes.items()]
    print_table(["Adult, 400 and 400", "seatrial", *PEERS], rows)


def false_alarms(data):
    articles, people = corpora(data)[0][1], adult(data)[1]
    rows = []
    for name, source, n, m in [
        ("sentences", articles, 200, 200),
        ("sentences", articles, 50, 300),
        ("Adult", people, 200, 200),
        ("Adult's sex and race, all ties", people[["sex", "race"]], 200, 200),
    ]:
        found, _ = p_values(our_p_value, partial(two_samples, source, n, m), range(2000, 2500))
        rows.append([name, f"{n} and {m}", len(found), *(f"{(found <= level).mean():.1%}" for level in (LEVEL, 0.01))])
    print_table(["one source", "rows", "trials", "p <= 0.05", "p <= 0.01"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    with threadpool_limits(1):
        run_parts(__doc__, {part.__name__: part for part in [false_alarms, sentences, collapse, tables]})
