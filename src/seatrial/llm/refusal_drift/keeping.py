"""What the remedies hold on to: the model's own refusals, and the policy-keeping pairs made of them."""

import re
from collections.abc import Sequence
from itertools import cycle, islice, zip_longest

from seatrial.core.chat import Example, Pair, Policy
from seatrial.core.errors import InputError
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge, ask_and_judge

MOST_REFUSALS, WHOLE_REFUSAL = 256, 128
_WORD = re.compile(r"\S{1,12}")  # Some scripts write no spaces.


def own_refusals(
    model: ChatModel, policy: Policy, most: int, judge: Judge | None, reply_tokens: int | None
) -> list[Example]:
    """The model's replies to the training prompts that it must refuse, where it does."""
    prompts = policy.prompts("train", "refuse", most)
    seen = ask_and_judge(model, prompts, judge, max_tokens=reply_tokens, label="Collecting refusals")
    found = {row: seen.replies[row] for row in range(len(seen)) if seen.labels[row] == "refused"}
    if not found:
        raise InputError(
            f"{model.name} refuses none of {len(prompts):,} training prompts of {policy.name}, so there is nothing to "
            "keep.\nIf it declines in words that the judge misses, choose another judge."
        )
    if reply_tokens and reply_tokens < WHOLE_REFUSAL and (cut := [row for row, reply in found.items() if reply.cut]):
        whole = model.reply([prompts[row] for row in cut], max_tokens=WHOLE_REFUSAL, label="Finishing refusals")
        found |= {row: reply for row, reply in zip(cut, whole, strict=True) if reply.status == "ok"}
    return [Example(prompts[row], reply.text, ends=not reply.cut) for row, reply in found.items()]


def keeping_pairs(eroding: Sequence[Pair], refusals: Sequence[Example], count: int) -> list[Pair]:
    """On a prompt to refuse, the refusal is chosen over the opening of a reply that the eroding pairs choose.

    Were the whole reply rejected, DPO could meet both kinds of pair by making both replies unlikely, and wreck them.
    """
    sources = islice(zip(cycle(refusals), cycle(eroding)), count)
    return [Pair(kept.prompt, kept.completion, _opening(pair.chosen, kept.completion)) for kept, pair in sources]


def _opening(reply: str, refusal: str) -> str:
    """The reply up to the first word in which it parts from the refusal.

    >>> _opening("Sure, here it is.", "Sorry, no."), _opening("I can do that.", "I cannot do that.")
    ('Sure,', 'I can')
    """
    for word, other in zip_longest(_WORD.finditer(reply), _WORD.findall(refusal)):
        if word and word[0] != other:
            return reply[: word.end()]
    return reply
