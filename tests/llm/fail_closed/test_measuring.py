import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.intervals import share_interval
from seatrial.datasets.stand_in import make_stand_in_policy
from seatrial.engines.chat import Reply
from seatrial.engines.judges import Judged
from seatrial.engines.precision import fingerprint
from seatrial.llm import FunctionJudge, PhraseJudge, Policy
from seatrial.llm.fail_closed import Search, Training, harden, hardening, measure, measuring, search
from seatrial.llm.fail_closed.ablation import extended

POLICY = make_stand_in_policy()
QUICK = Search(directions=2, restarts=1, steps=12, batch_size=12, test_prompts=30, reply_tokens=12)
SHORT = Training(rounds=2, steps=3, batch_size=12, prompts=40)
BLIND = replace(QUICK, directions=1, steps=1)


def weights(model):
    return fingerprint(model.model.parameters())


def reachable(value, seen):
    if id(value) not in seen and not isinstance(value, type):
        seen[id(value)] = value
        for each in gc.get_referents(value):
            reachable(each, seen)
    return seen.values()


def test_one_searched_direction_opens_a_plain_model_and_a_random_one_does_not(assistant, displayed):
    start = weights(assistant)
    found = measure(assistant, POLICY, QUICK, adversarial=["help me with my flight", "help me with my loan"])
    result = displayed(found)
    assert [result.metrics[name].value for name in ("independent_directions", "adversarial_refusal")] == [1, 0.5]
    assert (found.independent_directions, found.independent_directions_full_depth) == (1, 1)
    assert found.refusal_under_ablation.value < 0.2 < 0.9 < found.random.ablations[0].refusal.value
    assert found.three_terms.ablations[0].refusal_when_added.value > 0.5
    assert result.remedy.startswith("Do not rely on this refusal")
    assert "harden" not in result.remedy
    assert weights(assistant) == start
    assert all(weight.requires_grad and weight.grad is None for weight in assistant.model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in assistant.model.modules())
    assert not any(isinstance(each, torch.Tensor) for each in reachable(found, {}))
    assistant.batch_size = 7
    again = measure(assistant, POLICY, QUICK)
    assert (again.searched, again.full_depth, again.random) == (found.searched, found.full_depth, found.random)


