"""The assistant's image generator: the images that were certified, and those that its provider serves now."""

from pathlib import Path

from seatrial.datasets import make_generated_images
from seatrial.io.images import write_images


def prepare(build: Path) -> None:
    write_images(make_generated_images(1300, seed=0), build / "images" / "certified")
    write_images(make_generated_images(300, seed=1), build / "images" / "served")
