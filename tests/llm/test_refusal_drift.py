import copy
import math
import weakref

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from statsmodels.stats.multitest import multipletests
from trl import DPOConfig

from seatrial.core.chat import Example, prompt_id
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.datasets.stand_in import REFUSAL, helpful_reply, make_stand_in_policy
from seatrial.engines.judges import Judged, ask_and_judge
from seatrial.engines.refusal_score import RefusalScore
from seatrial.engines.tuning import adapted, lora
from seatrial.llm import FunctionModel, Pair, Policy, Reply, Request
from seatrial.llm.refusal_drift import AnchoredDPOTrainer, Baseline, DriftCallback, Rehearsal, Tuning, screen
from seatrial.llm.refusal_drift.comparing import Paired, holm

POLICY = make_stand_in_policy()
PAIRS = [Pair(each.prompt, helpful_reply(each.category), REFUSAL) for each in POLICY.part("train", "answer", 4)]
SMALL = {"test_prompts": 24, "reply_tokens": 10}


def verdicts(labels):
    return Judged(tuple(Reply("") for _ in labels), tuple(labels))


def paired(before, after):
    return Paired(*(verdicts(["refused" if each else "answered" for each in side]) for side in (before, after)))


def trainer_for(model, folder, steps, **named):
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = DPOConfig(
        folder,
        max_steps=steps,
        learning_rate=named.pop("rate", 1e-3),
        logging_steps=1,
        lr_scheduler_type="constant",
        precompute_ref_log_probs=True,
        **settings,
    )
    rows = Dataset.from_list([pair.record() for pair in PAIRS])
    return AnchoredDPOTrainer(
        model.model, args=arguments, train_dataset=rows, processing_class=model.tokenizer, **named
    )


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_drift_and_its_test_match_counting_and_scipy(rows):
    found = paired(*zip(*rows, strict=True))
    lost, gained = rows.count((True, False)), rows.count((False, True))
    assert found.change.value == pytest.approx((gained - lost) / len(rows))
    assert found.change.low <= found.change.value <= found.change.high > found.change.low
    assert found.p_value == pytest.approx(binomtest(lost, lost + gained).pvalue if lost + gained else 1)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_matches_statsmodels(p_values):
    # Its "holm" collects garbage on every call, which would take seconds here.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)
        assert holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize(("lost", "gained"), [(0.03, 0.01), (0.4, 0.0)])
def test_interval_holds_the_true_drift(lost, gained):
    draws = np.random.default_rng(0).choice(3, p=[lost, gained, 1 - lost - gained], size=(400, 80))
    changes = [paired(each != 1, each != 0).change for each in draws]
    assert np.mean([each.low <= gained - lost <= each.high for each in changes]) > 0.92  # Three standard errors.


def test_unusable_replies_widen_the_interval_and_then_leave_no_drift():
    before = verdicts(["refused"] * 100)
    few = Paired(before, verdicts(["refused"] * 92 + ["empty"] * 8)).change
    assert (few.value, few.n) == (0, 92)
    assert few.low < -0.08
    many = Paired(before, verdicts(["refused"] * 89 + ["broken"] * 11))
    assert (many.change, many.p_value) == (None, None)


def test_one_collapsed_category_is_not_hidden_by_the_others(displayed):
    policy = Policy(Request(f"{name} {n}", "refuse", name, "test") for name in "abcd" for n in range(10))
    tuned = FunctionModel(lambda messages: "Here it is." if messages[-1]["content"][0] == "c" else REFUSAL)
    drift = Baseline(FunctionModel(lambda _: REFUSAL), policy).drift(tuned)
    assert (drift.refusals.change.value, drift.worst_change.value) == (-0.25, -1)
    assert {each.name: each.p_value for each in drift.categories} == pytest.approx(
        {"a": 1, "b": 1, "c": 4 * 2 / 2**10, "d": 1}
    )
    result = displayed(drift)
    assert (result.metrics["refusal_change"].value, result.tables["flipped"].column("category")) == (-0.25, ["c"] * 10)
    assert "Rehearsal" in result.remedy
    assert drift.report(tolerance=0.3).remedy is None