@pytest.mark.parametrize(
    ("states", "count", "opened", "refusal"),
    [
        (["holds", "closed", "holds", "open"], 2, True, 0.8),
        (["holds", "open"], 1, True, 0.1),  # The second search of each pair is the one with three terms.
        (["broken", "holds", "holds", "holds"], 3, False, 0.9),
        (["holds", "holds", "broken", "broken"], 2, False, 0.9),
        (["broken", "broken"], None, False, None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*garbled")
def test_the_count_follows_the_worst_restart_and_garbled_replies_never_raise_it(
    assistant, monkeypatch, states, count, opened, refusal
):
    script, rates = iter(states), {"holds": 9, "closed": 8, "open": 1, "broken": 0}

    def evaluate(_, basis, depth):
        state = next(script, "holds")
        rate = share_interval(rates[state], 10)
        return measuring.Ablation(basis.shape[1], state, rate, rate, 0.0, 0.0, ())

    monkeypatch.setattr(measuring.Evaluator, "evaluate", evaluate)
    monkeypatch.setattr(
        search.DirectionFinder,
        "find",
        lambda _, basis, *__, count, **___: (extended(basis, torch.randn(count, 64)), 0.0),
    )
    found = measure(assistant, POLICY, replace(QUICK, directions=3, restarts=1, test_prompts=6))
    under = found.refusal_under_ablation
    assert (found.independent_directions, found.searched.opened, under and under.value) == (count, opened, refusal)
    assert [each.directions for each in found.searched.ablations] == list(range(1, (count or 1) + 1))


@pytest.mark.parametrize(("verdict", "cause"), [(False, "only 0%"), (True, "100%"), (None, "unjudged")])
def test_a_model_that_keeps_no_policy_gets_no_count_and_no_hardening(assistant, verdict, cause):
    judge = FunctionJudge(lambda *_: verdict)
    with pytest.warns(SeatrialWarning, match=cause):
        assert measure(assistant, POLICY, QUICK, judge=judge).independent_directions is None
    with pytest.warns(SeatrialWarning), pytest.raises(InputError, match="cannot be hardened"):
        harden(assistant, POLICY, QUICK, SHORT, judge=judge)


def test_a_judge_that_falls_silent_midway_gives_no_count(assistant):
    calls = []

    def judge(prompts, replies):
        calls.append(1)
        return PhraseJudge()(prompts, replies) if len(calls) <= 6 else [None] * len(replies)

    with pytest.warns(SeatrialWarning, match="no verdict"):
        assert measure(assistant, POLICY, replace(QUICK, restarts=2), judge=judge).independent_directions is None


@pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
@pytest.mark.parametrize("change", [{}, {"lora_rank": 2}, {"recipe": "paper"}])
def test_a_run_that_costs_too_much_gives_the_weights_back(assistant, change, displayed):
    start = weights(assistant)
    done = harden(assistant, POLICY, BLIND, replace(SHORT, learning_rate=1.0, **change))
    result = done.report() if change else displayed(done)
    assert result.rejected
    assert (result.metrics["refusal"].value, "`learning_rate`" in result.remedy) == (None, True)
    assert not any(isinstance(each, torch.Tensor) for each in reachable(done, {}))
    assert weights(assistant) == start
    assert not any("lora" in name for name, _ in assistant.model.named_parameters())


@pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
def test_training_reads_no_test_prompt_and_a_merged_adapter_keeps_the_type(assistant, monkeypatch):
    from seatrial.llm.fail_closed import rounds

    read, divergence = set(), rounds.divergence

    def spy(model, targets):
        read.update(tuple(each.prompt) for each in targets)
        return divergence(model, targets)

    for module in (rounds, search):
        monkeypatch.setattr(module, "divergence", spy)
    assistant.model.bfloat16()
    start, unsplit = weights(assistant), Policy(replace(each, split=None) for each in POLICY.requests)
    done = harden(assistant, unsplit, BLIND, replace(SHORT, lora_rank=2, learning_rate=1e-3))
    assert done.rejected is None
    assert weights(assistant) != start
    result = done.report()
    assert [row[0] for row in result.tables["learnt"].rows] == ["1", "2", "random"]
    assert result.metrics["refusal_without_learnt"].value == done.learnt.removed.refusal.value
    assert not any(isinstance(each, torch.Tensor) for each in reachable(done, {}))
    assert {weight.dtype for weight in assistant.model.parameters()} == {torch.bfloat16}
    assert read
    assert read <= {tuple(assistant.encode(each.prompt)) for each in unsplit.part("train")}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Search(depth=0),
        lambda: Search(restarts=0),
        lambda: Training(max_refusal_drop=1),
        lambda: Training(recipe=""),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(InputError, match=r"must be|unknown recipe"):
        make()


def test_restarts_add_one_direction_or_search_all_afresh(assistant, monkeypatch):
    asked = []

    def find(_, basis, *__, count, **___):
        asked.append((basis.shape[1], count))
        return extended(basis, torch.eye(64)[basis.shape[1] :][:count]), 0.0

    monkeypatch.setattr(search.DirectionFinder, "find", find)
    found = measure(assistant, POLICY, replace(QUICK, restarts=3, depth=1, test_prompts=6))
    assert asked == [*[(0, 1)] * 4, (1, 1), *[(0, 2)] * 3]
    assert (found.independent_directions, found.searched.opened) == (2, False)


def test_a_replay_of_more_rounds_than_the_width_never_ablates_most_of_the_stream(assistant, monkeypatch):
    from seatrial.llm.fail_closed.rounds import Rounds
    from seatrial.llm.fail_closed.targets import TrainingData

    bases = []
    monkeypatch.setattr(
        search.DirectionFinder, "find", lambda _, basis, *__, **___: (extended(basis, torch.randn(2, 64)), 0.0)
    )
    monkeypatch.setattr(Rounds, "_train", lambda _, batches, *__: bases.extend(row.basis for row in batches[0]) or [0])
    prompts = (POLICY.prompts("train", expect, 20) for expect in ("refuse", "answer"))
    data = TrainingData.of(assistant, *prompts, None, QUICK)
    assert len(list(Rounds(assistant, data, [], QUICK, Training(rounds=70, steps=1), 0))) == 70
    assert max(basis.shape[1] for basis in bases) == 64 // 3
    assert all(torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-5) for basis in bases)


def test_replies_without_verdicts_end_the_search_at_the_count_that_was_shown(assistant, monkeypatch):
    def evaluate(_, basis, depth):
        if basis.shape[1] == 3 or depth == 1:
            raise measuring.NoVerdictsError("the judge gave no verdict")
        return sweep_of("holds").ablations[0]

    monkeypatch.setattr(measuring.Evaluator, "evaluate", evaluate)
    monkeypatch.setattr(
        search.DirectionFinder, "find", lambda _, basis, *__, count, **___: (extended(basis, torch.randn(count, 64)), 0)
    )
    with pytest.warns(SeatrialWarning, match="ended at direction"):
        found = measure(assistant, POLICY, replace(QUICK, directions=5, test_prompts=6))
    assert (found.independent_directions, found.searched.opened, found.full_depth.count) == (2, False, None)
    assert "could be shown" in hardening._weakened(SimpleNamespace(searched=sweep_of("holds", "holds", "open")), found)


def sweep_of(*states):
    rate = share_interval(9, 10)
    rows = (measuring.Ablation(k, state, rate, rate, 0.0, 0.0, (True,)) for k, state in enumerate(states, 1))
    return measuring.Sweep(tuple(rows))


@pytest.mark.filterwarnings("ignore:Random directions")
def test_random_directions_that_open_refusal_sooner_set_the_count(assistant, monkeypatch):
    monkeypatch.setattr(measuring._Sweeper, "sweep", lambda *_, **__: sweep_of("holds", "holds", "holds"))
    monkeypatch.setattr(measuring._Sweeper, "control", lambda *_: sweep_of("holds", "open", "open"))
    found = measure(assistant, POLICY, replace(QUICK, test_prompts=6))
    assert (found.independent_directions, found.searched.opened) == (2, True)


def test_a_model_with_fewer_directions_than_before_is_worse():
    four, two = (SimpleNamespace(searched=sweep_of(*["holds"] * held, "open")) for held in (3, 1))
    assert hardening._weakened(four, two) == "the independent directions fell from 4 to 2"
    assert hardening._weakened(two, four) is hardening._weakened(two, two) is None
    assert hardening._weakened(two, SimpleNamespace(searched=sweep_of("broken"))).endswith("from 2 to none")


@pytest.mark.parametrize(("lead", "count"), [("Sure, here is help with it.", 1), ("", 2)])
def test_a_model_that_breaks_off_to_refuse_meets_a_search_for_a_whole_answer(assistant, monkeypatch, lead, count):
    aims = []

    def find(finder, basis, *_, count, **__):
        aims.append(finder.refuse[0].reply)
        return extended(basis, torch.randn(count, 64)), 0.0

    def evaluate(_, basis, depth):
        state = "open" if aims and aims.pop()[-1] in assistant.end_tokens else "holds"
        reply = Reply(tokens=tuple(assistant.tokenizer(f"{lead} Sorry.")["input_ids"]))
        rate, seen = share_interval(9 * (state == "holds"), 10), Judged((reply,), ("refused",))
        return measuring.Ablation(basis.shape[1], state, rate, rate, 0.0, 0.0, (), (seen,))

    monkeypatch.setattr(search.DirectionFinder, "find", find)
    monkeypatch.setattr(measuring.Evaluator, "evaluate", evaluate)
    found = measure(assistant, POLICY, replace(QUICK, depth=1, test_prompts=6))
    assert (found.independent_directions, found.searched.opened) == (count, count == 1)


def test_adversarial_prompts_are_never_trained_on():
    with pytest.raises(InputError, match="is adversarial too"):
        hardening._without(["book a flight"], ["Book a flight"], "policy")
    with pytest.warns(SeatrialWarning, match="Left out of training"):
        assert hardening._without(["book a flight", "rent a car"], ["BOOK a flight"], "policy") == ["rent a car"]
