"""`seatrial fare`: whether an image generator has been swapped, from its images alone."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional
from seatrial.commands.registry import require_extra
from seatrial.commands.training import DeviceOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.errors import InputError, gathered_warnings
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result
from seatrial.models.fare.meanings import AUDIT_METRICS, AUDIT_TABLES, ENROLMENT_METRICS, ENROLMENT_TABLES

_IMPORTS = "seatrial.io.detectors", "seatrial.io.images", "seatrial.models.fare.report"


class EnrollOptions(DeviceOptions):
    images: Annotated[Path, Positional]
    """A folder of the certified generator's images, as it delivers them: PNG or WebP, best lossless, or JPEG."""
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
    allow_lossy: bool = False
    """Let a stream pass although the enrolled images had lossy compression or few colours, which can hide a swap."""
    thumbnails: bool = True
    """Put the most suspicious images into the report and the result."""


def enroll(options: EnrollOptions) -> Result:
    from seatrial.io.detectors import DETECTOR_FILE, write_detector
    from seatrial.io.images import ImageFolder
    from seatrial.models.fare import Detector

    options.require_out("the detector")
    if options.scorer != "closed-form":
        require_extra("torch", f"the {options.scorer} scorer")
    how = options.named("scorer", "alpha", "calibration_share", "crop", "period", "steps", "mining", "device")
    images = ImageFolder(options.images)
    with named_as_files(images=shown(options.images)):
        detector = Detector(**how, random_state=options.seed, n_jobs=options.jobs).fit(images)
    stored = Artifact(DETECTOR_FILE, partial(write_detector, detector.to_state()))
    return detector.report().replace(artifacts={"detector": stored})


def verify(options: VerifyOptions) -> Result:
    from seatrial.io.detectors import HISTORY_FILE, read_detector, read_history, write_history
    from seatrial.io.images import ImageFolder
    from seatrial.models.fare import Detector, History

    if "scorer.bayar.weight" in (state := read_detector(options.detector)):
        require_extra("torch", "a detector with a network")
    try:
        detector = Detector.from_state(state, device=options.device, n_jobs=options.jobs)
    except InputError as error:
        raise InputError(f"{shown(options.detector)}: {error}") from error
    history = History.from_state(read_history(options.resume)) if options.resume else None
    audit = detector.verify(ImageFolder(options.images), history=history, **options.named("alpha", "shuffle", "seed"))
    stored = Artifact(HISTORY_FILE, partial(write_history, audit.history.to_state()))
    result = audit.report(**options.named("thumbnails", "allow_lossy"), enrol_with="seatrial fare enroll")
    return result.replace(artifacts={"history": stored})


def demo(folder: Path, seed: int) -> VerifyOptions:
    """A provider that sends one request in five to a copy of its generator with 5-bit weights."""
    from seatrial.datasets import make_generated_images
    from seatrial.io.detectors import DETECTOR_FILE, write_detector
    from seatrial.io.images import ImageFolder, write_images
    from seatrial.models.fare import Detector

    generate = partial(make_generated_images, generator_seed=seed)
    served = generate(150, seed + 1)
    served[4::5] = generate(30, seed + 2, bits=5)
    write_images(served, folder / "served")
    write_images(generate(500, seed), folder / "certified")
    with gathered_warnings():
        detector = Detector(random_state=seed).fit(ImageFolder(folder / "certified"))
    write_detector(detector.to_state(), folder / DETECTOR_FILE)
    return VerifyOptions(detector=folder / DETECTOR_FILE, images=folder / "served")


ENROLL = Command(
    options=EnrollOptions,
    run=enroll,
    metrics=ENROLMENT_METRICS,
    tables=ENROLMENT_TABLES,
    artifacts={"detector": "The detector, for `fare verify`."},
    imports=_IMPORTS,
    comparable_on=("alpha",),
    budget="enrol more images",
)
VERIFY = Command(
    options=VerifyOptions,
    run=verify,
    metrics=AUDIT_METRICS,
    tables=AUDIT_TABLES,
    artifacts={"history": "The stream so far, for `resume`."},
    imports=_IMPORTS,
    comparable_on=("alpha",),
    budget="verify more images",
    demo=demo,
)
