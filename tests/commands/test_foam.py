import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn

from seatrial.commands.foam import FoamOptions, run
from seatrial.core.arguments import spelled_as_flags
from seatrial.core.progress import listening
from seatrial.datasets import make_text
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.optim import Comparison, compare_optimizers, contenders
from seatrial.optim.comparison import Run, Trial
from seatrial.optim.contenders import Float32Muon
from seatrial.optim.sweep import RATES_FROM_SCRATCH, SmallGPT, Sweep, prepare

TINY = {"steps": 6, "layers": 1, "width": 8, "heads": 2, "context": 8, "batch_size": 4, "windows": 4}
FLAGS = [word for name, value in TINY.items() for word in (f"--{name.replace('_', '-')}", str(value))]
RATES = [0.01, 0.02, 0.04]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(make_text()[:4000], encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def sweep():
    task = prepare(make_text()[:3600], make_text()[3600:4000], layers=1, width=8, heads=2, context=8, windows=4)
    return Sweep(task, steps=6, batch_size=4)


def losses(table):
    return [row[table["columns"].index("validation_loss")] for row in table["rows"]]


def test_a_sweep_runs_every_rate_then_repeats_the_best(cli, text):
    words = [
        "foam",
        "--text",
        text,
        *FLAGS,
        "--learning-rate",
        "0.03",
        "--learning-rate",
        "0.001",
        "--seeds",
        "2",
        "--json",
    ]
    done = cli(*words, "--out", "out", "--jobs", "1")
    runs = done.json["tables"]["runs"]
    assert [row[:3] for row in runs["rows"]] == [
        [name, rate, seed] for name in ("FOAM", "AdamW", "Muon") for rate, seed in ((0.001, 0), (0.03, 0), (0.03, 1))
    ]
    assert done.value("validation_loss") == pytest.approx(sum(losses(runs)[1:3]) / 2)
    assert "Every optimizer did best at the highest rate, 0.03" in done.json["warnings"][0]
    files = ["curves.csv", "optimizers.csv", "report.html", "result.json", "runs.csv"]
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == files

    # Muon is left out: it rounds to bfloat16, which magnifies any difference in the order of a sum.
    other = cli(*words, "--jobs", "2", "--no-muon", "--max-block", "8")
    assert losses(other.json["tables"]["runs"])[3:] == pytest.approx(losses(runs)[3:6], abs=1e-4)
    assert other.value("state_bytes") < done.value("state_bytes")
    assert "gain_over_muon" not in other.json["metrics"]


def test_a_comparison_shows_its_report_and_leaves_the_model_alone(displayed):
    model, tokens = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 8), nn.Linear(8, 7)), torch.arange(700) % 7
    before = nn.utils.parameters_to_vector(model.parameters())
    how = {"learning_rates": [0.1], "seeds": 2, "steps": 20, "batch_size": 2, "context": 8, "muon": False}
    comparison = compare_optimizers(tokens[:69], tokens[:70], model, **how)
    result = displayed(comparison)
    assert result.metrics["validation_loss"].value < 0.1 < comparison.untrained_loss  # Each token gives the next away.
    assert result.tables["optimizers"].column("state_bytes")[1] == 2 * 4 * len(before)
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)


def test_rates_are_chosen_on_other_windows_than_are_reported(sweep):
    assert not {*map(tuple, sweep.task.tuning.tolist())} & {*map(tuple, sweep.task.test.tolist())}
    sweep.run = lambda name, contender, rate, seed: Run(rate, seed, rate, -rate, [], 1.0, 1)
    assert sweep.trials({"FOAM": contenders.foam}, RATES, [0])["FOAM"].rate == 0.04


def test_an_interrupted_sweep_goes_on_from_its_finished_runs(text, tmp_path):
    options = FoamOptions(text=text, learning_rate=[0.01], seeds=1, out=tmp_path / "out", **TINY)

    def interrupt(label, done, total):
        if label.startswith("Muon"):
            raise KeyboardInterrupt

    def trained(options):
        labels = set()
        with listening(lambda label, done, total: labels.add(label.split()[0])):
            return run(options).tables["runs"].column("validation_loss"), labels

    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        run(options)
    assert trained(options.model_copy(update={"weight_decay": 0.5}))[1] == {"FOAM", "AdamW", "Muon"}
    resumed, labels = trained(options)
    assert labels == {"Muon"}
    assert resumed == trained(options)[0]


