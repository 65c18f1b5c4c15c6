"""Graph recovery beside the graphical lasso and nodewise lasso: F1, speed, memory, consistency and the Sachs data.

The precision matrix is 0.3 A + (|smallest eigenvalue of 0.3 A| + 0.2) I, for an adjacency matrix A with random signs.
Seeds count from 0. The method's design and the peers' gammas were settled on seeds from 1,000.
The data folder holds graph/sachs.csv and graph/sachs_edges.csv; docs/methods/graph.md says where they come from.
The part `adult` reads tabular/adult_income.csv.
"""

import warnings
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
from graph_peers import glasso_cv, glasso_ebic, nodewise_lars, nodewise_lasso, nodewise_logistic
from harness import cpu_timed, peak_memory, print_table, run_parts
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array
from scipy.sparse.linalg import eigsh
from scipy.special import expit, ndtri
from scipy.stats import rankdata

from seatrial.data.graph import GraphRecovery

SHAPES = ("chain", "hub", "random", "scale-free")
# The usual gamma, the best over the four shapes, and the best on scale-free graphs.
GAMMAS = (1.0, 0.75, 0.6)


def signed_graph(shape, width, rng):
    upper, nodes = np.zeros((width, width)), np.arange(1, width)
    if shape == "chain":
        upper[nodes - 1, nodes] = 1
    elif shape == "hub":
        upper[nodes - nodes % 20, nodes] = nodes % 20 > 0
    elif shape == "random":
        upper += np.triu(rng.random((width, width)) < 3 / width, 1)
    elif shape == "scale-free":
        tree = nx.barabasi_albert_graph(width, 1, seed=int(rng.integers(2**30)))
        upper += np.triu(nx.to_numpy_array(tree, range(width)))
    upper *= rng.choice([-1, 1], upper.shape)
    return upper + upper.T


def gaussian(shape, width, count, seed):
    rng = np.random.default_rng(seed)
    links = 0.3 * signed_graph(shape, width, rng)
    lowest = eigsh(csr_array(links), 1, which="SA", v0=rng.normal(size=width))[0][0] if links.any() else 0
    factor = np.linalg.cholesky(links + (0.2 - lowest) * np.eye(width))
    return np.ascontiguousarray(solve_triangular(factor.T, rng.normal(size=(width, count))).T), links != 0


def log_normal(shape, width, count, seed):
    rows, truth = gaussian(shape, width, count, seed)
    return np.exp(rows), truth


def student(shape, width, count, seed):
    """Multivariate t with 5 degrees of freedom."""
    rows, truth = gaussian(shape, width, count, seed)
    return rows / np.sqrt(np.random.default_rng([seed, 1]).chisquare(5, (count, 1)) / 5), truth


def ising(shape, width, count, seed):
    """Couplings of +-0.4. Each row is a Gibbs chain of its own, after 100 sweeps."""
    rng = np.random.default_rng(seed)
    couplings = 0.4 * signed_graph(shape, width, rng)
    spins, neighbours = rng.choice([-1.0, 1.0], (width, count)), [np.flatnonzero(row) for row in couplings]
    for node in np.tile(np.arange(width), 100):
        field = couplings[node, neighbours[node]] @ spins[neighbours[node]]
        spins[node] = np.where(rng.random(count) < expit(2 * field), 1, -1)
    return spins.T, couplings != 0


def mixed(shape, width, count, seed):
    """Lee and Hastie's pairwise model. Every third column has 3 to 12 uneven categories, and a few have two."""
    rng = np.random.default_rng(seed)
    signs = signed_graph(shape, width, rng)
    sizes = np.where(np.arange(width) % 3 == 0, rng.integers(3, 13, width), np.where(np.arange(width) % 9 == 1, 2, 1))
    # Scaled by the degrees, or the numbers would have no joint density.
    degrees = np.maximum(np.abs(signs).sum(axis=1), 2)
    strengths, effects = 0.7 * signs / np.sqrt(np.outer(degrees, degrees)), {}
    for first, second in np.argwhere(np.triu(signs)):
        effect = rng.normal(size=(sizes[first], sizes[second]))
        for axis in np.flatnonzero(np.array(effect.shape) > 1):
            effect -= effect.mean(axis=axis, keepdims=True)
        effects[first, second] = strengths[first, second] * effect / np.sqrt((effect**2).mean())
        effects[second, first] = effects[first, second].T
    biases = [0.7 * rng.normal(size=size) * (size > 1) for size in sizes]
    state = [np.zeros((count, size)) for size in sizes]
    for node in np.tile(np.arange(width), 40):
        field = sum((state[other] @ effects[other, node] for other in np.flatnonzero(signs[node])), biases[node])
        if sizes[node] == 1:
            state[node] = field + rng.normal(size=(count, 1))
        else:
            state[node] = np.eye(sizes[node])[(field + rng.gumbel(size=(count, sizes[node]))).argmax(axis=1)]
    columns = [each[:, 0] if each.shape[1] == 1 else pd.Categorical(each.argmax(axis=1)) for each in state]
    return pd.DataFrame(dict(enumerate(columns))), signs != 0


