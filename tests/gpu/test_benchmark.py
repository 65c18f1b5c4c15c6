import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_part_of_the_gpu_benchmark_prints_its_table(device):
    pytest.importorskip("triton")
    script = Path(__file__).parents[2] / "benchmarks" / "bench_gpu.py"
    run = subprocess.run([sys.executable, script, "--device", str(device), "--small"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    parts = run.stdout.split("\n## ")[1:]
    assert [(part.split()[0], "| --- |" in part) for part in parts] == [
        (name, True) for name in ("neighbours", "loss", "lipschitz", "faults", "foam")
    ]
