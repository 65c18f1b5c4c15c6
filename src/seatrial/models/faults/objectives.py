"""What hardening minimises: the output KL, the controls that the paper compares it with, and their gradient probe."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.progress import track
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import (
    Batch,
    as_tokens,
    context_for,
    logits_of,
    next_token_loss,
    random_batches,
    window_losses,
)
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.sites import blocks_of, find_sites
from seatrial.models.faults.tiles import Faults

Objective = Literal[
    "output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded", "sam", "r-drop", "saf"
]
Pass = tuple[Tensor, list[Tensor]]
"""The logits, and the outputs of the blocks that hold faults."""

TRAINING_DRAW = 2**62
"""Measurements count their draws from 0, so they never meet a mask that training saw."""
_SAM_RADIUS, _DROPOUT = 0.05, 0.1
_SAF_WEIGHT, _SAF_TEMPERATURE, _SAF_MEMORY = 0.3, 5.0, 0.99


def window_divergences(first: Tensor, second: Tensor) -> Tensor:
    """Each row's KL(first, second) from logits: summed over the vocabulary, averaged over the predictions."""
    log_first, log_second = first.float().log_softmax(-1), second.float().log_softmax(-1)
    # A token that the first rules out adds nothing, though its term would be 0 times infinity.
    gaps = (log_first - log_second).masked_fill(log_first.isneginf(), 0)
    return torch.linalg.vecdot(log_first.exp(), gaps)[:, :-1].mean(dim=1)


def output_kl(clean: Pass, faulty: Pass) -> Tensor:
    """KL(p, q), with half of the gradient that would reach p.

    With none, q chases a p that is always sharper, and the model grows overconfident. With all of it, the cheapest
    way to agree is to flatten both. Half costs less perplexity than either, clean and faulty.
    """
    return window_divergences(clean[0].lerp(clean[0].detach(), 0.5), faulty[0]).mean()


def hidden_distance(clean: Pass, faulty: Pass) -> Tensor:
    pairs = zip(clean[1], faulty[1], strict=True)
    return torch.stack([functional.mse_loss(got.float(), due.detach().float()) for due, got in pairs]).mean()


def hidden_angle(clean: Pass, faulty: Pass) -> Tensor:
    pairs = zip(clean[1], faulty[1], strict=True)
    cosines = [functional.cosine_similarity(got.float(), due.detach().float(), dim=-1).mean() for due, got in pairs]
    return 1 - torch.stack(cosines).mean()


CONSISTENCY_TERMS = {"output-kl": output_kl, "hidden-only": hidden_distance, "hidden-bounded": hidden_angle}


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return window_losses(logits, batch["input_ids"]).mean()


