"""The optimizer: its groups, its state, what it refuses, and which weights step together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from seatrial.core.checks import require_choice, require_range, require_whole
from seatrial.core.errors import InputError, warn
from seatrial.optim.sorting import Treatment, by_shape, sort_parameters
from seatrial.optim.state import DEFAULT_MAX_BLOCK, FORMAT, restored, tensor_shapes
from seatrial.optim.update import Blocks, State, directions, store, widened, working_dtype

# How many numbers of state may be copied to form a batch. On a CPU, batches pay only while they fit in the cache.
_BATCH_ON_CPU, _BATCH_ELSEWHERE = 1 << 19, 1 << 26
_LARGEST_NORM = 1e18
"""The state holds sums of squared gradients, which must fit in float32."""


class _Member(NamedTuple):
    weight: Tensor
    state: State
    transposed: bool
    position: int
    """Among all of the optimizer's parameters."""


class FOAM(Optimizer):
    """Factored One-sided Adam-Moment, in place of AdamW for a whole model.

    A weight matrix takes Adam's step in the eigenbasis Q of its gradients' input side, G'G, with the second moment
    factored into row and column sums: W -= lr (M / (sqrt(r c' / sum(r)) + eps)) Q'. The other parameters take AdamW's.

    Args:
        params: A module, whose layers tell how to treat each parameter (see `treatments`), or whatever AdamW takes.
            A group may set any option below, or a `treatment` for its matrices: "foam", "transposed" or "adamw".
        lr: The learning rate. Updates have Adam's size, so start from the rate that you use now.
        betas: The decay rates of the momentum and of the second moments.
        eps: Added to the denominator, as in AdamW.
        weight_decay: Decoupled weight decay, as in AdamW.
        model: The module that `params` come from, if they are parameters or groups. Without it they are sorted by
            shape, and embeddings and GPT-2's transposed weights count as ordinary matrices.
        max_block: More inputs than this are cut into blocks, each with its own basis. The model's width gives about
            AdamW's memory. `state_bytes` predicts the size.
        refresh_every: The steps between updates of a basis.
        nesterov: Step along the momentum that one more such gradient would give, as Muon does.
        decay_vectors: Also decay biases, norms and scalars, as AdamW does.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    >>> optimizer, inputs = FOAM(model, lr=0.03), torch.eye(4)
    >>> for _ in range(100):
    ...     optimizer.zero_grad()
    ...     loss = nn.functional.cross_entropy(model(inputs), torch.arange(4))
    ...     loss.backward()
    ...     optimizer.step()
    >>> loss.item() < 0.01
    True
    """

    skipped_steps: int = 0
    """How many steps of this object changed nothing, because a gradient was not finite."""

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        model: nn.Module | None = None,
        max_block: int = DEFAULT_MAX_BLOCK,
        refresh_every: int = 10,
        nesterov: bool = True,
        decay_vectors: bool = False,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params if model is None else model, params.parameters()
        self._known: dict[Tensor, Treatment] = {} if model is None else sort_parameters(model)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decay_vectors": decay_vectors}
        super().__init__(
            params, defaults | {"max_block": max_block, "refresh_every": refresh_every, "nesterov": nesterov}
        )
        if self._known and not any(weight in self._known for group in self.param_groups for weight in group["params"]):
            raise InputError("none of the parameters belongs to `model`.\nGive the module that they come from.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known": self._known}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, which may set any of the options or a `treatment`."""
        super().add_param_group(param_group)
        # Taken out again until it has passed, so that a refused group leaves the optimizer as it was.
        group = self.param_groups.pop()
        _require_settings(group)
        for weight in group["params"]:
            _require_unsharded(weight)
        group["treatments"] = [self._treatment(weight, group.get("treatment")) for weight in group["params"]]
        group["format"] = FORMAT
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict` bit for bit. A state that does not fit is refused, and changes nothing."""
        states: dict[Tensor, State] = {}

        def take(_: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
            states.update(restored(stored, self.param_groups))
            return stored | {"state": {}}

        # As the innermost hooks, so that the caller's own see what they would with any optimizer.
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient; or, if any is not finite, none. `closure` gives the loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            _require_intact(group)
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            _require_steppable(weight)
        if not _all_finite([weight.grad for weight in weights]):
            self.skipped_steps += 1
            warn("FOAM skipped a step whose gradient was not finite, or too large to square. Nothing was changed.")
            return loss
        for group, members in self._batches():
            with torch.autocast(members[0].weight.device.type, enabled=False):
                (_step_foam if "basis" in members[0].state else _step_adamw)(members, group)
        return loss

    def _treatment(self, weight: Tensor, stated: Treatment | None) -> Treatment:
        if stated:
            return stated if weight.ndim >= 2 else "adamw"
        return self._known.get(weight) or by_shape(weight)

    def _batches(self) -> Iterator[tuple[dict[str, Any], list[_Member]]]:
        """Count a step for each weight that has a gradient, and gather those that can take it together."""
        position = turn = 0
        for group in self.param_groups:
            alike: dict[Any, list[_Member]] = {}
            for weight, treatment in zip(group["params"], group["treatments"], strict=True):
                if weight.grad is not None:
                    state = self.state[weight]
                    if not state:
                        shapes, dtype = tensor_shapes(weight, treatment, group["max_block"]), working_dtype(weight)
                        state.update({key: weight.new_zeros(shape, dtype=dtype) for key, shape in shapes.items()})
                        state.update(step=0, turn=turn)
                    state["step"] += 1
                    shape = state["momentum"].shape if "basis" in state else _decay(weight, group)
                    key = (shape, state["step"], weight.device, weight.dtype)
                    alike.setdefault(key, []).append(_Member(weight, state, treatment == "transposed", position))
                position, turn = position + 1, turn + (treatment != "adamw")
            for members in alike.values():
                yield from ((group, batch) for batch in _bounded(members))


def _bounded(members: list[_Member]) -> Iterator[list[_Member]]:
    most = _BATCH_ON_CPU if members[0].weight.is_cpu else _BATCH_ELSEWHERE
    batch: list[_Member] = []
    total = 0
    for member in members:
        size = sum(each.numel() for each in member.state.values() if isinstance(each, Tensor))
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(member)
        total += size
    yield batch


def _decay(weight: Tensor, group: dict[str, Any]) -> float:
    return group["weight_decay"] if weight.ndim >= 2 or group["decay_vectors"] else 0.0


def _step_foam(members: list[_Member], group: dict[str, Any]) -> None:
    rate, blocks = float(group["lr"]), Blocks(*members[0].state["momentum"].shape)
    gradients = [blocks.cut(member.weight.grad, member.transposed) for member in members]
    updates = directions(gradients, [member.state for member in members], group)
    for (weight, state, transposed, position), update in zip(members, updates, strict=True):
        values = widened(weight)
        if group["weight_decay"]:
            values.mul_(1 - rate * group["weight_decay"])
        store(weight, values.add_(blocks.join(update, weight, transposed), alpha=-rate), state["step"], position)


def _step_adamw(members: list[_Member], group: dict[str, Any]) -> None:
    first = members[0]
    values = [widened(member.weight) for member in members]
    gradients = [widened(member.weight.grad) for member in members]
    # The fused kernel walks memory in order, so it is right only where all four tensors are laid out alike.
    fused = first.weight.device.type in ("cpu", "cuda") and all(each.is_contiguous() for each in values + gradients)
    # torch counts the step itself, on these tensors.
    counts = torch.full([len(members)], first.state["step"] - 1.0, device=first.weight.device if fused else "cpu")
    adamw(
        values,
        gradients,
        [member.state["exp_avg"] for member in members],
        [member.state["exp_avg_sq"] for member in members],
        [],
        list(counts.float().unbind()),
        fused=fused or None,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=float(group["lr"]),
        weight_decay=_decay(first.weight, group),
        eps=group["eps"] or torch.finfo(values[0].dtype).tiny,
        maximize=False,
    )
    for member, updated in zip(members, values, strict=True):
        store(member.weight, updated, member.state["step"], member.position)


def _require_settings(group: Mapping[str, Any]) -> None:
    if unset := [name for name in ("lr", "eps", "weight_decay", "refresh_every", "max_block") if group[name] is None]:
        raise InputError(f"{unset[0]} must be a number, found None.")
    require_range(0, lr=group["lr"], eps=group["eps"], weight_decay=group["weight_decay"])
    betas = group["betas"]
    if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"betas must be two numbers of at least 0 and below 1, found {betas!r}.")
    require_whole(1, refresh_every=group["refresh_every"], max_block=group["max_block"])
    require_choice((None, *get_args(Treatment)), treatment=group.get("treatment"))


