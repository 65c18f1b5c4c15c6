"""The cache never serves a result that other code made."""

import pickle
import shutil
from pathlib import Path

import pytest

import seatrial
from seatrial.suite.loaded_code import _may_read


class Imports:
    """Unpickles as `rules.value()`."""

    def __reduce__(self):
        return eval, ("__import__('rules').value()",)


def run(suite_file, **settings):
    check = seatrial.check(suite_file, out=suite_file.parent / "out", **settings)["only"]
    assert check.result, check.error
    return check.cached, check.result.metrics["score"].value


@pytest.fixture
def project(suite, tmp_path):
    (tmp_path / "own.py").write_text("import rules\ndef value():\n    return rules.value()\n")
    (tmp_path / "rules.py").write_text("def value():\n    return 1\n")
    return suite(only='function = "python:own.py:value"')


def test_a_module_that_a_users_function_imports_counts(project, tmp_path):
    assert [run(project), run(project)] == [(False, 1), (True, 1)]
    (tmp_path / "rules.py").write_text("def value():\n    return 3\n")
    assert [run(project), run(project)] == [(False, 3), (True, 3)]


@pytest.mark.parametrize(
    "source",
    ["open(name)", "pq.ParquetFile('w.parquet')", "os.environ[name]", "load(f'{folder}/w')", "max(glob(each))"],
)
def test_code_that_may_read_a_file_or_the_environment_is_recognised(source):
    assert _may_read(compile(f"def value():\n    return {source}", "own.py", "exec"))
    assert not _may_read(compile("def value(reply):\n    return 'I cannot.' in reply.split('.')", "own.py", "exec"))


def test_a_function_that_reads_a_file_is_not_cached(project, tmp_path):
    (tmp_path / "rules.py").write_text("def value():\n    return int(open('weights').read())\n")
    for value in (1, 2):
        (tmp_path / "weights").write_text(str(value))
        assert run(project) == (False, value)


def test_a_copy_of_the_project_is_not_served_the_originals_result(project, tmp_path_factory):
    assert run(project) == (False, 1)
    copy = Path(shutil.copytree(project.parent, tmp_path_factory.mktemp("other") / "copy"))
    (copy / "rules.py").write_text("def value():\n    return 3\n")
    assert run(copy / project.name) == (False, 3)


@pytest.mark.parametrize("folder", ["source", "site-packages"])
def test_a_module_that_a_pickle_imports_counts_even_if_reinstalled_under_one_version(
    suite, tmp_path, monkeypatch, folder
):
    (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path / folder)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Imports()))
    path, found = suite(only='pickled = "model.pkl"'), []
    for value in (1, 22):
        (tmp_path / folder / "rules.py").write_text(f"def value():\n    return {value}\n")
        found.append(run(path))
    assert [*found, run(path)] == [(False, 1), (False, 22), (True, 22)]