def test_a_run_that_diverges_is_recorded_as_such(sweep):
    trial = sweep.trials({"SGD": lambda model, _: [torch.optim.SGD(model.parameters(), 1e38)]}, [0.01], range(3))["SGD"]
    assert [each.loss for each in trial.best] == [math.inf]


def made_up(grid, others):
    """Curves that fall in a line from 4 to their final loss, in 100 steps and 10 seconds."""

    def one(rate, seed, loss):
        return Run(
            rate, seed, loss, loss, [(step, step / 10, 4 + (loss - 4) * step / 100) for step in (50, 100)], 10.0, 8
        )

    runs = [one(rate, 0, loss) for rate, loss in zip(RATES, grid, strict=True)]
    best = min(runs, key=lambda each: each.loss)
    return Trial(runs, [best, *(one(best.rate, seed, loss) for seed, loss in enumerate(others, 1))])


def verdict(ours, adamw=((3.0, 2.5, 3.0), (2.4, 2.6)), untrained=4.0, **options):
    trials = {"FOAM": made_up(*ours), "AdamW": made_up(*adamw)}
    with spelled_as_flags({"learning_rates": "learning_rate"}):
        return Comparison(trials, 100, untrained, **options).report()


def test_figures_of_a_clear_gain():
    result = verdict(((2.6, 2.0, 2.4), (1.95, 2.05)))
    gain = result.metrics["gain"]
    assert (gain.low, gain.high) == pytest.approx(
        stats.ttest_rel([2.5, 2.4, 2.6], [2.0, 1.95, 2.05]).confidence_interval()
    )
    found = [result.metrics[name].value for name in ("step_share", "time_share", "best_rate", "rate_range")]
    assert found == pytest.approx([0.75, 0.75, 0.02, 2])
    assert "0.500 nats/byte below tuned AdamW, and reaches AdamW's final loss in 75%" in result.headline
    assert "FOAM(model, lr=0.02, weight_decay=0)" in result.remedy
    assert result.warnings == []


@pytest.mark.parametrize(("muon", "named"), [(1.5, True), (2.1, False)])
def test_the_remedy_says_when_muon_is_clearly_better(muon, named):
    finals = {"FOAM": 2.0, "AdamW": 2.5, "Muon": muon}
    trials = {name: made_up((3.0, loss, 3.0), (1.001 * loss, 0.999 * loss)) for name, loss in finals.items()}
    assert ("Muon" in Comparison(trials, 100, 4.0).report().remedy) == named


@pytest.mark.parametrize(
    ("ours", "words", "remedy"),
    [
        (((3.0, 2.3, 3.0), (2.6, 2.5)), "within the noise of 3 seeds", "--seeds"),
        (((3.0, 2.3, 3.0), ()), "on one seed", "--seeds"),
        (((3.5, 3.0, 3.5), (2.91, 3.1)), "above tuned AdamW, so it does not help", None),
        (((math.inf,) * 3, ()), "FOAM diverged", "--learning-rate"),
        (((3.0, 2.0, 3.0), (2.0, math.inf)), "FOAM diverged", "--learning-rate"),
    ],
)
def test_no_gain_is_claimed_without_evidence(ours, words, remedy):
    result = verdict(ours)
    assert words in result.headline
    assert remedy in result.remedy if remedy else result.remedy is None


@pytest.mark.parametrize(("untrained", "words"), [(1.9, "neither FOAM nor AdamW"), (2.1, "AdamW did not beat")])
def test_doing_less_harm_is_no_gain(untrained, words):
    result = verdict(((2.6, 2.0, 2.4), (1.95, 2.05)), untrained=untrained)
    assert [result.metrics[name].value for name in ("gain", "step_share", "time_share", "rate_range")] == [None] * 4
    assert words in result.headline
    assert "Replace AdamW" not in result.remedy


def test_a_rival_that_overfitted_is_not_beaten():
    trials = {name: made_up((3.0, loss, 3.0), (loss, loss)) for name, loss in (("FOAM", 2.0), ("AdamW", 2.5))}
    for each in trials["AdamW"].best:
        each.curve[0] = (50, 5.0, 1.9)
    result = Comparison(trials, 100, 4.0).report()
    assert result.metrics["gain"].value is None
    assert "rose from 1.900 at step 50 to 2.500" in result.headline


