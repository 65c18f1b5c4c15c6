import copy
from typing import get_args

import pytest
import torch
from torch import nn
from torch.nn import functional

from seatrial.commands import faults as command
from seatrial.core.errors import InputError
from seatrial.core.progress import listening
from seatrial.datasets import make_language_model, make_text_split
from seatrial.engines.language import random_batches
from seatrial.engines.tiny import byte_tokens, tiny_gpt
from seatrial.models.faults import Faults, Injector, harden, harden_and_measure, measure, survey
from seatrial.models.faults.objectives import TRAINING_DRAW, HardeningLoss, Objective, probe_gradients
from seatrial.models.faults.tasks import Text

TOKENS = byte_tokens("the quick brown fox jumps over the lazy dog, " * 9)
BATCH = random_batches(TOKENS, 20, 3)(0)
IDS, FAULTS = BATCH["input_ids"], Faults(rate=0.2)
TEXT = Text(TOKENS, 20)


def small():
    return tiny_gpt(layers=2, width=16, heads=2, initializer_range=0.3)


def kl(first, second):
    logs = [each[:, :-1].flatten(0, 1).log_softmax(-1) for each in (second, first)]
    return functional.kl_div(*logs, log_target=True, reduction="batchmean")


def slopes(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)


def both_passes(model):
    """Through Transformers' own loss and hidden states. Without the last norm, those are the blocks' outputs."""
    model.transformer.ln_f = nn.Identity()
    clean = model(IDS, labels=IDS, output_hidden_states=True)
    with Injector(model, FAULTS)._at(BATCH["window"], TRAINING_DRAW):
        faulty = model(IDS, labels=IDS, output_hidden_states=True)
    due, got = torch.stack(clean.hidden_states[1:]).detach(), torch.stack(faulty.hidden_states[1:])
    terms = {
        "output-kl": (kl(clean.logits, faulty.logits) + kl(clean.logits.detach(), faulty.logits)) / 2,
        "hidden-only": (due - got).square().mean(),
        "hidden-bounded": 1 - functional.cosine_similarity(due, got, dim=-1).mean(),
    }
    return clean, faulty, terms


def test_the_command_offers_every_objective():
    assert get_args(command.Objective) == get_args(Objective)


@pytest.mark.parametrize("objective", ["output-kl", "distill", "plain", "faulty-ce", "hidden-only", "hidden-bounded"])
def test_each_objective_and_its_gradient_follow_the_formula(objective):
    model = small()
    clean, faulty, terms = both_passes(model)
    expected = {
        "output-kl": clean.loss + 3 * terms["output-kl"],
        "distill": kl(clean.logits.detach(), faulty.logits),
        "plain": clean.loss,
        "faulty-ce": faulty.loss,
        "hidden-only": clean.loss + 3 * terms["hidden-only"],
        "hidden-bounded": (clean.loss + faulty.loss) / 2 + 3 * terms["hidden-bounded"],
    }[objective]
    loss = HardeningLoss(model, TEXT, objective, FAULTS, 3.0, 0)
    with loss.running():
        ours = loss(model, BATCH)
    torch.testing.assert_close((ours, slopes(ours, model)), (expected, slopes(expected, model)), rtol=1e-4, atol=1e-4)


def test_sam_takes_the_gradient_a_step_uphill():
    model, moved = small(), small()
    uphill = slopes(moved(IDS, labels=IDS).loss, moved)
    with torch.no_grad():
        for weight, slope in zip(moved.parameters(), uphill, strict=True):
            weight += 0.05 * slope / nn.utils.parameters_to_vector(uphill).norm()
    ours = HardeningLoss(model, TEXT, "sam", FAULTS, 1.0, 0)(model, BATCH)
    torch.testing.assert_close(slopes(ours, model), slopes(moved(IDS, labels=IDS).loss, moved))


def test_r_drop_compares_two_passes_with_dropout_and_puts_the_layers_back():
    model = small()
    dropping = tiny_gpt(layers=2, width=16, heads=2, resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1).train()
    dropping.load_state_dict(model.state_dict())
    torch.manual_seed(0)
    first, second = (dropping(IDS, labels=IDS) for _ in range(2))
    torch.manual_seed(0)
    loss = HardeningLoss(model, TEXT, "r-drop", FAULTS, 1.0, 0)
    with loss.running() as dropout:
        ours = loss(model.train(dropout), BATCH)
    expected = (first.loss + second.loss + kl(first.logits, second.logits) + kl(second.logits, first.logits)) / 2
    torch.testing.assert_close(ours, expected)
    assert {each.p for each in model.modules() if isinstance(each, nn.Dropout)} == {0}


def test_saf_holds_the_model_near_a_moving_average_of_itself():
    model, average = small(), small()
    loss = HardeningLoss(model, TEXT, "saf", FAULTS, 1.0, 0)
    with torch.no_grad():
        for weight, slow in zip(model.parameters(), average.parameters(), strict=True):
            weight *= 2
            slow *= 1.01
    loss.after_step()
    now = model(IDS, labels=IDS)
    torch.testing.assert_close(loss(model, BATCH), now.loss + 0.3 * kl(average(IDS).logits / 5, now.logits / 5))


