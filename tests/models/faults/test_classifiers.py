import copy

import numpy as np
import pytest
import torch
from scipy import special
from sklearn import metrics
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from transformers import AutoConfig, AutoModelForSequenceClassification

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.progress import listening
from seatrial.models.faults import Examples, Faults, Injector, harden, harden_and_measure, measure, survey

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.images[:, None] / 16).float(), torch.tensor(DIGITS.target)
TRAINING, HELD_OUT = Examples([(IMAGES[:1200], LABELS[:1200])]), Examples([(IMAGES[1200:1260], LABELS[1200:1260])])
FAULTS = Faults(rate=0.2, tile=(8, 4))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    second = nn.Sequential(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Dropout(0.0))
    model = nn.Sequential(first, second, nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for rows in torch.randint(1200, (80, 64)):
        optimizer.zero_grad()
        functional.cross_entropy(model(IMAGES[rows]), LABELS[rows]).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


@torch.no_grad()
def test_the_figures_equal_those_of_scikit_learn_and_scipy(model):
    images, labels = IMAGES[1200:1260], LABELS[1200:1260]
    with Injector(model, FAULTS, seed=2)._at(range(60)):
        faulty = model(images).double().softmax(1).numpy()
    clean, found = model(images).double().softmax(1).numpy(), measure(model, HELD_OUT, FAULTS, seed=2)
    was, now = (metrics.accuracy_score(labels, each.argmax(1)) for each in (clean, faulty))
    assert [found.clean_accuracy.value, found.degradation.value] == pytest.approx([was, was - now])
    assert was - now > 0.05
    assert found.changed_share.value == pytest.approx(np.mean(clean.argmax(1) != faulty.argmax(1)))
    assert found.faulty_losses.mean() == pytest.approx(metrics.log_loss(labels, faulty, labels=range(10)), rel=1e-4)
    assert found.kl.value == pytest.approx(special.rel_entr(clean, faulty).sum(1).mean(), rel=1e-4)
    top_3 = Examples([(images, labels)], lambda logits, due: (logits.topk(3).indices == due[:, None]).any(1))
    expected = metrics.top_k_accuracy_score(labels, faulty, k=3, labels=range(10))
    assert measure(model, top_3, FAULTS, seed=2).faulty_accuracy.value == pytest.approx(expected)


def test_every_form_of_the_same_examples_gives_one_result(model):
    images, labels = IMAGES[1200:1260], LABELS[1200:1260]
    forms = [
        TensorDataset(images, labels),
        DataLoader(TensorDataset(images, labels), batch_size=7, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(IMAGES, LABELS), batch_size=9, sampler=SubsetRandomSampler(range(1200, 1260))),
        ((images[at : at + 25].double().numpy(), labels[at : at + 25].tolist()) for at in range(0, 60, 25)),
        [{"input": images, "label": labels[:, None].float()}],
    ]
    expected = measure(model, HELD_OUT, FAULTS).faulty_losses
    for size, form in enumerate(forms, 11):
        found = measure(model, Examples(form), FAULTS, batch_size=size)
        assert found.faulty_losses == pytest.approx(expected, abs=1e-4)


def test_an_output_that_is_not_finite_is_a_wrong_answer_and_checksums_prevent_it(model, displayed):
    flips = Faults(rate=0.9, kind="bitflip", tile=(2, 2))
    bare, checked = (measure(model, HELD_OUT, flips, checksums=each) for each in (None, "recompute"))
    assert bare.nonfinite_windows > 0 == bare.faulty_scores[np.isnan(bare.faulty_losses)].sum()
    assert displayed(bare).metrics["degradation"].low > 0.3
    assert (checked.degradation.value, checked.false_alarms, checked.nonfinite_windows) == (0, 0, 0)


def test_a_classifier_that_only_guesses_passes_no_threshold(model):
    result = measure(model, Examples([(IMAGES[:60], (LABELS[:60] + 1) % 10)]), FAULTS).report()
    assert result.metrics["degradation"].value is result.metrics["fault_budget"].value is None
    assert "check the labels" in result.metrics["degradation"].reason


def test_always_giving_the_commonest_class_is_guessing_too(model):
    model[-1].bias.data[3] = 1e3
    skewed = Examples([(IMAGES[:60], torch.tensor([3] * 54 + [0] * 6))])
    assert measure(model, skewed, FAULTS).report().metrics["degradation"].value is None


def test_a_decoder_without_a_padding_token_scores_a_batch_as_it_does_each_text():
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", vocab_size=6, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    decoder = AutoModelForSequenceClassification.from_config(config).eval()
    texts = [torch.randint(3, (1, 2 + number % 3)) for number in range(9)]
    rows = [{"input_ids": each, "attention_mask": torch.ones_like(each), "labels": LABELS[:1]} for each in texts]
    with torch.no_grad():
        due = [decoder(**row).loss.item() for row in rows]
    assert measure(decoder, Examples(rows), FAULTS).clean_losses == pytest.approx(due, abs=1e-5)
    run = harden(decoder, Examples(rows), FAULTS, objective="plain", steps=1, batch_size=9)
    assert (run.losses[0], decoder.config.pad_token_id) == (pytest.approx(np.mean(due), abs=1e-5), None)


def test_a_run_does_not_resume_once_any_example_that_it_trains_on_has_changed(model, trained, tmp_path):
    how = {"steps": 2, "batch_size": 100, "checkpoint": tmp_path / "run"}
    harden(copy.deepcopy(trained), Examples([(IMAGES[:200], LABELS[:200])]), FAULTS, **how)
    for row in (1, 2, 4, 5, 7):
        mended = LABELS[:200].index_fill(0, torch.tensor(row), 0)
        with pytest.raises(InputError, match=r"differs in .*examples"):
            harden(model, Examples([(IMAGES[:200], mended)]), FAULTS, **how)


def test_a_survey_ranks_the_convolutions_too(model, displayed):
    result = displayed(survey(model, HELD_OUT, FAULTS, sweep=[0.05], site_windows=30, batch_size=30))
    assert sorted(result.tables["sites"].column("site")) == ["0.0", "1.0", "3"]
    assert "accuracy goes from" in result.headline
    assert np.mean([*result.metrics["degradation"].items.values()]) == pytest.approx(
        result.metrics["degradation"].value
    )


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_texts_of_unequal_length_are_measured_unpadded_and_trained_padded(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 29}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **sizes, initializer_range=0.5))
    rows = [torch.randint(29, (1, length)) for length in (3, 9, 3, 20, 9, 3)]
    texts = Examples([({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, [ids.sum() % 2]) for ids in rows])
    alone, together = (measure(model, texts, Faults(rate=0.3), batch_size=size) for size in (1, 6))
    assert together.hits == alone.hits
    assert together.faulty_losses == pytest.approx(alone.faulty_losses, abs=1e-4)
    first = harden(model, texts, objective="plain", steps=1, batch_size=6).losses[0]
    assert first == pytest.approx(alone.clean_losses.mean(), abs=1e-4)


def test_hardening_a_convolutional_network_cuts_its_degradation(model, displayed):
    how = {"steps": 60, "batch_size": 32, "learning_rate": 0.01, "sweep": [], "site_windows": 0, "draws": 8}
    hardening = harden_and_measure(model, TRAINING, HELD_OUT, FAULTS, **how)
    result = displayed(hardening)
    assert result.metrics["degradation"].value < 0.7 * result.metrics["degradation_before"].value
    assert result.tables["objectives"].column("objective") == ["output-kl", "before"]
    assert measure(model, HELD_OUT, FAULTS, draws=8).degradation == hardening.after.damage.degradation


@pytest.mark.parametrize("how", [{"objective": "r-drop"}, {"lora_rank": 2}])
def test_a_wrecked_classifier_is_put_back_whole(model, trained, how):
    how = how | {"steps": 3, "learning_rate": 3.0, "sweep": [], "site_windows": 0}
    hardening = harden_and_measure(model, Examples([(IMAGES[:64], LABELS[:64])]), HELD_OUT, FAULTS, **how)
    assert hardening.harm.startswith("its clean accuracy fell")
    assert "not been shown to help" in hardening.report().remedy
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_run_on_examples_that_are_augmented_at_random_resumes_bit_for_bit(model, trained, tmp_path):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return IMAGES[index] + 0.1 * torch.randn(1, 8, 8), LABELS[index]

    def interrupt(label, done, total):
        if done == 2:
            raise KeyboardInterrupt

    data, how = Examples(Noisy(IMAGES[:20])), {"steps": 4, "batch_size": 8, "checkpoint_seconds": 0}
    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        harden(copy.deepcopy(trained), data, FAULTS, checkpoint=tmp_path / "run", **how)
    resumed = harden(model, data, FAULTS, checkpoint=tmp_path / "run", **how)
    assert resumed == harden(copy.deepcopy(trained), data, FAULTS, **how)


def test_held_out_examples_that_are_trained_on_are_refused_or_if_few_counted(model):
    how = {"steps": 1, "sweep": [], "site_windows": 0}
    with pytest.raises(InputError, match="60 of the 60 different held-out examples are also trained on"):
        harden_and_measure(model, Examples([(IMAGES[1190:1270], LABELS[1190:1270])]), HELD_OUT, **how)
    with pytest.warns(SeatrialWarning, match="At least 5 of the 60"):
        harden_and_measure(model, Examples([(IMAGES[1190:1205], LABELS[1190:1205])]), HELD_OUT, **how)


SOME = IMAGES[:4], LABELS[:4]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: Examples([]), "no examples"),
        (lambda model: Examples([IMAGES[:4]]), "expected a batch with labels"),
        (lambda model: Examples([{"pixels": IMAGES[:4]}]), 'no "labels", only "pixels"'),
        (lambda model: Examples([{"text": ["a"], "labels": [0]}]), '"text" of a batch is no array'),
        (lambda model: Examples([(IMAGES[:4], functional.one_hot(LABELS[:4]))]), "argmax"),
        (lambda model: Examples([(IMAGES[:4], LABELS[:3])]), "3 labels, and an input of shape"),
        (lambda model: measure(model, DataLoader(TensorDataset(*SOME))), r"Examples\(batches\)"),
        (lambda model: measure(model, Examples([(IMAGES[:4], LABELS[:4] + 8)])), "example 2 has the label 10"),
        (lambda model: measure(model, Examples([SOME], lambda logits, labels: 0.5)), "not their mean"),
        (lambda model: measure(model, Examples([SOME], lambda logits, labels: labels)), "from 0 to 1"),
        (lambda model: measure(model.append(nn.Softmax(1)), Examples([SOME])), "returns probabilities"),
        (lambda model: measure(model.append(nn.Linear(10, 1)), Examples([SOME])), r"the shape \(1, 1\)"),
        (lambda model: measure(model, Examples([SOME]), context=8), "examples are whole"),
    ],
)
def test_bad_input_is_explained(model, attempt, message):
    with pytest.raises(InputError, match=message):
        attempt(model)
