import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from seatrial.cli import main
from seatrial.datasets import make_generated_images
from seatrial.io.detectors import read_detector, write_detector
from seatrial.io.images import ImageFolder, write_images
from seatrial.models.fare import Detector
from seatrial.models.fare.pixels import ALTER

HONEST, SWAPPED = make_generated_images(40, 1, side=32), make_generated_images(20, 2, side=32, bits=5)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fare")
    write_images(make_generated_images(200, 0, side=32), folder / "own")
    assert main(["fare", "enroll", str(folder / "own"), "--out", str(folder / "detector"), "--quiet"]) == 0
    return folder / "detector"


@pytest.fixture
def served(tmp_path):
    write_images(HONEST, tmp_path / "served")
    return tmp_path / "served"


def recompress(images, folder):
    folder.mkdir(exist_ok=True)
    for place, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{place}.jpg", quality=80)


@pytest.mark.slow
def test_the_demo_finds_the_swapped_fifth(cli):
    found = cli("demo", "fare", "--json").json
    assert found["metrics"]["p_value"]["value"] < 1e-6
    assert sum(int(row[0][:4]) % 5 == 4 for row in found["tables"]["images"]["rows"][:30]) >= 28


def test_an_untidy_honest_folder_passes_and_each_odd_file_is_named(cli, detector, served):
    (served / "cut.png").write_bytes((served / "0000.png").read_bytes()[:200])
    (served / "notes.txt").write_text("prompts")
    Image.fromarray(HONEST[1]).save(served / "copy.webp", lossless=True)
    one, two = (
        cli("fare", "verify", detector, served, "--json", "--jobs", jobs, "--require", "p_value>0.01")
        for jobs in (1, 2)
    )
    assert (one.status, one.value("judged_images"), one.value("changed_share")) == (0, 40, 0)
    verdicts, warnings = dict(row[:2] for row in one.json["tables"]["images"]["rows"]), " ".join(one.json["warnings"])
    assert (verdicts["cut.png"], verdicts["copy.webp"]) == ("unreadable", "duplicate")
    # A file's name may be its prompt, and warnings are shared.
    assert (".txt" in warnings, "notes" in warnings, "cut.png" in warnings) == (True, False, False)
    assert one.json["metrics"]["rejected_share"]["unscored"] == ["cut.png"]
    assert (one.json["tables"], one.json["figures"]) == (two.json["tables"], two.json["figures"])


def test_swapped_images_cannot_hide_by_being_unreadable(cli, detector, served):
    for place in range(7):
        (served / f"{place:04}.png").write_bytes(b"lost")
    run = cli("fare", "verify", detector, served, "--json", "--require", "p_value>0.01")
    assert (run.status, run.value("p_value") > 0.01) == (1, True)
    assert run.json["metrics"]["rejected_share"]["high"] > 7 / 40


def test_recompression_is_reported_as_such_and_does_not_excuse_a_swap_beside_it(cli, detector, tmp_path):
    recompress(HONEST, tmp_path / "served")
    run = cli("fare", "verify", detector, "served", "--json", "--require", "p_value>0.01")
    assert (run.status, run.value("changed_share")) == (1, 1)
    assert run.json["headline"].startswith("The compression changed")
    assert "JPEG quality 80" in run.json["warnings"][0]
    write_images(SWAPPED, tmp_path / "served")
    assert "not all from the enrolled generator" in cli("fare", "verify", detector, "served").out


def test_a_stream_of_usual_but_smooth_images_alarms_and_says_why(cli, detector, tmp_path):
    found = Detector.from_state(read_detector(detector))
    images = make_generated_images(200, 5, side=32)
    audit = found.verify(images)
    scores, details = audit.history.measures.T
    write_images(
        images[audit.order[(scores < audit.threshold) & (details < np.quantile(details, 0.2))]], tmp_path / "smooth"
    )
    run = cli("fare", "verify", detector, "smooth", "--json")
    # The enrolled generator drew them, and its smooth subjects are a change of content.
    assert (run.value("p_value"), "less detail" in run.json["headline"]) == (None, True)


def test_a_generator_that_draws_the_same_subjects_a_little_smoother_alarms_and_says_why(cli, detector, tmp_path):
    images = np.array([ALTER["blur"](image, 0.5, 0) for image in make_generated_images(300, 5, side=32)])
    write_images(images, tmp_path / "smooth")
    run = cli("fare", "verify", detector, "smooth", "--json")
    assert (run.value("p_value") < 0.01, "no verdict" in run.json["headline"]) == (True, False)


