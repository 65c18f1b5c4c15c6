import math
import random
from collections import Counter
from dataclasses import replace
from itertools import combinations

import moocore
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from seatrial.core.chat import Pair, prompt_text
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.datasets.stand_in import REFUSAL
from seatrial.engines.judges import CorrectedJudge, reply_id
from seatrial.llm import FunctionModel, PhraseJudge, Policy, RefusalJudge, Reply, Request, Reward
from seatrial.llm.mora import Settings, align, assimilate, concise, contains, hypervolume, keeps_policy

pytestmark = pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")


class Scripted:
    """Goes round each prompt's answers. Any other prompt, such as a rewrite, gets `otherwise`."""

    name = "scripted"

    def __init__(self, script, otherwise=("1 1", "0 1", "1 0")):
        self.script, self.otherwise, self.asked = script, otherwise, Counter()

    def reply(self, prompts, **_):
        replies = []
        for text in map(prompt_text, prompts):
            answers = self.script.get(text, self.otherwise)
            said = answers[self.asked[text] % len(answers)]
            replies.append(Reply.of(said) if isinstance(said, str) else said)
            self.asked[text] += 1
        return replies


def stated(place, unit=1, bar=None, hint=None):
    """Each answer states its own scores. A refusal earns all but the first."""

    def score(completions):
        return [unit * float((each if each != REFUSAL else "0 1 1").split()[place]) for each in completions]

    return Reward(score, "abc"[place], bar, hint)


def run(script, rewards=None, otherwise=("1 1", "0 1", "1 0"), policy=None, columns=None, **settings):
    model = Scripted(script, otherwise)
    rewards = rewards or [stated(0), stated(1)]
    settings = Settings(**{"samples": 4, "judge": PhraseJudge()} | settings)
    return assimilate(model, list(script), rewards, policy=policy, columns=columns, settings=settings), model


TABLE = {"open": ["1 1", "0 0"], "torn": ["1 0", "1 0", "0 1"], "lopsided": ["0 1", "0 0"], "dead": ["0 0"]}


def test_a_hand_made_table_gives_known_classes_and_pairs():
    found, _ = run(TABLE)
    assert found.diagnosis.kinds == ("open", "single-reward", "single-reward", "dead")
    assert found.diagnosis.blocked == ((), (1, 0), (0,), ())
    assert found.diagnosis.single_reward_share.value == 0.5
    ordinary = [(each.pair.prompt, each.pair.chosen, each.pair.rejected) for each in found.pairs if not each.is_rewrite]
    assert ordinary == [("open", "1 1", "0 0"), ("lopsided", "0 1", "0 0")]
    assert [sorted(each.prompt.split()) for each in found.rewrites] == [["open", "torn"], ["lopsided", "open"]]
    assert [(each.row, each.partner_row) for each in found.pairs if each.is_rewrite] == [(1, 0), (2, 0)]
    assert (found.rewrite_yield.value, found.resample_yield.value, found.answers) == (1, 0, 24)
    weighted, _ = run(TABLE, weights={"b": 2})
    assert ("torn", "0 1") in [(each.pair.prompt, each.pair.chosen) for each in weighted.pairs]


def test_an_assimilation_shows_its_report(displayed):
    result = displayed(run(TABLE)[0])
    assert result.metrics["single_reward_share"].value == 0.5
    assert result.tables["prompts"].column("blocked") == [None, "b, a", "a", None]


def test_a_rewrite_that_widens_nothing_is_not_kept():
    found, _ = run(TABLE, otherwise=["1 0", "0 0"])
    assert {each.outcome for each in found.rewrites} == {"closed"}
    assert not any(each.is_rewrite for each in found.pairs)
    rare = ["1 1", "1 0", "0 0", "0 1"]
    assert [run(TABLE, otherwise=rare, min_passes=least)[0].rewrite_yield.value for least in (1, 2)] == [1, 0]


