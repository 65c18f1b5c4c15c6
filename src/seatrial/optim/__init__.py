"""FOAM (Factored One-sided Adam-Moment): Adam in the eigenbasis of each weight matrix's inputs."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "seatrial.optim needs the torch extra, which is not installed.\n"
        'In seatrial\'s folder, run: pip install ".[torch]"',
        name="torch",
    ) from error

from seatrial.optim.foam import FOAM
from seatrial.optim.memory import max_block_within, state_bytes
from seatrial.optim.sorting import treatments

__all__ = ["FOAM", "max_block_within", "state_bytes", "treatments"]
