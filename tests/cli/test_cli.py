import json
import subprocess
import sys
from pathlib import Path

import pytest

import seatrial
from seatrial.cli import VERBS
from seatrial.commands import registry


def modules_after(*words):
    code = "import sys, seatrial.cli; seatrial.cli.main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_no_library():
    assert not modules_after("--help") & {"numpy", "pydantic", "cyclopts", "rich"}


def test_no_commands_options_import_numpy():
    loaded = modules_after("schema")
    assert {entry.path.partition(":")[0] for entry in registry.BUILT_IN} <= loaded
    assert not loaded & {"numpy", "torch", "matplotlib"}


@pytest.mark.parametrize("name", [*VERBS, *(entry.name for entry in registry.BUILT_IN)])
def test_every_command_is_listed_and_has_help(cli, name):
    assert name in cli("--help").out
    run = cli(*name.split(), "--help")
    assert (run.status, f"seatrial {name}" in run.out) == (0, True)


@pytest.mark.parametrize("entry", registry.BUILT_IN, ids=lambda entry: entry.name)
def test_every_command_keeps_the_contract(entry):
    command = entry.load()
    command.options.model_rebuild()
    fields = command.options.model_fields
    assert [name for name, field in fields.items() if not field.description] == []
    assert not fields.keys() & {"require", "regress", "strict", "json", "quiet", "id", "name", "command", "timeout"}
    assert set(command.comparable_on) <= fields.keys()
    method = entry.name.split()[0]
    assert any(other.load().demo for other in registry.BUILT_IN if other.name.split()[0] == method)


def test_version(cli):
    assert cli("--version").out == f"seatrial {seatrial.__version__}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["chek"], 'Did you mean "check"'),
        (["check"], "seatrial init"),
        (["demo", "metrix"], 'Did you mean "metrics"'),
        (["metrics"], "FILE"),
        (["metrics", "score.json"], 'Did you mean "scores.json"'),
        (["metrics", "."], "is a folder"),
        (["metrics", "scores.json", "--colum", "a"], "--column"),
        (["metrics", "scores.json", "--jobs", "0"], "--jobs: input should be greater"),
        (["metrics", "scores.json", "--require", "accuracy"], "Quote it"),
        (["metrics", "scores.json", "--out", "scores.json"], "cannot create this folder"),
        (["foam", "--text", "scores.json", "--learning-rate", "99"], "error: --learning-rate: input should be less"),
        (["report", "scores.json"], "not a result of seatrial"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(cli, words, message):
    Path("scores.json").write_text('{"accuracy": 0.9}')
    run = cli(*words)
    assert (run.status, run.out) == (2, "")
    assert run.err.startswith("error: ")
    assert message in run.err


def test_a_fault_of_ours_is_status_3(cli, monkeypatch):
    Path("scores.json").write_text('{"accuracy": 0.9}')
    monkeypatch.setattr("seatrial.io.scores.read.read_summary", lambda *_: 1 / 0)
    run = cli("metrics", "scores.json")
    assert (run.status, "ZeroDivisionError" in run.err) == (3, True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda _: None)
    with pytest.raises(seatrial.InputError, match=r'pip install "\.\[torch\]"'):
        registry.Entry("train", "", "", extra="torch").require_extra()


def test_thresholds_alone_set_the_status(cli):
    Path("scores.json").write_text('{"accuracy": 0.5}')
    assert cli("metrics", "scores.json", "--quiet").out == ""
    statuses = [
        cli("metrics", "scores.json", *flags).status
        for flags in ([], ["--require", "accuracy>=0.5"], ["--require", "accuracy > 5e-1"])
    ]
    assert statuses == [0, 0, 1]


def test_out_holds_the_result_its_tables_and_a_report_that_can_be_drawn_again(cli):
    run = cli("demo", "metrics", "--out", "out", "--json")
    assert json.loads(Path("out/result.json").read_text()) == run.json
    assert Path("out/worst_items.csv").read_text().startswith("metric,item,score")
    assert len(run.json["provenance"]["inputs"]["file"]["sha256"]) == 64
    drawn = Path("out/report.html").read_text()
    Path("out/report.html").unlink()
    assert cli("report", "out").status == 0
    assert Path("out/report.html").read_text() == drawn


def test_an_output_never_overwrites_an_input(cli):
    Path("worst_items.csv").write_text("accuracy\n1\n0\n")
    assert cli("metrics", "worst_items.csv", "--out", ".").status == 2
    assert Path("worst_items.csv").read_text() == "accuracy\n1\n0\n"


def test_a_result_of_a_later_release_asks_for_an_upgrade(tmp_path):
    (tmp_path / "result.json").write_text('{"format": "seatrial.result/2"}')
    with pytest.raises(seatrial.InputError, match="Upgrade"):
        seatrial.load(tmp_path)


def test_the_starting_suite_runs_and_is_never_overwritten(cli):
    assert cli("init").status == 0
    Path("scores.csv").write_text("id,accuracy\n" + "".join(f"{item},1\n" for item in range(50)))
    assert cli("check").status == 0
    assert cli("init").status == 2


def test_a_users_file_with_a_tables_name_is_kept_and_our_own_is_replaced(cli):
    Path("scores.csv").write_text("accuracy\n1\n0\n")
    Path("worst_items.csv").write_text("mine")
    assert "renamed to worst_items.kept1.csv" in cli("metrics", "scores.csv", "--out", ".").err
    assert cli("metrics", "absent.csv", "--out", ".").status == 2
    assert cli("metrics", "scores.csv", "--out", ".").err == ""
    assert {path.name: path.read_text() for path in Path().glob("*.kept*")} == {"worst_items.kept1.csv": "mine"}


def test_neither_a_redrawn_report_nor_a_demo_overwrites_a_users_file(cli):
    assert [cli("demo", "metrics", "--out", "out").status for _ in range(2)] == [0, 0]
    mine = [Path("out/report.html"), Path("inputs/wine-scores.csv")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert cli("report", "out").status == cli("demo", "metrics", "--out", ".").status == 2
    assert [path.read_text() for path in mine] == ["mine", "mine"]
