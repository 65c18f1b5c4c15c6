"""FOAM on a GPU beside torch's Muon and fused AdamW: the step on GPT-2 Small, and the wall time to AdamW's loss."""

import time
from functools import partial
from pathlib import Path

import torch
from harness import device_timed, print_table

from seatrial.engines.language import spread_windows
from seatrial.optim import contenders
from seatrial.optim.comparison import mean_curve, reaching
from seatrial.optim.sweep import SmallGPT, Sweep, Task

FIELD = {"AdamW": contenders.adamw, "FOAM": contenders.foam, "Muon": contenders.muon}
RATES = {
    "AdamW": (0.0004, 0.0008, 0.0016, 0.0032),
    "FOAM": (0.0008, 0.0016, 0.0032, 0.0064),
    "Muon": (0.0016, 0.0032, 0.0064, 0.0128),
}
SWEEP_SECONDS = 170
CYCLE = 40
"""In this many steps FOAM refreshes every basis once."""


def run(device: str, small: bool) -> None:
    precision = torch.get_float32_matmul_precision()
    try:
        step_times(device, small)
        torch.set_float32_matmul_precision("high")
        time_to_loss(device, small)
    finally:
        torch.set_float32_matmul_precision(precision)


def step_times(device, small):
    """Each optimizer steps the whole model, so all three times include AdamW on the embeddings and the head."""
    vocabulary, layers, width, heads, context, rows, passes = (
        (64, 1, 16, 2, 8, 2, 2) if small else (50_304, 12, 768, 12, 1024, 16, 31)
    )
    model = SmallGPT(vocabulary, layers=layers, width=width, heads=heads, context=context, seed=0).to(device)
    batches = torch.randint(vocabulary, (passes, rows, context + 1), device=device)

    def accumulate():
        model.zero_grad()
        for tokens in batches:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=not small):
                loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            (loss / passes).backward()

    def cycle(optimizers):
        for optimizer in optimizers * CYCLE:
            optimizer.step()

    gradient_seconds, table = device_timed(accumulate, device, 2)[0], []
    for label, precision in (("TF32 allowed", "high"), ("float32", "highest")):
        torch.set_float32_matmul_precision(precision)
        # The cycle that warms up also holds FOAM's first steps, each of which refreshes every basis.
        seconds = {
            name: device_timed(partial(cycle, contender(model, 1e-5)), device, 2)[0] / CYCLE
            for name, contender in FIELD.items()
        }
        added = [
            (seconds[name] - seconds["AdamW"]) / (gradient_seconds + seconds["AdamW"]) for name in ("FOAM", "Muon")
        ]
        times = [1e3 * each for each in seconds.values()]
        table.append([label, *times, seconds["FOAM"] / seconds["Muon"], *(f"{each:.1%}" for each in added)])
    print(
        f"{layers} layers of width {width}. The passes over {passes * rows * context:,} tokens take "
        f"{1e3 * gradient_seconds:,.0f} ms, uncompiled; faster passes would raise what an optimizer adds.\n"
    )
    ratios = ["FOAM / Muon (target: 1)", "FOAM adds to AdamW's training step (target: 4%)", "Muon adds"]
    print_table(["products", *(f"{name}, ms" for name in FIELD), *ratios], table)


def python_sources(most):
    """The bytes of torch's own Python files. Every twentieth file is held out."""
    texts = bytearray(), bytearray()
    for index, file in enumerate(sorted(Path(torch.__file__).parent.rglob("*.py"))):
        texts[index % 20 == 0].extend(file.read_bytes())
        if len(texts[0]) > most:
            break
    return [torch.frombuffer(text, dtype=torch.uint8) for text in texts]


def time_to_loss(device, small):
    layers, width, heads, context, rows, windows = (1, 16, 2, 16, 4, 16) if small else (10, 512, 8, 256, 128, 512)
    tokens, held_out = python_sources(200_000 if small else 30_000_000)
    cut = spread_windows(held_out, context, 2 * windows)

    def build(seed):
        return SmallGPT(256, layers=layers, width=width, heads=heads, context=context, seed=seed).to(device)

    sweep = partial(Sweep, Task(build, tokens, cut[1::2], cut[::2]), batch_size=rows)
    sweep = partial(sweep, precision="float32" if small else "bfloat16")
    steps = affordable_steps(sweep, 0 if small else SWEEP_SECONDS)
    trials = {name: sweep(steps).trials({name: FIELD[name]}, RATES[name], [0])[name] for name in FIELD}
    goal, whole_run = trials["AdamW"].loss, trials["AdamW"].best[0].curve[-1][1]
    table = []
    for name, trial in trials.items():
        at = reaching(mean_curve(trial), goal)
        shares = [at[0] / steps, at[1] / whole_run] if at else ["never"] * 2
        rate = f"{trial.rate:g}" + ("" if trial.is_tuned else ", an end of its grid: untuned")
        table.append([name, rate, trial.loss, trial.best[0].curve[-1][1], *shares])
    weights = sum(weight.numel() for weight in build(0).parameters())
    print(f"{weights:,} weights, {steps} steps of {rows * context:,} bytes, one seed, four rates each.\n")
    shares = ["steps to AdamW's loss / AdamW's", "time to AdamW's loss / AdamW's (aim: 0.75)"]
    print_table(["optimizer", "best rate", "loss", "seconds", *shares], table)


def affordable_steps(sweep, seconds):
    """The length of run at which the whole sweep takes `seconds`, judged by a short run of each optimizer."""
    fixed = each_step = 0
    for name, contender in FIELD.items():
        started = time.perf_counter()
        *_, before, last = sweep(30, evaluations=3).run(name, contender, RATES[name][0], 0).curve
        fixed += len(RATES[name]) * (time.perf_counter() - started)
        each_step += len(RATES[name]) * (last[1] - before[1]) / (last[0] - before[0])
    return max(20, 10 * int((30 + (seconds - fixed) / each_step) / 10))
