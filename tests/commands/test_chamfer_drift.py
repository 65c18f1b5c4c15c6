import numpy as np
import pandas as pd
import pytest

from seatrial.data.chamfer import drift_test


@pytest.fixture
def tables(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": [f"c{row}" for row in range(400)], "age": rng.integers(18, 80, 400).astype(float)})
    rows = rows.assign(city=rng.choice(["Oslo", "Bern", "Riga"], 400), children=rng.choice(["0", "1", "2"], 400))
    rows.loc[::9, "age"] = np.nan
    rows[:200].to_csv(tmp_path / "batch.csv", index=False)
    rows[200:].iloc[:, ::-1].to_parquet(tmp_path / "reference.parquet")
    return rows[:200].copy(), rows[200:]


def drift(cli, *flags):
    return cli("chamfer", "batch.csv", "reference.parquet", "--drift", "--drop", "id", *flags)


def test_tables_with_text_and_gaps_give_what_python_gives(cli, tables):
    run = drift(cli, "--require", "p_value >= 0.01", "--json")
    direct = drift_test(*(each.drop(columns="id").astype({"children": int}) for each in tables))
    assert run.status == 0
    assert (run.value("p_value"), run.value("effect_size")) == (direct.p_value, direct.effect_size.value)


@pytest.mark.parametrize(("column", "value"), [("city", "Lima"), ("children", "3+"), ("age", np.nan)])
def test_a_drifted_batch_fails_and_shares_no_cell(cli, tables, tmp_path, column, value):
    tables[0].loc[:60, column] = value
    tables[0].to_csv("batch.csv", index=False)
    run = drift(cli, "--require", "p_value >= 0.01", "--json", "--out", "out")
    assert run.status == 1
    assert run.json["headline"].endswith(f'"{column}" moved.')
    assert not any("Lima" in path.read_text() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("column", ["city", "age"])
def test_a_column_that_came_empty_is_drift(cli, tables, column):
    tables[0].assign(**{column: None}).to_csv("batch.csv", index=False)
    assert drift(cli, "--json").json["tables"]["columns"]["rows"][0][:3] == [column, pytest.approx(1, abs=0.12), 0.001]


@pytest.mark.parametrize("rule", ["p_value >= 0.01", "effect_size <= 0.2"])
def test_a_tiny_batch_does_not_pass(cli, tables, rule):
    tables[0][:10].to_csv("batch.csv", index=False)
    assert drift(cli, "--require", rule).status == 1


def test_an_array_is_paired_with_a_column_of_lists(cli):
    batch, reference = np.random.default_rng(0).normal(size=(2, 160, 5))
    np.save("a.npy", batch)
    pd.DataFrame({"embedding": list(reference)}).to_parquet("b.parquet")
    assert (
        cli("chamfer", "a.npy", "b.parquet", "--drift", "--json").value("p_value")
        == drift_test(batch, reference).p_value
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--drift"], "--drop id"),
        (["--drift", "--stream"], "--stream has no effect with --drift"),
        (["--tolerance", 0.2], "--tolerance has no effect without --drift"),
        (["--drift", "--metric", "l1"], "l2 or angular"),
        (["--drift", "--drop", "id", "--metric", "angular"], 'column "city": text has no angle'),
    ],
)
def test_mistakes_are_named(cli, tables, flags, message):
    run = cli("chamfer", "batch.csv", "reference.parquet", *flags)
    assert run.status == 2
    assert message in run.err