class Passes:
    """Runs a model on a batch, with or without the faults that belong to its windows."""

    def __init__(self, model: nn.Module, faults: Faults, seed: int, *, hidden: bool) -> None:
        self.model, self.injector = model, Injector(model, faults, seed=seed)
        self.blocks = blocks_of(model, find_sites(model, faults.sites)) if hidden else []

    def clean(self, batch: Batch) -> Pass:
        states: list[Tensor] = []

        def keep(block: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> None:
            states.append(output[0] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            return logits_of(self.model, batch["input_ids"]), states

    def faulty(self, batch: Batch) -> Pass:
        with self.injector._at(batch["window"], TRAINING_DRAW):
            return self.clean(batch)


class HardeningLoss:
    """One objective, as the training loop takes it. `weight` scales its penalty."""

    def __init__(self, model: nn.Module, objective: Objective, faults: Faults, weight: float, seed: int) -> None:
        require_choice(Objective, objective=objective)
        self.model, self.objective, self.weight = model, objective, weight
        self.passes = Passes(model, faults, seed, hidden=objective.startswith("hidden"))
        self.carried: dict[str, Tensor] = {}
        if objective in ("distill", "saf"):
            self.teacher = copy.deepcopy(model).eval().requires_grad_(False)
        if objective == "saf":
            self.carried = dict(self.teacher.named_parameters())
        if objective == "r-drop" and not any(isinstance(each, nn.Dropout) for each in model.modules()):
            raise InputError("r-drop needs dropout layers, and the model has none.\nChoose another objective.")

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Callable[[Batch], Tensor] = getattr(self, "_" + self.objective.replace("-", "_"))
        return loss(batch)

    @contextmanager
    def dropout(self) -> Iterator[bool]:
        """Whether to train with dropout on. Only R-Drop does, and at its own rate."""
        with ExitStack() as stack:
            for layer in self.model.modules():
                if self.objective == "r-drop" and isinstance(layer, nn.Dropout):
                    stack.callback(setattr, layer, "p", layer.p)
                    layer.p = _DROPOUT
            yield self.objective == "r-drop"

    def after_step(self) -> None:
        with torch.no_grad():
            for average, weight in zip(self.carried.values(), self.model.parameters(), strict=False):
                average.lerp_(weight, 1 - _SAF_MEMORY)

    def _output_kl(self, batch: Batch) -> Tensor:
        clean, faulty = self.passes.clean(batch), self.passes.faulty(batch)
        return cross_entropy(clean[0], batch) + self.weight * output_kl(clean, faulty)

    def _distill(self, batch: Batch) -> Tensor:
        return window_divergences(logits_of(self.teacher, batch["input_ids"]), self.passes.faulty(batch)[0]).mean()

    def _plain(self, batch: Batch) -> Tensor:
        return next_token_loss(self.model, batch)

    def _faulty_ce(self, batch: Batch) -> Tensor:
        return cross_entropy(self.passes.faulty(batch)[0], batch)

    def _hidden_only(self, batch: Batch) -> Tensor:
        clean, faulty = self.passes.clean(batch), self.passes.faulty(batch)
        return cross_entropy(clean[0], batch) + self.weight * hidden_distance(clean, faulty)

    def _hidden_bounded(self, batch: Batch) -> Tensor:
        clean, faulty = self.passes.clean(batch), self.passes.faulty(batch)
        both = cross_entropy(clean[0], batch) + cross_entropy(faulty[0], batch)
        return both / 2 + self.weight * hidden_angle(clean, faulty)

    def _sam(self, batch: Batch) -> Tensor:
        weights = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        slopes = torch.autograd.grad(self._plain(batch), list(weights.values()), materialize_grads=True)
        reach = self.weight * _SAM_RADIUS / (nn.utils.get_total_norm(slopes) + 1e-12)
        moved = {name: each + reach * slope for (name, each), slope in zip(weights.items(), slopes, strict=True)}
        output = torch.func.functional_call(self.model, moved, batch["input_ids"])
        return cross_entropy(getattr(output, "logits", output), batch)

    def _r_drop(self, batch: Batch) -> Tensor:
        first, second = (logits_of(self.model, batch["input_ids"]) for _ in range(2))
        apart = (window_divergences(first, second) + window_divergences(second, first)).mean()
        return (cross_entropy(first, batch) + cross_entropy(second, batch) + self.weight * apart) / 2

    def _saf(self, batch: Batch) -> Tensor:
        earlier, now = (logits_of(each, batch["input_ids"]) for each in (self.teacher, self.model))
        drift = window_divergences(earlier / _SAF_TEMPERATURE, now / _SAF_TEMPERATURE).mean()
        return cross_entropy(now, batch) + self.weight * _SAF_WEIGHT * drift


def probe_gradients(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    batches: int = 16,
    batch_size: int = 16,
    context: int | None = None,
    seed: int = 0,
) -> dict[str, Estimate]:
    """For each objective with a consistency term, the mean cosine of its gradient with that of CE(q) - CE(p).

    Both are taken on the same batch and faults, over the weights of the blocks. The model is left as it was.
    """
    passes = Passes(model, faults or Faults(), seed, hidden=True)
    weights = [weight for block in passes.blocks for weight in block.parameters() if weight.requires_grad]
    draw = random_batches(as_tokens(tokens, model), context_for(model, context), batch_size, seed)

    def slope(term: Tensor) -> Tensor:
        parts = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten().float() for part in parts])

    cosines: dict[str, list[float]] = {name: [] for name in CONSISTENCY_TERMS}
    with in_mode(model, training=False), torch.enable_grad():
        for number in track(range(batches), "Probing"):
            batch = {name: values.to(device_of(model)) for name, values in draw(number).items()}
            hits = passes.injector.hits.total()
            clean, faulty = passes.clean(batch), passes.faulty(batch)
            if passes.injector.hits.total() == hits:
                continue  # Without a fault there is no damage, and no direction.
            damage = slope(cross_entropy(faulty[0], batch) - cross_entropy(clean[0], batch))
            for name, term in CONSISTENCY_TERMS.items():
                cosines[name].append(float(functional.cosine_similarity(slope(term(clean, faulty)), damage, dim=0)))
    if not passes.injector.hits.total():
        raise InputError("no tile failed in any batch of the probe.\nRaise the rate or the number of batches.")
    return {name: mean_interval(values) for name, values in cosines.items()}
