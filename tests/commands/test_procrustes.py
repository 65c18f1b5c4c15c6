import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

TURN = Rotation.from_rotvec([0.3, -2.0, 1.0]).as_matrix()


@pytest.fixture
def clouds(cli):
    """x.csv with an id column, and y.npy, which holds its rows turned, shifted and in reverse."""
    x = np.random.default_rng(0).normal(size=(150, 3)) * [3, 2, 1]
    Path("x.csv").write_text("id,a,b,c\n" + "".join(f"p{at},{a},{b},{c}\n" for at, (a, b, c) in enumerate(x)))
    np.save("y.npy", x[::-1] @ TURN + 7)
    return x


def test_the_matching_the_map_and_the_mapped_points_are_written(cli, clouds):
    Path("new.csv").write_text("c,a,b\n3,1,2\n")
    run = cli("procrustes", "x.csv", "y.npy", "--drop", "id", "--apply", "new.csv", "--out", "out", "--json")
    assert (run.status, run.value("trusted"), run.json["warnings"], run.json["remedy"]) == (0, 1, [], None)
    assert run.value("rms_residual") < 1e-9
    assert [figure["title"] for figure in run.json["figures"]][:2] == ["Before", "After"]
    with Path("out/matching.csv").open() as table:
        assert [(int(row["x_row"]), int(row["y_row"])) for row in csv.DictReader(table)] == [
            (row, 149 - row) for row in range(150)
        ]
    stored = np.load("out/map.npz")
    assert stored["format"] == "seatrial.map/1"
    np.testing.assert_allclose(stored["scale"] * clouds @ stored["rotation"] + stored["shift"], clouds @ TURN + 7)
    np.testing.assert_allclose(np.load("out/aligned.npy"), clouds @ TURN + 7)
    np.testing.assert_allclose(np.load("out/applied.npy"), np.array([[1, 2, 3]]) @ TURN + 7)


def test_a_scaled_mirror_image_matches_unless_reflection_is_ruled_out(cli, clouds):
    np.save("mirror.npy", clouds * [-2, 2, 2])
    words = ("procrustes", "x.csv", "mirror.npy", "--drop", "id", "--scale", "--json")
    allowed, ruled_out = cli(*words), cli(*words, "--no-reflection")
    assert "mirrored and scaled by 2," in allowed.json["headline"]
    assert allowed.value("scale") == pytest.approx(2)
    assert (ruled_out.status, ruled_out.value("trusted")) == (0, 0)
    assert "Do not trust" in ruled_out.json["warnings"][0]
    assert ruled_out.json["remedy"].startswith("If one cloud may be a mirror image, leave out `--no-reflection`.")


def test_the_remedy_for_a_symmetric_shape_works(cli):
    grid = np.array([(a, b) for a in range(12) for b in range(10)], dtype=float)
    np.save("grid.npy", grid)
    first = cli("procrustes", "grid.npy", "grid.npy", "--json")
    assert "symmetric" in first.json["headline"]
    assert "--pairs" in first.json["remedy"]
    Path("pairs.csv").write_text("y_row,x_row\n119,0\n110,9\n9,110\n")
    second = cli("procrustes", "grid.npy", "grid.npy", "--pairs", "pairs.csv", "--json")
    assert second.value("trusted") == 1
    assert [row[1] for row in second.json["tables"]["matching"]["rows"]] == list(range(119, -1, -1))


def test_rows_with_a_gap_are_left_out_and_the_others_keep_their_numbers(cli, clouds):
    x, y = clouds.copy(), np.load("y.npy")
    x[[0, 70]], y[5, 1] = np.nan, np.nan
    np.save("x.npy", x.T)
    np.save("y.npy", y.T)
    Path("pairs.csv").write_text("x_row,y_row\n149,0\n100,49\n")
    assert "--point-per column" in cli("procrustes", "x.npy", "y.npy").err
    assert "--missing drop" in cli("procrustes", "x.npy", "y.npy", "--point-per", "column").err
    words = "procrustes", "x.npy", "y.npy", "--point-per", "column", "--missing", "drop", "--pairs", "pairs.csv"
    run = cli(*words, "--out", "out", "--json")
    assert (run.value("trusted"), "x.npy: left out 2 of 150 points" in str(run.json["warnings"])) == (1, True)
    with Path("out/matching.csv").open() as table:
        pairs = [(int(row["x_row"]), int(row["y_row"])) for row in csv.DictReader(table)]
    assert {(row, 149 - row) for row in range(150) if row not in (0, 70, 144)} <= set(pairs)
    np.testing.assert_allclose(np.load("out/aligned.npy"), x @ TURN + 7)


def test_points_whose_image_would_be_arbitrary_are_not_mapped(cli, clouds):
    flat = clouds * [1, 1, 0]
    np.save("x.npy", flat)
    np.save("y.npy", flat @ TURN)
    np.save("new.npy", [[9, 9, 0], [0, 0, 1]])
    refused = cli("procrustes", "x.npy", "y.npy", "--apply", "new.npy", "--out", "out")
    assert (refused.status, "new.npy, row 1: 1 point" in refused.err) == (2, True)
    # A turn has only one way to take the third axis.
    assert cli("procrustes", "x.npy", "y.npy", "--apply", "new.npy", "--out", "out", "--no-reflection").status == 0
    np.testing.assert_allclose(np.load("out/applied.npy"), np.load("new.npy") @ TURN, atol=1e-9)


def test_the_demo_finds_its_hundred_stray_points_on_any_number_of_cores(cli):
    one, two = (cli("demo", "procrustes", "--json", "--jobs", jobs) for jobs in (1, 2))
    assert one.value("trusted") == 1
    assert one.value("outlier_share") == pytest.approx(100 / 1700)
    assert one.value("relative_residual") < 0.005
    assert one.json["tables"] == two.json["tables"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x.csv", "y.npy"], '--drop "id"'),
        (["x.csv", "y.npy", "--drop", "id", "--drop", "a"], "x.csv has 2 dimensions, and y.npy has 3"),
        (["y.npy", "y.npy", "--apply", "y.npy"], "Give a folder with --out"),
        (["y.npy", "one.xyz"], "one.xyz holds only one distinct point"),
        (["y.npy", "y.npy", "--pairs", "pairs.csv"], "pairs.csv, row 0: y has no row 150"),
    ],
)
def test_bad_input_names_the_file_and_the_remedy(cli, clouds, words, message):
    Path("one.xyz").write_text("1 2 3\n1 2 3\n")
    Path("pairs.csv").write_text("x_row,y_row\n0,150\n")
    run = cli("procrustes", *words)
    assert run.status == 2
    assert message in run.err
