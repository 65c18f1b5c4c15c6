"""Procrustes-Wasserstein matching beside its peers and beside an oracle that knows the map.

Column i of a Gaussian cloud has variance i^-exponent. Noise is a multiple of the root mean variance of a column.
`shapes` and `clutter` read DATA/shapes: spot, fish, koala, boot, wingnut and torus of github.com/odedstein/meshes.
`encoders` embeds sentences from DATA/text.
"""

import itertools
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from harness import cpu_timed, peak_memory, print_table, run_parts, timed
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group
from sentence_embeddings import MINILM, MPNET, embeddings

from seatrial.core.errors import SeatrialWarning
from seatrial.data.procrustes import align

warnings.simplefilter("ignore", SeatrialWarning)
SHAPE_NOISE = 0.005


def gaussian(n, d, exponent, random):
    return random.normal(size=(n, d)) * np.arange(1, d + 1) ** (-exponent / 2)


def planted(x, noise, random):
    """A turned, shuffled and noisy copy, each row's place in it, and the turn."""
    turn, places, y = ortho_group.rvs(x.shape[1], random_state=random), random.permutation(len(x)), np.empty_like(x)
    y[places] = x @ turn + noise * np.sqrt(x.var(axis=0).mean()) * random.normal(size=x.shape)
    return y, places, turn


def problem(n, d, exponent, noise, seed):
    random = np.random.default_rng(seed)
    x = gaussian(n, d, exponent, random)
    return x, *planted(x, noise, random)


def oracle(x, y, places, turn):
    """SciPy's optimal matching under the true map. A large cloud is offered 8 neighbours and the true partner."""
    image = x @ turn
    if len(x) <= 3000:
        return linear_sum_assignment(cdist(image, y, "sqeuclidean"))[1]
    columns = KDTree(y).query(image, 8)[1]
    missing = (columns != places[:, None]).all(axis=1)
    columns[missing, -1] = places[missing]
    costs = ((image[:, None] - y[columns]) ** 2).sum(axis=2)
    # Whole numbers, on which SciPy's solver cannot cycle.
    weights = 1 + np.round(1e4 * costs / np.median(costs))
    graph = csr_array((weights.ravel(), columns.ravel(), np.arange(0, columns.size + 1, 8)), shape=(len(x), len(y)))
    return min_weight_full_bipartite_matching(graph)[1]


def right(matching, places):
    return 100 * float((matching[: len(places)] == places).mean())


def polar(matrix):
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def alternated(x, y, matching):
    """Optimal maps and optimal assignments in turn, until the matching stays."""
    for _ in range(100):
        earlier, matching = matching, linear_sum_assignment(cdist(x @ polar(x.T @ y[matching]), y, "sqeuclidean"))[1]
        if np.array_equal(earlier, matching):
            break
    return matching


def gromov_wasserstein(x, y, metric="sqeuclidean"):
    import ot

    return ot.gromov.gromov_wasserstein(cdist(x, x, metric), cdist(y, y, metric)).argmax(axis=1)


def ping_pong(x, y, steps=100):
    """Our version of Even et al. (2024): Frank-Wolfe on |X X' P - P Y Y'|^2 (exact steps), then alternation."""
    plan = np.full((len(x), len(y)), 1 / len(x))

    def misfit(of):
        return x @ (x.T @ of) - (of @ y) @ y.T

    for _ in range(steps):
        residual = misfit(plan)
        move = np.eye(len(x))[linear_sum_assignment(misfit(residual))[1]] - plan
        change = misfit(move)
        plan += np.clip(-np.vdot(residual, change) / np.vdot(change, change), 0, 1) * move
    return alternated(x, y, linear_sum_assignment(cdist(x @ polar(x.T @ plan @ y), y, "sqeuclidean"))[1])


