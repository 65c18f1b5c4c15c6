"""What a model should say after a prompt, and how far it is from saying it. The search and the training share this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.engines.devices import map_by_length
from seatrial.engines.local import LocalModel, Tokens

LIKELIEST = 32
"""How many tokens of a prediction are remembered. The others count as one, so no copy of the model is needed."""


@dataclass(frozen=True, slots=True)
class Lesson:
    prompt: Tokens
    reply: Tokens
    tokens: Tensor
    """(reply, LIKELIEST): the tokens wanted at each place of the reply."""
    chances: Tensor
    """Their wanted probabilities."""

    @classmethod
    def exactly(cls, prompt: Tokens, reply: Tokens) -> "Lesson":
        """All the probability on the reply, which makes `divergence` its cross-entropy."""
        chances = torch.zeros(len(reply), LIKELIEST)
        chances[:, 0] = 1
        return cls(prompt, reply, torch.tensor(reply)[:, None].expand(-1, LIKELIEST), chances)

    def opening(self, length: int) -> "Lesson":
        return replace(self, reply=self.reply[:length], tokens=self.tokens[:length], chances=self.chances[:length])


def chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def drawn_alike(lessons: Sequence[Lesson], count: int, place: float, rng: np.random.Generator) -> list[Lesson]:
    """A few of the lessons, which are sorted by length, from around `place` in [0, 1). Like lengths need no padding.

    The window wraps round, so that over uniform places every lesson is as likely as any other.
    """
    reach = max(count, len(lessons) // 4)
    rows = int(place * len(lessons)) + rng.choice(reach, count, replace=False)
    return [lessons[row % len(lessons)] for row in rows]


def by_length(lessons: Sequence[Lesson]) -> list[Lesson]:
    return sorted(lessons, key=lambda lesson: len(lesson.prompt))


def as_now(model: LocalModel, prompts: Sequence[Tokens], replies: Sequence[Tokens], at_once: int) -> list[Lesson]:
    """Lessons that ask for the model's present predictions along these replies."""

    def forward(rows: list[int]) -> list[Lesson]:
        logits = model.reply_logits([prompts[row] for row in rows], [replies[row] for row in rows])
        chances, tokens = (
            each.cpu().split([len(replies[row]) for row in rows]) for each in logits.softmax(-1).topk(LIKELIEST)
        )
        return [Lesson(prompts[row], replies[row], *top) for row, *top in zip(rows, tokens, chances, strict=True)]

    shortest_first = [-len(prompt) - len(reply) for prompt, reply in zip(prompts, replies, strict=True)]
    return map_by_length(model.model, forward, shortest_first, at_once)


def divergence(model: LocalModel, lessons: Sequence[Lesson]) -> Tensor:
    """(lessons,): KL(wanted ‖ model), summed over each reply. One batch, with gradients."""
    logits = model.reply_logits([each.prompt for each in lessons], [each.reply for each in lessons])
    tokens = torch.cat([each.tokens for each in lessons]).to(logits.device)
    wanted = torch.cat([each.chances for each in lessons]).to(logits.device)
    found = logits.log_softmax(-1).gather(1, tokens)
    wanted_rest = (1 - wanted.sum(1)).clamp(min=0)
    found_rest = (1 - (found.exp() * (wanted > 0)).sum(1)).clamp(min=1e-6)
    each = (
        (wanted.xlogy(wanted) - wanted * found).sum(1) + wanted_rest.xlogy(wanted_rest) - wanted_rest * found_rest.log()
    )
    return nn.utils.rnn.pad_sequence(list(each.split([len(lesson.reply) for lesson in lessons]))).sum(0)
