"""The Chamfer distance beside exact peers on the same threads, its coverage, and its memory when streaming.

The data folder needs shapes/koala.ply and shapes/spot.obj. Brute-force peers are timed on some of the queries, and
scaled up. Our times are the median of three seeds after a first call, so they leave out imports and compilation.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import peak_memory, print_table, run_parts, timed

from seatrial.core.parallel import thread_map, worker_count
from seatrial.data.chamfer import chamfer


def mixture(rows, columns, seed=0):
    """Two sets from the same 100 Gaussian clusters."""
    rng = np.random.default_rng(seed)
    centres = 2 * np.random.default_rng(0).standard_normal((100, columns), np.float32)
    return [centres[rng.integers(100, size=rows)] + rng.standard_normal((rows, columns), np.float32) for _ in "ab"]


def patches(rows):
    """8 x 8 patches of scikit-learn's photograph of a temple, from different places."""
    from sklearn.datasets import load_sample_image

    windows = np.lib.stride_tricks.sliding_window_view(load_sample_image("china.jpg"), (8, 8, 3))[:, :, 0]
    places = np.random.default_rng(0).permutation(windows.shape[0] * windows.shape[1])[: 2 * rows]
    return windows[np.divmod(places, windows.shape[1])].reshape(2, rows, -1).astype(np.float32)


def surface(path, rows, seed):
    """Points spread evenly over a mesh that is centred and scaled to a unit radius."""
    import meshio

    if path.suffix == ".obj":  # meshio refuses an OBJ file with more texture coordinates than vertices.
        lines = [line.split() for line in path.read_text().splitlines()]
        vertices = np.array([line[1:4] for line in lines if line[:1] == ["v"]], float)
        faces = np.array([[int(each.split("/")[0]) - 1 for each in line[1:4]] for line in lines if line[:1] == ["f"]])
    else:
        mesh = meshio.read(path)
        vertices, faces = mesh.points.astype(float), mesh.cells_dict["triangle"]
    vertices -= vertices.mean(axis=0)
    corners, rng = vertices[faces] / np.linalg.norm(vertices, axis=1).max(), np.random.default_rng(seed)
    areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1)
    chosen = corners[rng.choice(len(faces), rows, p=areas / areas.sum())]
    return np.einsum("ij,ijk->ik", rng.dirichlet([1, 1, 1], rows), chosen)


def ours(a, b, **options):
    chamfer(a[:12_000], b[:12_000], **options | {"exact": False})
    runs = [timed(partial(chamfer, a, b, seed=seed, **options)) for seed in range(3)]
    return statistics.median(seconds for seconds, _ in runs), runs[0][1].distance


def with_faiss(a, b, queries=4096):
    import faiss

    a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
    return timed(lambda: faiss.knn(a[:queries], b, 1), 2)[0] * len(a) / len(a[:queries])


def with_cdist(a, b, p, queries):
    from scipy.spatial.distance import cdist

    how = {"metric": "cityblock"} if p == 1 else {"metric": "minkowski", "p": p}
    parts, b = np.array_split(a[:queries].astype(float), worker_count(None)), b.astype(float)
    return timed(lambda: thread_map(lambda part: cdist(part, b, **how).min(axis=1), parts))[0] * len(a) / queries


def with_ckdtree(a, b, repeats=1):
    """The quicker of SciPy's default tree and the one that is quickest to build."""
    from scipy.spatial import cKDTree

    def search(careful):
        return cKDTree(b, balanced_tree=careful, compact_nodes=careful).query(a, workers=-1)

    return min(timed(partial(search, careful), repeats)[0] for careful in (True, False))


def with_pykdtree(a, b, queries=None, repeats=2):
    from pykdtree.kdtree import KDTree

    building, tree = timed(lambda: KDTree(b), repeats)
    return building + timed(lambda: tree.query(a[:queries]), repeats)[0] * len(a) / len(a[:queries])


