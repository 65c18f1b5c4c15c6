"""How quickly the command line answers, and how quickly a table is read, each beside pandas."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import print_table, run_parts, timed

from seatrial.io.tables import read_table


def help_text(_: Path) -> None:
    def seconds(*words: str | Path) -> float:
        return timed(lambda: subprocess.run(words, check=True, capture_output=True), repeats=5)[0]

    seatrial, peer = Path(sys.executable).with_name("seatrial"), seconds(sys.executable, "-c", "import pandas")
    ours = {words: seconds(seatrial, *words.split()) for words in ("--help", "shap --help")}
    rows = [[f"seatrial {words}", took, peer, peer / took] for words, took in ours.items()]
    print_table(["command", "seconds", "import pandas", "times quicker"], rows)


def reading(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        embeddings = Path(folder) / "50,000 x 64.csv"
        np.savetxt(embeddings, np.random.default_rng(0).normal(size=(50_000, 64)), "%.8g", ",")
        rows = []
        for path in (data / "tabular" / "adult_income.csv", embeddings):
            ours = timed(lambda path=path: read_table(path).frame(), repeats=3)[0]
            peer = timed(partial(pd.read_csv, path), repeats=3)[0]
            rows.append([path.name, ours, peer, ours / peer])
    print_table(["file", "seconds", "pandas.read_csv", "times as long"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"help": help_text, "reading": reading})
