import json
from pathlib import Path

import pytest
from scipy import stats

from seatrial.commands.metrics import COMMAND
from seatrial.suite.file import read_suite

SCORES = [1, 0, 1, 1]


def metrics_of(cli, name, content, *flags):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return cli("metrics", name, "--json", *flags).json["metrics"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("wide.csv", "id,note,accuracy\n0,a,1\n1,b,0\n2,c,1\n3,d,1\n"),
        ("truth.csv", "accuracy\nTrue\nFalse\nTrue\nTrue\n"),
        ("long.csv", "Item;Metric;Value\n0;accuracy;1\n1;accuracy;0\n2;accuracy;1\n3;accuracy;1\n"),
        ("lines.jsonl", "\n".join(json.dumps({"accuracy": score}) for score in SCORES)),
        ("records.json", [{"id": item, "accuracy": score} for item, score in enumerate(SCORES)]),
        ("list.json", {"model": "candidate", "accuracy": SCORES}),
        ("named.json", {"accuracy": {"items": dict(enumerate(SCORES))}}),
    ],
)
def test_item_scores_give_their_mean_with_the_exact_interval_and_are_kept(cli, name, content):
    found = metrics_of(cli, name, content)
    accuracy = found.pop("accuracy")
    assert (found, accuracy["value"], accuracy["better"]) == ({}, 0.75, "higher")
    assert (accuracy["low"], accuracy["high"]) == pytest.approx(tuple(stats.binomtest(3, 4).proportion_ci()))
    assert accuracy["items"] == {"0": 1, "1": 0, "2": 1, "3": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("nested.json", {"latency": {"p95": 41}, "gain": {"value": 3, "low": 2, "high": 4}}),
        ("rows.csv", "metric,value,low,high\nlatency.p95,41,,\ngain,3,2,4\n"),
    ],
)
def test_figures_keep_the_intervals_that_they_came_with(cli, name, content):
    found = {
        key: (each["value"], each["low"], each["interval"]) for key, each in metrics_of(cli, name, content).items()
    }
    assert found == {"latency.p95": (41, None, None), "gain": (3, 2, "confidence")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gap.csv", "id,accuracy\na,1\nb,\nc,1\n"),
        ("lone-gap.csv", "accuracy\n1\nNaN\n1\n"),
        ("nan.json", '{"accuracy": NaN}'),
        ("null.json", {"accuracy": [1, None]}),
        ("items.json", {"accuracy": {"items": {"a": 1, "b": None}}}),
    ],
)
def test_a_missing_score_fails_the_gate_instead_of_leaving_the_mean(cli, name, content):
    assert (metrics_of(cli, name, content)["accuracy"]["value"] or 0) <= 2 / 3
    assert cli("metrics", name, "--require", "accuracy > 0.9", "--no-strict").status == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("twice.csv", "id,accuracy\na,1\na,0\n", "an earlier row has the same id"),
        ("words.csv", "id,verdict\na,good\n", "holds no figures"),
        ("cut.json", '{"accuracy": 0.9', "not valid JSON"),
        ("outside.json", '{"gain": {"value": 5, "low": 2, "high": 4}}', "outside its interval"),
        ("typed.json", '{"gain": {"value": "high"}}', '"gain": value'),
        ("apart.json", '{"gain": {"value": 1, "items": {"a": 0, "b": 1}}}', "not the mean of its items"),
        ("crashed.json", '{"eval": {}, "status": "error"}', "did not finish"),
        ("empty.eval", "", "not an Inspect log"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(cli, name, content, message):
    Path(name).write_text(content)
    run = cli("metrics", name)
    assert run.status == 2
    assert name in run.err
    assert message in run.err


@pytest.mark.parametrize(
    "content",
    [
        'accuracy\n1\n""\n1\n',
        'accuracy\n1\n1\n""\n',
        "accuracy\n1\n\n1\n",
        "accuracy,brier\n1,0.1\n1,0.2\n,\n",
        "accuracy,brier\ntimeout,timeout\n1,0.1\n1,0.2\n",
    ],
)
def test_an_unscored_row_counts_wherever_it_stands(cli, content):
    assert metrics_of(cli, "scores.csv", content)["accuracy"]["value"] == pytest.approx(2 / 3)


def test_a_data_frame_saved_as_json_is_a_table(cli):
    frame = {"user_id": dict(enumerate("abcd")), "accuracy": dict(enumerate(SCORES))}
    assert list(metrics_of(cli, "scores.json", frame)["accuracy"]["items"].values()) == SCORES


RATINGS = "id,rating,latency\na,5,2\nb,4,3\n"


@pytest.mark.parametrize(
    ("flags", "ranges"),
    [
        (["--range", "1:5"], [[1, 5], [1, 5]]),
        (["--range", "-1:5"], [[-1, 5], [-1, 5]]),
        (["--range", "1,5"], [[1, 5], [1, 5]]),
        (["--range", "latency=0:inf", "--range", "1:5"], [[1, 5], [0, None]]),
    ],
)
def test_a_range_is_stated_for_all_metrics_or_for_one(cli, flags, ranges):
    assert [each["range"] for each in metrics_of(cli, "scores.csv", RATINGS, *flags).values()] == ranges


@pytest.mark.parametrize(
    "written", ["[1, 5]", '"1:5"', "{ rating = [1, 5], latency = [0, inf] }", '["rating=1:5", "latency=0:inf"]']
)
def test_a_suite_states_a_range(cli, written):
    Path("scores.csv").write_text(RATINGS)
    Path("suite.toml").write_text(f'[[check]]\nid = "q"\ncommand = "metrics"\nfile = "scores.csv"\nrange = {written}\n')
    (check,) = read_suite(Path("suite.toml"), {}).checks
    assert COMMAND.run(check.options()).metrics["rating"].range == (1, 5)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("rating=1:4.5", '(line 2), column "rating": a value of "rating" is outside its range, 1 to 4.5'),
        ("ratng=1:5", 'Did you mean "rating"?'),
        ("5:1", "expected LOW:HIGH"),
        ("1-5", "expected LOW:HIGH"),
    ],
)
def test_a_wrong_range_is_refused(cli, written, message):
    Path("scores.csv").write_text(RATINGS)
    run = cli("metrics", "scores.csv", "--range", written)
    assert (run.status, message in run.err) == (2, True)


@pytest.mark.slow
def test_repeats_pair_with_a_baseline_in_another_order(cli):
    rows = [f"q{item},{int(repeat < item % 4)}" for item in range(100) for repeat in range(3)]
    check = 'id = "q"\ncommand = "metrics"\nfile = "scores.csv"\ncluster = "id"\nregress = { accuracy = 0.05 }'
    Path("suite.toml").write_text(f"[[check]]\n{check}\n")

    def status(rows, *flags):
        Path("scores.csv").write_text("\n".join(["id,accuracy", *rows]))
        return cli("check", "suite.toml", "--jobs", "1", *flags).status

    assert status(rows, "--out", "old", "--first-release") == 0
    assert status(rows[::-1], "--baseline", "old") == 0  # As two samples, the interval would reach 0.13.
    assert status(rows[1:], "--baseline", "old") == 1
