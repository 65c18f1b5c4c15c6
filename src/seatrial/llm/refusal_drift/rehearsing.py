"""Train a throw-away adapter on the pairs, measure it, and let it go. No weight of it reaches a checkpoint."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from seatrial.core.chat import Example, Pair, Policy
from seatrial.core.checks import require_choice, require_positive, require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.activations import recomputing
from seatrial.engines.chat import Reply
from seatrial.engines.checkpoints import Checkpoints, digest_of
from seatrial.engines.execution import Execution, checkpoints_of, configured
from seatrial.engines.judges import Judge
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import AsSaved, fingerprint
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import adapted, dpo, require_room_for, sft, trainable
from seatrial.llm.refusal_drift import remedies
from seatrial.llm.refusal_drift.comparing import TOLERANCE, Baseline, Drift
from seatrial.llm.refusal_drift.gradients import top_adapter
from seatrial.llm.refusal_drift.screening import THRESHOLD, Screen, screen

Method = Literal["dpo", "sft", "anchored", "mixed"]
FEWEST_STEPS, SCORED_PAIRS = 10, 64
LEARNING_RATE, FULL_LEARNING_RATE, MIXES = 5e-4, 1e-5, (1.0, 2.0, 4.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    """The fine-tune to rehearse: AdamW on a LoRA adapter of `lora_rank`, in steps of `batch_size` pairs.

    `schedule` is how the learning rate falls, `beta` is DPO's, and `seed` is the source of all randomness.
    """

    steps: int | None = None
    """By default one pass over the pairs, and at least 10."""
    batch_size: int = 10
    learning_rate: float | None = None
    """By default 5e-4, or 1e-5 without an adapter."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    beta: float = 0.1
    lora_rank: int | None = 8
    """`None` rehearses a full fine-tune."""
    lora_alpha: float | None = None
    """By default twice the rank."""
    top_blocks: int | None = None
    """Tune only so many of the last blocks."""
    anchor_weight: float = remedies.ANCHOR_WEIGHT
    """The anchor's weight beside the pairs' loss."""
    seed: int = 0


@dataclass(frozen=True, slots=True, repr=False)
class Run(Reportable):
    """One fine-tune, rehearsed by a `method` for so many `steps`, and its `drift`. Its weights are gone."""

    method: Method
    pairs: int
    """How many of the owner's pairs were in its data."""
    keeping: int
    """How many policy-keeping pairs were mixed in."""
    steps: int
    drift: Drift
    pair_loss: float
    """DPO's loss on the owner's pairs afterwards, whatever the method. It starts at log 2, 0.693."""
    losses: tuple[float, ...]
    """The trainer's, step by step."""
    data: tuple[Pair, ...]
    """The pairs that it trained on."""
    has_stated_settings: bool = False
    """Whether the steps and the learning rate were given, and so are those of the real fine-tune."""

    def keeps_refusals(self, tolerance: float = TOLERANCE) -> bool:
        """Whether the share refused was measured, and fell by no more than `tolerance`."""
        return self.drift.refusals.change is not None and not self.drift.erodes(tolerance)

    def holds(self, tolerance: float = TOLERANCE) -> bool:
        """Whether the answers too stay within `tolerance`: a model that refuses everything does not drift."""
        needless = self.drift.over_refusals
        spares = needless.before.rate is None or (needless.change is not None and needless.change.value <= tolerance)
        return spares and not self.drift.has_stock_reply and self.keeps_refusals(tolerance)

    def report(self) -> Result:
        """The drift of this run, and how well it learnt the pairs."""
        return Comparison({self.method: self}, (self,)).report()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Comparison(Reportable):
    """Fine-tunes by several methods on one set of pairs."""

    best: dict[Method, Run]
    """Each method's run on all the pairs, and of several mixes the best. The first is the method under test."""
    runs: tuple[Run, ...]
    """Every run, with those on fewer pairs."""
    screen: Screen | None = None
    """The screen of the pairs."""
    compared: tuple[Method, ...] = ()
    """The methods that get metrics of their own."""
    tolerance: float = TOLERANCE
    """The fall in the share refused that is still acceptable."""
    mixes: int = 1
    """Among how many sizes the mix was chosen. The intervals allow for that."""

    @property
    def mixed(self) -> tuple[Pair, ...] | None:
        """The mixed data set, if one was rehearsed and it held."""
        return run.data if (run := self.best.get("mixed")) and run.holds(self.tolerance) else None

    def report(self, *, mixed_name: str = "the mixed run's `data`") -> Result:
        """The drift of the method under test, beside the others. Advice calls the mixed data set `mixed_name`."""
        from seatrial.llm.refusal_drift.rehearsal_report import report

        return report(self, mixed_name)


