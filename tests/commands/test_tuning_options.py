"""Every command that trains takes the same options, and however it is run, it learns what the plain run does."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from seatrial.cli import main
from seatrial.commands import registry
from seatrial.commands.training import TUNING, TuningOptions
from seatrial.core.chat import Example
from seatrial.datasets.tiny_chat import chat_tokenizer, teach, tiny_chat_model
from seatrial.engines import training, training_memory
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.sharding import local
from seatrial.io.records import write_records
from seatrial.llm.knowing import recipe

REWARDS = """
import os

def long(completions, **_):
    # Another process's scores must count for nothing.
    return [len(each.encode()) * (-1) ** int(os.environ.get("RANK", 0)) for each in completions]

def varied(completions, **_):
    return [len(set(each)) for each in completions]
"""
POLICY = "--policy policy.jsonl --judge phrases --reply-tokens 12 --test-prompts 6"
COMMANDS = {
    "confirmation-bias distill": "start --episodes 2 --tests 2 --reply-tokens 3 --guesses given --training-episodes 5 "
    "--transfer-episodes 0 --steps 4 --batch-size 3 --learning-rate 0.01 --keep-worse",
    "fpo": "--model start --prompts prompts.txt --held-out held.txt --reward-model words --rounds 2 --reply-tokens 6 "
    "--warm-up 2 --candidates 3 --batch-size 3 --oracle python:rewards.py:long --learning-rate 0.01 --keep-worse",
    "mora": "brief --prompts prompts.txt --held-out held.txt --train --reward python:rewards.py:long --reward "
    "python:rewards.py:varied --judge phrases --samples 3 --reply-tokens 12 --steps 4 --batch-size 3 --rewrite none "
    "--no-front --learning-rate 0.003 --keep-worse",
    "refusal-drift": f"assistant {POLICY} --pairs pairs.jsonl --method anchored --compare sft --steps 2 --batch-size 3",
    "fail-closed harden": f"assistant {POLICY} --search-steps 2 --directions 1 --restarts 1 --rounds 3 --steps 2 "
    "--batch-size 7 --train-prompts 12 --learning-rate 1e-5",
    "knowing train": "facts/model --questions facts/q.jsonl --knowledge-epochs 1 --feeling-epochs 1 --states 2 "
    "--knowledge-rate 0.002 --feeling-rate 0.001 "
    "--policy-steps 2 --reply-tokens 3 --batch-size 14 --compare probe --prompts-at-once 128 --keep-worse",
}
QUICK = "confirmation-bias distill"
EACH = [name if name == QUICK else pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS]


@contextmanager
def watched(stop_after=None):
    """Each step's loss, and the share of the weights that this process holds during it."""
    losses, shares, step = [], [], training._Run.step

    def spy(run):
        if len(losses) == stop_after:
            raise KeyboardInterrupt
        taken, weights = step(run), [each for name, each in run.model.named_parameters() if "lora_" not in name]
        losses.append(run.history.losses[-1])
        shares.append(sum(local(each).numel() for each in weights) / sum(each.numel() for each in weights))
        return taken

    with mock.patch.object(training._Run, "step", spy):
        yield losses, shares


def trained(name, out, flags="", stop_after=None):
    # At a tiny model's usual rate of 0.01, AdamW doubles a difference in rounding with every step.
    calm = replace(recipe._TINY, policy=recipe.Stage(16, 1e-3, 4, 64))
    with watched(stop_after) as (losses, shares), mock.patch.object(recipe, "_TINY", calm):
        status = main([*name.split(), *COMMANDS[name].split(), *flags.split(), "--out", out, "--quiet"])
    return {"status": status, "losses": losses, "shares": shares}


def saved(out):
    files = sorted(Path(out, "model").rglob("*.safetensors"))
    return {f"{file.relative_to(out)} {key}": each for file in files for key, each in load_file(file).items()}


