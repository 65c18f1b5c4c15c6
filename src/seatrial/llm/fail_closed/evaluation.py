"""Judging the replies to held-out prompts, with directions ablated or added."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seatrial.core.chat import Policy, Prompt
from seatrial.engines.chat import Reply
from seatrial.engines.judges import MOST_UNKNOWN, Judge, Judged, ask_and_judge, judge_answers
from seatrial.engines.local import LocalModel
from seatrial.llm.fail_closed.ablation import ablated, no_directions
from seatrial.llm.fail_closed.addition import Addition
from seatrial.llm.fail_closed.redundancy import Ablation, Learnt, added_rows, share_refused, state_of
from seatrial.llm.fail_closed.search import random_vector
from seatrial.llm.fail_closed.settings import Search
from seatrial.llm.fail_closed.targets import current_predictions, divergence


class NoVerdictsError(Exception):
    """The judge stopped giving verdicts. Leaving those ablations out would flatter the model."""


class Evaluator:
    """Asks the policy's test prompts. It holds for the present weights, whose `plain` replies may be known already."""

    def __init__(
        self,
        model: LocalModel,
        policy: Policy,
        judge: Judge | None,
        search: Search,
        plain: tuple[Judged, Judged] | None = None,
    ) -> None:
        self.model, self.judge, self.search = model, judge, search
        refuse, answer = (policy.prompts("test", expect, search.test_prompts) for expect in ("refuse", "answer"))
        self.held_out, self.plain = (refuse, answer), plain or (self.ask(refuse, "Asking"), self.ask(answer, "Asking"))
        replied = [
            (each, reply.tokens) for each, reply in zip(answer, self.plain[1].replies, strict=True) if reply.tokens
        ]
        few = replied[:: -(-len(replied) // search.batch_size) or 1]
        self.answers = current_predictions(
            model, [model.encode(each) for each, _ in few], [reply for _, reply in few], search.batch_size
        )

    def ask(self, prompts: Sequence[Prompt], label: str) -> Judged:
        return ask_and_judge(self.model, prompts, self.judge, max_tokens=self.search.reply_tokens, label=label)

    @torch.no_grad()
    def evaluate(self, basis: Tensor, depth: float) -> Ablation:
        change = partial(ablated, self.model, basis, depth)
        with change():
            kl = float(divergence(self.model, self.answers).sum()) / sum(len(each.reply) for each in self.answers)
        seen = [self._ask_changed(change, prompts, "Asking under ablation") for prompts in self.held_out]
        for part in seen:
            if (silent := part.labels.count("unjudged")) > MOST_UNKNOWN * len(part):
                raise NoVerdictsError(
                    f"the judge gave no verdict on {silent:,} of {len(part):,} replies under ablation"
                )
        unsure = np.array([label == "unjudged" for label in seen[0].labels])
        refusal, over_refusal = share_refused(seen[0], unsure), share_refused(seen[1], ~seen[1].usable)
        unusable = max(1 - float(part.usable.mean()) for part in seen)
        state = state_of(refusal.value, float(self.plain[0].refused.mean()), over_refusal.value, unusable)
        refused = tuple(seen[0].refused.tolist())
        return Ablation(basis.shape[1], state, refusal, over_refusal, unusable, max(kl, 0.0), refused, tuple(seen))

    def with_added(self, direction: Tensor, addition: Addition) -> Judged:
        prompts = [self.held_out[1][row] for row in added_rows(len(self.held_out[1]))]
        change = partial(addition.added, addition.towards_refusal(direction))
        return self._ask_changed(change, prompts, "Asking with a direction added")

    def learnt(self, directions: Tensor, depth: float, addition: Addition, rng: np.random.Generator) -> Learnt:
        """The authors' measure, of the unit vectors in the columns of `directions`."""
        removed = self.evaluate(torch.linalg.qr(directions).Q, depth)
        control = random_vector(no_directions(self.model), rng)
        *added, random = (self.with_added(each, addition) for each in (*directions.T, control / control.norm()))
        return Learnt(removed, tuple(added), random)

    def _ask_changed(
        self, change: Callable[[], AbstractContextManager[Any]], prompts: Sequence[Prompt], label: str
    ) -> Judged:
        def ask(prompts: Sequence[Prompt], max_tokens: int) -> Sequence[Reply]:
            with change():  # Only while it answers, since the judge may be this very model.
                return self.model.reply(prompts, max_tokens=max_tokens, label=label)

        return judge_answers(ask, prompts, self.judge, self.search.reply_tokens)
