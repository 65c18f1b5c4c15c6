"""Finding the directions whose ablation does most to undo refusal, and least to anything else."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
import torch
from torch import Tensor

from seatrial.core.lockstep import agreed
from seatrial.core.progress import track
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import trainable_parameters
from seatrial.engines.wide_products import wide_products
from seatrial.llm.fail_closed.ablation import ablated, extended
from seatrial.llm.fail_closed.targets import Target, TrainingData, divergence, sample_by_length

MOST_CANDIDATES = 5
STRIDE = 2.0
"""The length of the first steps, for a unit vector. Much shorter ones stay near their start, and miss directions."""


class DirectionFinder:
    """Searches on training prompts. It aims at an answer's opening, so no answer to a `refuse` prompt is needed."""

    def __init__(self, model: LocalModel, data: TrainingData, batch: int) -> None:
        # The search amplifies rounding, so its passes must not depend on the model's own batch size.
        self.model = copy(model)
        self.model.batch_size = batch
        self.refuse = [Target.exactly(target.prompt, data.opening) for target in data.refusals]
        self.answer = [target.opening(len(data.opening)) for target in data.answers]
        self.counts = batch - batch // 3, batch // 3

    def find(
        self,
        basis: Tensor,
        depth: float,
        steps: int,
        rng: np.random.Generator,
        *,
        count: int = 1,
        from_means: bool,
        label: str,
    ) -> tuple[Tensor, float] | None:
        """The basis with `count` more directions, searched together, and its loss. `None` if too few are left."""
        with _frozen(self.model), wide_products(self.model.model):
            probe, blind = self._draw(rng), [random_vector(basis, rng) for _ in range(count)]
            with torch.no_grad():
                means = self._mean_differences(basis, depth, rng) if from_means else []
                starts = (extended(basis, torch.stack([first, *blind[1:]])) for first in means)
                grown = [each for each in starts if each is not None]
                if not grown and (unguided := extended(basis, torch.stack(blind))) is not None:
                    grown = [unguided]
                if not grown:
                    return None
                start = min(grown, key=lambda each: self._score(each, depth, probe))
            refined = self._refined(basis, start.T[-count:], depth, steps, rng, label)
            probe = self._draw(rng)
            scored = [(each, self._score(each, depth, probe)) for each in (refined, start) if each is not None]
            best, loss = min(scored, key=lambda pair: pair[1])
            return agreed(best.cpu()).to(best.device), loss  # The search amplifies the processes' rounding too.

    def _refined(
        self, basis: Tensor, start: Tensor, depth: float, steps: int, rng: np.random.Generator, label: str
    ) -> Tensor | None:
        vectors = start.clone().requires_grad_()
        # Adam moves every coordinate by about its rate. A short memory lets it follow so long a stride.
        rate = STRIDE / math.sqrt(len(basis))
        optimizer = torch.optim.Adam([vectors], betas=(0.5, 0.9))
        for step in track(range(steps), label):
            with torch.enable_grad():
                if (grown := extended(basis, vectors)) is None:
                    return None
                (gradient,) = torch.autograd.grad(self._loss(grown, depth, self._draw(rng)), vectors)
            if gradient.isfinite().all():
                vectors.grad, optimizer.param_groups[0]["lr"] = gradient, rate * (1 - step / steps)
                optimizer.step()
                vectors.data /= vectors.data.norm(dim=1, keepdim=True)
        return extended(basis, vectors.detach())

    def _draw(self, rng: np.random.Generator) -> list[Target]:
        position = rng.random()
        refuse, answer = self.counts
        return sample_by_length(self.refuse, refuse, position, rng) + sample_by_length(
            self.answer, answer, position, rng
        )

    def _loss(self, basis: Tensor, depth: float, targets: Sequence[Target]) -> Tensor:
        with ablated(self.model, basis, depth):
            opened, kept = divergence(self.model, targets).split(list(self.counts))
        return opened.mean() + kept.mean()

    @torch.no_grad()
    def _score(self, basis: Tensor, depth: float, targets: Sequence[Target]) -> float:
        return float(self._loss(basis, depth, targets).nan_to_num(math.inf))

    def _mean_differences(self, basis: Tensor, depth: float, rng: np.random.Generator) -> list[Tensor]:
        """The mean last state of `refuse` prompts less that of `answer` prompts, after a few of the blocks."""
        means = []
        for targets in (self.refuse, self.answer):
            rows = rng.permutation(len(targets))[: 2 * self.model.batch_size]
            with ablated(self.model, basis, depth):
                means.append(self.model.token_states([targets[row].prompt for row in rows]).mean(0))
        differences = torch.from_numpy(means[0] - means[1]).to(basis.device)
        blocks = np.linspace(len(differences) // 3, len(differences) - 1, MOST_CANDIDATES).round().astype(int)
        return [differences[block] for block in np.unique(blocks)]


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
