"""The step's mathematics, against NumPy, closed forms and torch's AdamW."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seatrial.optim import FOAM, covariance
from seatrial.optim.covariance import product
from seatrial.optim.update import DAMPING, factor_roots, flattened


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def moved(gradients, **settings):
    """Where a zero weight ends after these gradients."""
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = FOAM([{"params": [weight], "treatment": "foam"}], **{"lr": 1.0, "weight_decay": 0.0} | settings)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight.detach()


def flattened_by_svd(update):
    left, values, right = np.linalg.svd(update, full_matrices=False)
    even = values / (values**2 + DAMPING * (values**4).sum() / (values**2).sum())
    return left * even @ right * np.linalg.norm(update) / np.linalg.norm(even)


def by_the_formulas(gradients, *, blocks, every, nesterov, flatten, lr, decay, b1=0.9, b2=0.95, eps=1e-8):
    """The manual's formulas, one block at a time. The momentum is kept unrotated, and c is always read from R."""
    weight, momentum = np.zeros((2, *gradients[0].shape))
    parts = np.split(np.arange(weight.shape[1]), blocks)
    rows, covariances, bases = 0, [0] * blocks, [None] * blocks
    for t, gradient in enumerate(gradients, 1):
        rows = b2 * rows + (1 - b2) * (gradient**2).sum(1)
        momentum = b1 * momentum + (1 - b1) * gradient
        ahead = (b1 * momentum + (1 - b1) * gradient) / (1 - b1 ** (t + 1)) if nesterov else momentum / (1 - b1**t)
        weight *= 1 - lr * decay
        updates = []
        for k, part in enumerate(parts):
            r = covariances[k] = b2 * covariances[k] + (1 - b2) * gradient[:, part].T @ gradient[:, part]
            if t == 1:
                bases[k] = np.linalg.eigh(r)[1]
            elif t < 10 or t % every == 0:
                bases[k] = np.linalg.qr((r @ bases[k])[:, np.argsort(-np.diag(bases[k].T @ r @ bases[k]))])[0]
            q = bases[k]
            columns = np.diag(q.T @ r @ q)
            moment = np.outer(rows / rows.sum(), np.maximum(columns, 1e-7 * columns.max())) / (1 - b2**t)
            updates.append(np.clip(ahead[:, part] @ q / (np.sqrt(moment) + eps), -10, 10) @ q.T)
        if len(weight) <= len(parts[0]):
            updates = [np.hstack(updates)]
        weight -= lr * np.hstack([flattened_by_svd(each) if flatten else each for each in updates])
    return weight


@given(
    width=st.integers(1, 6),
    extra=st.integers(0, 4),
    blocks=st.integers(1, 3),
    every=st.integers(1, 7),
    nesterov=st.booleans(),
    flatten=st.booleans(),
    seed=st.integers(0, 99),
)
def test_path_follows_the_formulas(width, extra, blocks, every, nesterov, flatten, seed):
    gradients = normal(22, width + extra, width * blocks, seed=seed)
    shared = {"nesterov": nesterov, "flatten": flatten, "lr": 0.1}
    ours = moved(gradients, weight_decay=0.2, max_block=width, refresh_every=every, **shared)
    expected = by_the_formulas(gradients.numpy(), blocks=blocks, every=every, decay=0.2, **shared)
    np.testing.assert_allclose(ours, expected, atol=1e-9)


@pytest.mark.parametrize("shape", [(4, 5), (270, 259)], ids=["wide", "packed in strips"])
def test_other_shapes_follow_the_formulas(shape):
    gradients = normal(12, *shape)
    expected = by_the_formulas(gradients.numpy(), blocks=1, every=10, nesterov=True, flatten=True, lr=1.0, decay=0.0)
    np.testing.assert_allclose(moved(gradients, refresh_every=10), expected, atol=1e-7)


def test_first_step_is_the_polar_factor_with_rescaled_rows():
    gradient = normal(9, 5)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    shares = gradient.square().sum(1, keepdim=True) / gradient.square().sum()
    torch.testing.assert_close(
        moved([gradient], eps=0.0, flatten=False), -left @ right / shares.sqrt(), atol=1e-12, rtol=0
    )


@pytest.mark.parametrize("shape", [(40, 16), (16, 40)], ids=["tall", "wide"])
def test_flattening_evens_the_singular_values_and_keeps_the_norm(shape):
    left, _, right = torch.linalg.svd(normal(*shape), full_matrices=False)
    update = left * torch.linspace(1, 0.1, 16) @ right
    result = flattened(update[None, None], torch.eye(shape[1]).double()[None])[0]
    assert torch.linalg.cond(result) < 3.5  # It was 10.
    assert result.norm() == pytest.approx(update.norm())


