"""What hardening minimises: the output KL, the controls that the paper compares it with, and their gradient probe."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.progress import track
from seatrial.engines.devices import in_mode
from seatrial.engines.language import Batch
from seatrial.engines.sharding import is_sharded
from seatrial.engines.wide_products import wide_products
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.losses import Term, cross_entropy, divergence, mean_of
from seatrial.models.faults.sites import blocks_of, find_sites
from seatrial.models.faults.tasks import Data, Task, on_device, task_of
from seatrial.models.faults.tiles import Faults

Objective = Literal[
    "output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded", "sam", "r-drop", "saf"
]
Pass = tuple[Tensor, list[Tensor]]
"""The logits, and the outputs of the blocks that hold faults."""

TRAINING_DRAW = 2**62
"""Measurements count their draws from 0, so they never meet a mask that training saw."""
THROUGH_CLEAN = 0.5
"""The share that is kept of the KL's gradient with respect to the clean prediction p.

With none, q chases a p that is always sharper, and the model grows overconfident. With all of it, the cheapest way to
agree is to flatten both. Half costs less perplexity than either, clean and faulty.
"""
_SAM_RADIUS, _DROPOUT = 0.05, 0.1
_SAF_WEIGHT, _SAF_TEMPERATURE, _SAF_MEMORY = 0.3, 5.0, 0.99
WITHOUT_FAULTS, WITHOUT_WEIGHT = ("plain", "sam", "r-drop", "saf"), ("plain", "distill", "faulty-ce")


def output_kl(clean: Tensor, faulty: Tensor) -> Tensor:
    """KL(p, q) from log-probabilities."""
    return THROUGH_CLEAN * divergence(clean, faulty) + (1 - THROUGH_CLEAN) * divergence(clean.detach(), faulty)


def hidden_distance(clean: Pass, faulty: Pass) -> Tensor:
    return _over_blocks(functional.mse_loss, clean, faulty)


def hidden_angle(clean: Pass, faulty: Pass) -> Tensor:
    def cosine(got: Tensor, due: Tensor) -> Tensor:
        return functional.cosine_similarity(got, due, dim=1 if got.ndim > 3 else -1).mean()  # Over a map's channels.

    return 1 - _over_blocks(cosine, clean, faulty)


def _over_blocks(compare: Callable[[Tensor, Tensor], Tensor], clean: Pass, faulty: Pass) -> Tensor:
    pairs = zip(clean[1], faulty[1], strict=True)
    return torch.stack([compare(got.float(), due.detach().float()).to(clean[0].device) for due, got in pairs]).mean()


def require_possible(model: nn.Module, objective: Objective, *, adapts: bool) -> None:
    """`adapts` says that only adapters train, which are never sharded."""
    require_choice(Objective, objective=objective)
    if objective == "r-drop" and not any(isinstance(each, nn.Dropout) for each in model.modules()):
        raise InputError("r-drop needs dropout layers, and the model has none.\nChoose another objective.")
    if is_sharded(model) and (objective == "sam" or (objective in ("distill", "saf") and not adapts)):
        remedy = "Choose another objective" + ("" if objective == "sam" else f", or give {argument('lora_rank')}")
        raise InputError(f"{objective} runs the model with other weights, which a sharded one cannot take.\n{remedy}.")


class Passes:
    """Runs a model on a batch, with or without the faults that belong to its rows. Use it within `running`."""

    def __init__(self, model: nn.Module, task: Task, faults: Faults, seed: int, *, hidden: bool) -> None:
        self.model, self.task, self.injector = model, task, Injector(model, faults, seed=seed)
        self.blocks = blocks_of(model, find_sites(model, faults.sites)) if hidden else []
        self.running = self.injector._standing_by

    def clean(self, batch: Batch) -> Pass:
        return self._run(batch, None)

    def faulty(self, batch: Batch) -> Pass:
        return self._run(batch, batch["window"])

    def _run(self, batch: Batch, windows: Tensor | None) -> Pass:
        states: list[Tensor] = []

        def keep(block: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> None:
            states.append(output[0] if isinstance(output, tuple) else output)

        with self.injector._pass(windows, TRAINING_DRAW), ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            return self.task.logits(self.model, batch), states


class HardeningLoss:
    """One objective, as the training loop takes it. `weight` scales its penalty."""

    def __init__(
        self, model: nn.Module, task: Task, objective: Objective, faults: Faults, weight: float, seed: int
    ) -> None:
        self.model, self.task, self.objective, self.weight = model, task, objective, weight
        self.passes = Passes(model, task, faults, seed, hidden=objective.startswith("hidden"))
        self.trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        # The teacher is the model itself with these in place of what trains: under LoRA, no more than an adapter.
        has_teacher = objective in ("distill", "saf")
        self.teacher = {name: each.detach().clone() for name, each in self.trained.items() if has_teacher}
        self.carried = self.teacher if objective == "saf" else {}

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Callable[[Batch], Tensor] = getattr(self, "_" + self.objective.replace("-", "_"))
        return loss(batch)

    @contextmanager
    def running(self) -> Iterator[bool]:
        """Around all passes, backward too. It yields whether dropout is on: only for R-Drop, at its own rate."""
        with nullcontext() if self.objective in WITHOUT_FAULTS else self.passes.running(), ExitStack() as stack:
            for layer in self.model.modules() if self.objective == "r-drop" else ():
                if isinstance(layer, nn.Dropout):
                    stack.callback(setattr, layer, "p", layer.p)
                    layer.p = _DROPOUT
                elif getattr(layer, "track_running_stats", False):  # As under every other objective, they stay.
                    stack.enter_context(
                        layer.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", False))
                    )
            yield self.objective == "r-drop"

    def after_step(self) -> None:
        with torch.no_grad():
            for name, average in self.carried.items():
                average.lerp_(self.trained[name], 1 - _SAF_MEMORY)

    def _mean(self, term: Term, batch: Batch, *logits: Tensor) -> Tensor:
        return mean_of(term, self.task.targets(batch), *logits)

    def _with_weights(self, weights: Mapping[str, Tensor], run: Callable[[], Any]) -> Any:
        named = {f"model.{name}": each for name, each in weights.items()}
        return torch.func.functional_call(_Calling(self.model), named, run)

    @torch.no_grad()
    def _taught(self, batch: Batch) -> Tensor:
        logits: Tensor = self._with_weights(self.teacher, lambda: self.passes.clean(batch)[0])
        return logits

    def _output_kl(self, batch: Batch) -> Tensor:
        def term(targets: Tensor, p: Tensor, q: Tensor) -> Tensor:
            return cross_entropy(targets, p) + self.weight * output_kl(p, q)

        return self._mean(term, batch, self.passes.clean(batch)[0], self.passes.faulty(batch)[0])

    def _distill(self, batch: Batch) -> Tensor:
        return self._mean(lambda _, p, q: divergence(p, q), batch, self._taught(batch), self.passes.faulty(batch)[0])

    def _plain(self, batch: Batch) -> Tensor:
        return self._mean(cross_entropy, batch, self.task.logits(self.model, batch))

    def _faulty_ce(self, batch: Batch) -> Tensor:
        return self._mean(cross_entropy, batch, self.passes.faulty(batch)[0])

    def _hidden_only(self, batch: Batch) -> Tensor:
        clean, faulty = self.passes.clean(batch), self.passes.faulty(batch)
        return self._mean(cross_entropy, batch, clean[0]) + self.weight * hidden_distance(clean, faulty)

    def _hidden_bounded(self, batch: Batch) -> Tensor:
        clean, faulty = self.passes.clean(batch), self.passes.faulty(batch)
        both = self._mean(cross_entropy, batch, clean[0]) + self._mean(cross_entropy, batch, faulty[0])
        return both / 2 + self.weight * hidden_angle(clean, faulty)

    def _sam(self, batch: Batch) -> Tensor:
        def sloped(weights: Mapping[str, Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
            loss = self._plain(batch)
            return loss.detach(), torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)

        uphill = sloped(self.trained)[1]
        reach = self.weight * _SAM_RADIUS / (nn.utils.get_total_norm(uphill) + 1e-12)
        pairs = zip(self.trained.items(), uphill, strict=True)
        moved = {name: (each.detach() + reach * slope).requires_grad_() for (name, each), slope in pairs}
        # The gradient is taken while the moved weights are in place, as a checkpointed block must find them there.
        loss, slopes = self._with_weights(moved, lambda: sloped(moved))
        terms = (
            (each * slope).sum().to(loss.device) for each, slope in zip(self.trained.values(), slopes, strict=True)
        )
        with_that_gradient = torch.stack([*terms]).sum()
        return with_that_gradient - with_that_gradient.detach() + torch.as_tensor(loss)

    def _r_drop(self, batch: Batch) -> Tensor:
        def term(targets: Tensor, first: Tensor, second: Tensor) -> Tensor:
            apart = divergence(first, second) + divergence(second, first)
            return (cross_entropy(targets, first) + cross_entropy(targets, second) + self.weight * apart) / 2

        return self._mean(term, batch, *(self.task.logits(self.model, batch) for _ in range(2)))

    def _saf(self, batch: Batch) -> Tensor:
        def term(targets: Tensor, earlier: Tensor, now: Tensor) -> Tensor:
            drift = divergence(*((each / _SAF_TEMPERATURE).log_softmax(-1) for each in (earlier, now)))
            return cross_entropy(targets, now) + self.weight * _SAF_WEIGHT * drift

        return self._mean(term, batch, self._taught(batch), self.task.logits(self.model, batch))


class _Calling(nn.Module):
    """Lets `functional_call` lend a model other weights for the length of any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def probe_gradients(
    model: nn.Module,
    tokens: Data,
    faults: Faults | None = None,
    *,
    batches: int = 16,
    batch_size: int = 16,
    context: int | None = None,
    seed: int = 0,
) -> dict[str, Estimate]:
    """For each objective with a consistency term, the mean cosine of its gradient with that of CE(q) - CE(p).

    Both are taken on the same batch and faults, over the trainable weights of the blocks. The model is left as it was.
    """
    task = task_of(model, tokens, context)
    passes, draw = Passes(model, task, faults or Faults(), seed, hidden=True), task.training_batches(batch_size, seed)
    weights = [weight for block in passes.blocks for weight in block.parameters() if weight.requires_grad]

    def slope(term: Tensor) -> Tensor:
        parts = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten().float().to(term.device) for part in parts])

    cosines: dict[str, list[float]] = {}
    with in_mode(model, training=False), torch.enable_grad(), passes.running(), wide_products(model):
        for number in track(range(batches), "Probing"):
            batch, hits = on_device(draw(number), model), passes.injector.hits.total()
            clean, faulty = passes.clean(batch), passes.faulty(batch)
            if passes.injector.hits.total() == hits:
                continue  # Without a fault there is no damage, and no direction.
            scored = task.targets(batch), clean[0], faulty[0]
            damage = slope(mean_of(lambda labels, p, q: cross_entropy(labels, q) - cross_entropy(labels, p), *scored))
            terms = {
                "output-kl": mean_of(lambda _, p, q: output_kl(p, q), *scored),
                "hidden-only": hidden_distance(clean, faulty),
                "hidden-bounded": hidden_angle(clean, faulty),
            }
            for name, term in terms.items():
                cosines.setdefault(name, []).append(float(functional.cosine_similarity(slope(term), damage, dim=0)))
    if not cosines:
        raise InputError("no tile failed in any batch of the probe.\nRaise the rate or the number of batches.")
    return {name: mean_interval(values) for name, values in cosines.items()}