def euclidean(_):
    tame = mixture(100_000, 128)
    rows = []
    for name, (a, b), variants in [
        ("mixture, d = 128", tame, [{}, {"eps": 0.05}, {"sketch": "toeplitz"}, {"metric": "angular"}]),
        ("one Gaussian, d = 128", np.random.default_rng(0).standard_normal((2, 100_000, 128), np.float32), [{}]),
        ("image patches, d = 192", patches(100_000), [{}]),
    ]:
        peer = with_faiss(a, b)
        for options in variants:
            seconds, found = ours(a, b, **options)
            rows.append([name, options or "", found.n, seconds, peer, peer / seconds])
    seconds, peer = timed(lambda: chamfer(tame[0][:4096], tame[1], exact=True), 2)[0] * 100_000 / 4096, rows[0][4]
    rows.append(["mixture, d = 128", "exact (scaled)", "", seconds, peer, peer / seconds])
    print_table(["100,000 rows", "options", "draws", "seconds", "faiss", "times faster"], rows)


def growth(_):
    a, b = mixture(1_000_000, 128)
    times = {rows: ours(a[:rows], b[:rows])[0] for rows in (30_000, 100_000, 300_000, 1_000_000)}
    print_table(["rows", "seconds", "microseconds a row"], [[n, each, 1e6 * each / n] for n, each in times.items()])
    print(f"Time grows as rows to the power {np.polyfit(np.log(list(times)), np.log(list(times.values())), 1)[0]:.2f}.")


def lp(_):
    a, b = mixture(20_000, 128)
    rows = []
    for p in (1, 1.3, 1.5):
        peer, metric = with_cdist(a, b, p, 400 if p == 1 else 40), f"l{p}"
        exact_seconds, truth = timed(partial(chamfer, a, b, metric=metric, exact=True))
        rows.append([metric, "exact", exact_seconds, peer, peer / exact_seconds, 0.0])
        for sketch in (None, "stable"):
            seconds, found = ours(a, b, metric=metric, sketch=sketch)
            error = 100 * abs(found.value / float(truth) - 1)
            rows.append([metric, sketch or "default", seconds, peer, peer / seconds, error])
    print_table(["20,000 x 128", "path", "seconds", "cdist", "times faster", "error (%)"], rows)


def shapes(data):
    koala, again = (surface(data / "shapes" / "koala.ply", 1_000_000, seed) for seed in (0, 1))
    spot = surface(data / "shapes" / "spot.obj", 50_000, 0)
    rows = []
    for name, a, b in [("koala twice, 1,000,000", koala, again), ("koala and spot, 50,000", koala[:50_000], spot)]:
        scipy_seconds, pykdtree_seconds = with_ckdtree(a, b), with_pykdtree(a, b)
        for exact in (False, True):
            seconds, found = ours(a, b, exact=exact)
            ratios = scipy_seconds / seconds, pykdtree_seconds / seconds
            rows.append([name, found.interval, seconds, scipy_seconds, pykdtree_seconds, *ratios])
    print_table(["3-D", "interval", "seconds", "cKDTree", "pykdtree", "x cKDTree", "x pykdtree"], rows)


def crossover(_):
    """Where exact peers are at their best: few rows, few dimensions, or few dimensions hidden in many."""
    rng = np.random.default_rng(0)
    rows = []
    for count in (1000, 10_000, 30_000):
        sets = {f"mixture, d = {columns}": mixture(count, columns) for columns in (2, 3, 5, 7, 8, 12, 32, 128)}
        for flat, columns in ((2, 7), (2, 16), (4, 16), (2, 64)):
            hidden = rng.random((2, count, flat)) @ rng.normal(size=(flat, columns))
            sets[f"{flat} dimensions in d = {columns}"] = hidden.astype(np.float32)
        for columns in (3, 7, 8, 16, 64):
            near = mixture(count, columns)[0]
            sets[f"a near-copy, d = {columns}"] = near + 1e-3 * rng.standard_normal(near.shape, np.float32), near
        for name, (a, b) in sets.items():
            seconds, found = ours(a, b)
            peers = {"faiss": with_faiss(a, b)}
            if a.shape[1] <= 64:
                crawls = a.shape[1] > 7 and name.startswith("mixture")
                peers["pykdtree"] = with_pykdtree(a, b, 2000 if crawls else None, 3)
            if a.shape[1] <= 3:
                peers["cKDTree"] = with_ckdtree(a, b, 3)
            best = min(peers, key=peers.get)
            rows.append([count, name, found.interval, 1e3 * seconds, best, 1e3 * peers[best], seconds / peers[best]])
    print_table(["rows", "data", "interval", "ms", "best peer", "its ms", "our time / its"], rows)


