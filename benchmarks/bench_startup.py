"""How quickly the command line answers, and how quickly a table is read, each beside pandas."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import cpu_timed, print_table, run_parts, timed

from seatrial.io.tables import DataTable, read_table


def help_text(_: Path) -> None:
    def seconds(*words: str | Path) -> float:
        return timed(lambda: subprocess.run(words, check=True, capture_output=True), repeats=5)[0]

    seatrial, peer = Path(sys.executable).with_name("seatrial"), seconds(sys.executable, "-c", "import pandas")
    ours = {words: seconds(seatrial, *words.split()) for words in ("--help", "shap --help")}
    rows = [[f"seatrial {words}", took, peer, peer / took] for words, took in ours.items()]
    print_table(["command", "seconds", "import pandas", "times quicker"], rows)


def reading(data: Path) -> None:
    """From the file's name to what a method gets: an array of numbers, or a frame where there is text."""
    rng, adult = np.random.default_rng(0), pd.read_csv(data / "tabular" / "adult_income.csv")
    words = np.array(["the", "model", "says,", "that", '"it"', "cannot", "help", "with", "this", "request", "today"])
    tables = {
        "2,000 x 768 floats": pd.DataFrame(rng.normal(size=(2_000, 768))).add_prefix("x"),
        "50,000 x 64 floats": pd.DataFrame(rng.normal(size=(50_000, 64))).add_prefix("x"),
        "1,000,000 x 4 floats": pd.DataFrame(rng.normal(size=(1_000_000, 4))).add_prefix("x"),
        "10,000 x 200 integers": pd.DataFrame(rng.integers(256, size=(10_000, 200))).add_prefix("x"),
        "Adult": adult,
        "Adult, 10 times over": pd.concat([adult] * 10),
        "100,000 quoted prompts": pd.DataFrame(
            {"prompt": map(" ".join, rng.choice(words, (100_000, 14))), "score": rng.random(100_000)}
        ),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables.items():
            table.to_csv(path := Path(folder) / "table.csv", index=False, float_format="%.8g")
            use = DataTable.frame if "str" in map(str, table.dtypes) else DataTable.numbers
            readers = (lambda path=path, use=use: use(read_table(path)), partial(pd.read_csv, path))
            # In turns, so that a change in the machine's load meets both readers.
            cpu, wall = (
                np.min([[clock(read)[0] for read in readers] for _ in range(7)], axis=0) for clock in (cpu_timed, timed)
            )
            rows.append([name, *cpu, cpu[0] / cpu[1], wall[0] / wall[1]])
    print_table(["CSV file", "CPU seconds", "pandas.read_csv", "ratio", "ratio of wall times"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"help": help_text, "reading": reading})
