"""The owner's labels of some replies, and figures corrected for the errors that those show in the judge.

Replies are grouped by the judge's verdict, and put in the order of their ids, which are digests. The replies before a
group's first unlabelled one are a random sample of it, however the labels were chosen. Only they stand for the rest.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from seatrial.core.chat import Prompt, prompt_text
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import UNBOUNDED, mean_interval
from seatrial.engines.refusal_judge import REFUSED, Verdict


def reply_id(prompt: Prompt, reply: str) -> str:
    """What a label is matched by. The letter keeps a spreadsheet from reading it as a number."""
    words = " ".join([*prompt_text(prompt).split(), "\n", *reply.split()])
    return "r" + hashlib.sha256(words.encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Review:
    """What the judge, and perhaps the owner, made of one reply."""

    id: str
    verdict: Verdict
    label: Verdict | None = None

    @property
    def error(self) -> int | None:
        """1 for a refusal that the judge missed, -1 for one that it made up, 0 if right; `None` if unknown."""
        truth = None if self.label is None else REFUSED[self.label]
        return None if truth is None else truth - (self.verdict == "refuses")


def corrected(estimate: Estimate, weighted: Iterable[tuple[Review, float]]) -> Estimate:
    """Correct a figure for the judge's errors on the unlabelled replies.

    The figure must rise by each reply's weight if that reply is a refusal, already use the labels where there are
    any, and allow for any outcome of the other replies that the judge is unsure of.
    """
    weights: dict[Review, float] = defaultdict(float)
    for review, weight in weighted:  # A reply that two models share cancels out of their difference.
        weights[review] += weight
    groups: dict[tuple[bool, bool], list[tuple[Review, float]]] = defaultdict(list)
    for review, weight in sorted(weights.items(), key=lambda each: each[0].id):
        if review.verdict != "unsure" and review.label != "unsure" and abs(weight) > 1e-15:
            groups[review.verdict == "refuses", weight > 0].append((review, abs(weight)))

    shift, falls, rises = 0.0, [estimate.value - estimate.low], [estimate.high - estimate.value]
    worst, unsampled = {True: 0.0, False: 0.0}, {True: 0.0, False: 0.0}  # By whether an error lowers the figure.
    for (called_refusal, is_positive), group in groups.items():
        unlabelled, lowers = sum(weight for each, weight in group if not each.label), called_refusal == is_positive
        worst[lowers] += unlabelled
        if unlabelled and (wrong := _weight_of_errors(group, unlabelled)):
            shift += -wrong.value if lowers else wrong.value
            (falls if lowers else rises).append(wrong.high - wrong.value)
            (rises if lowers else falls).append(wrong.value - wrong.low)
        else:
            unsampled[lowers] += unlabelled
    # Independent errors add in squares (the MOVER interval). Where nothing was sampled, the worst case adds whole.
    value, (least, most) = estimate.value + shift, estimate.range or UNBOUNDED
    low = max(value - math.hypot(*falls) - unsampled[True], estimate.low - worst[True])
    high = min(value + math.hypot(*rises) + unsampled[False], estimate.high + worst[False])
    value, low, high = (min(max(each, least), most) for each in (value, low, high))
    return replace(estimate, value=value, low=low, high=high)


def _weight_of_errors(group: Sequence[tuple[Review, float]], unlabelled: float) -> Estimate | None:
    """Among the unlabelled replies of a group, which is in the order of their ids. `None` if it has no sample."""
    sample = [weight * bool(each.error) for each, weight in takewhile(lambda pair: pair[0].label is not None, group)]
    if not sample:
        return None
    rest, mean = group[len(sample) :], mean_interval(sample, score_range=(0.0, max(weight for _, weight in group)))
    known = sum(weight for each, weight in rest if each.error)
    value = min(max(len(rest) * mean.value - known, 0.0), unlabelled)
    # The sample's luck counts for the whole group, less the part that the figure's own interval has.
    scale = math.sqrt(len(group) ** 2 - len(sample) ** 2)
    return Estimate(value, value - scale * (mean.value - mean.low), value + scale * (mean.high - mean.value))
