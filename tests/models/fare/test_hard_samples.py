import numpy as np
import pytest
import torch

from seatrial.models.fare.hard_samples import MINING_RATE, RADII, TRACE_LEVELS, near_boundary, with_traces


def test_a_mining_step_follows_the_raw_gradient_of_the_mean_loss():
    patches, weights = torch.full((4, 3, 8, 8), 0.5).double(), torch.linspace(-1, 1, 192).double().reshape(3, 8, 8)

    def linear(batch):
        return ((batch - 0.5) * weights).sum(dim=(1, 2, 3))

    start, mined = (near_boundary(linear, patches, steps, np.random.default_rng(0)) - patches for steps in (0, 1))
    stepped = start - MINING_RATE * linear(patches + start).sigmoid()[:, None, None, None] * weights / 4
    lengths = stepped.flatten(1).norm(dim=1)[:, None, None, None]
    assert start.flatten(1).norm(dim=1).tolist() == pytest.approx([RADII[1]] * 4)
    assert torch.allclose(mined, stepped / lengths * lengths.clamp(*RADII))


def test_mined_patches_stay_between_black_and_white():
    mined = near_boundary(torch.sum, torch.tensor([0.0, 1.0]).repeat(2, 3, 4, 2), 1, np.random.default_rng(0))
    assert (mined.min(), mined.max()) == (0, 1)


def test_made_up_traces_are_whole_levels_and_the_faintest_survive_rounding():
    levels = 255 * with_traces(torch.full((200, 3, 20, 20), 100 / 255), np.random.default_rng(0)) - 100
    assert torch.allclose(levels, levels.round(), atol=1e-4)
    strengths = levels.flatten(1).std(dim=1)
    assert TRACE_LEVELS[0] < strengths.min() < strengths.max() < TRACE_LEVELS[1] + 0.2  # Rounding adds 1/6 in variance.
