import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from seatrial.core.errors import InputError
from seatrial.engines.tiny import byte_tokenizer
from seatrial.io.labelled_examples import _classes

BRIEFLY = ("--rate", 0.2, "--sweep", 0.2, "--site-windows", 0, "--json")
TEXTS = [f"{'good ' * (number % 3)}case {number}" for number in range(24)]


def write_table(rows, name="data.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def answers(cli):
    """A text classifier, and the class that Transformers' pipeline finds for each text."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    labels = {0: "NEGATIVE", 1: "POSITIVE", 2: "NEUTRAL"}
    config = transformers.BertConfig(vocab_size=257, initializer_range=1.0, id2label=labels, **sizes)
    for part in (transformers.BertForSequenceClassification(config), byte_tokenizer()):
        part.save_pretrained("model")
    return [each["label"] for each in transformers.pipeline("text-classification", "model")(TEXTS)]


def test_a_text_classifier_is_measured_by_names_or_numbers_and_hardened(cli, answers):
    assert len(set(answers)) > 1
    write_table([("Sentence", "label"), *zip(TEXTS, map(str.lower, answers), strict=True)])
    numbers = map(["NEGATIVE", "POSITIVE", "NEUTRAL"].index, answers)
    write_table([("class", "review"), *zip(numbers, TEXTS, strict=True)], "numbered.csv")
    named = cli("faults", "measure", "model", "--data", "data.csv", *BRIEFLY)
    columns = ("--input-column", "review", "--label-column", "class", "--batch-size", 1)
    numbered = cli("faults", "measure", "model", "--data", "numbered.csv", *columns, *BRIEFLY)
    assert named.value("clean_accuracy") == 1 > named.value("faulty_accuracy") == numbered.value("faulty_accuracy")
    assert ("--checksums" in named.json["remedy"], "faults harden" in named.json["remedy"]) == (True, False)
    cut = cli("faults", "measure", "model", "--data", "data.csv", "--context", 8, "--examples", 5, *BRIEFLY)
    assert cut.json["metrics"]["clean_accuracy"]["n"] == 5
    assert "Texts over 8 tokens are cut to that length." in cut.json["warnings"]
    run = cli("faults", "harden", "model", "--data", "data.csv", "--steps", 2, "--keep-worse", "--out", "out", *BRIEFLY)
    assert run.json["metrics"]["clean_accuracy"]["n"] == 2
    assert transformers.pipeline("text-classification", "out/model")(TEXTS[0])[0]["label"] in answers


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        ([("text", "label"), ("fine", "positive"), ("so so", "mixed")], (), 'the label "mixed" is none of'),
        ([("text", "label"), ("fine", 1), ("so so", "")], (), '"label" is empty'),
        ([("review", "label"), ("fine", 1)], (), "--input-column"),
        ([("text", "label"), ("fine", 1)], ("--windows", 9), "give --examples"),
        ([("text", "label"), ("fine", 1)], ("--text", "data.csv"), "either --text"),
    ],
)
@pytest.mark.usefixtures("answers")
def test_bad_data_is_explained(cli, rows, words, message):
    write_table(rows)
    run = cli("faults", "measure", "model", "--data", "data.csv", *words)
    assert (run.status, message in run.err) == (2, True)


def test_an_image_classifier_takes_a_folder_for_each_class_and_is_saved_with_its_processor(cli):
    torch.manual_seed(0)
    labels = {0: "tabby, tabby cat", 1: "golden retriever"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=labels)
    for part in (transformers.ResNetForImageClassification(config), transformers.ViTImageProcessorPil(size=16)):
        part.save_pretrained("model")
    files = [Path("images", "Golden_Retriever" if each % 4 else "tabby cat", f"{each}.png") for each in range(20)]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(255, size=(9 + number, 12, 3), dtype="u1")).save(file)
    found = transformers.pipeline("image-classification", "model")([*map(str, files)])
    right = [(each[0]["label"] == labels[1]) == bool(number % 4) for number, each in enumerate(found)]
    run = cli("faults", "measure", "model", "--data", "images", "--checksums", "strip", *BRIEFLY)
    assert (run.value("clean_accuracy"), run.value("false_alarms")) == (pytest.approx(np.mean(right)), 0)
    cli("faults", "harden", "model", "--data", "images", "--steps", 1, "--keep-worse", "--out", "out", *BRIEFLY)
    files[3].write_bytes(files[3].read_bytes()[:60])
    assert "3.png: damaged" in cli("faults", "measure", "out/model", "--data", "images", *BRIEFLY).err


def classes(names, *labels):
    return _classes(names, str, transformers.BertConfig(id2label=dict(enumerate(labels))))


def test_labels_are_never_guessed():
    assert classes(["2", "1"], "1", "2") == [1, 0]
    assert classes(["1.0", "0"], "bad", "good") == [1, 0]
    assert classes(["1.0", "2"], "1.0", "2.0", "3.0") == classes(["1.0", "2.0"], "1", "2") == [0, 1]
    assert classes(["Cardigan", "cardigan"], "cardigan", "Cardigan, corgi") == classes(["a", "A"], "A", "a") == [1, 0]
    with pytest.raises(InputError, match='"0" is none'):
        classes(["0", "1"], "1", "2")
    with pytest.raises(InputError, match='"-1" is none'):
        classes(["1", "-1"], "bad", "good")
    with pytest.raises(InputError, match=r"names the classes \[0, 1\]"):
        classes(["crane"], "crane", "crane")
