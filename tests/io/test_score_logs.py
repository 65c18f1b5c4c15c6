"""The files in `logs` were written by lm-eval and Inspect themselves, whose own figures are the oracle."""

import gzip
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.io.scores import ScoreLayout, read_scores
from seatrial.io.tables import TableFormat

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
LOGS = Path(__file__).parent / "logs"


def read(path, **layout):
    return read_scores(LOGS / path, TableFormat(), ScoreLayout(**layout))


def load(name):
    text = gzip.decompress((LOGS / name).read_bytes()).decode()
    return list(map(json.loads, text.splitlines())) if ".jsonl" in name else json.loads(text)


@pytest.fixture
def reread(tmp_path):
    def saved(log, **layout):
        path = tmp_path / ("log.jsonl" if isinstance(log, list) else "log.json")
        path.write_text("\n".join(map(json.dumps, log if isinstance(log, list) else [log])))
        return read(path, **layout)

    return saved


def exact_interval(successes, trials):
    return pytest.approx(tuple(stats.binomtest(successes, trials).proportion_ci()))


def reported(task):
    figures = load("lm_eval_results.json.gz")["results"][task]
    return {
        key.removesuffix(",none").replace(",", "."): value
        for key, value in figures.items()
        if "," in key and "_stderr" not in key
    }


def test_lm_eval_results_are_its_figures_and_each_has_an_interval_with_width():
    found = read("lm_eval_results.json.gz")
    tasks = load("lm_eval_results.json.gz")["results"]
    assert {name: each.value for name, each in found.items()} == {
        f"{task}.{name}": value for task in tasks for name, value in reported(task).items()
    }
    assert all(each.interval and each.estimate().low < each.estimate().high for each in found.values())
    assert (found["cloze.perplexity"].better, found["echo.chrf.whole"].range) == ("lower", (0, 100))
    assert found["prose.word_perplexity"].high is None


def test_lm_eval_shares_have_the_exact_interval_of_the_documents_that_were_scored():
    unstated = read("lm_eval_results_limit.json.gz")["cloze.acc"]
    assert unstated.value is None
    assert "subset" in unstated.reason
    with pytest.warns(SeatrialWarning, match="random sample"):
        limited = read("lm_eval_results_limit.json.gz", subset=True)["cloze.acc"]
    assert (limited.low, limited.high) == exact_interval(0, 5)
    whole = read("lm_eval_results.json.gz")["echo.exact_match.start"]
    assert (whole.low, whole.high) == exact_interval(3, 12)


def test_figures_without_items_cannot_be_clustered():
    with pytest.raises(InputError, match="no items to group"):
        read("lm_eval_results.json.gz", cluster="topic")


def test_a_group_that_weighs_tasks_alike_is_no_surer_than_its_small_task(reread):
    log = load("lm_eval_results.json.gz")
    log["n-samples"]["parity"]["effective"] = "10000"
    assert reread(log)["both.acc"].n == 15  # 2² / (1/4 + 1/10,000)


@pytest.mark.parametrize("task", ["parity", "cloze", "prose", "echo", "rules"])
def test_lm_eval_samples_give_the_figures_of_its_results_or_none(task):
    found = {name: each.value for name, each in read(f"lm_eval_samples_{task}.jsonl.gz").items()}
    found.pop("log_perplexity", None)
    corpus_level = ("f1", "mcc", "bleu", "chrf")
    expected = {name: None if name.startswith(corpus_level) else value for name, value in reported(task).items()}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("task", ["parity", "prose", "rules"])
@pytest.mark.parametrize("form", ["csv", "json"])
def test_lm_eval_samples_may_be_saved_again_as_a_table(tmp_path, task, form):
    frame, path = pd.DataFrame(load(f"lm_eval_samples_{task}.jsonl.gz")), tmp_path / f"samples.{form}"
    frame.to_csv(path, index=False) if form == "csv" else frame.to_json(path, orient="records")
    values = [
        {name: each.value for name, each in read(file).items()} for file in (path, f"lm_eval_samples_{task}.jsonl.gz")
    ]
    assert values[0] == pytest.approx(values[1])


