import runpy
import shutil
from pathlib import Path

import pytest

from seatrial.commands import registry
from seatrial.suite.file import read_suite

EXAMPLES = Path(__file__).parent.parent / "examples"


def assert_gated_and_passed(run):
    assert run.status == 0, run.err
    assert {check["status"] for check in run.json["checks"]} <= {"passed", "uncertain"}
    assert all(check["result"]["figures"] for check in run.json["checks"])


def test_the_tabular_release_passes_and_uses_every_command_of_the_base_install(cli, example):
    assert_gated_and_passed(cli("check", "suite.toml", "--json"))
    used = {check.entry.name for check in read_suite(example / "suite.toml", {}).checks}
    assert used == {entry.name for entry in registry.BUILT_IN if entry.extra is None}


@pytest.mark.slow
def test_the_assistant_release_passes(cli, tmp_path):
    for name in ("prepare.py", "suite.toml"):
        shutil.copy(EXAMPLES / "assistant" / name, tmp_path)
    runpy.run_path("prepare.py", run_name="__main__")
    assert_gated_and_passed(cli("check", "suite.toml", "--json"))