def test_the_default_rates_go_on_until_each_best_lies_inside(sweep):
    best = {"FOAM": 0.01, "AdamW": 0.15, "Muon": 0.0002}
    sweep.run = lambda name, contender, rate, seed: Run(rate, seed, 1, abs(math.log(rate / best[name])), [], 1.0, 1)
    trials = sweep.trials(dict.fromkeys(best), RATES_FROM_SCRATCH, [0], widen=True)
    assert [(each.rate, len(each.grid)) for each in trials.values()] == [(0.01, 5), (0.15, 7), (0.00022, 8)]


def test_adamw_at_the_end_of_the_rates_is_not_called_tuned():
    sides = ((2.6, 2.0, 2.4), (1.95, 2.05)), ((3.0, 2.8, 2.5), (2.4, 2.6))
    assert verdict(*sides).metrics["gain"].value is None
    assert "below AdamW, which is untuned at 0.04" in verdict(*sides, has_given_rates=True).headline


def test_the_users_own_model_is_trained_from_its_weights(cli, text):
    from seatrial.engines.pretrained import save_language_model
    from seatrial.optim import state_bytes

    model = tiny_gpt(layers=1, width=8, heads=2, context=8)
    save_language_model(model, byte_tokenizer(), Path("model"))
    words = ["foam", "--text", text, "--model", "model", "--steps", "2", "--seeds", "1", "--windows", "4", "--json"]
    done = cli(*words, "--context", "8", "--learning-rate", "1e-9", "--precision", "bfloat16")
    assert done.value("state_bytes") == state_bytes(model)
    assert done.value("validation_loss") == pytest.approx(math.log(257), abs=0.1)
    harmed = cli(*words, "--context", "8", "--learning-rate", "10", "--require", "gain > -1000")
    assert (harmed.status, harmed.value("gain")) == (1, None)
    assert f"loss before training, {done.value('validation_loss'):.2f}"[:-1] in harmed.json["headline"]
    assert "over the model's 8 positions" in cli(*words).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--context", "300"], "the last tenth of text.txt has"),
        (["--context", "3000"], "the training part of text.txt has"),
        (["--width", "10"], "4 heads cannot share a width of 10"),
        (["--learning-rate", "0"], "greater than 0"),
        (["--model", "text.txt", "--layers", "3"], "which a model replaces"),
        (["--width", "8192", "--layers", "100"], "over the limit"),
    ],
)
def test_bad_input_is_refused(cli, text, words, message):
    done = cli("foam", "--text", text, *words)
    assert done.status == 2
    assert message in done.err


def test_the_small_gpt_has_its_stated_size_and_cannot_see_ahead():
    model, tokens = SmallGPT(65, layers=2, width=64, heads=4, context=32, seed=0), torch.arange(8)[None]
    assert sum(weight.numel() for weight in model.parameters()) == 109_312
    logits, changed = model(tokens), model(tokens.where(tokens < 5, 60))
    torch.testing.assert_close(logits, model.head(model.body(tokens).last_hidden_state))
    torch.testing.assert_close(logits[:, :5], changed[:, :5])
    assert not torch.allclose(logits[:, 5:], changed[:, 5:])


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_float32_muon_is_torchs_up_to_its_rounding(shape):
    moves = []
    for kind in (Float32Muon, torch.optim.Muon):
        weight = nn.Parameter(torch.ones(shape))
        optimizer = kind([weight], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        for weight.grad in torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)):
            optimizer.step()
        moves.append(weight.detach() - 1)
    assert (moves[0] - moves[1]).norm() < 0.03 * moves[1].norm()


@pytest.mark.slow
def test_two_processes_give_the_sweep_of_one(cli, text):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    words = ["foam", "--text", text, *FLAGS, "--learning-rate", "0.01", "--seeds", "2", "--json", "--out", "out"]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "seatrial", *words], env=os.environ | loopback, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()
    two, one = json.loads(done.stdout), cli(*words).json
    assert losses(two["tables"]["runs"]) == pytest.approx(losses(one["tables"]["runs"]), abs=0.01)


@pytest.mark.slow
def test_the_demo_shows_a_gain(cli):
    done = cli("demo", "foam", "--json")
    assert done.json["metrics"]["gain"]["low"] > 0
    assert done.value("step_share") < 1
    assert done.json["warnings"] == []
