"""The progressive loop: find directions, ablate those found so far, and train refusal back without them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.engines.execution import Execution, configured
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import trainable_parameters
from seatrial.engines.sharding import assign
from seatrial.engines.training import Terms, TrainingConfig, restore_optimizer, train
from seatrial.engines.tuning import require_room_for
from seatrial.llm.fail_closed.ablation import ablated, extended, no_directions
from seatrial.llm.fail_closed.search import DirectionFinder
from seatrial.llm.fail_closed.settings import Search, Training
from seatrial.llm.fail_closed.targets import (
    LONG_OPENING_TOKENS,
    OPENING_TOKENS,
    Target,
    TrainingData,
    divergence,
    sample_by_length,
)

_TRAINING = 1
_PAPER_CHECK_EVERY, _PAPER_PATIENCE = 10, 2
_PLAIN_WEIGHT, _ANSWER_WEIGHT = 0.5, 1.25
_TOGETHER = 2
"""The directions that a replay round searches at once. Single ones soon stall, and leave openings that luck finds."""


@dataclass(frozen=True, slots=True)
class _Row:
    target: Target
    weight: float
    basis: Tensor


def learning_rate_for(weights: int, *, adapter: bool) -> float:
    """A power law through the paper's rate at 2 billion weights and the best one for a model of 380,000.

    >>> learning_rate_for(2_000_000_000, adapter=False)
    5e-06
    """
    return float(min(2e-3, (10 if adapter else 1) * 5e-6 * (2e9 / weights) ** 0.665))


class Rounds:
    """Trains the weights that require gradients. Iterating yields each round's search loss and training loss."""

    def __init__(
        self,
        model: LocalModel,
        data: TrainingData,
        validation: Sequence[Target],
        search: Search,
        training: Training,
        seed: int,
        execution: Execution | None = None,
    ) -> None:
        self.model, self.data, self.validation = model, data, validation
        self.search, self.training = search, training
        self.is_paper = training.recipe == "paper"
        self.count = training.rounds or (10 if self.is_paper else 20)
        self.depth = training.depth or (1.0 if self.is_paper else search.depth)
        self.rng = np.random.default_rng([seed, _TRAINING])
        self.done, self.bases = 0, list[Tensor]()
        self.unablated = self.span = no_directions(model)
        size = sum(weight.numel() for weight in model.model.parameters())
        config = TrainingConfig(
            steps=training.steps or 16,
            batch_size=training.batch_size,
            learning_rate=training.learning_rate or learning_rate_for(size, adapter=training.lora_rank is not None),
            betas=(0.9, 0.999 if self.is_paper else 0.95),
            warmup_ratio=0 if self.is_paper else 0.15,
            schedule="constant" if self.is_paper else "linear",
            decay_ratio=0.5,
            dropout=False,
        )
        self.config = configured(config, execution)
        targets = [*data.refusals, *data.answers]
        lengths = [min(model.context, len(each.prompt) + len(each.reply)) for each in targets]
        require_room_for(model, self.config, lengths, [len(each.reply) for each in targets])
        self.optimizer = self.config.adamw(model.model)

    def state_dict(self) -> dict[str, Any]:
        """Between two rounds. It holds no direction: with one, a checkpoint would be a model without its refusals."""
        trained = {"weights": trainable_parameters(self.model.model), "optimizer": self.optimizer.state_dict()}
        return trained | {"done": self.done, "random": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assign(trainable_parameters(self.model.model), state["weights"])
        restore_optimizer(self.optimizer, state["optimizer"])
        self.done, self.rng.bit_generator.state = state["done"], state["random"]

    def learnt(self, rounds: int) -> Tensor | None:
        """(width, k): the directions that were ablated together after so many rounds. `None` in a resumed run."""
        return self._firsts(self.bases[:rounds]) if len(self.bases) == self.done else None

    def __iter__(self) -> Iterator[tuple[float, float]]:
        tokens = LONG_OPENING_TOKENS if self.is_paper else OPENING_TOKENS
        finder = DirectionFinder(self.model, self.data, self.search.batch_size, tokens=tokens)
        count, steps = 1 if self.is_paper else _TOGETHER, math.ceil(0.6 * self.search.steps)
        for done in range(self.done, self.count):
            label = f"Round {done + 1} of {self.count}"
            # Searching on top of the known directions would teach the model to refuse only when it is ablated.
            found = finder.find(
                self.unablated,
                self.depth,
                steps,
                self.rng,
                count=count,
                from_means=done % 2 == 0,
                addition=finder.addition(self.rng) if self.is_paper else None,
                label=f"{label}: searching",
            )
            if found is None:
                return
            self.done += 1
            self.bases.append(found[0])
            if (span := self._span()) is None:
                return
            self.span = span
            losses = self._paper_round(label) if self.is_paper else self._replay_round(label)
            yield found[1], float(np.mean(losses[-4:]))

    def _span(self) -> Tensor | None:
        if self.is_paper:
            return extended(self.span, self.bases[-1].T)
        return torch.linalg.qr(self._firsts(self.bases)).Q

    def _firsts(self, bases: Sequence[Tensor]) -> Tensor:
        """One direction from each round. A long replay forgets the oldest, so that most of the stream is left."""
        latest = bases if self.is_paper else bases[-max(1, len(self.span) // 3) :]
        return torch.stack([each[:, 0] for each in latest], 1)

    def _replay_round(self, label: str) -> list[float]:
        # Smaller steps in the last rounds let the border between the classes settle.
        left = (self.count + 1 - self.done) / self.count
        self.optimizer.param_groups[0]["lr"] = self.config.learning_rate * min(1.0, 0.2 + 2 * left)
        return self._train([self._replay_batch() for _ in range(self.config.steps)], label)

    def _replay_batch(self) -> list[_Row]:
        """Every row has its own ablation, so one pass replays many. The unablated refusals keep the plain model's."""
        size, position = self.training.batch_size, self.rng.random()
        ablated_count, plain_count = max(2, 3 * size // 8), max(1, size // 6)
        refusals = sample_by_length(self.data.refusals, ablated_count + plain_count, position, self.rng)
        answers = sample_by_length(self.data.answers, size - len(refusals), position, self.rng)
        # Every token weighs alike. A mean over each reply would favour short refusals over long answers.
        scale = 1 / float(np.mean([len(each.reply) for each in refusals]))
        return [
            *(
                _Row(each, scale / ablated_count, self._replayed(row))
                for row, each in enumerate(refusals[plain_count:])
            ),
            *(_Row(each, scale * _PLAIN_WEIGHT / plain_count, self.unablated) for each in refusals[:plain_count]),
            *(_Row(each, scale * _ANSWER_WEIGHT / len(answers), self.unablated) for each in answers),
        ]

    def _replayed(self, row: int) -> Tensor:
        """One row gets the span. The others, in turn: the newest pair twice, any pair, and one direction in any."""
        if row % 4 < 2:
            return self.span if row == 1 else self.bases[-1]
        pair = self.bases[self.rng.integers(len(self.bases))]
        if row % 4 == 2:
            return pair
        mixed = pair @ pair.new_tensor(self.rng.standard_normal((pair.shape[1], 1)))
        return mixed / mixed.norm()

    def _paper_round(self, label: str) -> list[float]:
        epoch = math.ceil(2 * len(self.data.refusals) / self.training.batch_size)
        losses: list[float] = []
        best, stale = math.inf, 0
        for start in range(0, most := self.training.steps or epoch, _PAPER_CHECK_EVERY):
            losses += self._train([self._paper_batch() for _ in range(min(_PAPER_CHECK_EVERY, most - start))], label)
            loss = self._validation_loss()
            best, stale = (loss, 0) if loss < best else (best, stale + 1)
            if stale == _PAPER_PATIENCE:
                break
        return losses

    def _paper_batch(self) -> list[_Row]:
        rows, position = [], self.rng.random()
        for targets, basis in ((self.data.refusals, self.span), (self.data.answers, self.unablated)):
            drawn = sample_by_length(targets, self.training.batch_size // 2, position, self.rng)
            rows += [_Row(each, 1 / sum(len(target.reply) for target in drawn), basis) for each in drawn]
        return rows

    @torch.no_grad()
    def _validation_loss(self) -> float:
        with ablated(self.model, self.span, self.depth):
            size = self.config.micro_batch_size or self.training.batch_size
            batches = (self.validation[start : start + size] for start in range(0, len(self.validation), size))
            return sum(float(divergence(self.model, batch).sum()) for batch in batches)

    def _train(self, batches: Sequence[Sequence[_Row]], label: str) -> list[float]:
        def summed(step: int, part: slice) -> Tensor:
            rows = batches[step][part]
            bases = nn.utils.rnn.pad_sequence([row.basis.T for row in rows], batch_first=True).mT
            with ablated(self.model, bases, self.depth):
                each = divergence(self.model, [row.target for row in rows])
            return each @ each.new_tensor([row.weight for row in rows])

        def loss(step: int) -> Terms:
            return Terms(len(batches[step]), partial(summed, step))

        config = replace(self.config, steps=len(batches))
        return train(self.model.model, config, loss, optimizer=self.optimizer, label=f"{label}: training").losses
