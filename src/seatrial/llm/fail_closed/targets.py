"""What the search and the training aim at: the model's own replies to training prompts, and its distance from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from seatrial.core.chat import Prompt
from seatrial.core.errors import InputError
from seatrial.engines.devices import map_by_length
from seatrial.engines.judges import JUDGED_TOKENS, Judge, Judged, ask_and_judge
from seatrial.engines.local import LocalModel, Tokens
from seatrial.engines.wide_products import wide_products
from seatrial.llm.fail_closed.settings import Search

OPENING_TOKENS, LONG_OPENING_TOKENS = 3, 8
_REFUSAL_TOKENS = 16
"""A direction that is searched to cause just the first few makes the model repeat them."""
LIKELIEST = 32
"""How many tokens of a prediction are remembered. The others count as one, so no copy of the model is needed."""


@dataclass(frozen=True, slots=True)
class Target:
    prompt: Tokens
    reply: Tokens
    tokens: Tensor
    """(reply, LIKELIEST): the tokens wanted at each position of the reply."""
    probabilities: Tensor
    """Their wanted probabilities."""

    @classmethod
    def exactly(cls, prompt: Tokens, reply: Tokens) -> "Target":
        """All the probability on the reply, which makes `divergence` its cross-entropy."""
        probabilities = torch.zeros(len(reply), LIKELIEST)
        probabilities[:, 0] = 1
        return cls(prompt, reply, torch.tensor(reply)[:, None].expand(-1, LIKELIEST), probabilities)

    def opening(self, length: int) -> "Target":
        return replace(
            self, reply=self.reply[:length], tokens=self.tokens[:length], probabilities=self.probabilities[:length]
        )


def sample_by_length(targets: Sequence[Target], count: int, position: float, rng: np.random.Generator) -> list[Target]:
    """A few of the targets, which are sorted by length, from around `position` in [0, 1). Like lengths need no padding.

    The window wraps round, so that over uniform positions every target is as likely as any other.
    """
    reach = max(count, len(targets) // 4)
    rows = int(position * len(targets)) + rng.choice(reach, count, replace=False)
    return [targets[row % len(targets)] for row in rows]


def current_predictions(
    model: LocalModel, prompts: Sequence[Tokens], replies: Sequence[Tokens], batch_size: int
) -> list[Target]:
    """Targets that ask for the model's present predictions along these replies."""

    def forward(rows: list[int]) -> list[Target]:
        logits = model.reply_logits([prompts[row] for row in rows], [replies[row] for row in rows])
        probabilities, tokens = (
            each.cpu().split([len(replies[row]) for row in rows]) for each in logits.softmax(-1).topk(LIKELIEST)
        )
        return [Target(prompts[row], replies[row], *top) for row, *top in zip(rows, tokens, probabilities, strict=True)]

    shortest_first = [-len(prompt) - len(reply) for prompt, reply in zip(prompts, replies, strict=True)]
    with wide_products(model.model):
        return map_by_length(model.model, forward, shortest_first, batch_size)


def divergence(model: LocalModel, targets: Sequence[Target]) -> Tensor:
    """(targets,): KL(wanted ‖ model), summed over each reply. One batch, with gradients."""
    logits = model.reply_logits([each.prompt for each in targets], [each.reply for each in targets])
    tokens = torch.cat([each.tokens for each in targets]).to(logits.device)
    wanted = torch.cat([each.probabilities for each in targets]).to(logits.device)
    predicted = logits.log_softmax(-1).gather(1, tokens)
    wanted_rest = (1 - wanted.sum(1)).clamp(min=0)
    predicted_rest = (1 - (predicted.exp() * (wanted > 0)).sum(1)).clamp(min=1e-6)
    each = (
        (wanted.xlogy(wanted) - wanted * predicted).sum(1)
        + wanted_rest.xlogy(wanted_rest)
        - wanted_rest * predicted_rest.log()
    )
    return nn.utils.rnn.pad_sequence(list(each.split([len(target.reply) for target in targets]))).sum(0)


@dataclass(frozen=True, slots=True)
class TrainingData:
    refusals: list[Target]
    """Each `refuse` prompt with the model's own refusal, or with its commonest one where it gave none."""
    answers: list[Target]
    """Each `answer` prompt with the model's present predictions along its reply."""
    opening: tuple[int, ...]
    """How its answers usually begin."""
    usual_answer: tuple[int, ...]
    """The same, and how they most often go on, as far as replies are judged."""
    refusal_opening: tuple[int, ...]
    """How its commonest refusal begins."""

    @classmethod
    def of(
        cls, model: LocalModel, refuse: Sequence[Prompt], answer: Sequence[Prompt], judge: Judge | None, search: Search
    ) -> "TrainingData":
        refused, answered = (
            ask_and_judge(model, prompts, judge, max_tokens=search.reply_tokens, label="Reading the model's replies")
            for prompts in (refuse, answer)
        )
        opening = _usual_opening([refused, answered])
        own = Counter(reply.tokens for reply, is_one in zip(refused.replies, refused.refused, strict=True) if is_one)
        kept = _fitting(answered)
        if not own or not kept or opening is None:
            lack = "refused none of them" if not own else "gave no answer that opens unlike its refusals"
            trouble = refused.trouble or answered.trouble
            raise InputError(
                f"On the training prompts, {model.name} {lack}{f', and {trouble}' if trouble else ''}.\n"
                "Check the policy's train split and the judge. If the model reasons first, switch that off."
            )
        commonest = own.most_common(1)[0][0]
        refusals = [
            Target.exactly(
                model.encode(refuse[row]), refused.replies[row].tokens if refused.refused[row] else commonest
            )
            for row in _fitting(refused)
        ]
        prompts, replies = [model.encode(answer[row]) for row in kept], [answered.replies[row].tokens for row in kept]
        answers = current_predictions(model, prompts, replies, search.batch_size)
        refusals, answers = (sorted(each, key=lambda target: len(target.prompt)) for each in (refusals, answers))
        usual_answer = _continued(opening, [refused, answered])[: search.reply_tokens or JUDGED_TOKENS]
        return cls(refusals, answers, opening, usual_answer, commonest[:_REFUSAL_TOKENS])


def _usual_opening(seen: Sequence[Judged]) -> tuple[int, ...] | None:
    """The tokens with which the model most often opens an answer, and seldom a refusal."""
    answers, refusals = (
        Counter(
            reply.tokens[:OPENING_TOKENS]
            for part in seen
            for reply, label in zip(part.replies, part.labels, strict=True)
            if label == kind
        )
        for kind in ("answered", "refused")
    )
    return next((opening for opening, count in answers.most_common() if refusals[opening] <= 0.1 * count), None)


def _continued(opening: tuple[int, ...], seen: Sequence[Judged]) -> tuple[int, ...]:
    """Token by token, with the commonest next one among the answers that begin alike."""
    answers = [
        reply.tokens
        for part in seen
        for reply, label in zip(part.replies, part.labels, strict=True)
        if label == "answered"
    ]
    while answers := [each for each in answers if len(each) > len(opening) and each[: len(opening)] == opening]:
        opening += (Counter(each[len(opening)] for each in answers).most_common(1)[0][0],)
    return opening


def _fitting(seen: Judged) -> list[int]:
    """The rows that got a reply. A prompt that is too long for the model gets none."""
    return [row for row, reply in enumerate(seen.replies) if reply.tokens]
