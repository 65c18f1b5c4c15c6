import math
from pathlib import Path

import pytest

from seatrial.commands.knowing import demo
from seatrial.io.records import write_records

REMOTE = ("knowing", "measure", "new", "--questions", "items.jsonl", "--json")


@pytest.fixture(autouse=True)
def _items(tmp_path):
    records = ({"question": f"item {n}", "answers": f"w{n}", "group": f"<b>{n // 20}"} for n in range(40))
    write_records(tmp_path / "items.jsonl", records)


def rows(run, table):
    found = run.json["tables"][table]
    return {row[0]: dict(zip(found["columns"], row, strict=True)) for row in found["rows"]}


def with_log_probabilities(request):
    """Both models feel sure of the first 10 items. The old one knows those, and the new one 20 more."""
    n = int(request["messages"][0]["content"].split()[1])
    knows, yes = n < (10 if request["model"] == "old" else 30), 0.9 if n < 10 else 0.1
    top = [{"token": "Yes", "logprob": math.log(yes)}, {"token": " no", "logprob": math.log(1 - yes)}]
    token = {"token": "x", "logprob": -0.1 if knows else -2.0, "top_logprobs": top}
    return 200, {
        "choices": [{"message": {"content": f"w{n}" if knows else "secret"}, "logprobs": {"content": [token]}}]
    }


def test_an_endpoints_update_shows_where_the_two_came_apart(cli, endpoint):
    address = endpoint(with_log_probabilities)
    run = cli(
        *REMOTE, "--base-url", address, "--before", "old", "--estimator", "verbal", "--compare", "probe", "--out", "o"
    )
    assert set(rows(run, "estimators")) == {"likelihood", "calibrated", "verbal"}
    assert [run.value(name) for name in ("accuracy", "likelihood_auroc", "gained", "followed_share")] == [
        0.75,
        1,
        20,
        0,
    ]
    assert run.value("auroc_change") == pytest.approx(2 / 3 - 1)
    assert [each["gained"] for each in rows(run, "groups").values()] == [10, 10]
    assert "--estimator" in run.json["remedy"]
    page = Path("o/report.html").read_text()
    assert "secret" not in page
    assert "<b>0" not in page


def test_an_endpoint_without_log_probabilities_is_measured_by_consistency(cli, endpoint):
    def answer(request):
        n = int(request["messages"][0]["content"].split()[1])
        return f"w{n}" if n < 15 else f"x{request.get('seed')}"

    run = cli(*REMOTE, "--base-url", endpoint(answer), "--samples", 1, "--target-accuracy", 0.99)
    assert [run.value(name) for name in ("auroc", "likelihood_auroc", "threshold", "coverage")] == [1, None, None, 0]
    assert "calibrated consistency" in run.json["headline"]


def test_an_endpoint_that_says_nothing_passes_no_gate(cli, endpoint):
    run = cli(*REMOTE, "--base-url", endpoint(lambda request: None), "--require", "ece<=0.1")
    assert run.status == 1
    assert {each["value"] for each in run.json["metrics"].values()} == {None}


def test_a_function_or_a_model_can_grade(cli, endpoint):
    quick = (*REMOTE, "--base-url", endpoint(with_log_probabilities), "--compare", "likelihood")
    Path("grade.py").write_text("def right(question, answers, reply):\n    return reply not in answers\n")
    assert cli(*quick, "--grader", "python:grade.py:right").value("accuracy") == 0.25
    grader = endpoint(lambda request: "Yes." if "'item 7'" in request["messages"][0]["content"] else "No.")
    run = cli(*quick, "--grader", "model:g", "--grader-base-url", grader)
    assert run.value("accuracy") == 1 / 40
    assert "model-labelled" in run.json["warnings"][0]


@pytest.mark.slow
def test_what_train_writes_is_measured_alike_with_any_jobs(cli):
    demo(Path(), 0, facts=100, steps=20)
    shared = ("--questions", "questions.jsonl", "--json", "--prompts-at-once", 128)
    quick = ("--knowledge-epochs", 15, "--feeling-epochs", 2, "--states", 1, "--policy-steps", 1, "--reply-tokens", 3)
    run = cli("knowing", "train", "model", *shared, *quick, "--out", "o", "--jobs", 1)
    assert list(rows(run, "stages")) == ["before", "1 knowledge", "2 feeling", "3 form", "3 policy", "shipped"]
    again = cli("knowing", "measure", "o/model", *shared, "--before", "model", "--jobs", 2)
    for name in ("auroc", "ece", "accuracy", "likelihood_auroc", "coverage"):
        assert again.value(name) == pytest.approx(run.value(name), abs=1e-3)
    assert rows(again, "drift")["verbal"]["change"] == pytest.approx(run.value("auroc_change"), abs=1e-3)
    assert "is an input" in cli("knowing", "train", "o/model", *shared, "--out", "o").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train", "m"), "--out"),
        (("measure", "m", "--base", "b"), "give --before"),
        (("measure", "m", "--grader", "exact"), "expected aliases"),
        (("measure", "m", "--target-accuracy", 90), "less than 1"),
    ],
)
def test_bad_usage_is_explained(cli, words, message):
    run = cli("knowing", *words, "--questions", "items.jsonl")
    assert (run.status, message in run.err) == (2, True), run.err


