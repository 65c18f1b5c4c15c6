import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist


@pytest.fixture
def sets(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 200, 4))
    a[17] *= 30
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    return a, b


def test_reports_the_sum_the_mean_and_the_farthest_rows(cli, sets, tmp_path):
    pairs = cdist(*sets)
    run = cli("chamfer", "a.npy", "b.npy", "--json", "--out", "out")
    assert run.value("distance") == pytest.approx(pairs.min(axis=1).sum())
    assert run.value("mean") == pytest.approx(pairs.min(axis=1).mean())
    assert run.value("largest") == pytest.approx(pairs[17].min())
    first = pd.read_csv(tmp_path / "out" / "farthest.csv").iloc[0]
    assert (first.row, first.nearest_row, first.rank_certain) == (17, pairs[17].argmin(), True)
    assert np.load(tmp_path / "out" / "neighbours.npz")["a_to_b_row"].tolist() == pairs.argmin(axis=1).tolist()


@pytest.mark.parametrize("stream", [[], ["--stream"]])
def test_tables_are_matched_by_column_name(cli, sets, tmp_path, stream):
    a, b = (pd.DataFrame(each, columns=list("wxyz")) for each in sets)
    a.assign(label="text").to_csv(tmp_path / "a.csv", index=False)
    b[list("zyxw")].to_parquet(tmp_path / "b.parquet")
    flags = ["--drop", "label", "--metric", "l1", "--symmetric", "--squared", "--top", 3, "--json", *stream]
    run = cli("chamfer", "a.csv", "b.parquet", *flags)
    squares = cdist(*sets, "cityblock") ** 2
    assert run.value("b_to_a") == pytest.approx(squares.min(axis=0).mean())
    assert run.value("mean") == pytest.approx(squares.min(axis=0).mean() + squares.min(axis=1).mean())
    assert "squared l1 distance" in run.json["headline"]
    assert run.json["tables"]["farthest"]["rows"][0][:2] == ["A", 17]


def test_a_memory_limit_without_streaming_is_not_silently_ignored(cli, sets):
    assert "no effect" in cli("chamfer", "a.npy", "b.npy", "--memory-mb", 64, "--json").json["warnings"][0]


@pytest.mark.parametrize("metric", ["l2", "angular"])
def test_a_file_is_zero_from_itself(cli, sets, metric):
    assert cli("chamfer", "a.npy", "a.npy", "--metric", metric, "--json").value("distance") == 0


@pytest.mark.parametrize(
    ("b", "flags", "message"),
    [
        (np.ones((3, 5)), [], "a.npy has 4 dimensions, and b.npy has 5"),
        (np.full((3, 4), np.nan), [], "b.npy, row 0, column 0"),
        (np.empty((0, 4)), [], "b.npy"),
        (np.eye(5, 4), ["--metric", "angular"], "b.npy, row 4: a zero vector"),
        (np.eye(5, 4), ["--metric", "angular", "--stream"], "b.npy, row 4: a zero vector"),
        (np.ones((3, 4)), ["--metric", "cosine"], "angular"),
        (np.ones((3, 4)), ["--eps", "1"], "--eps"),
    ],
)
def test_bad_input_names_the_file_or_flag(cli, sets, tmp_path, b, flags, message):
    np.save(tmp_path / "b.npy", b)
    run = cli("chamfer", "a.npy", "b.npy", *flags)
    assert run.status == 2
    assert message in run.err


def test_the_demo_finds_its_new_rows_on_any_number_of_cores(cli, tmp_path):
    run = cli("demo", "chamfer", "--json", "--out", "demo")
    files = [tmp_path / "demo" / "inputs" / name for name in ("production.npy", "training.npy")]
    distances = [row[1] for row in run.json["tables"]["farthest"]["rows"]]
    assert run.json["metrics"]["distance"]["interval"] == "confidence"
    assert min(distances) > 3 * run.value("mean")
    assert cli("chamfer", *files, "--jobs", 1, "--json").json["metrics"] == run.json["metrics"]


def test_small_inputs_compile_nothing(sets, tmp_path):
    script = (
        "import sys; from seatrial.cli import main\n"
        "assert all(main(['chamfer', 'a.npy', 'b.npy', '--metric', m]) == 0 for m in ('l2', 'l1.5', 'angular'))\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize("mode", [[], ["--stream"]])
@pytest.mark.parametrize("suffix", ["npy", "txt"])
def test_scans_of_one_point_a_column_with_gaps_give_the_clean_distance_and_their_own_rows(cli, mode, suffix):
    a, b = np.random.default_rng(0).normal(size=(2, 40, 3))
    a[[0, 7]], b[3, 1] = np.nan, np.nan
    for name, points in (("a", a), ("b", b)):
        (np.save if suffix == "npy" else np.savetxt)(f"{name}.{suffix}", points.T)
    words = "chamfer", f"a.{suffix}", f"b.{suffix}", "--exact", "--missing", "drop", *mode
    asked = cli(*words)
    assert (asked.status, "3 points in 40 dimensions, or 40 points in 3?" in asked.err) == (2, True)
    run = cli(*words, "--point-per", "column", "--out", "out", "--json")
    distances = np.nan_to_num(cdist(a, b), nan=np.inf)
    nearest = np.where(np.isnan(a[:, 0]), np.nan, distances.min(axis=1))
    assert run.value("distance") == pytest.approx(np.nansum(nearest))
    assert run.json["tables"]["farthest"]["rows"][0][0] == np.nanargmax(nearest)
    assert len(run.json["warnings"]) == 2
    saved = np.load("out/neighbours.npz")
    np.testing.assert_allclose(saved["a_to_b_distance"], nearest)
    np.testing.assert_array_equal(saved["a_to_b_row"], np.where(np.isnan(nearest), -1, distances.argmin(axis=1)))


def test_a_few_wide_rows_are_points_when_that_is_stated_or_the_other_file_shows_it(cli):
    wide = np.random.default_rng(0).normal(size=(30, 40))
    np.save("few.npy", wide[:3])
    np.save("many.npy", wide)
    assert cli("chamfer", "few.npy", "many.npy", "--json").value("distance") == 0
    assert cli("chamfer", "few.npy", "few.npy", "--point-per", "row", "--json").value("distance") == 0
