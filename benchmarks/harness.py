"""What the benchmarks share: arguments, timing, peak memory and the table they print."""

import argparse
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from seatrial.core.parallel import worker_count
from seatrial.core.wording import number

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def run_parts(about: str, parts: Mapping[str, Callable[[Path], None]]) -> None:
    """The main function of a benchmark. Each part takes the data folder and prints its own tables."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", default=Path("data"), help="the folder of real data sets")
    parser.add_argument("--only", action="append", choices=list(parts), help="run just this part; repeatable")
    arguments = parser.parse_args()
    print(f"{_processor()}, {worker_count(None)} cores, Python {platform.python_version()}")
    for name in arguments.only or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](arguments.data)


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The best wall time of `repeats` calls, and the last answer."""
    best, answer = float("inf"), None
    for _ in range(repeats):
        started = time.perf_counter()
        answer = function()
        best = min(best, time.perf_counter() - started)
    return best, answer


def cpu_timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """As `timed`, in CPU time with the loaded pools held to one thread. Other work on the machine moves it less."""
    best, answer = float("inf"), None
    with threadpool_limits(1):
        for _ in range(repeats):
            started = time.process_time()
            answer = function()
            best = min(best, time.process_time() - started)
    return best, answer


def device_timed(function: Callable[[], Any], device: str, repeats: int = 3) -> tuple[float, Any]:
    """As `timed`, after a first call that compiles and warms up, and until the torch `device` has finished."""
    import torch

    def finished() -> Any:
        answer = function()
        if torch.device(device).type != "cpu":
            torch.accelerator.synchronize(device)
        return answer

    finished()
    return timed(finished, repeats)


def peak_memory(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The peak resident megabytes of a fresh process that calls a module-level function, and its answer. Linux."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    answer = function(*arguments)
    # Unlike ru_maxrss, this is not inherited from the parent.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024, answer


def over_seeds(gains: Sequence[float]) -> str:
    """Their mean, with Student's 95% interval."""
    from scipy.stats import ttest_1samp

    low, high = ttest_1samp(gains, 0).confidence_interval()
    return f"{sum(gains) / len(gains):+.3f} ({low:+.3f} to {high:+.3f})"


def print_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """A Markdown table, as the docs hold it."""
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(number(cell) if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.machine()
