"""FOAM under FSDP2, in real processes, against one process. This file is also the script that they run."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn

from seatrial import InputError
from seatrial.engines.sharding import whole
from seatrial.optim import FOAM, guard, shards, state_bytes

STEPS, SAVED_AT, BAD_STEP = 13, 10, 4


class Experts(nn.Module):
    def __init__(self, count, is_transposed):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(torch.randn(count, 5, 5) / 3), is_transposed

    def forward(self, hidden):
        return (hidden @ (self.weight if self.is_transposed else self.weight.mT)).tanh().mean(0)


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.nf, self.weight = 5, nn.Parameter(torch.randn(3, 5))

    def forward(self, hidden):
        return hidden @ self.weight


def network():
    """No size divides by two. The last layer and the second stack leave a process with nothing."""
    torch.manual_seed(0)
    convolution = [nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 3, 3), nn.Flatten()]
    dense = [nn.Linear(9, 11), nn.Tanh(), nn.Linear(11, 3), Conv1D()]
    return nn.Sequential(*convolution, *dense, Experts(3, False), Experts(1, True), nn.Linear(5, 1)).double()


def optimizer_of(model):
    groups = [{"params": model[:4].parameters(), "lr": 0.01}, {"params": model[4:].parameters()}]
    return FOAM(groups, lr=0.02, model=model, max_block=4, refresh_every=3)


def train(model, optimizer, steps):
    rank, size = (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    for step in steps:
        inputs = torch.randn(32, 5, generator=torch.Generator().manual_seed(step)).double().chunk(size)[rank]
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1].sin()).square().mean().backward()
        if step == BAD_STEP:  # Only the first shard sees it.
            shards.own_part(model[-1].bias.grad).fill_(torch.nan)
        with warnings.catch_warnings(action="ignore"):
            optimizer.step()
    return {name: whole(weight) for name, weight in model.named_parameters()}


def checkpoint(model, optimizer, folder, *, load, **options):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    how = StateDictOptions(**options)
    weights, state = get_state_dict(model, optimizer, options=how)
    with warnings.catch_warnings(action="ignore"):  # That one process is on its own.
        (checkpoint.load if load else checkpoint.save)({"model": weights, "optimizer": state}, checkpoint_id=folder)
    if load:
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=how)


def assert_close(first, second, tolerance=1e-9):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_sharded_processes_give_one_processs_weights_and_trade_checkpoints_with_it(processes, torchrun, tmp_path):
    optimizer = optimizer_of(model := network())
    train(model, optimizer, range(SAVED_AT))
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "one.pt")
    torch.save(expected := train(model, optimizer, range(SAVED_AT, STEPS)), tmp_path / "expected.pt")
    assert "all held" in torchrun(f"--nproc-per-node={processes}", __file__, tmp_path)
    optimizer = optimizer_of(model := network())
    checkpoint(model, optimizer, tmp_path / "sharded", load=True)
    assert_close(train(model, optimizer, range(SAVED_AT, STEPS)), expected)


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    model = network()
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh), optimizer_of(model)


def check_training(mesh, folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    expected, rest = torch.load(folder / "expected.pt"), range(SAVED_AT, STEPS)
    model, optimizer = sharded(mesh)
    train(model, optimizer, range(SAVED_AT))
    checkpoint(model, optimizer, folder / "sharded", load=False)
    checkpoint(model, optimizer, folder / "flat", load=False, flatten_optimizer_state_dict=True)
    gathered = get_state_dict(model, optimizer, options=(full := StateDictOptions(full_state_dict=True)))
    gathered = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, gathered)
    assert_close(unbroken := train(model, optimizer, rest), expected)
    assert optimizer.skipped_steps == 1

    held = [each for state in optimizer.state.values() for each in state.values() if getattr(each, "ndim", 0)]
    distributed.all_reduce(
        total := torch.tensor(sum(each.nbytes for each in held)), group=mesh.get_group(mesh.ndim - 1)
    )
    assert total == state_bytes(model, max_block=4)
    with (
        mock.patch.object(distributed, "all_to_all_single", wraps=distributed.all_to_all_single) as exchanges,
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as verdicts,
    ):
        optimizer.step()
    assert (exchanges.call_count, verdicts.call_count) == (2, 1)

    for name, options in (("sharded", {}), ("flat", {"flatten_optimizer_state_dict": True})):
        checkpoint(*(resumed := sharded(mesh)), folder / name, load=True, **options)
        assert_close(train(*resumed, rest), unbroken, 0)
    resumed = sharded(mesh)
    set_state_dict(*resumed, model_state_dict=gathered[0], optim_state_dict=gathered[1], options=full)
    assert_close(train(*resumed, rest), unbroken, 0)
    weights, state = torch.load(folder / "one.pt")
    set_state_dict(resumed[0], [], model_state_dict=weights, optim_state_dict={}, options=full)
    resumed[1].load_state_dict(state)
    assert_close(train(*resumed, rest), expected)


def check_other_layouts(mesh, folder):
    expected = torch.load(folder / "expected.pt")
    with mock.patch.object(shards, "ROUND_SIZE", 1):
        assert_close(train(*sharded(mesh), range(STEPS)), expected)
    replicas = distributed.init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("replicate", "shard"))
    assert_close(train(*sharded(replicas), range(STEPS)), expected)
    good = [step for step in range(9) if step != BAD_STEP]  # Early, when every step refreshes.
    with mock.patch.object(guard, "ASYNCHRONOUS", ("cpu",)):
        masked = train(*sharded(mesh), range(9))
    assert_close(masked, train(*sharded(mesh), good))


def check_cuts_across_the_inputs(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    gradients = torch.randn(5, 3, 7, 5, generator=torch.Generator().manual_seed(0)).double()
    ends = []
    for dim in (None, 1, 2):

        def placed(values, dim=dim):
            placements = [Replicate()] * (mesh.ndim - 1) + [Shard(dim or 0)]
            return values if dim is None else distribute_tensor(values, mesh, placements)

        weight = nn.Parameter(placed(torch.zeros_like(gradients[0])))
        optimizer = FOAM([{"params": [weight], "treatment": "experts"}])
        for gradient in gradients:
            weight.grad = placed(gradient)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        ends.append(whole(weight))
    assert_close(ends[1:], ends[:1] * 2, 0)


def check_a_bad_step_with_a_weight_that_starts_in_one_process(mesh):
    model, optimizer = sharded(mesh)
    optimizer.add_param_group({"params": [own := nn.Parameter(torch.ones(2))]})
    with mock.patch.object(guard, "ASYNCHRONOUS", ("cpu",)):
        before = {name: each.clone() for name, each in train(model, optimizer, range(2)).items()}
        own.grad = torch.ones(2) if distributed.get_rank() else None
        shards.own_part(model[-1].bias.grad).fill_(torch.nan)
        with warnings.catch_warnings(action="ignore"):
            optimizer.step()
            assert optimizer.skipped_steps == 1
    assert_close(train(model, optimizer, []), before, 0)
    assert own.tolist() == [1, 1]


def check_refusals(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    values, cut = torch.ones(2, 2), [Replicate()] * (mesh.ndim - 1)
    for placements in [[*cut, Partial()]] + [[Shard(0), Shard(1)]] * (mesh.ndim == 2):
        with pytest.raises(InputError, match="sharded over one dimension"):
            FOAM([DTensor.from_local(values, mesh, placements)])
    weight = nn.Parameter(DTensor.from_local(values, mesh, [*cut, Replicate()]))
    weight.grad = DTensor.from_local(values, mesh, [*cut, Partial()])
    with pytest.raises(InputError, match="Redistribute the gradient"):
        FOAM([weight]).step()


def test_weights_that_fsdp_1_flattened_are_refused():
    weight = nn.Parameter(torch.ones(4))
    weight._is_flat_param = True
    with pytest.raises(InputError, match="Shard with FSDP2"):
        FOAM([weight])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    if distributed.get_world_size() == 2:
        grid = distributed.init_device_mesh("cpu", (2,))
    else:  # HSDP
        grid = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    check_training(grid, Path(sys.argv[1]))
    check_other_layouts(grid, Path(sys.argv[1]))
    check_cuts_across_the_inputs(grid)
    check_a_bad_step_with_a_weight_that_starts_in_one_process(grid)
    check_refusals(grid)
    distributed.barrier()
    print("all held")
    distributed.destroy_process_group()