def ours(rows, batch=None, **settings):
    return GraphRecovery(**settings).fit(rows, batch=batch).adjacency_.toarray() != 0


def normal_scores(rows):
    return ndtri(rankdata(rows, axis=0) / (len(rows) + 1))


def f1(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def mean_f1(method, draws):
    return float(np.mean([f1(method(rows), truth) for rows, truth in draws]))


def accuracy(_):
    print("Mean F1 of 50 draws, p = 100, n = 400")
    draws = [[gaussian(shape, 100, 400, seed) for seed in range(50)] for shape in SHAPES]
    methods = {"seatrial": ours, "seatrial, strict": partial(ours, mode="strict")}
    methods |= {f"nodewise lasso, gamma {gamma}": partial(nodewise_lasso, gamma=gamma) for gamma in GAMMAS}
    scores = {name: [mean_f1(method, each) for each in draws] for name, method in methods.items()}
    print_table(["method", *SHAPES, "mean"], [[name, *row, float(np.mean(row))] for name, row in scores.items()])
    for gamma in GAMMAS:
        leads = [f1(ours(rows), truth) - f1(nodewise_lasso(rows, gamma), truth) for rows, truth in draws[-1]]
        reach = 1.96 * np.std(leads, ddof=1) / np.sqrt(len(leads))
        print(f"Paired lead on scale-free graphs over gamma {gamma}: {np.mean(leads):.4f} +- {reach:.4f}")


def timing_rows(methods, draws):
    """Each method's F1 on each draw and its mean time, the best of its repeats."""
    rows = []
    for name, (method, repeats) in methods.items():
        method(draws[0][0][:, :20].copy())
        runs = [cpu_timed(partial(method, data), repeats) for data, _ in draws]
        graphs = [found if isinstance(found, np.ndarray) else found.adjacency_.toarray() != 0 for _, found in runs]
        scores = [float(f1(graph, truth)) for graph, (_, truth) in zip(graphs, draws, strict=True)]
        rows.append([name, *scores, float(np.mean([seconds for seconds, _ in runs]))])
    return [[*row, row[-1] / rows[0][-1]] for row in rows]


def fast_methods(repeats):
    return {
        "seatrial": (lambda rows: GraphRecovery(n_jobs=1).fit(rows), repeats),
        "seatrial, gaussian": (lambda rows: GraphRecovery("gaussian", n_jobs=1).fit(rows), repeats),
        "nodewise lasso, compiled": (nodewise_lasso, repeats),
        "the same, on ranks": (lambda rows: nodewise_lasso(normal_scores(rows)), repeats),
    }


def speed(_):
    print("F1 on one draw and mean CPU seconds on one thread, p = 100, n = 400")
    methods = fast_methods(100) | {
        "nodewise lasso, scikit-learn": (nodewise_lars, 2),
        "GraphicalLassoCV": (glasso_cv, 1),
    }
    draws = [gaussian(shape, 100, 400, 0) for shape in SHAPES]
    print_table(["method", *SHAPES, "seconds", "times ours"], timing_rows(methods, draws))


def _draw_and_fit():
    GraphRecovery().fit(gaussian("random", 2000, 1000, 0)[0])


def wide(_):
    print("F1 on one draw and mean CPU seconds on one thread, p = 2,000, n = 1,000")
    methods = fast_methods(3) | {"the same, raw, gamma 0.6": (partial(nodewise_lasso, gamma=0.6), 3)}
    draws = [gaussian(shape, 2000, 1000, 0) for shape in SHAPES]
    print_table(["method", *SHAPES, "seconds", "times ours"], timing_rows(methods, draws))
    print(
        f"Peak memory of a process that draws the random graph's data and fits: {peak_memory(_draw_and_fit)[0]:.0f} MB"
    )


def consistency(_):
    print("Share of 100 draws in which the graph is exactly right, p = 100")
    methods = {
        "seatrial": ours,
        "seatrial, strict": partial(ours, mode="strict"),
        "nodewise lasso, union": nodewise_lasso,
        "nodewise lasso, intersection": partial(nodewise_lasso, rule=np.logical_and),
    }
    cases = [("noise", 400), ("random", 400), ("random", 800), ("random", 1600), ("random", 6400)]
    right = np.zeros((len(methods), len(cases)))
    for place, (shape, count) in enumerate(cases):
        for seed in range(100):
            rows, truth = gaussian(shape, 100, count, seed)
            right[:, place] += [np.array_equal(method(rows), truth) for method in methods.values()]
    columns = ["method", *(f"{shape}, n = {count:,}" for shape, count in cases)]
    print_table(columns, [[name, *shares] for name, shares in zip(methods, right / 100, strict=True)])


def families(_):
    print("Mean F1, p = 100: 10 draws a shape; Ising 3, and 1 for its peer")
    rows = []
    for draw, count in ((log_normal, 1000), (student, 1000), (student, 4000), (ising, 1000)):
        draws = [[draw(shape, 100, count, seed) for seed in range(3 if draw is ising else 10)] for shape in SHAPES]
        methods = {"seatrial": (ours, None), "nodewise lasso": (nodewise_lasso, None)}
        if draw is ising:
            methods["nodewise l1-logistic"] = nodewise_logistic, 1
        else:
            methods["nodewise lasso on ranks"] = lambda data: nodewise_lasso(normal_scores(data)), None
            methods["seatrial, gaussian"] = partial(ours, family="gaussian"), None
        for name, (method, most) in methods.items():
            scores = [mean_f1(method, each[:most]) for each in draws]
            rows.append([f"{draw.__name__}, n = {count:,}", name, *scores, float(np.mean(scores))])
    print_table(["data", "method", *SHAPES, "mean"], rows)


def one_hot(method, table):
    """A method for numbers, on an indicator for all categories but the commonest. An edge at any is the column's."""
    parts = [
        normal_scores(cells.to_numpy()[:, None])
        if pd.api.types.is_numeric_dtype(cells)
        else pd.get_dummies(cells.astype(object).fillna("gap")).pipe(
            lambda wide: wide.drop(columns=wide.sum().idxmax())
        )
        for _, cells in table.items()
    ]
    owners = np.repeat(np.eye(len(parts)), [part.shape[1] for part in parts], axis=0)
    return (owners.T @ method(np.hstack(parts, dtype=float)) @ owners > 0) & ~np.eye(len(parts), dtype=bool)


MIXED_METHODS = {
    "seatrial": ours,
    "seatrial on integer codes": lambda table: ours(
        table.apply(lambda cells: cells if cells.dtype.kind in "if" else pd.factorize(cells, sort=True)[0])
    ),
    "seatrial on indicators": partial(one_hot, partial(ours, family="gaussian")),
} | {
    f"nodewise lasso on indicators, gamma {gamma}": partial(one_hot, partial(nodewise_lasso, gamma=gamma))
    for gamma in (0.5, 1.0, 1.5)
}


def categories(_):
    print("Mean F1 over the four shapes (false edges a graph), p = 30 of which 10 nominal, 5 draws a shape")
    counts, rows = (300, 1000, 5000), {name: [] for name in MIXED_METHODS}
    for count in counts:
        draws = [mixed(shape, 30, count, seed) for shape in SHAPES for seed in range(5)]
        for name, method in MIXED_METHODS.items():
            graphs = [(method(table), truth) for table, truth in draws]
            false = np.mean([(found & ~truth).sum() / 2 for found, truth in graphs])
            rows[name].append(f"{np.mean([f1(*each) for each in graphs]):.3f} ({false:.1f})")
    print_table(["method", *(f"n = {count:,}" for count in counts)], [[name, *row] for name, row in rows.items()])
    table, truth = mixed("random", 300, 2000, 0)
    seconds, found = cpu_timed(partial(ours, table), 1)
    print(f"p = 300 of which 100 nominal, n = 2,000: F1 {f1(found, truth):.3f} in {seconds:.1f} CPU seconds")


def adult(folder):
    print("Adult: CPU seconds and edges; then, on 4,000 rows with a shuffled copy of each nominal column, 3 draws")
    table, rng, rows = pd.read_csv(folder / "tabular" / "adult_income.csv"), np.random.default_rng(0), []
    nominal, draws = [name for name in table.select_dtypes(exclude="number") if table[name].nunique() > 2], []
    for _ in range(3):
        some = table.sample(4000, random_state=rng)
        draws.append(some.assign(**{f"shuffled_{name}": rng.permutation(some[name].to_numpy()) for name in nominal}))
    for name, method in MIXED_METHODS.items():
        false = np.mean([np.tril(method(draw))[table.shape[1] :].sum() for draw in draws])
        seconds, found = cpu_timed(partial(method, table), 1)
        rows.append([name, seconds, int(found.sum() // 2), float(false)])
    print_table(["method", "seconds", "edges", "edges at shuffled columns"], rows)


def sachs(folder):
    print("F1 (edges in the reference / edges found), on normal scores")
    table = pd.read_csv(folder / "graph" / "sachs.csv")
    experiment, cells = table.pop("experiment").to_numpy(), table.to_numpy()
    reference = nx.from_pandas_edgelist(pd.read_csv(folder / "graph" / "sachs_edges.csv"))
    truth, baseline = nx.to_numpy_array(reference, list(table)) > 0, cells[experiment == experiment[0]]
    within = np.concatenate([normal_scores(cells[experiment == name]) for name in np.unique(experiment)])
    found = {"seatrial": [ours(cells, experiment), ours(cells), ours(baseline)]}
    peers = {"GraphicalLassoCV": glasso_cv, "graphical lasso, EBIC": glasso_ebic, "nodewise lasso": nodewise_lasso}
    for name, peer in peers.items():
        found[name] = [peer(rows) for rows in (within, normal_scores(cells), normal_scores(baseline))]
    rows = [
        [name, *(f"{f1(graph, truth):.2f} ({(graph & truth).sum() // 2} / {graph.sum() // 2})" for graph in graphs)]
        for name, graphs in found.items()
    ]
    print_table(["method", "within experiments", "stacked", "baseline rows"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(
        __doc__,
        {part.__name__: part for part in (accuracy, speed, wide, consistency, families, categories, adult, sachs)},
    )
