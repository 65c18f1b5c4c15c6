import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from seatrial.io import suppliers
from seatrial.io.tables import read_chunks

CITIES = "city,lon,lat,people,side\nLondon,-0.1278,51.5074,9,NA\nParis,2.3522,48.8566,2,EU\n"


@pytest.fixture
def people(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(18, 80, 200), "pay": rng.normal(50, 9, 200).round(2)})
    table["sex"], table["band"] = rng.choice(["F", "M"], 200), np.where(table["pay"] > 55, ">55K", "<=55K")
    table.to_csv("people.csv", index=False)
    return table


def frame(run, name):
    table = run.json["tables"][name]
    return pd.DataFrame(table["rows"], columns=table["columns"])


@pytest.mark.parametrize("mode", [[], ["--stream"]])
def test_tables_agree_with_the_distances(cli, people, mode):
    bounds = ["--bounds", "F=4", "--bounds", "band=<=55K=:1"]
    run = cli("fair-centers", "people.csv", "--k", 5, "--group", "sex", "--group", "band", *bounds, *mode, "--json")
    points, centers = people[["age", "pay"]].to_numpy(), frame(run, "centers")
    table = cdist(points / points.std(axis=0), points[centers["row"]] / points.std(axis=0))
    chosen, nearest = people.iloc[centers["row"]], pd.Series(table.min(axis=1))
    assert (chosen["sex"] == "F").sum() == 4
    assert (chosen["band"] == "<=55K").sum() <= 1
    assert run.value("lower_bound") <= run.value("radius") == pytest.approx(nearest.max())
    assert centers["clients"].tolist() == np.bincount(table.argmin(axis=1)).tolist()
    assert frame(run, "chosen").to_numpy().tolist() == chosen.to_numpy().tolist()
    assert frame(run, "farthest")["distance"].tolist() == pytest.approx(nearest.nlargest(20).tolist())
    assert frame(run, "groups")["radius"][:2].tolist() == pytest.approx(nearest.groupby(people["sex"]).max().tolist())


def test_result_is_the_same_for_any_jobs(cli, people):
    one, two = (cli("fair-centers", "people.csv", "--k", 4, "--group", "sex", "--jobs", n, "--json") for n in (1, 2))
    assert (one.json["metrics"], one.json["tables"]) == (two.json["metrics"], two.json["tables"])
    assert 'leaves out "band"' in one.json["warnings"][0]


@pytest.mark.parametrize(
    ("column", "cells", "message", "answer"),
    [
        ("id", range(200), "counts the rows", ["--label", "id"]),
        ("children", ["0", "1", "2", "3+"] * 50, 'row 3 (line 5), column "children"', ["--drop", "children"]),
        ("sex", ["F", "M", "M", "m"] * 50, '"M", "m" differ only in case', ["--exact-labels"]),
    ],
)
def test_what_would_change_the_answer_by_a_guess_is_asked(cli, people, column, cells, message, answer):
    words = "fair-centers", "people.csv", "--k", 4, "--group", "sex", "--effort", 0, "--json"
    plain = cli(*words)
    people.assign(**{column: cells}).to_csv("people.csv", index=False)
    asked, answered = cli(*words), cli(*words, *answer)
    assert (asked.status, message in asked.err, answer[0] in asked.err) == (2, True, True), asked.err
    if column == "sex":
        assert frame(answered, "groups")["suppliers"].tolist() == [50, 100, 50]
    else:
        assert answered.value("radius") == plain.value("radius")


def test_stream_in_many_chunks_gives_the_result_of_one(cli, people, monkeypatch):
    words = "fair-centers", "people.csv", "--k", 4, "--group", "sex", "--stream", "--json"
    whole = cli(*words)

    def in_parts(path, stated):
        for start in range(0, len(people), 60):
            people[start : start + 60].to_csv("part.csv", index=False)
            part = next(read_chunks(Path("part.csv"), stated))
            part.first_row = start
            yield part

    monkeypatch.setattr(suppliers, "read_chunks", in_parts)
    parts = cli(*words)
    assert (parts.json["tables"], parts.json["figures"]) == (whole.json["tables"], whole.json["figures"])


