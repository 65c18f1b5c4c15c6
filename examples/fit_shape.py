"""Fit a shape with the Chamfer loss: a small network learns to bend a sphere onto a cloud of points.

Usage: python examples/fit_shape.py [FILE] [--steps N] [--device NAME]. FILE is text with a point a line, such as
an XYZ file; without one, the target is a torus. The picture goes to fit.png.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from seatrial.data.chamfer import chamfer_loss, f_score, hausdorff

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, nargs="?")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
torch.manual_seed(0)

if options.file:
    target = torch.tensor(np.loadtxt(options.file, usecols=(0, 1, 2)), dtype=torch.float32)
else:
    around, across = 2 * math.pi * torch.rand(2, 5000)
    radius = 1 + 0.4 * across.cos()
    target = torch.stack([radius * around.cos(), 0.4 * across.sin(), radius * around.sin()], 1)
target = target - target.mean(0)
target = (target / target.norm(dim=1).max())[None].to(options.device)

bend = nn.Sequential(nn.Linear(3, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 3)).to(options.device)
optimizer = torch.optim.Adam(bend.parameters(), 5e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)


def shape(points):
    sphere = nn.functional.normalize(torch.randn(1, points, 3, device=options.device), dim=2)
    return 0.5 * sphere + bend(3 * sphere)


@torch.no_grad()
def measured(step):
    fitted = shape(10_000)
    loss, _ = chamfer_loss(fitted, target)
    score, farthest = f_score(fitted, target, threshold=0.05).f_score, hausdorff(fitted, target)
    print(f"step {step:5}: Chamfer {loss:.5f}, F-score {score.item():.3f}, Hausdorff {farthest.item():.3f}")
    return fitted


start = measured(0)
for _ in range(options.steps):
    loss, _ = chamfer_loss(shape(3000), target, root=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

figure = Figure(figsize=(12, 4), layout="constrained")
for panel, (title, cloud) in enumerate(
    {"start": start, "fitted": measured(options.steps), "target": target}.items(), 1
):
    x, y, z = cloud[0].cpu().T
    axes = figure.add_subplot(1, 3, panel, projection="3d", title=title, xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
    axes.scatter(x, z, y, s=1, c=y)
    axes.set_box_aspect((1, 1, 1), zoom=1.7)
    axes.set_axis_off()
figure.savefig("fit.png")
print("Wrote fit.png.")
