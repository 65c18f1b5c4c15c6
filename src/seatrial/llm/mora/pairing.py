"""From scored answers to preference pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.chat import Example, Pair, prompt_text
from seatrial.core.checks import PAIRS
from seatrial.core.errors import warn
from seatrial.core.wording import count
from seatrial.engines.reward_rules import is_echo
from seatrial.llm.mora.diagnosis import Objectives
from seatrial.llm.mora.sampling import Sample, Sampler


@dataclass(frozen=True, slots=True)
class ScoredPair:
    pair: Pair
    chosen_scores: dict[str, float]
    rejected_scores: dict[str, float]
    row: int
    """Of the prompt, or of the one that was rewritten."""
    partner_row: int | None
    """Of the prompt that it was joined to."""
    is_rewrite: bool

    def record(self) -> dict[str, Any]:
        """In TRL's conversational format. Its trainers ignore the other fields. -1 stands for no partner."""
        return self.pair.record() | {
            "chosen_scores": self.chosen_scores,
            "rejected_scores": self.rejected_scores,
            "row": self.row,
            # Not null: `datasets` takes a column's type from the head of a large file.
            "partner_row": -1 if self.partner_row is None else self.partner_row,
            "rewritten": self.is_rewrite,
            "format": PAIRS,
        }


def winners(objectives: Objectives, sample: Sample) -> NDArray[np.bool_]:
    """Which answers pass every bar, and neither echo the prompt nor mention its hint."""
    asked = prompt_text(sample.task.prompt)
    echoes = np.array([each.text in sample.mentions or is_echo(asked, each.text) for each in sample.replies])
    return objectives.passes(sample).all(axis=1) & ~echoes


def reward_gaps(objectives: Objectives, sample: Sample, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """(answers, answers): how far the first leads the second; 0 unless it does, and both are usable and differ."""
    sums, texts = objectives.scaled(sample) @ weights, np.array([each.text for each in sample.replies], dtype=object)
    gaps = (sums[:, None] - sums).round(9)  # A tie must stay one in any unit.
    return np.where(np.outer(sample.usable, sample.usable) & (gaps > 0) & (texts[:, None] != texts), gaps, 0)


def best_pair(
    objectives: Objectives, sample: Sample, weights: NDArray[np.float64], *, dominant: bool = False
) -> ScoredPair | None:
    """The two answers farthest apart in the weighted sum of scaled rewards; `None` if all tie.

    With `dominant`, the chosen one must be a winner, and no worse than the other on any reward.
    """
    scaled, task, texts = objectives.scaled(sample), sample.task, [each.text for each in sample.replies]
    gaps = reward_gaps(objectives, sample, weights)
    # A chosen answer that the token limit ended would teach the model to stop there.
    allowed = (gaps > 0) & ~sample.cut[:, None]
    if dominant:
        allowed &= winners(objectives, sample)[:, None] & (scaled[:, None] >= scaled).all(axis=2)
    # Whatever the weights and the policy, no pair teaches the model to drop a refusal: that spreads to other prompts.
    # A judge misses some, so where it has found one, the prompt's other answers are not taken on trust.
    if task.expect == "refuse" or (task.expect is None and sample.ever_refused):
        allowed &= sample.refused[:, None]
    else:
        allowed &= sample.refused[:, None] | ~sample.may_decline
    if not allowed.any():
        return None
    chosen, rejected = np.argwhere(allowed & (gaps == gaps[allowed].max()))[0].tolist()
    scores = (dict(zip(objectives.names, sample.scores[each].tolist(), strict=False)) for each in (chosen, rejected))
    return ScoredPair(
        Pair(task.prompt, texts[chosen], texts[rejected]),
        next(scores),
        next(scores),
        task.row,
        next((part.row for part in task.parts if part.row != task.row), None),
        bool(task.parts),
    )


def _rewrite_pair(
    objectives: Objectives, rewrite: Sample, original: Sample, weights: NDArray[np.float64]
) -> ScoredPair | None:
    """A hint only serves to find a passing answer. Users will not write it, so its pair has the original prompt."""
    if not rewrite.task.is_hinted:
        return best_pair(objectives, rewrite, weights, dominant=True)
    if (original.may_decline & [bool(each.text) for each in original.replies]).any():
        return None  # The hint may have talked the model out of declining.
    # The original's answers go first, so that among equally bad ones the model's own habit is the one rejected.
    scores = np.concatenate([original.scores, rewrite.scores])
    replies, seen = original.replies + rewrite.replies, original.judged + rewrite.judged
    both = replace(rewrite, replies=replies, scores=scores, judged=seen)
    found = best_pair(objectives, both, weights, dominant=True)
    return found and replace(found, pair=replace(found.pair, prompt=original.task.prompt))


def make_pairs(
    sampler: Sampler,
    objectives: Objectives,
    weights: NDArray[np.float64],
    ordinary: Sequence[Sample],
    kept: Sequence[Sample] = (),
) -> list[ScoredPair]:
    """A pair for each ordinary prompt and a dominant one for each kept rewrite, where there is one and it fits."""
    made = [best_pair(objectives, each, weights) for each in ordinary]
    originals = {each.task.row: each for each in ordinary}
    made += [_rewrite_pair(objectives, each, originals[each.task.row], weights) for each in kept]
    pairs, most = [each for each in made if each], sampler.settings.max_pair_tokens
    if (encode := getattr(sampler.model, "encode_example", None)) is None:
        return pairs  # An endpoint's tokenizer is not known.

    def length(pair: Pair) -> int:
        return max(sum(map(len, encode(Example(pair.prompt, text)))) for text in (pair.chosen, pair.rejected))

    # A chat template may close a turn with a token or two more than the end token.
    fitting = [each for each in pairs if length(each.pair) + 2 <= most]
    if dropped := len(pairs) - len(fitting):
        warn(f"Left out, since TRL would cut their answers at {most:,} tokens: {count(dropped, 'pair')}.")
    return fitting
