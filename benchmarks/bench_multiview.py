"""Multiview clustering: accuracy on six views of digits, how honest the confidence is, and the time at scale.

DATA/multiview holds the UCI Multiple Features views and digits.csv. The peer needs `pip install --no-deps mvlearn`.
Times are CPU seconds on one thread. Settings, ours and the peers', were chosen on seeds from 100 up.
"""

import itertools
import tempfile
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from harness import cpu_timed, peak_memory, print_table, run_parts
from scipy import linalg
from scipy.optimize import linear_sum_assignment
from scipy.stats import ortho_group
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.preprocessing import normalize, scale

from seatrial.cli import main
from seatrial.core.errors import SeatrialWarning
from seatrial.federated.multiview import MultiviewClustering

VIEWS = ("fac", "fou", "kar", "mor", "pix", "zer")
SEEDS = range(5)
warnings.simplefilter("ignore", SeatrialWarning)
warnings.filterwarnings("ignore", "Graph is not fully connected")


def read_digits(data):
    views = {name: pd.read_csv(data / "multiview" / f"{name}.csv.gz").to_numpy(float) for name in VIEWS}
    return views, pd.read_csv(data / "multiview" / "digits.csv")["digit"].to_numpy()


def shuffled(views, classes, paired, seed):
    """Every view in an order of its own, since the files are sorted by class. `paired` of the objects keep an id."""
    rng = np.random.default_rng(seed)
    known = rng.permutation(len(classes)) < paired * len(classes)
    orders = {name: rng.permutation(len(classes)) for name in views}
    ids = {name: np.where(known[order], order, np.nan) for name, order in orders.items()}
    return (
        {name: views[name][order] for name, order in orders.items()},
        ids if paired else None,
        {name: classes[order] for name, order in orders.items()},
    )


def counts(labels, classes):
    size = max(labels.max(), classes.max()) + 1
    return np.bincount(labels * size + classes, minlength=size * size).reshape(size, size)


def accuracy(table, naming=None):
    return float(table[linear_sum_assignment(table if naming is None else naming, maximize=True)].sum() / table.sum())


def joint_accuracy(labels, classes):
    """One naming of the clusters for all views, so a failed alignment cannot hide."""
    return accuracy(counts(*(np.concatenate([part[name] for name in classes]) for part in (labels, classes))))


def fit(views, ids, seed, clusters=10, **settings):
    return MultiviewClustering(clusters, seed=seed, **settings).fit(views, ids=ids)


def alone(views, seed):
    cluster = SpectralClustering(10, affinity="nearest_neighbors", random_state=seed).fit_predict
    return {name: cluster(scale(rows)) for name, rows in views.items()}


def paired_rows(ids):
    return {name: np.argsort(own)[: np.isfinite(own).sum()] for name, own in ids.items()}


def pooled_cca(views, ids, seed, ridge, components):
    """The strongest simple peer, which needs everyone's raw rows: ridge multiset CCA on the pairs, then K-means."""
    tables, pairs = {name: scale(rows) for name, rows in views.items()}, paired_rows(ids)
    blocks = [scale(tables[name][pairs[name]], with_std=False) for name in tables]
    joined = np.hstack(blocks)
    within = linalg.block_diag(*(own.T @ own / len(own) + ridge * np.eye(own.shape[1]) for own in blocks))
    between = joined.T @ joined / len(joined) + ridge * np.eye(len(within))
    heads = linalg.eigh(between, within, subset_by_index=(len(within) - components, len(within) - 1))[1]
    parts = np.split(heads, np.cumsum([own.shape[1] for own in blocks])[:-1])
    places = {name: normalize(tables[name] @ head) for name, head in zip(tables, parts, strict=True)}
    means = KMeans(10, n_init=10, random_state=seed).fit(normalize(sum(places[name][pairs[name]] for name in tables)))
    labels = {name: means.predict(own) for name, own in places.items()}
    for name in labels:
        labels[name][pairs[name]] = means.labels_
    return labels