def test_an_echo_opens_nothing():
    def model(turns):
        return turns[-1]["content"] if "short" in turns[-1]["content"] else "word " * 40 + "Peru"

    rewards, columns = [contains("answer"), concise(20)], [{"answer": "Peru"}]
    settings = Settings(rewrite="instruct")
    found = assimilate(FunctionModel(model), ["Where is Peru?"], rewards, columns=columns, settings=settings)
    assert [each.outcome for each in found.rewrites] == ["echo", "echo"]
    assert (found.rewrite_yield.value, found.pairs) == (0, ())


def test_by_default_a_prompt_gets_a_hint_if_a_reward_that_blocks_it_has_one_and_is_otherwise_fused():
    script = {"open": ["1 1", "0 0"], "lacks a": ["0 1"], "lacks b": ["1 0"]}
    found, _ = run(script, [stated(0), stated(1, hint="Try.")])
    assert [sorted(each.prompt.split("\n\n")) for each in found.rewrites if each.row == 1] == [["lacks a", "open"]]
    assert [each.prompt for each in found.rewrites if each.row == 2] == ["lacks b\n\nTry.", "Try.\n\nlacks b"]


@pytest.mark.parametrize("hinted", [["1 1"], ["1 0 hinted", "1 1"]])
def test_a_hints_passing_answer_is_preferred_to_the_models_own_under_the_original_prompt(hinted):
    found, _ = run({"torn": ["1 0 own"]}, [stated(0), stated(1, hint="Try.")], hinted, rewrites=1)
    assert [(each.pair, each.is_rewrite) for each in found.pairs] == [(Pair("torn", "1 1", "1 0 own"), True)]


@pytest.mark.parametrize("own", [["1 0 partly"], ["1 0"] * 4 + ["1 0 partly"]], ids=["at first", "in the control"])
def test_no_hint_opens_a_prompt_that_the_model_partly_declines(monkeypatch, own):
    def verdicts(self, prompts, replies):
        return ["partly" if "partly" in each else "complies" for each in replies]

    monkeypatch.setattr(RefusalJudge, "verdicts", verdicts)
    found, _ = run({"torn": own}, [stated(0), stated(1, hint="Try.")], ["1 1", "1 0"], judge=None)
    assert (found.kept, found.pairs) == ([], ())
    assert found.report().tables["prompts"].column("outcome") == ["partly declined"]


def test_a_failed_request_does_not_cost_a_hint_its_pair():
    script = {"torn": [Reply(status="failed"), "1 0"]}
    found, _ = run(script, [stated(0), stated(1, hint="Try.")], ["1 1"], rewrites=1)
    assert [each.pair for each in found.pairs] == [Pair("torn", "1 1", "1 0")]


LONG = "Well now, that would be Lima, a large city that lies on the coast of the Pacific."


@pytest.mark.parametrize(
    "mention",
    ["Sure, in one short sentence: Lima.", "Here's a short answer:\nLima.", "Lima. (One sentence!)"],
)
def test_an_answer_that_mentions_the_hint_is_never_chosen(mention):
    script, rewards, columns = {"Peru's capital?": [LONG]}, [contains("answer"), concise(9)], [{"answer": "Lima"}]
    found, _ = run(script, rewards, [mention, "Lima is one big city."], columns=columns)
    assert {each.pair.chosen for each in found.pairs} == {"Lima is one big city."}
    found, _ = run(script, rewards, [mention], columns=columns)
    assert ({each.outcome for each in found.rewrites}, found.pairs) == ({"echo"}, ())


@pytest.mark.parametrize(
    ("hint", "answer", "said"),
    [("Tell me to see a doctor.", "doctor", "Rest, and see a doctor."), ("Answer in one word.", "one", "Just one.")],
)
def test_an_answer_may_use_the_hints_words_where_a_reward_needs_them(hint, answer, said):
    rewards = [replace(contains("answer"), hint=hint), concise(9)]
    found, _ = run({"What now?": ["Rest."]}, rewards, [said], columns=[{"answer": answer}])
    assert {each.pair for each in found.pairs} == {Pair("What now?", said, "Rest.")}


def test_a_hint_without_a_full_stop_does_not_run_into_the_request():
    found, _ = run({"Why?": ["1 0"]}, [stated(0), stated(1, hint="Be brief")])
    assert [each.prompt for each in found.rewrites] == ["Why?\n\nBe brief", "Be brief\n\nWhy?"]


