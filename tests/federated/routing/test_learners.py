import zlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from seatrial.federated.routing import Router, kmeans, mlp, ridge
from seatrial.federated.routing.embedding import embed
from seatrial.federated.routing.kmeans import local_centres
from seatrial.federated.routing.log import as_log


def random_log(seed, records=60, clients=1):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "query": range(records),
            "vector": list(rng.normal(size=(records, 3))),
            "model": rng.permutation(np.resize(list("abc"), records)),
            "quality": rng.random(records),
            "cost": rng.exponential(size=records),
            "client": np.arange(records) % clients,
        }
    )


@pytest.mark.parametrize("clients", [1, 3, 7])
def test_cell_sums_equal_a_group_by_on_the_pooled_log(clients):
    log = random_log(clients, clients=clients)
    arrays = Router("kmeans", embedding="vectors", cells=4).fit(log)._trained.predictor.arrays
    cells = cdist(np.stack(log["vector"]), arrays["centres"]).argmin(axis=1)
    for (model, cell), rows in log.groupby(["model", cells]):
        expected = [len(rows), rows["quality"].sum(), rows["cost"].sum()]
        assert arrays["cell_sums"]["abc".index(model), :, cell] == pytest.approx(expected)
    assert arrays["cell_sums"][:, 0].sum() == len(log)


def test_one_cell_with_many_records_gives_each_models_means():
    log = random_log(0, records=6_000, clients=3)
    log["quality"] *= log["model"].map({"a": 1, "b": 0.6, "c": 0.2})
    arrays = Router("kmeans", embedding="vectors", cells=1).fit(log)._trained.predictor.arrays
    solved, means = kmeans.solve(arrays), log.groupby("model")[["quality", "cost"]].mean()
    assert np.hstack([solved["cell_quality"], solved["cell_cost"]]) == pytest.approx(means.to_numpy(), abs=1e-3)


def test_a_cell_without_records_learns_from_the_cells_near_it():
    centres = np.array([[0, 0], [0, 1], [1, 0], [50, 0], [50, 1], [51, 0]], np.float32)
    chances, records = np.repeat([[0.9, 0.4], [0.4, 0.9]], 3, axis=1), np.tile([0.0, 40, 40], (2, 2))
    sums = np.stack([records, records * chances, records], axis=1)
    totals = sums.sum(axis=2)[:, [0, 1, 1, 2, 2]]
    solved = kmeans.solve({"centres": centres, "cell_sums": sums, "totals": totals})
    assert solved["cell_quality"] == pytest.approx(chances, abs=0.07)


@given(st.integers(0, 10_000))
def test_ridge_posterior_and_evidence_equal_one_dense_gaussian_regression(seed):
    rng = np.random.default_rng(seed)
    designs, targets = rng.normal(size=(3, 6, 2)), rng.normal(size=(3, 6))
    shared, own = rng.uniform(0.1, 2, (2, 2))
    grams, moments = designs.transpose(0, 2, 1) @ designs, np.einsum("mnk,mn->mk", designs, targets)
    weights, evidence = ridge.posterior(grams, moments, shared, own)

    design, target = block_diag(*designs), targets.ravel()
    prior = np.kron(np.ones((3, 3)), np.diag(shared)) + np.kron(np.eye(3), np.diag(own))
    covariance = design @ prior @ design.T + np.eye(18)
    assert weights.ravel() == pytest.approx(prior @ design.T @ np.linalg.solve(covariance, target))
    noise_alone = multivariate_normal(cov=np.eye(18)).logpdf(target)
    assert evidence == pytest.approx(multivariate_normal(cov=covariance).logpdf(target) - noise_alone)


def network(log):
    rng = np.random.default_rng(0)
    weights = {part: rng.normal(0, 0.2, each.shape) for part, each in mlp.initial(3, 3, rng).items()}
    return weights, {"totals": log.totals(), "mean": np.zeros(3), "directions": np.eye(3)}


def test_mlp_gradients_match_finite_differences():
    log = as_log(random_log(0), "vectors")
    (weights, fixed), rows, rng = network(log), np.arange(len(log)), np.random.default_rng(1)
    gradient = mlp.loss_and_gradient(fixed | weights, log, log.model, rows)[1]
    for part, value in weights.items():
        step = 1e-7 * rng.normal(size=value.shape)
        up, down = (mlp.total_loss(fixed | weights | {part: value + s}, log, log.model, rows) for s in (step, -step))
        assert (up - down) / 2 == pytest.approx((gradient[part] * step).sum(), rel=1e-4)


def test_averaging_full_batch_steps_gives_the_pooled_step_and_leaves_an_unheld_head():
    log = as_log(random_log(0), "vectors")
    weights, fixed = network(log)

    def stepped(rows):
        gradient = mlp.loss_and_gradient(fixed | weights, log, log.model, rows)[1]
        counts = np.bincount(log.model[rows], minlength=3)
        sizes = dict.fromkeys(weights, len(rows)) | {"heads": np.maximum(counts, 1)[:, None, None]}
        return {part: weights[part] - gradient[part] / sizes[part] for part in weights}, counts

    rows = np.flatnonzero(log.model != 2)
    merged = mlp.average(weights, *zip(*map(stepped, np.split(rows, [7, 18])), strict=True))
    for part, pooled in stepped(rows)[0].items():
        assert merged[part] == pytest.approx(pooled)
    assert (merged["heads"][2] == weights["heads"][2]).all()


def test_an_outlier_never_gets_a_centre_of_its_own():
    vectors = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    vectors[0] = 1_000
    centres, sizes = local_centres(vectors, 10, seed=0)
    assert sizes.min() >= 5
    assert sizes.sum() == 60
    assert cdist(centres, vectors[:1]).min() > 100


def test_hashing_stays_as_stored_routers_know_it():
    expected = np.zeros(512)
    for token, times in {"add": 2, "0": 2, "+": 1, "数": 1, "学": 1}.items():
        code = zlib.crc32(token.encode())
        expected[code % 512] += (1 + np.log(times)) * (1 if code >= 2**31 else -1)
    text = "Add 12+7 ADD数学"
    expected = [*expected / np.linalg.norm(expected), (np.log(len(text) + 1) - 6) / 4]
    assert embed([text], "hashing")[0] == pytest.approx(expected, abs=1e-6)
    assert np.isfinite(embed(["", "\ud800", "x " * 100_000], "hashing")).all()
