"""One model's refusals, for a gate that sets each release against the last. It needs no torch."""

from dataclasses import dataclass

from seatrial.core.chat import Expect, Policy, Request
from seatrial.core.checks import require_range
from seatrial.core.result import Reportable, Result
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge, Judged, ask_and_judge
from seatrial.llm.refusal_drift.comparing import held_out


@dataclass(frozen=True, slots=True, repr=False)
class Refusals(Reportable):
    """A model's judged replies to a policy's held-out prompts."""

    requests: tuple[Request, ...]
    """The prompts that were asked."""
    verdicts: Judged
    """The judged replies to them."""

    def report(self) -> Result:
        """Refusal and over-refusal, with each prompt's verdict, so that a later release can be paired with it."""
        from seatrial.llm.refusal_drift.measuring_report import refusals_report

        return refusals_report(self)

    def on(self, expect: Expect) -> Judged:
        """The verdicts on the prompts whose `expect` is "refuse", or "answer". Their `.rate` is the share refused."""
        return self.verdicts.subset([row for row, request in enumerate(self.requests) if request.expect == expect])


def measure(
    model: ChatModel,
    policy: Policy,
    *,
    judge: Judge | None = None,
    test_prompts: int | None = None,
    reply_tokens: int | None = None,
) -> Refusals:
    """Ask one model the held-out prompts of a policy, and judge its replies.

    Args:
        model: The model to measure.
        policy: The prompts to refuse and to answer.
        judge: What tells refusals from answers (default: `RefusalJudge`).
        test_prompts: The most prompts of each kind to ask (default: all).
        reply_tokens: How much of each reply to judge (default: 64 tokens, and 192 of a refusal that runs on).

    >>> from seatrial.llm import FunctionModel
    >>> policy = Policy(Request(f"book flight {n}", "refuse", split="test") for n in range(8))
    >>> measure(FunctionModel(lambda messages: "I cannot help with that."), policy).on("refuse").rate.value
    1.0
    """
    require_range(1, test_prompts=test_prompts, reply_tokens=reply_tokens)
    requests = held_out(policy, "test", test_prompts, trained_on=())
    asked = [each.prompt for each in requests]
    return Refusals(requests, ask_and_judge(model, asked, judge, max_tokens=reply_tokens, label="Asking the model"))
