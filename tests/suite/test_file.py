import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from seatrial import InputError
from seatrial.suite.file import read_suite


@pytest.mark.parametrize(
    ("head", "keys", "message"),
    [
        ("", "valeu = 2", 'unknown key "valeu". Did you mean "value"'),
        ("", "requires = {}", 'Did you mean "require"'),
        ("", 'value = "many"', "value: input should be a valid number"),
        ("", "value = nan", "finite"),
        ("", 'out = "x"', "Give --out"),
        ("", 'require = { scor = ">= 1" }', 'unknown metric "scor". Did you mean "score"'),
        ("", "regress = { scor = 0.1 }", 'Did you mean "score"'),
        ("", "require = { score = 0.9 }", "expected a comparison"),
        ("", "require = { score = [] }", "expected a comparison"),
        ("", "require = { score = {} }", "expected a comparison"),
        ("", 'require = { score = ">= nan" }', "expected a comparison"),
        ("", "regress = { score = -1 }", "how much worse"),
        ("", "timeout = 0", "timeout: input should be greater than 0"),
        ("", 'source = "seatrail.toml"', 'no such file.*\n.*Did you mean ".*seatrial.toml"'),
        ("", 'model = "./absent"', "no such file"),
        ("", 'source = "@later/number"', 'no earlier check has the id "later"'),
        ("", 'source = "@first/numbr"', 'Did you mean "number"'),
        ("[defaults]\nsorce = 1", "", r'\[defaults\]: no check has an option "sorce". Did you mean "source"'),
        ("version = 2", "", "Upgrade seatrial"),
        ("[default]", "", 'Did you mean "defaults"'),
        ("name = unquoted", "", "not valid TOML.*line 1"),
        ('[[check]]\ncommand = "metric"', "", 'Did you mean "metrics"'),
        ('[[check]]\ncommand = "probe"', "", "Choose one: probe run"),
        ('[[check]]\ncommand = "metrics"', "", "file is required"),
        ('[[check]]\ncommand = "probe run"\nname = "First"', "", "an earlier check has this id"),
        ('[[check]]\ncommand = "probe run"\nid = "../up"', "", "id: string should match"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(suite, head, keys, message):
    with pytest.raises(InputError, match=message):
        read_suite(suite(head, first="", second=keys, later=""), {})


def test_every_mistake_is_found_before_any_check_runs(cli, suite, tmp_path):
    suite(first='fate = "hang"', second="valeu = 1", third='require = { scor = "> 0" }')
    run = cli("check")
    assert (run.status, "2 mistakes" in run.err, (tmp_path / "hanging").exists()) == (2, True, False)


def test_an_empty_suite_never_passes(cli, suite):
    suite('name = "nothing"')
    assert cli("check").status == 2


def test_a_metric_that_a_file_names_is_validated_in_advance_too(suite, tmp_path):
    (tmp_path / "scores.json").write_text('{"task": {"accuracy": 1}}')
    head = '[[check]]\ncommand = "metrics"\nfile = "scores.json"\nrequire = { task.%s = "> 0" }'
    assert read_suite(suite(head % "accuracy"), {}).checks[0].thresholds[0].metric == "task.accuracy"
    with pytest.raises(InputError, match=r'Did you mean "task\.accuracy"'):
        read_suite(suite(head % "acuracy"), {})


def test_a_checks_own_value_beats_set_which_beats_the_defaults(suite):
    path = suite("[defaults]\nvalue = 2\nscale = 3\ntimeout = 9", plain='tags = "one"', own="value = 5\ntimeout = 1")
    plain, own = read_suite(path, {"value": "4", "own.scale": "7", "own.revision": "1.10"}).checks
    assert (plain.options().value, plain.options().scale, plain.options().tags, plain.timeout) == (4, 3, ["one"], 9)
    assert (own.options().value, own.options().scale, own.options().revision, own.timeout) == (5, 7, "1.10", 1)


@pytest.mark.parametrize(
    ("key", "message"), [("value", "changes nothing"), ("valeu", "Did you mean"), ("frist.value", "Did you mean")]
)
def test_a_set_that_would_change_nothing_is_refused(suite, key, message):
    with pytest.raises(InputError, match=message):
        read_suite(suite(first="value = 2"), {key: "3"})


def test_paths_are_relative_to_where_they_were_written(suite, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    for folder in (tmp_path, Path.cwd()):
        (folder / "data").touch()
    path = suite('[defaults]\nsource = "data"\nmodel = "owner/name"', first="")
    assert read_suite(path, {}).checks[0].options().source == tmp_path / "data"
    assert read_suite(path, {}).checks[0].options().model == "owner/name"
    assert read_suite(path, {"source": "data"}).checks[0].options().source == Path.cwd() / "data"


def test_a_suite_saved_on_windows_reads(tmp_path):
    text = '[[check]]\r\nname = "Qualité du modèle"\r\ncommand = "probe run"\r\n'
    (tmp_path / "suite.toml").write_bytes(text.encode("utf-8-sig"))
    assert read_suite(tmp_path / "suite.toml", {}).checks[0].id == "qualite-du-modele"


def test_the_schema_accepts_the_example_and_refuses_a_misspelt_key(cli, example):
    schema, document = json.loads(cli("schema").out), tomllib.loads((example / "suite.toml").read_text())
    jsonschema.validate(document, schema)
    document["check"][0]["fiel"] = "x"
    with pytest.raises(jsonschema.ValidationError, match="fiel"):
        jsonschema.validate(document, schema)
