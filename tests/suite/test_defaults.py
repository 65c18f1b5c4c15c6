"""A default reaches only the checks that have a use for it, so a command's new options break no suite."""

from pathlib import Path

import pytest

from seatrial import InputError
from seatrial.commands import registry
from seatrial.suite.file import read_suite


def taken(defaults, check, **overrides):
    Path("t.csv").write_text("accuracy,y,p\n1,0,0.2\n0,1,0.7\n")
    for name in ("m.skops", "m.json", "t.txt"):
        Path(name).touch()
    Path("s.toml").write_text(f"[defaults]\n{defaults}\n[[check]]\n{check}".replace("; ", "\n"))
    return set(read_suite(Path("s.toml"), overrides).checks[0].values)


@pytest.mark.parametrize(
    ("defaults", "check", "expected"),
    [
        ('model = "m.skops"; group = "sex"; task = "regression"', 'command = "metrics"; file = "t.csv"', "file"),
        ('model = "m.skops"; label = "y"', 'command = "metrics"; file = "t.csv"', "file model label"),
        ('model = "m.skops"; label = "y"', 'command = "metrics"; file = "t.csv"; score = "p"', "file label score"),
        ('device = "cuda"', 'command = "procrustes"; x = "t.csv"; y = "t.csv"', "x y"),
        ('device = "cuda"; tolerance = 0.1', 'command = "chamfer"; a = "t.csv"; b = "t.csv"', "a b"),
        (
            "tolerance = 0.1; eps = 0.1",
            'command = "chamfer"; a = "t.csv"; b = "t.csv"; drift = true',
            "a b drift tolerance",
        ),
        ('data = "t.csv"', 'command = "faults measure"; model = "a/b"; text = "t.txt"', "model text"),
        ('model = "a/b"; revision = "7"', 'command = "faults measure"; text = "t.txt"', "model revision text"),
        ('classes = ["a", "b"]', 'command = "shap"; data = "t.csv"; model = "m.skops"', "data model"),
        ('classes = ["a", "b"]', 'command = "shap"; data = "t.csv"; model = "m.json"', "data model classes"),
    ],
)
def test_a_default_for_another_use_of_the_command_is_left_out(cli, defaults, check, expected):
    assert taken(defaults, check) == set(expected.split())


def test_an_endpoints_revision_does_not_reach_local_weights():
    defaults = {"revision": "7", "base_url": "http://127.0.0.1:9/v1"}
    commands = (registry.find(name).load() for name in ("fail-closed measure", "knowing measure"))
    assert [each.options.unfit_defaults({}, defaults) for each in commands] == [{"revision"}, set()]


def test_setting_a_model_that_no_check_would_take_is_refused(cli):
    with pytest.raises(InputError, match="changes nothing"):
        taken("", 'command = "metrics"; file = "t.csv"', model="m.skops")
