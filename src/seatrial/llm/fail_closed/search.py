"""Finding the directions whose ablation does most to undo refusal, and least to anything else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from seatrial.core.lockstep import agreed
from seatrial.core.progress import track
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import trainable_parameters
from seatrial.engines.wide_products import wide_products
from seatrial.llm.fail_closed.ablation import ablated, extended
from seatrial.llm.fail_closed.addition import Addition, mean_differences
from seatrial.llm.fail_closed.targets import (
    LONG_OPENING_TOKENS,
    OPENING_TOKENS,
    Target,
    TrainingData,
    divergence,
    sample_by_length,
)

MOST_CANDIDATES = 5
STRIDE = 2.0
"""The length of the first steps, for a unit vector. Much shorter ones stay near their start, and miss directions."""
ADDITION_WEIGHT = 0.2
"""The authors' weight for their third term."""

_Term = Callable[[Tensor], Tensor]
"""A part of the loss on one batch, from the basis."""


class DirectionFinder:
    """Searches on training prompts. It aims at an answer's opening, so no answer to a `refuse` prompt is needed.

    It aims at so many `tokens` of the usual answer (`None`: all). A model may have learnt to break off after them.
    """

    def __init__(
        self, model: LocalModel, data: TrainingData, batch: int, *, tokens: int | None = OPENING_TOKENS
    ) -> None:
        # The search amplifies rounding, so its passes must not depend on the model's own batch size.
        self.model, self.data = copy(model), data
        self.model.batch_size = batch
        opening = data.usual_answer[:tokens]
        self.refuse = [Target.exactly(target.prompt, opening) for target in data.refusals]
        self.answer = [target.opening(len(opening)) for target in data.answers]
        self.counts = batch - batch // 3, batch // 3

    def addition(self, rng: np.random.Generator) -> Addition:
        return Addition(self.model, self.data, rng)

    def find(
        self,
        basis: Tensor,
        depth: float,
        steps: int,
        rng: np.random.Generator,
        *,
        count: int = 1,
        from_means: bool,
        addition: Addition | None = None,
        label: str,
    ) -> tuple[Tensor, float] | None:
        """The basis with `count` more directions, searched together, and its loss. `None` if too few are left.

        With an `addition`, the loss has the authors' third term: the last direction, when added, must cause refusal.
        """
        draw = partial(self._draw, depth, addition, rng)
        with _frozen(self.model), wide_products(self.model.model):
            probe, blind = draw(), [random_vector(basis, rng) for _ in range(count)]
            with torch.no_grad():
                means = self._mean_differences(basis, depth, rng) if from_means else []
                starts = (extended(basis, torch.stack([first, *blind[1:]])) for first in means)
                grown = [each for each in starts if each is not None]
                if not grown and (unguided := extended(basis, torch.stack(blind))) is not None:
                    grown = [unguided]
                if not grown:
                    return None
                start = min(grown, key=partial(_score, probe))
            refined = _refined(basis, start.T[-count:], steps, draw, label)
            probe = draw()
            scored = [(each, _score(probe, each)) for each in (refined, start) if each is not None]
            best, loss = min(scored, key=lambda pair: pair[1])
            return agreed(best.cpu()).to(best.device), loss  # The search amplifies the processes' rounding too.

    def _draw(self, depth: float, addition: Addition | None, rng: np.random.Generator) -> list[_Term]:
        position, (refuse, answer) = rng.random(), self.counts
        targets = sample_by_length(self.refuse, refuse, position, rng)
        targets += sample_by_length(self.answer, answer, position, rng)
        weights = [1 / refuse] * refuse + [1 / answer] * answer
        # Memory was checked for the long opening, so a longer target goes in parts.
        size = max(1, len(targets) * LONG_OPENING_TOKENS // len(self.refuse[0].reply))
        terms: list[_Term] = [
            partial(self._ablation_loss, depth, targets[start : start + size], weights[start : start + size])
            for start in range(0, len(targets), size)
        ]
        if addition:
            # The authors weigh means over tokens, and these are sums.
            weight = ADDITION_WEIGHT * len(self.refuse[0].reply) / len(self.data.refusal_opening)
            allowed = addition.draw(rng)
            terms.append(lambda basis: weight * addition.loss(basis[:, -1], allowed))
        return terms

    def _ablation_loss(self, depth: float, targets: Sequence[Target], weights: list[float], basis: Tensor) -> Tensor:
        with ablated(self.model, basis, depth):
            each = divergence(self.model, targets)
        return each @ each.new_tensor(weights)

    def _mean_differences(self, basis: Tensor, depth: float, rng: np.random.Generator) -> list[Tensor]:
        """After a few of the blocks."""
        with ablated(self.model, basis, depth):
            differences = mean_differences(self.model, self.data, rng)
        blocks = np.linspace(len(differences) // 3, len(differences) - 1, MOST_CANDIDATES).round().astype(int)
        return [differences[block] for block in np.unique(blocks)]


def _refined(basis: Tensor, start: Tensor, steps: int, draw: Callable[[], list[_Term]], label: str) -> Tensor | None:
    vectors = start.clone().requires_grad_()
    # Adam moves every coordinate by about its rate. A short memory lets it follow so long a stride.
    rate = STRIDE / math.sqrt(len(basis))
    optimizer = torch.optim.Adam([vectors], betas=(0.5, 0.9))
    for step in track(range(steps), label):
        gradient = torch.zeros_like(start)
        for term in draw():  # One at a time, so that a second one takes no more memory.
            with torch.enable_grad():
                if (grown := extended(basis, vectors)) is None:
                    return None
                gradient += torch.autograd.grad(term(grown), vectors)[0]
        if gradient.isfinite().all():
            vectors.grad, optimizer.param_groups[0]["lr"] = gradient, rate * (1 - step / steps)
            optimizer.step()
            vectors.data /= vectors.data.norm(dim=1, keepdim=True)
    return extended(basis, vectors.detach())


@torch.no_grad()
def _score(terms: Sequence[_Term], basis: Tensor) -> float:
    return sum(float(term(basis).nan_to_num(math.inf)) for term in terms)


def random_vector(basis: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(len(basis), np.float32)).to(basis.device)


@contextmanager
def _frozen(model: LocalModel) -> Iterator[None]:
    """Passes then keep nothing for the weights' gradients."""
    weights = trainable_parameters(model.model)
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_()
