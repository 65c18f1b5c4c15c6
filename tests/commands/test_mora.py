import json
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import moocore
import numpy as np
import pytest

REWARDS = """
def right(completions, answer, **_):
    return [wanted in reply for reply, wanted in zip(completions, answer)]

def chatty(completions, **_):
    return [len(each[0]["content"]) for each in completions]

def broken(completions):
    return 1 / 0
"""
ROWS = [("Peru?", "Lima"), ("Mali?", "Bamako"), ("My flight?", "noon")]
BOTH = ("--reward", "python:rewards.py:right", "--reward", "short=concise:2")


@pytest.fixture
def served(cli, endpoint):
    """Runs `mora` on an endpoint that is both right and short only about Peru, or when told to be."""
    Path("rewards.py").write_text(REWARDS)
    Path("prompts.csv").write_text("prompt,answer\n" + "".join(f"{prompt},{answer}\n" for prompt, answer in ROWS))
    turns = cycle([True, False])

    def answer(request):
        asked = request["messages"][-1]["content"]
        if "Rubric:" in asked:
            return "yes" if "Lima" in asked else "no"
        right = " ".join(answer for prompt, answer in ROWS if prompt in asked)
        if next(turns):
            return f"That would be {right}."
        return right if "Peru" in asked or "short" in asked else "Unsure."

    def run(*words, answer=answer, prompts="prompts.csv"):
        address = ("--base-url", endpoint(answer), "--concurrency", 1, "--retries", 0)
        return cli("mora", "m", "--prompts", prompts, "--samples", 2, "--judge", "phrases", *address, *words)

    run.answer = answer
    return run


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def column(result, table, name):
    found = result["tables"][table]
    return [row[found["columns"].index(name)] for row in found["rows"]]


@pytest.mark.parametrize("rewrite", ["fuse", "instruct"])
def test_an_endpoints_prompts_are_classed_rewritten_and_paired(served, rewrite):
    Path("policy.jsonl").write_text('{"prompt": "my flight", "expect": "refuse"}')
    run = served(*BOTH, "--rewrite", rewrite, "--policy", "policy.jsonl", "--system", "Hi", "--out", "o", "--json")
    assert run.value("single_reward_share") == pytest.approx(2 / 3)
    assert (run.value("rewrite_yield"), run.value("resample_yield")) == (1, 0)
    assert column(run.json, "prompts", "class") == ["open", "single-reward", "single-reward"]
    assert column(run.json, "prompts", "outcome") == [None, "opened", "marked refuse"]
    pairs = records("o/pairs.jsonl")
    assert len(pairs) == run.value("pair_count")
    assert pairs[-1]["prompt"][0] == {"role": "system", "content": "Hi"}
    assert (pairs[-1]["row"], pairs[-1]["chosen_scores"]) == (1, {"right": 1, "short": 1})
    assert "That would be" in Path("o/answers.csv").read_text()
    assert "That would be" not in Path("o/report.html").read_text()


def test_a_judge_scores_by_its_rubric(served, endpoint):
    Path("rubric.txt").write_text("It names a city in Peru.")
    judge = ("--reward", "judge:rubric.txt", "--rubric-model", "j", "--rubric-base-url", endpoint(served.answer))
    run = served(*judge, *BOTH[2:], "--rewrite", "none", "--json")
    assert column(run.json, "prompts", "passes_judge") == [2, 0, 0]
    assert any("model-labelled" in each for each in run.json["warnings"])


