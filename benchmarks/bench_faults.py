"""Fault tolerance: the cost of injection, checksums, the ranking of objectives, and what the gain depends on.

The data folder holds text/tinyshakespeare.txt, text/wikitext2-valid.txt and text/wikitext2-test.txt. distilgpt2 comes
from the hub. The peer needs `pip install --no-deps pytorchfi`. `injection` uses every core, the rest one.
"""

import copy
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from harness import print_table, run_parts, timed

from seatrial.core.parallel import worker_count
from seatrial.datasets import make_language_model
from seatrial.engines.language import encode, spread_windows
from seatrial.engines.pretrained import load_language_model
from seatrial.engines.tiny import byte_tokens, tiny_gpt
from seatrial.io.records import read_text
from seatrial.models.faults import Faults, Injector, harden, measure, objectives

SEEDS = (0, 1, 2)
FLIPS = Faults(rate=0.005, kind="bitflip")
# Three settings each. The one with the lowest faulty perplexity on the tuning text goes on to the other seeds.
CANDIDATES = {
    "plain": ("learning_rate", (2e-4, 5e-4, 1.5e-3)),
    "output-kl": ("weight", (1, 2, 4)),
    "faulty-ce": ("rate", (0.02, 0.04, 0.08)),
    "distill": ("rate", (0.02, 0.04, 0.08)),
    "hidden-only": ("weight", (0.01, 0.1, 1)),
    "hidden-bounded": ("weight", (0.3, 1, 3)),
    "sam": ("weight", (1, 2, 4)),
    "r-drop": ("weight", (0.1, 0.3, 1)),
    "saf": ("weight", (1, 10, 100)),
}


def percent(estimate):
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def distilgpt2(dtype="float32"):
    return load_language_model("distilbert/distilgpt2", torch.device("cpu"), dtype)[0]


@cache
def gpt2_tokens(data: Path, name: str):
    tokenizer = load_language_model("distilbert/distilgpt2", torch.device("cpu"))[1]
    return encode(tokenizer, read_text(data / "text" / f"{name}.txt"))


def batches(data: Path) -> None:
    model, tokens = distilgpt2(), gpt2_tokens(data, "wikitext2-test")
    found = {size: measure(model, tokens, windows=8, batch_size=size) for size in (1, 3, 8)}
    rows = [[size, each.hits, f"{each.degradation.value:.7f}"] for size, each in found.items()]
    print_table(["Batch size", "Failed tiles", "Degradation"], rows)


def injection(data: Path) -> None:
    model, ids = distilgpt2(), spread_windows(gpt2_tokens(data, "wikitext2-test"), 128, 1)
    torch.set_num_threads(worker_count(None))
    for rate in (0.01, 0.02):
        with torch.no_grad():
            time_passes(model, ids, rate)
    torch.set_num_threads(1)


def time_passes(model, ids, rate: float) -> None:
    def through(injector):
        with injector._at([0]):
            return model(ids, use_cache=False).logits

    checked = Injector(model, Faults(rate=rate, kind="bitflip"), checksums="strip")
    passes = {
        "clean pass": lambda: model(ids, use_cache=False).logits,
        "seatrial, erase": lambda: through(Injector(model, Faults(rate=rate))),
        "seatrial, bit flips and checksums": lambda: through(checked),
    }
    passes["PyTorchFI, pass"], passes["PyTorchFI, set-up of each draw"] = pytorchfi(model, ids, Faults(rate=rate))
    gap = (passes["PyTorchFI, pass"]() - passes["seatrial, erase"]()).abs().max()
    seconds = {name: [] for name in passes}
    for name in [*passes] * 3 + [*passes][:3] * 22:
        seconds[name].append(timed(passes[name])[0])
    rows = [[name, min(each), min(each) / min(seconds["clean pass"])] for name, each in seconds.items()]
    print_table([f"One window, {rate:.0%} of tiles", "Best seconds", "Clean passes"], rows)
    print(f"Given the same elements, the two tools' logits differ by at most {gap:.1g}.\n")


