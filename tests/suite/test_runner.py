import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import seatrial
from seatrial.commands import registry
from seatrial.suite import cache as cache_module
from seatrial.suite.execute import hash_inputs

OUT = Path("seatrial-report")
REPORTS = {"report.html", "results.json", "summary.md", "junit.xml"}


def each(run, key):
    return {check["id"]: check[key] for check in run.json["checks"]}


def test_a_check_takes_an_earlier_ones_artifact_and_all_four_reports_are_written(cli, suite):
    suite(make="value = 4", use='source = "@make/number"\nrequire = { score = ["> 4", "<= 5"] }')
    run = cli("check", "--json")
    assert (run.status, each(run, "status")) == (0, {"make": "measured", "use": "passed"})
    assert {path.name for path in OUT.glob("[!.]*")} == REPORTS | {"checks"}
    assert json.loads((OUT / "results.json").read_text()) == run.json
    assert seatrial.load(OUT / "checks" / "use").metrics["score"].value == 5


def test_a_check_that_dies_stops_only_those_that_need_it_and_the_highest_status_wins(cli, suite):
    fates = {fate: f'fate = "{fate}"' for fate in ("raise", "refuse", "die", "exit")}
    suite(
        **fates,
        slow='fate = "hang"\ntimeout = 0.5',
        needy='source = "@die/number"',
        miss='require = { nothing = "> 0" }',
        fine="",
    )
    run = cli("check", "--json")
    assert each(run, "exit_status") == {
        "raise": 3,
        "refuse": 2,
        "die": 3,
        "exit": 3,
        "slow": 1,
        "needy": 1,
        "miss": 1,
        "fine": 0,
    }
    assert (run.status, run.json["passed"], each(run, "status")["needy"]) == (3, False, "skipped")
    assert "timeout of 0.5 s" in each(run, "error")["slow"]
    totals = ElementTree.parse(OUT / "junit.xml").getroot().attrib
    assert (totals["tests"], totals["failures"], totals["errors"]) == ("8", "1", "6")
    assert {path.name for path in (OUT / "checks").glob("*/")} == {"miss", "fine"}
    assert len([path for path in Path(".seatrial-cache").iterdir() if path.is_dir()]) == 1


def test_uncertain_fails_everywhere_unless_relaxed_and_then_every_report_says_so(cli, suite):
    suite(near='reach = 0.2\nrequire = { score = ">= 0.9" }')
    run = cli("check")
    assert (run.status, seatrial.load(OUT).passed, seatrial.load(OUT)["near"].status) == (1, False, "failed")
    assert "samples instead of 100 would settle it: raise `rows`" in " ".join(run.out.split())
    assert ElementTree.parse(OUT / "junit.xml").getroot().attrib["failures"] == "1"
    assert all("would settle it" in (OUT / name).read_text() for name in REPORTS)
    run = cli("check", "--no-strict")
    assert (run.status, seatrial.load(OUT).strict, seatrial.load(OUT)["near"].status) == (0, False, "uncertain")
    assert all(
        "--no-strict" in text for text in [run.out, *((OUT / name).read_text() for name in REPORTS - {"results.json"})]
    )


def test_the_cache_follows_content_and_options_but_not_thresholds_or_jobs(cli, suite, tmp_path):
    (tmp_path / "model").mkdir()
    weights = tmp_path / "model" / "weights"
    weights.write_text("1")

    def run(keys="", *flags):
        suite(only=f'source = "model"\n{keys}')
        found = cli("check", "--json", *flags).json["checks"][0]
        return found["cached"], found["result"]["metrics"]["score"]["value"]

    assert run() == (False, 2)
    assert run('require = { score = "> 5" }', "--jobs", 1) == (True, 2)
    assert (OUT / "checks" / "only" / "number.txt").read_text() == "2.0"
    assert run("", "--seed", 1) == (False, 2)
    assert run("", "--no-cache") == (False, 2)
    stamp = weights.stat()
    weights.write_text("7")
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run() == (False, 8)
    for stored in Path(".seatrial-cache").rglob("number.txt"):
        stored.write_text("damaged")
    assert run() == (False, 8)


def test_an_input_that_changes_under_a_check_gives_no_result(cli, suite, tmp_path):
    (tmp_path / "data").write_text("1")
    suite(only='source = "data"\nfate = "touch"')
    assert "An input changed" in each(cli("check", "--json"), "error")["only"]


def test_the_key_holds_what_a_name_alone_does_not(monkeypatch):
    entry = registry.find("probe run")

    def key(**values):
        options = entry.load().options(**values)
        return cache_module.cache_key(entry, options, hash_inputs(options))

    endpoint = {"model": "served", "base_url": "http://127.0.0.1:1/v1"}
    assert key(**endpoint) is None
    assert key(model="owner/unresolved") is None
    assert key(source=Path(os.devnull)) is None
    keys = [key(), key(**endpoint, revision="1"), key(**endpoint, revision="2")]
    for commit in ("abc", "def"):
        monkeypatch.setattr(cache_module, "hub_commit", lambda model, revision, commit=commit: commit)
        keys.append(key(model="owner/name"))
    monkeypatch.setattr(cache_module, "_libraries", lambda: ["numpy 99"])
    keys.append(key())
    assert len(set(keys) - {None}) == 6


def test_only_runs_a_check_and_what_it_needs_and_a_dry_run_touches_nothing(cli, suite, tmp_path):
    suite(make="", other='fate = "raise"', use='source = "@make/number"')
    plan = cli("check", "--only", "use", "--dry-run", "--json")
    assert (each(plan, "needs"), each(plan, "cached")) == ({"make": [], "use": ["make"]}, {"make": False, "use": None})
    assert "Nothing was run" in cli("check", "--dry-run").out
    assert [path.name for path in tmp_path.iterdir()] == ["seatrial.toml"]
    run = cli("check", "--only", "use", "--json")
    assert (run.status, run.json["left_out"]) == (0, ["other"])
    assert 'Did you mean "use"' in cli("check", "--only", "usee").err


