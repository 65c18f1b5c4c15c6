import numpy as np
import pytest
from scipy.spatial.distance import cdist

from seatrial.datasets import make_generated_images
from seatrial.io.detectors import read_detector, read_history, write_detector, write_history
from seatrial.models.fare import Detector, History
from seatrial.models.fare.content import SIZE, Content, describe_content
from seatrial.models.fare.pixels import ALTER

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")


def by_subject(images):
    """The flower's orange petals, and the scenes that have no more red than green."""
    redness = (images[..., 0].astype(int) - images[..., 1]).mean(axis=(1, 2))
    return images[redness < 0], images[redness > 25]


USUAL, PETALS = by_subject(make_generated_images(900, 0, side=32))
SWAPPED, SWAPPED_PETALS = by_subject(make_generated_images(200, 1, side=32, bits=5))


@pytest.fixture(scope="module")
def detector():
    return Detector(n_jobs=1).fit(USUAL[:250])


def test_novelty_is_the_mean_mahalanobis_distance_from_the_three_nearest():
    rng = np.random.default_rng(0)
    fitted, asked = rng.normal(size=(2, 80, SIZE)) @ rng.normal(size=(SIZE, SIZE))
    precision = np.linalg.inv(np.cov(fitted.T) + 0.01 * np.diag(fitted.var(axis=0)))
    nearest = np.sort(cdist(asked, fitted, "mahalanobis", VI=precision))[:, :3]
    assert Content.fit(fitted, asked).reference == pytest.approx(nearest.mean(axis=1), rel=1e-3)


def test_a_periodic_trace_is_no_content():
    image = USUAL[0].clip(5, 250)
    traced = (image + np.resize([3, -3], (32, 1))).astype(np.uint8)
    assert np.array_equal(describe_content(traced), describe_content(image))


@pytest.mark.parametrize("images", [PETALS, SWAPPED_PETALS], ids=["honest", "swapped"])
def test_new_content_is_neither_called_a_swap_nor_passed(detector, images):
    audit = detector.verify(images)
    assert (detector.predict(images) < 0).mean() > 0.5
    assert audit.verdicts.count("rejected") <= 0.05 * len(images)
    assert (audit.content_explains_alarm, audit.rejected_share, audit.least_swapped_share) == (True, None, 0)
    assert audit.p_value < 0.01
    result = audit.report()
    assert result.headline.startswith("There is no verdict")
    assert [result.metrics[name].value for name in ("p_value", "rejected_share", "least_swapped_share")] == [None] * 3


def test_new_content_does_not_excuse_a_swap_beside_it(detector):
    audit = detector.verify([*PETALS[:20], *SWAPPED[:20], *USUAL[250:290]])
    assert set(audit.verdicts[:20]) == {"new content", "accepted"}
    assert audit.verdicts[20:40].count("rejected") >= 15
    result = audit.report()
    assert "not all from the enrolled generator" in result.headline
    share = result.metrics["rejected_share"]
    assert share.value < (audit.scores > audit.threshold).mean() < share.high


def test_with_the_enrolled_content_every_image_past_the_threshold_is_rejected(detector):
    for images in (SWAPPED, [ALTER["noise"](image, 2, 0) for image in USUAL[250:290]]):
        audit = detector.verify(images)
        assert (audit.content_explains_alarm, "new content" in audit.verdicts) == (False, False)
        assert audit.rejected_share.value > 0.9


def test_a_stored_stream_remembers_its_content(detector, tmp_path):
    write_detector(detector.to_state(), tmp_path / "detector")
    failing = PETALS[detector.predict(PETALS) < 0]
    write_history(detector.verify(failing[1:20]).history.to_state(), tmp_path / "history")
    history = History.from_state(read_history(tmp_path / "history"))
    audit = Detector.from_state(read_detector(tmp_path / "detector")).verify(failing[:1], history=history)
    assert (audit.verdicts, audit.content_explains_alarm) == (["new content"], True)
