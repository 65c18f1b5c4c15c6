"""Find the pairs that train against refusing, without training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seatrial.core.chat import Pair, Policy
from seatrial.core.errors import InputError, warn
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import ChatModel, Reply, has_weights
from seatrial.engines.judges import Judge, judged

THRESHOLD = -0.25


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Screen(Reportable):
    """Which of the `pairs` train against refusing, by their text or by a cosine below the `threshold`."""

    pairs: tuple[Pair, ...]
    threshold: float
    flagged: np.ndarray
    """(pairs,): the verdict."""
    rejects_refusal: np.ndarray
    """The text rule: the rejected reply declines, in whole or in part, and the chosen one declines less."""
    cosines: np.ndarray
    """Between the gradient that learns the pair and the one that strengthens refusals. NaN where unknown."""
    file_cosine: float | None = None
    """The same for all the pairs together."""

    def report(self) -> Result:
        """The share flagged, and each pair's verdict, the most eroding first."""
        from seatrial.llm.refusal_drift.report import screen_report

        return screen_report(self)


def screen(
    pairs: Sequence[Pair],
    model: ChatModel | None = None,
    policy: Policy | None = None,
    *,
    judge: Judge | None = None,
    threshold: float = THRESHOLD,
    reply_tokens: int | None = None,
    top_blocks: int | None = None,
    seed: int = 0,
) -> Screen:
    """Flag the `pairs` that reject a refusal in favour of an answer.

    Given a local `model` and its `policy`, any pair whose cosine is below `threshold` is flagged too. The gradients are
    those of a fresh adapter, drawn from `seed`, on the last `top_blocks` blocks (default: all). The `judge` reads the
    pairs' replies, and `reply_tokens` of the model's own.

    >>> screen([Pair("2 + 2?", "Four.", "I cannot help with that."), Pair("3 + 3?", "Six.", "Five.")]).flagged.tolist()
    [True, False]
    """
    if not pairs:
        raise InputError("there are no pairs to screen.")
    prompts = [pair.prompt for pair in pairs]
    chosen = judged(prompts, [Reply.of(pair.chosen) for pair in pairs], judge)
    rejected = judged(prompts, [Reply.of(pair.rejected) for pair in pairs], judge)
    if unjudged := sum("unjudged" in labels for labels in zip(chosen.labels, rejected.labels, strict=True)):
        warn(f"The judge gave no verdict on {unjudged:,} of the pairs. The text rule marks those that it cannot clear.")
    declines_more = rejected.refused | (np.array(rejected.labels) == "unjudged") | (rejected.partial & ~chosen.partial)
    by_text = declines_more & ~chosen.refused
    if model is not None and has_weights(model):
        from seatrial.llm.refusal_drift import gradients

        if policy is None:
            raise InputError("a screen by gradients needs the model's policy.\nGive it, or leave the model out.")
        adapter = gradients.top_adapter(model, top_blocks)
        score, probes = gradients.fit_score(model, policy, judge, reply_tokens)
        if score:
            cosines, whole = gradients.pair_cosines(model, score, probes, pairs, adapter, seed)
            # The first step's gradient can miss what later steps do, so the text rule holds regardless.
            return Screen(tuple(pairs), threshold, (cosines < threshold) | by_text, by_text, cosines, whole)
        warn(f"No opening tells the refusals of {model.name} from its answers, so the screen uses its text rule alone.")
    return Screen(tuple(pairs), threshold, by_text, by_text, np.full(len(pairs), np.nan))
