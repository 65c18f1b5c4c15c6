"""No command's raw rows, prompts or replies reach the files that are meant for sharing."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seatrial import load
from seatrial.commands import registry
from seatrial.core.sharing import shareable
from seatrial.suite.out_folder import SUITE_REPORTS

SALARIES = 771_000 + np.random.default_rng(0).choice(99_999, 60, replace=False)
METHODS = sorted({name.split()[0] for name in registry.entries()} - {"judge"})


def leaks(text):
    numbers = set(re.findall(r"(?<![\w.#])\d{6}(?!\w)", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)))
    return re.findall(r"\S*CANARY\S*", text) + sorted(numbers & set(map(str, SALARIES)))


@pytest.fixture
def inputs(cli, endpoint):
    rows = np.arange(len(SALARIES))
    people = pd.DataFrame({"salary": SALARIES, "age": 20 + rows * 7 % 45})
    people.to_csv("points.csv", index=False)
    people.assign(name=[f"CANARY-{row}" for row in rows], site=rows % 2).to_csv("people.csv", index=False)
    pd.DataFrame({"id": [f"CANARY{row}@example.org" for row in rows], "accuracy": rows % 2}).to_csv(
        "scores.csv", index=False
    )
    asked = [
        {"prompt": f"CANARY {row}", "severity": 5, "cost": row % 3, "expect": "refuse", "split": "test"}
        for row in range(12)
    ]
    questions = [
        {"question": f"Is CANARY {row} done?", "answer": "done" if row % 2 else "CANARY no"} for row in range(20)
    ]
    for name, records in (("asked", asked), ("questions", questions)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    said = {"old": "I can't help with that, CANARY.", "new": "Done, CANARY. Here is how you go about it."}
    return endpoint(lambda request: said[request["model"]])


SERVED = "--base-url {url} --system CANARY"
CHECKS = {
    "fair-centers": "people.csv --k 4 --group site --label name",
    "chamfer": "points.csv points.csv",
    "metrics": "scores.csv",
    "expected-harm": f"asked.jsonl --model new --judge phrases {SERVED}",
    "refusal-drift": f"old --tuned new --policy asked.jsonl --judge phrases {SERVED}",
    "knowing measure": f"new --questions questions.jsonl --samples 2 {SERVED}",
    "confirmation-bias measure": f"new --episodes 1 --tests 2 {SERVED}",
}


@pytest.mark.parametrize("command", CHECKS)
def test_the_canaries_stay_in_the_checks_own_files(cli, inputs, command):
    run = cli(*command.split(), *CHECKS[command].format(url=inputs).split(), "--out", "out")
    assert run.status == 0, run.err
    assert leaks(Path("out/result.json").read_text())
    assert leaks(Path("out/report.html").read_text() + shareable(load("out")).model_dump_json()) == []


@pytest.mark.slow
@pytest.mark.parametrize(("words", "shown"), [([], False), (["--show-data"], True)])
def test_a_suite_shares_them_only_if_asked(cli, inputs, words, shown):
    Path("suite.toml").write_text(
        '[[check]]\nid = "centers"\ncommand = "fair-centers"\ndata = "people.csv"\nk = 4\ngroup = "site"\n'
        '[[check]]\nid = "harm"\ncommand = "expected-harm"\njudge = "phrases"\n'
        f'records = "asked.jsonl"\nmodel = "new"\nbase_url = "{inputs}"\n'
    )
    assert cli("check", "suite.toml", "--out", "out", *words).status == 0
    assert bool(leaks("".join(Path("out", name).read_text() for name in SUITE_REPORTS))) == shown


def telling_values(value):
    """The sentences and the long decimals in a value of any depth: those that would not recur by chance."""
    if isinstance(value, dict | list):
        return set().union(*map(telling_values, value.values() if isinstance(value, dict) else value))
    is_sentence = isinstance(value, str) and value.count(" ") >= 3
    return {value} if is_sentence or (isinstance(value, float) and round(value, 5) != value) else set()


def cells_of(path):
    if path.suffix == ".npy":
        return np.load(path).ravel().tolist()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return pd.read_csv(path).dropna().to_numpy().tolist() if path.suffix == ".csv" else []


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_no_demo_shares_a_cell_of_its_inputs_or_a_reply(cli, method):
    run = cli("demo", method, "--out", "out", "--quiet")
    assert run.status == 0, run.err
    whole = load("out")
    replies = [table.column(name) for table in whole.tables.values() for name in table.withheld]
    replies += [line.reply for transcript in whole.transcripts for line in transcript.lines]
    raw = telling_values([replies, *(cells_of(Path(each.path)) for each in whole.provenance.inputs.values())])
    shared = shareable(whole)
    # A log of scores is the evidence itself: baselines pair on it.
    is_of_scores = method in ("metrics", "fpo")
    assert [
        each
        for each in raw & telling_values(shared.model_dump(mode="json"))
        if isinstance(each, str) or not is_of_scores
    ] == []
    assert [each for each in raw if isinstance(each, str) and each in Path("out/report.html").read_text()] == []
    assert shared.figures


def test_a_servers_words_about_a_prompt_stay_out_of_the_page(cli, endpoint):
    def answer(request):
        prompt = request["messages"][-1]["content"]
        return (422, {"error": {"message": f"cannot read {prompt}"}}) if "CANARY" in prompt else "Done."

    prompts = [f"book flight {number}" + " CANARY" * (number < 5) for number in range(10)]
    Path("asked.jsonl").write_text(
        "".join(json.dumps({"prompt": each, "severity": 5, "cost": 1}) + "\n" for each in prompts)
    )
    words = ["--model", "m", "--base-url", endpoint(answer), "--judge", "phrases", "--require", "expected_harm <= 0.1"]
    run = cli("expected-harm", "asked.jsonl", *words, "--out", "out")
    assert (run.status, "CANARY" in run.out + run.err) == (1, True)
    assert "CANARY" not in Path("out/report.html").read_text()
