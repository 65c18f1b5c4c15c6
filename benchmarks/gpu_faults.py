"""What fault injection costs on a device, in clean passes of a random GPT-2 Small. It needs no data and no network."""

import time
from contextlib import nullcontext

import torch
from harness import print_table

from seatrial.engines.tiny import tiny_gpt
from seatrial.models.faults import Faults, Injector

TARGETS = {"erase": 1.1, "bit flips and checksums": 1.3}


def run(device: str, small: bool) -> None:
    """`small` takes 2 of the 12 blocks, a sixth of the vocabulary and one short window, to run in seconds on a CPU."""
    where = torch.device(device)
    is_cpu = where.type == "cpu"
    layers, vocabulary = (2, 8_376) if small else (12, 50_257)
    shape = (1, 128) if small or is_cpu else (32, 1024)
    with where:
        model = tiny_gpt(layers=layers, width=768, heads=12, context=1024, vocab_size=vocabulary)
    model.to(torch.float32 if is_cpu else torch.bfloat16)
    ids, checked = (
        torch.randint(vocabulary, shape, device=where),
        Injector(model, Faults(kind="bitflip"), checksums="strip"),
    )
    checked._share_checksums()  # As in a measurement, whose weights stay as they are.
    injectors = dict(zip(TARGETS, (Injector(model), checked), strict=True))
    clock = time.process_time if is_cpu else time.perf_counter

    @torch.no_grad()
    def seconds(name: str) -> float:
        started = clock()
        with injectors[name]._at(range(len(ids))) if name in injectors else nullcontext():
            model(ids, use_cache=False).logits[0, 0, 0].item()  # Reading a value waits for the device.
        return clock() - started

    names = ["clean", *injectors]
    best = dict(zip(names, map(min, *([seconds(name) for name in names] for _ in range(7))), strict=True))
    rows = [[name, each, each / best["clean"], TARGETS.get(name, "")] for name, each in best.items()]
    print_table(
        [f"{layers} blocks, {shape[0]} x {shape[1]} tokens on {where}", "Best seconds", "Clean passes", "Target"], rows
    )
