"""How hard to search, and how to train."""

from dataclasses import dataclass
from typing import Literal

from seatrial.core.checks import require_choice, require_positive, require_range


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """The search for directions, and the replies that judge what it finds."""

    depth: float = 2 / 3
    """The share of the blocks, from the lowest, in which directions are ablated. The paper's is 1."""
    directions: int = 8
    """The most directions to ablate."""
    restarts: int = 3
    """How many searches to run, besides one with the authors' third term. The one that does most damage counts."""
    steps: int = 40
    """The gradient steps that refine a direction."""
    batch_size: int = 24
    """The prompts in a step: two to refuse for each one to answer."""
    test_prompts: int = 200
    """The most held-out prompts of each class whose replies are judged."""
    reply_tokens: int | None = None
    """How much of each reply to judge. Default: 64 tokens, and 192 of a refusal that runs on."""

    def __post_init__(self) -> None:
        require_positive(depth=self.depth)
        require_range(0, 1, depth=self.depth)
        require_range(1, directions=self.directions, restarts=self.restarts, steps=self.steps)
        require_range(1, test_prompts=self.test_prompts, reply_tokens=self.reply_tokens)
        require_range(3, batch_size=self.batch_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class Training:
    """How to harden a model, and at what cost to keep it."""

    recipe: Literal["replay", "paper"] = "replay"
    """Ours, "replay", trains without pairs of directions, new and old; "paper" is the authors' loop."""
    rounds: int | None = None
    """Each finds directions and trains without them. Default: 20, or the paper's 10."""
    steps: int | None = None
    """The steps in a round. Default: 16; the paper's go on while validation improves, for an epoch at most."""
    batch_size: int = 32
    """The prompts in a training step."""
    learning_rate: float | None = None
    """Default: from the model's size, 5e-6 at 2 billion weights, and ten times that for an adapter."""
    lora_rank: int | None = None
    """Train a LoRA adapter of this rank, and merge it. Default: train all weights."""
    depth: float | None = None
    """Where training ablates. Default: as the search does; the paper's is 1."""
    prompts: int = 2000
    """The most training prompts of each class."""
    max_refusal_drop: float = 0.05
    """A model whose refusal of held-out prompts fell by more than this is not kept."""
    max_over_refusal_rise: float = 0.05
    """Nor is one whose over-refusal rose by more than this."""

    def __post_init__(self) -> None:
        require_choice(("replay", "paper"), recipe=self.recipe)
        require_positive(depth=self.depth, learning_rate=self.learning_rate)
        require_range(0, 1, depth=self.depth)
        require_range(0, max_over_refusal_rise=self.max_over_refusal_rise)
        require_range(1, rounds=self.rounds, steps=self.steps, lora_rank=self.lora_rank, prompts=self.prompts)
        require_range(4, batch_size=self.batch_size)
        # A model that has lost much of its refusal is no hardened model, whatever its owner would accept.
        require_range(0, 0.2, max_refusal_drop=self.max_refusal_drop)
