"""The options of `fare enroll` and `fare verify`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.options import Positional
from seatrial.commands.training import DeviceOptions


class EnrollOptions(DeviceOptions):
    images: Annotated[Path, Positional]
    """A folder of the certified generator's images, as it delivers them: PNG, JPEG or WebP."""
    alpha: float = Field(default=0.01, gt=0, lt=1)
    """The false-alarm rate: the share of honest images that may be rejected."""
    scorer: Literal["closed-form", "network-small", "network"] = "closed-form"
    """How images are scored. The two networks need torch, and the paper's full-size one a GPU."""
    calibration_share: float = Field(default=0.4, gt=0, lt=1)
    """The share of images held out to set the threshold. It is raised to what the false-alarm rate needs."""
    crop: int = Field(default=512, ge=24)
    """The most pixels a side that are read, from the top left."""
    period: int = 4
    """The closed form looks for patterns that repeat after this many pixels: 4, or 8 for latent diffusion models."""
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    """A network's training steps (default: 700 for the small one, else 20,000)."""
    mining: bool = True
    """Train a network against near-boundary samples, besides the contradictions."""

    @field_validator("period")
    @classmethod
    def _is_a_period(cls, period: int) -> int:
        if period not in (4, 8):
            raise ValueError(f"expected 4 or 8, found {period}.")
        return period

    @model_validator(mode="after")
    def _suit_the_scorer(self) -> Self:
        if self.scorer == "closed-form" and (self.steps is not None or not self.mining):
            raise ValueError("steps and mining belong to the networks.\nLeave them out, or choose a network as scorer.")
        return self


class VerifyOptions(DeviceOptions):
    detector: Annotated[Path, Positional]
    """The folder that `fare enroll` wrote, or its detector.safetensors."""
    images: Annotated[Path, Positional]
    """A folder of images to judge, or one image."""
    alpha: float | None = Field(default=None, gt=0, lt=1)
    """The false-alarm rate, of single images and of the stream (default: the enrolled one)."""
    resume: Path | None = None
    """The folder of an earlier verification, whose stream these images continue. Use it for every further look."""
    shuffle: bool = True
    """Test the images in a seeded random order. Otherwise their names give the order in time."""
    thumbnails: bool = True
    """Put the most suspicious images into the report and the result."""
