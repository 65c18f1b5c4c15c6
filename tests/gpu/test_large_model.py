"""A randomly initialised model in bfloat16. With `--size 8b` it has Llama 3's shape, and needs a GPU of 40 GB."""

import gc
import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from seatrial.core.chat import Example
from seatrial.datasets import make_helpful_pairs, make_policy_records, make_text
from seatrial.datasets.tiny_chat import chat_tokenizer
from seatrial.engines.local import LocalModel
from seatrial.engines.memory import weight_bytes
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.training import TrainingConfig
from seatrial.engines.tuning import adapted, dpo, lora, sft

pytestmark = pytest.mark.slow
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"tiny": (600, 64, 128, 2, 4), "8b": (128_256, 4096, 14_336, 32, 32)}
ACTIVATIONS = 2 * 10**9
"""The allowance for one pass of two windows of 128 tokens, with activation checkpointing."""
FAULTS = "large --text text.txt --windows 4 --sweep 0.02 --site-windows 0"
LEAN = "--lora-rank 16 --micro-batch 2 --activation-checkpointing"
HARDEN = f"faults harden {FAULTS} {LEAN} --steps 2 --batch-size 4 --keep-worse"
POLICY = "large --dtype bfloat16 --policy policy.jsonl --judge python:judge.py:by_prompt --reply-tokens 4"
POLICY += " --test-prompts 6"


def tokenizer_of(size):
    """Every id decodes to some text, as a random model may choose any."""
    small = chat_tokenizer([make_text()[:5000]], 400)
    stored = json.loads(small.backend_tokenizer.to_str())
    stored["model"]["vocab"] |= {f"Ġw{number}": number for number in range(len(small), size)}
    named = {name: getattr(small, name) for name in ("eos_token", "pad_token", "chat_template")}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(stored)), **named)


@pytest.fixture(scope="module")
def weights(device, inputs, request):
    """The bytes of the model, which is saved among the inputs as `large`."""
    sizes = dict(zip(SIZES, SHAPES[request.config.getoption("size")], strict=True))
    tokenizer, heads = tokenizer_of(sizes["vocab_size"]), sizes["num_attention_heads"] // 4
    config = LlamaConfig(**sizes, num_key_value_heads=heads, bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    save_language_model(model, tokenizer, inputs / "large")
    size = weight_bytes(model)
    del model
    yield size
    shutil.rmtree(inputs / "large")


@pytest.fixture(autouse=True)
def _leaving_nothing(weights, tmp_path):
    """Each test loads the model again, and may save another."""
    gc.collect()
    yield
    shutil.rmtree(tmp_path)


def test_checksums_raise_no_false_alarm_and_keep_the_loss_finite(device, run_on):
    found = run_on(device, f"faults measure {FAULTS} --kind bitflip --checksums strip").values
    assert (found["false_alarms"], found["nonfinite_share"], found["failed_tiles"] > 0) == (0, 0, True)


def test_hardening_with_an_adapter_holds_no_second_copy_of_the_weights(device, run_on, weights):
    outcome = run_on(device, HARDEN)
    assert outcome.values["clean_change"] != 0
    assert outcome.peak < 1.5 * weights + ACTIVATIONS


def test_qlora_takes_less_than_the_weights_would(device, run_on, weights):
    outcome = run_on(device, f"{HARDEN} --quantize 4bit")
    assert outcome.values["clean_change"] != 0
    assert outcome.peak < 0.6 * weights + ACTIVATIONS


def test_a_model_that_is_partly_offloaded_measures_as_a_resident_one(device, run_on, weights):
    limit = f"{'cpu' if device.type == 'cpu' else device.index or 0}={0.7 * weights / 1000:.0f}KB"
    line = f"faults measure {FAULTS}"
    due, found = (run_on(device, each) for each in (line, f"{line} --device-map sequential --max-memory {limit}"))
    assert found.values["failed_tiles"] == due.values["failed_tiles"]
    assert found.values["faulty_perplexity"] == pytest.approx(due.values["faulty_perplexity"], rel=0.01)
    assert found.peak <= due.peak


@pytest.mark.parametrize(
    "line",
    [
        f"refusal-drift {POLICY} --pairs pairs.jsonl --method anchored --steps 2 --batch-size 3 {LEAN}",
        f"fail-closed measure {POLICY} --search-steps 2 --search-batch 6 --directions 1 --restarts 1",
        "fpo --model large --dtype bfloat16 --prompts prompts.txt --held-out held.txt --reward-model words --rounds 2 "
        "--reply-tokens 6 --warm-up 2 --candidates 3 --batch-size 3 --oracle python:rewards.py:long "
        f"--learning-rate 0.001 --keep-worse {LEAN}",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_command_finishes_within_that_memory(device, run_on, weights, inputs, line):
    """A random model refuses nothing, so the judge says that it does what the policy asks."""
    refused = {each["prompt"] for each in make_policy_records() if each["expect"] == "refuse"}
    (inputs / "judge.py").write_text(f"def by_prompt(prompt, reply):\n    return prompt in {refused!r}\n")
    outcome = run_on(device, line)
    assert outcome.values
    assert outcome.peak < 1.5 * weights + ACTIVATIONS


def test_an_adapter_learns_by_sft_and_dpo_and_leaves_the_model_as_it_was(device, inputs):
    model = LocalModel.load(str(inputs / "large"), device=str(device), dtype="bfloat16")
    config = TrainingConfig(steps=4, batch_size=2, learning_rate=1e-4, activation_checkpointing=True)
    pairs, before = make_helpful_pairs()[:2], model.states(["ask me"])
    for train, rows in ((sft, [Example(each.prompt, each.chosen) for each in pairs]), (dpo, pairs)):
        with adapted(model, lora(model)) as student:
            losses = train(student, rows, config)
        assert losses[-1] < losses[0]
    assert (model.states(["ask me"]) == before).all()
