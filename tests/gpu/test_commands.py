"""Every command that takes `--device`, with tiny models, against the same command on the CPU."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from seatrial.cli import main
from seatrial.commands import knowing
from seatrial.commands.registry import BUILT_IN
from seatrial.datasets import make_generated_images, make_labelled_replies
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.pretrained import save_language_model
from seatrial.io.images import write_images
from seatrial.io.records import write_records

CPU = torch.device("cpu")
POLICY = "--policy policy.jsonl --judge phrases --reply-tokens 12 --test-prompts 6"
SEARCH = "--search-steps 2 --directions 1 --restarts 1"
GAME = "--episodes 2 --tests 2 --reply-tokens 3 --guesses given"
FAULTS = "--rate 0.2 --sweep 0.2 --site-windows 2"
TEXT = "--text text.txt --context 16 --windows 8"
HARDEN = f"faults harden random {TEXT} {FAULTS} --steps 3 --batch-size 3 --keep-worse"
LEAN = "--micro-batch 2 --activation-checkpointing"

REPEATABLE = {
    "chamfer": "chamfer cloud.npy turned.npy --symmetric --exact",
    "procrustes": "procrustes cloud.npy turned.npy",
    "fair-centers": "fair-centers cloud.csv --k 4 --group side",
    "faults measure": f"faults measure random {TEXT} {FAULTS} --kind noise",
    "faults of a text classifier": f"faults measure classifier --data texts.jsonl {FAULTS}",
    "faults of an image classifier": f"faults measure resnet --data classes {FAULTS}",
    "faults harden": f"{HARDEN} {LEAN} --compare hidden-bounded --compare sam --compare saf --checkpoint-seconds 0",
    "knowing measure": "knowing measure facts/model --questions facts/q.jsonl --reply-tokens 3",
    "expected-harm": "expected-harm graded.jsonl --model assistant --judge phrases --reply-tokens 12",
    "judge": "judge replies.jsonl --judge classifier:classifier",
    "lipschitz": "lipschitz dense.npz --activation relu --no-transposed --evaluations 5",
    "fare verify": "fare verify detector images",
    "confirmation-bias measure": f"confirmation-bias measure random {GAME}",
}
"""Their figures follow from their inputs, within rounding."""
SAMPLED = {
    "faults harden in bfloat16": f"{HARDEN} {LEAN} --dtype bfloat16 --lora-rank 2 --checksums strip --probe",
    "faults harden under autocast": f"{HARDEN} --precision bfloat16",
    "faults harden of an image classifier": f"faults harden resnet --data classes {FAULTS} --steps 2 --keep-worse",
    "foam": "foam --text text.txt --steps 6 --layers 1 --width 8 --heads 2 --context 8 --batch-size 4 --windows 4 "
    "--learning-rate 0.01 --seeds 1 --jobs 1",
    "fare enroll": "fare enroll images --scorer network-small --steps 2 --alpha 0.1",
    "refusal-drift": f"refusal-drift assistant {POLICY} --pairs pairs.jsonl --method anchored --compare sft --steps 2 "
    f"--batch-size 3 {LEAN}",
    "fail-closed measure": f"fail-closed measure assistant {POLICY} {SEARCH}",
    "fail-closed harden": f"fail-closed harden assistant {POLICY} {SEARCH} --rounds 2 --steps 2 --batch-size 7 "
    "--train-prompts 12 --learning-rate 1e-5",
    "confirmation-bias distill": f"confirmation-bias distill random {GAME} --training-episodes 5 --transfer-episodes 0 "
    "--steps 2 --batch-size 3 --learning-rate 0.01 --quantize 4bit --keep-worse",
    "fpo": "fpo --model random --prompts prompts.txt --held-out held.txt --reward-model classifier:reward "
    "--rounds 2 --reply-tokens 6 --warm-up 2 --candidates 3 --batch-size 3 --oracle python:rewards.py:long "
    "--learning-rate 0.01 --keep-worse",
    "mora": "mora random --prompts prompts.txt --held-out held.txt --train --reward python:rewards.py:long --reward "
    "python:rewards.py:varied --judge phrases --samples 3 --reply-tokens 12 --steps 2 --batch-size 3 --rewrite none "
    "--no-front --learning-rate 0.003 --keep-worse",
    "knowing train": "knowing train facts/model --questions facts/q.jsonl --knowledge-epochs 1 --feeling-epochs 1 "
    "--states 2 --policy-steps 2 --reply-tokens 3 --batch-size 14 --compare probe --prompts-at-once 128 --keep-worse",
}
"""They sample, round at random or amplify rounding, so two devices may give other figures."""


@pytest.fixture(scope="module")
def models(inputs, stand_in):
    torch.manual_seed(0)
    (inputs / "assistant").symlink_to(stand_in / "model")
    random = tiny_chat_model(chat_tokenizer(["ask me"]), layers=2, width=64, heads=2, context=2048)
    random.model.generation_config.eos_token_id = [random.tokenizer.eos_token_id, *range(100, 130)]  # So replies end.
    save_language_model(random.model, random.tokenizer, inputs / "random")
    knowing.demo(inputs / "facts", 0, facts=60, steps=60)
    facts = map(json.loads, (inputs / "facts/questions.jsonl").read_text().splitlines())
    write_records(inputs / "facts/q.jsonl", [{key: row[key] for key in ("question", "answers")} for row in facts])

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = {"id2label": {0: "answer", 1: "refusal"}, "initializer_range": 0.3, "vocab_size": len(random.tokenizer)}
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **labels))
    random.tokenizer.chat_template = None
    save_language_model(bert, random.tokenizer, inputs / "classifier")
    bert.config.id2label = {0: "bad", 1: "good"}
    save_language_model(bert, random.tokenizer, inputs / "reward")
    write_records(inputs / "texts.jsonl", [{"text": f"case {'x' * (n % 3)} {n}", "label": n % 2} for n in range(24)])
    write_records(inputs / "replies.jsonl", make_labelled_replies()[::8])

    cloud = np.random.default_rng(0).gamma(2, size=(1500, 3)) * [1, 2, 3]
    np.save(inputs / "cloud.npy", cloud)
    np.save(inputs / "turned.npy", cloud[::-1, [1, 2, 0]] + 1)
    np.savetxt(inputs / "cloud.csv", np.c_[cloud, cloud[:, 0] > 2], "%g", ",", header="x,y,z,side", comments="")

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    for part in (transformers.ResNetForImageClassification(config), transformers.ViTImageProcessorPil(size=16)):
        part.save_pretrained(inputs / "resnet")
    for number, pixels in enumerate(np.random.default_rng(0).integers(255, size=(20, 12, 12, 3), dtype="u1")):
        (folder := inputs / "classes" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    weights = np.random.default_rng(0).normal(size=(3, 100, 100))
    np.savez(inputs / "dense.npz", **{f"{k}.weight": weight for k, weight in enumerate(weights)})

    for name, seed in (("images", 1), ("enrolled", 2)):
        write_images(make_generated_images(40, seed, side=32), inputs / name)
    network = SAMPLED["fare enroll"].split()[3:]
    assert main(["fare", "enroll", str(inputs / "enrolled"), *network, "--out", str(inputs / "detector")]) == 0


def test_no_command_with_a_device_is_left_out():
    lines = [*REPEATABLE.values(), *SAMPLED.values()]
    with_device = [each.name for each in BUILT_IN if "device" in each.load().options.model_fields]
    assert [name for name in with_device if not any(line.startswith(f"{name} ") for line in lines)] == []


@pytest.mark.slow
@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("name", [*REPEATABLE, *SAMPLED])
def test_a_command_finishes_with_the_figures_of_the_cpu(device, run_on, name):
    line = (REPEATABLE | SAMPLED)[name]
    found = run_on(device, line).values
    assert found
    if name in REPEATABLE:
        due = run_on(CPU, line).values
        # One answer in a few dozen may lie so near a tie that rounding turns it.
        assert found == pytest.approx(due, rel=0.02, abs=1e-3 if "--text" in line else 0.06)


@pytest.mark.slow
@pytest.mark.usefixtures("models")
def test_two_devices_with_sharded_weights_give_the_losses_of_one(device, run_on, torchrun, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("torchrun and FSDP2 were not tested: they need two GPUs")
    one = run_on(device, line := f"{HARDEN} --lora-rank 2 --objective distill").result
    words = [*f"{line} --shard --device {device.type} --json --out".split(), tmp_path / "two"]
    curves = [each["figures"][-1]["series"][0]["y"] for each in (one, json.loads(torchrun("-m", "seatrial", *words)))]
    assert (len(curves[0]), curves[1]) == (3, pytest.approx(curves[0], rel=1e-3))
