"""`faults` on pretrained classifiers, and on a model of 1.7 billion parameters.

The data folder holds text/wikitext2-valid.txt, classifiers/sst2-train.tsv and sst2-dev.tsv (columns sentence and
label), and classifiers/imagenet, with a folder of images for each class number. The models come from the hub. Each
command runs in a process of its own. Linux.
"""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_table, run_parts

RESNET, DISTILBERT = "microsoft/resnet-50", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(*words: object) -> None:
    with TemporaryDirectory(dir=".") as out:  # /tmp is often main memory.
        command = [sys.executable, "-m", "seatrial", "faults", *map(str, words), "--out", out]
        started = time.perf_counter()
        _, status, used = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        figures = [time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e9]
        print_table(["Exit status", "Wall s", "CPU s", "Peak GB"], [[os.waitstatus_to_exitcode(status), *figures]])
        for name, table in json.loads(Path(out, "result.json").read_text())["tables"].items():
            print_table([f"{name}: {table['columns'][0]}", *table["columns"][1:]], table["rows"][:6])


def resnet(data: Path) -> None:
    measure = ["measure", RESNET, "--data", data / "classifiers" / "imagenet", "--site-windows", 0, "--sweep", 0.005]
    run(*measure, "--examples", 100)
    run(*measure, "--examples", 20, "--rate", 0.005, "--kind", "bitflip", "--checksums", "strip")


def distilbert(data: Path) -> None:
    files = ["--data", data / "classifiers" / "sst2-train.tsv", "--held-out", data / "classifiers" / "sst2-dev.tsv"]
    how = "--rate 0.2 --sweep 0.2 --site-windows 0 --examples 200 --lora-rank 8 --steps 30 --batch-size 4"
    run("harden", DISTILBERT, *files, *how.split())


def large(data: Path) -> None:
    how = "--context 64 --windows 4 --sweep 0.02 --site-windows 0 --steps 2 --batch-size 2 --activation-checkpointing"
    run("harden", SMOLLM2, "--text", data / "text" / "wikitext2-valid.txt", *how.split(), "--keep-worse")


if __name__ == "__main__":
    run_parts(__doc__, {"resnet": resnet, "distilbert": distilbert, "large": large})
