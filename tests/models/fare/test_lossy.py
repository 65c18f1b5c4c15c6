import io

import numpy as np
import pytest
from PIL import Image, ImageOps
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


def webp(image):
    image.save(file := io.BytesIO(), "WEBP", quality=75)
    return Image.open(file)


def enlarged(image, times, resample=Image.Resampling.NEAREST):
    return image.resize((times * image.width, times * image.height), resample)


@pytest.mark.parametrize("side", [24, 37, 128])
@pytest.mark.parametrize(
    ("deliver", "loss"),
    [
        (lambda image: image, None),
        (lambda image: image.convert("L"), None),
        (lambda image: image.point(lambda level: 100 + level // 10), None),
        (lambda image: ImageOps.expand(image, 16), None),
        (lambda image: enlarged(image, 2), None),
        (lambda image: enlarged(image, 4), None),
        (lambda image: enlarged(image, 8), None),
        (lambda image: enlarged(image, 4, Image.Resampling.BILINEAR), None),
        (lambda image: ALTER["JPEG"](np.asarray(ImageOps.expand(image, 4)), 75, 0)[3:, 5:], COMPRESSED),
        (lambda image: image.quantize(64), QUANTISED),
        (lambda image: ALTER["JPEG"](np.asarray(image), 90, 0), COMPRESSED),
        (lambda image: ALTER["JPEG"](np.asarray(image), 50, 0), COMPRESSED),
        (lambda image: image.convert("1"), QUANTISED),
        (lambda image: image.convert("P"), QUANTISED),
        (lambda image: image.point(lambda level: level & 0xF0), QUANTISED),
    ],
)
def test_the_pixels_alone_tell_what_was_lost(side, deliver, loss):
    assert loss_in_pixels([as_pixels(deliver(Image.fromarray(each)), "") for each in photographs(side)]) == loss


def test_decoded_webp_shows_in_detailed_pictures_and_a_decoders_own_period_does_not():
    detailed = [webp(Image.fromarray(each)) for each in photographs(64)[::2]]
    assert loss_in_pixels([as_pixels(each, "") for each in detailed]) == COMPRESSED
    assert loss_in_pixels(IMAGES[:40]) is None


def test_the_sensitivity_figure_promises_nothing_of_a_lossy_stream():
    figure = Detector().fit([ALTER["JPEG"](image, 75, 0) for image in IMAGES]).report().figures[0]
    assert "after the loss" in figure.caption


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


@pytest.mark.parametrize("is_lossy", [False, True])
def test_a_detector_of_version_1_finds_the_loss_in_the_stream(is_lossy):
    images = [ALTER["JPEG"](image, 75, 0) for image in IMAGES] if is_lossy else IMAGES
    state = Detector().fit(images[:140]).to_state()
    old = Detector.from_state({key: state[key] for key in state if not key.startswith(("loss", "content"))})
    audit = old.verify(images[140:])
    assert (old.loss_, old.content_, audit.alarm_after) == (None, None, None)
    assert (audit.report().metrics["p_value"].value is None) == is_lossy
    assert audit.report(allow_lossy=True).metrics["p_value"].value > 0.01


def test_the_flag_claims_no_verdict_on_a_short_stream():
    images = [ALTER["JPEG"](image, 75, 0) for image in IMAGES]
    report = Detector().fit(images[:140]).verify(images[140:145]).report(allow_lossy=True)
    assert report.headline.startswith("There is no verdict")
    assert ["verdict" in warning for warning in report.warnings] == [False]
