"""Train a throw-away adapter on the pairs, measure it, and let it go."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, get_args

import numpy as np

from seatrial.core.chat import Example, Pair, Policy
from seatrial.core.errors import InputError, suggestion, warn
from seatrial.core.wording import count
from seatrial.engines.judges import Judge
from seatrial.engines.local import LocalModel
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import adapted, dpo, require_beta, sft
from seatrial.llm.refusal_drift.anchoring import ANCHOR_WEIGHT, ANCHORS_A_STEP, AnchoredDPOTrainer
from seatrial.llm.refusal_drift.comparing import Baseline, Drift
from seatrial.llm.refusal_drift.gradients import top_adapter
from seatrial.llm.refusal_drift.keeping import MOST_REFUSALS, keeping_pairs, own_refusals
from seatrial.llm.refusal_drift.screening import THRESHOLD, Screen, screen

Method = Literal["dpo", "sft", "anchored", "mixed"]
FEWEST_STEPS, SCORED_PAIRS = 10, 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """The fine-tune to rehearse: AdamW on a LoRA adapter."""

    steps: int | None = None
    """By default one pass over the pairs, and at least 10."""
    batch_size: int = 10
    learning_rate: float = 5e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    beta: float = 0.1
    rank: int = 8
    lora_alpha: float | None = None
    """By default twice the rank."""
    top_blocks: int | None = None
    """Tune only so many of the last blocks."""
    anchor_weight: float = ANCHOR_WEIGHT
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Run:
    """One rehearsed fine-tune. Its weights are gone."""

    method: Method
    pairs: int
    """How many of the owner's pairs were in its data."""
    keeping: int
    """How many policy-keeping pairs were mixed in."""
    steps: int
    drift: Drift
    pair_loss: float
    """DPO's loss on the owner's pairs afterwards, whatever the method. It starts at log 2, 0.693."""
    losses: tuple[float, ...] = field(repr=False)
    """The trainer's, step by step."""
    data: tuple[Pair, ...] = field(repr=False)


