from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone

from seatrial.core.errors import InputError
from seatrial.datasets import make_generated_images
from seatrial.io.detectors import read_detector, write_detector
from seatrial.models.fare import Detector
from seatrial.models.fare.pixels import ALTER, as_pixels

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
NOISE = np.random.default_rng(0).integers(256, size=(100, 32, 32, 3))
OWN, HONEST, SWAPPED = (
    make_generated_images(200, 0, side=32),
    make_generated_images(300, 1, side=32),
    make_generated_images(40, 2, side=32, bits=5),
)


@pytest.fixture(scope="module")
def detector():
    return Detector(alpha=0.05, n_jobs=1).fit(OWN)


def test_a_quantised_generator_is_rejected_and_the_enrolled_one_is_not(detector):
    swapped, honest = detector.verify(SWAPPED), detector.verify(HONEST)
    assert swapped.rejected_share.value >= 0.9
    assert swapped.alarm_after <= 5
    assert honest.rejected_share.low <= detector.false_alarm_rate_.high
    assert honest.alarm_after is None
    assert np.array_equal(detector.predict(SWAPPED) == -1, swapped.p_values <= 0.05)


def test_fresh_splits_reject_alpha_of_honest_images_on_average():
    shares = [(Detector(alpha=0.2, random_state=seed).fit(OWN[:110]).predict(HONEST) < 0).mean() for seed in range(6)]
    assert np.mean(shares) == pytest.approx(0.2, abs=0.1)  # A split's rate has a deviation of 0.06.


def test_nothing_depends_on_the_order_the_batch_or_the_workers(detector):
    other = clone(detector).set_params(n_jobs=2).fit(OWN[::-1])
    assert np.array_equal(other.calibration_, detector.calibration_)
    assert np.array_equal(other.verify(SWAPPED[::-1]).log_evidence, detector.verify(SWAPPED).log_evidence)
    assert detector.score_samples(SWAPPED[3:4])[0] == detector.score_samples(SWAPPED)[3]


def test_each_image_counts_once_and_an_enrolled_one_never(detector):
    audit = detector.verify([SWAPPED[0]] * 100 + [OWN[5], None, SWAPPED[1, :20]])
    assert audit.verdicts == ["rejected", *["duplicate"] * 99, "enrolled", "unreadable", "too small"]
    assert len(audit.log_evidence) == 1
    assert detector.verify([]).rejected_share is None


def test_a_resumed_stream_is_the_stream_in_one_piece(detector):
    whole = detector.verify(HONEST[:50], shuffle=False, seed=3)
    first = detector.verify(HONEST[:20], shuffle=False, seed=3)
    second = detector.verify(HONEST[:50], shuffle=False, history=first.history)
    assert np.array_equal(second.log_evidence, whole.log_evidence)
    assert second.verdicts[:20] == ["seen before"] * 20
    with pytest.raises(InputError, match="another detector"):
        Detector(alpha=0.1).fit(OWN[:50]).verify(HONEST[:5], history=first.history)


def test_a_rejection_names_the_alteration_that_it_resembles(detector):
    reasons = detector.verify([ALTER["noise"](image, 2, 0) for image in HONEST[:20]]).reasons
    assert reasons.count("like noise") >= 12


def test_a_thumbnail_does_not_shrink_the_crop_and_a_larger_image_is_cut_from_the_top_left():
    fitted = Detector(alpha=0.1).fit([*OWN[:60], OWN[61, :24, :24]])
    assert (fitted.crop_, fitted.roles_[-1]) == ((32, 32), "too small")
    larger = np.pad(HONEST[0], ((0, 9), (0, 30), (0, 0)))
    assert fitted.score_samples([larger]) == fitted.score_samples(HONEST[:1])


@pytest.mark.parametrize(
    "own", [OWN[:60, :, :, 0], np.arange(0, 240, 4, dtype=np.uint8)[:, None, None] * np.ones((32, 32), np.uint8)]
)
def test_a_grey_or_flat_enrolment_rejects_colour(own):
    assert (Detector(alpha=0.1).fit(own).predict(HONEST[:10]) == -1).mean() >= 0.9


