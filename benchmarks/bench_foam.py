"""FOAM beside AdamW, torch's Muon and pytorch-optimizer's SOAP: loss, state and step time.

The data folder holds text/tinyshakespeare.txt. The training parts take about 15 minutes of one core in all.
"""

import time
from functools import partial
from itertools import count
from statistics import fmean, median

import torch
from harness import print_table, run_parts
from pytorch_optimizer import SOAP

from seatrial.commands.foam import FoamOptions
from seatrial.optim import contenders, state_bytes
from seatrial.optim.comparison import mean_curve, reaching
from seatrial.optim.contenders import BETAS, held_bytes, on_the_body
from seatrial.optim.sweep import RATES_FROM_SCRATCH, SmallGPT, Sweep, prepare

SHAKESPEARE = "text/tinyshakespeare.txt"
FIELD = {
    "AdamW": contenders.adamw,
    "FOAM": contenders.foam,
    "FOAM, unflattened": partial(contenders.foam, flatten=False, refresh_every=10, max_block=2048),
    "Muon": contenders.muon,
    "SOAP": partial(on_the_body, partial(SOAP, betas=BETAS)),
}


def sweep_of(data, points=1, **sizes):
    """The command's own sweep."""
    options = FoamOptions(text=data / SHAKESPEARE, **sizes)
    task = prepare(*options.read_split(), **options.named("layers", "width", "heads", "context", "windows"))
    print(f"{sum(weight.numel() for weight in task.build(0).parameters()):,} weights")
    return Sweep(task, options.steps, options.batch_size, evaluations=points)


def small(data):
    """Each row is printed as it ends, since the whole takes minutes."""
    sweep, trials = sweep_of(data, points=10), {}
    print(
        "| optimizer | first seed at", *RATES_FROM_SCRATCH, "| best rate | each seed there | mean | steps to AdamW's |"
    )
    for name, contender in FIELD.items():
        trials |= sweep.trials({name: contender}, RATES_FROM_SCRATCH, range(3))
        trial, reached = trials[name], reaching(mean_curve(trials[name]), trials["AdamW"].loss)
        grid, best = (" ".join(f"{run.loss:.3f}" for run in runs) for runs in (trial.grid, trial.best))
        steps = f"{reached[0]:.0f}" if reached else "never"
        print(f"| {name} | {grid} | {trial.rate:g} | {best} | {trial.loss:.3f} | {steps} |", flush=True)


def muon_with(momentum, model, rate, rest=None):
    """`rest` is the rate of the parameters that take AdamW's step."""
    body, others = contenders.muon(model, rate, float32=True)
    body.param_groups[0]["momentum"] = momentum
    for group in others.param_groups:
        group["lr"] = rest or rate
    return [body, others]


def watched(contender, peaks, model, rate):
    """At every 50th step, note each matrix's largest squared singular value of the update, over the mean one."""
    optimizers, steps, before = contender(model, rate), count(1), {}
    matrices = [weight for weight in model.body.h.parameters() if weight.ndim == 2]

    def copy(*_):
        if next(steps) % 50 == 0:
            before.update({weight: weight.detach().clone() for weight in matrices})

    def compare(*_):
        for weight in list(before):
            squares = torch.linalg.svdvals(weight.detach() - before.pop(weight)).square()
            peaks.append(float(squares[0] / squares.mean()))

    optimizers[0].register_step_pre_hook(copy)
    optimizers[0].register_step_post_hook(compare)
    return optimizers


def on_fresh_seeds(data, field):
    """The settings were chosen on seed 100 and the tuning windows."""
    sweep = sweep_of(data, layers=6, width=128, steps=200)
    print("| optimizer | rate | seeds 1 to 3 | mean | largest s² over the mean, median |")
    for name, (contender, rate) in field.items():
        peaks = []
        losses = [sweep.run(name, partial(watched, contender, peaks), rate, seed).loss for seed in (1, 2, 3)]
        each = " ".join(f"{loss:.3f}" for loss in losses)
        print(f"| {name} | {rate} | {each} | {fmean(losses):.3f} | {median(peaks):.1f} |", flush=True)


def large(data):
    field = {"FOAM": (FIELD["FOAM"], 0.005), "FOAM, unflattened": (FIELD["FOAM, unflattened"], 0.002)}
    on_fresh_seeds(data, field | {"Muon, momentum 0.95": (partial(muon_with, 0.95), 0.01)})


def tuned_muon(data):
    """With a lower momentum, and a lower rate for the embeddings and the head. Neither did much for FOAM."""
    on_fresh_seeds(data, {"Muon, momentum 0.85": (partial(muon_with, 0.85, rest=0.002), 0.01)})


def blocks(layers, width):
    return SmallGPT(2, layers=layers, width=width, heads=4, context=2, seed=0).body.h


def stepper(contender, model):
    optimizers, weights = contender(model, 1e-3), list(model.parameters())

    def step():
        for weight in weights:
            weight.grad = 0.01 * torch.randn_like(weight)
        started = time.process_time()
        for optimizer in optimizers:
            optimizer.step()
        return 1e3 * (time.process_time() - started)

    return optimizers, step


def state(_):
    rows = []
    for name, build in (
        ("small GPT", partial(SmallGPT, 65, layers=2, width=64, heads=4, context=32, seed=0)),
        ("one layer of width 256", partial(blocks, 1, 256)),
    ):
        held = {}
        for label, contender in FIELD.items():
            optimizers, step = stepper(contender, build())
            step()
            held[label] = held_bytes(optimizers)
        assert held["FOAM"] == state_bytes(build())
        rows.append([name, *held.values(), held["FOAM"] / held["SOAP"], held["FOAM"] / held["AdamW"]])
    print_table(["bytes", *held, "FOAM / SOAP", "FOAM / AdamW"], rows)


def speed(_):
    """The optimizer alone, in CPU time on one thread. They take turns, in rounds of whole cycles of refreshes."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    field = FIELD | {"Muon": partial(contenders.muon, float32=True)}
    for layers, width in ((1, 256), (6, 64), (1, 48)):
        steps = {name: stepper(contender, blocks(layers, width))[1] for name, contender in field.items()}
        first = {name: fmean(step() for _ in range(10)) for name, step in steps.items()}
        rounds = [{name: [step() for _ in range(40)] for name, step in steps.items()} for _ in range(3)]
        means = {name: median(fmean(each[name]) for each in rounds) for name in field}
        rows = [[name, mean, mean / means["Muon"], mean / means["SOAP"], first[name]] for name, mean in means.items()]
        title = f"{layers} layers of width {width}"
        print_table([title, "ms a step", "over float32 Muon", "over SOAP", "ms a step, first ten"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (state, speed, small, large, tuned_muon)})
