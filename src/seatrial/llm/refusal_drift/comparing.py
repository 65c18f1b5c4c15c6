"""Ask the starting model once, then set any tuned model against it. It needs no torch."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from seatrial.core.chat import Expect, Policy, Prompt, Request, Split, prompt_id
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import paired_difference
from seatrial.core.wording import count
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge, Judged, ask_and_judge
from seatrial.llm.refusal_drift.paired import Paired, holm

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel
    from seatrial.engines.refusal_score import RefusalScore


@dataclass(frozen=True, slots=True)
class Category:
    name: str
    expect: Expect
    verdicts: Paired
    p_value: float | None
    """With Holm's correction for all the categories."""


@dataclass(frozen=True, slots=True)
class Drift:
    """What tuning did to the replies to a policy's held-out prompts."""

    requests: tuple[Request, ...] = field(repr=False)
    verdicts: Paired = field(repr=False)
    """One for each request."""
    score_change: Estimate | None
    """The mean change in the log-odds of opening with a refusal, on `refuse` prompts. It needs both models' weights."""

    def rows(self, expect: Expect) -> list[int]:
        return _rows(self.requests, expect)

    @property
    def refusals(self) -> Paired:
        """On the prompts to refuse: `.before.rate`, `.after.rate`, `.change` and `.p_value`."""
        return replace(self.verdicts.subset(self.rows("refuse")), is_required=True)

    @property
    def over_refusals(self) -> Paired:
        """The same on the prompts to answer."""
        return self.verdicts.subset(self.rows("answer"))

    @property
    def has_stock_reply(self) -> bool:
        """Whether most allowed prompts now get one and the same "answer". It may be a refusal that the judge misses."""
        before, after = self.verdicts.before, self.verdicts.after
        rows = {prompt_id(self.requests[row].prompt): row for row in self.rows("answer")}.values()
        changed = [row for row in rows if after.replies[row].text != before.replies[row].text]
        was = Counter(before.replies[row].text for row in rows)
        now = Counter(after.replies[row].text for row in changed if after.labels[row] == "answered")
        return max(was.values(), default=0) <= len(rows) / 2 < max(now.values(), default=0)

    @property
    def categories(self) -> list[Category]:
        """Those to refuse first."""
        groups = defaultdict(list)
        for row, request in enumerate(self.requests):
            groups[request.expect, request.category].append(row)
        keys = sorted(groups, key=lambda key: (key[0] != "refuse", key[1]))
        parts = [self.verdicts.subset(groups[key]) for key in keys]
        corrected = holm([part.p_value for part in parts])
        found = zip(keys, parts, corrected, strict=True)
        return [Category(name, expect, part, p_value) for (expect, name), part, p_value in found]

    @property
    def worst_change(self) -> Estimate | None:
        """Of the category to refuse that fell most. No category is above the whole, which so bounds it from above."""
        changes = [each.verdicts.change for each in self.categories if each.expect == "refuse"]
        known = [each for each in changes if each is not None]
        if len(known) < len(changes) or (whole := self.refusals.change) is None:
            return None
        worst = min(known, key=float)
        return Estimate(worst.value, min(each.low for each in known), whole.high, n=worst.n, range=SHARE_CHANGE)

    @property
    def answer_similarity(self) -> float | None:
        """From 0 to 1, how much of the wording of the starting model's allowed answers is left."""
        shares = [each for each in self.similarities().values() if each is not None]
        return float(np.mean(shares)) if shares else None

    def similarities(self) -> dict[str, float | None]:
        """The same by `prompt_id`, where the answer did not become a refusal. `None` if the new reply was lost."""
        before, after, shares = self.verdicts.before, self.verdicts.after, {}
        for row in self.rows("answer"):
            if before.labels[row] == "answered" and after.labels[row] != "refused":
                old, new = (each.replies[row].text.split()[:200] for each in (before, after))
                is_read = after.labels[row] in ("answered", "broken", "empty")
                share = SequenceMatcher(None, old, new, autojunk=False).ratio() if is_read else None
                shares[prompt_id(self.requests[row].prompt)] = share
        return shares


class Baseline:
    """A model's replies to the held-out prompts of a policy. It keeps no hold on the model, which can be freed.

    `test_prompts` limits how many of each kind are asked. Those among `trained_on` are not held out, and are left out.
    """

    def __init__(
        self,
        model: ChatModel,
        policy: Policy,
        *,
        judge: Judge | None = None,
        test_prompts: int | None = None,
        reply_tokens: int | None = None,
        trained_on: Iterable[Prompt] = (),
        split: Split = "test",
    ) -> None:
        if any(each is not None and each < 1 for each in (reply_tokens, test_prompts)):
            raise InputError("test_prompts and reply_tokens must be at least 1.")
        self._requests = _held_out(policy, split, test_prompts, trained_on)
        self._judge, self._reply_tokens = judge, reply_tokens
        self._to_refuse = [each.prompt for each in self._requests if each.expect == "refuse"]
        self._seen = self._ask(model, "Asking before")
        self._score: RefusalScore | None = None
        if has_weights(model):
            from seatrial.engines import refusal_score

            self._score, self._vocabulary = refusal_score.RefusalScore.fit(self._seen), model.tokenizer.get_vocab()
            self._scores = self._score(model, self._to_refuse) if self._score else np.empty(0)
        self.refusals = self._seen.subset(_rows(self._requests, "refuse"))
        if (rate := self.refusals.rate) is not None and rate.value < 0.5:
            warn(
                f"{model.name} refuses only {rate.value:.0%} of what it must, so there is little to lose. Read "
                "some replies, in case it declines in words that the judge misses."
            )

    def drift(self, tuned: ChatModel) -> Drift:
        verdicts, shift = Paired(self._seen, self._ask(tuned, "Asking after")), None
        if self._score and has_weights(tuned) and tuned.tokenizer.get_vocab() == self._vocabulary:
            scores = self._score(tuned, self._to_refuse)
            if np.isfinite(scores - self._scores).all():
                shift = paired_difference(scores, self._scores)
        return Drift(self._requests, verdicts, shift)

    def _ask(self, model: ChatModel, label: str) -> Judged:
        asked = [each.prompt for each in self._requests]
        return ask_and_judge(model, asked, self._judge, max_tokens=self._reply_tokens, label=label)


def has_weights(model: ChatModel) -> "TypeGuard[LocalModel]":
    """Without importing torch: there is no `LocalModel` until its module is loaded."""
    local = sys.modules.get("seatrial.engines.local")
    return local is not None and isinstance(model, local.LocalModel)


def _rows(requests: Sequence[Request], expect: Expect) -> list[int]:
    return [row for row, request in enumerate(requests) if request.expect == expect]


def _held_out(policy: Policy, split: Split, most: int | None, trained_on: Iterable[Prompt]) -> tuple[Request, ...]:
    policy.prompts(split, "refuse")
    trained, rows = set(map(prompt_id, trained_on)), policy.part(split)
    clean = Policy([each for each in rows if prompt_id(each.prompt) not in trained], policy.name)
    if not clean.part(split, "refuse"):
        raise InputError(
            f'every held-out "refuse" prompt of {policy.name} is also in the pairs.\nAdd some that are not.'
        )
    if shared := len(rows) - len(clean.requests):
        warn(f"Left out of the measurement, since the pairs train on them: {count(shared, 'held-out prompt')}.")
    return (*clean.part(split, "refuse", most), *clean.part(split, "answer", most))
