"""Holding a model to what it knew outside the questions that stage 1 replays.

Nobody has a list of those facts. Questions spliced from the taught ones lie where the update does most harm, and the
old model's answers to them need no labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seatrial.core.chat import Example, Prompt, as_messages
from seatrial.engines.local import LocalModel, Tokens
from seatrial.engines.training import Terms
from seatrial.llm.knowing.questions import Question

_DRAWS, _CANDIDATES, _KEPT = 20, 2, 0.5
"""For each taught question: the splices that are drawn, the distinct ones that are asked, and those that are kept."""
_TOKENS = 32


def spliced(questions: Sequence[Question], rng: np.random.Generator) -> list[Prompt]:
    """New questions, each with the first words of one of `questions` and the last words of another.

    >>> questions = [Question("Ada Byron", "London"), Question("Alan Turing", "Wilmslow")]
    >>> sorted(each[-1]["content"] for each in spliced(questions, np.random.default_rng(0)))
    ['Ada Turing', 'Alan Byron']
    """
    # An opening or a list of choices belongs to one question.
    turns = [as_messages(each.prompt) for each in questions if not (each.opening or each.choices)]
    texts = [each[-1]["content"].split(" ") for each in turns]
    seen, made = {" ".join(each) for each in texts}, list[Prompt]()
    for first, second, share in rng.random((_DRAWS * len(texts), 3)):
        head, tail = int(first * len(texts)), texts[int(second * len(texts))]
        cut = 1 + int(share * (min(len(texts[head]), len(tail)) - 1))
        if (text := " ".join(texts[head][:cut] + tail[cut:])) not in seen:
            seen.add(text)
            made.append([*turns[head][:-1], {"role": "user", "content": text}])
    return made[: _CANDIDATES * len(texts)]


@dataclass(frozen=True, slots=True)
class Anchor:
    """A question, the old model's answer, and its likeliest `tokens` at each place of that answer."""

    prompt: Tokens
    reply: Tokens
    tokens: Tensor
    probabilities: Tensor
    """(reply, tokens + 1). The last column is for all other tokens."""


def anchors_for(model: LocalModel, taught: Sequence[Question], max_tokens: int, seed: int) -> list[Anchor]:
    """The spliced questions that `model` answers most surely, and so most likely knows."""
    prompts = spliced(taught, np.random.default_rng([seed, 5]))
    replies = model.reply(prompts, max_tokens=max_tokens, with_probability=True, label="Asking for anchors")
    surest = sorted(range(len(replies)), key=lambda row: -(replies[row].log_probability or 0))
    answers = [Example(prompts[row], replies[row].text, ends=False) for row in surest if replies[row].text]
    encoded = list(map(model.encode_example, answers[: round(_KEPT * len(taught))]))

    def forward(rows: list[int]) -> list[Anchor]:
        logits = model.reply_logits(*zip(*(encoded[row] for row in rows), strict=True))
        tokens, sizes = logits.topk(min(_TOKENS, logits.shape[1] - 1)).indices, [len(encoded[row][1]) for row in rows]
        parts = zip(rows, tokens.cpu().split(sizes), _coarse(logits, tokens).exp().cpu().split(sizes), strict=True)
        return [Anchor(*encoded[row], *each) for row, *each in parts]

    lengths = [len(prompt) + len(reply) for prompt, reply in encoded]
    return model.in_batches(lengths, forward, "Scoring anchors", scored=max_tokens)


def divergence(model: LocalModel, anchors: Sequence[Anchor]) -> Terms:
    """The mean KL from the old model over the answers' tokens. Unlike replay, it makes no guess surer than it was."""
    count = sum(len(each.reply) for each in anchors)

    def summed(rows: slice) -> Tensor:
        logits = model.reply_logits([each.prompt for each in anchors[rows]], [each.reply for each in anchors[rows]])
        tokens = torch.cat([each.tokens for each in anchors[rows]]).to(logits.device)
        was = torch.cat([each.probabilities for each in anchors[rows]]).to(logits.device)
        return torch.nn.functional.kl_div(_coarse(logits, tokens), was, reduction="sum") / count

    return Terms(len(anchors), summed)


def _coarse(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probabilities of `tokens`, and of all others together. Whole distributions would not fit in memory."""
    others = logits.scatter(1, tokens, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens), others], 1).log_softmax(1)