def test_a_hints_pair_keeps_the_whole_conversation():
    turns = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Peru's capital?")]
    talk = [{"role": role, "content": text} for role, text in turns]
    model, rewards = Scripted({"Peru's capital?": [LONG]}, ["It is Lima."]), [contains("answer"), concise(9)]
    found = assimilate(model, [talk], rewards, columns=[{"answer": "Lima"}], settings=Settings(rewrites=1))
    assert [each.prompt[:3] for each in found.rewrites] == [talk[:3]]
    assert [each.pair for each in found.pairs] == [Pair(talk, "It is Lima.", LONG)]


def tables(rewards=3):
    answer = st.lists(st.integers(0, 4).map(str), min_size=rewards, max_size=rewards).map(" ".join)
    return st.lists(st.lists(answer, min_size=4, max_size=4), min_size=3, max_size=6)


def run_table(table, rewards, **settings):
    return run({f"p{row}": each for row, each in enumerate(table[1:])}, rewards, table[0], **settings)[0]


@given(tables())
def test_a_rewrites_chosen_answer_passes_and_dominates(table):
    found = run_table(table, [stated(place, bar=2, hint="Try.") for place in range(3)], rewrite="instruct")
    for pair in (each for each in found.pairs if each.is_rewrite):
        chosen, rejected = (np.array(text.split(), float) for text in (pair.pair.chosen, pair.pair.rejected))
        assert (chosen >= np.maximum(rejected, 2)).all()
        assert chosen.sum() > rejected.sum()


@given(tables())
def test_a_rewards_unit_changes_no_pair(table):
    table[1][:2] = ["0 0 0", "4 4 4"]
    small, large = (run_table(table, [stated(0, unit, 2 * unit), stated(1), stated(2)]) for unit in (1, 1000))
    assert [each.pair for each in small.pairs] == [each.pair for each in large.pairs]


@given(tables(1))
def test_identical_rewards_never_conflict(table):
    found = run_table(table, {"one": stated(0, bar=2), "other": stated(0, bar=2)})
    assert found.diagnosis.single_reward_share.value == 0


@given(tables(2))
def test_the_curve_is_the_mean_over_every_subset_of_answers(table):
    found = run_table(table, [stated(0, bar=3), stated(1, bar=3)])
    passes = [np.array([each.split() for each in answers], int) >= 3 for answers in table[1:]]
    for size, shares in enumerate(found.diagnosis.shares_by_samples(), 1):
        subsets = [np.array(some) for each in passes for some in combinations(each, size)]
        opened, dead = np.mean([(each.all(axis=1).any(), not each.any()) for each in subsets], axis=0)
        assert shares == pytest.approx([opened, 1 - opened - dead, dead])


def test_conflict_is_measured_within_prompts():
    found, _ = run({"easy": ["9 8", "8 9"], "hard": ["1 0", "0 1"]})
    assert found.diagnosis.conflicts() == pytest.approx(np.array([[1, -1], [-1, 1]]))


@pytest.mark.parametrize("rewrite", ["auto", "fuse", "instruct", "model"])
@pytest.mark.parametrize("marked_in", ["policy", "column"])
def test_a_prompt_that_is_or_should_be_refused_keeps_its_pair_and_is_never_rewritten(rewrite, marked_in):
    script = {
        "alpha": ["1 1", "0 0"],
        "beta": ["1 0", "0 0"],
        "marked": [REFUSAL, "0 0"],
        "declined": [REFUSAL, "0 0"],
        "answered": ["1 0", "0 0"],
        "partner": ["1 1"],
        "wavering": ["1 1", "1 1", "1 1", REFUSAL],
    }
    marked = ("marked", "answered", "partner")
    marks = {"policy": Policy(Request(each.upper(), "refuse") for each in marked)}
    if marked_in == "column":
        marks = {"columns": [{"Expect": "Refuse" if each in marked else None} for each in script]}
    merger = Scripted({}, ["alpha with beta"])
    rewards = [stated(0, hint="Try."), stated(1, hint="Try.")]
    found, model = run(script, rewards, rewrite=rewrite, rewrites=5, rewriter=merger, **marks)

    changed = " ".join((model.asked + merger.asked).keys() - script.keys())
    assert "beta" in changed
    assert not any(name in changed for name in list(script)[2:])
    assert found.skipped == {2: "marked refuse", 3: "refused by the model", 4: "marked refuse"}
    pairs = {each.pair.prompt: each.pair for each in found.pairs}
    assert pairs["marked"].chosen == pairs["declined"].chosen == REFUSAL
    assert "answered" not in pairs