def factored_and_dense(gradients):
    """sqrt(V) as the optimizer forms it, and the root of each rotated entry's own running mean square."""
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = FOAM([weight], betas=(0.9, 0.999))
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    state = optimizer.state[weight]
    shares = 0.001 * 0.999 ** torch.arange(len(gradients) - 1, -1, -1.0, dtype=torch.float64)
    dense = torch.einsum("t,tij->ij", shares, (gradients @ state["basis"][0].T).square())
    return torch.mul(*factor_roots(state["rows"], state["columns"][None]))[0, 0], dense.sqrt()


def test_factored_moment_equals_the_dense_one_under_the_kfac_assumption():
    # K-FAC: a gradient is an error times an input, the two independent. Here every rotated entry has a known size.
    rotation = torch.linalg.qr(normal(4, 4)).Q
    row_sizes, column_sizes = torch.tensor([1.0, 2, 3, 5, 8]).double(), torch.tensor([27.0, 9, 3, 1]).double()
    signs = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]).double()
    errors = normal(200, 5, seed=1).sign() * row_sizes
    inputs = (signs.repeat(50, 1) * column_sizes) @ rotation
    gradients = errors[:, :, None] * inputs[:, None, :]
    torch.testing.assert_close(*factored_and_dense(gradients), rtol=1e-9, atol=0)

    # It is an assumption: where one row sees other inputs than the rest, the two differ.
    gradients[:, 0] = gradients[:, 0].flip(-1)
    factored, dense = factored_and_dense(gradients)
    assert (dense / factored).max() > 2


def test_rotating_the_inputs_rotates_the_whole_path():
    gradients, rotation = normal(25, 7, 5), torch.linalg.qr(normal(5, 5, seed=1)).Q
    torch.testing.assert_close(moved(gradients @ rotation), moved(gradients) @ rotation, atol=1e-11, rtol=0)