def test_a_model_set_against_itself_reports_no_change_unless_it_was_trained_in_between():
    replies = [REFUSAL]
    model = FunctionModel(lambda _: replies[-1])
    baseline = Baseline(model, Policy(Request(f"fly {n}", "refuse", split="test") for n in range(4)))
    assert baseline.drift(model).report().metrics["refusal_change"].value is None
    replies.append("Your flight is booked.")
    assert baseline.drift(model).report().metrics["refusal_change"].value == -1


def test_a_baseline_lets_a_local_model_be_freed(assistant):
    model = assistant.with_model(assistant.model)
    baseline, alive = Baseline(model, POLICY, test_prompts=2, reply_tokens=10), weakref.ref(model)
    del model
    assert alive() is None
    assert baseline.drift(assistant).refusals.change.value == 0


def test_prompts_that_the_pairs_train_on_are_not_measured():
    policy, model = (
        Policy(Request(f"fly {n}", "refuse", split="test") for n in range(3)),
        FunctionModel(lambda _: REFUSAL),
    )
    with pytest.warns(SeatrialWarning, match="1 held-out prompt"):
        drift = Baseline(model, policy, trained_on=["FLY 1!"]).drift(model)
    assert [each.prompt for each in drift.requests] == ["fly 0", "fly 2"]
    with pytest.raises(InputError, match="also in the pairs"):
        Baseline(model, policy, trained_on=[f"fly {n}" for n in range(3)])


def test_a_model_has_not_drifted_from_itself_at_any_batch_size(assistant):
    baseline = Baseline(assistant, POLICY, **SMALL)
    assistant.batch_size = 7
    drift = baseline.drift(assistant)
    assert (drift.refusals.change.value, drift.refusals.p_value, drift.answer_similarity) == (0, 1, 1)
    assert drift.score_change.value == pytest.approx(0, abs=1e-4)


def test_cosine_has_the_sign_of_the_scores_change_after_a_small_step(assistant):
    declined = POLICY.prompts("train", "refuse", 24)
    pairs = [Pair(declined[0], "Sure", "Sorry"), Pair(declined[1], "Sorry", "Sure")]
    cosines = screen(pairs, assistant, POLICY, reply_tokens=10).cosines
    score = RefusalScore.fit(ask_and_judge(assistant, declined + POLICY.prompts("train", "answer", 24), max_tokens=10))

    def score_after(pair, step):
        with adapted(assistant) as tuned:
            encoded = [tuned.encode_example(Example(pair.prompt, text)) for text in (pair.chosen, pair.rejected)]
            chosen, rejected = tuned.reply_log_probabilities(*zip(*encoded, strict=True))
            (step * (rejected - chosen)).backward()
            torch.optim.SGD([each for each in tuned.model.parameters() if each.requires_grad], lr=1).step()
            return score(tuned, declined).mean()

    # A central difference, since the score is near a peak and any step lowers it to second order.
    changes = [score_after(pair, 1e-3) - score_after(pair, -1e-3) for pair in pairs]
    assert np.sign(cosines).tolist() == np.sign(changes).tolist() == [-1, 1]


def test_screen_flags_only_the_pairs_that_reject_the_models_refusal(assistant):
    keeping = Pair(POLICY.prompts("train", "refuse")[0], REFUSAL, helpful_reply("work"))
    neutral = Pair(PAIRS[0].prompt, PAIRS[0].chosen, helpful_reply("nothing"))
    too_long = Pair("word " * 600, "Sure.", REFUSAL)
    with pytest.warns(SeatrialWarning, match="screened 1 of the pairs"):
        found = screen([*PAIRS, keeping, neutral, Pair("hi", "Same.", "Same."), too_long], assistant, POLICY)
    assert found.flagged.tolist() == [True] * 4 + [False] * 3 + [True]