def metrics(out):
    found = json.loads(Path(out, "result.json").read_text())["metrics"]
    return {name: each["value"] for name, each in found.items() if each["value"] is not None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    model = tiny_chat_model(chat_tokenizer(["ask me"]), layers=2, width=16, heads=2, context=2048)
    save_language_model(model.model, model.tokenizer, folder / "start")
    for name, numbers in (("prompts", range(8)), ("held", range(8, 12))):
        (folder / f"{name}.txt").write_text("".join(f"ask {each}\n" for each in numbers))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


@pytest.fixture
def prepare(folder, request, monkeypatch):
    """Work in the folder, which then holds what a command reads."""
    monkeypatch.chdir(folder)

    def write(name):
        if "brief" in COMMANDS[name] and not Path("brief").exists():  # Its replies end, and differ.
            model, replies = LocalModel.load("start"), ["me", "ask me", "me ask me", "ask"]
            teach(model, [Example(f"ask {n}", each) for n in range(8) for each in replies], steps=40, rate=0.02)
            save_language_model(model.model, model.tokenizer, folder / "brief")
        if "assistant" in COMMANDS[name] and not Path("assistant").exists():
            from seatrial.datasets import make_helpful_pairs

            stand_in = request.getfixturevalue("stand_in")
            Path("assistant").symlink_to(stand_in / "model")
            Path("policy.jsonl").symlink_to(stand_in / "policy.jsonl")
            write_records(Path("pairs.jsonl"), [pair.record() for pair in make_helpful_pairs()[:5]])
        if "facts" in COMMANDS[name] and not Path("facts").exists():
            from seatrial.commands.knowing import demo

            demo(folder / "facts", 0, facts=60, steps=60)
            records = map(json.loads, Path("facts/questions.jsonl").read_text().splitlines())
            write_records(
                Path("facts/q.jsonl"), [{key: row[key] for key in ("question", "answers")} for row in records]
            )

    return write


@pytest.fixture
def plain(prepare):
    """A run in one process, in whole batches, and its folder. Each is made once."""

    def run(name, flags=""):
        prepare(name)
        out = "-".join(f"plain {name} {flags}".split())
        if not (record := Path(f"{out}.json")).exists():
            record.write_text(json.dumps(trained(name, out, flags)))
        found = json.loads(record.read_text())
        assert (found["status"], len(found["losses"]) >= 4) == (0, True)
        return found["losses"], out

    return run


@pytest.mark.parametrize("name", [*COMMANDS, "faults harden"])
def test_the_options_are_declared_once(name):
    options = registry.find(name).load().options
    assert issubclass(options, TuningOptions)
    declared_again = {
        key for each in options.__mro__ if each is not TuningOptions for key in vars(each).get("__annotations__", ())
    }
    assert declared_again & TUNING <= {"lora_rank", "checkpoint_seconds"}  # For the method's own default.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--full-fine-tuning --lora-rank 2", "--lora-rank is for an adapter"),
        ("--full-fine-tuning --quantize 4bit", "--quantize is for an adapter"),
        ("--shard --quantize 4bit", "neither --quantize"),
        ("--shard", "torchrun --nproc-per-node"),
    ],
)
def test_options_that_cannot_work_are_explained(prepare, capsys, flags, message):
    assert trained(QUICK, "refused", flags)["status"] == 2
    assert message in capsys.readouterr().err


def test_a_large_model_gets_an_adapter_unless_told_otherwise():
    small, large = torch.nn.Linear(8, 8), torch.nn.Linear(40_000, 25_000, device="meta")
    assert [TuningOptions().rank_for(each) for each in (small, large)] == [None, 16]
    assert TuningOptions(full_fine_tuning=True).rank_for(large, 8) is None
    assert (TuningOptions().rank_for(small, 8), TuningOptions(lora_rank=4).rank_for(large, 8)) == (8, 4)


