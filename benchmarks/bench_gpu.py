"""Every GPU path against its peer, each as a ratio in one run.

It needs no network, and is sized for 8 minutes on an H100.

Usage: python benchmarks/bench_gpu.py [--only PART], or with `--device cpu --small` to see that it runs.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time

import torch

PARTS = ("neighbours", "loss", "lipschitz", "faults", "foam")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, whose times mean nothing")
    parser.add_argument("--only", choices=PARTS, help="run just this part")
    options = parser.parse_args()
    on_gpu = torch.device(options.device).type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device.\nTo try the benchmark without one, give --device cpu --small.")
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    if options.only:
        importlib.import_module(f"gpu_{options.only}").run(options.device, options.small)
        sys.exit()
    print(f"{torch.cuda.get_device_name(options.device) if on_gpu else options.device}, torch {torch.__version__}")
    failed = []
    for part in PARTS:
        print(f"\n## {part}\n", flush=True)
        started = time.perf_counter()
        # A process each, since a kernel's fault leaves CUDA unusable for the rest of its process.
        if subprocess.run([sys.executable, *sys.argv, "--only", part], check=False).returncode:
            failed.append(part)
        print(f"This part took {time.perf_counter() - started:.0f} s.", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else None)
