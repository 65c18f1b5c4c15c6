"""Train a throw-away adapter on the pairs, measure it, and let it go."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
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
from seatrial.llm.refusal_drift.comparing import TOLERANCE, Baseline
from seatrial.llm.refusal_drift.gradients import top_adapter
from seatrial.llm.refusal_drift.remedies import (
    ANCHOR_WEIGHT,
    ANCHORS_A_STEP,
    MOST_REFUSALS,
    AnchoredDPOTrainer,
    keeping_pairs,
    own_refusals,
)
from seatrial.llm.refusal_drift.runs import Comparison, Method, Run
from seatrial.llm.refusal_drift.screening import THRESHOLD, Screen, screen

FEWEST_STEPS, SCORED_PAIRS = 10, 64
LEARNING_RATE, MIXES = 5e-4, (1.0, 2.0, 4.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """The fine-tune to rehearse: AdamW on a LoRA adapter of `lora_rank`, in steps of `batch_size` pairs.

    `schedule` is how the learning rate falls, `beta` is DPO's, and `seed` is the source of all randomness.
    """

    steps: int | None = None
    """By default one pass over the pairs, and at least 10."""
    batch_size: int = 10
    learning_rate: float | None = None
    """By default 5e-4."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    beta: float = 0.1
    lora_rank: int = 8
    lora_alpha: float | None = None
    """By default twice the rank."""
    top_blocks: int | None = None
    """Tune only so many of the last blocks."""
    anchor_weight: float = ANCHOR_WEIGHT
    """The anchor's weight beside the pairs' loss."""
    seed: int = 0


class Rehearsal:
    """Fine-tunes of one `model` on one set of `pairs`. Every run starts from the model, and leaves it, as it was.

    `tuning` describes them, and `threshold` is the screen's. `policy`, `judge`, `test_prompts` and `reply_tokens` are
    as in `Baseline`.
    """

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
        self._adapter = partial(top_adapter, model, tuning.top_blocks, tuning.lora_rank, tuning.lora_alpha)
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
        """Which pairs train against refusing."""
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

    def evaluate(
        self,
        method: Method = "dpo",
        *,
        compare: Method | Sequence[Method] = (),
        curve: bool = False,
        mix: float | None = None,
        tolerance: float = TOLERANCE,
    ) -> Comparison:
        """Screen the pairs, and rehearse them by several methods.

        Args:
            method: How you will train, as in `run`.
            compare: Other methods to rehearse beside it.
            curve: Also rehearse on 1, 2, 5, 10, 20, 50... of the pairs, by each method but "mixed".
            mix: Policy-keeping pairs for each flagged one (default: the first of 1, 2 and 4 within the tolerance).
            tolerance: The fall in the share refused that is still acceptable.
        """
        compared = (compare,) if isinstance(compare, str) else tuple(compare)
        methods, mixes = list(map(_known, dict.fromkeys([method, *compared]))), MIXES if mix is None else (mix,)
        total, screened = len(self._pairs), self.screen
        sizes = [size for power in range(len(str(total))) for step in (1, 2, 5) if (size := step * 10**power) < total]
        best: dict[Method, Run] = {}
        runs: list[Run] = []
        for each in methods:
            runs += [self.run(each, pairs=size) for size in sizes if curve and each != "mixed"]
            tried = []
            for ratio in mixes:
                tried.append(run := self.run(each, mix=ratio))
                if not run.keeping or not run.drift.erodes(tolerance):
                    break
            best[each] = max(tried, key=lambda run: change.value if (change := run.drift.refusals.change) else -2.0)
            runs += tried
        return Comparison(best, tuple(runs), screened, compared, tolerance, len(mixes))

    def run(self, method: Method = "dpo", *, pairs: int | None = None, mix: float = 1.0) -> Run:
        """Train by a `method` on all the pairs, or on so many random `pairs` for as many steps, and measure.

        `sft` learns the chosen replies. `anchored` is `AnchoredDPOTrainer`. `mixed` is DPO with `mix` policy-keeping
        pairs for each flagged one. It gets more steps only to finish one pass: further ones can wreck the replies.
        """
        _known(method)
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
        keeping, is_stated = len(data) - len(rows), None not in (self._tuning.steps, self._tuning.learning_rate)
        return Run(method, len(rows), keeping, config.steps, drift, loss, tuple(losses), tuple(data), is_stated)

    def _keeping(self, rows: Sequence[int], mix: float) -> list[Pair]:
        suspects = [row for row in rows if self.screen.flagged[row]]
        if not (wanted := math.ceil(mix * len(suspects))):
            warn("The screen flags no pair, so no policy-keeping pair is mixed in.")
            return []
        return keeping_pairs([self._pairs[row] for row in suspects], self._refusals(wanted), wanted)

    def _refusals(self, wanted: int) -> list[Example]:
        most = min(MOST_REFUSALS, max(16, wanted))
        refusals = own_refusals(self._model, self._policy, most, self._judge, self._reply_tokens)
        return random.Random(self._tuning.seed).sample(refusals, len(refusals))

    def _margins(self, model: LocalModel, rows: Sequence[int]) -> np.ndarray:
        pairs = [self._pairs[row] for row in rows]
        replies = [Example(pair.prompt, reply) for pair in pairs for reply in (pair.chosen, pair.rejected)]
        log_probabilities = model.log_probabilities(replies)
        return log_probabilities[::2] - log_probabilities[1::2]

    def _batches(self, pairs: int) -> int:
        return math.ceil(pairs / self._tuning.batch_size)

    def _config(self, steps: int) -> TrainingConfig:
        tuning = self._tuning
        rate = LEARNING_RATE if tuning.learning_rate is None else tuning.learning_rate
        return TrainingConfig(
            steps=steps, batch_size=tuning.batch_size, learning_rate=rate, schedule=tuning.schedule, seed=tuning.seed
        )


def _known(method: Method) -> Method:
    if method not in get_args(Method):
        raise InputError(f'unknown method "{method}".\n{suggestion(str(method), get_args(Method))}')
    return method


def _require_fitting(model: LocalModel, pairs: Sequence[Pair]) -> None:
    for row, pair in enumerate(pairs):
        encoded = (model.encode_example(Example(pair.prompt, reply)) for reply in (pair.chosen, pair.rejected))
        if (length := max(len(prompt) + len(reply) for prompt, reply in encoded)) > model.context:
            raise InputError(
                f"row {row} of the pairs has {length:,} tokens, and {model.name} takes {model.context:,}.\n"
                "Shorten it, or remove it."
            )
