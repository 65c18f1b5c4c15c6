import json
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from scipy import stats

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
def test_item_scores_give_their_mean_with_wilsons_interval_and_are_kept(cli, name, content):
    found = metrics_of(cli, name, content)
    accuracy = found.pop("accuracy")
    assert (found, accuracy["value"], accuracy["better"]) == ({}, 0.75, "higher")
    assert (accuracy["low"], accuracy["high"]) == pytest.approx(
        tuple(stats.binomtest(3, 4).proportion_ci(method="wilson"))
    )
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
    assert metrics_of(cli, name, content)["accuracy"]["value"] is None
    assert cli("metrics", name, "--require", "accuracy > 0").status == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("twice.csv", "id,accuracy\na,1\na,0\n", 'row 1 (line 3): "a" appears twice'),
        ("words.csv", "id,verdict\na,good\n", "holds no figures"),
        ("cut.json", '{"accuracy": 0.9', "not valid JSON"),
        ("outside.json", '{"gain": {"value": 5, "low": 2, "high": 4}}', "outside its interval"),
        ("typed.json", '{"gain": {"value": "high"}}', '"gain": value'),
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


def test_lm_eval_results(cli):
    log = {
        "results": {
            "sums": {"alias": "sums", "sample_len": 50, "exact_match,strict": 0.4, "exact_match_stderr,strict": 0.1},
            "prose": {"bits_per_byte,none": 1.2, "bits_per_byte_stderr,none": "N/A"},
        },
        "higher_is_better": {"sums": {"exact_match": True}, "prose": {"bits_per_byte": False}},
        "n-samples": {"sums": {"original": 99, "effective": 50}},
    }
    found = {
        key: (each["value"], each["high"], each["n"], each["better"])
        for key, each in metrics_of(cli, "results.json", log).items()
    }
    assert found == {
        "sums.exact_match.strict": (0.4, pytest.approx(0.596, abs=1e-3), 50, "higher"),
        "prose.bits_per_byte": (1.2, None, None, "lower"),
    }


def test_lm_eval_samples_give_only_the_scores_once_for_each_filter(cli):
    rows = [
        {
            "doc_id": doc,
            "doc": {"level": 3},
            "target": 7,
            "filter": kind,
            "metrics": ["acc"],
            "doc_hash": "x",
            "acc": score,
        }
        for kind, scores in (("none", [1.0, 0.0]), ("loose", [1.0, 1.0]))
        for doc, score in enumerate(scores)
    ]
    found = metrics_of(cli, "samples.jsonl", "\n".join(map(json.dumps, rows)))
    assert {key: each["items"] for key, each in found.items()} == {
        "acc": {"0": 1, "1": 0},
        "acc.loose": {"0": 1, "1": 1},
    }


def inspect_log(completed=4):
    figures = {"accuracy": {"value": 0.625}, "stderr": {"value": 0.1}}
    results = {"total_samples": 4, "completed_samples": completed, "scores": [{"name": "match", "metrics": figures}]}
    samples = [{"id": item, "scores": {"match": {"value": grade}}} for item, grade in zip("aabb", "CIPC", strict=True)]
    return {"eval": {}, "status": "success", "results": results}, samples


@pytest.mark.parametrize("packing", ["json", "deflate", "zstandard"])
def test_inspect_scores_are_averaged_over_epochs(cli, packing):
    header, samples = inspect_log()
    Path("log.json").write_text(json.dumps(header | {"samples": samples}))
    with zipfile.ZipFile(
        "log.eval", "w", zipfile.ZIP_DEFLATED if packing == "deflate" else zipfile.ZIP_STORED
    ) as archive:
        for member, part in (("header.json", header), ("summaries.json", samples)):
            content = json.dumps(part).encode()
            archive.writestr(member, pa.compress(content, "zstd", asbytes=True) if packing == "zstandard" else content)
            if packing == "zstandard":
                archive.getinfo(member).compress_type, archive.getinfo(member).file_size = 93, len(content)
    found = cli("metrics", "log.json" if packing == "json" else "log.eval", "--json").json["metrics"]
    assert {key: each["items"] for key, each in found.items()} == {"match.accuracy": {"a": 0.5, "b": 0.75}}


def test_an_inspect_run_with_too_many_failed_samples_never_passes(cli):
    assert (
        metrics_of(cli, "log.json", inspect_log(completed=3)[0])["match.accuracy"]["reason"]
        == "only 3 of 4 samples were scored"
    )


@pytest.mark.parametrize(
    "content",
    ['accuracy\n1\n""\n1\n', 'accuracy\n1\n1\n""\n', "accuracy\n1\n\n1\n1\n", "accuracy,brier\n1,0.1\n,\n1,0.2\n"],
)
def test_an_item_saved_as_an_empty_row_never_leaves_the_mean(cli, content):
    Path("scores.csv").write_text(content)
    run = cli("metrics", "scores.csv", "--require", "accuracy >= 1")
    assert (run.status, "could be an item without a score" in run.err) == (2, True)


@pytest.mark.parametrize(
    "content",
    [
        "id,accuracy\na,1\n,\nb,0\nc,1\nd,1\n",
        "accuracy,brier\n1,0\n\n0,1\n1,0\n1,0\n,\n,\n",
        "accuracy\n\n1\n\n0\n\n1\n\n1\n\n",
        '{"id": {"0": "a", "1": "b", "2": "c", "3": "d"}, "accuracy": {"0": 1, "1": 0, "2": 1, "3": 1}}',
    ],
)
def test_spacing_is_no_item_and_a_data_frame_is_a_table(cli, content):
    assert list(metrics_of(cli, "scores.txt", content)["accuracy"]["items"].values()) == SCORES
