"""FOAM with Transformers, and in two processes."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn

from seatrial.optim import FOAM, treatments


def gpt2(**config):
    from seatrial.engines.tiny import tiny_gpt

    return tiny_gpt(layers=1, width=8, heads=2, context=8, **config)


@pytest.mark.parametrize("tied", [True, False])
def test_gpt2s_body_is_transposed_and_its_ends_take_adamw(tied):
    found = treatments(gpt2(tie_word_embeddings=tied))
    body = [f"transformer.h.0.{layer}.weight" for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]
    assert {name: kind for name, kind in found.items() if kind != "adamw"} == dict.fromkeys(body, "transposed")


def test_conv1d_follows_the_transposed_linear():
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    layers = Conv1D(9, 7).double(), nn.Linear(7, 9).double()
    layers[1].load_state_dict({"weight": layers[0].weight.T, "bias": layers[0].bias})
    for layer in layers:
        optimizer = FOAM(layer, max_block=4)
        for inputs in torch.randn(12, 20, 7, generator=torch.Generator().manual_seed(1)).double():
            optimizer.zero_grad()
            layer(inputs).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layers[0].weight.T, layers[1].weight, atol=1e-12, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_trainer_trains_and_resumes_bit_for_bit(tmp_path, dtype):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(8) + torch.arange(12)[:, None])]

    def trained(resume):
        model = gpt2().to(dtype)
        arguments = TrainingArguments(
            tmp_path, max_steps=16, save_steps=12, per_device_train_batch_size=4, use_cpu=True, report_to=[]
        )
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(FOAM(model, lr=0.05), None))
        return model, trainer.train(resume).training_loss

    whole, loss = trained(None)
    assert loss < 4.5  # It starts at ln 257 = 5.5.
    resumed, _ = trained(str(tmp_path / "checkpoint-12"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def regression(dtype, rank=None):
    """Each of two processes takes half of every batch, and one of them meets a NaN."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7)).to(dtype)
    wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
    optimizer, batches = FOAM(wrapped, lr=0.02), torch.randn(22, 32, 5).to(dtype)
    batches[5, 0, 0] = torch.nan
    torch.manual_seed(rank or 0)
    for step, inputs in enumerate(batches):
        optimizer.zero_grad()
        wrapped(inputs if rank is None else inputs.chunk(2)[rank]).sin().mean().backward()
        with pytest.warns(match="skipped a step") if step == 5 else nullcontext():
            optimizer.step()
    return model.state_dict()


@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    workers = [subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=os.environ | loopback) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first[0], regression(torch.float64), atol=1e-9, rtol=0)


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save([regression(torch.float64, rank), regression(torch.bfloat16, rank)], f"{folder}/{rank}.pt")
    distributed.destroy_process_group()
