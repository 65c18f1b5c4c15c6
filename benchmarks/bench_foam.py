"""FOAM beside AdamW, torch's Muon and pytorch-optimizer's SOAP: loss, state and step time.

The data folder holds text/tinyshakespeare.txt. The training parts take about 20 minutes of one core in all.
"""

import time
from functools import partial
from statistics import fmean, median

import torch
from harness import print_table, run_parts
from pytorch_optimizer import SOAP
from torch.optim import Optimizer

from seatrial.commands.foam import FoamOptions
from seatrial.optim import FOAM, contenders, state_bytes
from seatrial.optim.comparison import mean_curve, reaching
from seatrial.optim.contenders import BETAS, held_bytes, on_the_body
from seatrial.optim.covariance import first_basis, next_basis
from seatrial.optim.sweep import RATES_FROM_SCRATCH, SmallGPT, Sweep, prepare
from seatrial.optim.update import EARLY_REFRESHES, FLOOR, LARGEST

SHAKESPEARE = "text/tinyshakespeare.txt"
FIELD = {
    "AdamW": contenders.adamw,
    "FOAM": contenders.foam,
    "Muon": contenders.muon,
    "SOAP": partial(on_the_body, partial(SOAP, betas=BETAS)),
}


class DenseMoment(Optimizer):
    """FOAM with a second moment for each entry, which follows its column when the basis is sorted, as in SOAP."""

    def __init__(self, params, lr, weight_decay):
        assert not weight_decay
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,), (beta1, beta2) = self.param_groups, BETAS
        for turn, weight in enumerate(group["params"]):
            state, gradient = self.state[weight], weight.grad
            step = state["step"] = state.get("step", 0) + 1
            state["R"] = beta2 * state.get("R", 0) + (1 - beta2) * gradient.T @ gradient
            if step == 1:
                state.update(Q=first_basis(state["R"][None])[0].T, M=0 * gradient, V=0 * gradient)
            elif step <= EARLY_REFRESHES or (step + turn) % 10 == 0:
                old, new = state["Q"], next_basis(state["R"][None], state["Q"].T[None])[0].T
                order = (old * (state["R"] @ old)).sum(0).argsort(descending=True)
                state.update(Q=new, M=state["M"] @ old.T @ new, V=state["V"][:, order])
            rotated = gradient @ state["Q"]
            ahead = state["M"].lerp_(rotated, 1 - beta1).lerp(rotated, 1 - beta1) / (1 - beta1 ** (step + 1))
            moment = state["V"].lerp_(rotated.square(), 1 - beta2) / (1 - beta2**step)
            update = ahead / (moment.clamp_min(FLOOR * moment.mean(0).max()).sqrt() + 1e-8)
            weight.sub_(update.clamp(-LARGEST, LARGEST) @ state["Q"].T, alpha=group["lr"])


def output_side(body, **shared):
    return FOAM([{"params": body, "treatment": "transposed"}], betas=BETAS, **shared)


def compete(text, field, points=1, **sizes):
    """The command's own sweep. Each row is printed as it ends, since the whole takes minutes."""
    options = FoamOptions(text=text, **sizes)
    task = prepare(*options.read_split(), **options.named("layers", "width", "heads", "context", "windows"))
    sweep, trials = Sweep(task, options.steps, options.batch_size, options.precision, evaluations=points), {}
    rates = options.learning_rate or RATES_FROM_SCRATCH
    print(f"{sum(weight.numel() for weight in sweep.task.build(0).parameters()):,} weights")
    print("| optimizer | first seed at", *rates, "| best rate | each seed there | mean |")
    for name, contender in field.items():
        trials |= sweep.trials({name: contender}, rates, range(options.seeds), widen=not options.learning_rate)
        trial = trials[name]
        grid, best = (" ".join(f"{run.loss:.3f}" for run in runs) for runs in (trial.grid, trial.best))
        print(f"| {name} | {grid} | {trial.rate:g} | {best} | {trial.loss:.3f} |", flush=True)
    print()
    return trials