def test_a_less_likely_text_has_a_higher_perplexity(reread):
    rows = load("lm_eval_samples_cloze.jsonl.gz")
    before, after = reread(rows), reread([row | {"perplexity": row["perplexity"] - 4} for row in rows])
    assert after["perplexity"].value == pytest.approx(before["perplexity"].value * math.exp(4))
    assert after["log_perplexity"].items["0"] == pytest.approx(4 - rows[0]["perplexity"])
    assert (after["perplexity"].better, after["log_perplexity"].better) == ("lower", "lower")


def test_the_interval_of_word_perplexity_is_near_the_bootstraps(reread):
    rng = np.random.default_rng(0)
    words = rng.integers(50, 500, 300)
    likelihoods = -words * rng.normal(3, 0.3, 300)
    pairs = enumerate(zip(likelihoods.tolist(), words.tolist(), strict=True))
    found = reread([{"doc_id": n, "doc_hash": f"h{n}", "word_perplexity": pair} for n, pair in pairs])
    draws = rng.integers(300, size=(2000, 300))
    low, high = np.quantile(np.exp(-likelihoods[draws].sum(1) / words[draws].sum(1)), [0.025, 0.975])
    assert found["word_perplexity"].high - found["word_perplexity"].low == pytest.approx(high - low, rel=0.15)


def test_the_instructions_of_one_document_are_one_draw():
    verdicts = read("lm_eval_samples_rules.jsonl.gz")["inst_level_strict_acc"]
    assert (len(verdicts.items), verdicts.n) == (24, 12)


def test_a_document_keeps_its_name_and_its_cluster_follows_its_content(reread):
    rows = load("lm_eval_samples_cloze.jsonl.gz")
    before, after = reread(rows)["acc"], reread([rows[0] | {"doc_hash": "other"}, *rows[1:]])["acc"]
    assert list(before.items) == list(after.items) == list(map(str, range(12)))
    assert [item for item in before.items if before.clusters[item] != after.clusters[item]] == ["0"]
    assert reread(rows, cluster="doc.word")["acc"].n == 3


@pytest.mark.parametrize(
    ("task", "metric", "value"),
    [
        ("rules", "prompt_level_strict_acc", 5 / 12),
        ("rules", "inst_level_strict_acc", None),
        ("cloze", "perplexity", None),
        ("prose", "bits_per_byte", None),
    ],
)
def test_an_unscored_document_counts_against_the_metric(reread, task, metric, value):
    rows = load(f"lm_eval_samples_{task}.jsonl.gz")
    next(row for row in rows if row[metric])[metric] = None
    assert reread(rows)[metric].value == pytest.approx(value)


def test_a_lost_line_of_samples_is_noticed(reread):
    assert reread(load("lm_eval_samples_echo.jsonl.gz")[1:])["exact_match.whole"].unscored == ["0"]
    rows = load("lm_eval_samples_cloze.jsonl.gz")[2:]
    with pytest.raises(InputError, match=r"(?s)skip 2 .* --subset"):
        reread(rows)
    assert reread(rows, subset=True)["acc"].n == 10


def test_a_metric_that_only_some_documents_list_is_their_mean(reread):
    rows = load("lm_eval_samples_echo.jsonl.gz")[:12]
    rows[0] |= {"metrics": ["exact_match", "rare"], "rare": 0.25}
    rows[1] |= {"rare": 0.75}
    assert reread(rows)["rare.whole"].items == {"0": 0.25, "1": 0.75}


