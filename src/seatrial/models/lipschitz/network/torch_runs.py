"""Real runs of a torch module. They show what tracing misses, such as a branch on the input's type, or randomness."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from seatrial.models.lipschitz.network.builder import refusal
from seatrial.models.lipschitz.network.layers import Network

_HEADS = {"softmax": lambda z: z.softmax(1), "log-softmax": lambda z: z.log_softmax(1), "sigmoid": torch.sigmoid}


class _Steps(TorchFunctionMode):
    """Counts the calls that take the input, or anything made from it."""

    def __init__(self, rows: Any):
        super().__init__()
        self.count, self._made = 0, {id(rows): rows}

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        taken: list[int] = []
        fx.node.map_aggregate((arguments, keywords), lambda each: taken.append(id(each)))
        # A trace leaves out a look at an attribute, such as the shape, that nothing uses.
        if not self._made.keys().isdisjoint(taken) and (torch.is_tensor(result) or function.__name__ != "__get__"):
            self.count += 1
            if torch.is_tensor(result):
                self._made[id(result)] = result
        return result


def _run(module: Callable[[Any], Any], rows: Any) -> tuple[Any, int]:
    rows = rows.clone()
    with _Steps(rows) as steps:
        outputs = module(rows)
    return outputs.cpu().double().reshape(len(rows), -1), steps.count


def require_same_runs(root: Any, graph: Any, network: Network, source: str) -> None:
    """The module must match its trace step for step and bit for bit, and the trace must match `network`."""
    like = next(each for each in (*root.parameters(), *root.buffers()) if each.is_floating_point())
    rows = torch.as_tensor(np.random.default_rng(0).normal(size=(5, network.inputs))).to(like)
    try:
        (theirs, steps), (traced, traced_steps) = _run(root, rows), _run(fx.GraphModule(root, graph), rows)
    except Exception as error:  # The user's own forward.
        advice = "Give a module that takes rows, or export it to ONNX."
        raise refusal(source, f"a module that fails on rows of {network.inputs:,} numbers ({error})", advice) from error
    if steps != traced_steps or not np.array_equal(theirs.numpy(), traced.numpy(), equal_nan=True):
        advice = "Give a forward that does not test its input's type, draw random numbers or change its own state."
        raise refusal(source, "a module whose real run differs from its trace", advice)
    ours = torch.as_tensor(network(rows))
    ours = _HEADS[network.head](ours) if network.head else ours
    precision = torch.finfo(like.dtype)
    allowed = max(precision.eps**0.5, 1e-2) * float(ours.abs().max()) + precision.tiny
    # Where the module itself overflows, it shows nothing.
    if theirs.shape != ours.shape or bool(((theirs - ours).abs()[theirs.isfinite()] > allowed).any()):
        raise refusal(source, "a module whose outputs differ from those of its traced layers")
