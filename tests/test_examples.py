import os
import re
import runpy
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml

from seatrial.commands import registry
from seatrial.suite.file import read_suite
from seatrial.suite.out_folder import SUITE_REPORTS

EXAMPLES = Path(__file__).parent.parent / "examples"


def assert_gated_and_passed(run):
    assert run.status == 0, run.err
    assert {check["status"] for check in run.json["checks"]} == {"passed"}
    assert all(check["result"]["figures"] for check in run.json["checks"])


@pytest.mark.slow
def test_the_tabular_release_passes_on_the_base_install(cli, example):
    assert_gated_and_passed(cli("check", "suite.toml", "--json"))
    assert not any(check.entry.extra for check in read_suite(example / "suite.toml", {}).checks)


@pytest.mark.slow
def test_the_notebook_runs_and_was_saved_with_its_output(tmp_path):
    import nbclient
    import nbformat

    def kinds(notebook):
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        return [[sorted(output["data"]) for output in cell.outputs if "data" in output] for cell in cells]

    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    saved = kinds(notebook)
    assert sum(map(bool, saved)) >= 6
    assert kinds(nbclient.execute(notebook, cwd=tmp_path)) == saved


def test_every_method_has_a_check_in_one_of_the_releases():
    suites = [tomllib.loads(path.read_text()) for path in EXAMPLES.glob("*/suite.toml")]
    used = {check["command"].split()[0] for suite in suites for check in suite["check"]}
    assert used == {entry.name.split()[0] for entry in registry.BUILT_IN}


@pytest.mark.slow
def test_the_assistant_release_passes(cli, tmp_path):
    for path in (EXAMPLES / "assistant").glob("*.*"):
        if path.is_file():
            shutil.copy(path, tmp_path)
    runpy.run_path("prepare.py", run_name="__main__")
    assert_gated_and_passed(cli("check", "suite.toml", "--json"))


@pytest.mark.slow
def test_the_workflow_fails_without_its_baseline_never_makes_one_and_uploads_only_the_reports(cli, example):
    (example / "seatrial.toml").write_text(
        '[[check]]\ncommand = "metrics"\nfile = "build/scores.csv"\nregress = { accuracy = 0.02 }'
    )
    workflow = (EXAMPLES / "github-actions.yml").read_text()
    steps = yaml.safe_load(workflow)["jobs"]["seatrial"]["steps"]
    script = "\n".join(step["run"] for step in steps if "name" in step)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

    def run():
        environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary"}
        return subprocess.run(["bash", "-ec", script], cwd=example, env=environment).returncode

    assert (run(), (example / "last-release").exists()) == (2, False)
    assert cli(*re.search(r"seatrial (check .* --first-release .*) &&", workflow)[1].split()).status == 0
    shutil.rmtree(example / "last-release" / "checks")
    assert (run(), "Passed" in (example / "summary").read_text()) == (0, True)
    uploaded = [name for step in steps for name in step.get("with", {}).get("path", "").split()]
    assert sorted(uploaded) == sorted(f"seatrial-report/{name}" for name in SUITE_REPORTS)
