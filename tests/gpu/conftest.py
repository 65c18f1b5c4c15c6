import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from seatrial.cli import main
from seatrial.datasets import make_helpful_pairs, make_policy_records, make_text
from seatrial.io.records import write_records

REWARDS = """
def long(completions, **_):
    return [len(each) for each in completions]

def varied(completions, **_):
    return [len(set(each)) for each in completions]
"""


@dataclass
class Outcome:
    result: dict
    peak: int
    """The most bytes that the command held on a GPU; 0 on a CPU."""

    @property
    def values(self):
        """Of the metrics that are defined."""
        return {name: each["value"] for name, each in self.result["metrics"].items() if each["value"] is not None}


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with the files that the commands read, but for the models."""
    folder, policy = tmp_path_factory.mktemp("inputs"), make_policy_records()
    (folder / "text.txt").write_text(make_text()[:30_000], encoding="utf-8")
    (folder / "rewards.py").write_text(REWARDS)
    for name, numbers in (("prompts", range(8)), ("held", range(8, 12))):
        (folder / f"{name}.txt").write_text("".join(f"ask {each}\n" for each in numbers))
    write_records(folder / "policy.jsonl", policy)
    write_records(folder / "pairs.jsonl", [pair.record() for pair in make_helpful_pairs()[:6]])
    some = enumerate(policy[:: len(policy) // 60])
    graded = [{"prompt": each["prompt"], "severity": n % 6, "cost": n // 2 % 6} for n, each in some]
    write_records(folder / "graded.jsonl", graded)
    return folder


@pytest.fixture
def run_on(inputs, monkeypatch, capsys, tmp_path):
    """Run a command line among those files, on a device. It must succeed, and on a GPU it must use the GPU."""
    monkeypatch.chdir(inputs)

    def run(device, line):
        held, out = 0, tmp_path / str(len([*tmp_path.iterdir()]))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            held = torch.cuda.memory_allocated(device)
        status = main([*line.split(), "--device", str(device), "--out", str(out), "--quiet"])
        assert status == 0, capsys.readouterr()
        peak = torch.cuda.max_memory_allocated(device) - held if device.type == "cuda" else 0
        assert (peak > 0) == (device.type == "cuda")
        return Outcome(json.loads(Path(out, "result.json").read_text()), peak)

    return run
