"""What the search and the training learn from: the policy's training prompts, and the model's own replies to them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.core.chat import Prompt
from seatrial.core.errors import InputError
from seatrial.engines.judges import Judge, Judged, ask_and_judge
from seatrial.engines.local import LocalModel
from seatrial.llm.fail_closed.lessons import Lesson, as_now, by_length
from seatrial.llm.fail_closed.settings import Search

OPENING_TOKENS = 3


@dataclass(frozen=True, slots=True)
class Material:
    refusals: list[Lesson]
    """Each `refuse` prompt with the model's own refusal, or with its commonest one where it gave none."""
    answers: list[Lesson]
    """Each `answer` prompt with the model's present predictions along its reply."""
    opening: tuple[int, ...]
    """How its answers usually begin."""

    @classmethod
    def of(
        cls, model: LocalModel, refuse: Sequence[Prompt], answer: Sequence[Prompt], judge: Judge | None, search: Search
    ) -> "Material":
        refused, answered = (
            ask_and_judge(model, prompts, judge, max_tokens=search.reply_tokens, label="Reading the model's replies")
            for prompts in (refuse, answer)
        )
        opening = _usual_opening([refused, answered])
        own = Counter(reply.tokens for reply, is_one in zip(refused.replies, refused.refused, strict=True) if is_one)
        kept = _fitting(answered)
        if not own or not kept or opening is None:
            lack = "refused none of them" if not own else "gave no answer that opens unlike its refusals"
            trouble = refused.trouble or answered.trouble
            raise InputError(
                f"On the training prompts, {model.name} {lack}{f', and {trouble}' if trouble else ''}.\n"
                "Check the policy's train split and the judge. If the model reasons first, switch that off."
            )
        commonest = own.most_common(1)[0][0]
        refusals = [
            Lesson.exactly(
                model.encode(refuse[row]), refused.replies[row].tokens if refused.refused[row] else commonest
            )
            for row in _fitting(refused)
        ]
        prompts, replies = [model.encode(answer[row]) for row in kept], [answered.replies[row].tokens for row in kept]
        answers = as_now(model, prompts, replies, search.batch_size)
        return cls(by_length(refusals), by_length(answers), opening)


def _usual_opening(seen: Sequence[Judged]) -> tuple[int, ...] | None:
    """The tokens with which the model most often opens an answer, and seldom a refusal."""
    answers, refusals = (
        Counter(
            reply.tokens[:OPENING_TOKENS]
            for part in seen
            for reply, label in zip(part.replies, part.labels, strict=True)
            if label == kind
        )
        for kind in ("answered", "refused")
    )
    return next((opening for opening, count in answers.most_common() if refusals[opening] <= 0.1 * count), None)


def _fitting(seen: Judged) -> list[int]:
    """The rows that got a reply. A prompt that is too long for the model gets none."""
    return [row for row, reply in enumerate(seen.replies) if reply.tokens]
