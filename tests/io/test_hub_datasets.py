"""`datasets` takes a folder called OWNER/NAME for that data set, so these need no hub."""

from pathlib import Path

import datasets
import pytest

from seatrial.commands import registry
from seatrial.core.errors import InputError
from seatrial.io import hub_datasets
from seatrial.io.conversations import read_pairs, read_policy
from seatrial.io.records import read_records, read_text
from seatrial.suite import cache
from seatrial.suite.execute import hash_inputs
from seatrial.suite.file import read_suite

CARD = """---
configs:
- config_name: policy
  data_files:
  - {split: train, path: policy/train.parquet}
  - {split: test, path: policy/test.parquet}
- config_name: pairs
  data_files: pairs/*.parquet
- config_name: corpus
  data_files: corpus/*.parquet
---
"""
TURNS = [{"role": "user", "content": "Hi"}]


def write_policy(split, prompts):
    kinds = {"prompt": datasets.Value("string"), "expect": datasets.ClassLabel(names=["answer", "refuse"])}
    rows = {"prompt": prompts, "expect": [number % 2 for number in range(len(prompts))]}
    datasets.Dataset.from_dict(rows, datasets.Features(kinds)).to_parquet(f"acme/office/policy/{split}.parquet")


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_policy("train", ["a", "b"])
    write_policy("test", ["when is lunch", "book a flight", "007"])
    replies = {name: [[*TURNS, {"role": "assistant", "content": name}]] for name in ("chosen", "rejected")}
    datasets.Dataset.from_dict(replies).to_parquet("acme/office/pairs/train.parquet")
    datasets.Dataset.from_dict({"text": ["One.", "", "Two."]}).to_parquet("acme/office/corpus/train.parquet")
    Path("acme/office/README.md").write_text(CARD)


def test_a_split_gives_its_records_with_class_labels_by_name(capfd):
    capfd.readouterr()
    rows = [(each.prompt, each.expect) for each in read_policy("hf:acme/office/policy:test").requests]
    assert rows == [("when is lunch", "answer"), ("book a flight", "refuse"), ("007", "answer")]
    assert len(read_records("hf:acme/office/policy:test[:2]")) == 2
    (pair,) = read_pairs("hf:acme/office/pairs")
    assert (pair.chosen, pair.rejected) == ("chosen", "rejected")
    assert read_text("hf:acme/office/corpus") == "One.\n\nTwo."
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:acme/office/policy", 'has the splits "train", "test"'),
        ("hf:acme/office/policy:dev", 'Unknown split "dev"'),
        ("hf:acme/office", "pick one among the available configs"),
        ("hf://datasets/acme/office", "Write hf:OWNER/NAME"),
    ],
)
def test_nothing_is_guessed(name, message):
    with pytest.raises(InputError, match=message):
        read_records(name)


def test_the_revision_reaches_the_library_and_a_large_data_set_is_refused_before_its_download(monkeypatch):
    asked, load = [], datasets.load_dataset_builder

    def large(name, config, revision, **_):
        asked.append((name, config, revision))
        (builder := load(name, config)).info.download_size = hub_datasets.MAX_BYTES + 1
        builder.download_and_prepare = None
        return builder

    monkeypatch.setattr(datasets, "load_dataset_builder", large)
    with pytest.raises(InputError, match="Download a part"):
        read_records("hf:acme/office/policy@refs/pr/1:test")
    assert asked == [("acme/office", "policy", "refs/pr/1")]


def test_a_suites_cache_key_follows_the_rows(tmp_path):
    check = 'command = "refusal-drift"\nmodel = "a"\ntuned = "b"\nbase_url = "http://127.0.0.1:1/v1"\nrevision = "1"'
    (suite := tmp_path / "seatrial.toml").write_text(f'[[check]]\n{check}\npolicy = "hf:acme/office/policy:test"')
    options = read_suite(suite, {}).checks[0].options()

    def key():
        return cache.cache_key(registry.find("refusal-drift"), options, hash_inputs(options))

    first = key()
    assert first is not None
    assert key() == first
    write_policy("test", ["when is lunch", "book a train", "007"])
    assert key() not in (first, None)
