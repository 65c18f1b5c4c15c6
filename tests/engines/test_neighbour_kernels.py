"""What Triton's interpreter cannot show: that the kernels compile, and that their bound survives a GPU's rounding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from seatrial.engines.neighbours import screens
from seatrial.engines.neighbours.rounding import Frame

SEARCHES = ["128:2:float32", "3:2:float32"]
MORE_SEARCHES = ["768:2:float16", "9:1:float32", "9:1.3:float64", "3:1:bfloat16"]


@pytest.mark.parametrize(
    ("capability", "searches"),
    [
        (90, SEARCHES[:1]),
        pytest.param(90, SEARCHES[1:] + MORE_SEARCHES, marks=pytest.mark.slow),
        pytest.param(80, SEARCHES + MORE_SEARCHES, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_compile_without_spills_and_use_the_tensor_cores(capability, searches, tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_neighbour_kernels.py"), str(capability), *searches]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for search, kernels in zip(searches, json.loads(done.stdout).values(), strict=True):
        columns, p, _ = search.split(":")
        assert [each["spilled"] for each in kernels] == [0] * (3 if int(columns) <= 4 else 1)
        assert max(each["shared"] for each in kernels) <= 99 * 1024  # What consumer cards give a program.
        if int(columns) > 4 and p == "2":
            assert (kernels[0]["tensor_cores"], kernels[0]["prefetches"]) == (
                {80: "mma", 90: "wgmma"}[capability],
                True,
            )


def truncated(values, exponents):
    unit = np.ldexp(1.0, exponents - 24)
    return np.trunc(values / unit) * unit


def on_tensor_cores(x, y, start):
    """`start` + x.y for each pair of rows, under the coarsest rounding that has been reported for tensor cores.

    Products are exact. Four of them and the running sum are cut to the last place of the largest; so is their sum.
    """
    total = start
    for column in range(0, x.shape[1], 4):
        terms = np.column_stack([total, x[:, column : column + 4] * y[:, column : column + 4]])
        total = truncated(terms, np.frexp(np.abs(terms).max(axis=1, keepdims=True))[1]).sum(axis=1)
        total = truncated(total, np.frexp(total)[1])
    return total


def pairs(kind, columns, rng):
    """Rows in the frame's own units."""
    x = 100 * rng.normal(size=(400, columns))
    if kind == "ordinary":
        return x, 100 * rng.normal(size=x.shape)
    if kind == "near":
        return x, x + rng.normal(size=x.shape) * 10.0 ** rng.uniform(-3, 1, (400, 1))
    if kind == "beyond the range":
        return x * 10.0 ** rng.integers(-9, 5, (400, 1)), x * 10.0 ** rng.integers(-9, 5, (400, 1))
    if kind == "rounded apart":  # Each coordinate just misses a tie, where float16 is coarsest, and moves outwards.
        steps = rng.integers(0, 40, (400, 1)) / 8
        return np.full_like(x, 128.0624), np.full_like(x, 128.0626) + steps
    # Exact in float16, with many products just under the last place of one large one, so that all of them are cut.
    x = np.where(np.arange(columns) == 0, 2048.0, 0.703125) * np.ones_like(x)
    return x, x + 2.0 * (np.arange(columns) == 0) * rng.integers(0, 3, (400, 1))


def floors_and_distances(kind, columns, heights_first):
    x, y = (torch.tensor(each)[None] for each in pairs(kind, columns, np.random.default_rng(0)))
    frame = Frame(torch.zeros(1, 1, columns), torch.ones(1, 1, 1))
    screen = screens.Rounded(frame, columns, 2, torch.float16)
    ours, theirs = frame.rounded(x, torch.float16), frame.rounded(y, torch.float16)
    heights = screen._heights(theirs)[0].double().numpy()
    # The compiler may start the accumulator from the heights, or add them afterwards.
    sums = on_tensor_cores(ours[0].double().numpy(), -theirs[0].double().numpy(), heights * heights_first)
    scores = torch.tensor(sums + heights * (not heights_first)).float()[None]
    return screen._floor(ours, scores)[0], (x - y)[0].norm(dim=1)


@pytest.mark.parametrize("heights_first", [False, True])
@pytest.mark.parametrize("columns", [5, 128, 768])
@pytest.mark.parametrize("kind", ["ordinary", "near", "beyond the range", "rounded apart", "cut"])
def test_no_pair_is_nearer_than_its_floor_under_the_rounding_of_tensor_cores(kind, columns, heights_first):
    floors, distances = floors_and_distances(kind, columns, heights_first)
    assert (floors <= distances).all()
    if kind == "ordinary":
        assert (floors / distances).median() > 0.998


def test_these_pairs_break_a_bound_without_either_of_its_terms(monkeypatch):
    monkeypatch.setattr(screens, "sum_error", lambda *_: 8 * 2.0**-23)
    floors, distances = floors_and_distances("cut", 768, False)
    assert (floors > distances).any()
    monkeypatch.setattr(Frame, "floor", lambda self, apart, *_: apart)
    floors, distances = floors_and_distances("rounded apart", 5, False)
    assert (floors > distances).any()