def coverage(_):
    """Whole runs, beside uniform sampling with as many exact queries and a normal interval."""
    rows = []
    for count, columns in ((10_000, 64), (50_000, 3)):
        a, b = mixture(count, columns)
        outliers, near = a.copy(), b + 1e-4 * mixture(count, columns, 1)[0]
        outliers[:10] *= 1000
        near[:50] = 2 * a[:50]
        for name, points in {"tame": a, "10 outliers": outliers, "near-copy, 50 new rows": near}.items():
            exact = chamfer(points, b, exact=True).forward.distances
            truth, held, uniform_held, errors, queries = exact.sum(), 0, 0, [], []
            for seed in range(200):
                # Left to itself, the method would solve the wide near-copy exactly.
                found = chamfer(points, b, sketch="gaussian" if columns > 7 else None, seed=seed, jobs=1).forward
                assert found.distance.interval == "confidence"
                held += found.distance.low <= truth <= found.distance.high * (1 + 1e-12)
                errors.append(100 * abs(found.distance.value / truth - 1))
                queries.append(len(found.rows))
                drawn = count * np.random.default_rng(seed).choice(exact, queries[-1])
                uniform_held += abs(drawn.mean() - truth) <= 1.96 * drawn.std(ddof=1) / len(drawn) ** 0.5
            rows.append([f"{count:,} x {columns}", name, held / 2, max(errors), np.median(queries), uniform_held / 2])
    print_table(["sets", "data", "covered (%)", "worst error (%)", "queries", "uniform: covered (%)"], rows)
    a, b = mixture(20_000, 128)
    moved = float(chamfer(a.astype(float) + 1e6, b.astype(float) + 1e6)) / float(chamfer(a, b)) - 1
    print(f"CH(A, A) = {float(chamfer(a, a))}. A shift of 1e6 changes CH(A, B) by a share of {moved:.1e}.")


def write_mixture(path, rows, columns, seed):
    stored = np.lib.format.open_memmap(path, "w+", np.float32, (rows, columns))
    step = 1 << 18
    for start in range(0, rows, step):
        stored[start : start + step] = np.concatenate(mixture(step // 2, columns, (seed, start)))
    stored.flush()


def command(*words):
    from seatrial.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["chamfer", *map(str, words), "--json", "--quiet"]) == 0
    return json.loads(printed.getvalue())


def stream(_):
    cap, rows = 256, []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("a.npy", "b.npy")]
        for seed, path in enumerate(files):
            write_mixture(path, 4 * cap * 2**20 // (4 * 128), 128, seed)
        for flags in (["--stream", "--memory-mb", cap // 4], []):
            peak, result = peak_memory(command, *files, *flags)
            found = result["metrics"]["mean"]
            interval = f"{found['low']:.3f} to {found['high']:.3f}"
            rows.append([bool(flags), peak, peak <= cap, result["provenance"]["seconds"], interval])
    print(f"Two files of {4 * cap} MB each, and a cap of {cap} MB on the whole process.\n")
    print_table(["streamed", "peak MB", "within the cap", "seconds", "mean"], rows)


def start_up(_):
    """The whole command, in a new process, before and after numba has cached its kernels."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("a.npy", "b.npy")]
        for count, columns, metric in [(1000, 3, "l2"), (100_000, 128, "l2"), (20_000, 128, "l1.5"), (10**6, 3, "l2")]:
            for path, points in zip(files, mixture(count, columns), strict=True):
                np.save(path, points)
            words = [sys.executable, "-m", "seatrial", "chamfer", *files, "--metric", metric]
            environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "numba"))}
            run = partial(subprocess.run, words, env=environment, check=True, capture_output=True)
            rows.append([f"{count:,} x {columns}", metric, timed(run)[0], timed(run, 2)[0]])
    print_table(["sets", "metric", "first run, seconds", "later runs"], rows)


if __name__ == "__main__":
    parts = [euclidean, growth, lp, shapes, crossover, coverage, stream, start_up]
    run_parts(__doc__, {part.__name__: part for part in parts})
