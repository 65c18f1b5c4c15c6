import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, OPTConfig

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.engines.tiny import tiny_gpt
from seatrial.models.faults import Damage, Faults, Injector, measure
from seatrial.models.faults.damage import FEWEST_HITS, fault_budget

TOKENS = torch.randint(256, (200,), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 256, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(family):
    if family == "gpt2":
        return tiny_gpt(layers=2, width=24, heads=2, initializer_range=0.3)
    torch.manual_seed(0)
    if family == "llama":
        return AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, intermediate_size=40, initializer_range=0.3))
    return AutoModelForCausalLM.from_config(OPTConfig(**SIZES, ffn_dim=40, init_std=0.3))


def test_the_figures_equal_those_of_transformers_and_scipy():
    model, faults, windows = build("gpt2"), Faults(rate=0.2), TOKENS.view(10, 20)
    rises, divergences = np.zeros((2, 10, 2))
    with torch.no_grad():
        for row, draw in np.ndindex(10, 2):
            clean = model(windows[[row]], labels=windows[[row]])
            with Injector(model, faults, seed=3)._at([row], draw):
                faulty = model(windows[[row]], labels=windows[[row]])
            rises[row, draw] = faulty.loss - clean.loss
            p, q = (special.softmax(each.logits[0, :-1].double().numpy(), axis=1) for each in (clean, faulty))
            divergences[row, draw] = special.rel_entr(p, q).sum(axis=1).mean()
    found = measure(model, TOKENS, faults, context=20, draws=2, seed=3)
    expected = np.expm1([rises.mean(), *stats.ttest_1samp(rises.mean(axis=1), 0).confidence_interval()])
    assert found.degradation.value == pytest.approx(expected[0], abs=1e-5)
    # The interval is Student's on one side, and wider on the side of the long tail.
    beyond = expected[1] - found.degradation.low, found.degradation.high - expected[2]
    assert min(beyond) == pytest.approx(0, abs=1e-5)
    assert found.kl.value == pytest.approx(divergences.mean(), rel=1e-5)
    assert found.faulty_perplexity.value / found.clean_perplexity.value == pytest.approx(1 + expected[0], rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
@pytest.mark.parametrize(("kind", "checksums"), [("erase", None), ("noise", None), ("bitflip", "tile")])
def test_the_batch_size_does_not_matter(family, kind, checksums):
    model, faults = build(family), Faults(rate=0.1, kind=kind)
    one, eight = (measure(model, TOKENS, faults, checksums=checksums, context=20, batch_size=size) for size in (1, 8))
    assert (one.hits, one.false_alarms) == (eight.hits, 0)
    assert one.kl.value > 0.01
    assert one.faulty_losses == pytest.approx(eight.faulty_losses, abs=1e-4)


def test_rate_zero_does_no_damage_and_the_head_fails_only_when_named():
    model = build("gpt2")
    found = measure(model, TOKENS, Faults(rate=0))
    assert (found.degradation.high, found.kl.high, found.hits) == (0, 0, 0)
    assert found.tiles == 6 * 2 * 2 * (5 + 2 + 6 + 2)  # Windows, tiles down, blocks, and each site's tiles across.
    assert measure(model, TOKENS, Faults(rate=1, sites="lm_head")).faulty_perplexity.value == pytest.approx(257)


def test_unprotected_flips_give_nan_and_checksums_prevent_it():
    model, flips = build("gpt2"), Faults(rate=0.5, kind="bitflip")
    bare, checked = (measure(model, TOKENS, flips, checksums=checksums) for checksums in (None, "recompute"))
    assert bare.nonfinite_windows > 0
    assert math.isnan(bare.degradation.value)
    assert checked.degradation.value == pytest.approx(0, abs=1e-4)


def test_a_few_failed_tiles_bound_no_harm():
    few, many = (measure(build("gpt2"), TOKENS, Faults(rate=rate)) for rate in (0.02, 0.9))
    assert 0 < few.hits < FEWEST_HITS <= many.hits
    assert {few.degradation.high, few.faulty_perplexity.high, few.kl.high} == {math.inf}
    assert many.degradation.high < math.inf


def test_a_model_that_faults_cannot_wholly_reach_is_refused():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(16))

        def forward(self, values):
            return values @ self.weight

    model = nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 16), Mixer(), nn.Linear(16, 256))
    with pytest.raises(InputError, match=r'(?s)not "2.weight".*`sites`'):
        measure(model, TOKENS)
    assert measure(model, TOKENS, Faults(rate=1, sites="1")).hits


def test_a_site_that_never_runs_is_reported():
    model = nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 256))
    model[0].spare = nn.Linear(1, 1)
    with pytest.warns(SeatrialWarning, match='never called "0.spare"'):
        measure(model, TOKENS)
    with pytest.raises(InputError, match="nothing could fail"):
        measure(model, TOKENS, Faults(sites="*spare"))


def test_the_budget_is_where_the_degradation_crosses_the_limit():
    def damage(rate, rises, hits=1000):
        return Damage(Faults(rate=rate), np.zeros(2), np.array(rises), np.zeros(2), 10**6, hits, 0, 0)

    sweep = [damage(rate, [math.log1p(5 * rate) - 1e-4, math.log1p(5 * rate) + 1e-4]) for rate in (0.02, 0.001, 0.005)]
    budget, reach = fault_budget(sweep, 0.05), 1.05 * stats.t.ppf(0.975, 1) * 1e-4 / 5
    assert [budget.low, budget.value, budget.high] == pytest.approx([0.01 - reach, 0.01, 0.01 + reach], abs=1e-6)
    assert (fault_budget(sweep, 0.5).value, fault_budget(sweep, 0.5).high) == (0.02, math.inf)
    assert fault_budget([*sweep, damage(0.008, [math.nan, 0])], 0.05).value == 0.005
    assert fault_budget(sweep, 0.004) is None
    lucky = damage(0.0005, [0, 1e-6], hits=3)
    assert (fault_budget([lucky], 0.05).low, fault_budget([lucky, *sweep], 0.05).low) == (0, budget.low)
    assert (fault_budget(sweep, 0.0055).value, fault_budget(sweep, 0.0055).low) == (pytest.approx(0.0011, 1e-3), 0)


@pytest.mark.parametrize(
    ("tokens", "context", "message"),
    [
        ("some text", None, "must be integers"),
        (TOKENS.view(2, 100), None, "one row of integers"),
        ([1, 300], 2, "no token 300"),
        (TOKENS[:9], None, "has 9 tokens"),
        (TOKENS, 64, "over the model's 32 positions"),
    ],
)
def test_bad_input_is_explained(tokens, context, message):
    with pytest.raises(InputError, match=message):
        measure(build("gpt2"), tokens, context=context)


@pytest.mark.parametrize("name", ["windows", "draws", "batch_size"])
def test_a_count_of_zero_is_refused(name):
    with pytest.raises(InputError, match=f"{name} must be at least 1"):
        measure(tiny_gpt(layers=1, width=8), TOKENS, **{name: 0})