def test_a_release_is_gated_against_the_last_one_from_python(suite, tmp_path):
    path = suite("[defaults]\nvalue = 10", only="regress = { score = 1 }")
    assert "--first-release" in seatrial.check(path, out=tmp_path / "old")["only"].gates[0].remedy
    assert not seatrial.check(path, out=tmp_path / "old", strict=False)
    assert seatrial.check(path, out=tmp_path / "old", first_release=True)
    assert "--first-release" in (tmp_path / "old" / "summary.md").read_text()
    with pytest.raises(seatrial.InputError, match="--acknowledge ID"):
        seatrial.check(path, out=tmp_path / "new", baseline=tmp_path / "old", first_release=True)
    worse = seatrial.check(path, out=tmp_path / "new", baseline=tmp_path / "old", overrides={"value": 8})
    assert not worse
    assert (worse.exit_status, worse["only"].changes["score"].difference) == (1, -2)
    assert seatrial.load(tmp_path / "new")["only"].gates == worse["only"].gates
    with pytest.raises(seatrial.InputError, match="would erase"):
        seatrial.check(path, out=tmp_path / "old", baseline=tmp_path / "old")
    assert (tmp_path / "old" / "results.json").exists()


def test_a_check_that_the_suite_has_lost_fails_until_it_is_acknowledged(cli, suite):
    suite(kept="", gone="")
    cli("check", "--out", "old")
    suite(kept="", renamed="regress = { score = 1 }")
    run = cli("check", "--baseline", "old", "--json")
    assert (run.status, each(run, "status")) == (1, {"kept": "measured", "renamed": "failed", "gone": "failed"})
    assert all("--acknowledge gone" in (OUT / name).read_text() for name in REPORTS)
    assert 'Did you mean "gone"' in cli("check", "--baseline", "old", "--acknowledge", "gon").err
    assert cli("check", "--baseline", "old", "--acknowledge", "gone", "--acknowledge", "renamed").status == 0
    assert "acknowledged: gone, renamed" in (OUT / "summary.md").read_text()


@pytest.mark.parametrize("name", ["results.json", "summary.md", "checks/only/notes.txt"])
def test_the_users_own_files_are_never_replaced(cli, suite, tmp_path, name):
    suite(only="")
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    run = cli("check", "--out", ".")
    assert (run.status, "is not seatrial's" in run.err, (tmp_path / name).read_text()) == (2, True, "mine")


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    return (
        subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()[:1] not in "Z"
    )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_stopped_run_keeps_its_finished_checks_and_resumes(cli, suite, tmp_path, ending):
    suite(first="", second='fate = "hang"', third="value = 3")
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    start = "import signal, seatrial.cli as cli; signal.signal(2, signal.default_int_handler); exit(cli.main())"
    runner = subprocess.Popen([sys.executable, "-c", start, "check", "--quiet"])
    wait_until((tmp_path / "hanging").exists)
    runner.send_signal(ending)
    assert runner.wait() == (-9 if ending == signal.SIGKILL else 130)
    wait_until(lambda: not is_running((tmp_path / "hanging").read_text()))
    assert list(tmp_path.rglob(".partial-*")) == []
    if ending != signal.SIGKILL:
        assert [check.status for check in seatrial.load(OUT).checks] == ["measured", "skipped", "skipped"]
        assert not seatrial.load(OUT)

    (tmp_path / "release").touch()
    run = cli("check", "--json")
    assert (run.status, each(run, "cached")) == (0, {"first": True, "second": False, "third": False})


def test_an_adapters_key_follows_the_model_that_it_adapts(tmp_path):
    entry, base, adapter = registry.find("probe run"), tmp_path / "base", tmp_path / "adapter"
    for folder in (base, adapter):
        folder.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    options, keys = entry.load().options(model=str(adapter)), []
    for weights in "121":
        (base / "weights").write_text(weights)
        keys.append(cache_module.cache_key(entry, options, hash_inputs(options)))
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("given", [{"model": "{}"}, {"grader": "model:{}"}], ids=["model", "grader"])
def test_a_key_follows_the_model_below_two_adapters(tmp_path, given):
    base, lower, upper = (tmp_path / name for name in ("base", "lower", "upper"))
    for folder in (base, lower, upper, tmp_path / "other"):
        folder.mkdir()
    for adapter, below in ((lower, base), (upper, lower)):
        (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(below)}))
    (questions := tmp_path / "questions.jsonl").touch()
    values = {"model": str(tmp_path / "other")} | {key: text.format(upper) for key, text in given.items()}
    entry, keys = registry.find("knowing measure"), []
    options = entry.load().options(questions=questions, **values)
    for weights in "121":
        (base / "weights").write_text(weights)
        keys.append(cache_module.cache_key(entry, options, hash_inputs(options)))
    assert keys[0] == keys[2] != keys[1]


def test_a_package_installed_between_two_runs_of_one_process_is_seen(suite, tmp_path, monkeypatch):
    path = suite(only="")
    seatrial.check(path, out=tmp_path / "out")
    about = tmp_path / "site" / "newcomer-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: newcomer\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(about.parent)
    assert not seatrial.check(path, out=tmp_path / "out")["only"].cached


def test_a_single_commands_folder_outlives_a_suite_around_it(cli, suite):
    suite(only="")
    assert cli("probe", "run", "--out", "checks/trained").status == cli("check", "--out", ".").status == 0
    assert Path("checks/trained/number.txt").read_text() == "1.0"
