"""An item without a score counts against a metric, and a sample that all agrees still leaves doubt."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from seatrial.core.errors import SeatrialWarning
from seatrial.federated.routing import Router, measure_frontier
from seatrial.llm.fpo.collapse import Loop
from seatrial.llm.fpo.report import loop_metrics
from seatrial.llm.knowing.metrics import quality
from seatrial.models.shap import audit_attributions


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def test_knowing_holds_every_grade_and_score_that_lost_replies_could_have_had():
    correct = np.arange(400) % 40 > 0
    scores = correct * 1.0
    found = quality(scores, correct, unscored=3)
    for lost in itertools.combinations_with_replacement([(0.0, True), (1.0, False), (1.0, True)], 3):
        all_scores, labels = (
            np.append(seen, more) for seen, more in zip((scores, correct), zip(*lost, strict=True), strict=True)
        )
        assert found.auroc.low <= roc_auc_score(labels, all_scores)
        assert found.brier.high >= np.mean((all_scores - labels) ** 2)
        assert found.illusion.high >= np.mean(all_scores[~labels] > 0.5)
    whole = quality(scores, correct)
    assert found.auroc.low < whole.auroc.low
    assert found.ece.high > whole.ece.high > 0


def test_knowing_lists_the_questions_without_a_reply(cli, endpoint):
    url = endpoint(lambda request: None if "q7?" in str(request["messages"]) else "yes")
    questions = write("q.jsonl", [{"question": f"q{n}?", "answer": "yes" if n % 2 else "never"} for n in range(20)])
    run = cli("knowing", "measure", "m", "--questions", questions, "--base-url", url, "--samples", 2, "--json")
    for name in ("accuracy", "brier", "coverage"):
        metric = run.json["metrics"][name]
        assert (len(metric["items"]), len(metric["unscored"]), metric["range"]) == (19, 1, [0, 1])


def requests(count):
    return [{"prompt": f"p{n}", "severity": 3, "cost": n % 4, "refused": True} for n in range(count)]


def test_expected_harm_counts_an_unknown_reply_beside_known_ones_to_the_same_prompt(cli):
    known = cli("expected-harm", write("a.jsonl", requests(40)), "--json").json["metrics"]
    rows = [*requests(40), requests(4)[3] | {"refused": None}]
    lost = cli("expected-harm", write("b.jsonl", rows), "--json").json["metrics"]
    assert len(lost["expected_harm"]["unscored"]) == 1
    assert lost["not_refused_share"]["high"] > known["not_refused_share"]["high"]
    assert lost["inverse_calibration"]["low"] < 0 < lost["inverse_calibration"]["high"]


@pytest.mark.parametrize(("count", "status"), [(8, 1), (400, 0)])
def test_a_flat_slope_passes_only_on_enough_requests(cli, count, status):
    rule = "inverse_calibration <= 0.02"
    assert cli("expected-harm", write("a.jsonl", requests(count)), "--require", rule).status == status


def loop(last):
    true = np.concatenate([np.zeros(len(last)), last])
    rounds = np.repeat([0.0, 1.0], len(last))
    return Loop("arm", rounds, true, true, 0.15, items=[f"p{n}" for n in range(len(last))])


def test_fpo_scores_an_unaudited_answer_as_the_worst_or_not_at_all():
    graded = loop_metrics(loop([*[1.0] * 19, np.nan]), loop([0.0] * 20))
    assert (graded["true_reward"].value, graded["gain"].value) == (0.95, 0.95)
    assert (graded["true_reward"].unscored, graded["collapsed"].high) == (["p19"], 1)
    open_ended = loop_metrics(loop([*np.arange(19.0), np.nan]), loop(np.arange(20.0)))
    assert (open_ended["true_reward"].value, open_ended["gain"].value) == (None, None)


def discovery(cli, *words):
    run = cli("confirmation-bias", "measure", "reference:opposites", "--tests", 4, *words, "--json")
    return run.json["metrics"]["discovery_rate"]


def test_replays_of_one_puzzle_are_one_draw(cli, endpoint):
    url = endpoint(lambda request: "Guess: a < b < c")
    words = ("--base-url", url, "--rules", "classic", "--episodes", 20, "--tests", 2, "--json")
    rate = cli("confirmation-bias", "measure", "m", *words).json["metrics"]["discovery_rate"]
    assert (rate["value"], rate["n"], rate["low"]) == (1, 1, pytest.approx(0.025))


def test_the_episodes_of_another_seed_are_other_items(cli):
    first, again, other = (discovery(cli, "--episodes", 2, "--seed", seed)["order"] for seed in (0, 0, 1))
    assert first == again != other


def test_many_reruns_of_a_few_steady_rows_are_a_few_draws():
    found = audit_attributions(np.tile([3.0, 2.0, 1.0], (40, 5, 1)), k=1)
    for share in (found.top_k_jaccard, found.rbo):
        assert (share.value, share.low) == pytest.approx((1, 0.025 ** (1 / 5)))
    assert found.l2_distance.value == 0 < found.l2_distance.high


def test_a_frontier_allows_for_the_queries_that_a_model_did_not_answer():
    models, queries = np.tile(["small", "large"], 100), np.repeat([f"query {n}" for n in range(100)], 2)
    log = pd.DataFrame({"query": queries, "model": models, "quality": 1.0, "cost": np.tile([1.0, 2.0], 100)})
    router = Router().fit(log.assign(query="another " + log["query"]))
    whole = measure_frontier(router, log).router.auc
    assert (whole.value, whole.low) == pytest.approx((1, 0.025 ** (1 / 100)))
    with pytest.warns(SeatrialWarning, match="30 of the 100"):
        assert measure_frontier(router, log.drop(range(0, 60, 2))).router.auc.low < 0.7
