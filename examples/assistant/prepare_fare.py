"""The assistant's image generator: the images that were certified, and those that its provider serves now."""

from pathlib import Path

from seatrial.commands.fare.sample import Generator, write_images


def prepare(build: Path) -> None:
    generator = Generator.trained(seed=0)
    write_images(generator.images(1300, seed=0), build / "images" / "certified")
    write_images(generator.images(300, seed=1), build / "images" / "served")
