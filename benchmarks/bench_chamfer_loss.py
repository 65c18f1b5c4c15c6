"""The Chamfer loss with its backward pass, on the CPU, against the same loss from `torch.cdist`.

Usage: python benchmarks/bench_chamfer_loss.py DATA, where DATA/shapes holds koala.ply and spot.obj.
"""

from functools import partial

import torch
from bench_chamfer import surface
from harness import cpu_timed, print_table, run_parts

from seatrial.data.chamfer import chamfer_loss

CACHED = 2**20


def ours(x, y):
    loss, _ = chamfer_loss(x, y)
    return loss.item(), torch.autograd.grad(loss, x)[0]


def through_the_matrix(x, y):
    """As it is usually written."""
    matrix = torch.cdist(x, y)
    return matrix.min(2).values.square().mean(1) + matrix.min(1).values.square().mean(1)


def in_chunks(x, y):
    """Faster: blocks that fit the cache only choose the neighbours."""

    def one_way(a, b):
        with torch.no_grad():
            parts = a.split(CACHED // b.shape[1], 1)
            index = torch.cat([torch.cdist(part, b).min(2).indices for part in parts], 1)
        return (a - b.take_along_dim(index[..., None], 1)).square().sum(2).mean(1)

    return one_way(x, y) + one_way(y, x)


def with_cdist(by_cloud, x, y):
    at_once = max(1, CACHED // (x.shape[1] * y.shape[1]))
    losses = (by_cloud(a, b).sum() / len(x) for a, b in zip(x.split(at_once), y.split(at_once), strict=True))
    loss = sum(losses)
    return loss.item(), torch.autograd.grad(loss, x)[0]


def surfaces(data, batch, size):
    """A koala to be bent into a cow, as early in training."""
    both = (surface(data / "shapes" / name, batch * size, 0) for name in ("koala.ply", "spot.obj"))
    return [torch.as_tensor(each, dtype=torch.float32).view(batch, size, 3) for each in both]


def loss(data):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cases = [("Gaussian", 8, 16_384, 3), ("two shapes", 8, 16_384, 3), ("Gaussian", 32, 1024, 3)]
    cases += [("two shapes", 32, 1024, 3), ("Gaussian", 4096, 32, 3), ("Gaussian", 8, 2048, 64)]
    rows = []
    for kind, batch, size, columns in cases:
        x, y = torch.randn(2, batch, size, columns) if kind == "Gaussian" else surfaces(data, batch, size)
        seconds, _ = cpu_timed(partial(ours, x.requires_grad_(), y), 4)
        some = 1 if size > 4096 else batch  # The peers take as long for each cloud.
        (value, gradient), ratios = ours(x[:some], y[:some]), []
        for peer in (through_the_matrix, in_chunks):
            theirs, (wanted, its_gradient) = cpu_timed(partial(with_cdist, peer, x[:some], y[:some]), min(some, 3))
            assert abs(value - wanted) < 1e-3 * wanted
            assert (gradient - its_gradient).norm() < 0.05 * gradient.norm()  # Products choose a few wrong neighbours.
            ratios.append(theirs * batch / some / seconds)
        rows.append([f"{kind}, {batch:,} x {size:,} x {columns}", seconds, *ratios])
    print_table(["clouds", "CPU seconds", "times faster than cdist", "than cdist in chunks"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"loss": loss})