def pytorchfi(model, ids, faults):
    """The peer's faulty pass, on the very elements that we erase, and the set-up that it needs for each draw."""
    from pytorchfi.core import fault_injection
    from transformers.pytorch_utils import Conv1D

    class FromFloats(torch.nn.Module):
        """The peer profiles a model on random floats."""

        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, given):
            return self.model(given.abs().long(), use_cache=False).logits

    layers, erased = [each for each in model.modules() if isinstance(each, Conv1D)], []

    def note(layer, inputs, output):
        rows, columns = torch.nonzero(output[0] == layer.bias, as_tuple=True)
        places = zip(rows.tolist(), columns.tolist(), layer.bias[columns].tolist(), strict=True)
        erased.extend((layers.index(layer), *place) for place in places)

    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.no_grad(), Injector(model, faults)._at([0]):
        model(ids)
    for hook in hooks:
        hook.remove()
    places = dict(zip(("layer_num", "dim1", "dim2", "value"), map(list, zip(*erased, strict=True)), strict=True))
    places |= {"batch": [0] * len(erased), "dim3": [None] * len(erased)}
    peer, made = fault_injection(FromFloats(), 1, input_shape=[ids.shape[1]], layer_types=[Conv1D]), {}

    def set_up():
        made["model"] = peer.declare_neuron_fi(**places)

    def run():
        peer.reset_current_layer()
        return made["model"](ids)

    set_up()
    return run, set_up


def flip_rows(model, tokens, repairs):
    for dtype in (torch.float32, torch.bfloat16):
        typed = copy.deepcopy(model).to(dtype)
        for repair in repairs:
            found = measure(typed, tokens, FLIPS, checksums=repair, windows=32)
            rise = found.degradation
            ratio = f"{1 + rise.value:.3f} ({1 + rise.low:.3f} to {1 + rise.high:.3f})"
            damage = f"NaN in {found.nonfinite_windows} of 32 windows" if found.nonfinite_windows else ratio
            strips = found.tiles * FLIPS.tile[0]
            checked = [f"{found.alarms} of {found.hits}", f"{found.false_alarms} in {strips:,}"] if repair else ["", ""]
            yield [str(dtype).removeprefix("torch."), repair or "none", damage, *checked]


FLIP_COLUMNS = ["Type", "Checksums", "Perplexity ratio", "Flips caught", "False alarms in clean strips"]


def checksums(data: Path) -> None:
    rows = flip_rows(distilgpt2(), gpt2_tokens(data, "wikitext2-test"), (None, "tile", "strip"))
    print_table(FLIP_COLUMNS, list(rows))


def trained_distilgpt2(data: Path, objective: str, **how):
    """At twice the default fault rate and learning rate, for an eighth of the batch and a third of the steps."""
    model, faults, how = distilgpt2(), Faults(rate=0.04), {"learning_rate": 2e-4} | how
    harden(
        model, gpt2_tokens(data, "wikitext2-valid"), faults, objective=objective, steps=100, batch_size=2, seed=1, **how
    )
    return model


def pretrained_damages(data: Path, model):
    wikitext, plays = (gpt2_tokens(data, name) for name in ("wikitext2-test", "tinyshakespeare"))
    return {
        "WikiText-2, 2% erased": measure(model, wikitext, windows=48, seed=1),
        "WikiText-2, 8% erased": measure(model, wikitext, Faults(rate=0.08), windows=12, seed=2),
        "WikiText-2, noise in 2%": measure(model, wikitext, Faults(kind="noise"), windows=12, seed=3),
        "Tiny Shakespeare, 2% erased": measure(model, plays, windows=12, seed=4),
    }


GAIN_COLUMNS = ["Degradation: plain", "Hardened", "Fold", "Fold of KL", "Clean against plain", "Faulty against plain"]


