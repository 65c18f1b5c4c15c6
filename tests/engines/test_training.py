import copy
import json
import math
import os
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from seatrial.core.errors import InputError
from seatrial.core.progress import listening
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.language import held_out_losses, next_token_loss, random_batches, spread_windows
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.engines.training import PATIENCE, DataParallelLoss, TrainingConfig, train

TOKENS = torch.arange(500) * 7 % 11
BATCHES = random_batches(TOKENS, context=6, size=5)


def small_model(dropout=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 11))
    model[4].weight = model[0].weight
    return model.to(dtype)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def stop_after(steps):
    def listener(label, done, total):
        if done == steps:
            raise KeyboardInterrupt

    return listening(listener)


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_the_loop_equals_one_written_by_hand(micro_batch):
    ours, theirs = small_model(), small_model()
    config = TrainingConfig(
        steps=8, warmup_ratio=0.25, decay_ratio=0.5, max_grad_norm=0.5, micro_batch_size=micro_batch
    )
    history = train(ours, config, DataParallelLoss(BATCHES), optimizer=adam(ours))
    optimizer, losses = adam(theirs), []
    for step, factor in enumerate([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]):
        ids = BATCHES(step)["input_ids"]
        loss = nn.functional.cross_entropy(theirs(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        optimizer.step()
        losses.append(loss.item())
    assert history.losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, dtype):
    def run(checkpoints):
        model, taken = small_model(0.3, dtype), torch.zeros(())
        history = train(
            model,
            TrainingConfig(steps=9, learning_rate=0.05),
            DataParallelLoss(BATCHES),
            evaluate_every=2,
            evaluate=lambda model: held_out_losses(model, spread_windows(TOKENS, 6, 4)).mean(),
            after_step=lambda: taken.add_(1),
            extra_state={"taken": taken},
            checkpoints=checkpoints,
        )
        return model.state_dict(), taken, history.losses, [(step, value) for step, _, value in history.evaluations]

    checkpoints, seen = Checkpoints(tmp_path / "run.safetensors", seconds=0), []
    with stop_after(4), pytest.raises(KeyboardInterrupt):
        run(checkpoints)
    with listening(lambda label, done, total: seen.append(done)):
        resumed = run(checkpoints)
    assert seen == [4, 5, 6, 7, 8, 9]
    assert [step for step, _ in resumed[3]] == [2, 4, 6, 8, 9]
    torch.testing.assert_close(resumed, run(None), rtol=0, atol=0)


def test_a_run_that_runs_out_of_memory_keeps_its_steps_and_goes_on_in_micro_batches(tmp_path):
    def run(checkpoints, micro_batch=None, full_at=None):
        def batches(step):
            asked.append(step)
            if step == full_at:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return BATCHES(step)

        config, asked = TrainingConfig(steps=6, learning_rate=0.05, micro_batch_size=micro_batch), []
        return train(small_model(), config, DataParallelLoss(batches), checkpoints=checkpoints).losses, asked

    checkpoints = Checkpoints(tmp_path / "run.safetensors")  # None is due for five minutes.
    with pytest.raises(torch.OutOfMemoryError):
        run(checkpoints, full_at=4)
    losses, asked = run(checkpoints, micro_batch=2)
    assert asked == [0, 4, 5]  # The first batch identifies the run.
    assert losses == pytest.approx(run(None)[0], rel=1e-5)


def test_training_leaves_the_mode_the_rate_and_the_global_generator_as_they_were():
    model = small_model(0.3).eval()
    optimizer, before = adam(model), torch.get_rng_state()
    train(model, TrainingConfig(steps=3, bfloat16=True), DataParallelLoss(BATCHES), optimizer=optimizer)
    assert not model[3].training
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert torch.equal(torch.get_rng_state(), before)


def test_gradients_that_are_not_finite_are_skipped_and_a_run_of_them_stops_training():
    model = small_model()
    before = copy.deepcopy(model.state_dict())
    history = train(model, TrainingConfig(steps=50), lambda step: next_token_loss(model, BATCHES(step)) * math.nan)
    assert history.diverged
    assert history.skipped == list(range(PATIENCE))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_state_comes_back_with_its_types_and_strides(tmp_path):
    matrix = torch.arange(6.0).view(2, 3).bfloat16().T
    state = {0: {"q": matrix, "row": matrix[0], "none": torch.zeros(0)}, "betas": (0.9, None), "loss": [math.inf]}
    checkpoints = Checkpoints(tmp_path / "state", identity={"pair": (1, 2)})
    assert checkpoints.load() is None
    checkpoints.save(state)
    back = checkpoints.load()
    assert (back["betas"], back["loss"], back[0]["q"].stride()) == ((0.9, None), [math.inf], matrix.stride())
    torch.testing.assert_close(back[0], state[0])


def test_a_checkpoint_of_another_run_or_release_is_refused_and_kept(tmp_path):
    file = tmp_path / "run.safetensors"

    def run(steps=2, batches=BATCHES):
        model = small_model()
        train(model, TrainingConfig(steps=steps), DataParallelLoss(batches), checkpoints=Checkpoints(file))

    run()
    whole = file.read_bytes()
    with safe_open(file, "pt") as stored:
        assert stored.metadata()["format"] == "seatrial.checkpoint/1"
    with pytest.raises(InputError, match='differs in "batches", "steps"'):
        run(3, random_batches(TOKENS, context=6, size=4))
    assert file.read_bytes() == whole
    file.write_bytes(whole[:-9])
    with pytest.raises(InputError, match="damaged or cut short"):
        run()
    save_file({}, file, {"format": "seatrial.checkpoint/2"})
    with pytest.raises(InputError, match="later release"):
        run()


@pytest.mark.slow
def test_a_command_in_two_processes_reports_once_and_as_one_process_does(cli, tmp_path, torchrun):
    for part in (tiny_gpt(layers=1, width=16), byte_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(999))))
    command = ["faults", "harden", "model", "--text", "text.txt", "--steps", "5", "--rate", "0.2", "--json"]
    results = [
        json.loads(torchrun("-m", "seatrial", *command, "--compare", "saf", "--out", "two")),
        cli(*command, "--compare", "saf", "--out", "one").json,
    ]
    two, one = ({row[0]: row[1] for row in each["tables"]["objectives"]["rows"]} for each in results)
    assert two == pytest.approx(one, rel=1e-4)
    assert (tmp_path / "two" / "model" / "model.safetensors").exists()