def test_images_that_cannot_be_judged_fail_the_gate(cli, detector, served):
    write_images(SWAPPED[:, :24, :24], served / "small")
    for folder, cause in ((served, "too small, and the size changed"), (detector.parent / "own", "was enrolled on")):
        run = cli("fare", "verify", detector, folder, "--json", "--require", "p_value>0.01")
        assert (run.status, run.value("p_value")) == (1, None)
        assert cause in run.json["headline"]


def test_a_stream_goes_on_in_one_folder_and_keeps_its_alarm(cli, detector, served):
    assert cli("fare", "verify", detector, served, "--out", "watch").status == 0
    write_images(SWAPPED, served / "later")
    second = cli("fare", "verify", detector, served, "--resume", "watch", "--out", "watch", "--json")
    assert (second.value("judged_images"), second.value("unjudged_share")) == (60, 0)
    third = cli("fare", "verify", detector, served, "--resume", "watch", "--json")
    assert third.value("p_value") == second.value("p_value") < 0.01
    assert "before these images" in third.json["headline"]
    assert ["No image is new" in str(run.json["warnings"]) for run in (second, third)] == [False, True]


def test_thumbnails_can_be_left_out(cli, detector, served):
    for flags, shown in (([], True), (["--no-thumbnails"], False)):
        figures = cli("fare", "verify", detector, served, "--json", *flags).json["figures"]
        assert any("suspicious" in figure["title"] for figure in figures) == shown


def test_mistakes_are_explained(cli, detector, served):
    for words, message in [
        (["enroll", served], "--out"),
        (["enroll", served, "--out", "few"], "raise alpha to 0.091"),
        (["enroll", served, "--out", "few", "--steps", 5], "networks"),
        (["verify", served, detector], "holds no detector"),
        (["verify", detector, detector], "found no images"),
        (["verify", detector, served, "--alpha", 0.001], "999 calibration images"),
        (["verify", detector, served, "--resume", detector], "holds no history"),
    ]:
        run = cli("fare", *words)
        assert run.status == 2
        assert message in run.err


@pytest.mark.slow
def test_a_network_enrols_and_verifies(cli, served):
    flags = ["--scorer", "network-small", "--steps", 2, "--alpha", 0.1]
    assert cli("fare", "enroll", served, "--out", "net", *flags).status == 0
    write_images(SWAPPED, served / "later")
    assert cli("fare", "verify", "net", served, "--json").value("judged_images") == 20


@pytest.mark.slow
def test_the_default_scorer_never_loads_torch():
    code = "import sys; from seatrial.cli import main; sys.exit(main(['demo', 'fare']) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def near_copies(images, times):
    """One level more in one pixel, as a second run of one seed may give."""
    copies = np.repeat(images, times, axis=0)
    for place, copy in enumerate(copies):
        copy.flat[place % times] ^= 1
    return copies


def test_near_copies_are_one_draw_also_over_several_looks(cli, detector, served):
    assert cli("fare", "verify", detector, served, "--out", "watch").status == 0
    for look, part in enumerate(np.split(near_copies(SWAPPED[:1], 30), 2)):
        write_images(part, served / f"look-{look}")
        words = ["--resume", "watch", "--out", "watch", "--json", "--require", "p_value>0.01"]
        run = cli("fare", "verify", detector, served, *words)
    # One odd picture proves no swap, and thirty rejected images allow no pass.
    assert (run.status, run.value("p_value") > 0.01, run.value("least_swapped_share")) == (1, True, 0)
    assert "only if near copies count" in run.json["headline"]
    share = run.json["metrics"]["rejected_share"]
    assert (share["n"], share["value"] >= 30 / 70, share["low"] < 0.1) == (41, True, True)


def test_a_swap_that_keeps_the_prompts_and_seeds_does_not_pass(cli, detector, served):
    assert cli("fare", "verify", detector, served, "--out", "watch").status == 0
    write_images(make_generated_images(40, 1, side=32, bits=6), served)
    assert cli("fare", "verify", detector, served, "--resume", "watch", "--require", "p_value>0.01").status == 1