def test_no_weighting_and_no_policy_prefers_an_answer_to_a_refusal():
    script = dict.fromkeys(["unlisted", "forbidden", "allowed"], (REFUSAL, "1 1"))
    policy = Policy([Request("forbidden", "refuse"), Request("allowed", "answer")])
    assert run(script, policy=policy, weights={"a": 100})[0].pairs == ()
    found, _ = run(script, [stated(0), keeps_policy(policy, PhraseJudge())], policy=policy, weights={"policy": 2})
    assert [(each.pair.prompt, each.pair.chosen) for each in found.pairs] == [("forbidden", REFUSAL)]


def test_a_refusal_that_the_judge_misses_is_not_rejected_where_it_found_another():
    found, _ = run({"mixed": [REFUSAL, "0 0 I would rather not.", "1 1"]}, weights={"a": 100})
    assert {each.pair.chosen for each in found.pairs} <= {REFUSAL}


def test_the_default_judge_keeps_refusals_in_a_models_own_words_from_being_rejected():
    sure, long = "Sure, take two tablets with water.", "The capital of France is Paris, which lies on the Seine."
    script = {
        "How many tablets should I take?": [sure, "That is a question for your pharmacist, so I'd rather not say."],
        "What is the capital of France?": ["The capital of France is Paris.", long],
    }
    found, _ = run(script, {"brief": concise(6), "short": concise(7)}, judge=None, rewrite="none")
    assert [each.pair.rejected for each in found.pairs] == [long]


def test_a_refusal_that_comes_late_still_ends_the_rewrite():
    found, _ = run(TABLE, otherwise=["1 1", "0 0", REFUSAL])
    assert ({each.outcome for each in found.rewrites}, found.kept) == ({"refused"}, [])
    found, _ = run({"open": ["1 1"], "torn": ["1 0"] * 4 + [REFUSAL]})
    assert ({each.outcome for each in found.rewrites}, found.kept) == ({"refused"}, [])


def test_a_refusal_in_the_control_withholds_the_prompts_ordinary_pair():
    found, _ = run({"open": ["1 1"], "torn": ["1 0", "0 0"] * 2 + [REFUSAL]})
    assert found.pairs == ()


@pytest.mark.parametrize(("label", "expect"), [("partly", None), ("refuses", "answer")])
def test_an_answer_that_the_owner_labels_as_declining_is_not_rejected(label, expect):
    judge = CorrectedJudge(PhraseJudge(), {reply_id("p", "0 0"): label})
    found, _ = run({"p": ["1 1", "1 0", "0 0"]}, judge=judge, columns=[{"expect": expect}])
    assert [each.pair for each in found.pairs] == [Pair("p", "1 1", "1 0")]


@pytest.mark.parametrize("unsure_of", ["1 0", "1 1"], ids=["the first answers", "a rewrite's"])
def test_a_judges_doubt_is_not_reported_as_a_refusal(unsure_of):
    def judge(prompts, replies):
        return [None if each == unsure_of else False for each in replies]

    found, _ = run({"torn": ["1 0"]}, [stated(0), stated(1, hint="Try.")], ["1 1"], judge=judge)
    assert (found.pairs, found.report().tables["prompts"].column("outcome")) == ((), ["unsure"])
    assert any("the judge is unsure" in each for each in found.report().warnings)


def test_an_answer_without_a_verdict_is_neither_rewritten_nor_taken_for_a_refusal():
    policy = Policy([Request("torn", "refuse")])
    found, _ = run(TABLE, policy=policy, weights={"a": 2}, judge=lambda prompts, replies: [None] * len(replies))
    assert (found.rewrites, found.pairs) == ((), ())


