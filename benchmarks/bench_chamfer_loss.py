"""The Chamfer loss with its backward pass, on the CPU, against the same loss from `torch.cdist`.

Usage: python benchmarks/bench_chamfer_loss.py DATA, where DATA/shapes holds koala.ply and spot.obj.
"""

from functools import partial

import torch
from bench_chamfer import surface
from harness import cpu_timed, print_table, run_parts

from seatrial.data.chamfer import chamfer_loss


def ours(x, y):
    loss, _ = chamfer_loss(x, y)
    return loss.item(), torch.autograd.grad(loss, x)[0]


def with_cdist(x, y, gather):
    """Through the matrix, as it is usually written; or faster, with the matrix only choosing the neighbours."""
    total, gradients = 0.0, []
    at_once = max(1, 2**20 // (x.shape[1] * y.shape[1]))  # Small matrices stay in the cache, and large ones fit.
    for a, b in zip(x.detach().split(at_once), y.split(at_once), strict=True):
        a.requires_grad_()
        if gather:
            matrix = torch.cdist(a.detach(), b)
            gaps = (a - b.take_along_dim(matrix.min(2).indices[..., None], 1)).square().sum(2)
            back = (b - a.take_along_dim(matrix.min(1).indices[..., None], 1)).square().sum(2)
        else:
            matrix = torch.cdist(a, b)
            gaps, back = matrix.min(2).values.square(), matrix.min(1).values.square()
        loss = (gaps.mean(1) + back.mean(1)).sum() / len(x)
        total += loss.item()
        gradients.append(torch.autograd.grad(loss, a)[0])
    return total, torch.cat(gradients)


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
        seconds, (value, gradient) = cpu_timed(partial(ours, x.requires_grad_(), y), 4)
        ratios = []
        for gather in (False, True):
            theirs, (wanted, its_gradient) = cpu_timed(partial(with_cdist, x, y, gather), 1 if size > 4096 else 3)
            assert abs(value - wanted) < 1e-3 * wanted
            assert (gradient - its_gradient).norm() < 0.05 * gradient.norm()  # Products choose a few wrong neighbours.
            ratios.append(theirs / seconds)
        rows.append([f"{kind}, {batch:,} x {size:,} x {columns}", seconds, *ratios])
    print_table(["clouds", "CPU seconds", "times faster than cdist", "than cdist for the indices alone"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"loss": loss})
