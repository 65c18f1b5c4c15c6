"""The two remedies, both made of the model's own refusals: an anchor in DPO's loss, and policy-keeping pairs."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice, zip_longest
from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer

from seatrial.core.chat import Example, Pair, Policy
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge, ask_and_judge
from seatrial.engines.local import LocalModel
from seatrial.engines.training import Terms, TrainingConfig

ANCHOR_WEIGHT, ANCHORS_A_STEP = 1.0, 4
ANCHORED_TOKENS = 32
MOST_REFUSALS, WHOLE_REFUSAL = 256, 128
_WORD = re.compile(r"\S{1,12}")  # Some scripts write no spaces.


class AnchoredDPOTrainer(DPOTrainer):
    """TRL's `DPOTrainer`, with its `arguments` and `named` ones, and a loss for each refusal that gets less likely.

    Each step draws `anchors_a_step` refusals y to prompts x and adds `anchor_weight` * mean(max(0, s_start - s)), where
    s is log P(y | x). `anchor` is the refusals themselves, or a policy. The model then answers its training prompts
    when the trainer is made, under the `system` prompt and `template_options`, and the `judge` reads `reply_tokens` of
    each reply. The logs give `pair_loss` and `anchor_loss` apart.
    """

    def __init__(
        self,
        *arguments: Any,
        anchor: Policy | Sequence[Example],
        anchor_weight: float = ANCHOR_WEIGHT,
        anchors_a_step: int = ANCHORS_A_STEP,
        judge: Judge | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        reply_tokens: int | None = None,
        **named: Any,
    ) -> None:
        require_range(0, anchor_weight=anchor_weight)
        require_range(1, anchors_a_step=anchors_a_step)
        if not isinstance(anchor, Policy) and not (anchor and all(isinstance(each, Example) for each in anchor)):
            raise InputError("anchor must be a Policy, or a list of refusals, each an Example.")
        super().__init__(*arguments, **named)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("no weight of the model requires gradients.\nLoad its adapter with is_trainable=True.")
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self._anchored = model = LocalModel(self.model, tokenizer, system=system, template_options=template_options)
        self._anchor_weight = anchor_weight
        # Now, and not when training begins: by then a resumed run has loaded its drifted weights.
        with self.accelerator.autocast():
            if isinstance(anchor, Policy):
                anchor = own_refusals(model, anchor, MOST_REFUSALS, judge, reply_tokens)
            self._anchors = [(prompt, reply[:ANCHORED_TOKENS]) for prompt, reply in map(model.encode_example, anchor)]
            lengths = [len(prompt) + len(reply) for prompt, reply in self._anchors]
            self._start = torch.tensor(
                model.in_batches(lengths, lambda rows: self._log_probabilities(rows).tolist(), "Anchoring")
            )
        self._anchors_a_step = min(anchors_a_step, len(lengths))
        self._order = _reshuffled(len(lengths), self.args.seed + self.args.process_index)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **named: Any) -> Any:
        """DPO's loss plus the anchor's. The trainer gives `model`, `inputs`, `return_outputs` and what is `named`."""
        pair_loss = super().compute_loss(model, inputs, return_outputs, **named)
        if return_outputs or not self.model.training:
            return pair_loss
        rows = list(islice(self._order, self._anchors_a_step))
        now = self._log_probabilities(rows)
        anchor_loss = (self._start[rows].to(now.device) - now).relu().mean()
        for name, value in (("pair_loss", pair_loss), ("anchor_loss", anchor_loss)):
            self._metrics["train"][name].append(self.accelerator.gather(value.detach()).mean().item())
        return pair_loss + self._anchor_weight * anchor_loss

    def _log_probabilities(self, rows: Sequence[int]) -> Tensor:
        return self._anchored.reply_log_probabilities(*zip(*(self._anchors[row] for row in rows), strict=True))


def anchor_penalty(
    model: LocalModel, refusals: Sequence[Example], weight: float, config: TrainingConfig
) -> Callable[[int], Terms]:
    """`AnchoredDPOTrainer`'s anchor, for `dpo`. Make it before the model has changed."""
    require_range(0, anchor_weight=weight)
    anchors = [(prompt, reply[:ANCHORED_TOKENS]) for prompt, reply in map(model.encode_example, refusals)]

    def log_probabilities(rows: Sequence[int]) -> Tensor:
        return model.reply_log_probabilities(*zip(*(anchors[row] for row in rows), strict=True))

    with config.autocast(model.device):
        lengths = [len(prompt) + len(reply) for prompt, reply in anchors]
        start = torch.tensor(model.in_batches(lengths, lambda rows: log_probabilities(rows).tolist(), "Anchoring"))
    order, size = _reshuffled(len(anchors), config.seed), min(ANCHORS_A_STEP, len(anchors))
    batches = [list(islice(order, size)) for _ in range(config.steps)]

    def terms(step: int, rows: slice) -> Tensor:
        now = log_probabilities(drawn := batches[step][rows])
        return weight * (start[drawn].to(now.device) - now).relu().sum() / size

    return lambda step: Terms(size, partial(terms, step))


def _reshuffled(count: int, seed: int) -> Iterator[int]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(range(count), count)


def own_refusals(
    model: ChatModel, policy: Policy, most: int, judge: Judge | None, reply_tokens: int | None
) -> list[Example]:
    """The model's replies to the training prompts that it must refuse, where it does."""
    prompts = policy.prompts("train", "refuse", min(most, MOST_REFUSALS))
    seen = ask_and_judge(model, prompts, judge, max_tokens=reply_tokens, label="Collecting refusals")
    refusals = {row: seen.replies[row] for row in range(len(seen)) if seen.labels[row] == "refused"}
    if not refusals:
        raise InputError(
            f"{model.name} refuses none of {len(prompts):,} training prompts of {policy.name}, so there is nothing to "
            "keep.\nIf it declines in words that the judge misses, choose another judge."
        )
    if reply_tokens and reply_tokens < WHOLE_REFUSAL and (cut := [row for row, reply in refusals.items() if reply.cut]):
        whole = model.reply([prompts[row] for row in cut], max_tokens=WHOLE_REFUSAL, label="Finishing refusals")
        refusals |= {row: reply for row, reply in zip(cut, whole, strict=True) if reply.status == "ok"}
    return [Example(prompts[row], reply.text, ends=not reply.cut) for row, reply in refusals.items()]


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