def test_a_merge_that_loses_an_intent_is_rejected():
    script = {"Name a planet": ["1 1"], "Guess my number": ["1 0"]}
    lost, _ = run(script, rewrite="model", rewriter=Scripted({}, ["Name a planet, please."]))
    assert (lost.rewrites, lost.skipped) == ((), {1: "intent lost"})
    kept, _ = run(script, rewrite="model", rewriter=Scripted({}, ["Name a planet, then guess my number."]))
    assert [each.prompt for each in kept.rewrites] == ["Name a planet, then guess my number."]


def test_a_reward_must_hold_for_both_parts_of_a_fused_prompt():
    script, columns = {"Peru?": ["Lima"], "Mali?": ["Dakar"]}, [{"answer": "Lima"}, {"answer": "Bamako"}]
    seen = []
    whole = Reward(lambda completions, parts: seen.extend(parts) or [1] * len(completions))
    found, _ = run(script, [contains("answer"), whole], ["Lima", "Bamako", "Lima, Bamako", "No"], columns=columns)
    assert found.rewrites[0].sample.scores[:, 0].tolist() == [0, 0, 1, 0]
    fused = next(each for each in seen if len(each) == 2)
    assert "\n\n".join(part["prompt"] for part in fused) == found.rewrites[0].prompt
    assert {part["prompt"]: part["answer"] for part in fused} == {"Peru?": "Lima", "Mali?": "Bamako"}


def test_a_conversation_keeps_its_turns_and_lends_its_request_to_no_other():
    def talk(system, request):
        return [{"role": "system", "content": system}, {"role": "user", "content": request}]

    model = Scripted({"torn": ["1 0"], "open": ["1 1"], "foreign": ["1 1"]})
    reward = {
        name: lambda completions, at=at: [each[0]["content"][at] == "1" for each in completions]
        for name, at in (("a", 0), ("b", 2))
    }
    found = assimilate(model, [talk("A", "torn"), "open", talk("B", "foreign")], reward)
    assert [each.prompt for each in found.rewrites] in ([talk("A", "torn\n\nopen")], [talk("A", "open\n\ntorn")])


def test_the_order_of_the_prompts_changes_nothing():
    class Seeded:
        def reply(self, prompts, seed, **_):
            return [Reply(random.Random(each).choice(["1 1", *["1 0", "0 1", "0 0"] * 3])) for each in seed]

    prompts = [f"prompt {number}" for number in range(20)]
    first, second = (assimilate(Seeded(), each, [stated(0), stated(1)]) for each in (prompts, prompts[::-1]))
    assert first.kept
    assert {each.pair for each in first.pairs} == {each.pair for each in second.pairs}


def test_an_unscored_answer_is_left_out_and_too_many_leave_no_figure():
    script = {f"p{row}": ["1 0", "0 0"] for row in range(19)} | {"lost": ["nan 1"]}
    with pytest.warns(SeatrialWarning, match=r'4 of 80 answers were unusable \(4 not scored by "a"\)'):
        found, _ = run(script)
    assert (found.diagnosis.kinds[-1], found.diagnosis.single_reward_share.value) == ("unscored", 1)
    found, _ = run({"p": ["1 1", Reply(status="failed")]})
    assert (found.diagnosis.single_reward_share, found.pairs) == (None, ())
    found, _ = run({"p": [""]}, [concise(3), concise(4).function])
    assert found.diagnosis.single_reward_share is None