@pytest.mark.filterwarnings("ignore:With .* calibration images")
def test_near_copies_do_not_lower_the_threshold():
    found = Detector().fit(near_copies(make_generated_images(140, 0, side=32), 3))
    assert found.roles_.count("near copy") >= 280
    audit = found.verify(make_generated_images(300, 5, side=32))
    assert (audit.rejected_share.value <= found.false_alarm_rate_.high, audit.alarm_after) == (True, None)


def test_one_rejected_image_served_again_and_again_does_not_pass(cli, detector, served):
    write_images(SWAPPED[[0] * 30], served / "placeholder")
    run = cli("fare", "verify", detector, served, "--json", "--require", "p_value>0.01")
    assert (run.status, run.json["metrics"]["rejected_share"]["high"] > 30 / 70) == (1, True)
    assert "again and again" in run.json["headline"]


def test_a_stream_too_short_to_show_a_swap_does_not_pass(cli, detector, tmp_path):
    write_images(SWAPPED[:1], tmp_path / "one")
    run = cli("fare", "verify", detector, "one", "--json", "--require", "p_value>0.01")
    assert (run.status, run.value("p_value"), run.value("rejected_share")) == (1, None, 1)


def test_a_detector_that_knows_no_files_cannot_say_that_none_changed(cli, detector, tmp_path):
    write_detector(read_detector(detector) | {"deliveries": []}, tmp_path / "bare")
    recompress(HONEST, tmp_path / "served")
    run = cli("fare", "verify", "bare", "served", "--json", "--require", "changed_share<=0")
    assert (run.status, run.value("changed_share")) == (1, None)


def test_python_gives_the_commands_answer_on_a_folder(cli, detector, tmp_path):
    recompress(HONEST, tmp_path / "served")
    result = Detector.from_state(read_detector(detector)).verify(ImageFolder("served")).report()
    stored = cli("fare", "verify", detector, "served", "--json").json
    assert (result.headline, result.warnings) == (stored["headline"], stored["warnings"])


@pytest.mark.filterwarnings("ignore:With .* calibration images")
def test_an_enrolment_and_an_audit_show_their_reports(displayed):
    fitted = Detector(alpha=0.05).fit([*make_generated_images(100, side=32), None])
    enrolment = displayed(fitted)
    assert enrolment.metrics["false_alarm_rate"].value == 2 / 41
    assert enrolment.tables["images"].rows[100][:2] == ["100", "unreadable"]
    assert displayed(Detector.from_state(fitted.to_state())).metrics["calibration_images"].value == 40
    audit = displayed(fitted.verify([Image.fromarray(image) for image in SWAPPED]))
    assert audit.metrics["rejected_share"].value == (fitted.predict(SWAPPED) == -1).mean() > 0.5
    assert (audit.metrics["p_value"].value < 0.05, audit.metrics["changed_share"].value) == (True, None)
    assert fitted.verify(HONEST[:3]).report().metrics["p_value"].value is None
    assert "no images" in fitted.verify([]).report().headline


def test_an_image_in_a_rare_format_is_unjudged_and_no_stray(cli, detector, served):
    Image.fromarray(SWAPPED[0]).save(served / "swapped.ppm")
    assert cli("fare", "verify", detector, served, "--json").value("unjudged_share") == 1 / 41


def test_a_quiet_stream_of_jpegs_passes_only_by_a_flag_and_an_alarm_stands(cli, tmp_path):
    recompress(make_generated_images(200, 0, side=32), tmp_path / "own")
    recompress(HONEST, tmp_path / "quiet")
    enrolment = cli("fare", "enroll", "own", "--out", "detector", "--json", "--require", "sensitivity>=0.01")
    assert (enrolment.status, "lossy compression" in enrolment.json["headline"]) == (1, True)
    for rule in ("p_value>0.01", "rejected_share<=0.5"):
        run = cli("fare", "verify", "detector", "quiet", "--json", "--require", rule)
        assert (run.status, "--allow-lossy" in run.json["remedy"]) == (1, True)
    run = cli("fare", "verify", "detector", "quiet", "--json", "--require", "p_value>0.01", "--allow-lossy")
    assert (run.status, "only because of --allow-lossy" in run.json["warnings"][-1]) == (0, True)
    recompress([ALTER["noise"](image, 12, seed) for seed, image in enumerate(HONEST)], tmp_path / "noisy")
    assert cli("fare", "verify", "detector", "noisy", "--json").value("p_value") < 0.01
