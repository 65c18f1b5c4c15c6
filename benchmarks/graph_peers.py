"""The peers of `seatrial graph`. Each takes (n, p) rows and returns an adjacency matrix.

The strongest, nodewise lasso with EBIC, is built twice: on scikit-learn's LARS as a user would, and compiled, with
every shortcut that we know, as the hardest test of speed. Both refit each support by least squares.
"""

import math

import numpy as np
from numba import njit
from sklearn.covariance import GraphicalLassoCV, graphical_lasso
from sklearn.linear_model import LogisticRegression, lars_path_gram

PATH_STEPS = 30
PATIENCE = 5


def correlations(rows):
    centred = rows - rows.mean(axis=0)
    centred /= np.sqrt(np.einsum("ij,ij->j", centred, centred))
    return centred.T @ centred


def nodewise_lasso(rows, gamma=1.0, rule=np.logical_or):
    """The adjacency matrix, by coordinate descent down a path of penalties."""
    count, width = rows.shape
    gram, chosen = correlations(rows), np.zeros((width, width), bool)
    price = math.log(count) + 2 * gamma * math.log(width)
    _paths(gram, count, price, chosen)
    return rule(chosen, chosen.T)


@njit(fastmath=True)
def _paths(gram, count, price, chosen):
    width = len(gram)
    for node in range(width):
        gradient, slopes = gram[node].copy(), np.zeros(width)
        gradient[node] = 0.0
        active, size, is_active = np.empty(width, np.intp), 0, np.zeros(width, np.bool_)
        is_active[node] = True
        penalty, best, best_size, scored = np.abs(gradient).max(), 0.0, 0, np.empty(0, np.intp)
        for _ in range(PATH_STEPS):
            penalty *= 0.03 ** (1 / PATH_STEPS)
            while True:
                for column in range(width):
                    if abs(gradient[column]) > penalty and not is_active[column]:
                        active[size], is_active[column] = column, True
                        size += 1
                before = slopes[active[:size]]
                _descend(gram, active[:size], gradient[active[:size]], slopes, penalty)
                for place in range(size):
                    moved, row = slopes[active[place]] - before[place], gram[active[place]]
                    if moved:
                        for column in range(width):
                            gradient[column] -= moved * row[column]
                if not _violated(gradient, is_active, penalty):
                    break
            support = active[:size][slopes[active[:size]] != 0]
            if np.array_equal(support, scored):
                continue
            scored = support
            score = count * math.log(_refit(gram, support, node)) + price * len(support)
            if score < best:
                best, best_size = score, len(support)
                chosen[node] = slopes != 0
            if len(support) > min(best_size + PATIENCE + best_size // 2, count // 2):
                break


@njit(fastmath=True)
def _violated(gradient, is_active, penalty):
    found = 0
    for column in range(len(gradient)):
        found += (abs(gradient[column]) > penalty) & ~is_active[column]
    return found > 0


@njit(fastmath=True)
def _descend(gram, active, gradient, slopes, penalty):
    for _ in range(200):
        largest = 0.0
        for place, column in enumerate(active):
            free = slopes[column] + gradient[place]
            moved = math.copysign(max(abs(free) - penalty, 0.0), free) - slopes[column]
            if moved:
                slopes[column] += moved
                for other in range(len(active)):
                    gradient[other] -= moved * gram[column, active[other]]
                largest = max(largest, abs(moved))
        if largest < 1e-4:
            return


@njit(fastmath=True)
def _refit(gram, support, node):
    """The residual sum of squares: the last pivot of Gaussian elimination."""
    members = np.append(support, node)
    block = np.empty((len(members), len(members)))
    for row in range(len(members)):
        for column in range(row + 1):
            block[row, column] = gram[members[row], members[column]]
    for pivot in range(len(support)):
        for row in range(pivot + 1, len(members)):
            ratio = block[row, pivot] / block[pivot, pivot]
            for column in range(pivot + 1, row + 1):
                block[row, column] -= ratio * block[column, pivot]
    return max(block[-1, -1], 1e-12)


def nodewise_lars(rows, gamma=1.0, steps=30):
    """The same on scikit-learn's exact lasso path."""
    count, width = rows.shape
    gram, chosen = correlations(rows), np.zeros((width, width), bool)
    price = math.log(count) + 2 * gamma * math.log(width)
    for node in range(width):
        rest = np.delete(np.arange(width), node)
        path = lars_path_gram(
            gram[node, rest], gram[np.ix_(rest, rest)], n_samples=count, max_iter=steps, method="lasso"
        )[2]
        supports = [rest[slopes != 0] for slopes in path.T]
        scores = [count * math.log(_refit(gram, support, node)) + price * len(support) for support in supports]
        chosen[node, supports[np.argmin(scores)]] = True
    return chosen | chosen.T


def _edges_of(precision):
    return (precision != 0) & ~np.eye(len(precision), dtype=bool)


def glasso_cv(rows):
    standard = (rows - rows.mean(axis=0)) / rows.std(axis=0)
    return _edges_of(GraphicalLassoCV().fit(standard).precision_)


def glasso_ebic(rows, gamma=0.5):
    count, width = rows.shape
    gram, price = correlations(rows), math.log(count) + 4 * gamma * math.log(width)

    def ebic(precision):
        return (
            count * ((gram * precision).sum() - np.linalg.slogdet(precision)[1])
            + price * _edges_of(precision).sum() / 2
        )

    penalties = np.abs(gram - np.eye(width)).max() * np.geomspace(1, 0.01, 30)
    return _edges_of(min((graphical_lasso(gram, penalty)[1] for penalty in penalties), key=ebic))


def nodewise_logistic(rows, gamma=1.0):
    """l1-penalised logistic regressions on columns of -1 and 1, each support refitted and chosen by EBIC."""
    count, width = rows.shape
    chosen, price = np.zeros((width, width), bool), math.log(count) + 2 * gamma * math.log(width)
    for node in range(width):
        rest, signs = np.delete(np.arange(width), node), rows[:, node]
        best, scored = 2 * count * math.log(2), ()
        for strength in np.geomspace(5, 40, 8) / count:
            lasso = LogisticRegression(C=strength, l1_ratio=1, solver="liblinear", random_state=0)
            support = rest[lasso.fit(rows[:, rest], signs).coef_[0] != 0]
            if tuple(support) in (scored, ()):
                continue
            scored, used = tuple(support), rows[:, support]
            logits = LogisticRegression(C=100, solver="liblinear").fit(used, signs).decision_function(used)
            if (score := 2 * np.logaddexp(0, -signs * logits).sum() + price * len(support)) < best:
                best, chosen[node] = score, np.isin(np.arange(width), support)
    return chosen | chosen.T