def icp(x, y):
    """Iterative closest points from the identity, then one assignment."""
    turn, nearest = np.eye(x.shape[1]), None
    for _ in range(100):
        earlier, nearest = nearest, ((y**2).sum(axis=1) - 2 * x @ turn @ y.T).argmin(axis=1)
        if np.array_equal(earlier, nearest):
            break
        turn = polar(x.T @ y[nearest])
    return linear_sum_assignment(cdist(x @ turn, y, "sqeuclidean"))[1]


METHODS = {
    "seatrial": lambda x, y: align(x, y).matching,
    "POT Gromov-Wasserstein": gromov_wasserstein,
    "the same on plain distances": lambda x, y: gromov_wasserstein(x, y, "euclidean"),
    "the first, then alternation": lambda x, y: alternated(x, y, gromov_wasserstein(x, y)),
    "ping-pong": ping_pong,
    "ICP": icp,
}


def peers(_: Path) -> None:
    settings, rows = [(50, 1, 0.8), (3, 1, 0.05)], []
    problems = [[problem(500, *setting, seed) for seed in range(3)] for setting in settings]
    for name, method in METHODS.items():
        method(*problem(40, 5, 1, 0.1, 0)[:2])
        rows.append([name])
        for cases in problems:
            runs = [(timed(lambda x=x, y=y, run=method: run(x, y)), places) for x, y, places, _ in cases]
            share = np.mean([right(matching, places) for (_, matching), places in runs])
            rows[-1].append(f"{share:.1f}% in {np.mean([seconds for (seconds, _), _ in runs]):.3f} s")
    rows.append(["oracle", *(f"{np.mean([right(oracle(*c), c[2]) for c in cases]):.1f}%" for cases in problems)])
    print_table(["500 rows, 3 seeds", *(f"d {d}, exponent {a}, noise {noise}" for d, a, noise in settings)], rows)


def recovery(_: Path) -> None:
    """The paper's claim: a falling spectrum makes recovery easier. Also whether the verdict is honest."""
    noises, rows, verdicts = (0.3, 0.5, 0.8), [], []
    for d, exponent in [(10, 0), (10, 1), (50, 0), (50, 1), (50, 2)]:
        rows.append([f"{d}, {exponent}"])
        for noise in noises:
            cases = [problem(500, d, exponent, noise, seed) for seed in range(5)]
            fits = [align(x, y) for x, y, _, _ in cases]
            shares = [right(fit.matching, case[2]) for fit, case in zip(fits, cases, strict=True)]
            verdicts += [(fit.trusted, share) for fit, share in zip(fits, shares, strict=True)]
            rows[-1].append(f"{np.mean(shares):.0f} / {np.mean([right(oracle(*case), case[2]) for case in cases]):.0f}")
    print_table(["d, exponent (500 rows, 5 seeds; % right, ours / oracle)", *(f"noise {z}" for z in noises)], rows)
    trusted, doubted = ([share for verdict, share in verdicts if verdict == side] for side in (True, False))
    print(f"Trusted: {len(trusted)} runs, the worst {min(trusted):.1f}% right.")
    print(f"Doubted: {len(doubted)} runs, of which {sum(share >= 90 for share in doubted)} were 90% right or more.")
    cases = (problem(500, 50, 1, 0.8, seed) for seed in range(20))
    shares = [right(align(x, y).matching, places) for x, y, places, _ in cases]
    print(f"d 50, exponent 1, noise 0.8, 20 seeds: mean {np.mean(shares):.2f}%, worst {min(shares):.1f}%.")


def large_run(n, d, noise):
    x, y, places, _ = problem(n, d, 1, noise, 0)
    align(*problem(5000, 8, 1, 0.1, 0)[:2])  # Loads the compiled kernels.
    seconds, fit = timed(lambda: align(x, y))
    return seconds, right(fit.matching, places)


