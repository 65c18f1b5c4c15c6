import json
import runpy
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from seatrial.cli import main

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        assert self.out, self.err
        return json.loads(self.out, parse_constant=refuse)

    def value(self, metric):
        return self.json["metrics"][metric]["value"]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run `seatrial` in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def prepared_example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example") / "tabular-model"
    leftovers = shutil.ignore_patterns("build", ".seatrial-cache", "seatrial-report")
    shutil.copytree(ROOT / "examples" / "tabular-model", folder, ignore=leftovers)
    runpy.run_path(str(folder / "prepare.py"), run_name="__main__")
    return folder


@pytest.fixture
def example(prepared_example, tmp_path):
    """The working folder, holding a copy of the tabular example with its `build/` made."""
    shutil.copytree(prepared_example, tmp_path, dirs_exist_ok=True)
    return tmp_path
