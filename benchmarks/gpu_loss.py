"""The Chamfer loss with its backward pass on a device, against a fused scan of all pairs, which is pytorch3d's way."""

from functools import partial

import torch
import triton
import triton.language as tl
from harness import device_timed, print_table

from seatrial.data.chamfer import chamfer_loss

TILES = (32, 64, 128)


@triton.jit
def scan_kernel(x, y, out, size, TILE: tl.constexpr):
    """Each lane keeps its own best, so that the loop has no reduction. The clouds are (batch, 3, size)."""
    cloud, rows = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    x, y = x + cloud * 3 * size, y + cloud * 3 * size
    a0, a1 = tl.load(x + rows, rows < size, 0)[:, None], tl.load(x + size + rows, rows < size, 0)[:, None]
    a2 = tl.load(x + 2 * size + rows, rows < size, 0)[:, None]
    best, where = tl.full((TILE, 32), float("inf"), tl.float32), tl.zeros((TILE, 32), tl.int32)
    start = 0
    while start < size:
        theirs = tl.minimum(start + tl.arange(0, 32), size - 1)[None, :]
        g0, g1, g2 = a0 - tl.load(y + theirs), a1 - tl.load(y + size + theirs), a2 - tl.load(y + 2 * size + theirs)
        squares = g0 * g0 + g1 * g1 + g2 * g2
        best, where = tl.minimum(best, squares), tl.where(squares < best, theirs, where)
        start += 32
    nearest = tl.min(tl.where(best == tl.min(best, 1)[:, None], where, size), 1)
    tl.store(out + cloud * size + rows, nearest.to(tl.int64), rows < size)


def scanned(x, y, tile):
    def one_way(a, b):
        index, size = torch.empty(a.shape[:2], dtype=torch.int64, device=a.device), a.shape[1]
        columns = (each.detach().mT.contiguous() for each in (a, b))
        scan_kernel[triton.cdiv(size, tile), len(a)](*columns, index, size, tile)
        return (a - b.take_along_dim(index[..., None], 1)).square().sum(2).mean()

    loss = one_way(x, y) + one_way(y, x)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def ours(x, y, kernel):
    loss, _ = chamfer_loss(x, y, kernel=kernel)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def street(batch, size):
    """Like a lidar sweep: flat, and densest near the middle."""
    return torch.randn(batch, size, 3) * torch.tensor([20.0, 20.0, 1.0])


def run(device: str, small: bool) -> None:
    torch.manual_seed(0)
    rows = []
    for batch, size in [(2, 50)] if small else [(1, 88_000), (8, 16_384), (32, 2048)]:
        x, y = street(batch, size).to(device).requires_grad_(), street(batch, size).to(device)
        peers = [device_timed(partial(scanned, x, y, tile), device, 1 if small else 10) for tile in TILES]
        peer, (wanted, _) = min(peers, key=lambda each: each[0])
        for kernel in ("torch", "triton"):
            seconds, (loss, _) = device_timed(partial(ours, x, y, kernel), device, 1 if small else 10)
            torch.testing.assert_close(loss, wanted, rtol=1e-4, atol=0)
            rows.append([f"{batch} x {size:,} x 3", kernel, 1e3 * seconds, 1e3 * peer, peer / seconds])
    print_table(["clouds", "kernel", "ms", "scan of all pairs, ms", "times faster"], rows)
