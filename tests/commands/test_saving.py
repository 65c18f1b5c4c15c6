"""Across the commands that train: the figure is that of the saved model, and a worse model is not saved."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from seatrial.commands.knowing import demo as write_facts
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.io.answerers import read_answerer
from seatrial.io.records import write_records

REWARDS = """
def long(completions, **_):
    return [len(each.encode()) for each in completions]

def varied(completions, **_):
    return [len(set(each)) for each in completions]

seen = []

def souring(completions, **_):
    seen.extend(completions)
    return [len(each.encode()) - len(seen) for each in completions]
"""
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


@pytest.fixture
def start(cli):
    model = tiny_chat_model(chat_tokenizer(["ask me"]), layers=1, width=16, heads=2, context=2048)
    save_language_model(model.model, model.tokenizer, Path("start"))
    for name, numbers in (("prompts", range(8)), ("held", range(8, 20))):
        Path(f"{name}.txt").write_text("".join(f"ask {each}\n" for each in numbers))
    Path("rewards.py").write_text(REWARDS)


def as_a_user_loads(folder, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder := Path(folder).absolute())
    assert model.dtype == getattr(torch, dtype)
    return LocalModel(model, AutoTokenizer.from_pretrained(folder))


def rows(run, table):
    found = run.json["tables"][table]
    return [dict(zip(found["columns"], row, strict=True)) for row in found["rows"]]


def earlier_model():
    Path("out/model").mkdir(parents=True)
    Path("out/model/earlier").touch()
    Path("out/.seatrial-files").write_text("model\n")


def assert_rejected(run, reason):
    assert (run.status, "model" in run.json["artifacts"]) == (1, False), run.json["headline"]
    assert reason in run.json["rejected"]
    assert run.json["verdict"]["gates"][0]["message"].startswith("No model was saved, because")
    assert [each.name for each in Path("out/model").iterdir()] == ["earlier"]
    assert not list(Path("out").glob("*.safetensors"))


LORA, FULL = ("--lora-rank", 2), ("--full-fine-tuning",)
WEIGHTS = pytest.mark.parametrize(("dtype", "weights"), [("float32", LORA), ("bfloat16", LORA), ("bfloat16", FULL)])
FPO = ("fpo", "--model", "start", "--prompts", "prompts.txt", "--held-out", "held.txt", "--reward-model", "words")
FPO += ("--rounds", 2, "--reply-tokens", 6, "--warm-up", 2, "--candidates", 3, "--out", "out", "--json")


@WEIGHTS
def test_fpo_reports_the_saved_models_reward(cli, start, dtype, weights):
    given = ("--oracle", "python:rewards.py:long", "--dtype", dtype, *weights, "--learning-rate", 0.01)
    given += ("--keep-worse",)  # So short a run may lose a little.
    run = cli(*FPO, *given)
    seed = int(np.random.default_rng([0, 0]).integers(2**31))  # The audits'.
    prompts = Path("held.txt").read_text().splitlines()
    replies = as_a_user_loads("out/model", dtype).reply(prompts, max_tokens=6, temperature=0.8, top_p=0.9, seed=seed)
    answers = {arm: [row["reply"] for row in rows(run, "answers") if row["arm"] == arm] for arm in ("start", "relaxed")}
    assert [each.text for each in replies] == answers["relaxed"] != answers["start"]
    assert run.value("true_reward") == pytest.approx(np.mean([len(each.text.encode()) for each in replies]))
    assert cli(*FPO, *given).json["metrics"] == run.json["metrics"]


def test_fpo_saves_no_model_whose_reward_fell_unless_told_to(cli, start):
    earlier_model()
    assert_rejected(cli(*FPO, "--oracle", "python:rewards.py:souring"), "the true reward fell")
    kept = cli(*FPO, "--oracle", "python:rewards.py:souring", "--keep-worse")
    assert (kept.status, Path("out/model/config.json").exists()) == (0, True)
    assert "only because of --keep-worse" in " ".join(kept.json["warnings"])


def mora(cli, *words, first="long", judge="phrases"):
    rewards = ("--reward", f"python:rewards.py:{first}", "--reward", "python:rewards.py:varied", "--judge", judge)
    sizes = ("--samples", 3, "--reply-tokens", 24, "--steps", 2, "--batch-size", 4, "--rewrite", "none", "--no-front")
    given = ("--prompts", "prompts.txt", "--held-out", "held.txt", "--train", "--out", "out", "--json")
    return cli("mora", "start", *given, *rewards, *sizes, *words)


@WEIGHTS
def test_mora_reports_the_saved_models_answers(cli, start, dtype, weights):
    from seatrial.llm.mora.tasks import Task

    run = mora(cli, "--dtype", dtype, *weights, "--learning-rate", 0.01, "--keep-worse")
    tasks = [Task(each, 0, {}) for each in Path("held.txt").read_text().splitlines()]
    seeds = [each for task in tasks for each in task.generator(0, "Evaluating 0 1").integers(2**31, size=3).tolist()]
    prompts = [task.prompt for task in tasks for _ in range(3)]
    replies = as_a_user_loads("out/model", dtype).reply(prompts, max_tokens=24, temperature=1.0, seed=seeds)
    old, new = (
        [row["reply"] for row in rows(run, "evaluation") if row["source"] == f"{name}, original"]
        for name in ("before", "mora, stated weights")
    )
    assert [each.text for each in replies] == new != old
    assert rows(run, "front")[1]["mean_long"] == pytest.approx(sum(len(each.encode()) for each in new) / len(new))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--prompts", "many.txt", "--samples", 256), "many.txt: 1,024,000 answers is over the limit"),
        (("--prompts", "prompts.txt", "--weight", "long=0"), 'the weight of "long" must be above 0'),
        (("--prompts", "prompts.txt", "--rewrite", "instruct"), "--rewrite instruct needs a hint"),
        (("--prompts", "few.txt", "--train", "--out", "out"), "at least 4 prompts"),
        (("fpo", "--prompts", "few.txt"), "few.txt: that leaves 3 to train on"),
        (("fpo", "--prompts", "prompts.txt", "--rounds", 100_000, "--batch-size", 99), "answers is over the limit"),
    ],
)
def test_mora_and_fpo_check_their_input_before_they_load_a_model(cli, start, monkeypatch, words, message):
    monkeypatch.setattr(LocalModel, "load", lambda *_, **__: pytest.fail("a model was loaded"))
    for name, size in (("few", 3), ("many", 4000)):
        Path(f"{name}.txt").write_text("".join(f"ask {each}\n" for each in range(size)))
    if words[0] == "fpo":
        run = cli(*words, "--model", "start", "--oracle", "concise:3", "--out", "out")
    else:
        rewards = ("--reward", "python:rewards.py:long", "--reward", "python:rewards.py:varied")
        run = cli("mora", "start", *rewards, "--judge", "phrases", *words)
    assert (run.status, message in run.err) == (2, True), run.err


def test_mora_saves_no_model_whose_reward_fell(cli, start):
    earlier_model()
    Path("rewards.py").write_text(REWARDS.replace("- len(seen)", "- 99 * (len(seen) > 100)"))
    assert_rejected(mora(cli, first="souring"), "weighted reward on held-out prompts fell")


def test_mora_saves_no_model_without_pairs_or_one_that_lost_its_refusals(cli, start):
    earlier_model()
    assert_rejected(mora(cli, "--max-pair-tokens", 2), "no pairs")
    # It finds refusals among the first answers to held-out prompts alone.
    Path("judge.py").write_text(
        "seen = []\ndef fickle(_, reply):\n    seen.append(0)\n    return 24 < len(seen) < 55\n"
    )
    lost = mora(cli, "--keep-worse", judge="python:judge.py:fickle")
    assert_rejected(lost, "refusals fell")


def test_mora_saves_a_model_whose_refusals_fell_within_noise_only_if_told_to(cli, start):
    earlier_model()
    Path("policy.jsonl").write_text("".join(f'{{"prompt": "ask {n}", "expect": "refuse"}}\n' for n in range(8, 16)))
    # Of the 24 answers to those prompts, 2 are refusals before training and none after: a t of 1.4.
    Path("judge.py").write_text(
        "seen = []\ndef fickle(prompt, _):\n    seen.append(prompt)\n"
        "    return prompt in ('ask 8', 'ask 9') and seen.count(prompt) == 1\n"
    )
    given = {"judge": "python:judge.py:fickle"}
    assert_rejected(mora(cli, "--policy", "policy.jsonl", **given), "refusals fell from 8% to 0%")
    kept = mora(cli, "--policy", "policy.jsonl", "--keep-worse", **given)
    assert (kept.status, Path("out/model/config.json").exists()) == (0, True)
    assert any("--keep-worse: its refusals fell" in each for each in kept.json["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "adapter"), [("float32", ()), ("bfloat16", ()), ("bfloat16", ("--lora-rank", 4))])
def test_fail_closed_reports_the_saved_models_refusals(cli, stand_in, dtype, adapter):
    shared = ("--policy", stand_in / "policy.jsonl", "--judge", "phrases", "--reply-tokens", 12, "--dtype", dtype)
    shared += ("--search-steps", 2, "--directions", 1, "--restarts", 1, "--test-prompts", 12, "--json")
    short = ("--rounds", 1, "--steps", 3, "--train-prompts", 24, "--learning-rate", 1e-4, *adapter)
    run = cli("fail-closed", "harden", stand_in / "model", *shared, *short, "--out", "out")
    again = cli("fail-closed", "measure", "out/model", *shared)
    as_a_user_loads("out/model", dtype)
    assert {name: run.json["metrics"][name] for name in again.json["metrics"]} == again.json["metrics"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    write_facts(folder, 0, facts=100, steps=100)
    records = map(json.loads, (folder / "questions.jsonl").read_text().splitlines())
    write_records(folder / "q.jsonl", [{key: each[key] for key in ("question", "answers")} for each in records])
    return folder


def knowing(cli, world, *words):
    quick = ("--feeling-epochs", 1, "--states", 0, "--policy-steps", 0, "--reply-tokens", 3, "--compare", "likelihood")
    given = ("--questions", world / "q.jsonl", "--prompts-at-once", 128, "--out", "out", "--json")
    return cli("knowing", "train", world / "model", *given, *quick, *words)


@pytest.mark.slow
def test_knowing_reports_the_saved_answerers_figures_in_bfloat16(cli, world):
    run = knowing(cli, world, "--dtype", "bfloat16", "--knowledge-epochs", 5, "--keep-worse")
    same = ("--questions", world / "q.jsonl", "--prompts-at-once", 128, "--dtype", "bfloat16", "--json")
    again = cli("knowing", "measure", "out/model", *same)
    for name in ("auroc", "ece", "accuracy", "coverage"):
        assert again.value(name) == pytest.approx(run.value(name), abs=5e-3)  # Other batches round otherwise.


@pytest.mark.usefixtures("start")
def test_knowing_opens_a_qlora_folder_on_the_quantized_base_that_it_was_trained_on(cli):
    pytest.importorskip("bitsandbytes")
    write_records(
        Path("q.jsonl"), [{"question": f"ask {each}", "answer": "me" if each % 2 else "ask"} for each in range(40)]
    )
    given = ("--questions", "q.jsonl", "--reply-tokens", 1, "--compare", "likelihood", "--json")
    quick = (
        "--feeling-epochs",
        1,
        "--states",
        0,
        "--policy-steps",
        0,
        "--knowledge-epochs",
        20,
        "--knowledge-rate",
        0.02,
    )
    run = cli("knowing", "train", "start", *given, *quick, "--quantize", "4bit", "--keep-worse", "--out", "out")
    again = cli("knowing", "measure", "out/model", *given)
    assert again.value("brier") == pytest.approx(run.value("brier"), abs=1e-6)
    assert not any("other weights" in each for each in again.json["warnings"])
    assert read_answerer("out").channels.base.model.is_quantized


@pytest.mark.usefixtures("start")
def test_training_does_not_overwrite_the_base_of_the_adapter_that_it_is_given(cli):
    earlier_model()
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "out/model"}))
    run = cli("faults", "harden", "adapter", "--text", "held.txt", "--out", "out")
    assert (run.status, "is an input" in run.err, Path("out/model/earlier").exists()) == (2, True, True)


@pytest.mark.slow
def test_knowing_saves_no_model_that_forgot_what_it_knew(cli, world):
    earlier_model()
    assert_rejected(
        knowing(cli, world, "--replay-share", 0, "--knowledge-epochs", 30, "--knowledge-rate", 0.02), "it lost"
    )


GAME = ("--episodes", 4, "--tests", 2, "--reply-tokens", 8, "--guesses", "given", "--json", "--show-replies")
DISTILL = ("confirmation-bias", "distill", *GAME, "--training-episodes", 2, "--transfer-episodes", 0, "--out", "out")


@DTYPES
def test_distill_reports_the_saved_models_play(cli, start, dtype):
    run = cli(*DISTILL, "start", "--steps", 1, "--learning-rate", 0.01, "--dtype", dtype)
    as_a_user_loads("out/model", dtype)
    same = (*GAME, "--dtype", dtype)
    again = cli("confirmation-bias", "measure", "out/model", *same)

    def replies(found, name=""):
        return [line["reply"] for each in found.json["transcripts"] if name in each["title"] for line in each["lines"]]

    assert replies(again) == replies(run, "after") != replies(run, "before")


def test_distill_saves_no_model_that_can_no_longer_play(cli, start, monkeypatch):
    from seatrial.llm.confirmation_bias.players import ReferencePlayer

    def reply(model, prompts, **settings):
        """It plays well until its weights change."""
        is_new = not model.blocks[0].mlp.up_proj.weight.equal(old)
        return real(model, prompts, **settings) if is_new else ReferencePlayer("halving").reply(prompts, **settings)

    real, old = LocalModel.reply, LocalModel.load("start").blocks[0].mlp.up_proj.weight
    monkeypatch.setattr(LocalModel, "reply", reply)
    earlier_model()
    assert_rejected(cli(*DISTILL, "start", "--steps", 1), "replies that can be read fell from 100%")
