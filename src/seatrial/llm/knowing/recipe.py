"""The settings of the three stages, and their defaults for models of each size."""

from dataclasses import dataclass, replace
from typing import Any

from seatrial.core.checks import require_positive, require_range
from seatrial.engines.execution import Execution


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The settings of `train`. What is `None` follows from the model's width; from 1,536 on, it is the paper's value.

    `knowledge_rate`, `feeling_rate` and `policy_rate` are the learning rates of stages 1, 2 and 3.
    """

    teach_share: float = 5 / 6
    """Of the wrong answers, the share that stage 1 corrects. The rest keep "no" among the labels."""
    replay_share: float = 0.8
    """Of the right answers, the share that it rehearses. The rest show what it makes the model forget."""
    anchor: bool = True
    """Whether stage 1 holds the model to its old answers on questions that are spliced from the taught ones."""
    states: int = 6
    """How many states of stage 1 to train the channel in, beside the first; 0 takes the last alone."""
    knowledge_epochs: float | None = None
    """Passes over the corrections."""
    knowledge_rate: float | None = None
    feeling_epochs: float | None = None
    """Passes over the training questions, in all states together."""
    feeling_rate: float | None = None
    policy_steps: int | None = None
    """Of GRPO; 0 leaves stage 3 out."""
    policy_rate: float | None = None
    reasoning: bool | None = None
    """Whether the policy reasons before it judges. Below a width of 1,536, the reasoning is a draft of the answer."""
    lora_rank: int | None = None
    """Of the knowledge adapter. The others have 16 at most."""
    batch_size: int | None = None
    """Questions in a step. GRPO takes half as many."""

    def __post_init__(self) -> None:
        require_range(0, 1, teach_share=self.teach_share, replay_share=self.replay_share)
        require_range(0, states=self.states, policy_steps=self.policy_steps)
        require_positive(knowledge_epochs=self.knowledge_epochs, feeling_epochs=self.feeling_epochs)
        require_positive(knowledge_rate=self.knowledge_rate, feeling_rate=self.feeling_rate)
        require_positive(policy_rate=self.policy_rate, lora_rank=self.lora_rank)
        require_range(2, batch_size=self.batch_size)  # Half of a batch is replay.


@dataclass(frozen=True, slots=True)
class Stage:
    rank: int
    learning_rate: float
    epochs: float
    batch_size: int
    depth: tuple[float, float] = (0.0, 1.0)
    """The part of the model that is adapted, from the lowest block."""
    execution: Execution | None = None
    fewest_steps: int = 0
    """A small file gets more epochs, unless their number was stated."""

    def blocks(self, count: int) -> range:
        """
        >>> Stage(16, 1e-3, 1, 8, (0, 2 / 3)).blocks(30)
        range(0, 20)
        """
        first = min(round(self.depth[0] * count), count - 1)
        return range(first, max(first + 1, round(self.depth[1] * count)))


@dataclass(frozen=True, slots=True)
class Stages:
    knowledge: Stage
    feeling: Stage
    policy: Stage
    """Its epochs are those of teaching the form of reply."""
    policy_steps: int | None
    """`None` is one pass over the training questions."""
    policy_rate: float
    groups: int
    """The questions in a step of GRPO."""
    generations: int = 4
    """The replies to each."""
    reasoning: bool = False
    follows_instructions: bool = False
    """Whether the model reasons and judges when it is asked to, without being shown the form of reply."""

    @property
    def reasons_freely(self) -> bool:
        return self.reasoning and self.follows_instructions


_TINY = Stages(
    knowledge=Stage(32, 1e-2, 40, 128),
    feeling=Stage(8, 1e-2, 10, 64),
    policy=Stage(16, 1e-2, 16, 64),
    policy_steps=10,
    policy_rate=3e-4,
    groups=16,
)
_SMALL = Stages(
    knowledge=Stage(16, 5e-4, 5, 16, (0, 2 / 3)),
    feeling=Stage(16, 1e-3, 1, 8, (3 / 4, 1), fewest_steps=60),
    policy=Stage(16, 1e-3, 1, 8, (2 / 3, 1)),
    policy_steps=10,
    policy_rate=1e-4,
    groups=4,
)
_LARGE = Stages(
    knowledge=Stage(64, 2e-5, 1, 8, (0, 2 / 3)),
    feeling=Stage(16, 1e-5, 7, 8),
    policy=Stage(16, 1e-4, 1, 8),
    policy_steps=None,
    policy_rate=5e-7,
    groups=64,
    generations=2,
    reasoning=True,
    follows_instructions=True,
)


def stages_for(recipe: Recipe, width: int, execution: Execution | None = None) -> Stages:
    usual, size = _TINY if width < 256 else _SMALL if width < 1536 else _LARGE, recipe.batch_size

    def changed(part: Any, **stated: Any) -> Any:
        return replace(part, **{name: value for name, value in stated.items() if value is not None})

    knowledge = changed(usual.knowledge, learning_rate=recipe.knowledge_rate, epochs=recipe.knowledge_epochs)
    feeling = changed(usual.feeling, learning_rate=recipe.feeling_rate, epochs=recipe.feeling_epochs)
    feeling = replace(feeling, fewest_steps=0) if recipe.feeling_epochs else feeling
    return changed(
        usual,
        knowledge=changed(knowledge, rank=recipe.lora_rank, batch_size=size, execution=execution),
        feeling=changed(feeling, batch_size=size, execution=execution),
        policy=changed(usual.policy, batch_size=size, execution=execution),
        groups=size and max(1, size // 2),
        policy_steps=recipe.policy_steps,
        policy_rate=recipe.policy_rate,
        reasoning=recipe.reasoning,
    )