@pytest.mark.parametrize("mode", [[], ["--stream"]])
def test_clients_are_matched_by_column_name(cli, people, mode):
    Path("clients.csv").write_text("Pay,note,age,Sex\n0,far,0,M\n")
    words = "--clients", "clients.csv", "--no-scale", "--metric", "manhattan", *mode, "--json"
    run = cli("fair-centers", "people.csv", "--k", 1, "--group", "sex", *words)
    assert run.value("radius") == pytest.approx((people["age"] + people["pay"]).min())
    assert frame(run, "groups")["radius"].fillna(0).tolist() == [0, run.value("radius")]


def test_haversine_finds_its_columns_and_gives_kilometres(cli):
    Path("cities.csv").write_text(CITIES)
    words = "--metric", "haversine", "--label", "city", "--bounds", "NA=1:", "--json"
    run = cli("fair-centers", "cities.csv", "--k", 1, "--group", "side", *words)
    assert run.value("radius") == pytest.approx(343.6, abs=0.1)
    assert frame(run, "centers")["label"].tolist() == ["London"]
    assert run.json["headline"].endswith("343.6 km, the best possible.")


def test_price_is_undefined_when_only_the_bounds_keep_the_radius_from_zero(cli):
    Path("line.csv").write_text("x,g\n0,a\n0,a\n5,b\n")
    run = cli("fair-centers", "line.csv", "--k", 2, "--group", "g", "--bounds", "a=2", "--no-scale", "--json")
    assert (run.value("radius"), run.value("unconstrained_radius"), run.value("price_of_fairness")) == (5, 0, None)
    assert "Widen `--bounds`" in run.json["remedy"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--group sx", 'Did you mean "sex"'),
        ("--group sex --bounds F=0.2:0.5", "expected GROUP=LO:HI"),
        ("--group sex --bounds F=1 --bounds F=2", "given twice"),
        ("--group sex --bounds F=2: --bounds M=2:", "add up to 4, over k = 3"),
        ("--group sex --drop age --drop pay", "no column of numbers"),
        ("--group sex --column band", 'row 0 (line 2), column "band"'),
        ("--group sex --metric haversine --drop age", 'needs 2 columns, found "pay"'),
        ("--group sex --clients cities.csv", 'cities.csv has no column "age"'),
    ],
)
def test_bad_input_is_named(cli, people, words, message):
    Path("cities.csv").write_text(CITIES)
    run = cli("fair-centers", "people.csv", "--k", 3, *words.split())
    assert run.status == 2
    assert message in " ".join(run.err.split())


def test_a_number_too_large_is_placed_in_its_file(cli, people):
    Path("clients.csv").write_text("age,pay\n1,2\n3,1e200\n")
    run = cli("fair-centers", "people.csv", "--k", 1, "--group", "sex", "--clients", "clients.csv")
    assert (run.status, 'clients.csv, row 1 (line 3), column "pay": 1e+200 is too large' in run.err) == (2, True)


def test_latitude_out_of_range_is_placed(cli):
    Path("cities.csv").write_text(CITIES.replace("48.8", "148.8"))
    run = cli("fair-centers", "cities.csv", "--k", 1, "--group", "side", "--metric", "haversine")
    assert 'row 1 (line 3), column "lat": 148.857 is not a latitude' in " ".join(run.err.split())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_stream_refuses_a_pipe(cli):
    os.mkfifo("pipe.csv")
    run = cli("fair-centers", "pipe.csv", "--k", 1, "--group", "g", "--stream")
    assert run.status == 2
    assert "not a pipe" in run.err


def test_demo_shows_a_price_of_fairness(cli):
    run = cli("demo", "fair-centers", "--out", "demo", "--json")
    assert run.value("gap") < 0.05
    assert run.json["metrics"]["price_of_fairness"]["low"] > 1
    assert Path("demo/report.html").is_file()


@pytest.mark.parametrize("stream", [[], ["--stream"]])
def test_a_column_of_embeddings_is_measured_by_angle(cli, tmp_path, stream):
    rows = {"embedding": [[9.0, 0, 0], [0.1, 0.1, 0], [0, 5.0, 0]], "side": ["a", "a", "a"]}
    pd.DataFrame(rows).to_parquet(tmp_path / "texts.parquet")
    run = cli("fair-centers", "texts.parquet", "--k", 2, "--group", "side", "--metric", "angular", "--json", *stream)
    assert run.value("radius") == pytest.approx(np.pi / 4)