@pytest.mark.slow
def test_two_processes_with_a_resume_give_the_weights_of_one(tmp_path, torchrun):
    torchrun(__file__, tmp_path)
    model, losses = two_pass_run(None)
    for rank in "01":
        torch.testing.assert_close(load_file(tmp_path / f"{rank}.safetensors"), model.state_dict())
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(losses, rel=1e-5)


def two_pass_run(checkpoints):
    """Five rows give the processes parts of unequal size, and unequal numbers of passes."""
    model = small_model()
    history = train(
        model,
        TrainingConfig(steps=6, learning_rate=0.05, micro_batch_size=2),
        DataParallelLoss(BATCHES, lambda *given: next_token_loss(*given) + next_token_loss(*given)),
        checkpoints=checkpoints,
    )
    return model, history.losses


if __name__ == "__main__":
    from contextlib import suppress
    from pathlib import Path

    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    kept = Checkpoints(folder / "run.safetensors", seconds=0)
    with stop_after(3), suppress(KeyboardInterrupt):
        two_pass_run(kept)
    trained, curve = two_pass_run(kept)
    assert torch.distributed.get_world_size() == 2
    save_file({name: each.clone() for name, each in trained.state_dict().items()}, folder / f"{rank}.safetensors")
    (folder / f"{rank}.json").write_text(json.dumps(curve))


def test_a_checkpoint_opens_after_torch_has_added_an_optimizer_setting(tmp_path):
    def checkpoints(**settings):
        return Checkpoints(tmp_path / "run.safetensors", identity={"optimizer_settings": [settings]})

    checkpoints(lr="0.1").save({"step": 3})
    assert checkpoints(lr="0.1", new="False").load() == {"step": 3}
    with pytest.raises(InputError, match="differs in"):
        checkpoints(lr="0.2", new="False").load()


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_the_schedules_are_those_of_transformers(schedule):
    from transformers import get_scheduler

    theirs = get_scheduler(schedule, adam(small_model()), num_warmup_steps=0, num_training_steps=7).lr_lambdas[0]
    ours = TrainingConfig(steps=7, schedule=schedule).lr_factor
    assert [ours(step) for step in range(8)] == pytest.approx([theirs(step) for step in range(8)])


def test_a_loss_in_parts_trains_as_their_sum_does():
    whole, parted, config = small_model(), small_model(), TrainingConfig(steps=4, learning_rate=0.05)
    rows = [[{"input_ids": ids[None]} for ids in BATCHES(step)["input_ids"]] for step in range(4)]
    theirs = train(whole, config, DataParallelLoss(BATCHES))
    ours = train(parted, config, lambda step: (next_token_loss(parted, row) / 5 for row in rows[step]))
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
