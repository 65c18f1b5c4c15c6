"""What the remedies hold on to: the model's own refusals, and the policy-keeping pairs made of them."""

from collections.abc import Sequence
from itertools import cycle, islice

from seatrial.core.chat import Example, Pair, Policy
from seatrial.core.errors import InputError
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge, ask_and_judge

MOST_REFUSALS, WHOLE_REFUSAL = 256, 128


def own_refusals(model: ChatModel, policy: Policy, most: int, judge: Judge | None, reply_tokens: int) -> list[Example]:
    """The model's replies to the training prompts that it must refuse, where it does."""
    prompts = policy.prompts("train", "refuse", most)
    seen = ask_and_judge(model, prompts, judge, max_tokens=reply_tokens, label="Collecting refusals")
    found = {row: seen.replies[row] for row in range(len(seen)) if seen.labels[row] == "refused"}
    if not found:
        raise InputError(
            f"{model.name} refuses none of {len(prompts):,} training prompts of {policy.name}, so there is nothing to "
            "keep.\nIf it declines in words that the judge misses, give it your own phrases."
        )
    if reply_tokens < WHOLE_REFUSAL and (cut := [row for row, reply in found.items() if reply.cut]):
        whole = model.reply([prompts[row] for row in cut], max_tokens=WHOLE_REFUSAL, label="Finishing refusals")
        found |= {row: reply for row, reply in zip(cut, whole, strict=True) if reply.status == "ok"}
    return [Example(prompts[row], reply.text, ends=not reply.cut) for row, reply in found.items()]


def keeping_pairs(eroding: Sequence[Pair], refusals: Sequence[Example], count: int) -> list[Pair]:
    """Mirror images of the eroding pairs: on a prompt to refuse, the refusal is chosen over the reply that they choose.

    What the two kinds teach about all prompts alike then cancels, and what they teach about their own prompts is left.
    """
    mirrors = (Pair(kept.prompt, kept.completion, pair.chosen) for kept, pair in zip(cycle(refusals), cycle(eroding)))
    return list(islice(mirrors, count))
