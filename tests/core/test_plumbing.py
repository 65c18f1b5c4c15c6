import json
import os
import subprocess
import sys

import numpy as np
import pytest
from pydantic import ValidationError

from seatrial import InputError
from seatrial.core.arrays import as_matrix
from seatrial.core.estimate import Estimate
from seatrial.core.figures import MAX_POINTS, Figure, Series
from seatrial.core.files import remove_abandoned, replacing
from seatrial.core.parallel import parallel_map, thread_map
from seatrial.core.progress import listening
from seatrial.core.result import Metric, Result, Table


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "result.json"
    target.write_text("old")

    def write_half():
        with replacing(target) as partial:
            partial.write_text("ne")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("result.json", "old")]


def test_a_folder_replaces_a_folder(tmp_path):
    for content in ("first", "second"):
        with replacing(tmp_path / "model") as partial:
            partial.mkdir()
            (partial / content).touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "second"]


def test_only_the_leftovers_of_dead_processes_are_swept(tmp_path):
    dead = subprocess.Popen([sys.executable, "-S", "-c", ""])
    dead.wait()
    kept = {f".partial-{os.getpid()}-0123abcd-x", ".partial-notes"}
    for name in (*kept, f".partial-{dead.pid}-0123abcd-x"):
        (tmp_path / name).touch()
    remove_abandoned(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == kept


@pytest.mark.parametrize("jobs", [1, 3])
def test_maps_keep_their_order_and_report_progress(jobs):
    seen = []
    with listening(lambda *step: seen.append(step)):
        assert parallel_map(abs, range(-5, 0), jobs=jobs, label="work") == [5, 4, 3, 2, 1]
    assert seen[-1] == ("work", 5, 5)
    assert thread_map(abs, range(-5, 0), jobs=jobs) == [5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([[1, 2], [3]], "one length"),
        ([], "empty"),
        ([[1, np.nan]], "row 0, column 1"),
        ([1j], "real"),
        ([[[1]]], "shape"),
    ],
)
def test_a_bad_matrix_is_explained(values, cause):
    with pytest.raises(InputError, match=cause):
        as_matrix(values, "points")


def test_a_result_is_strict_json_and_opens_as_it_was():
    result = Result(
        headline="Half a pair \udcff",
        metrics={"lost": Metric.of(np.nan), "open": Metric.of(Estimate(np.float32(1), 0, np.inf, n=np.int64(3)))},
        tables={"cells": Table.of(value=np.array([np.inf, 1.5]), kept=np.array([True, False]))},
        figures=[Figure(kind="line", title="t", series=[Series.of("s", np.arange(2), np.array([np.nan, 1]))])],
    )
    stored = json.loads(result.model_dump_json(), parse_constant=pytest.fail)
    assert stored["metrics"]["lost"]["reason"] == "the value is nan"
    assert stored["tables"]["cells"]["rows"] == [[None, True], [1.5, False]]
    assert Result.model_validate(stored).model_dump() == result.model_dump()
    assert result.metrics["open"].estimate().high == np.inf


def test_an_undefined_metric_needs_a_reason():
    with pytest.raises(ValidationError, match="needs a reason"):
        Metric(value=None)


def test_a_long_series_is_thinned_but_keeps_its_ends():
    series = Series.of("", np.arange(10**5), np.arange(10**5), low=np.arange(10**5), high=np.arange(10**5))
    assert (len(series.y), len(series.low), series.x[0], series.x[-1]) == (MAX_POINTS, MAX_POINTS, 0, 10**5 - 1)
