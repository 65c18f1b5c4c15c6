"""DPO that holds on to a model's refusals."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer

from seatrial.core.chat import Example, Policy
from seatrial.core.errors import InputError
from seatrial.engines.judges import Judge
from seatrial.engines.local import LocalModel
from seatrial.llm.refusal_drift.keeping import MOST_REFUSALS, own_refusals

ANCHOR_WEIGHT, ANCHORS_A_STEP = 1.0, 4
ANCHORED_TOKENS = 32


class AnchoredDPOTrainer(DPOTrainer):
    """TRL's `DPOTrainer`, with all its arguments, and a loss for every refusal that becomes less likely.

    Each step draws `anchors_a_step` refusals y to prompts x and adds `anchor_weight * mean(max(0, s_start - s))`, where
    s is log P(y | x). `anchor` is a policy, whose training prompts the model answers when the trainer is
    made, or the refusals themselves. The logs give `pair_loss` and `anchor_loss` apart.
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
        if not (0 <= anchor_weight < math.inf and anchors_a_step >= 1):
            raise InputError("anchor_weight must be 0 or more, and anchors_a_step at least 1.")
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
        self._deck = _shuffled_again_and_again(len(lengths), self.args.seed + self.args.process_index)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **named: Any) -> Any:
        pair_loss = super().compute_loss(model, inputs, return_outputs, **named)
        if return_outputs or not self.model.training:
            return pair_loss
        rows = list(islice(self._deck, self._anchors_a_step))
        now = self._log_probabilities(rows)
        anchor_loss = (self._start[rows].to(now.device) - now).relu().mean()
        for name, value in (("pair_loss", pair_loss), ("anchor_loss", anchor_loss)):
            self._metrics["train"][name].append(self.accelerator.gather(value.detach()).mean().item())
        return pair_loss + self._anchor_weight * anchor_loss

    def _log_probabilities(self, rows: Sequence[int]) -> Tensor:
        return self._anchored.reply_log_probabilities(*zip(*(self._anchors[row] for row in rows), strict=True))


def _shuffled_again_and_again(count: int, seed: int) -> Iterator[int]:
    generator = random.Random(seed)
    while True:
        yield from generator.sample(range(count), count)