def large(_: Path) -> None:
    rows = []
    for n, d, noise in [(50_000, 32, 0.3), (500_000, 32, 0.3), (200_000, 3, 0.002), (3000, 576, 0.5)]:
        megabytes, (seconds, share) = peak_memory(large_run, n, d, noise)
        rows.append([f"{n:,} x {d}", noise, f"{share:.3f}", f"{seconds:.2f}", f"{megabytes:.0f}"])
    print_table(["cloud", "noise", "% right", "seconds", "peak MB of the process"], rows)


def read_shapes(data: Path):
    from seatrial.io.points import read_points

    paths = sorted(path for path in (data / "shapes").iterdir() if path.suffix in (".ply", ".obj", ".off", ".xyz"))
    return {path.name: read_points(path).values for path in paths}


def shapes(data: Path) -> None:
    align(*problem(5000, 3, 1, 0.01, 0)[:2])
    rows = []
    for name, x in read_shapes(data).items():
        runs = []
        for seed in range(3):
            y, places, turn = planted(x, SHAPE_NOISE, np.random.default_rng(seed))
            seconds, fit = timed(lambda x=x, y=y: align(x, y))
            runs.append((right(fit.matching, places), right(oracle(x, y, places, turn), places), seconds, fit.trusted))
        ours, best, seconds, trusted = np.array(runs).T
        figures = (ours.mean(), best.mean(), (best - ours).max(), seconds.mean())
        rows.append([name, f"{len(x):,}", *(f"{each:.2f}" for each in figures), int(trusted.sum())])
    print_table(["shape", "rows", "% right", "oracle", "worst gap", "seconds", "trusted of 3"], rows)


