"""Settings and states at the edge of what FOAM accepts, and shards that lie on another device than their mesh."""

from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._subclasses import FakeTensorMode

from seatrial import InputError, SeatrialWarning
from seatrial.optim import FOAM, guard, shards


def stepped(gradient, **settings):
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    (optimizer := FOAM([weight], **{"lr": 0.01} | settings)).step()
    return weight.detach(), optimizer


@pytest.mark.parametrize("betas", [(0.9, 1 - 1e-7), (0.9, 1 - 1e-9), (1 - 1e-9, 0.95)])
def test_a_beta_next_to_1_gives_float64s_step(betas):
    gradient = torch.randn(9, 3, generator=torch.Generator().manual_seed(0))
    single, double = (stepped(each, betas=betas)[0] for each in (gradient, gradient.double()))
    torch.testing.assert_close(single, double.float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-10])
def test_without_eps_a_tiny_gradient_moves_a_bias_by_the_rate_at_most(size):
    assert stepped(torch.full((3,), size), eps=0)[0].abs().max() <= 0.01001


@pytest.mark.parametrize("setting", [{"lr": "1e-3"}, {"eps": "1e-8"}, {"betas": ["0.9", "0.95"]}])
def test_a_number_given_as_text_is_refused_by_name(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} must be"):
        stepped(torch.ones(2), **setting)


def test_a_state_whose_keys_became_text_is_not_dropped_in_silence():
    _, optimizer = stepped(torch.ones(2, 2))
    stored = optimizer.state_dict()
    with pytest.raises(InputError, match="key '0' names no parameter"):
        optimizer.load_state_dict(stored | {"state": {"0": stored["state"][0]}})
    assert len(optimizer.state) == 1


def test_skipped_steps_are_counted_whatever_the_default_device():
    gradient = torch.full((2,), torch.nan)
    with torch.device("meta"), pytest.warns(SeatrialWarning, match="skipped a step"):
        assert stepped(gradient)[1].skipped_steps == 1


def test_offloaded_shards_travel_on_the_meshs_device_and_come_back():
    split = shards.Split(mock.Mock(size=lambda: 2, rank=lambda: 0), 0, "meta")
    routes = [shards.Route((3, 4), split, 0)]
    with (
        FakeTensorMode(),  # Its tensors can be copied from a device that holds no values.
        mock.patch.object(distributed, "all_to_all_single") as exchange,
        mock.patch.object(distributed, "all_reduce") as vote,
    ):
        guard.all_finite([shard := torch.ones(2, 4)], [split])
        wholes = shards.to_owners([shard], routes)
        returned = shards.from_owners(wholes, routes, shard)
    sent = [vote.call_args.args[0], *(each for call in exchange.call_args_list for each in call.args[:2])]
    assert [each.device.type for each in sent] == ["meta"] * 5
    assert [(each.device.type, each.shape) for each in wholes + returned] == [("cpu", (3, 4)), ("cpu", (2, 4))]