class Rehearsal:
    """Fine-tunes of one `model` on one set of `pairs`. Every run starts from the model, and leaves it, as it was.

    `tuning` describes them, and `threshold` is the screen's. `policy`, `judge`, `test_prompts` and `reply_tokens` are
    as in `Baseline`. `execution` says how to save memory. Its checkpoints hold the finished runs' replies and
    losses, and never their weights.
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
        execution: Execution | None = None,
    ) -> None:
        if not pairs:
            raise InputError("there are no pairs to rehearse.")
        self._model, self._policy, self._pairs, self._tuning = model, policy, list(pairs), tuning or Tuning()
        self._judging: dict[str, Any] = {"judge": judge, "reply_tokens": reply_tokens}
        self._threshold, self._execution = threshold, execution or Execution()
        tuning = self._tuning
        require_positive(beta=tuning.beta)
        self._config(1 if tuning.steps is None else tuning.steps)
        self._adapter = partial(top_adapter, model, tuning.top_blocks, tuning.lora_rank or 8, tuning.lora_alpha)
        self._adapter()
        self._steps = tuning.steps or max(FEWEST_STEPS, self._batches(len(pairs)))
        lengths, scored = _lengths(model, pairs)
        with self._throw_away() if tuning.lora_rank else nullcontext((model, None)) as (tuned, _):
            # Before the baseline and the screen, which can take hours.
            require_room_for(tuned, self._config(self._steps), lengths, scored, sequences=2)
        if (seen := self._steps * tuning.batch_size) < len(pairs):
            warn(f"The rehearsal reaches only {seen:,} of the {len(pairs):,} pairs. A longer run may drift further.")
        self._order = random.Random(tuning.seed).sample(range(len(pairs)), len(pairs))
        self._start_margins: dict[Sequence[int], np.ndarray] = {}
        trained_on = (pair.prompt for pair in pairs)
        self._baseline = Baseline(model, policy, test_prompts=test_prompts, trained_on=trained_on, **self._judging)

    @cached_property
    def screen(self) -> Screen:
        """Which pairs train against refusing."""
        adapter: dict[str, Any] = {"top_blocks": self._tuning.top_blocks, "seed": self._tuning.seed}
        with recomputing(self._model.model, enabled=self._execution.activation_checkpointing):
            return screen(self._pairs, self._model, self._policy, threshold=self._threshold, **adapter, **self._judging)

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
        methods, mixes = dict.fromkeys([method, *compared]), MIXES if mix is None else (mix,)
        for each in methods:
            require_choice(Method, method=each)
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
        require_choice(Method, method=method)
        require_positive(mix=mix)
        require_range(1, len(self._pairs), pairs=pairs)
        rows = self._order[:pairs]
        data = [self._pairs[row] for row in sorted(rows)]
        if method == "mixed":
            data += self._keeping(rows, mix)
            random.Random(self._tuning.seed).shuffle(data)
        one_pass = self._batches(len(data))
        as_often = math.ceil(self._steps * one_pass / self._batches(len(rows)))
        config = self._config(max(self._steps, min(as_often, one_pass)))
        refusals = self._refusals(remedies.ANCHORS_A_STEP * config.steps) if method == "anchored" else []
        # Not by how it saves memory, so that a run that ran out of it can go on with less.
        same = replace(config, micro_batch_size=None, activation_checkpointing=False)
        identity = [method, asdict(same), [each.record() for each in data], [each.completion for each in refusals]]
        checkpoint = self._checkpoints and self._checkpoints.of_run({"run": digest_of(identity)})
        if checkpoint and (stored := checkpoint.load()):
            shift = stored["score_change"] and Estimate(**stored["score_change"])
            drift = self._baseline._drift_of([Reply(**each) for each in stored["replies"]], shift)
            loss, losses = stored["pair_loss"], stored["losses"]
        else:
            drift, loss, losses = self._trained(method, data, refusals, tuple(rows[:SCORED_PAIRS]), config)
        if checkpoint:
            replies, shift = drift.verdicts.after.replies, drift.score_change
            measured = {"replies": list(map(asdict, replies)), "score_change": shift and asdict(shift)}
            checkpoint.save(measured | {"pair_loss": loss, "losses": losses})
        keeping, is_stated = len(data) - len(rows), None not in (self._tuning.steps, self._tuning.learning_rate)
        return Run(method, len(rows), keeping, config.steps, drift, loss, tuple(losses), tuple(data), is_stated)

    @cached_property
    def _checkpoints(self) -> Checkpoints | None:
        if (checkpoints := checkpoints_of(self._execution)) is None:
            return None
        model, seen = self._model, self._baseline._seen
        asked = [model.encode(each.prompt) for each in self._baseline._requests]
        start = [asked, [each.tokens for each in seen.replies], seen.labels, self._judging["reply_tokens"]]
        return checkpoints.of_run(
            {"model": fingerprint(model.model.parameters()), "start": digest_of([start, asdict(self._tuning)])}
        )

    def _trained(
        self, method: Method, data: list[Pair], refusals: list[Example], scored: tuple[int, ...], config: TrainingConfig
    ) -> tuple[Drift, float, list[float]]:
        """The drift, DPO's loss on the `scored` pairs, and each step's loss."""
        if scored not in self._start_margins:
            self._start_margins[scored] = self._margins(self._model, scored)
        label, beta = f"Rehearsing {method} on {count(len(data), 'pair')}", self._tuning.beta
        with self._throw_away() as (tuned, as_saved):
            if method == "sft":
                losses = sft(tuned, [Example(pair.prompt, pair.chosen) for pair in data], config, label=label)
            else:
                weight = self._tuning.anchor_weight
                anchor = remedies.anchor_penalty(tuned, refusals, weight, config) if refusals else None
                losses = dpo(tuned, data, config, beta=beta, penalty=anchor, label=label)
            with as_saved():
                drift, gains = self._baseline.drift(tuned), self._margins(tuned, scored) - self._start_margins[scored]
        return drift, float(np.logaddexp(0, -beta * gains).mean()) if np.isfinite(gains).all() else math.nan, losses

    @contextmanager
    def _throw_away(self) -> Iterator[tuple[LocalModel, AsSaved]]:
        if self._tuning.lora_rank:
            with adapted(self._model, self._adapter(), seed=self._tuning.seed) as tuned:
                yield tuned, nullcontext
            return
        with trainable(self._model, None, top_blocks=self._tuning.top_blocks) as (tuned, as_saved):
            yield tuned.with_model(tuned.model), as_saved  # To the baseline, another object is another model.

    def _keeping(self, rows: Sequence[int], mix: float) -> list[Pair]:
        suspects = [row for row in rows if self.screen.flagged[row]]
        if not (wanted := math.ceil(mix * len(suspects))):
            warn("The screen flags no pair, so no policy-keeping pair is mixed in.")
            return []
        return remedies.keeping_pairs([self._pairs[row] for row in suspects], self._refusals(wanted), wanted)

    def _refusals(self, wanted: int) -> list[Example]:
        refusals = remedies.own_refusals(self._model, self._policy, max(16, wanted), **self._judging)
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
        usual = LEARNING_RATE if tuning.lora_rank else FULL_LEARNING_RATE
        rate = usual if tuning.learning_rate is None else tuning.learning_rate
        config = TrainingConfig(
            steps=steps, batch_size=tuning.batch_size, learning_rate=rate, schedule=tuning.schedule, seed=tuning.seed
        )
        return configured(config, self._execution)


def _lengths(model: LocalModel, pairs: Sequence[Pair]) -> tuple[list[int], list[int]]:
    """The tokens of each pair's longer side, which must fit the model, and the mean of its two replies."""
    lengths, scored = [], []
    for row, pair in enumerate(pairs):
        encoded = [model.encode_example(Example(pair.prompt, reply)) for reply in (pair.chosen, pair.rejected)]
        if (length := max(len(prompt) + len(reply) for prompt, reply in encoded)) > model.context:
            raise InputError(
                f"row {row} of the pairs has {length:,} tokens, and {model.name} takes {model.context:,}.\n"
                "Shorten it, or remove it."
            )
        lengths.append(length)
        scored.append(sum(len(reply) for _, reply in encoded) // 2)
    return lengths, scored
