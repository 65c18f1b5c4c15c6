import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

CENTRES = 7 * np.eye(4)


@pytest.fixture
def tables(cli):
    """Two views of the same 160 objects, of which 60 have a known id."""
    rng = np.random.default_rng(0)
    for name in "ab":
        objects = rng.permutation(160)
        table = pd.DataFrame(CENTRES[objects % 4] + rng.normal(size=(160, 4)), columns=list("wxyz"))
        table.insert(0, "key", pd.Series(objects).where(objects < 60).astype("Int64" if name == "a" else float))
        table.to_csv(f"{name}.csv", index=False)
    return ["multiview", "a.csv", "b.csv", "--clusters", 4]


def test_the_demo_aligns_one_view_by_pairs_and_one_by_shape(cli):
    run = cli("demo", "multiview", "--json", "--out", "out")
    assert run.value("alignment_confidence") > 0.7
    assert {row[3] for row in run.json["tables"]["views"]["rows"]} == {"reference", "pairs", "shape"}
    assert run.json["warnings"] == []
    assert run.value("bytes_up") == sum(row[-1] for row in run.json["tables"]["views"]["rows"])
    assert pd.read_csv("out/labels.csv").groupby("view").size().to_dict() == {
        "acoustic": 1200,
        "oil": 900,
        "vibration": 1500,
    }


def test_ids_pair_rows_however_a_number_was_saved_and_neither_jobs_nor_order_matter(cli, tables):
    run = cli(*tables, "--id", "key", "--json", "--jobs", 1)
    assert run.value("paired_share") == 60 / 160
    assert run.value("aligned_share") == 1
    again = cli("multiview", "b.csv", "a.csv", *tables[3:], "--id", "key", "--json", "--jobs", 2)
    assert again.json["tables"] == run.json["tables"]


def test_a_guess_is_called_one_and_fails_the_gate(cli, tables):
    run = cli(*tables, "--drop", "key", "--json", "--require", "alignment_confidence >= 0.5")
    assert (run.status, run.value("aligned_share")) == (1, 0)
    assert run.json["headline"].endswith("is a guess.")
    assert "`--id`" in run.json["remedy"]


def test_a_suite_names_the_id_column_apart_from_the_check(cli, tables):
    Path("suite.toml").write_text(
        '[[check]]\nid = "views"\ncommand = "multiview"\nviews = ["a.csv", "b.csv"]\nclusters = 4\nid_column = "key"\n'
        'require = { alignment_confidence = ">= 0.7" }\n'
    )
    assert cli("check", "suite.toml", "--quiet").status == 0


def test_an_id_that_is_read_as_a_measurement_is_refused_until_the_user_says_what_it_is(cli, tables):
    for name in "ab":
        pd.read_csv(f"{name}.csv").assign(key=np.arange(160), note="x").to_csv(f"{name}.csv", index=False)
    run = cli(*tables)
    assert (run.status, "looks like an id" in run.err) == (2, True)
    assert "went unused" in json.dumps(cli(*tables, "--keep", "key", "--json").json["warnings"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.csv", "two views or more"),
        ("", "VIEW is required"),
        ("a.csv ./a.csv", "given twice"),
        ("a.csv b.csv --id kye", 'Did you mean "key"'),
        ("a.csv b.csv --id key --aligned", "one of the two"),
        ("a.csv b.csv", 'column "key": expected a finite number'),
        ("a.csv b.csv --unscaled c", 'no view "c"'),
        ("a.csv b.csv --parties 2", "Add --listen"),
        ("a.csv --listen 9092 --parties 2", "A server reads no VIEW"),
        ("--listen 9092", "needs --parties"),
        ("--listen http://127.0.0.1:9092 --parties 2", "expected HOST:PORT"),
        ("--listen 9092 --parties 2 --id key", "to each `multiview join`"),
        ("--listen 9092 --parties 2 --tls-cert a.csv", "go together"),
    ],
)
def test_bad_usage_is_explained(cli, tables, words, message):
    run = cli("multiview", *words.split(), "--clusters", 4)
    assert run.status == 2
    assert message in run.err