def co_regularised(views, ids, seed):
    """mvlearn takes row i to be one object, so the known pairs go first and the rest stay as they are."""
    from mvlearn.cluster import MultiviewCoRegSpectralClustering

    orders = {name: np.argsort(own, kind="stable") for name, own in ids.items()}
    model = MultiviewCoRegSpectralClustering(n_clusters=10, affinity="nearest_neighbors", random_state=seed)
    found = model.fit_predict([scale(views[name][order]) for name, order in orders.items()])
    return {name: found[np.argsort(order)] for name, order in orders.items()}


def digits(data):
    views, classes = read_digits(data)
    rows = []
    for names, paired in ((("fac", "pix"), 0), (VIEWS, 0), (VIEWS, 0.1), (VIEWS, 0.5), (VIEWS, 1)):
        chosen = {name: views[name] for name in names}
        if paired:
            tuning, tuning_ids, truth = shuffled(chosen, classes, paired, 100)
            best = max(
                itertools.product((0.3, 3), (6, 9, 15)),
                key=lambda settings: joint_accuracy(pooled_cca(tuning, tuning_ids, 100, *settings), truth),
            )
        runs, peers = [], []
        for seed in SEEDS:
            mixed, ids, truth = shuffled(chosen, classes, paired, seed)
            seconds, model = cpu_timed(partial(fit, mixed, ids, seed))
            runs.append((joint_accuracy(model.labels_, truth), model.confidence_, seconds, model.traffic_.bytes_up))
            peer = partial(pooled_cca, mixed, ids, seed, *best) if paired else partial(alone, mixed, seed)
            peer_seconds, labels = cpu_timed(peer)
            peers.append((joint_accuracy(labels, truth), peer_seconds))
            if not paired:
                print(f"  seed {seed}:", judged(model, truth), flush=True)
        scores, confidences, seconds, sent = np.array(runs).T
        mvlearn = ["", "", ""]
        if paired:
            import_module("mvlearn.cluster")  # Before the clock starts.

            its_seconds, labels = cpu_timed(partial(co_regularised, mixed, ids, seed))
            mvlearn = [joint_accuracy(labels, truth), its_seconds, its_seconds / seconds.mean()]
        span = f"{confidences.min():.2f} to {confidences.max():.2f}"
        ours = [scores.mean(), scores.min(), span, seconds.mean(), sent.mean()]
        rows.append([f"{len(names)} views, {paired:.0%} paired", *ours, *np.mean(peers, axis=0), *mvlearn])
        print(" ", rows[-1], flush=True)
    columns = ["accuracy", "lowest", "confidence", "s", "bytes up", "CCA or unmatched", "s", "mvlearn", "s", "ratio"]
    print_table(["digits", *columns], rows)


def judged(model, truth):
    """Each view's confidence, and its accuracy under the reference's naming as a share of that under its own."""
    tables = {name: counts(model.labels_[name], truth[name]) for name in truth}
    return {
        name: (
            round(confidence or 0, 3),
            round(accuracy(tables[name], tables[model.reference_]) / accuracy(tables[name]), 3),
        )
        for name, confidence in model.view_confidence_.items()
    }


def blobs(centres, classes, columns, rng):
    points = rng.normal(size=(len(classes), columns))
    points[:, : centres.shape[1]] += centres[classes]
    return points @ ortho_group.rvs(columns, random_state=rng)


