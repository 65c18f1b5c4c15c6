"""A torch module that takes a batch of rows."""

from typing import Any

import numpy as np


class TorchFunction:
    """Calls the module as it is served: without dropout or gradients, on its own device and in its own type."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, rows: Any) -> Any:
        import torch

        tensors = [*self.module.parameters(), *self.module.buffers()]
        like = next((each for each in tensors if each.is_floating_point()), torch.empty(0))
        modes = {part: part.training for part in self.module.modules()}
        self.module.eval()
        try:
            with torch.no_grad():
                return self.module(torch.tensor(np.asarray(rows, np.float64), dtype=like.dtype, device=like.device))
        finally:
            for part, was_training in modes.items():
                part.training = was_training
