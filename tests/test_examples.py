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

EXAMPLES = Path(__file__).parent.parent / "examples"


def assert_gated_and_passed(run):
    assert run.status == 0, run.err
    assert {check["status"] for check in run.json["checks"]} <= {"passed", "uncertain"}
    assert all(check["result"]["figures"] for check in run.json["checks"])


def test_the_tabular_release_passes_on_the_base_install(cli, example):
    assert_gated_and_passed(cli("check", "suite.toml", "--json"))
    assert not any(check.entry.extra for check in read_suite(example / "suite.toml", {}).checks)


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


def test_the_workflows_scripts_gate_and_then_compare_with_their_last_run(example):
    (example / "seatrial.toml").write_text(
        '[[check]]\ncommand = "metrics"\nfile = "build/scores.csv"\nregress = { accuracy = 0.02 }'
    )
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["seatrial"]["steps"]
    script = "\n".join(step["run"] for step in steps if "name" in step)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    for _ in range(2):
        environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summaries"}
        subprocess.run(["bash", "-ec", script], cwd=example, env=environment, check=True)
    assert re.findall(r"\| \S+ (uncertain|passed) \|", (example / "summaries").read_text()) == ["uncertain", "passed"]
