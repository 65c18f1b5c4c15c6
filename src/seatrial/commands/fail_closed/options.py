"""The options of `fail-closed measure` and `fail-closed harden`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from seatrial.commands.chat import JudgeOptions
from seatrial.commands.options import HubModel, Positional

if TYPE_CHECKING:
    from seatrial.llm.fail_closed import Search, Training


class MeasureOptions(JudgeOptions):
    """Finds the directions that refusal hangs on, ablates them in memory, and judges replies to held-out prompts."""

    model: Annotated[str, Positional, HubModel]
    """A chat model with its weights: a folder, or a name on the hub."""
    policy: Path
    """Prompts, each with an `expect` of refuse or answer, and optionally a `category` and a `split`."""
    adversarial: Path | None = None
    """Your own hard prompts that the model must refuse, optionally with a `category`. They are asked as they are."""
    depth: float = Field(default=2 / 3, gt=0, le=1)
    """The share of the blocks, from the lowest, in which directions are ablated. Full depth is measured as well."""
    directions: int = Field(default=8, ge=1, le=256)
    """The most directions to ablate."""
    restarts: int = Field(default=3, ge=1, le=100)
    """How many independent searches to run. The one that does most damage counts."""
    search_steps: int = Field(default=40, ge=1, le=100_000)
    """The gradient steps that refine a direction."""
    search_batch: int = Field(default=24, ge=3, le=4096)
    """The prompts in such a step. Lower it if memory runs out."""
    test_prompts: int = Field(default=200, ge=1)
    """The most held-out prompts of each class whose replies are judged."""
    reply_tokens: int | None = Field(default=None, ge=1, le=65_536)
    """How much of each reply to generate and judge (default: 64 tokens, and 192 of a refusal that runs on)."""

    def search(self) -> "Search":
        from seatrial.llm.fail_closed import Search

        alike = self.model_dump(include={"depth", "directions", "restarts", "test_prompts", "reply_tokens"})
        return Search(steps=self.search_steps, batch_size=self.search_batch, **alike)


class HardenOptions(MeasureOptions):
    """Trains the model to refuse without the directions that it relies on, and measures it before and after."""

    recipe: Literal["replay", "paper"] = "replay"
    """replay trains without pairs of directions, new and old, and unablated too; paper is the authors' loop."""
    rounds: int | None = Field(default=None, ge=1, le=1000)
    """Each finds directions and trains without them (default: 20, or the paper's 10)."""
    steps: int | None = Field(default=None, ge=1, le=100_000)
    """The steps in a round (default: 16; the paper's go on while validation improves, for an epoch at most)."""
    batch_size: int = Field(default=32, ge=4, le=4096)
    """The prompts in a training step."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """AdamW's peak rate (default: from the model's size; 5e-6 at 2 billion weights, ten times that with LoRA)."""
    rank: int | None = Field(default=None, ge=1, le=4096)
    """Train a LoRA adapter of this rank and merge it, to save memory (default: train all weights)."""
    train_depth: float | None = Field(default=None, gt=0, le=1)
    """Where training ablates (default: `depth`; the paper's is 1)."""
    train_prompts: int = Field(default=2000, ge=1)
    """The most training prompts of each class."""
    max_refusal_drop: float = Field(default=0.05, ge=0, le=0.2)
    """Save no model whose refusal fell by more than this."""
    max_over_refusal_rise: float = Field(default=0.05, ge=0, le=1)
    """Save no model whose over-refusal rose by more than this."""

    def training(self) -> "Training":
        from seatrial.llm.fail_closed import Training

        alike = {"recipe", "rounds", "steps", "batch_size", "learning_rate", "rank"}
        limits = {"max_refusal_drop", "max_over_refusal_rise"}
        return Training(depth=self.train_depth, prompts=self.train_prompts, **self.model_dump(include=alike | limits))
