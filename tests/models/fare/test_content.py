import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from seatrial.core.errors import InputError
from seatrial.core.intervals import share_interval
from seatrial.datasets import make_generated_images
from seatrial.io.detectors import read_detector, read_history, write_detector, write_history
from seatrial.models.fare import Detector, History
from seatrial.models.fare.conformal import stream_evidence, stream_p_value
from seatrial.models.fare.content import SIZE, Content, describe_content
from seatrial.models.fare.features import PLANES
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


@pytest.mark.parametrize(("height", "width", "block"), [(24, 50, 4), (203, 170, 5)])
def test_the_compiled_description_is_that_of_numpy(height, width, block):
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    planes, both = np.asarray(Image.fromarray(image).reduce(block)) @ PLANES.T, (0, 1)
    down, across = np.diff(planes, axis=0)[:, 1:] ** 2, np.diff(planes, axis=1)[1:] ** 2
    edges, slant = down + across + 1, np.log((down + 1) / (across + 1))[..., 0].mean()
    parts = planes.mean(both), np.log(planes.std(both) + 1), np.log(edges).mean(both), np.log(edges.mean(both))
    assert describe_content(image) == pytest.approx([*np.concatenate(parts), slant])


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


def test_a_swap_among_familiar_images_shows_under_any_amount_of_new_content(detector):
    audit = detector.verify([*SWAPPED[:25], *PETALS])
    assert len(PETALS) > 75
    assert (audit.content_explains_alarm, audit.least_swapped_share > 0) == (False, True)


def test_later_new_content_does_not_take_an_alarm_back(detector, tmp_path):
    first = detector.verify([ALTER["noise"](image, 2, 0) for image in USUAL[250:254]])
    assert "not all from the enrolled generator" in first.report().headline
    write_history(first.history.to_state(), tmp_path / "history")
    history = History.from_state(read_history(tmp_path / "history"))
    later = detector.verify([*USUAL[254:], *PETALS[:40]], history=history)
    assert "raised the alarm before these images" in later.report().headline


def test_a_swap_after_a_withheld_verdict_is_told_as_a_swap(detector):
    first = detector.verify(PETALS[:20])
    assert first.content_explains_alarm
    assert "not all from the enrolled generator" in detector.verify(SWAPPED, history=first.history).report().headline


def test_keeping_to_some_of_the_enrolled_subjects_is_no_swap(detector):
    rest = USUAL[250:]
    edges = np.array([describe_content(image)[6] for image in rest])
    audit = detector.verify(rest[edges < np.quantile(edges, 0.3)])
    assert not detector.content_.is_novel(detector.content_.novelty(audit.history.contents), 0)
    assert (audit.p_value < 0.01, audit.content_explains_alarm) == (True, True)
    moved = audit.report().figures[1].series[0]
    assert moved.y[moved.x.index("brightness: typical edge")] < -1


@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 1, 1]], ids=["colour", "grey"])
def test_a_fresh_sample_of_the_enrolled_content_has_not_shifted(channels):
    numbers = np.array([describe_content(image[..., channels]) for image in USUAL[:300]])
    assert not Content.fit(numbers[:100], numbers[100:200]).has_shifted(numbers[200:], 0)


def test_new_images_that_are_too_few_for_the_tests_of_content_are_no_swap():
    """A dozen images top all scores, and are only just unfamiliar."""
    rng = np.random.default_rng(0)
    fitted, held_out, honest = rng.normal(size=(3, 1000, SIZE))
    content, (reference, measures) = Content.fit(fitted, held_out), rng.normal(size=(2, 1000, 2))
    novelties, measures = content.novelty(honest[:300]), measures[:300]
    borderline = np.flatnonzero(novelties > content.limit)[:12]
    assert not content.is_novel(novelties, 0)
    assert not content.has_shifted(honest[:300], 0)
    for odd, is_explained in ((borderline, True), (np.flatnonzero(novelties < content.limit)[:8], False)):
        raised = measures.copy()
        raised[odd, 0] = 10
        assert stream_p_value(stream_evidence(reference, raised, 0)) < 0.01
        assert content.explains_alarm(honest[:300], raised, reference, 0.01, 0) == is_explained


def test_new_content_never_lowers_the_upper_end_of_the_rejected_share(detector):
    audit = detector.verify([*PETALS[:20], *SWAPPED[:20], *USUAL[250:290]])
    failed = int((audit.history.scores > audit.threshold).sum())
    assert audit.rejected_share.high >= share_interval(failed, len(audit.order)).high - 1e-9
    assert f"besides {audit.verdicts.count('new content')} with new content" in audit.report().headline


def test_a_detector_that_knows_no_content_says_so_with_its_alarm(detector):
    state = {key: value for key, value in detector.to_state().items() if not key.startswith("content.")}
    assert "takes new content for a swap" in str(Detector.from_state(state).verify(PETALS[:20]).report().warnings)


def test_a_history_without_contents_does_not_continue_with_a_detector_that_needs_them(detector):
    state = detector.verify(USUAL[250:255]).history.to_state()
    del state["contents"]
    with pytest.raises(InputError, match="another detector"):
        detector.verify(USUAL[255:260], history=History.from_state(state))
