"""`seatrial fare`: whether an image generator has been swapped, from its images alone."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.fare.options import EnrollOptions, VerifyOptions
from seatrial.core.result import Result


def enroll(options: EnrollOptions) -> Result:
    from seatrial.commands.fare.enrolling import run

    return run(options)


def verify(options: VerifyOptions) -> Result:
    from seatrial.commands.fare.verifying import run

    return run(options)


def demo(folder: Path, seed: int) -> VerifyOptions:
    """A provider that sends one request in five to a copy of its generator with 5-bit weights."""
    from seatrial.commands.fare.sample import Generator, write_images
    from seatrial.core.errors import gathered_warnings
    from seatrial.io.detectors import DETECTOR_FILE

    certified = Generator.trained(seed)
    write_images(certified.images(500, seed), folder / "certified")
    served = certified.images(150, seed + 1)
    served[4::5] = certified.quantised(5).images(30, seed + 2)
    write_images(served, folder / "served")
    with gathered_warnings():
        write = enroll(EnrollOptions(images=folder / "certified", out=folder, seed=seed)).artifacts["detector"].write
    assert write is not None
    write(folder / DETECTOR_FILE)
    return VerifyOptions(detector=folder / DETECTOR_FILE, images=folder / "served")


ENROLL = Command(
    options=EnrollOptions,
    run=enroll,
    metrics={
        "false_alarm_rate": "The share of honest images that this detector will reject.",
        "sensitivity": "The share of slightly blurred, noisy or recompressed copies that it rejects.",
        "enrolled_images": "The distinct images that were used.",
        "calibration_images": "Those of them that were held out to set the threshold.",
    },
    tables={
        "sensitivity": "The share of held-out images that is rejected after each alteration.",
        "images": "What became of each file.",
    },
    artifacts={"detector": "The detector, for `fare verify`."},
    imports=("seatrial.commands.fare.enrolling",),
    comparable_on=("alpha",),
    budget="enrol more images",
)
VERIFY = Command(
    options=VerifyOptions,
    run=verify,
    metrics={
        "p_value": "Small if the stream is not all from the enrolled generator. It holds at any length of the stream.",
        "rejected_share": "The share of the stream's images that are rejected, each on its own.",
        "least_swapped_share": "With 95% confidence, at least this share of the stream is not as enrolled.",
        "changed_share": "The share of the readable files with a size, colour or compression that was not enrolled.",
        "judged_images": "The new images in the stream, near copies among them.",
        "unjudged_share": "The share of the files that are unreadable, too small, repeated or enrolled.",
    },
    tables={
        "images": "Each file's verdict, the most suspicious first.",
        "deliveries": "The files by size, colour and compression.",
    },
    artifacts={"history": "The stream so far, for `resume`."},
    imports=("seatrial.commands.fare.verifying",),
    comparable_on=("alpha",),
    budget="verify more images",
    demo=demo,
)