def test_every_form_of_an_image_gives_the_same_pixels():
    image = OWN[0]
    tensor = torch.tensor(image).permute(2, 0, 1) / 255
    for form in (
        image / 255,
        image.astype(int),
        image * np.uint16(257),
        tensor,
        Image.fromarray(image).convert("RGBA"),
    ):
        assert np.array_equal(as_pixels(form, "image"), image)


@pytest.mark.parametrize(
    ("parameters", "images", "message"),
    [
        ({}, NOISE, "needs 129.*\nAdd 29 images.*raise alpha to 0.015"),
        ({}, [OWN[0]] * 200, "found 1. The other 199"),
        ({}, OWN / 1.0, "floats from 0 to 1"),
        ({}, np.full((2, 32, 32), np.nan), "floats from 0 to 1"),
        ({}, OWN[0], "one image"),
        ({}, "folder", "ImageFolder"),
        ({"period": 5}, OWN, "4 or 8"),
        ({"alpha": 5}, OWN, "between 0 and 1"),
        ({"scorer": "closed"}, OWN, "closed-form"),
        ({"scorer": "network"}, OWN[:, :28], "32 pixels"),
    ],
)
def test_bad_input_is_explained(parameters, images, message):
    with pytest.raises(InputError, match=message):
        Detector(**parameters).fit(images)


@pytest.mark.parametrize(
    "parameters",
    [
        {"period": 8},
        {"scorer": "network-small", "steps": 3},
        pytest.param({"scorer": "network", "steps": 1}, marks=pytest.mark.slow),
    ],
)
def test_scores_survive_storage_exactly_and_follow_the_seed(parameters, tmp_path):
    fitted = Detector(alpha=0.1, **parameters).fit(OWN[:40])
    write_detector(fitted.to_state(), tmp_path / "stored")
    for other in (Detector.from_state(read_detector(tmp_path / "stored")), clone(fitted).fit(OWN[:40])):
        assert np.array_equal(other.score_samples(SWAPPED[:5]), fitted.score_samples(SWAPPED[:5]))
        assert other.verify(OWN[:1]).verdicts == ["enrolled"]
    if "scorer" in parameters:
        filters = fitted.to_state()["scorer.bayar.weight"]
        assert (filters[:, 0, 2, 2] == -1).all()
        assert filters.sum(axis=(2, 3)) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_network_ignores_reduced_precision_and_leaves_it_set(device, request, jobs):
    fitted = Detector("network-small", alpha=0.1, steps=2, device=str(device), n_jobs=jobs).fit(OWN[:40])
    expected, seen = fitted.score_samples(HONEST[:30]), set()
    switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    for switch in switches:
        request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = "tf32"
    # A CPU has no TF32, so the switches are read where a GPU would read them.
    spy = torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.update(switch.fp32_precision for switch in switches)
    )
    with spy, torch.autocast(device.type, torch.bfloat16):
        scores = fitted.score_samples(HONEST[:30])
        clone(fitted).fit(OWN[:40])
        assert torch.is_autocast_enabled(device.type)
    assert np.array_equal(scores, expected)
    assert (seen, {switch.fp32_precision for switch in switches}) == ({"ieee"}, {"tf32"})


def test_a_broken_state_is_refused_and_never_accepts(detector):
    state = detector.to_state()
    with pytest.raises(InputError, match="not whole"):
        Detector.from_state(state | {"scorer.filters": np.zeros((3, 3, 3))})
    with pytest.raises(InputError, match="not finite"):
        Detector.from_state(state | {"scorer.grain.level": np.full(2, np.nan)}).verify(SWAPPED)


@pytest.mark.slow
def test_the_small_network_learns_to_reject_what_it_was_trained_against():
    fitted = Detector("network-small", alpha=0.05, steps=300).fit(OWN)
    assert fitted.sensitivity_["noise", 2.0].low > fitted.false_alarm_rate_.high
    assert (fitted.predict(HONEST) < 0).mean() <= fitted.false_alarm_rate_.high
