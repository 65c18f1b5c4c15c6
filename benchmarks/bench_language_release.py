"""From a language model's name to a gate: `init`, `check`, and then a coarsely quantized copy and the model itself.

The copy has every linear layer but the last rounded to 4 bits, with one scale for each row. No data folder is needed.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import run_parts
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def save_quantized(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.float().abs().amax(dim=1, keepdim=True) / 7
            layer.weight.copy_((layer.weight / scales).round() * scales)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def gate(_: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_quantized(Path(folder, "quantized"))
        for line in (
            f"init --model {MODEL}",
            "check --out first --first-release",
            "check --out worse --baseline first --set model=quantized",
            "check --out same --baseline first --no-cache",
        ):
            done = subprocess.run([sys.executable, "-m", "seatrial", *line.split()], cwd=folder, check=False)
            print(f"seatrial {line}: status {done.returncode}\n", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, {"gate": gate})