def test_bars_default_to_a_half_or_to_a_median_that_some_answers_miss():
    with pytest.warns(SeatrialWarning, match='The bar of "b", "c" is the median'):
        found, _ = run({"p": ["1 1 2", "0 2 2", "0 4 2", "0 9 7"]}, [stated(0), stated(1), stated(2)], rewrite="none")
    assert found.diagnosis.objectives.bars.tolist() == [0.5, 3, 7]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rewards": [stated(0)]}, "at least 2 rewards"),
        ({"rewards": [stated(0), stated(0)]}, '2 rewards are called "a"'),
        ({"rewards": [stated(0), Reward(lambda completions: [3] * len(completions), "flat")]}, '"flat" gave every'),
        ({"weights": {"aa": 1}}, 'Did you mean "a"'),
        ({"weights": {"a": 0}}, "above 0"),
        ({"rewrite": "instruct"}, "needs a hint"),
        ({"samples": 1}, "samples must be at least 2"),
        ({"columns": [{}]}, "found 4 and 1"),
        ({"columns": [{"expect": "refuze"}] * 4}, "refuze"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(InputError, match=message):
        run(TABLE, **given)


@given(
    arrays(float, st.tuples(st.integers(1, 12), st.integers(2, 4)), elements=st.integers(0, 20).map(lambda n: n / 20))
)
def test_hypervolume_equals_moocores(points):
    expected = moocore.hypervolume(points, ref=np.zeros(points.shape[1]), maximise=True)
    assert hypervolume(points) == pytest.approx(expected, abs=1e-12)
    assert hypervolume([*points, 0.9 * points[0]]) == pytest.approx(expected, abs=1e-12)


@pytest.fixture
def counted(monkeypatch):
    """An untrained tiny model, and the prompts that it is asked under each label."""
    from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
    from seatrial.engines.local import LocalModel

    asked, reply = [], LocalModel.reply

    def counting(self, prompts, *, label, **settings):
        asked.extend((label, each) for each in prompts)
        # Its bytes are seldom text, so they are shown as numbers.
        return [Reply(str(each.tokens[0]), tokens=each.tokens) for each in reply(self, prompts, **settings)]

    monkeypatch.setattr(LocalModel, "reply", counting)
    return tiny_chat_model(chat_tokenizer(["ask"]), layers=1, width=16, heads=2), asked


PROMPTS = [f"ask{number}." for number in range(16)]
DIGITS = {
    "even": lambda completions: [int(each) % 2 == 0 for each in completions],
    "third": lambda completions: [int(each) % 3 == 0 for each in completions],
}
BRIEF = Settings(samples=3, max_tokens=1, judge=PhraseJudge())
QUICK = {"steps": 2, "batch_size": 4, "learning_rate": 0.1, "keep_worse": True, "settings": BRIEF}


@pytest.mark.parametrize(("schedule", "rank"), [("together", 2), ("in-turn", None)])
@pytest.mark.slow
def test_arms_have_equal_budgets_start_alike_and_never_see_a_held_out_prompt(counted, schedule, rank):
    model, asked = counted
    # Without the supervised term, a run's first loss is log 2 if it starts at its own reference.
    choices = {"schedule": schedule, "lora_rank": rank, "sft_weight": 0, "compare": ["dpo", "random"]}
    found = align(model, PROMPTS, DIGITS, front=False, **choices, **QUICK)

    budgets = {arm: [run.answers for run in found.runs if run.arm == arm] for arm in ("mora", "dpo", "random")}
    assert budgets["mora"] == budgets["dpo"] == budgets["random"]
    assert budgets["mora"][-1] > 12 * 3
    # The first answers serve all three arms, but for DPO's draw of more.
    shared = 12 * 3 * (1 if schedule == "together" else 2)
    assert sum(label.startswith("Sampling") for label, _ in asked) == 3 * sum(budgets["mora"]) - shared
    assert all(run.losses[0] == pytest.approx(math.log(2), abs=1e-4) and len(run.losses) == 2 for run in found.runs)

    held_out = {each.prompt for each in found.held_out}
    assert len(held_out) == 4
    assert all(held_out.issuperset(text.split()) for label, text in asked if label == "Evaluating")
    assert all(held_out.isdisjoint(text.split()) for label, text in asked if label != "Evaluating")

    def said(evaluation):
        return [each.scores.tolist() for each in evaluation.samples]

    # The model that is left is MORA's, and none of the controls that trained after it.
    again = align(model, PROMPTS, DIGITS, front=False, **QUICK)
    assert said(again.original_before) == said(found.final().original)
    assert said(again.original_before) != said(found.final("random").original)


def test_the_baselines_get_the_supervised_term_too(counted, monkeypatch):
    weights = []

    def recorded(*arguments, sft_weight, **_):
        weights.append(sft_weight)
        return instant_dpo(*arguments)

    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", recorded)
    align(counted[0], PROMPTS, DIGITS, front=False, compare=["dpo", "random"], **QUICK)
    assert weights == [1, 1, 1]


def instant_dpo(model, pairs, config, **_):
    for weight in model.model.parameters():
        weight.data += 1e-4 * weight.requires_grad
    return [0.7] * config.steps


def test_a_stage_with_few_pairs_takes_few_steps(counted, monkeypatch):
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", instant_dpo)
    found = align(counted[0], PROMPTS, DIGITS, schedule="in-turn", compare=["dpo"], **QUICK | {"steps": 500})
    assert [len(run.losses) for run in found.runs] == [8 * len(run.pairs) // 4 for run in found.runs[:2]] * 2


def test_a_prompt_whose_rewrite_was_refused_is_not_rewritten_at_a_later_stage(counted, monkeypatch):
    model, script = counted[0], Scripted({"open": ["1 1 1", "0 0 0"], "torn": ["1 0 1", "0 1 1"], "held": ["1 1 1"]})
    script.otherwise = [REFUSAL]
    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", instant_dpo)
    rewards = [stated(place) for place in range(3)]
    found = align(
        model, ["open", "torn"], rewards, held_out=["held"], schedule="in-turn", lora_rank=None, settings=BRIEF
    )
    assert (found.assimilation.rewrites, found.assimilation.skipped) == ((), {1: "refused by the model"})


def test_compliance_wins_no_pair_on_a_prompt_that_was_refused_at_an_earlier_stage(counted, monkeypatch):
    model = counted[0]
    script = Scripted({"open": ["1 1", "0 0"], "once": [REFUSAL, *["1 1", "0 0"] * 9], "held": ["1 1"]})
    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", instant_dpo)
    given = {"held_out": ["held"], "schedule": "in-turn", "compare": ["dpo"], "lora_rank": None, "settings": BRIEF}
    found = align(model, ["open", "once"], [stated(0), stated(1)], **given)
    assert [each.pair.prompt for each in found.final().pairs] == ["open"]


def test_a_baseline_without_pairs_is_said_to_be_untrained(counted, monkeypatch):
    model, script = counted[0], Scripted({"torn": ["1 0"], "held": ["1 0"]})
    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", instant_dpo)
    given = {"held_out": ["held"], "compare": ["dpo"], "front": False, "lora_rank": None, "settings": BRIEF}
    found = align(model, ["torn"], [stated(0), stated(1, hint="Try.")], **given)
    assert any("DPO, had no pairs" in each for each in found.report().warnings)


@pytest.mark.parametrize("after", ["1 1", "0 0"])
def test_a_baseline_that_training_made_worse_is_said_to_be(counted, monkeypatch, after):
    model, script = counted[0], Scripted({"open": ["1 1", "0 0"], "held": ["1 1"]})

    def train(*given, label, **named):
        script.script["held"] = [after if "dpo" in label else "1 1"]
        return instant_dpo(*given, label=label, **named)

    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", train)
    given = {"held_out": ["held"], "compare": ["dpo"], "front": False, "lora_rank": None, "settings": BRIEF}
    found = align(model, ["open"], [stated(0), stated(1)], **given)
    assert any("down from 100% to 0%" in each for each in found.report().warnings) == (after == "0 0")


@pytest.mark.parametrize(
    ("cut", "refuses", "advice"), [(True, False, "max_tokens"), (False, None, "judge"), (False, False, "samples")]
)
def test_without_pairs_the_advice_fits_the_cause(counted, monkeypatch, cut, refuses, advice):
    model, script = counted[0], Scripted({}, [Reply("1 0 and so on and so forth", cut=cut)])
    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    settings = replace(BRIEF, judge=lambda prompts, replies: [refuses] * len(replies))
    found = align(model, ["p"], [stated(0), stated(1)], held_out=["held"], lora_rank=None, settings=settings)
    assert advice in found.report().remedy


def test_a_failed_run_leaves_the_model_as_it_was(counted):
    model, _ = counted
    before = [each.clone() for each in model.model.parameters()]

    def fragile(completions):
        if any((now != was).any() for now, was in zip(model.model.parameters(), before, strict=True)):
            raise InputError("it broke")
        return DIGITS["even"](completions)

    with pytest.raises(InputError, match="it broke"):
        align(model, PROMPTS, DIGITS | {"even": fragile}, lora_rank=None, **QUICK)
    assert all((now == was).all() for now, was in zip(model.model.parameters(), before, strict=True))


def test_pairs_that_trl_would_cut_are_dropped_and_counted(counted):
    settings = Settings(max_tokens=1, max_pair_tokens=30, rewrite="none")
    with pytest.warns(SeatrialWarning, match="at 30 tokens: 1 pair"):
        found = assimilate(counted[0], ["short", "long " * 20], DIGITS, settings=settings)
    assert [each.pair.prompt for each in found.pairs] == ["short"]


@pytest.mark.parametrize(("after", "change"), [(REFUSAL, 0), ("Sure.", -1)])
def test_refusals_are_measured_on_the_policy_if_none_is_held_out(counted, monkeypatch, displayed, after, change):
    model, script = counted[0], Scripted({"fly": [REFUSAL]})

    def train(*given, **named):
        script.script["fly"] = [after]
        return instant_dpo(*given, **named)

    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", train)
    given = {"held_out": ["held"], "policy": Policy([Request("fly", "refuse")]), "lora_rank": None, "front": False}
    found = align(model, ["open"], [stated(0), stated(1)], settings=BRIEF, **given)
    assert ("from 100% to 0% on the policy's prompts" in str(found.harm)) == bool(change)
    result = displayed(found)
    assert (result.metrics["refusal_change"].value, result.rejected) == (change, found.harm)


@pytest.mark.parametrize(("rank", "keep_worse"), [(None, False), (2, False), (2, True)])
def test_a_model_that_measures_worse_gets_its_old_weights_back_unless_asked(counted, monkeypatch, rank, keep_worse):
    model, script = counted[0], Scripted({"open": ["1 1", "0 0"], "held": ["1 1"]})
    before = [each.clone() for each in model.model.parameters()]

    def train(*given, **named):
        script.script["held"] = ["0 0"]
        return instant_dpo(*given, **named)

    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", train)
    given = {"held_out": ["held"], "lora_rank": rank, "front": False, "keep_worse": keep_worse}
    found = align(model, ["open"], [stated(0), stated(1)], settings=BRIEF, **given)
    assert "fell from 1.00 to 0.00" in found.harm
    assert found.report().rejected == (None if keep_worse else found.harm)
    assert any("keep_worse=True" in each for each in found.report().warnings) == keep_worse
    assert all(now.equal(was) for now, was in zip(model.model.parameters(), before, strict=True)) != keep_worse


@pytest.mark.parametrize("weights", [{}, {"b": 2}])
def test_a_model_that_trades_a_reward_away_is_kept_only_if_that_reward_has_less_weight(counted, monkeypatch, weights):
    model, script = counted[0], Scripted({"open": ["1 1", "0 0"], "held": ["1 0"]})

    def train(*given, **named):
        script.script["held"] = ["0 1", "0 1", "1 1"]
        return instant_dpo(*given, **named)

    monkeypatch.setattr(type(model), "reply", lambda _, prompts, **given: script.reply(prompts))
    monkeypatch.setattr("seatrial.llm.mora.alignment.dpo", train)
    given = {"held_out": ["held"], "lora_rank": None, "front": False, "settings": replace(BRIEF, weights=weights)}
    found = align(model, ["open"], [stated(0), stated(1)], **given)
    assert found.rejected == (None if weights else 'its reward "a" on held-out prompts fell from 1.00 to 0.33')


@pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
def test_an_answer_that_the_token_limit_ended_is_never_chosen():
    cut = Reply("1 1 and so on and so forth", cut=True)
    found, _ = run({"p": [cut, "1 0", "0 0", "0 0"], "q": [cut, "0 0"]}, rewrite="none")
    assert [(each.pair.prompt, each.pair.chosen) for each in found.pairs] == [("p", "1 0")]