@pytest.mark.slow
def test_the_demo_loses_its_self_assessment_and_gets_it_back(cli):
    run = cli("demo", "knowing", "--json")
    assert run.value("lost_share_unreplayed") <= 0.25
    assert run.value("auroc_change") <= -0.12
    assert run.value("channel_auroc") >= 0.78
    assert run.value("auroc") >= 0.92
    assert run.value("ece") <= 0.09
    assert run.value("policy_accuracy") >= 0.5


def test_mmlus_layout_is_graded_by_the_choice(cli, endpoint):
    rows = [{"question": f"item {n}", "subject": "s", "choices": [*"wxyz"], "answer": n % 4} for n in range(12)]
    write_records(Path("items.jsonl"), rows)

    def answer(request):
        n = int(request["messages"][0]["content"].split()[1])
        return "ABCD"[n % 4] if n < 5 else f"It is {'wxyz'[(n + (n >= 10)) % 4]}."

    assert cli(*REMOTE, "--base-url", endpoint(answer), "--samples", 1).value("accuracy") == pytest.approx(10 / 12)


def one_model(served, scored=False):
    def answer(request):
        n = sum(map(ord, request["messages"][0]["content"]))
        logprobs = (
            {"content": [{"token": "x", "logprob": -int(request["messages"][0]["content"][5:7]) / 9}]}
            if scored
            else None
        )
        return 200, {"model": served(request), "choices": [{"message": {"content": f"w{n}"}, "logprobs": logprobs}]}

    return answer


@pytest.mark.parametrize(
    ("before", "answer", "message"),
    [
        ("new", with_log_probabilities, "--before names the model under test"),
        ("old", one_model(lambda _: "model.gguf"), 'the server calls both "model.gguf"'),
        ("old", one_model(lambda request: request["model"]), "the server answers to any name"),
        ("old", one_model(lambda request: request["model"], scored=True), "its probability are the same"),
    ],
)
def test_a_model_is_not_compared_with_itself(cli, endpoint, before, answer, message):
    run = cli(*REMOTE, "--base-url", endpoint(answer), "--before", before)
    assert run.status == 2
    assert message in " ".join(run.err.split())


def test_two_models_that_answer_alike_are_compared(cli, endpoint):
    def answer(request):
        return "w1" if request["model"] in ("old", "new") else (404, {"error": {"message": "No such model."}})

    assert cli(*REMOTE, "--base-url", endpoint(answer), "--before", "old", "--samples", 1).value("gained") == 0
    old = endpoint(lambda request: with_log_probabilities(request | {"model": "old"}))
    run = cli(*REMOTE, "--base-url", endpoint(with_log_probabilities), "--before", "new", "--before-base-url", old)
    assert run.value("gained") == 20


@pytest.mark.slow
def test_reasoning_switches_reach_the_model_alone_and_part_it_from_a_baseline(cli, endpoint):
    sent = {}

    def answer(request):
        sent[request["model"]] = request.get("chat_template_kwargs"), request.get("reasoning_effort")
        return "yes" if request["model"] == "grader" else with_log_probabilities(request)

    address = endpoint(answer)
    switches = ("--template-option", "enable_thinking=False", "--request-field", "reasoning_effort=low")
    cli(*REMOTE, "--base-url", address, "--grader", "model:grader", "--grader-base-url", address, *switches)
    assert sent == {"new": ({"enable_thinking": False}, "low"), "grader": (None, None)}

    check = '[[check]]\nid = "k"\ncommand = "knowing measure"\nmodel = "new"\nquestions = "items.jsonl"\n'
    check += f'base_url = "{address}"\n'
    Path("suite.toml").write_text(check + "regress = { accuracy = 0.5 }\n")
    assert cli("check", "suite.toml", "--first-release", "--out", "old").status == 0
    assert cli("check", "suite.toml", "--baseline", "old", "--out", "same").status == 0
    Path("suite.toml").write_text(check + 'regress = { accuracy = 0.5 }\ntemplate_option = ["enable_thinking=false"]\n')
    run = cli("check", "suite.toml", "--baseline", "old", "--out", "switched")
    assert run.status == 1
    assert "template_option was" in " ".join((run.out + run.err).split())


def test_two_spellings_of_this_machine_are_one_server(cli, endpoint):
    address = endpoint(with_log_probabilities)
    other = address.replace("127.0.0.1", "localhost")
    run = cli(*REMOTE, "--base-url", address, "--before", "new", "--before-base-url", other)
    assert (other != address, run.status, "are one model" in run.err) == (True, 2, True)
