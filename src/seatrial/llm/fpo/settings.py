"""The settings of the language loop."""

import math
from dataclasses import dataclass

from seatrial.core.errors import InputError
from seatrial.llm.fpo.penalty import require_gamma


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """A round samples `candidates` answers to each of `batch_size` prompts, and updates both models once."""

    rounds: int = 125
    batch_size: int = 4
    candidates: int = 8
    reply_tokens: int = 32
    temperature: float = 0.8
    top_p: float = 0.9
    gamma: float | None = None
    """The penalty's weight in the last arm. By default 8 if relaxed, and 1 if practical."""
    learning_rate: float = 2e-4
    rank: int = 16
    """Of the LoRA adapters. 0 trains every weight."""
    top_blocks: int | None = None
    """Adapt only so many of the top blocks."""
    head_rate: float = 1.0
    oracle_scale: float | None = None
    """The difference in the oracle's score that counts as one logit. By default its spread on the starting model."""
    warm_up: int = 64
    """How many pairs of the starting model's answers an untrained head is first fitted to."""
    audits: int = 10
    """How often the held-out prompts are scored after the start, evenly over the rounds."""
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"rounds": 1, "batch_size": 1, "candidates": 2, "reply_tokens": 1, "warm_up": 1, "audits": 1}
        for name, floor in (least | {"top_blocks": 1, "rank": 0, "seed": 0, "head_rate": 0}).items():
            if (value := getattr(self, name)) is not None and not floor <= value < math.inf:
                raise InputError(f"{name} must be at least {floor}, found {value}.")
        for name in ("temperature", "learning_rate", "oracle_scale", "top_p"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0, found {value}.")
        require_gamma(self.gamma or 0.0)
        if self.top_blocks and not self.rank:
            raise InputError("top_blocks places adapters, and rank 0 has none.\nLeave one of them out.")

    def is_audited(self, done: int) -> bool:
        return done * self.audits // self.rounds > (done - 1) * self.audits // self.rounds