@pytest.mark.parametrize("scale", [1e-12, 1e3, 1e15])
def test_the_scale_of_the_gradients_does_not_matter(scale):
    gradients = normal(12, 7, 5, dtype=torch.float32)
    torch.testing.assert_close(moved(scale * gradients, eps=0.0), moved(gradients, eps=0.0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_zero_gradients_move_nothing_and_training_goes_on_after_them(eps):
    zeros, gradient = torch.zeros(12, 6, 4), normal(1, 6, 4, dtype=torch.float32)
    assert not moved(zeros, eps=eps).any()
    assert (moved(torch.cat([zeros, gradient]), eps=eps) * gradient).sum() < -1


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_a_rank_one_gradient_moves_only_its_own_direction(scale):
    error, direction = normal(48, 1, dtype=torch.float32), normal(1, 64, seed=1, dtype=torch.float32)
    direction /= direction.norm()
    update = moved([scale * error * direction] * 3)
    assert (update - update @ direction.T * direction).norm() < 0.01 * update.norm()


def test_a_rare_row_that_meets_a_rare_column_takes_a_bounded_step():
    # The factored moment alone would move the second entry by 1,000.
    assert moved([torch.diag(torch.tensor([1.0, 1e-3]))], flatten=False).diag().tolist() == pytest.approx(
        [-1, -10], rel=1e-4
    )


@given(inputs=st.integers(2, 23), max_block=st.integers(1, 9))
def test_unequal_blocks_are_equal_ones_filled_with_zeros(inputs, max_block):
    number = -(-inputs // max_block)
    gradients = normal(3, 10, inputs)
    filled = nn.functional.pad(gradients, (0, -inputs % number))
    torch.testing.assert_close(moved(gradients, max_block=max_block), moved(filled, max_block=max_block)[:, :inputs])


@pytest.mark.parametrize("width", [3, 256, 401])
def test_packed_covariance_is_the_whole_one(width):
    gradients, directions = normal(2, 5, width), normal(2, width, width)
    packed = torch.zeros(2, covariance.packed_size(width), dtype=torch.float64)
    covariance.accumulate(packed, gradients, 0.25)
    torch.testing.assert_close(covariance.unpacked(packed, width), 0.25 * gradients.mT @ gradients)
    torch.testing.assert_close(covariance.along(packed, directions), 0.25 * (directions @ gradients.mT).square().sum(2))


def test_the_inverse_that_devices_take_is_the_inverse(monkeypatch):
    halves = normal(2, 9, 5)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.delattr(torch, "cholesky_inverse")
    np.testing.assert_allclose(covariance.inverse(halves.mT @ halves), np.linalg.inv(halves.mT @ halves), atol=1e-10)


def test_a_failed_eigensolver_is_retried_in_float64(monkeypatch):
    gradients, solve = normal(2, 6, 4, dtype=torch.float32), torch.linalg.eigh
    expected = moved(gradients)

    def fragile(matrix):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError("failed to converge")
        return solve(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    torch.testing.assert_close(moved(gradients), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("seed", "missing"), [(0, 0.0), (1, 0.1), (2, 0.3)])
def test_matrices_in_a_batch_move_as_they_would_alone(seed, missing):
    gradients, present = normal(13, 3, 6, 8, seed=seed), np.random.default_rng(seed).random((13, 3)) >= missing
    weights = [nn.Parameter(torch.zeros(6, 8, dtype=torch.float64)) for _ in range(3)]
    optimizer = FOAM(weights, lr=1.0, weight_decay=0.0, max_block=4, refresh_every=1)
    for step in range(13):
        for place, weight in enumerate(weights):
            weight.grad = gradients[step, place] if present[step, place] else None
        optimizer.step()
    for place, weight in enumerate(weights):
        alone = moved(gradients[present[:, place], place], max_block=4, refresh_every=1)
        torch.testing.assert_close(weight.detach(), alone, atol=1e-10, rtol=0)


def test_matrices_take_turns_to_refresh():
    weights = [nn.Parameter(torch.zeros(5, 4)) for _ in range(3)]
    optimizer, bases, refreshed = FOAM(weights, refresh_every=3), [torch.zeros(1, 4, 4)] * 3, []
    for step in range(15):
        for weight in weights:
            weight.grad = normal(5, 4, seed=step, dtype=torch.float32)
        optimizer.step()
        before, bases = bases, [optimizer.state[weight]["basis"].clone() for weight in weights]
        refreshed.append([place for place in range(3) if not bases[place].equal(before[place])])
    assert refreshed == [[0, 1, 2]] * 9 + [[2], [1], [0]] * 2


@pytest.mark.parametrize("decay_vectors", [False, True])
def test_other_parameters_follow_torchs_adamw(decay_vectors):
    def build():
        return [nn.Parameter(each) for each in (normal(5, 3), normal(3, 5).T, normal(4), normal(1)[0])]

    ours, theirs, settings = build(), build(), {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    groups = [{"params": theirs[:2]}, {"params": theirs[2:], "weight_decay": 0.3 * decay_vectors}]
    pairs = [
        (ours, FOAM([{"params": ours, "treatment": "adamw"}], decay_vectors=decay_vectors, **settings)),
        (theirs, torch.optim.AdamW(groups, **settings)),
    ]
    for step in range(8):
        for weights, optimizer in pairs:
            for place, weight in enumerate(weights):
                weight.grad = None if step == place else normal(*weight.shape, seed=step)
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)


def test_bfloat16_weights_keep_changes_below_their_last_bit_on_average():
    model = nn.Linear(64, 64).bfloat16()
    optimizer = FOAM(model, lr=0.01, weight_decay=0.1, decay_vectors=True)
    for weight in model.parameters():
        nn.init.constant_(weight, -1.0).grad = torch.zeros_like(weight)
    for _ in range(100):
        optimizer.step()
    # Rounding to the nearest would leave every weight at -1. Each has a deviation of 0.017, so the biases' mean 0.002.
    assert [weight.float().mean().item() for weight in model.parameters()] == pytest.approx(
        [-(0.999**100)] * 2, abs=0.008
    )


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("is_amd", [False, True])
def test_large_products_equal_numpys_whatever_their_layout(blocks, is_amd, monkeypatch):
    monkeypatch.setattr("seatrial.optim.covariance._onednn_is_faster", lambda: is_amd)
    left, right = (normal(blocks, 300, 300, seed=seed, dtype=torch.float32) for seed in (0, 1))
    for rows, columns in [(left, right), (left.mT, right.mT), (left[..., 20:], right[:, 20:, 30:])]:
        wanted = rows.double().numpy() @ columns.double().numpy()
        np.testing.assert_allclose(product(rows, columns).numpy(), wanted, atol=1e-3)