def honesty(_):
    """Confident is 0.5 or more. Wrong is under 80% of the accuracy that the best naming of its clusters gives."""

    def layouts(rng, clusters, dimensions):
        return rng.normal(size=(2, clusters, dimensions)) * {2: 8, 8: 3}[dimensions]

    def mirrored(rng, clusters):
        half = rng.normal(size=(clusters // 2, 4)) * 4 + [4, 0, 0, 0]
        on_the_mirror = rng.normal(size=(clusters % 2, 4)) * [0, 4, 4, 4]
        return [np.vstack([half, half * [-1, 1, 1, 1], on_the_mirror])] * 2

    cases = {
        "one view is noise": lambda rng, k: (layouts(rng, k, 8)[0], np.zeros((k, 1))),
        "equidistant blobs": lambda rng, k: (5 * np.eye(k), 5 * np.eye(k)),
        "a layout with a mirror symmetry": mirrored,
        "unrelated layouts in 8 dimensions": lambda rng, k: layouts(rng, k, 8),
        "unrelated layouts in a plane": lambda rng, k: layouts(rng, k, 2),
        "one layout in 8 dimensions": lambda rng, k: layouts(rng, k, 8)[[0, 0]],
        "one layout in a plane": lambda rng, k: layouts(rng, k, 2)[[0, 0]],
    }
    rows = []
    for case, make in cases.items():
        verdicts = []
        for clusters, seed in itertools.product((4, 5, 6, 8, 10), range(5)):
            rng, classes = np.random.default_rng([clusters, seed]), np.arange(600) % clusters
            views = {name: blobs(own, classes, 12, rng) for name, own in zip("ab", make(rng, clusters), strict=True)}
            mixed, _, truth = shuffled(views, classes, 0, seed)
            verdicts += judged(fit(mixed, None, seed, clusters, scale=False), truth).values()
        confidence, right = np.array(verdicts).T
        sure = confidence >= 0.5
        rows.append([case, len(sure), confidence.max(), sum(confidence >= 0.3), sum(sure), sum(sure & (right < 0.8))])
        print(" ", rows[-1], flush=True)
    print_table(["two views, no pairs", "runs", "highest confidence", "0.3 or more", "confident", "and wrong"], rows)


def lacking(data):
    """`pix` and `fac` with a fifth of the objects paired, where a view holds only some of the digits."""
    views, classes = read_digits(data)
    cases = {
        "fac lacks 4": {"fac": range(4)},
        "pix lacks 4": {"pix": range(4)},
        "each 2": {"fac": (0, 1), "pix": (2, 3)},
    }
    rows = []
    for case, gone in cases.items():
        runs = []
        for seed in range(3):
            parts = shuffled({name: views[name] for name in ("fac", "pix")}, classes, 0.2, seed)
            order = np.random.default_rng(seed).permutation(10)
            kept = {name: ~np.isin(order[own], gone.get(name, ())) for name, own in parts[2].items()}
            mixed, ids, truth = ({name: own[kept[name]] for name, own in part.items()} for part in parts)
            model = fit(mixed, ids, seed)
            sure = ({name: part[name][model.aligned_[name]] for name in truth} for part in (model.labels_, truth))
            marked = sum((~flags).sum() for flags in model.aligned_.values())
            runs.append([model.confidence_, joint_accuracy(model.labels_, truth), joint_accuracy(*sure), marked > 0])
        confidence, overall, aligned, warned = np.array(runs).T
        rows.append([case, confidence.max(), overall.mean(), aligned.mean(), aligned.min(), int(warned.sum())])
    print_table(["digits", "highest confidence", "accuracy", "of aligned rows", "lowest", "runs that warn"], rows)


def large(rows, paired):
    rng = np.random.default_rng(0)
    centres, classes = rng.normal(size=(10, 8)) * 2.5, rng.integers(10, size=rows)
    return shuffled({name: blobs(centres, classes, 32, rng) for name in "ab"}, classes, paired, 0)


def fit_large(rows, paired):
    views, ids, truth = large(rows, paired)
    seconds, model = cpu_timed(partial(fit, views, ids, 0, scale=False))
    return [seconds, joint_accuracy(model.labels_, truth), model.confidence_, model.traffic_.bytes_up]


def scaling(_):
    rows = []
    for paired, count in itertools.product((0, 0.1), (50_000, 200_000)):
        megabytes, figures = peak_memory(fit_large, count, paired)
        rows.append([count, f"{paired:.0%}", *figures, megabytes])
        print(" ", rows[-1], flush=True)
    print_table(["rows a view", "paired", "s", "accuracy", "confidence", "bytes up", "peak MB"], rows)


def report(_):
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.npy" for name in "ab"]
        for file, view in zip(files, large(200_000, 0)[0].values(), strict=True):
            np.save(file, view)
        words = ["multiview", *files, "--clusters", "10", "--no-scale", "--quiet", "--out", f"{folder}/out"]
        seconds, status = cpu_timed(partial(main, words))
        sizes = [
            Path(folder, "out", name).stat().st_size / 1e6 for name in ("report.html", "labels.csv", "result.json")
        ]
    print_table(["status", "s", "report.html, MB", "labels.csv", "result.json"], [[status, seconds, *sizes]])


if __name__ == "__main__":
    run_parts(__doc__, {each.__name__: each for each in (digits, honesty, lacking, scaling, report)})
