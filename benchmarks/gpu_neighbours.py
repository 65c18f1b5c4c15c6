"""The Chamfer distance on a device: exact against TF32 products, and estimated against exact."""

from functools import partial

import torch
from harness import device_timed, print_table

from seatrial.data.chamfer import chamfer
from seatrial.engines.neighbours import nearest

KERNELS = ("torch", "triton")


def mixture(rows, columns, device):
    """Two sets from the same 100 Gaussian clusters."""
    torch.manual_seed(0)
    with torch.device(device):
        centres = 2 * torch.randn(100, columns)
        return [centres[torch.randint(100, (rows,))] + torch.randn(rows, columns) for _ in "ab"]


def by_products(a, b, chunk):
    """The usual way in torch. One more column carries the lengths, so the scores are written once and read once."""
    zeros = a.new_zeros(len(a), 3)
    a, b = torch.cat([a, torch.ones_like(a[:, :1]), zeros], 1), torch.cat([-2 * b, b.square().sum(1, True), zeros], 1)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return torch.cat([(part @ b.T).argmin(1) for part in a.split(chunk)])
    finally:
        torch.set_float32_matmul_precision(before)


def exact(device, small):
    a, b = mixture(*((400, 48) if small else (100_000, 128)), device)
    # Each neighbour of a sample, from differences in float64.
    truth = torch.stack([(b - row).square().sum(1).argmin() for row in a[:200].double()])
    peers = [device_timed(partial(by_products, a, b, chunk), device) for chunk in (256, 1024, 4096)]
    peer, guessed = min(peers, key=lambda each: each[0])
    rows = []
    for kernel in KERNELS:
        seconds, (found,) = device_timed(partial(nearest, a[None], b[None], kernel=kernel), device)
        assert torch.equal(found[: len(truth)], truth), f"the {kernel} kernel is wrong"
        rows.append([kernel, 1e3 * seconds, 1e3 * peer, peer / seconds, int((guessed != found).sum())])
    print(f"Exact l2 at {len(a):,} x {a.shape[1]}")
    print_table(["kernel", "ms", "TF32 products, ms", "times faster", "rows that TF32 gets wrong"], rows)


def estimated(device, small):
    a, b = mixture(*((400, 48) if small else (1_000_000, 128)), device)
    rows = []
    for kernel in KERNELS:
        whole, truth = device_timed(partial(chamfer, a, b, exact=True, kernel=kernel), device, 1)
        seconds, estimate = device_timed(partial(chamfer, a, b, eps=0.01, kernel=kernel), device)
        error = 100 * abs(float(estimate) / float(truth) - 1)
        rows.append([kernel, 1e3 * seconds, 1e3 * whole, whole / seconds, error, len(estimate.forward.rows)])
    print(f"The estimate to 1% at {len(a):,} x {a.shape[1]}")
    print_table(["kernel", "ms", "our exact, ms", "times faster", "error, %", "rows solved"], rows)


def run(device: str, small: bool) -> None:
    exact(device, small)
    estimated(device, small)