def with_clutter(points, random):
    """A tenth more rows, at 5 times the cloud's spread."""
    spread = 5 * np.sqrt(points.var(axis=0).mean())
    return np.vstack([points, points.mean(axis=0) + spread * random.normal(size=(len(points) // 10, points.shape[1]))])


def clutter(data: Path) -> None:
    """Clouds of unequal size: a random half, and far clutter in one cloud or in both."""
    random = np.random.default_rng(0)
    clouds = {f"2,000 x {d}, noise {z}": (gaussian(2000, d, 1, random), z) for d, z in [(10, 0.2), (50, 0.2)]}
    clouds |= {name: (x, SHAPE_NOISE) for name, x in read_shapes(data).items() if name != "torus.off"}
    rows = []
    for name, (x, noise) in clouds.items():
        runs, trusted = [], 0
        for seed in range(1, 4):
            random = np.random.default_rng(seed)
            y, places, _ = planted(x, noise, random)
            half, cluttered = random.permutation(len(x))[: len(x) // 2], with_clutter(y, random)
            cases = [(x, y, places), (x[half], y, places[half]), (x, cluttered, places)]
            cases.append((with_clutter(x, random), cluttered, places))
            fits = [(align(ours, theirs), truth) for ours, theirs, truth in cases]
            runs.append([right(fit.matching, truth) for fit, truth in fits])
            trusted += sum(fit.trusted for fit, _ in fits)
        rows.append([name, *(f"{worst:.1f}" for worst in np.min(runs, axis=0)), trusted])
    print_table(
        ["% right, worst of 3 seeds", "whole", "half of X", "clutter in Y", "clutter in both", "trusted of 12"], rows
    )


def unrelated(_: Path) -> None:
    """Two independent samples of one law have no true matching."""
    laws = [
        lambda n, d, random: gaussian(n, d, 1, random),
        lambda n, d, random: random.random((n, d)),
        lambda n, d, random: gaussian(n, d, 1, random) / np.sqrt(random.chisquare(3, (n, 1))),
    ]
    rows = []
    for n, d in [(8, 2), (10, 50), (30, 3), (30, 8), (40, 50), (100, 20), (300, 2), (300, 3), (300, 50)]:
        randoms = [np.random.default_rng(seed) for seed in range(3 if n < 100 else 1)]
        fits = [align(law(n, d, random), law(n, d, random)) for law in laws for random in randoms]
        rows.append([f"{n} x {d}", len(fits), sum(not fit.trusted for fit in fits)])
    print_table(["Gaussian, uniform and Student clouds", "runs", "warned"], rows)


def lattice(random):
    """A box of a square, stretched, sheared, honeycomb or centred lattice, in 2 to 5 dimensions."""
    d = random.choice([2, 2, 3, 3, 4, 5])
    sides = random.integers(*{2: (8, 26), 3: (4, 10), 4: (3, 6), 5: (2, 5)}[d], size=d)
    points = np.array(list(itertools.product(*map(range, sides))), float)
    kind = random.integers(5)
    if kind == 1:
        return points * random.uniform(1, 1.6, d)
    if kind == 2:
        return points @ (np.eye(d) + np.triu(random.uniform(-0.5, 0.5, (d, d)), 1))
    if kind == 3 and d == 2:
        return points[(points[:, 0] - points[:, 1]) % 3 > 0] @ [[1, 0], [0.5, 0.75**0.5]]
    return points[points.sum(axis=1) % 2 == 0] if kind == 4 and len(points) > 200 else points


def carved_lattice(random):
    """A lattice without symmetry, so that one answer can be the only one: sites are missing, or corners cut off."""
    points = lattice(random)
    if random.random() < 0.5:
        return points[random.random(len(points)) < random.uniform(0.7, 0.97)]
    return cropped(cropped(points, 0.85, random)[0], 0.85, random)[0]


def symmetric_shape(random):
    """A torus, cylinder, helix, hypercube, wheel of equal arms, or random cloud beside its mirror image."""
    kind, around, along = random.integers(6), random.integers(12, 32), random.integers(6, 14)
    u, v = (grid.ravel() for grid in np.meshgrid(np.arange(around) / around, np.arange(along) / along))
    u, v = 2 * np.pi * u, 2 * np.pi * v
    if kind == 0:
        return np.column_stack([(2.5 + np.cos(v)) * np.cos(u), (2.5 + np.cos(v)) * np.sin(u), np.sin(v)])
    if kind == 1:
        return np.column_stack([np.cos(u), np.sin(u), v * random.uniform(0.3, 1)])
    if kind == 2:
        angles = np.arange(around * along) * random.uniform(0.2, 0.6)
        return np.column_stack([np.cos(angles), np.sin(angles), 0.08 * angles])
    if kind == 3:
        return np.array(list(itertools.product([0.0, 1.0], repeat=random.integers(5, 9))))
    if kind == 4:
        arms = random.integers(2, 9)
        wheel = np.outer(random.normal(size=(50, 2)) @ [1, 1j] + 2, np.exp(2j * np.pi * np.arange(arms) / arms)).ravel()
        return np.column_stack([wheel.real, wheel.imag])
    half = gaussian(150, random.choice([2, 3, 6, 20]), 1, random)
    return np.vstack([half, half * np.r_[np.ones(half.shape[1] - 1), -1]])


def cropped(points, share, random):
    """The rows on one side of a plane, or those around one row, and their numbers."""
    by_plane = random.random() < 0.7
    order = points @ random.normal(size=points.shape[1]) if by_plane else cdist([random.choice(points)], points)[0]
    rows = np.argsort(order)[: int(share * len(points))]
    return points[rows], rows


def repetitive_run(family, seed):
    """The verdict on a cloud or a crop of it, and whether under nine tenths of the oracle's rows are right."""
    random = np.random.default_rng(seed)
    whole = family(random)
    spacing = np.median(KDTree(whole).query(whole, 2)[0][:, 1])
    noise = random.choice([0, 0.005, 0.02, 0.05, 0.1]) * spacing / np.sqrt(whole.var(axis=0).mean())
    y, places, turn = planted(whole, noise, random)
    x, rows = cropped(whole, 1 if random.random() < 0.2 else random.uniform(0.3, 0.95), random)
    options = {"scale": random.random() < 0.2, "reflection": np.linalg.det(turn) < 0 or random.random() < 0.5}
    fit = align(x, y, **options)
    return fit.doubt, right(fit.matching, places[rows]) < 0.9 * right(oracle(x, y, places[rows], turn), places[rows])


def repetitive(_: Path) -> None:
    """Clouds on which many maps pair most rows. No constant was chosen on these seeds."""
    rows = []
    for family, first, runs in [(lattice, 40_000, 200), (carved_lattice, 50_000, 150), (symmetric_shape, 60_000, 150)]:
        verdicts = [repetitive_run(family, seed) for seed in range(first, first + runs)]
        trusted = [wrong for doubt, wrong in verdicts if doubt is None]
        rows.append([family.__name__, runs, len(trusted) - sum(trusted), sum(trusted), runs - len(trusted)])
    print_table(["family", "runs", "trusted and right", "trusted and wrong", "doubted"], rows)


def encoders(data):
    """MiniLM's 384 dimensions against MPNet's 768, shuffled and with no pairs."""
    articles, plays = data / "text" / "wikitext2-test.txt", data / "text" / "tinyshakespeare.txt"
    texts = {
        "Wikipedia": (embeddings(articles, MINILM, 4000)[:2000], embeddings(articles, MPNET, 2000)),
        "Shakespeare": (embeddings(plays, MINILM, 2000)[:1000], embeddings(plays, MPNET, 1000)),
    }
    table = []
    for name, rows, strays, seeds in [
        ("Wikipedia", 1000, 0, 3),
        ("Shakespeare", 1000, 0, 1),
        ("Shakespeare", 500, 0, 3),
        ("Wikipedia", 200, 0, 3),
        ("Wikipedia", 800, 24, 2),
        ("Shakespeare", 500, 100, 2),
        ("Shakespeare", 500, 500, 2),
        ("Shakespeare", 60, 60, 10),
    ]:
        (x, y), runs = texts[name], []
        for seed in range(100, 100 + seeds):
            random = np.random.default_rng(seed)
            order = random.permutation(len(x))
            ours, theirs, new = order[:rows], random.permutation(order[strays : rows + strays]), order[rows + strays :]
            seconds, fit = cpu_timed(partial(align, x[ours], y[theirs], jobs=1))
            wrong = theirs[fit.matching] != ours
            found = cdist(fit.transform(x[new]), y[new], "cosine").argmin(axis=1) if len(new) >= 500 else None
            new_right = np.nan if found is None else right(found, np.arange(len(new)))
            runs.append(
                [100 - 100 * wrong.mean(), fit.trusted, (wrong & ~fit.outliers).sum() * fit.trusted, new_right, seconds]
            )
        matched, trusted, unmarked, new_right, seconds = np.array(runs).T
        cells = [
            matched.min(),
            matched.max(),
            f"{trusted.sum():.0f} of {seeds}",
            int(unmarked.sum()),
            new_right.min(),
            seconds.mean(),
        ]
        table.append([name, rows, strays, *cells])
    print_table(
        [
            "text",
            "rows",
            "without a partner",
            "% right: worst",
            "best",
            "trusted",
            "trusted, wrong and no outlier",
            "% of new rows right",
            "CPU s",
        ],
        table,
    )
    x, y = (each[:1000].astype(float) for each in texts["Wikipedia"])
    order = np.random.default_rng(0).permutation(1000)
    for metric in ("sqeuclidean", "euclidean", "cosine"):
        seconds, matching = cpu_timed(
            partial(gromov_wasserstein, x - x.mean(axis=0), y[order] - y.mean(axis=0), metric)
        )
        print(
            f"Gromov-Wasserstein, {metric}, 1,000 rows: {right(order[matching], np.arange(1000))}% in {seconds:.1f} s"
        )


if __name__ == "__main__":
    run_parts(
        __doc__,
        {part.__name__: part for part in (peers, recovery, large, shapes, clutter, unrelated, repetitive, encoders)},
    )
