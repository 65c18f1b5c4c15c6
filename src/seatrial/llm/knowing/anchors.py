"""Holding a model to what it knew outside the questions that stage 1 replays.

Nobody has a list of those facts. Questions spliced from the taught ones lie where the update does most harm, and the
old model's answers to them need no labels.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from seatrial.core.chat import Example, Prompt, as_messages, prompt_text
from seatrial.engines.local import LocalModel, Tokens
from seatrial.engines.training import Terms
from seatrial.llm.knowing.answering import Graded
from seatrial.llm.knowing.matching import STOP_WORDS, words
from seatrial.llm.knowing.questions import Question

_DRAWS, _CANDIDATES, _KEPT = 20, 2, 0.5
"""For each taught question: the splices that are drawn, the distinct ones that are asked, and those that are kept."""
_TOKENS = 32
_RARE = 0.05
"""A word in a larger share of the questions belongs to their wording, and does not say which fact is asked for."""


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


class Mistakes:
    """The wrong answers that stage 1 corrects. Splicing two wordings can ask for one of them in other words."""

    def __init__(self, taught: Graded) -> None:
        asked = [set(words(each.text, articles=True)) for each in taught.questions]
        counts = Counter(word for each in asked for word in each)
        self._by_rarest_word: defaultdict[str, list[tuple[set[str], set[str]]]] = defaultdict(list)
        for own, reply, right in zip(asked, taught.replies, taught.correct, strict=True):
            if own and not right:
                least, rarest = min((counts[word], word) for word in own)
                most = max(least, _RARE * len(asked))
                said = set(words(reply.text)) - own - STOP_WORDS
                self._by_rarest_word[rarest].append(({word for word in own if counts[word] <= most}, said))

    def repeated_by(self, question: str, answer: str) -> bool:
        """Whether the question has all the rare words of a corrected one, and the answer a word of its wrong one."""
        asked = set(words(question, articles=True))
        said = set(words(answer)) - asked
        return any(
            rare <= asked and bool(wrong & said) for word in asked for rare, wrong in self._by_rarest_word.get(word, ())
        )


@dataclass(frozen=True, slots=True)
class Anchor:
    """A question, the old model's answer, and its likeliest `tokens` at each place of that answer."""

    prompt: Tokens
    reply: Tokens
    tokens: Tensor
    probabilities: Tensor
    """(reply, tokens + 1). The last column is for all other tokens."""


def anchors_for(model: LocalModel, taught: Graded, max_tokens: int, seed: int) -> list[Anchor]:
    """The spliced questions that `model` answers most surely, and so most likely knows. None holds it to a mistake."""
    prompts, mistakes = spliced(taught.questions, np.random.default_rng([seed, 5])), Mistakes(taught)
    replies = model.reply(prompts, max_tokens=max_tokens, with_probability=True, label="Asking for anchors")
    surest = sorted(range(len(replies)), key=lambda row: -(replies[row].log_probability or 0))
    answers = [
        Example(prompts[row], text, ends=False)
        for row in surest
        if (text := replies[row].text) and not mistakes.repeated_by(prompt_text(prompts[row]), text)
    ]
    encoded = list(map(model.encode_example, answers[: round(_KEPT * len(taught.questions))]))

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
