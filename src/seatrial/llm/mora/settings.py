"""What sampling, rewriting and pairing can be told."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, suggestion
from seatrial.engines.chat import ChatModel
from seatrial.engines.judges import Judge

Strategy = Literal["fuse", "instruct", "model", "none"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    samples: int = 8
    """The answers drawn for each prompt and each rewrite."""
    max_tokens: int = 256
    temperature: float = 1.0
    rewrite: Strategy = "fuse"
    """`fuse` joins a prompt to an open one, `model` has `rewriter` merge the two, and `instruct` adds a hint."""
    rewrites: int = 2
    """For each single-reward prompt."""
    rewriter: ChatModel | None = None
    """By default, the model itself."""
    min_passes: int = 1
    """How many of a rewrite's answers must pass every bar for it to be kept."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """Each reward's weight in ranking answers, by name. The default is 1."""
    max_pair_tokens: int = 1024
    """A local model's longer pairs are dropped, since TRL would cut their answers."""
    judge: Judge | None = None
    """What tells a refusal. By default, `RefusalJudge()`."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.samples < 2 or not self.temperature > 0:
            raise InputError("answers can only be compared with at least 2 samples, at a temperature above 0.")
        if self.rewrite not in get_args(Strategy):
            raise InputError(f'unknown rewrite "{self.rewrite}".\n{suggestion(self.rewrite, get_args(Strategy))}')
        if self.rewrites < 1 or not 1 <= self.min_passes <= self.samples:
            raise InputError(f"rewrites must be at least 1, and min_passes from 1 to the {self.samples:,} samples.")

    def weighting(self, names: Sequence[str]) -> NDArray[np.float64]:
        """The weights of these rewards, which sum to 1."""
        for name, weight in self.weights.items():
            if name not in names:
                raise InputError(f'there is a weight for "{name}", and no such reward.\n{suggestion(name, names)}')
            if not 0 < weight < math.inf:
                raise InputError(f'the weight of "{name}" must be above 0, found {weight:g}.')
        weights = np.array([self.weights.get(name, 1.0) for name in names], dtype=float)
        return weights / weights.sum()
