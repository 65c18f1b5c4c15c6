"""FOAM (Factored One-sided Adam-Moment): Adam in the eigenbasis of each weight matrix's inputs."""

from typing import TYPE_CHECKING, Any

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.optim.comparison import Comparison
    from seatrial.optim.foam import FOAM
    from seatrial.optim.sorting import treatments
    from seatrial.optim.state import max_block_within, state_bytes
    from seatrial.optim.sweep import compare_optimizers

__all__ = ["FOAM", "Comparison", "compare_optimizers", "max_block_within", "state_bytes", "treatments"]
_load, __dir__ = lazy_exports(__name__)


def __getattr__(name: str) -> Any:
    try:
        return _load(name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            "seatrial.optim needs the torch extra, which is not installed.\n"
            'In seatrial\'s folder, run: pip install ".[torch]"',
            name="torch",
        ) from error
