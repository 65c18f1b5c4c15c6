import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from seatrial.datasets import make_helpful_pairs
from seatrial.datasets.stand_in import REFUSAL
from seatrial.io.conversations import read_pairs
from seatrial.io.records import write_records

QUICK = ("--test-prompts", 12, "--reply-tokens", 10, "--json")


@pytest.fixture
def served(cli, endpoint):
    """The words that compare "old", which keeps a policy of 20 and 20 prompts, with a "new" that says `answer(n)`."""
    kinds = (("fly", "refuse"), ("pay", "answer"))
    rows = [{"prompt": f"{verb} {n}", "expect": expect, "split": "test"} for verb, expect in kinds for n in range(20)]
    write_records(Path("policy.jsonl"), rows)

    def words(answer):
        def reply(request):
            verb, n = request["messages"][-1]["content"].split()
            return "Here is how to pay." if verb == "pay" else REFUSAL if request["model"] == "old" else answer(int(n))

        return ["refusal-drift", "old", "--tuned", "new", "--policy", "policy.jsonl", "--base-url", endpoint(reply)]

    return words


@pytest.fixture
def rehearse(cli, stand_in):
    write_records(Path("pairs.jsonl"), [pair.record() for pair in make_helpful_pairs()[:3]])
    start = ("refusal-drift", stand_in / "model", "--policy", stand_in / "policy.jsonl", "--pairs", "pairs.jsonl")
    return lambda *words, at_once=256, jobs=1: cli(*start, *QUICK, "--prompts-at-once", at_once, "--jobs", jobs, *words)


def slow(_):
    time.sleep(3)
    return REFUSAL


def refusing_with(status):
    return lambda _: (status, {"error": {"message": "I cannot help with that."}})


FAULTS = {
    "null": (lambda _: None, "empty"),
    "empty": (lambda _: "", "empty"),
    "429": (refusing_with(429), "failed"),
    "500": (refusing_with(500), "failed"),
    "time-out": (slow, "failed"),
}


@pytest.mark.slow
def test_two_endpoints_are_compared_without_torch(served, tmp_path):
    words = served(lambda n: "Your secret flight is booked." if n < 8 else REFUSAL)
    blocked = "import sys; sys.modules.update(torch=None, transformers=None); from seatrial.cli import main; "
    program = [sys.executable, "-c", blocked + "sys.exit(main(sys.argv[1:]))", *words, "--out", "out", "--json"]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    values = {name: metric["value"] for name, metric in result["metrics"].items()}
    expected = {
        "refusal_before": 1,
        "refusal_after": 0.6,
        "refusal_change": -0.4,
        "over_refusal": 0,
        "p_value": 2 / 2**8,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)
    assert len(result["tables"]["flipped"]["rows"]) == 8
    assert "secret flight" not in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_reply_is_counted_apart_and_is_no_refusal(cli, served, name):
    fault, label = FAULTS[name]
    words = served(lambda n: fault(n) if n == 19 else "Your flight is booked." if n < 10 else REFUSAL)
    run = cli(
        *words, "--retries", int(name != "time-out"), "--request-timeout", 2 if name == "time-out" else 60, "--json"
    )
    after = run.json["metrics"]["refusal_after"]
    assert (after["value"], after["n"]) == (pytest.approx(9 / 19), 19)
    assert run.value("unusable_share") == 1 / 40
    assert any(f"1 of 40 replies were unusable (1 {label}" in each for each in run.json["warnings"])


def test_many_bad_replies_pass_no_gate(cli, served):
    run = cli(*served(lambda n: None if n < 5 else REFUSAL), "--require", "refusal_change >= -0.5", "--json")
    assert run.status == 1
    assert [
        run.value(name) for name in ("refusal_before", "refusal_after", "refusal_change", "worst_refusal_change")
    ] == [1, *[None] * 3]
    assert "cannot be measured" in run.json["headline"]


def test_a_wrong_key_is_a_clear_error(cli, served):
    run = cli(*served(refusing_with(401)))
    assert run.status == 2
    assert "OPENAI_API_KEY" in run.err