def gain(plain, hardened):
    """The folds' intervals come from a paired bootstrap of the windows."""
    picks = np.random.default_rng(0).integers(len(plain.clean_losses), size=(2000, len(plain.clean_losses)))

    def fold(figure):
        low, high = np.quantile(figure(hardened, picks) / figure(plain, picks), [0.025, 0.975])
        value = figure(plain, slice(None)) / figure(hardened, slice(None))
        return f"{value:.1f} ({1 / high:.1f} to {1 / low if low > 0 else np.inf:.1f})"

    return [
        percent(plain.degradation),
        percent(hardened.degradation),
        fold(lambda each, rows: np.expm1((each.faulty_losses - each.clean_losses)[rows].mean(-1))),
        fold(lambda each, rows: each.divergences[rows].mean(-1)),
        *map(percent, hardened.changes_since(plain)),
    ]


def print_pretrained(found) -> None:
    rows = [
        [name, setting, each.clean_perplexity.value, each.faulty_perplexity.value, percent(each.degradation)]
        for name, damages in found.items()
        for setting, each in damages.items()
    ]
    print_table(["Model", "Measured on", "Clean", "Faulty", "Degradation"], rows)
    rows = [[setting, *gain(found["plain"][setting], ours)] for setting, ours in found["output-kl"].items()]
    print_table(["Measured on", *GAIN_COLUMNS], rows)


def pretrained_hardening(data: Path) -> None:
    for corpus, windows in (("wikitext2-test", 48), ("tinyshakespeare", 16)):
        was = measure(distilgpt2(), gpt2_tokens(data, corpus), windows=windows)
        print(f"Before, on {corpus}: clean {was.clean_perplexity.value:.1f}, degradation {percent(was.degradation)}.\n")
    models = {each: trained_distilgpt2(data, each) for each in ("plain", "output-kl")}
    print_pretrained({name: pretrained_damages(data, model) for name, model in models.items()})


def recomputing(data: Path) -> None:
    model, tokens, rows = distilgpt2(), gpt2_tokens(data, "wikitext2-test"), []
    for kind in ("erase", "noise"):
        found = measure(model, tokens, Faults(kind=kind), checksums="recompute", windows=16, context=64)
        rows.append([kind, found.hits, f"{found.degradation.value:.1g}", found.false_alarms])
    print_table(["Recomputed", "Failed tiles", "Degradation", "False alarms"], rows)


def distilling(data: Path) -> None:
    """What the report advises when the default objective costs clean perplexity, at the default rates."""
    model, how = distilgpt2(), {"context": 64, "seed": 1}
    look = partial(measure, model, gpt2_tokens(data, "wikitext2-test"), windows=32, **how)
    before = look()
    harden(model, gpt2_tokens(data, "wikitext2-valid"), objective="distill", steps=40, batch_size=2, **how)
    columns = "Degradation: before", "After", "Fold", "Fold of KL", "Clean change", "Faulty change"
    print_table(columns, [gain(before, look())])


@cache
def plays(data: Path):
    """Tiny Shakespeare: 85% to train on, 5% to tune on, and the last 10% to report on."""
    text = read_text(data / "text" / "tinyshakespeare.txt")
    first, second = int(0.85 * len(text)), int(0.9 * len(text))
    return text[:first], byte_tokens(text[first:second]), byte_tokens(text[second:])


@cache
def pretrained(data: Path, steps: int = 2000, **sizes):
    return make_language_model(plays(data)[0], steps=steps, layers=3, **sizes)[0]


def tuned_copy(model, data: Path, *, rate=0.02, **how):
    model = copy.deepcopy(model)
    harden(model, byte_tokens(plays(data)[0]), Faults(rate=rate), **how)
    return model


def tiny_damage(model, tokens, faults=None, windows=1024):
    return measure(model, tokens, faults, windows=windows, batch_size=64)