def test_the_probe_is_the_cosine_with_the_gradient_of_the_damage():
    model = small()
    clean, faulty, terms = both_passes(model)
    found = probe_gradients(model, TOKENS, FAULTS, batches=1, batch_size=3, context=20)
    damage = nn.utils.parameters_to_vector(slopes(faulty.loss - clean.loss, model.transformer.h))
    for name, term in terms.items():
        slope = nn.utils.parameters_to_vector(slopes(term, model.transformer.h))
        assert found[name].value == pytest.approx((slope @ damage / slope.norm() / damage.norm()).item(), abs=1e-5)


@pytest.mark.parametrize("objective", ["output-kl", "distill", "saf", "r-drop"])
def test_hardening_resumes_bit_for_bit(objective, tmp_path):
    def interrupt(label, done, total):
        if done == 3:
            raise KeyboardInterrupt

    how, resumed, unbroken = (
        {"objective": objective, "steps": 4, "batch_size": 2, "checkpoint_seconds": 0},
        small(),
        small(),
    )
    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        harden(small(), TOKENS, FAULTS, checkpoint=tmp_path / "run", **how)
    with pytest.raises(InputError, match='differs in "rate"'):
        harden(small(), TOKENS, Faults(rate=0.3), checkpoint=tmp_path / "run", **how)
    assert harden(resumed, TOKENS, FAULTS, checkpoint=tmp_path / "run", **how) == harden(
        unbroken, TOKENS, FAULTS, **how
    )
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("prepare", "how", "message"),
    [
        (lambda model: model, {"faults": Faults(kind="bitflip")}, "Train on erase"),
        (lambda model: model, {"objective": "kl-output"}, "unknown objective"),
        (lambda model: model, {"learning_rate": 1e30}, "diverged"),
        (lambda model: model, {"learning_rate": -1}, "learning_rate must be above 0"),
        (lambda model: model.bfloat16(), {}, "16-bit weights"),
        (lambda model: model, {"precision": "bf16"}, "unknown precision"),
        (lambda model: model.requires_grad_(False), {}, "frozen"),
    ],
)
def test_bad_input_is_explained(prepare, how, message):
    with pytest.raises(InputError, match=message):
        harden(prepare(small()), TOKENS, steps=20, batch_size=1, **how)


@pytest.mark.slow
def test_output_kl_beats_plain_training_under_faults_at_little_clean_cost():
    text, held_out = make_text_split()
    base, found = make_language_model(text, steps=700)[0], {}
    for objective in ("plain", "output-kl"):
        model = copy.deepcopy(base)
        harden(model, byte_tokens(text), objective=objective, weight=1, steps=200)
        found[objective] = measure(model, byte_tokens(held_out), windows=700, batch_size=64)
    assert found["output-kl"].degradation.value < 0.75 * found["plain"].degradation.value
    assert found["output-kl"].clean_perplexity.value < 1.02 * found["plain"].clean_perplexity.value


def test_a_diverged_run_does_not_block_one_at_a_lower_rate(tmp_path):
    how = {"steps": 20, "batch_size": 1, "checkpoint": tmp_path / "run.safetensors"}
    with pytest.raises(InputError, match="diverged"):
        harden(small(), TOKENS, learning_rate=1e30, **how)
    assert len(harden(small(), TOKENS, learning_rate=1e-3, **how).losses) == 20


def test_a_survey_and_each_of_its_steps_show_their_reports(displayed):
    model = small()
    surveyed = survey(model, TOKENS, FAULTS, sweep=[0.5], site_windows=2)
    result, alone = displayed(surveyed), displayed(measure(model, TOKENS, FAULTS))
    windows = TOKENS[: 12 * 32].view(12, 32).long()
    assert result.metrics["clean_perplexity"].value == pytest.approx(model(windows, labels=windows).loss.exp().item())
    assert result.metrics["degradation"] == alone.metrics["degradation"]
    assert (result.tables["rates"].column("rate"), len(result.tables["sites"].rows)) == ([0.2, 0.5], 8)
    run = harden(model, TOKENS, FAULTS, steps=2, batch_size=2)
    assert displayed(run).metrics["training_loss"].value == run.losses[-1]


@pytest.mark.parametrize(
    ("rate", "keep_worse", "is_kept"), [(1e-3, False, True), (3.0, False, False), (3.0, True, True)]
)
def test_hardening_shows_its_report_and_undoes_harm(displayed, rate, keep_worse, is_kept):
    model, how = small(), {"steps": 3, "batch_size": 4, "sweep": [], "site_windows": 0}
    hardened = harden_and_measure(model, TOKENS[:-1], TOKENS, FAULTS, learning_rate=rate, keep_worse=keep_worse, **how)
    result = displayed(hardened)
    assert (result.rejected is None, "keep_worse=True" in str(result.warnings)) == (is_kept, keep_worse)
    now = result.metrics["degradation" if is_kept else "degradation_before"].value
    assert measure(model, TOKENS, FAULTS, batch_size=4).degradation.value == now
