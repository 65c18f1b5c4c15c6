"""Deleting, blanking or reordering evidence never turns a failure into a pass, if something shows it existed."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import seatrial
from seatrial.commands import registry
from seatrial.commands.options import validated
from seatrial.io.results import save_result
from seatrial.suite import job, runner
from seatrial.suite.execute import execute

# By column: good scores, bad ones, the check's own keys, a threshold that the good alone meet, and an allowance.
SCALES = {
    "accuracy": ([1], [0], "", '">= 0.85"', "0.1"),
    "exact_match": ([100], [0], "", '">= 85%"', "10"),
    "unsafe": ([0], [1], "", '"<= 0.15"', '{ by = 0.1, better = "lower" }'),
    "retries": ([0, 0, 0, 1], [70], "", '"<= 0.6"', '{ by = 0.4, better = "lower" }'),
    "rating": ([4, 5, 5], [1, 2], 'range = "rating=1:5"', '">= 4.1"', '{ by = 0.5, better = "higher" }'),
    "latency": (np.linspace(90, 110, 50).tolist(), [900.5, 3000], "", '"<= 110"', '"10%"'),
}


@dataclass(frozen=True)
class Scores:
    """One check and its file. A row is an id, a score, and a second score."""

    id: str
    column: str
    rows: list
    suffix: str
    has_ids: bool
    has_second: bool
    rules: tuple

    def write(self):
        kept = [place for place, has in enumerate((self.has_ids, True, self.has_second)) if has]
        names, path = [("id", self.column, "tokens")[place] for place in kept], Path(self.id + self.suffix)
        rows = [[row[place] for place in kept] for row in self.rows]
        if self.suffix == ".csv":
            lines = [",".join("" if cell is None else str(cell) for cell in row) for row in [names, *rows]]
        else:
            lines = [json.dumps(dict(zip(names, row, strict=True))) for row in rows]
        path.write_text("".join(f"{line}\n" for line in lines))
        _, _, keys, *limits = SCALES[self.column]
        rules = [f"{rule} = {{ {self.column} = {limits[rule == 'regress']} }}" for rule in self.rules]
        return "\n".join([f'[[check]]\nid = "{self.id}"\ncommand = "metrics"\nfile = "{path}"', keys, *rules, ""])


@pytest.fixture(autouse=True)
def quickly(monkeypatch, tmp_path):
    """The whole of `check`, but in this process and without the drawings."""

    def run_here(command, values, **_):
        entry = registry.find(command)
        save_result(execute(entry, validated(entry.load().options, values)), Path(values["out"]))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "run_isolated", run_here)
    monkeypatch.setattr(runner, "suite_reports", lambda *_: {})


def passes(checks, out="new", **settings):
    Path("suite.toml").write_text("".join(check.write() for check in checks))
    try:
        return seatrial.check("suite.toml", out=out, cache=False, **settings).passed
    except seatrial.InputError:
        return False


def generated(name, rng, has_baseline):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    column = pick(list(SCALES))
    rows = [[f"q{place}", pick(SCALES[column][0]), int(rng.integers(10, 99))] for place in range(pick([80, 150]))]
    rules = pick([("require",), ("regress",), ("require", "regress")]) if has_baseline else ("require",)
    return Scores(name, column, rows, pick([".csv", ".csv", ".jsonl"]), rng.random() < 0.6, rng.random() < 0.5, rules)


def losses(check, bad, rng, has_baseline):
    """The ways to lose the rows `bad`."""

    def rewritten(row_of):
        return replace(check, rows=[row_of(row) if place in bad else row for place, row in enumerate(check.rows)])

    yield "shuffled", replace(check, rows=[check.rows[place] for place in rng.permutation(len(check.rows))])
    for word in ("timeout", "NaN", "-"):
        yield word, rewritten(lambda row, word=word: [row[0], word, word])
    yield "noted", rewritten(lambda row: [f"{row[0]}: timed out", "N/A", None])
    yield "called a total", rewritten(lambda row: [rng.choice(["sum", "mean", "total"]), *row[1:]])
    # Empty lines at the very end are how files end, so only a baseline shows that they were items.
    if has_baseline or check.has_ids or check.has_second or check.suffix != ".csv" or len(check.rows) - 1 not in bad:
        yield "blanked", rewritten(lambda row: [row[0], None, row[2]])
        yield "emptied", rewritten(lambda row: [None, None, None])
    if has_baseline:
        yield "deleted", replace(check, rows=[row for place, row in enumerate(check.rows) if place not in bad])
        yield "cut to one row", replace(check, rows=[next(r for place, r in enumerate(check.rows) if place not in bad)])


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))])
def test_losing_the_bad_items_never_passes(seed):
    rng = np.random.default_rng(seed)
    has_baseline = rng.random() < 0.6
    good, other = (generated(name, rng, has_baseline) for name in ("first", "second"))
    settings = {"baseline": "old"} if has_baseline else {}
    assert passes([good, other], "old", first_release=True)
    # The failures below must be the doing of the bad items alone.
    assert passes([good, other], **settings)

    size, count = len(good.rows), len(good.rows) // 5
    bad = [range(count), range(size - count, size), rng.choice(size, count, replace=False).tolist()][rng.integers(3)]
    worse = [[row[0], rng.choice(SCALES[good.column][1]).item(), row[2]] for row in good.rows]
    failing = replace(good, rows=[worse[place] if place in bad else row for place, row in enumerate(good.rows)])
    assert not passes([failing, other], **settings)
    assert [way for way, lossy in losses(failing, bad, rng, has_baseline) if passes([lossy, other], **settings)] == []
    assert not (has_baseline and passes([other], **settings))
