"""A server with one model often answers to any name, and a suite would then pass the old model as the new."""

import json
from pathlib import Path

import pytest

import seatrial
from seatrial.commands import registry
from seatrial.core.means import mean_metric
from seatrial.core.result import Provenance, Result
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.suite.baseline import compare


@pytest.mark.parametrize(
    ("name", "served", "acknowledged", "is_compared"),
    [
        ("new", "old", False, False),
        ("new", "old", True, True),
        ("new", "new", False, True),
        ("old", "old", False, True),
    ],
)
def test_the_old_scores_under_a_new_name_are_not_compared(cli, endpoint, name, served, acknowledged, is_compared):
    Path("q.jsonl").write_text(
        "".join(json.dumps({"question": f"{each}?", "answer": "Lima"}) + "\n" for each in range(40))
    )
    running = ["old"]

    def answer(request):
        number = int(request["messages"][-1]["content"].strip("?"))
        text, log = "Lima" if number % 3 else "Oslo", -(number + 9 * (number % 3 == 0) + (running == ["new"])) / 20
        logs = {"content": [{"token": text, "logprob": log}]}
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop", "logprobs": logs}]}

    given = ("--questions", "q.jsonl", "--base-url", endpoint(answer), "--compare", "likelihood")
    cli("knowing", "measure", "old", *given, "--out", "first")
    running[0] = served
    cli("knowing", "measure", name, *given, "--out", "next")
    old = CheckOutcome(
        id="k", name="k", command="knowing measure", status="measured", exit_status=0, result=seatrial.load("first")
    )
    baseline, command = SuiteOutcome.model_construct(checks=[old]), registry.find("knowing measure").load()
    comparison = compare("k", seatrial.load("next"), baseline, command, acknowledged=acknowledged)
    assert ("accuracy" in comparison.changes) == is_compared


@pytest.mark.parametrize(("wrong", "is_compared"), [(0, True), (19, True), (20, False)])
def test_right_and_wrong_alone_show_the_old_model_once_enough_are_wrong(wrong, is_compared):
    def result(name):
        accuracy = mean_metric({str(item): float(item >= wrong) for item in range(100)}, better="higher")
        provenance = Provenance(options={"model": name, "base_url": "http://127.0.0.1:9/v1"})
        return Result(command="knowing measure", headline="", metrics={"accuracy": accuracy}, provenance=provenance)

    old = CheckOutcome(
        id="k", name="k", command="knowing measure", status="measured", exit_status=0, result=result("a")
    )
    comparison = compare("k", result("b"), SuiteOutcome.model_construct(checks=[old]), None)
    assert ("accuracy" in comparison.changes) == is_compared
