"""Fault tolerance: the cost of injection, checksums, the ranking of objectives, and what the gain depends on.

The data folder holds text/tinyshakespeare.txt, text/wikitext2-valid.txt and text/wikitext2-test.txt. distilgpt2 comes
from the hub. The peer needs `pip install --no-deps pytorchfi`. `injection` uses every core, the rest one.
"""

import copy
import time
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from harness import print_table, run_parts, timed

from seatrial.core.parallel import worker_count
from seatrial.datasets import make_language_model
from seatrial.engines.language import encode, spread_windows
from seatrial.engines.pretrained import load_language_model
from seatrial.engines.tiny import byte_tokens
from seatrial.io.records import read_text
from seatrial.models.faults import Faults, Injector, harden, measure, objectives
from seatrial.models.faults.damage import perplexity_change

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


def hardened_distilgpt2(data: Path, objective: str):
    model, how = distilgpt2(), {"weight": 2, "steps": 180, "batch_size": 2, "precision": "bfloat16"}
    started = time.process_time()
    harden(model, gpt2_tokens(data, "wikitext2-valid"), Faults(rate=0.05), objective=objective, **how)
    print(f"{objective}: trained in {time.process_time() - started:.0f} s", flush=True)
    return model


def long_hardening(data: Path) -> None:
    models = {each: hardened_distilgpt2(data, each) for each in ("output-kl", "plain")} | {"before": distilgpt2()}
    for corpus, windows in (("wikitext2-test", 48), ("tinyshakespeare", 16)):
        found = {name: measure(model, gpt2_tokens(data, corpus), windows=windows) for name, model in models.items()}
        rows = [
            [name, each.clean_perplexity.value, each.faulty_perplexity.value, percent(each.degradation), each.kl.value]
            for name, each in found.items()
        ]
        print_table([corpus, "Clean", "Faulty", "Degradation", "KL"], rows)
        ours, plain = found["output-kl"], found["plain"]
        clean = percent(perplexity_change(plain.clean_losses, ours.clean_losses))
        faulty = percent(perplexity_change(plain.faulty_losses, ours.faulty_losses))
        print(f"Against plain training: clean {clean}, faulty {faulty}.\n", flush=True)
    print_table(FLIP_COLUMNS, list(flip_rows(models["output-kl"], gpt2_tokens(data, "wikitext2-test"), ["strip"])))


@cache
def plays(data: Path):
    """Tiny Shakespeare: 85% to train on, 5% to tune on, and the last 10% to report on."""
    text = read_text(data / "text" / "tinyshakespeare.txt")
    first, second = int(0.85 * len(text)), int(0.9 * len(text))
    return text[:first], byte_tokens(text[first:second]), byte_tokens(text[second:])


@cache
def pretrained(data: Path, steps: int = 2000, **sizes):
    return make_language_model(plays(data)[0], steps=steps, layers=3, **sizes)[0]


def tuned_copy(
    model, data: Path, *, rate=0.02, tile=(16, 16), steps=200, through_clean=objectives.THROUGH_CLEAN, **how
):
    model = copy.deepcopy(model)
    with mock.patch.object(objectives, "THROUGH_CLEAN", through_clean):
        harden(model, byte_tokens(plays(data)[0]), Faults(rate=rate, tile=tile), steps=steps, **how)
    return model


def tiny_damage(model, tokens, faults=None, windows=1024):
    return measure(model, tokens, faults, windows=windows, batch_size=64)


def ranking(data: Path) -> None:
    base, (text, tuning, held_out) = pretrained(data), plays(data)
    models, tried = {"before": [base]}, []
    for objective, (knob, values) in CANDIDATES.items():
        first = {value: tuned_copy(base, data, objective=objective, **{knob: value}) for value in values}
        found = {value: tiny_damage(model, tuning, windows=512) for value, model in first.items()}
        best = min(values, key=lambda value: found[value].faulty_perplexity.value)
        cells = [f"{value:g}: {each.faulty_perplexity.value:.3f}" for value, each in found.items()]
        tried.append([objective, knob, *cells])
        others = [tuned_copy(base, data, objective=objective, seed=seed, **{knob: best}) for seed in SEEDS[1:]]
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


LONG = {"steps": 1200, "learning_rate": 4e-3}
BEST = "long, weight 4, trained at 4%"
LEVERS = {
    "weight 2": {},
    BEST: LONG | {"weight": 4, "rate": 0.04},
    "weight 8": {"weight": 8},
    "trained at 8%": {"rate": 0.08},
    "tiles 4 columns wide": {"tile": (16, 4)},
    "weight 8, no gradient through p": {"weight": 8, "through_clean": 0.0},
    "weight 8, all of it": {"weight": 8, "through_clean": 1.0},
}


def levers(data: Path) -> None:
    """Each row stands beside plain training with the same steps and learning rate."""
    base, (_, tuning, held_out), rows = pretrained(data), plays(data), []

    @cache
    def control(**how):
        return tuned_copy(base, data, objective="plain", **how)

    @cache
    def hardened(name):
        return tuned_copy(base, data, objective="output-kl", **({"weight": 2} | LEVERS[name]))

    for name, tokens in [*((name, held_out) for name in LEVERS), (BEST, tuning)]:
        how = LEVERS[name]
        plain = control(**(LONG if "steps" in how else {"learning_rate": 1.5e-3}))
        faults = Faults(tile=how.get("tile", (16, 16)))
        was, theirs, ours = (tiny_damage(model, tokens, faults) for model in (base, plain, hardened(name)))
        changes = [
            perplexity_change(was.clean_losses, ours.clean_losses),
            perplexity_change(theirs.clean_losses, ours.clean_losses),
            perplexity_change(theirs.faulty_losses, ours.faulty_losses),
        ]
        damage = [f"{was.degradation.value:.1%}", f"{theirs.degradation.value:.1%}", percent(ours.degradation)]
        fold = f"{theirs.degradation.value / ours.degradation.value:.1f}"
        label = name if tokens is held_out else f"{name}, on the tuning text"
        rows.append([label, *damage, fold, *(f"{change.value:+.1%}" for change in changes)])
    against = ["Clean against before", "Clean against plain", "Faulty against plain"]
    print_table(["Output KL", "Degradation before", "After plain", "Hardened", "Fold", *against], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"batches": batches, "injection": injection, "checksums": checksums, "ranking": ranking}
    run_parts(__doc__, parts | {"levers": levers, "distilgpt2": long_hardening})
