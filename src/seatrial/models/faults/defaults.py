"""The learning rate and the training fault rate of a run that states neither."""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from seatrial.engines.checkpoints import Checkpoints

_ADAPTER_FACTOR, _HIGHEST_LEARNING_RATE = 10, 3e-3
_HIGHEST_TRAIN_RATE = 0.1
"""Past this share of tiles, the same tolerance costs more clean perplexity again."""


def usual_learning_rate(model: nn.Module, checkpoints: Iterable[Path], *, is_text: bool, is_adapter: bool) -> float:
    """A power law in the model's size, through 1.5e-3 at 170,000 weights and 1e-4 at distilgpt2's 82 million.

    An adapter takes ten times that. All weights of a language model take twice that, unless the run was begun without.
    """
    size = sum(weight.numel() for weight in model.parameters())

    def times(factor: int) -> float:
        return float(f"{min(_HIGHEST_LEARNING_RATE, factor * 1.5e-3 * (size / 170_000) ** -0.44):.1e}")

    if is_adapter:
        return times(_ADAPTER_FACTOR)
    groups = (
        group for file in checkpoints for group in Checkpoints(file).stored_identity().get("optimizer_settings", ())
    )
    return times(2 if is_text and all(group.get("lr") != repr(times(1)) for group in groups) else 1)


def usual_train_rate(rate: float, checkpoints: Iterable[Path], *, is_text: bool) -> float:
    """For a language model, twice the `rate` that it is measured at, unless the run was begun without.

    >>> [usual_train_rate(rate, [], is_text=True) for rate in (0.02, 0.08, 0.3)]
    [0.04, 0.1, 0.3]
    """
    if not is_text or any(Checkpoints(file).stored_identity().get("rate") == rate for file in checkpoints):
        return rate
    return max(rate, min(2 * rate, _HIGHEST_TRAIN_RATE))