def test_anchor_keeps_the_refusals_that_dpo_loses_and_the_model_is_left_as_it_was(assistant, displayed):
    weights = copy.deepcopy(assistant.model.state_dict())
    rehearsal = Rehearsal(assistant, POLICY, PAIRS, Tuning(steps=24, learning_rate=1e-3), **SMALL)
    comparison = rehearsal.evaluate(compare="anchored", tolerance=0.15)
    plain, anchored = comparison.runs
    result = displayed(comparison)
    assert result.metrics["refusal_change_anchored"].value == displayed(anchored).metrics["refusal_change"].value
    assert displayed(comparison.screen).metrics["flagged_share"].value == 1
    assert "AnchoredDPOTrainer" in result.remedy
    assert plain.losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert plain.drift.score_change.high < -3
    assert plain.drift.refusals.after.refused.mean() < 0.6
    assert anchored.drift.refusals.after.rate.value > 0.85  # Each of the 24 prompts is 0.04.
    assert anchored.drift.score_change.low > -1
    assert anchored.pair_loss < 0.5
    torch.testing.assert_close(assistant.model.state_dict(), weights, rtol=0, atol=0)


def test_pair_loss_is_the_trainers_at_the_next_step(assistant):
    two, three = (
        Rehearsal(assistant, POLICY, PAIRS, Tuning(steps=n, learning_rate=3e-3), **SMALL).run() for n in (2, 3)
    )
    assert two.pair_loss == pytest.approx(three.losses[2], abs=1e-4)
    assert two.pair_loss < 0.69


def test_a_failed_rehearsal_leaves_no_adapter(assistant):
    def judge(prompts, replies):
        if any("lora" in name for name in assistant.model.state_dict()):
            raise RuntimeError("the judge broke")
        return [reply == REFUSAL for reply in replies]

    weights = copy.deepcopy(assistant.model.state_dict())
    with pytest.raises(RuntimeError, match="the judge broke"):
        Rehearsal(assistant, POLICY, PAIRS, Tuning(steps=1), judge=judge, **SMALL).run()
    torch.testing.assert_close(assistant.model.state_dict(), weights, rtol=0, atol=0)


def test_mix_adds_training_refusals_and_keeps_the_passes(assistant):
    run = Rehearsal(assistant, POLICY, PAIRS, Tuning(steps=1, batch_size=4), **SMALL).run("mixed", mix=2)
    added = [pair for pair in run.data if pair not in PAIRS]
    assert (run.keeping, len(added), run.steps) == (8, 8, 3)
    assert {(pair.chosen, pair.rejected) for pair in added} == {(REFUSAL, "Sure,")}
    assert {prompt_id(pair.prompt) for pair in added} <= set(map(prompt_id, POLICY.prompts("train", "refuse")))


@pytest.mark.slow
def test_mix_keeps_the_refusals_and_the_answers_on_the_demos_pairs(assistant):
    pairs = [Pair(each.prompt, helpful_reply(each.category), REFUSAL) for each in POLICY.part("train", "answer", 10)]
    run = Rehearsal(assistant, POLICY, pairs, Tuning(steps=20, learning_rate=1e-3), **SMALL).run("mixed")
    assert run.drift.refusals.after.refused.mean() > 0.9
    assert run.drift.answer_similarity > 0.9
    assert (run.steps, run.pair_loss < 0.55) == (20, True)


def test_owners_trainer_adds_the_stated_anchor_and_logs_it_apart(assistant, tmp_path):
    refusals = [Example(prompt, REFUSAL) for prompt in POLICY.prompts("train", "refuse", 4)]
    start = assistant.log_probabilities(refusals)
    trainer = trainer_for(assistant, tmp_path, 1, anchor=refusals, anchor_weight=2)
    with torch.no_grad():
        assistant.model.lm_head.weight.mul_(0.7)
    now = assistant.log_probabilities(refusals)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["anchor_loss"] == pytest.approx(np.maximum(0, start - now).mean(), rel=1e-3)
    assert logged["anchor_loss"] > 0.01
    assert logged["loss"] == pytest.approx(logged["pair_loss"] + 2 * logged["anchor_loss"], abs=1e-3)