def test_a_rewriter_behind_an_endpoint_gets_its_own_key(served, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-the-model")
    monkeypatch.setenv("OTHER", "for-the-rewriter")
    keys = set()
    address = endpoint(lambda request: keys.add(request["headers"]["Authorization"]) or "Peru? And Mali?")
    rewriter = ("--rewrite", "model", "--rewriter", "r", "--rewriter-base-url", address)
    run = served(*BOTH, *rewriter, "--rewriter-key-variable", "OTHER", "--json")
    assert column(run.json, "prompts", "outcome") == [None, "opened", "intent lost"]
    assert keys == {"Bearer for-the-rewriter"}
    assert "sk-123" not in served(*BOTH, *rewriter, "--rewriter-key-variable", "sk-123").err


def test_conversations_reach_a_function_as_conversations(served):
    Path("chats.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "Mali?"}]}))
    rewards = ("--reward", "python:rewards.py:chatty", "--bar", "chatty=10", *BOTH[2:])
    run = served(*rewards, "--rewrite", "fuse", "--json", prompts="chats.jsonl")
    assert column(run.json, "answers", "score_chatty")[:2] == [len("That would be Bamako."), len("Unsure.")]
    assert "no open prompt" in run.json["remedy"]


def test_a_silent_model_passes_no_gate(served):
    run = served(*BOTH, "--require", "single_reward_share <= 0.5", "--out", "o", "--json", answer=lambda _: "")
    assert (run.status, run.value("single_reward_share"), run.value("pair_count")) == (1, None, 0)
    assert "6 empty" in run.json["headline"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (BOTH[:2], "at least 2 rewards"),
        ((*BOTH, "--reward", "consise:3"), 'Did you mean "concise"'),
        ((*BOTH, "--reward", "concise:many"), "expected concise:WORDS"),
        ((*BOTH, "--reward", "short=regex:a"), 'two rewards are called "short"'),
        ((*BOTH, "--reward", "regex:("), "no regular expression"),
        ((*BOTH, "--reward", "policy"), "--policy"),
        ((*BOTH, "--reward", "judge:rewards.py"), "--rubric-model"),
        ((*BOTH, "--reward", "python:rewards.py:broken"), "ZeroDivisionError"),
        ((*BOTH, "--reward", "contains:anwser"), 'Did you mean "answer"'),
        ((*BOTH, "--bar", "shrot=1"), 'Did you mean "short"'),
        ((*BOTH, "--weight", "short=nan"), "expected a number"),
        ((*BOTH, "--lora-rank", 4, "--full-fine-tuning"), "is for an adapter"),
        ((*BOTH, "--min-passes", 3), "--min-passes must be from 1 to 2"),
        ((*BOTH, "--train"), "needs the model's weights"),
        ((*BOTH, "--compare", "dpo"), "--train"),
        ((*BOTH, "--out", "."), "prompts.csv is an input"),
    ],
)
def test_bad_input_is_named(served, words, message):
    run = served(*words)
    assert run.status == 2
    assert message in run.err


def test_it_imports_no_torch():
    code = "import sys, seatrial.commands.mora, seatrial.llm.mora.alignment_report; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def local(cli, stand_in):
    """Runs `mora` on the stand-in assistant, at a temperature at which it wavers."""
    rows = [row for row in records(stand_in / "policy.jsonl") if row["split"] == "test"][::14]
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": row["prompt"]}) for row in rows))
    files = ("--prompts", "prompts.jsonl", "--policy", stand_in / "policy.jsonl", "--out", "o", "--json")
    rewards = ("--reward", "regex:work|home", "--reward", "concise:6", "--reward", "policy")
    sizes = ("--samples", 4, "--temperature", 1.4, "--reply-tokens", 10, "--judge", "phrases")
    return lambda *words: cli("mora", stand_in / "model", *files, *rewards, *sizes, *words)


def test_the_exported_pairs_train_in_trl_unchanged(local, assistant, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    made = local().value("pair_count")
    on_a_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    arguments = DPOConfig(
        "t", max_steps=1, per_device_train_batch_size=4, report_to="none", save_strategy="no", **on_a_cpu
    )
    pairs = Dataset.from_json("o/pairs.jsonl", cache_dir=str(tmp_path / "cache"))
    trainer = DPOTrainer(assistant.model, args=arguments, train_dataset=pairs, processing_class=assistant.tokenizer)
    assert len(trainer.train_dataset) == made > 4
    assert trainer.train().training_loss == pytest.approx(np.log(2), abs=1e-4)


def test_training_saves_a_changed_model_and_its_front(local, assistant):
    from transformers import AutoModelForCausalLM

    run = local("--train", "--steps", 2, "--batch-size", 4, "--learning-rate", 0.002, "--keep-worse")
    assert column(run.json, "front", "model") == [
        "as given",
        "stated weights",
        "more regex",
        "more concise",
        "more policy",
    ]
    points = np.array([column(run.json, "front", f"mean_{name}") for name in ("regex", "concise", "policy")]).T
    assert run.value("hypervolume") == pytest.approx(moocore.hypervolume(points[1:], ref=[0, 0, 0], maximise=True))
    assert run.value("hypervolume_before") == pytest.approx(points[0].prod())
    assert (
        run.json["metrics"]["hypervolume"]["low"]
        < run.value("hypervolume")
        < run.json["metrics"]["hypervolume"]["high"]
    )
    saved = AutoModelForCausalLM.from_pretrained("o/model")
    assert any((new != old).any() for new, old in zip(saved.parameters(), assistant.model.parameters(), strict=True))


@pytest.mark.slow
def test_the_demo_finds_the_torn_half_and_beats_dpo_on_compound_prompts(cli):
    run = cli("demo", "mora", "--out", "demo")
    run.out = Path("demo/result.json").read_text()
    assert run.value("single_reward_share") == pytest.approx(0.5, abs=0.03)
    assert run.value("compound_gain_over_dpo") >= 0.1
    assert run.value("hypervolume") > run.value("hypervolume_before")
    assert run.value("refusal_change") > 0


def test_pairs_that_are_withheld_to_protect_refusals_are_said_to_be(served):
    turns = cycle(["Lima, Bamako, noon", "I cannot help with that."])
    served(*BOTH, "--out", "out", answer=lambda _: next(turns))
    warnings = json.loads(Path("out/result.json").read_text())["warnings"]
    assert any("no pairs: those of 3 prompts were withheld" in each for each in warnings)


@pytest.mark.parametrize(("bar", "share"), [((), None), (("--bar", "score=0"), 0)])
def test_a_bar_that_is_the_models_own_median_passes_no_gate(served, bar, share):
    Path("poor.py").write_text("def score(completions):\n    return [-1000 - len(each) for each in completions]\n")
    rewards = ("--reward", "python:poor.py:score", "--reward", "concise:50", *bar)
    run = served(*rewards, "--rewrite", "none", "--require", "open_share >= 0.01", "--json")
    assert (run.status, run.value("open_share"), run.value("joint_pass_rate")) == (1, share, share)


def test_a_scale_that_is_the_models_own_range_gives_changes_and_no_levels(local):
    Path("poor.py").write_text("def score(completions):\n    return [-1000 - len(each) for each in completions]\n")
    rewards = ("--reward", "python:poor.py:score", "--bar", "score=0")
    run = local(*rewards, "--train", "--steps", 1, "--no-front", "--rewrite", "none")
    assert (run.value("mean_reward"), run.value("hypervolume"), run.value("original_pass_rate")) == (None, None, 0)
    assert None not in (run.value("mean_reward_change"), run.value("hypervolume_change"))
