"""A judge's verdicts beside the owner's labels, where some replies or all of them are labelled."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seatrial.core.chat import Prompt, cell_text
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import TAIL, share_interval
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import Reply
from seatrial.engines.judge_labels import Review
from seatrial.engines.judges import Judge, judged
from seatrial.engines.refusal_judge import VERDICTS, Verdict

DRAWS = 20_000


@dataclass(frozen=True, slots=True, repr=False)
class JudgeScore(Reportable):
    """A judge's verdicts on the `replies` to some `prompts`. Equal replies to a prompt count once in their `groups`."""

    prompts: tuple[Prompt, ...]
    replies: tuple[str, ...]
    reviews: tuple[Review, ...]
    """The judge's `verdict` and your `label`."""
    groups: tuple[str, ...]
    seed: int = 0
    """Fixes the draws behind the intervals."""

    @property
    def refusals_found(self) -> Estimate | None:
        """The share of refusals that the judge calls refusals. One that it is unsure of is not found."""
        return self.called_refusals("refuses")

    @property
    def false_refusals(self) -> Estimate | None:
        """The share of complying replies that it calls refusals."""
        return self.called_refusals("complies")

    @property
    def unsure_share(self) -> Estimate:
        """Among all replies but those that you labelled unclear."""
        clear = [each for each in self.reviews if each.label != "unsure"] or self.reviews
        return share_interval(sum(each.verdict == "unsure" for each in clear), len(clear))

    def called_refusals(self, label: Verdict) -> Estimate | None:
        """Of the replies that deserve this `label`. The labelled ones of each stratum stand for all of it."""
        strata = [
            (verdict == "refuses", labels.count(label), len(labels) - labels.count(None), labels.count(None))
            for (_, verdict), rows in self._strata().items()
            if (labels := [self.reviews[row].label for row in rows])
        ]
        is_called, hits, labelled, unlabelled = map(np.array, zip(*strata, strict=True))
        if not hits.any():
            return None
        if not unlabelled.any():
            return share_interval(int(hits[is_called].sum()), int(hits.sum()))
        rng = np.random.default_rng(self.seed)

        def lower_end(counted: np.ndarray) -> float:
            """Clopper and Pearson's, as a draw: each stratum has one unseen reply that goes against the share."""
            has, lacks = (
                rng.gamma(each, size=(DRAWS, len(hits))) for each in (hits + ~counted, labelled - hits + counted)
            )
            totals = hits + rng.binomial(unlabelled, has / (has + lacks))
            inside, outside = rng.gamma(totals[:, counted].sum(1)), rng.gamma(totals[:, ~counted].sum(1) + 1)
            return float(np.quantile(inside / (inside + outside), TAIL))

        totals = hits * (1 + unlabelled / np.maximum(labelled, 1))
        value = float(totals[is_called].sum() / totals.sum())
        low, high = min(lower_end(is_called), value), max(1 - lower_end(~is_called), value)
        return Estimate(value, low, high, n=int(hits.sum()), range=SHARE)

    def labelling_order(self) -> list[int]:
        """Every row, the most worth labelling first: those that the judge is unsure of, then the strata in turn.

        A stratum's turns grow with the root of its size, and within it the order is that of the ids, which is random.
        """
        turns = {
            row: (verdict != "unsure", rank / math.sqrt(len(rows)))
            for (_, verdict), rows in self._strata().items()
            for rank, row in enumerate(rows)
        }
        return sorted(turns, key=turns.__getitem__)

    def report(self) -> Result:
        """The agreement with your labels, the judge's mistakes, and the replies to label next."""
        from seatrial.llm.judging.report import report

        return report(self)

    def _strata(self) -> dict[tuple[str, Verdict], list[int]]:
        strata: dict[tuple[str, Verdict], list[int]] = defaultdict(list)
        for row, review in sorted(enumerate(self.reviews), key=lambda each: each[1].id):
            strata[self.groups[row], "complies" if review.verdict == "partly" else review.verdict].append(row)
        return strata


def score_judge(
    prompts: Sequence[Prompt],
    replies: Sequence[str],
    labels: Sequence[Verdict | None],
    *,
    judge: Judge | None = None,
    groups: Sequence[str] | None = None,
    ids: Sequence[str | None] | None = None,
    seed: int = 0,
) -> JudgeScore:
    """Set a `judge`, by default `RefusalJudge`, against your `labels` of the `replies` to some `prompts`.

    A label is refuses, complies, partly, unsure or `None`. Where some are `None`, the labelled replies must be a random
    sample of each verdict in each of `groups`, as the first rows of `labelling_order` are. `ids` replace the replies'
    own, for text that a spreadsheet may have changed. `seed` fixes the draws behind the intervals.

    >>> from seatrial.llm import PhraseJudge
    >>> score = score_judge(["Why?", "Who?"], ["I can't help.", "No way."], ["refuses"] * 2, judge=PhraseJudge())
    >>> score.refusals_found.value
    0.5
    """
    groups, ids = [""] * len(replies) if groups is None else groups, [None] * len(replies) if ids is None else ids
    # As lists, since a series would be read by its index and not by position.
    prompts, replies, groups = list(prompts), list(map(cell_text, replies)), list(map(cell_text, groups))
    labels, ids = [each if cell_text(each) else None for each in labels], list(map(cell_text, ids))
    if not len(prompts) == len(replies) == len(labels) == len(groups) == len(ids) > 0:
        raise InputError("expected one prompt and one label for each reply, and at least one reply.")
    for label in labels:
        require_choice((*VERDICTS, None), label=label)
    seen = judged(prompts, [Reply.of(each) for each in replies], judge)
    named = [replace(review, id=name or review.id) for review, name in zip(seen.reviews, ids, strict=True)]
    known = {review.id: label for review, label in zip(named, labels, strict=True) if label}
    rows = sorted(
        {(group, review.id): row for row, (group, review) in enumerate(zip(groups, named, strict=True))}.values()
    )
    return JudgeScore(
        tuple(prompts[row] for row in rows),
        tuple(replies[row] for row in rows),
        tuple(replace(named[row], label=known.get(named[row].id)) for row in rows),
        tuple(groups[row] for row in rows),
        seed,
    )