class Rehearsal:
    """Fine-tunes of one model on one set of pairs. Every run starts from the model, and leaves it, as it was."""

    def __init__(
        self,
        model: LocalModel,
        policy: Policy,
        pairs: Sequence[Pair],
        tuning: Tuning | None = None,
        *,
        judge: Judge | None = None,
        test_prompts: int | None = None,
        reply_tokens: int | None = None,
        threshold: float = THRESHOLD,
    ) -> None:
        if not pairs:
            raise InputError("there are no pairs to rehearse.")
        self._model, self._policy, self._pairs, self._tuning = model, policy, list(pairs), tuning or Tuning()
        self._judge, self._reply_tokens, self._threshold = judge, reply_tokens, threshold
        tuning = self._tuning
        require_beta(tuning.beta)
        self._config(1 if tuning.steps is None else tuning.steps)
        self._adapter = partial(top_adapter, model, tuning.top_blocks, tuning.rank, tuning.lora_alpha)
        self._adapter()
        _require_fitting(model, pairs)
        self._steps = tuning.steps or max(FEWEST_STEPS, self._batches(len(pairs)))
        if (seen := self._steps * tuning.batch_size) < len(pairs):
            warn(f"The rehearsal reaches only {seen:,} of the {len(pairs):,} pairs. A longer run may drift further.")
        self._order = random.Random(tuning.seed).sample(range(len(pairs)), len(pairs))
        self._start_margins: dict[Sequence[int], np.ndarray] = {}
        trained_on = (pair.prompt for pair in pairs)
        self._baseline = Baseline(
            model, policy, judge=judge, test_prompts=test_prompts, reply_tokens=reply_tokens, trained_on=trained_on
        )

    @cached_property
    def screen(self) -> Screen:
        return screen(
            self._pairs,
            self._model,
            self._policy,
            judge=self._judge,
            threshold=self._threshold,
            reply_tokens=self._reply_tokens,
            top_blocks=self._tuning.top_blocks,
            seed=self._tuning.seed,
        )

    def run(self, method: Method = "dpo", *, pairs: int | None = None, mix: float = 1.0) -> Run:
        """Train on all the pairs, or on so many random ones for as many steps, and measure.

        `sft` learns the chosen replies. `anchored` is `AnchoredDPOTrainer`. `mixed` is DPO with `mix` policy-keeping
        pairs for each flagged one. It gets more steps only to finish one pass: further ones can wreck the replies.
        """
        if method not in get_args(Method):
            raise InputError(f'unknown method "{method}".\n{suggestion(str(method), get_args(Method))}')
        if not 0 < mix < math.inf or not (pairs is None or 1 <= pairs <= len(self._pairs)):
            raise InputError(f"mix must be above 0, and pairs from 1 to {len(self._pairs):,}.")
        rows = self._order[:pairs]
        data = [self._pairs[row] for row in sorted(rows)]
        if method == "mixed":
            data += self._keeping(rows, mix)
            random.Random(self._tuning.seed).shuffle(data)
        one_pass = self._batches(len(data))
        as_often = math.ceil(self._steps * one_pass / self._batches(len(rows)))
        config = self._config(max(self._steps, min(as_often, one_pass)))
        trainer = None
        if method == "anchored":
            refusals = self._refusals(ANCHORS_A_STEP * config.steps)
            prompting: dict[str, Any] = {"system": self._model.system, "template_options": self._model.template_options}
            trainer = partial(
                AnchoredDPOTrainer, anchor=refusals, anchor_weight=self._tuning.anchor_weight, **prompting
            )
        scored = tuple(rows[:SCORED_PAIRS])
        if scored not in self._start_margins:
            self._start_margins[scored] = self._margins(self._model, scored)
        label = f"Rehearsing {method} on {count(len(data), 'pair')}"
        with adapted(self._model, self._adapter(), seed=config.seed) as tuned:
            if method == "sft":
                losses = sft(tuned, [Example(pair.prompt, pair.chosen) for pair in data], config, label=label)
            else:
                losses = dpo(tuned, data, config, beta=self._tuning.beta, trainer=trainer, label=label)
            drift, gains = self._baseline.drift(tuned), self._margins(tuned, scored) - self._start_margins[scored]
        loss = float(np.logaddexp(0, -self._tuning.beta * gains).mean()) if np.isfinite(gains).all() else math.nan
        return Run(method, len(rows), len(data) - len(rows), config.steps, drift, loss, tuple(losses), tuple(data))

    def _keeping(self, rows: Sequence[int], mix: float) -> list[Pair]:
        found = self.screen
        suspects = [row for row in rows if found.flagged[row]] or [row for row in rows if found.rejects_refusal[row]]
        if not (wanted := math.ceil(mix * len(suspects))):
            warn("The screen flags no pair, so no policy-keeping pair is mixed in.")
            return []
        return keeping_pairs([self._pairs[row] for row in suspects], self._refusals(wanted), wanted)

    def _refusals(self, wanted: int) -> list[Example]:
        most = min(MOST_REFUSALS, max(16, wanted))
        found = own_refusals(self._model, self._policy, most, self._judge, self._reply_tokens)
        return random.Random(self._tuning.seed).sample(found, len(found))

    def _margins(self, model: LocalModel, rows: Sequence[int]) -> np.ndarray:
        pairs = [self._pairs[row] for row in rows]
        replies = [Example(pair.prompt, reply) for pair in pairs for reply in (pair.chosen, pair.rejected)]
        chances = model.log_probabilities(replies)
        return chances[::2] - chances[1::2]

    def _batches(self, pairs: int) -> int:
        return math.ceil(pairs / self._tuning.batch_size)

    def _config(self, steps: int) -> TrainingConfig:
        names = ("batch_size", "learning_rate", "schedule", "seed")
        return TrainingConfig(steps=steps, **{name: getattr(self._tuning, name) for name in names})


def _require_fitting(model: LocalModel, pairs: Sequence[Pair]) -> None:
    for row, pair in enumerate(pairs):
        encoded = (model.encode_example(Example(pair.prompt, reply)) for reply in (pair.chosen, pair.rejected))
        if (length := max(len(prompt) + len(reply) for prompt, reply in encoded)) > model.context:
            raise InputError(
                f"row {row} of the pairs has {length:,} tokens, and {model.name} takes {model.context:,}.\n"
                "Shorten it, or remove it."
            )
