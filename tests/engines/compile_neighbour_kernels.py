"""Compile the kernels that a search would launch, for a GPU that is not here, and print what each one needs as JSON.

Arguments: the compute capability, then COLUMNS:P:DTYPE for each search. Run it without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from seatrial.engines.neighbours.rounding import Frame
from seatrial.engines.neighbours.search import TRITON_TREE_COLUMNS
from seatrial.engines.neighbours.triton_screen import TritonScreen
from seatrial.engines.neighbours.triton_tree import TritonTree


def compiled_instead_of_launched(capability):
    """Triton's own launcher specialises the arguments, so the code is what a GPU would get."""
    target, kernels, run = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *given, **named: kernels.append(run(*given, **named | {"warmup": True}))
    return kernels


def needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = re.search(r"\bw?g?mma(?=\.sync|\.mma_async)", kernel.asm["ptx"])
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "tensor_cores": products and products[0],
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    kernels, found = compiled_instead_of_launched(int(sys.argv[1])), {}
    for case in sys.argv[2:]:
        columns, p, dtype = case.split(":")
        y, lengths = torch.randn(2, 100, int(columns), dtype=getattr(torch, dtype)), torch.tensor([100, 100])
        if int(columns) <= TRITON_TREE_COLUMNS and p in ("1", "2"):
            TritonTree(y, lengths, float(p)).search(y, lengths)
        else:
            TritonScreen(y, lengths, y[..., 0].isfinite(), Frame.of(y, lengths), float(p)).nominate(y, 8)
        found[case] = [needs(kernel) for kernel in dict.fromkeys(kernels)]
        kernels.clear()
    print(json.dumps(found))
