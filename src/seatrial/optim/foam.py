"""The optimizer: its groups, its state, and what it refuses."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from seatrial.core.checks import require_choice, require_range, require_whole
from seatrial.core.errors import InputError
from seatrial.engines.sharding import is_shard
from seatrial.optim import guard
from seatrial.optim.shards import Route, assign_owners, own_part, split_of
from seatrial.optim.sorting import Treatment, by_shape, fits, sort_parameters
from seatrial.optim.state import FORMAT, exported, fresh, migrated, restored
from seatrial.optim.steps import Member, take_step
from seatrial.optim.update import State


class FOAM(Optimizer):
    """Factored One-sided Adam-Moment, in place of AdamW for a whole model.

    A weight matrix takes Adam's step in the eigenbasis Q of its gradients' input side, G'G, with the second moment
    factored into row and column sums: W -= lr (M / (sqrt(r c' / sum(r)) + eps)) Q'. The other parameters take AdamW's.
    The weights may be sharded with FSDP2.

    Args:
        params: A module, whose layers tell how to treat each parameter (see `treatments`), or whatever AdamW takes.
            A group may set any option below, or a `treatment` for its matrices: "foam", "transposed", "experts",
            "transposed_experts" or "adamw".
        lr: The learning rate. Updates have Adam's size, so start from the rate that you use now.
        betas: The decay rates of the momentum and of the second moments.
        eps: Added to the denominator, as in AdamW.
        weight_decay: Decoupled weight decay, as in AdamW.
        model: The module that `params` come from, if they are parameters or groups. Without it they are sorted by
            shape, and embeddings and GPT-2's transposed weights count as ordinary matrices.
        max_block: More inputs than this are cut into blocks, each with its own basis. By default it is 2,048, and
            a wide matrix is cut into up to four square blocks, for about AdamW's memory. `state_bytes` predicts it.
        refresh_every: The steps between updates of a basis.
        nesterov: Step along the momentum that one more such gradient would give, as Muon does.
        flatten: Even out the singular values of each update, at the same norm. It allows a higher learning rate
            and rarer refreshes. Without it, set `refresh_every` to 10.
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

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        model: nn.Module | None = None,
        max_block: int | None = None,
        refresh_every: int = 40,
        nesterov: bool = True,
        flatten: bool = True,
        decay_vectors: bool = False,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params if model is None else model, params.parameters()
        self._known: dict[Tensor, Treatment] = {} if model is None else sort_parameters(model)
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decay_vectors": decay_vectors,
        }
        defaults |= {"max_block": max_block, "refresh_every": refresh_every, "nesterov": nesterov, "flatten": flatten}
        self._routes: dict[Tensor, Route] = {}
        self._skipped, unused = guard.SkippedSteps(), len(self._known)
        super().__init__(params, defaults)
        if 0 < unused == len(self._known):
            raise InputError("none of the parameters belongs to `model`.\nGive the module that they come from.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_known": self._known,
            "_routes": self._routes,
            "_skipped": guard.SkippedSteps(),
        }

    @property
    def skipped_steps(self) -> int:
        """How many steps of this object changed nothing, because a gradient was not finite. It waits for the device."""
        return self._skipped.total()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, which may set any of the options or a `treatment`."""
        super().add_param_group(param_group)
        # Taken out again until it has passed, so that a refused group leaves the optimizer as it was.
        group = self.param_groups.pop()
        _require_settings(group)
        for weight in group["params"]:
            split_of(weight)
        group["treatments"] = [self._treatment(weight, group.get("treatment")) for weight in group["params"]]
        group["format"] = FORMAT
        self.param_groups.append(group)
        for weight in group["params"]:  # Accelerate swaps them for their shards, and the whole ones must then be freed.
            self._known.pop(weight, None)

    def state_dict(self) -> dict[str, Any]:
        """As any optimizer's. If the weights are sharded it holds DTensors, and every process must call it."""

        def spread(_: Optimizer, stored: dict[str, Any]) -> None:
            for key, weight, treatment in _keyed(stored["param_groups"], self.param_groups):
                if key in stored["state"]:
                    stored["state"][key] = exported(stored["state"][key], weight, treatment, self._routes.get(weight))

        with self.register_state_dict_post_hook(spread, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from `state_dict` bit for bit. A state that does not fit is refused, and changes nothing."""
        states: dict[Tensor, State] = {}
        routes: dict[Tensor, Route] = {}

        def take(_: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
            stored = migrated(stored, self.param_groups)
            held = [each for each in _keyed(stored["param_groups"], self.param_groups) if stored["state"].get(each[0])]
            assign_owners([(weight, treatment) for _, weight, treatment in held], routes)
            for key, weight, treatment in held:
                states[weight] = restored(stored["state"][key], key, weight, treatment, routes.get(weight))
            return stored | {"state": {}}

        def put(_: Optimizer) -> None:
            self.state.update(states)
            self._routes = routes

        # As the innermost hooks, so that the caller's own see what they would with any optimizer.
        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(put, prepend=True):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient; or, if any is not finite, none. `closure` gives the loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            _require_intact(group)
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        if not weights:
            return loss
        for weight in weights:
            _require_steppable(weight)
        splits = {weight: split for weight in weights if (split := split_of(weight))}
        accepted = guard.all_finite([own_part(weight.grad) for weight in weights], splits.values())
        if self._can_mask(weights):
            take_step(list(self._members(weights)), accepted)
            self._skipped.add_unless(accepted)
        elif accepted:
            take_step(list(self._members(weights)), None)
        else:
            # Only a weight of its own made this process wait. The others mask the step, and expect its shards.
            if self._can_mask(splits):
                take_step(list(self._members(splits)), accepted)
            self._skipped.add()
        return loss

    def _can_mask(self, weights: Iterable[Tensor]) -> bool:
        """A weight's first step waits in any case, for its eigensolver."""
        return all(weight.device.type in guard.ASYNCHRONOUS and self.state.get(weight) for weight in weights)

    def _treatment(self, weight: Tensor, stated: Treatment | None) -> Treatment:
        if not stated:
            return self._known.get(weight) or by_shape(weight)
        if weight.ndim >= 2 and not fits(weight, stated):
            raise InputError(
                f'the treatment "{stated}" is for stacks of matrices, and a parameter has the shape '
                f"{tuple(weight.shape)}.\nMove it to another group."
            )
        return stated if weight.ndim >= 2 else "adamw"

    def _members(self, weights: Iterable[Tensor]) -> Iterator[Member]:
        """Count a step for each of `weights`."""
        stepping = set(weights)
        every = [
            (*pair, each) for each in self.param_groups for pair in zip(each["params"], each["treatments"], strict=True)
        ]
        starting = [(weight, kind) for weight, kind, _ in every if weight in stepping and not self.state[weight]]
        assign_owners(starting, self._routes)
        turn = 0
        for position, (weight, treatment, group) in enumerate(every):
            if weight in stepping:
                state, route = self.state[weight], self._routes.get(weight)
                if not state:
                    state.update(fresh(weight, treatment, group["max_block"], route, turn))
                state["step"] += 1
                yield Member(own_part(weight), own_part(weight.grad), state, group, treatment, position, route)
            turn += treatment != "adamw"


def _keyed(
    saved_groups: Sequence[Mapping[str, Any]], groups: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[Any, Tensor, Treatment]]:
    """Each weight, with its key and its treatment in a `state_dict`."""
    for saved, group in zip(saved_groups, groups, strict=True):
        yield from zip(saved["params"], group["params"], saved["treatments"], strict=True)


def _require_settings(group: Mapping[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay", "refresh_every"):
        if not hasattr(group[name], "__float__"):  # YAML reads 1e-3 as text.
            raise InputError(f"{name} must be a number, found {group[name]!r}.")
    require_range(0, lr=group["lr"], eps=group["eps"], weight_decay=group["weight_decay"])
    betas = group["betas"]
    is_pair = isinstance(betas, Sequence) and len(betas) == 2
    if not is_pair or not all(hasattr(beta, "__float__") and 0 <= beta < 1 for beta in betas):
        raise InputError(f"betas must be two numbers of at least 0 and below 1, found {betas!r}.")
    require_whole(1, refresh_every=group["refresh_every"])
    if group["max_block"] is not None:
        require_whole(1, max_block=group["max_block"])
    require_choice((None, *get_args(Treatment)), treatment=group.get("treatment"))


def _require_intact(group: Mapping[str, Any]) -> None:
    if len(group["params"]) != len(group["treatments"]):
        raise InputError(
            "a group's parameters were replaced after FOAM was built, as ZeRO does when it flattens them.\n"
            "Add parameters with add_param_group, and shard with FSDP2."
        )


def _require_steppable(weight: Any) -> None:
    if is_shard(weight) and weight.grad.placements != weight.placements:
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} is placed as {weight.placements}, and its gradient as "
            f"{weight.grad.placements}.\nRedistribute the gradient before the step."
        )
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