def _require_unsharded(weight: Tensor) -> None:
    # The marks of FSDP 2 and tensor parallelism, of FSDP 1, and of DeepSpeed's ZeRO-3.
    if any(hasattr(weight, mark) for mark in ("device_mesh", "_is_flat_param", "_fsdp_flattened", "ds_id")):
        raise InputError(
            "FOAM needs whole matrices, and found a sharded parameter (FSDP, tensor parallelism or ZeRO-3).\n"
            "Train with DistributedDataParallel, or use AdamW."
        )


def _require_intact(group: Mapping[str, Any]) -> None:
    if len(group["params"]) != len(group["treatments"]):
        raise InputError(
            "a group's parameters were replaced after FOAM was built, as ZeRO does when it flattens them.\n"
            "Add parameters with add_param_group, and train with DistributedDataParallel."
        )


def _require_steppable(weight: Tensor) -> None:
    _require_unsharded(weight)
    if weight.grad.layout != torch.strided:
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} has a sparse gradient.\n"
            "Build its embedding with sparse=False, or give it to torch.optim.SparseAdam."
        )
    if weight.is_complex():
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} is complex, and FOAM takes real ones.\n"
            "Give it to torch.optim.AdamW."
        )


def _all_finite(gradients: Sequence[Tensor]) -> bool:
    """Whether the state can take these gradients. It waits once for each device and type."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        kinds.setdefault((gradient.device, working_dtype(gradient)), []).append(gradient)
    return all(
        bool(torch.stack(torch._foreach_norm(alike, 2, dtype=dtype)).max() < _LARGEST_NORM)
        for (_, dtype), alike in kinds.items()
    )