def small(data):
    field = FIELD | {"FOAM, low memory": partial(contenders.foam, max_block=64)}
    trials = compete(data / SHAKESPEARE, field, points=10)
    reached = {name: reaching(mean_curve(trial), trials["AdamW"].loss) for name, trial in trials.items()}
    print_table(["optimizer", "steps to AdamW's final loss"], [[name, at and at[0]] for name, at in reached.items()])


def large(data):
    sizes = {"layers": 6, "width": 128, "steps": 200, "precision": "bfloat16"}
    for name, contender in FIELD.items():
        # Each grid reaches far enough that its best rate does not lie at the edge.
        rates = [0.001] * (name in ("AdamW", "FOAM")) + [0.002, 0.005, 0.01] + [0.025] * (name == "Muon")
        compete(data / SHAKESPEARE, {name: contender}, learning_rate=rates, seeds=1, **sizes)


def sides(data):
    compete(data / SHAKESPEARE, {"output side": partial(on_the_body, output_side)}, learning_rate=[0.005, 0.01, 0.025])


def moments(data):
    compete(data / SHAKESPEARE, {"dense moment": partial(on_the_body, DenseMoment)}, learning_rate=[0.005, 0.01, 0.025])


def settings(data):
    compete(
        data / SHAKESPEARE, {"nesterov=False": partial(contenders.foam, nesterov=False)}, learning_rate=[0.01, 0.025]
    )
    others = {
        "refresh_every=30": partial(contenders.foam, refresh_every=30),
        "plain parameters()": lambda model, rate: [FOAM(model.parameters(), rate, BETAS, weight_decay=0)],
    }
    compete(data / SHAKESPEARE, others, learning_rate=[0.01])


def blocks(layers, width):
    return SmallGPT(2, layers=layers, width=width, heads=4, context=2, seed=0).body.h


def stepper(contender, model):
    optimizers, weights = contender(model, 1e-3), list(model.parameters())

    def step():
        for weight in weights:
            weight.grad = 0.01 * torch.randn_like(weight)
        started = time.perf_counter()
        for optimizer in optimizers:
            optimizer.step()
        return 1e3 * (time.perf_counter() - started)

    return optimizers, step


def state(_):
    rows = []
    for name, width, build in (
        ("small GPT", 64, partial(SmallGPT, 65, layers=2, width=64, heads=4, context=32, seed=0)),
        ("one layer", 256, partial(blocks, 1, 256)),
    ):
        held = {}
        for label, contender in (FIELD | {"low memory": partial(contenders.foam, max_block=width)}).items():
            optimizers, step = stepper(contender, build())
            step()
            held[label] = held_bytes(optimizers)
        assert held["FOAM"] == state_bytes(build())
        ratios = held["FOAM"] / held["SOAP"], held["FOAM"] / held["AdamW"], held["low memory"] / held["AdamW"]
        rows.append([f"{name}, width {width}", *held.values(), *ratios])
    print_table(["bytes", *held, "FOAM / SOAP", "FOAM / AdamW", "low memory / AdamW"], rows)


def speed(_):
    """The optimizer alone. Rounds of 30 steps hold whole cycles of refreshes, and the optimizers take turns."""
    torch.manual_seed(0)
    for title, width, build in (
        ("one layer of width 256", 256, partial(blocks, 1, 256)),
        ("six layers of width 64", 64, partial(blocks, 6, 64)),
    ):
        field = FIELD | {
            "Muon, float32": partial(contenders.muon, float32=True),
            "FOAM, low memory": partial(contenders.foam, max_block=width),
            "FOAM, refresh_every=30": partial(contenders.foam, refresh_every=30),
        }
        steps = {name: stepper(contender, build())[1] for name, contender in field.items()}
        first = {name: fmean(step() for _ in range(10)) for name, step in steps.items()}
        rounds = [{name: [step() for _ in range(30)] for name, step in steps.items()} for _ in range(3)]
        means = {name: median(fmean(each[name]) for each in rounds) for name in field}
        rows = [
            [name, mean, mean / means["Muon, float32"], mean / means["SOAP"], first[name]]
            for name, mean in means.items()
        ]
        print_table([title, "ms a step", "over float32 Muon", "over SOAP", "ms a step, first ten"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (state, speed, small, large, sides, moments, settings)})