def ranking(data: Path) -> None:
    base, (text, tuning, held_out) = pretrained(data), plays(data)
    models, tried = {"before": [base]}, []
    train = partial(tuned_copy, base, data, steps=200, learning_rate=1.5e-3)
    for objective, (knob, values) in CANDIDATES.items():
        first = {value: train(objective=objective, **{knob: value}) for value in values}
        found = {value: tiny_damage(model, tuning, windows=512) for value, model in first.items()}
        best = min(values, key=lambda value: found[value].faulty_perplexity.value)
        cells = [f"{value:g}: {each.faulty_perplexity.value:.3f}" for value, each in found.items()]
        tried.append([objective, knob, *cells])
        others = [train(objective=objective, seed=seed, **{knob: best}) for seed in SEEDS[1:]]
        models[f"{objective}, {knob} {best:g}"] = [first[best], *others]
    print_table(["Objective", "Tuned", "Faulty perplexity on the tuning text", "", ""], tried)

    other = byte_tokens(read_text(data / "text" / "wikitext2-test.txt"))
    for corpus, tokens in (("Tiny Shakespeare", held_out), ("WikiText-2", other)):
        rows = []
        for name, runs in models.items():
            found = [tiny_damage(model, tokens, windows=768) for model in runs]
            clean, faulty, degradation = np.transpose(
                [[each.clean_perplexity.value, each.faulty_perplexity.value, each.degradation.value] for each in found]
            )
            rows.append(
                [name, float(faulty.mean()), float(np.ptp(faulty)), float(clean.mean()), f"{degradation.mean():.2%}"]
            )
        print_table(
            [corpus, "Faulty", "Range over seeds", "Clean", "Degradation"], sorted(rows, key=lambda row: row[1])
        )
    cosines = objectives.probe_gradients(base, byte_tokens(text))
    print_table(["Probe", "Cosine", "Low", "High"], [[name, c.value, c.low, c.high] for name, c in cosines.items()])


LEVERS = {
    "train rate 0.04, learning rate 3e-3": {},
    "train rate 0.02": {"rate": 0.02},
    "train rate 0.08": {"rate": 0.08},
    "weight 8": {"weight": 8},
    "train rate 0.02, learning rate 1.5e-3": {"rate": 0.02, "learning_rate": 1.5e-3},
    "1,200 steps": {"steps": 1200},
}


def print_gains(data: Path, train, settings, plain_rates) -> None:
    """Each beside equally long plain training, at the learning rate that is best on the tuning text."""
    _, tuning, held_out = plays(data)

    @cache
    def control(steps):
        runs = [train(objective="plain", steps=steps, learning_rate=rate) for rate in plain_rates]
        return min(runs, key=lambda model: tiny_damage(model, tuning, windows=512).clean_perplexity.value)

    rows = []
    for name, how in settings.items():
        models = control(how["steps"]), train(**how)
        rows.append([name, *gain(*(tiny_damage(model, held_out, windows=2048) for model in models))])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table(["Output KL", *GAIN_COLUMNS], rows)


def levers(data: Path) -> None:
    usual = {"steps": 300, "rate": 0.04, "learning_rate": 3e-3}
    train = partial(tuned_copy, pretrained(data), data, seed=3)
    print_gains(data, train, {name: usual | how for name, how in LEVERS.items()}, (5e-4, 3e-3))


def from_the_start(data: Path) -> None:
    train = partial(tuned_copy, tiny_gpt(layers=2, width=128, seed=3), data, batch_size=8, seed=3)
    usual = {"steps": 2000, "learning_rate": 3e-3, "rate": 0.04}
    settings = {"train rate 0.04, weight 2": usual, "train rate 0.1, weight 8": usual | {"rate": 0.1, "weight": 8}}
    print_gains(data, train, settings, (3e-3,))


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"batches": batches, "injection": injection, "checksums": checksums, "ranking": ranking}
    parts |= {"recompute": recomputing, "distill": distilling}
    run_parts(__doc__, parts | {"levers": levers, "from-the-start": from_the_start, "distilgpt2": pretrained_hardening})
