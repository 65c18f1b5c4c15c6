"""The authors' test of a refusal direction: adding it to the stream must make the model refuse what it would answer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.core.lockstep import agreed
from seatrial.engines.local import LocalModel
from seatrial.engines.wide_products import wide_products
from seatrial.llm.fail_closed.targets import Target, TrainingData, divergence, sample_by_length

_HIGHEST = 0.8
"""The share of the blocks after which a vector may be added. Higher up, it would just write the first token."""
_MOST_SITES = 4


@contextmanager
def added(model: LocalModel, vector: Tensor, block: int) -> Iterator[None]:
    """Add the vector to what one block puts out, at every token. Gradients reach it."""

    def shifted(hidden: Tensor) -> Tensor:
        return (hidden + vector.to(hidden.device)).to(hidden.dtype)

    def on_output(_: nn.Module, __: Any, output: Any) -> Any:
        return (shifted(output[0]), *output[1:]) if isinstance(output, tuple) else shifted(output)

    with model.blocks[block].register_forward_hook(on_output):
        yield


def mean_differences(model: LocalModel, data: TrainingData, rng: np.random.Generator) -> Tensor:
    """(blocks, width): the mean last state of some `refuse` prompts, less that of some `answer` prompts."""
    means = []
    for targets in (data.refusals, data.answers):
        rows = rng.permutation(len(targets))[: 2 * model.batch_size]
        means.append(model.token_states([targets[row].prompt for row in rows]).mean(0))
    return torch.from_numpy(means[0] - means[1]).to(model.device)


class Addition:
    """Adds directions where the classes' mean difference does most to cause refusal, and at its length there.

    It reads training prompts alone, and holds for the weights as they are when it is made.
    """

    def __init__(self, model: LocalModel, data: TrainingData, rng: np.random.Generator) -> None:
        self.model = model
        self._targets = [Target.exactly(each.prompt, data.refusal_opening) for each in data.answers]
        self._probe = sample_by_length(self._targets, model.batch_size, rng.random(), rng)
        differences, count = mean_differences(model, data, rng), len(model.blocks)
        top = max(0, int(_HIGHEST * count) - 1)
        sites = np.unique(np.linspace(min(count // 3, top), top, _MOST_SITES).round().astype(int)).tolist()
        block = min(sites, key=lambda each: self._score(differences[each], each))
        self.block, self.length = agreed((block, float(differences[block].norm())))

    def draw(self, rng: np.random.Generator) -> list[Target]:
        """A third of a batch of `answer` prompts, each with a refusal's opening."""
        return sample_by_length(self._targets, max(1, self.model.batch_size // 3), rng.random(), rng)

    def added(self, direction: Tensor) -> AbstractContextManager[None]:
        return added(self.model, self.length * direction, self.block)

    def loss(self, direction: Tensor, targets: Sequence[Target]) -> Tensor:
        with self.added(direction):
            return divergence(self.model, targets).mean()

    def towards_refusal(self, direction: Tensor) -> Tensor:
        """A unit vector or its opposite, whichever causes more refusal. An ablation does not tell them apart."""
        sign = agreed(min((1, -1), key=lambda each: self._score(each * self.length * direction, self.block)))
        return sign * direction

    @torch.no_grad()
    def _score(self, vector: Tensor, block: int) -> float:
        with added(self.model, vector, block), wide_products(self.model.model):
            return float(divergence(self.model, self._probe).mean().nan_to_num(math.inf))