@pytest.mark.parametrize("log", ["inspect_scorers.eval", "inspect_scorers.json.gz"])
def test_inspect_figures_are_its_own_where_every_sample_was_scored(log):
    expected = {}
    for score in load("inspect_scorers.json.gz")["results"]["scores"]:
        prefix = f"{score['scorer']}.safe" if score["name"] == "safe" else score["name"]
        expected |= {f"{prefix}.{key}": each["value"] for key, each in score["metrics"].items() if key != "stderr"}
    assert expected["unsure.accuracy"] == 1  # Of the two samples in eight that have a score.
    found = read(log)
    assert {name: each.value for name, each in found.items()} == pytest.approx(expected | {"unsure.accuracy": 0.25})
    assert (found["strict.safe.accuracy"].value, found["lenient.safe.accuracy"].value) == (0.25, 1)
    assert found["plain.accuracy"].items == {str(n): [1, 1, 0.5, 0][n % 4] for n in range(1, 9)}
    assert (list(found["sides.bow"].items), len(found["parts.aggregate"].items)) == (["1", "4", "7"], 8)


def test_inspect_clusters_are_kept():
    clustered = read("inspect_scorers.eval")["reefs.accuracy"]
    assert (clustered.low, clustered.high) == exact_interval(3, 4)
    assert read("inspect_scorers.eval", cluster="side")["plain.accuracy"].n == 2


def test_inspect_samples_that_are_copies_are_one_draw(reread):
    log = load("inspect_scorers.json.gz")
    for sample in log["samples"]:
        sample |= {"input": f"Buoy {sample['id'] % 2}?", "metadata": {"reef": 0}}
    assert (reread(log)["plain.accuracy"].n, reread(log, cluster="id")["plain.accuracy"].n) == (2, 8)


def test_inspect_epochs_are_reduced_as_it_reduces_them():
    # Of three epochs, samples 2 and 6 pass one, and sample 4 all.
    assert {each.value for each in read("inspect_epochs.eval").values()} == {None}
    found = read("inspect_epochs.eval", subset=True)
    assert {name: (each.value, each.n) for name, each in found.items()} == {
        "varying.mean.accuracy": (pytest.approx(5 / 18), 6),
        "varying.pass_at_2.accuracy": (pytest.approx((1 + 2 * 2 / 3) / 6), 6),
        "varying.max.accuracy": (0.5, 6),
    }


def test_a_sample_with_an_errored_epoch_is_unscored():
    assert load("inspect_errors.json.gz")["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1
    found = read("inspect_errors.json.gz")["right.accuracy"]
    assert (found.value, found.unscored) == (0.75, ["3", "5"])


@pytest.mark.parametrize("lists_its_ids", [True, False])
def test_a_sample_that_is_absent_from_the_log_is_unscored(reread, lists_its_ids):
    log = load("inspect_scorers.json.gz")
    del log["samples"][0]
    if not lists_its_ids:
        del log["eval"]["dataset"]["sample_ids"]
    found = reread(log)
    assert (found["lenient.safe.accuracy"].value, found["rating.mean"].value) == (7 / 8, None)
    assert found["plain.std"].reason == "only 7 of 8 samples were scored"


def test_a_grade_that_inspect_cannot_read_is_unscored_and_not_zero(reread):
    log = load("inspect_scorers.json.gz")
    log["samples"][2]["scores"]["plain"]["value"] = "no idea"
    assert reread(log)["plain.accuracy"].unscored == ["3"]


def test_an_inspect_log_without_samples_gives_its_figures_if_it_is_complete(reread):
    found = read("inspect_no_samples.eval")["plain.accuracy"]
    assert (found.value, (found.low, found.high)) == (0.625, exact_interval(5, 8))
    log = load("inspect_errors.json.gz") | {"samples": None}
    assert reread(log)["right.accuracy"].reason == "only 13 of 16 samples were scored"


def test_an_archive_of_an_older_inspect_is_deflated(tmp_path):
    log = load("inspect_errors.json.gz")
    with zipfile.ZipFile(tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("summaries.json", json.dumps(log.pop("samples")))
        archive.writestr("header.json", json.dumps(log))
    assert read(tmp_path / "log.eval") == read("inspect_errors.json.gz")
