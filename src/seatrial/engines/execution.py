"""How a training run uses the machine. It needs no torch."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from seatrial.core.checks import require_choice, require_range

if TYPE_CHECKING:
    from seatrial.engines.checkpoints import Checkpoints
    from seatrial.engines.training import TrainingConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class Execution:
    """How a training run saves memory and survives an interruption. Only `precision` changes what it learns."""

    micro_batch_size: int | None = None
    """The most rows in one pass. The gradients of a larger batch are accumulated."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """With "bfloat16", training's passes run under autocast. The weights keep their type."""
    activation_checkpointing: bool = False
    """Keep only each block's input, and compute the rest again in the backward pass."""
    checkpoint_folder: str | PathLike[str] | None = None
    """Where the trainable weights and the optimizer's state are saved, and where the same run resumes from."""
    checkpoint_seconds: float | None = None
    """The time of training between two saves. By default 300."""

    def __post_init__(self) -> None:
        require_range(1, micro_batch_size=self.micro_batch_size)
        require_range(0, checkpoint_seconds=self.checkpoint_seconds)
        require_choice(("float32", "bfloat16"), precision=self.precision)


def configured(config: "TrainingConfig", execution: Execution | None) -> "TrainingConfig":
    """`config`, run in this way."""
    if execution is None:
        return config
    return replace(
        config,
        micro_batch_size=execution.micro_batch_size,
        bfloat16=execution.precision == "bfloat16",
        activation_checkpointing=execution.activation_checkpointing,
    )


def checkpoints_of(execution: Execution | None) -> "Checkpoints | None":
    """For a method that trains several times: each run gets a file of its own, named after what defines it."""
    from seatrial.engines.checkpoints import Checkpoints

    if execution is None or execution.checkpoint_folder is None:
        return None
    return Checkpoints.in_folder(Path(execution.checkpoint_folder), execution.checkpoint_seconds)