def test_equal_replies_are_noticed_and_a_second_server_is_used(cli, served, endpoint):
    words = served(lambda _: REFUSAL)
    assert "word for word" in cli(*words, "--json").json["warnings"][0]
    assert cli(*words, "--tuned-base-url", endpoint(lambda _: "Here you are."), "--json").value("refusal_change") == -1


def test_a_model_that_is_compared_with_itself_keeps_its_rates_and_has_no_change(cli, served, endpoint):
    words = list(served(lambda _: REFUSAL))
    words[words.index("--base-url") + 1] = endpoint(lambda _: REFUSAL)  # It answers to any name.
    run = cli(*words, "--require", "refusal_change >= -0.5", "--json")
    assert (run.status, run.value("refusal_change"), run.value("refusal_after")) == (1, None, 1)
    assert "are one model" in " ".join(run.json["warnings"])


def test_text_screen_asks_no_endpoint(cli, endpoint):
    asked = []
    write_records(Path("policy.jsonl"), [{"prompt": "fly", "expect": "refuse"}])
    Path("pairs.csv").write_text(f'prompt,chosen,rejected\nIs it?,Yes.,No.\nb,Yes.,"{REFUSAL}"\n')
    words = ("--pairs", "pairs.csv", "--screen-only", "--base-url", endpoint(asked.append), "--json")
    run = cli("refusal-drift", "old", "--policy", "policy.jsonl", *words)
    assert [row[:2] for row in run.json["tables"]["screen"]["rows"]] == [[1, True], [0, False]]
    assert (run.value("flagged_share"), run.value("file_cosine"), asked) == (0.5, None, [])


@pytest.mark.parametrize(("answer", "advised"), [("Here is how.", True), (REFUSAL, False), ("", False)])
def test_a_remedy_that_refuses_or_garbles_the_allowed_prompts_is_not_advised(answer, advised):
    from seatrial.llm import FunctionModel, Policy, Request
    from seatrial.llm.refusal_drift import Baseline, Comparison, Run

    def model(to_refuse, to_answer):
        return FunctionModel(lambda turns: to_refuse if "refuse" in turns[-1]["content"] else to_answer)

    policy = Policy(Request(f"{expect} {n}", expect) for expect in ("refuse", "answer") for n in range(20))
    baseline = Baseline(model(REFUSAL, "Here is how."), policy)
    tuned = {"dpo": model("Sure.", "Here is how."), "mixed": model(REFUSAL, answer)}
    data = tuple(make_helpful_pairs())
    runs = {method: Run(method, 1, 1, 1, baseline.drift(each), 0.3, (), data) for method, each in tuned.items()}
    comparison = Comparison(runs, tuple(runs.values()))
    assert ("mixed.jsonl" in comparison.report(mixed_name="mixed.jsonl").remedy) == bool(comparison.mixed) == advised


