import errno
import os
from pathlib import Path

import pytest

import seatrial
from seatrial.suite.out_folder import claimed

OUT = Path("seatrial-report")
REPORTS = {"report.html", "results.json", "summary.md", "junit.xml"}
LONE = ("probe", "run", "--out", "lone")


def names(folder):
    return {path.name for path in folder.glob("[!.]*")}


@pytest.fixture
def full_disk(monkeypatch):
    """From when it is called, no page fits."""
    write_text = Path.write_text

    def refuse(path, *given, **named):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_text(path, *given, **named)

    return lambda: monkeypatch.setattr(Path, "write_text", refuse)


def test_a_mistake_sets_the_last_result_aside_until_a_run_is_whole(cli, suite):
    suite(only="value = 7")
    for mistake in (["typo.toml"], ["--basline", "old"], ["--set", "only"], ["--set", "only.valeu=1"]):
        assert cli("check").status == 0
        assert names(OUT) == REPORTS | {"checks"}
        assert cli("check", *mistake).status == cli("check", *mistake).status == 2
        assert names(OUT) == {"results.previous.json", "checks"}
    assert "results.previous.json" in cli("check", "--out", "new", "--baseline", OUT).err
    assert cli("check", "--set", "only.fate=refuse").status == 2
    assert not seatrial.load(OUT)
    assert seatrial.load(OUT / "results.previous.json")["only"].result.metrics["score"].value == 7
    assert (OUT / "checks.previous" / "only" / "number.txt").read_text() == "7.0"
    assert cli("chek", "--out", OUT).status == 2
    assert {"results.previous.json", "results.incomplete.json"} == {path.name for path in OUT.glob("results*")}


def test_a_lone_command_leaves_no_suites_verdict_standing_in_its_folder(cli, suite):
    suite(only='require = { score = "> 0" }')
    assert (cli("check").status, cli("probe", "run", "--require", "score > 5", "--out", OUT).status) == (0, 1)
    cli("report", OUT)
    assert (names(OUT) & REPORTS, "misses" in (OUT / "report.html").read_text()) == ({"report.html"}, True)


@pytest.mark.parametrize("mistake", [["--valeu", 1], ["--require", "scor > 1"], ["--fate", "refuse"]])
def test_a_lone_commands_mistake_does_so_too(cli, mistake):
    cli(*LONE, "--value", 7)
    assert cli(*LONE, *mistake).status == 2
    assert names(Path("lone")) == {"result.previous.json", "number.txt"}
    assert (cli(*LONE).status, names(Path("lone"))) == (0, {"result.json", "report.html", "number.txt"})


def test_a_folder_serves_one_run_at_a_time(cli, suite):
    suite(only="")
    cli("check")
    with claimed(OUT):
        for words in (["check"], ["check", "typo.toml"], ["probe", "run", "--out", OUT], ["report", OUT]):
            assert cli(*words).status == 2
        assert "another run is writing" in cli("check").err
    assert names(OUT) == REPORTS | {"checks"}


def test_a_full_disk_is_named_and_the_earlier_result_survives(cli, suite, full_disk):
    suite(only="value = 7")
    cli("check")
    cli(*LONE, "--value", 7)
    full_disk()
    for run in (cli("check", "--set", "only.value=8"), cli(*LONE, "--value", 8)):
        assert (run.status, "report.html could not be written: No space" in run.err, "Traceback" in run.err) == (
            2,
            True,
            False,
        )
    assert not REPORTS & names(OUT)
    assert seatrial.load(OUT / "results.previous.json")["only"].result.metrics["score"].value == 7
    assert (OUT / "checks.previous" / "only" / "number.txt").read_text() == "7.0"
    assert seatrial.load("lone/result.previous.json").metrics["score"].value == 7
    assert Path("lone/number.txt").read_text() == "7.0"


@pytest.mark.parametrize(
    "flags", [["--require", "score > 5"], ["--reach", 1, "--require", "score > 0.5", "--no-strict"]]
)
def test_a_lone_commands_verdict_is_stored_and_drawn_again(cli, flags):
    status = cli(*LONE, *flags).status
    page = Path("lone/report.html").read_text()
    assert cli("report", "lone").status == 0
    assert Path("lone/report.html").read_text() == page
    assert ("misses" if status else "--no-strict") in page
    assert seatrial.load("lone").verdict.exit_status == status


def test_what_an_error_found_stays_in_the_checks_own_file(cli, tmp_path):
    Path("points.csv").write_text("x,y\n1,2\n3,4\n5,6\nada@example.org,8\n")
    Path("seatrial.toml").write_text('[[check]]\nid = "q"\ncommand = "chamfer"\na = "points.csv"\nb = "points.csv"')
    run = cli("check")
    assert (run.status, "ada@" in run.out, "ada@" in (OUT / "checks" / "q.error.txt").read_text()) == (2, True, True)
    assert [name for name in REPORTS if "ada@" in (OUT / name).read_text()] == []
    assert all("q.error.txt" in (OUT / name).read_text() for name in REPORTS)