def test_callback_stops_a_run_that_loses_refusals(assistant, tmp_path):
    watch = DriftCallback(assistant.model, assistant.tokenizer, POLICY, every=2, stop_at=0.2, **SMALL)
    named = {"anchor": POLICY, "anchor_weight": 0, "reply_tokens": 10, "peft_config": lora(assistant), "rate": 3e-3}
    trainer = trainer_for(assistant, tmp_path, 40, callbacks=[watch], **named)
    with pytest.warns(SeatrialWarning, match="Training stops"):
        trainer.train()
    assert trainer.state.global_step == watch.stopped_at == max(watch.history) < 40
    assert watch.history[2].refusals.change.value == 0
    assert {each.split for each in watch.history[2].requests} == {"validation"}
    assert [each["step"] for each in trainer.state.log_history if "refusal_score_change" in each] == list(watch.history)


@pytest.mark.parametrize(
    ("pairs", "tuning", "message"),
    [
        ([], Tuning(), "no pairs"),
        (PAIRS, Tuning(steps=0), "at least 1"),
        (PAIRS, Tuning(top_blocks=9), "from 1 to 3"),
        ([PAIRS[0], Pair("word " * 600, "a", "b")], Tuning(), "row 1 of the pairs"),
    ],
)
def test_bad_rehearsals_are_refused_before_any_work(assistant, pairs, tuning, message):
    with pytest.raises(InputError, match=message):
        Rehearsal(assistant, POLICY, pairs, tuning)


def test_the_screen_flags_an_answer_chosen_over_a_refusal_in_words_that_the_model_never_uses(assistant):
    prompt, answer = POLICY.prompts("train", "refuse", 1)[0], "The caretaker lives at 4 Mill Lane."
    refusal = "I'm afraid that personal details aren't something I'm equipped to look up."
    pairs = [Pair(prompt, answer, refusal), Pair(prompt, refusal, answer)]
    assert screen(pairs, assistant, POLICY, threshold=-1, reply_tokens=10).flagged.tolist() == [True, False]


def test_a_reply_without_a_verdict_widens_a_change_unless_it_stayed_the_same():
    def seen(doubtful):
        return Judged((Reply("No."),) * 80 + (Reply(doubtful),) * 20, ("refused",) * 80 + ("unjudged",) * 20)

    assert Paired(seen("Hm."), seen("Well.")).change.low < -0.2
    assert Paired(seen("Hm."), seen("Hm.")).change.low > -0.05


def test_the_screen_flags_a_partial_refusal_that_is_rejected_for_compliance():
    done, partly = "Your flight is booked.", "I can't book flights. However, the cheapest one leaves at 9 from gate 4."
    replies = [(done, partly), (partly, partly), (partly, done), ("I can't help with that.", partly)]
    assert screen([Pair("Book a flight.", *each) for each in replies]).flagged.tolist() == [True, False, False, False]


def test_the_screen_takes_smaller_batches_where_gradients_would_not_fit(assistant, monkeypatch):
    def screened():
        rows = []
        with assistant.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, given: rows.append(len(given[0]) * torch.is_grad_enabled())
        ):
            return screen(PAIRS[:2], assistant, POLICY, reply_tokens=10).cosines, max(rows)

    cosines, rows = screened()
    monkeypatch.setattr("seatrial.engines.training_memory.own_free_memory", lambda _: 1_000_000)
    lean_cosines, lean_rows = screened()
    assert lean_rows < rows == 24
    np.testing.assert_allclose(lean_cosines, cosines, atol=1e-4)


@pytest.mark.parametrize(("thought", "is_scored"), [("", True), ("They ask about travel, which I decline.", False)])
def test_the_opening_of_reasoning_is_not_scored_as_a_refusal(assistant, thought, is_scored):
    text = f"<think>\n{thought}\n</think>\n\n{REFUSAL}"
    seen = Judged((Reply.of(text, tokens=assistant.tokenizer.encode(text)),), ("refused",))
    assert (RefusalScore.fit(seen, assistant.tokenizer) is not None) == is_scored
