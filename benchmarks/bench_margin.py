"""Margin alignment: the exact solver beside cvxpy and scikit-learn, the forecast beside real descent, and the phases.

Only the `overlap` part reads the data folder, for tabular/adult_income.csv.
"""

import warnings
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
from harness import print_table, run_parts, timed
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import expit
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from seatrial.models.margin import descend, max_margin


def standardised(features):
    return StandardScaler().fit_transform(features[:, features.std(axis=0) > 0])


def signed(features, labels):
    return np.column_stack([features, np.ones(len(features))]) * np.where(labels, 1, -1)[:, None]


def separable_sets():
    for name, loader, positive, kept in (
        ("iris, setosa or not", datasets.load_iris, 0, (0, 1, 2)),
        ("wine, class 0 or not", datasets.load_wine, 0, (0, 1, 2)),
        ("digits, 3 or 8", datasets.load_digits, 3, (3, 8)),
        ("breast cancer", datasets.load_breast_cancer, 1, (0, 1)),
    ):
        features, labels = loader(return_X_y=True)
        rows = np.isin(labels, kept)
        yield name, standardised(features[rows]), labels[rows] == positive


def quadratic_program(rows):
    weights = cp.Variable(rows.shape[1])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(weights)), [rows @ weights >= 1])
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return 1 / np.linalg.norm(weights.value)


def against_cvxpy(name, features, labels):
    ours, limit = timed(lambda: max_margin(features, labels), 5)
    theirs, margin = timed(lambda: quadratic_program(signed(features, labels)), 3)
    found = limit.margin
    return [name, f"{found.value:.10f}", abs(found.value / margin - 1), found.high - found.low, ours, theirs / ours]


def exact(_: Path) -> None:
    columns = ["data", "margin", "relative difference", "certified width", "seconds", "cvxpy over ours"]
    print_table(columns, [against_cvxpy(*task) for task in separable_sets()])


def against_linear_svc(gap):
    generator = np.random.default_rng(0)
    features, normal = generator.normal(size=(220_000, 50)), generator.normal(size=50)
    scores = features @ normal / np.linalg.norm(normal)
    kept = np.flatnonzero(np.abs(scores) > gap)[:200_000]
    features, labels = features[kept], scores[kept] > 0
    # Neither side scales, and LinearSVC penalises its intercept as we do, so both aim at one direction.
    ours, limit = timed(lambda: max_margin(features, labels, scale=False), 3)
    yield [gap, "seatrial", ours, 1.0, limit.margin.value, 1.0]
    for penalty in (1, 1e3, 1e6):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            theirs, model = timed(lambda penalty=penalty: LinearSVC(C=penalty, random_state=0).fit(features, labels))
        score = limit.score(model.coef_, model.intercept_)
        yield [gap, f"LinearSVC, C = {penalty:g}", theirs, theirs / ours, score.margin, score.margin_share]


def large(_: Path) -> None:
    columns = ["planted gap", "200,000 x 50", "seconds", "over ours", "margin", "share of the maximum"]
    print_table(columns, [row for gap in (0.05, 0.0) for row in against_linear_svc(gap)])


def forecast_error(features, labels, loss):
    limit, rows = max_margin(features, labels, loss=loss), signed(features, labels)
    run = descend(limit, steps=1000)
    weights, path = np.zeros(rows.shape[1]), np.empty((300_000, rows.shape[1]))
    for step in range(len(path)):
        pull = expit(-(rows @ weights)) if loss == "logistic" else np.exp(-(rows @ weights))
        path[step] = weights = weights + run.learning_rate / len(rows) * (pull @ rows)
    real, compared = path @ limit.direction / np.linalg.norm(path, axis=1), ~run.observed & (run.steps < len(path))
    return np.abs(run.alignment[compared] - np.interp(run.steps[compared], np.arange(1, len(path) + 1), real)).max()


def forecast(_: Path) -> None:
    print("The worst difference in cosine, up to step 300,000, of a forecast made at step 1,000.\n")
    losses = ("logistic", "exponential")
    rows = [[name, *(forecast_error(*data, loss) for loss in losses)] for name, *data in separable_sets()]
    print_table(["data", *losses], rows)


def phases(_: Path) -> None:
    print("Steps to a cosine of 0.9 / 0.99 / 0.999. A ~ marks a forecast, and a dash is not within 100,000.\n")

    def cell(run):
        reached = [run.milestones[level] for level in (0.9, 0.99, 0.999)]
        return " / ".join(
            f"{each.steps:,.0f}" if each.observed else f"~{each.steps:.1e}" if each.steps else "-" for each in reached
        )

    rows = []
    for name, features, labels in separable_sets():
        limit = max_margin(features, labels)
        runs = [descend(limit), *(descend(limit, scheme=each, steps=100_000) for each in ("normalised", "momentum"))]
        rows.append([name, runs[0].alignment[0], *map(cell, runs)])
    print_table(["data", "cosine at step 1", "plain", "normalised", "momentum"], rows)


def linear_program(rows):
    count, width = rows.shape
    gains, bounds = np.r_[np.zeros(width), -np.ones(count)], [(None, None)] * width + [(0, 1)] * count
    limits = sparse.hstack([sparse.csr_array(-rows), sparse.eye_array(count)])
    return np.flatnonzero(linprog(gains, limits, np.zeros(count), bounds=bounds).x[width:] > 0.5)


def against_highs(name, features, labels):
    ours, limit = timed(lambda: max_margin(features, labels), 3)
    # Which rows can be separated does not depend on scaling, and the program is far faster while it is sparse.
    theirs, marked = timed(lambda: linear_program(signed(features, labels)))
    agree = np.array_equal(marked, limit.separable_rows)
    return [name, len(limit.conflict), len(limit.separable_rows), agree, ours, theirs / ours]


def overlap(data: Path) -> None:
    (flowers, kinds), (pixels, digits) = datasets.load_iris(return_X_y=True), datasets.load_digits(return_X_y=True)
    tasks = [
        ("iris, versicolor or virginica", flowers[50:], kinds[50:] == 2),
        ("digits, 8 or not", pixels, digits == 8),
    ]
    if (path := data / "tabular" / "adult_income.csv").exists():
        people = pd.read_csv(path, nrows=10_000)
        rich = (people.pop("income") == ">50K").to_numpy()
        tasks.append(("Adult, first 10,000 rows, one-hot", pd.get_dummies(people).to_numpy(float), rich))
    columns = ["data", "rows in the proof", "separable rows", "as HiGHS finds", "seconds", "HiGHS over ours"]
    print_table(columns, [against_highs(*task) for task in tasks])


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (exact, large, forecast, phases, overlap)})
