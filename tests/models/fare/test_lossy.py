import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from seatrial.datasets import make_generated_images
from seatrial.io.images import ImageFolder
from seatrial.models.fare import Detector
from seatrial.models.fare.lossy import COMPRESSED, QUANTISED, loss_in_pixels
from seatrial.models.fare.pixels import ALTER, as_pixels

IMAGES = make_generated_images(160, 0, side=32)


def photographs(side):
    """Halved, which leaves nothing of their own files' blocks."""
    random, pictures = np.random.default_rng(side), load_sample_images().images
    halved = [np.asarray(Image.fromarray(each).reduce(2)) for each in pictures]
    corners = random.integers(0, 213 - side, (40, 2))
    return [halved[at % 2][top:, left:][:side, :side] for at, (top, left) in enumerate(corners)]


@pytest.mark.parametrize("side", [24, 37, 128])
@pytest.mark.parametrize(
    ("deliver", "loss"),
    [
        (lambda image: image, None),
        (lambda image: image.convert("L"), None),
        (lambda image: image.point(lambda level: 100 + level // 10), None),
        (lambda image: ALTER["JPEG"](np.asarray(image), 90, 0), COMPRESSED),
        (lambda image: ALTER["JPEG"](np.asarray(image), 50, 0), COMPRESSED),
        (lambda image: image.convert("1"), QUANTISED),
        (lambda image: image.convert("P"), QUANTISED),
        (lambda image: image.point(lambda level: level & 0xF0), QUANTISED),
    ],
)
def test_the_pixels_alone_tell_what_was_lost(side, deliver, loss):
    assert loss_in_pixels(as_pixels(deliver(Image.fromarray(each)), "") for each in photographs(side)) == loss


def test_a_stored_detector_remembers_a_loss_that_no_file_showed():
    dithered = [Image.fromarray(each).convert("1") for each in IMAGES]
    audit = Detector.from_state(Detector().fit(dithered[:140]).to_state()).verify(dithered[140:])
    assert audit.report().metrics["p_value"].value is None
    assert audit.report(allow_lossy=True).metrics["p_value"].value == audit.p_value > 0.01


@pytest.mark.parametrize(("strays", "loss"), [(2, None), (30, COMPRESSED)])
def test_lossy_files_count_once_they_are_more_than_strays(tmp_path, strays, loss):
    for place, image in enumerate(IMAGES):
        Image.fromarray(image).save(tmp_path / f"{place}.webp", lossless=place >= strays)
    state = Detector().fit(ImageFolder(tmp_path)).to_state()
    assert Detector.from_state(state).loss_ == loss
    del state["loss"]  # Version 1 knows which kinds of file it met, but not how many of each.
    assert Detector.from_state(state).loss_ == COMPRESSED
