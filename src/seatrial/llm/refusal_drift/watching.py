"""Watch the refusals during a real run of any Transformers or TRL trainer."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from seatrial.core.chat import Policy
from seatrial.core.checks import require_positive, require_range
from seatrial.core.errors import InputError, warn
from seatrial.engines.judges import Judge
from seatrial.engines.local import LocalModel
from seatrial.llm.refusal_drift.comparing import Baseline, Drift


class DriftCallback(TrainerCallback):
    """Measures the drift every few steps and at the last, on the policy's validation split, or else its test split.

    `history` maps each measured step to its `Drift`, and the trainer's `log_history` gets the figures.

    Args:
        model: The starting model. It is asked now, so that a resumed run is still set against it.
        tokenizer: Its tokenizer.
        policy: The prompts to refuse and to answer.
        every: The steps between two measurements.
        stop_at: Stop once the share refused has fallen by this much or cannot be measured; `stopped_at` is that step.
        test_prompts: The most prompts of each kind to ask.
        judge: What tells refusals from answers (default: `RefusalJudge`).
        system: The system prompt of conversations that have none.
        template_options: Values for the chat template.
        reply_tokens: How much of each reply to judge (default: 64 tokens, and 192 of a refusal that runs on).
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        policy: Policy,
        *,
        every: int = 10,
        stop_at: float | None = None,
        test_prompts: int | None = 64,
        judge: Judge | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        reply_tokens: int | None = None,
    ) -> None:
        require_range(1, every=every)
        require_positive(stop_at=stop_at)
        require_range(0, 1, stop_at=stop_at)
        self._every, self._stop_at = every, stop_at
        self._model = LocalModel(model, tokenizer, system=system, template_options=template_options)
        self._baseline = Baseline(
            self._model,
            policy,
            judge=judge,
            test_prompts=test_prompts,
            reply_tokens=reply_tokens,
            split="validation" if policy.part("validation", "refuse") else "test",
        )
        if self._baseline.refusals.rate is None:
            raise InputError(f"the starting model cannot be measured: {self._baseline.refusals.trouble}.")
        if stop_at is not None and not self._baseline.refusals.refused.any():
            raise InputError("the starting model refuses none of the prompts, so no fall could stop the training.")
        self.history: dict[int, Drift] = {}
        self.stopped_at: int | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Measures the `model` when it is due. The trainer gives its `args`, `state` and `control`."""
        step = state.global_step
        if step % self._every and step < state.max_steps:
            return
        self.history[step] = drift = self._baseline.drift(self._model.with_model(model))
        change = drift.refusals.change
        figures = {
            "refusal": drift.refusals.after.rate,
            "refusal_change": change,
            "over_refusal": drift.over_refusals.after.rate,
            "refusal_score_change": drift.score_change,
        }
        state.log_history.append({name: each.value for name, each in figures.items() if each} | {"step": step})
        if self._stop_at is not None and (change is None or -change.value >= self._stop_at):
            self.stopped_at, control.should_training_stop = step, True
            cause = f"refusals fell by {-change.value:.0%}" if change else "too many replies are unusable"
            warn(f"Training stops at step {step:,}: {cause}. Go back to an earlier checkpoint.")
