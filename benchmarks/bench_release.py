"""From a boosted model's file to a gate, on Adult: `init`, `check`, and later versions against that baseline.

Two thirds of the rows train each library's classifier at its default settings (CatBoost: 200 rounds), with categorical
columns and gaps. The first version does not take `capital_loss`. Retrainings subsample 80% of the rows.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import run_parts

import seatrial
from seatrial.suite.baseline import compare
from seatrial.suite.execute import execute
from seatrial.suite.file import read_suite
from seatrial.suite.gate import judge

FILES = {"XGBoost": "model.json", "LightGBM": "model.txt", "CatBoost": "model.cbm"}
GROUP, LATER_FEATURE = ("workclass", "Federal-gov"), "capital_loss"
RETRAININGS = range(200, 210)  # The margins of the reasons were chosen on 100 to 109.


class Release:
    def __init__(self, library: str, data: Path, folder: Path):
        table = pd.read_csv(data / "tabular" / "adult_income.csv").sample(frac=1, random_state=0, ignore_index=True)
        self.library, self.folder, self.is_test = library, folder, table.index % 3 == 0
        table[self.is_test].to_csv(folder / "test.csv", index=False)
        self.labels = (table.pop("income") == ">50K").to_numpy()
        text = table.select_dtypes("str").columns
        self.rows = table.fillna("missing") if library == "CatBoost" else table.astype(dict.fromkeys(text, "category"))
        self.in_group = (table[GROUP[0]] == GROUP[1]).to_numpy()

    def train(self, *, seed: int | None = None, without: Sequence[str] = (LATER_FEATURE,), labels: Any = None) -> float:
        """Saves a version over the last, and gives its accuracy in the group."""
        rows, train = self.rows.drop(columns=list(without)), ~self.is_test
        model = self._learner(seed, list(rows.select_dtypes("str").columns))
        model.fit(rows[train], (self.labels if labels is None else labels)[train].astype(int))
        getattr(model, "booster_", model).save_model(str(self.folder / FILES[self.library]))
        held = self.is_test & self.in_group
        return float(np.mean(model.predict(rows[held]).ravel() == self.labels[held]))

    def _learner(self, seed: int | None, text: list[str]) -> Any:
        settings = {} if seed is None else {"random_state": seed, "subsample": 0.8}
        if self.library == "XGBoost":
            from xgboost import XGBClassifier

            return XGBClassifier(enable_categorical=True, n_jobs=1, **settings)
        if self.library == "LightGBM":
            from lightgbm import LGBMClassifier

            return LGBMClassifier(verbose=-1, subsample_freq=1, n_jobs=1, **settings)
        from catboost import CatBoostClassifier

        settings |= {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        return CatBoostClassifier(200, cat_features=text, **settings)

    def train_worse(self, before: float) -> float:
        """Relabels more and more of the group's training rows, until it has lost 15 points."""
        luck = np.random.default_rng(0).random(len(self.labels))
        for share in np.arange(0.45, 1, 0.05):
            if (loss := before - self.train(labels=self.labels ^ (self.in_group & (luck < share)))) >= 0.15:
                break
        return loss

    def run(self, *words: str) -> tuple[float, int]:
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "seatrial", *words], cwd=self.folder, capture_output=True)
        assert done.returncode < 2, done.stderr.decode()
        return time.perf_counter() - started, done.returncode

    def start(self) -> float:
        stated = ["--fill", "missing"] if self.library == "CatBoost" else []
        seconds, _ = self.run(
            "init", "--model", FILES[self.library], "--data", "test.csv", "--target", "income", *stated
        )
        checked, status = self.run("check", "--out", "first", "--first-release")
        assert status == 0
        return seconds + checked

    def gate(self) -> tuple[float, list[str]]:
        """The seconds, and the rules that the current version misses."""
        seconds, status = self.run("check", "--out", "next", "--baseline", "first")
        failed = [check for check in seatrial.load(self.folder / "next").checks if check.exit_status]
        assert bool(failed) == bool(status)
        return seconds, [gate.message for check in failed for gate in check.gates if gate.status != "passed"]

    def missed(self) -> list[str]:
        """As `gate`, in this process, which spares each check its imports."""
        baseline, outcomes = seatrial.load(self.folder / "first"), []
        for check in read_suite(self.folder / "seatrial.toml", {}).checks:
            if not check.advisory:
                result, command = execute(check.entry, check.options()), check.entry.load()
                comparison = compare(check.id, result, baseline, command)
                outcomes.append(judge(check.id, "", command, result, check.thresholds, check.allowances, comparison))
        return [gate.message for check in outcomes for gate in check.gates if gate.status != "passed"]


def releases(library: str, data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        release = Release(library, data, Path(folder))
        before, spent = release.train(), children_seconds()
        started, loss = release.start(), release.train_worse(before)
        seconds, in_group = release.gate()
        spent, size = children_seconds() - spent, int((release.is_test & release.in_group).sum())
        print(f"init and two checks: {started + seconds:.0f} s, {spent:.0f} CPU s")
        print(f"A loss of {loss:.3f} in {size} rows:", *in_group or ["passes"], sep="\n  ")
        release.train(without=())
        print("A new feature:", *release.missed() or ["passes"], sep="\n  ", flush=True)
        passed = 0
        for seed in RETRAININGS:
            release.train(seed=seed)
            missed = release.missed()
            passed += not missed
            print(f"Seed {seed}:", *missed or ["passes"], flush=True)
        print(f"{passed} of {len(RETRAININGS)} retrainings pass.")


def children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    warnings.simplefilter("ignore", seatrial.SeatrialWarning)
    run_parts(__doc__, {library: partial(releases, library) for library in FILES})