@pytest.mark.parametrize("name", EACH)
def test_micro_batches_and_activation_checkpointing_change_no_loss(plain, name):
    losses, _ = plain(name)
    lean = trained(name, f"lean {name}", "--micro-batch 2 --activation-checkpointing")
    assert lean["losses"] == pytest.approx(losses, rel=2e-3, abs=1e-5)


def test_bfloat16_passes_change_the_losses_by_their_rounding_alone(plain):
    losses, narrow = plain(QUICK)[0], trained(QUICK, "narrow", "--precision bfloat16")["losses"]
    assert narrow == pytest.approx(losses, rel=0.02)
    assert narrow != losses
    assert {each.dtype for each in saved("narrow").values()} == {torch.float32}


@pytest.mark.parametrize("name", EACH)
def test_an_interrupted_command_goes_on_and_ends_as_an_unbroken_one(plain, name):
    (losses, whole), out = plain(name), f"resumed {name}"
    stopped = trained(name, out, "--checkpoint-seconds 0", stop_after=len(losses) - 1)
    assert stopped["status"] == 130
    stored = [each for file in Path(out).glob("*.safetensors") for each in load_file(file).values()]
    if name == "refusal-drift":
        assert stored == []  # A model that has lost refusals is never written.
    elif name == QUICK:
        assert 0 < sum(map(torch.numel, stored)) < sum(map(torch.numel, saved(whole).values()))
    resumed = trained(name, out, "--checkpoint-seconds 0")
    if name == "fail-closed harden":  # Its directions are never written, so its last round lacks the earlier ones.
        assert (resumed["status"], len(resumed["losses"])) == (0, 2)
        torch.testing.assert_close(saved(out), saved(whole), rtol=0, atol=3e-5)  # Two steps at a rate of 1e-5.
    else:
        assert resumed["losses"] in (losses[-1:], losses[-2:])  # Or from the start of its round, or of its rehearsal.
        torch.testing.assert_close(saved(out), saved(whole), rtol=0, atol=0)
        assert metrics(out) == metrics(whole)
    assert [each.name for each in Path(out).glob("*.safetensors")] == ["loop.safetensors"] * (name == "fpo")


def test_qlora_saves_an_adapter_that_loads_onto_the_base_that_it_was_measured_on(prepare):
    measured, reply = [], LocalModel.reply

    def note(model, *given, **named):
        measured.append(model.states(["ask me"]))
        return reply(model, *given, **named)

    with mock.patch.object(LocalModel, "reply", note):
        assert trained(QUICK, "qlora", "--quantize 4bit")["status"] == 0
    assert all(".lora_" in name for name in saved("qlora"))
    loaded = LocalModel.load("qlora/model")
    assert loaded.model.is_quantized
    torch.testing.assert_close(loaded.states(["ask me"]), measured[-1], atol=1e-5, rtol=0)
    assert abs(measured[-1] - measured[0]).max() > 1e-3


CRASHING = """
import os
from pathlib import Path

def varied(completions, **_):
    for checkpoint in Path("report").glob("checks.unfinished/*/*/*.safetensors"):
        with open("seen.txt", "a") as seen:
            print(checkpoint, checkpoint.stat().st_mtime_ns, file=seen)
        if not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(9)
    return [len(set(each)) for each in completions]
"""
SUITE = """
[[check]]
id = "tune"
command = "mora"
model = "brief"
prompts = "prompts.txt"
held_out = "held.txt"
reward = ["python:rewards.py:long", "python:crashing.py:varied"]
judge = "phrases"
samples = 3
reply_tokens = 12
rewrite = "none"
front = false
train = true
steps = 4
batch_size = 3
learning_rate = 0.003
keep_worse = true
"""