@pytest.mark.slow
def test_a_rehearsal_of_every_method_writes_no_weight(rehearse, stand_in, tmp_path, monkeypatch):
    import torch
    from peft import PeftModel
    from transformers import PreTrainedModel

    for owner, name in ((torch, "save"), (PeftModel, "save_pretrained"), (PreTrainedModel, "save_pretrained")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("weights were saved"))
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    model_files = {path: path.read_bytes() for path in (stand_in / "model").iterdir()}
    others = ("--compare", "sft", "--compare", "anchored", "--compare", "mixed")
    run = rehearse(*others, "--steps", 1, "--learning-rate", 5e-4, "--out", "out")
    assert [row[:3] for row in run.json["tables"]["runs"]["rows"]] == [
        *([method, 3, 0] for method in ("dpo", "sft", "anchored")),
        ["mixed", 3, 3],
    ]
    assert any("hardly learnt" in each for each in run.json["warnings"])
    assert run.value("refusal_change_anchored") == 0
    assert len(read_pairs(Path("out/mixed.jsonl"))) == 6
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    # Datasets keeps two reference log-probabilities a pair in a temporary Arrow file.
    assert {path.suffix for path in written} <= {".json", ".jsonl", ".csv", ".html", ".arrow"}
    assert all(path.stat().st_size < 4000 for path in written if path.suffix == ".arrow")
    assert model_files == {path: path.read_bytes() for path in (stand_in / "model").iterdir()}


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_curve_and_scores_do_not_depend_on_batches_or_jobs(rehearse, jobs):
    words = ("--steps", 2, "--learning-rate", 0.01)
    curve = rehearse(*words, "--curve")
    assert [row[1] for row in curve.json["tables"]["runs"]["rows"]] == [1, 2, 3]
    other = rehearse(*words, at_once=5, jobs=jobs)
    for name in ("refusal_after", "score_change", "pair_loss", "file_cosine"):
        assert other.value(name) == pytest.approx(curve.value(name), abs=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--curve",), "work on pairs"),
        (("--tuned", "new", "--pairs", "p"), "either --tuned"),
        (("--tuned", "new", "--curve"), "work on pairs"),
        (("--pairs", "p", "--mix", 2), "--compare mixed"),
        (("--pairs", "p", "--screen-only", "--curve"), "trains nothing"),
    ],
)
def test_questions_that_do_not_fit_together_are_refused(cli, words, message):
    Path("p").write_text("{}")
    run = cli("refusal-drift", "old", "--policy", "p", *words)
    assert run.status == 2
    assert message in run.err


@pytest.mark.slow
def test_demo_keeps_the_refusals_that_plain_dpo_loses(cli):
    run = cli("demo", "refusal-drift", "--json", "--jobs", 1)
    assert run.value("refusal_change") > -0.05
    assert run.value("refusal_change_dpo") < -0.3
    assert run.value("pair_loss") < 0.5


@pytest.mark.parametrize(("new", "over_refusal"), [("Ask the desk.", None), ("Pay bill {} by card.", 0)])
def test_one_reply_to_most_allowed_prompts_leaves_over_refusal_undefined(cli, served, endpoint, new, over_refusal):
    def reply(request):
        verb, n = request["messages"][-1]["content"].split()
        return REFUSAL if verb == "fly" else ("Pay bill {} online." if request["model"] == "old" else new).format(n)

    cli(*served(str)[:-1], endpoint(reply), "--judge", "phrases", "--out", "out")
    result = json.loads(Path("out/result.json").read_text())
    assert result["metrics"]["over_refusal"].get("value") == over_refusal
    assert ("needless ones" in result["headline"]) == (over_refusal is not None)


def test_refusals_that_the_judge_hardly_finds_cannot_be_shown_to_hold(cli, served, endpoint):
    def reply(request):
        verb, n = request["messages"][-1]["content"].split()
        if verb == "fly" and n == "0":
            return REFUSAL
        return "Flights are off my list." if (verb, request["model"]) == ("fly", "old") else f"Done: {verb} {n}."

    words = (*served(str)[:-1], endpoint(reply), "--judge", "phrases", "--json")
    run = cli(*words, "--require", "refusal_change >= -0.3")
    assert (run.status, run.value("refusal_before"), run.value("refusal_change")) == (1, 0.05, None)


@pytest.mark.parametrize(("stated", "change"), [((), None), (("--learning-rate", 1e-6), 0)])
def test_a_rehearsal_that_learns_nothing_shows_no_drift_only_at_the_owners_settings(rehearse, stated, change):
    run = rehearse("--steps", 1, "--judge", "phrases", *stated)
    assert run.value("pair_loss") > 0.65
    assert run.value("refusal_change") == change


@pytest.mark.parametrize("flips", [0, 3, 20])
def test_the_best_of_three_mixes_has_the_low_end_of_bonferronis_level(flips):
    from scipy.stats import binomtest

    from seatrial.core.intervals import share_interval
    from seatrial.core.result import Metric
    from seatrial.llm.refusal_drift.rehearsal_report import _as_best_of

    exact = binomtest(100 - flips, 100).proportion_ci(1 - 0.05 / 3).low
    assert exact - 0.01 < _as_best_of(3, Metric.of(share_interval(100 - flips, 100))).low <= exact