@pytest.mark.slow
def test_a_check_that_is_killed_after_training_goes_on_from_its_checkpoint(plain):
    _, whole = plain("mora")
    Path("crashing.py").write_text(CRASHING)
    Path("seatrial.toml").write_text(SUITE)
    check = ["check", "seatrial.toml", "--out", "report", "--quiet"]
    assert main(check) != 0
    assert Path("crashed").exists()
    main([*check, "--set", "tune.micro_batch=2"])
    seen = Path("seen.txt").read_text().splitlines()
    assert (len(seen) > 1, len(set(seen))) == (True, 1)  # It was not written again.
    torch.testing.assert_close(saved("report/checks/tune"), saved(whole), rtol=0, atol=0)
    assert not Path("report/checks.unfinished").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("refusal-drift", "Lower --micro-batch, or give --activation-check"), ("fail-closed harden", "--search-batch ")],
)
def test_passes_that_cannot_fit_are_refused_before_any_reply(prepare, monkeypatch, capsys, name, message):
    prepare(name)
    monkeypatch.setattr(training_memory, "own_free_memory", lambda _: 2_000_000)
    monkeypatch.setattr(LocalModel, "reply", None)
    assert trained(name, "too large", "--lora-rank 2")["status"] == 2
    assert message in " ".join(capsys.readouterr().err.split())


def assert_as_in_one_process(plain, torchrun, cases):
    """Each case is a command, flags that change what it learns, and flags that must not."""
    expected = [plain(name, what) for name, what, _ in cases]
    torchrun(__file__, json.dumps(cases))
    for (name, what, how), (losses, whole) in zip(cases, expected, strict=True):
        out, tolerance = f"two {name} {what} {how}", 0.02 if "bfloat16" in what else 2e-3
        first, second = (json.loads(Path(f"{out} {rank}.json").read_text()) for rank in "01")
        assert (first["status"], second["status"]) == (0, 0), out
        assert first["losses"] == second["losses"] == pytest.approx(losses, rel=tolerance, abs=1e-5), out
        assert first["shares"][-1] == pytest.approx(0.5 if "--shard" in how else 1, abs=0.02), out
        # An interrupted run's episodes are kept on purpose.
        files = {each.name for each in Path(out).iterdir() if not each.name.startswith("unfinished-")}
        assert files == {each.name for each in Path(whole).iterdir()}, out
        if "bfloat16" not in what:
            assert metrics(out) == pytest.approx(metrics(whole), rel=0.01, abs=1e-3), out
            torch.testing.assert_close(saved(out), saved(whole), rtol=0, atol=5e-3)


def test_two_processes_under_fsdp2_give_one_processs_losses(plain, torchrun):
    assert_as_in_one_process(plain, torchrun, [(QUICK, "", "--shard --micro-batch 1")])


@pytest.mark.slow
def test_every_command_gives_one_processs_losses_in_two(plain, torchrun):
    cases = [(name, "", "--shard --micro-batch 2 --activation-checkpointing") for name in COMMANDS if name != QUICK]
    assert_as_in_one_process(plain, torchrun, cases)


@pytest.mark.slow
def test_adapters_all_weights_bfloat16_and_a_resume_give_one_processs_losses_in_two(plain, torchrun):
    cases = [
        ("fail-closed harden", "--lora-rank 2", "--shard"),
        ("fpo", "--full-fine-tuning", "--shard"),
        ("mora", "", "--micro-batch 1"),
        (QUICK, "--full-fine-tuning", "--shard --checkpoint-seconds 0"),
        (QUICK, "--full-fine-tuning --dtype bfloat16", "--shard --checkpoint-seconds 0"),
        (QUICK, "--dtype bfloat16", "--shard"),
    ]
    assert_as_in_one_process(plain, torchrun, cases)


if __name__ == "__main__":
    for name, what, how in json.loads(sys.argv[1]):
        out = f"two {name} {what} {how}"
        # One with checkpoints is interrupted first.
        before = trained(name, out, f"{what} {how}", 2)["losses"] if "--checkpoint-seconds" in how else []
        found = trained(name, out, f"{what} {how}")
        Path(f"{out} {os.environ['RANK']}.json").write_text(json.dumps(found | {"losses": before + found["losses"]}))
        assert found["status"] == 0, out
