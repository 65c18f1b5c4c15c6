"""A torch module as a `Network`. Real runs are followed, since the list of its children does not say what it does."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.models.lipschitz.network.builder import MAX_NEURONS, NetworkBuilder, refusal
from seatrial.models.lipschitz.network.layers import Network
from seatrial.models.lipschitz.network.torch_calls import Recorder

_HEADS = {"softmax": lambda z: z.softmax(1), "log-softmax": lambda z: z.log_softmax(1), "sigmoid": torch.sigmoid}
_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
# Sizes that few axes have, so that a reshape which mixes the items seldom keeps the first axis by chance.
_BATCHES = (3, 5)
_GIVE_SHAPE = "Give the shape of one input to as_network, as in input_shape=(3, 32, 32)."


class _FailedRun(InputError):
    """The module itself raised, as it does on an input of the wrong shape."""


def from_torch(module: Any, input_shape: Sequence[int] | None, **reading: bool) -> Network:
    """The module as it runs in evaluation mode. It is left as it was."""
    source = type(module).__name__
    _require_plain(module, source)
    *others, last = _shapes_to_try(module, input_shape, source)
    with _evaluating(module):
        for shape in others:
            with suppress(_FailedRun):
                return _read(module, shape, source, reading)
        return _read(module, last, source, reading)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        # Tensors made for inference do not count their changes in place.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        # A module's own `train` may do more than set the flag, as LoRA's does when it merges weights.
        module.train(modes[module])
        for part, training in modes.items():
            part.training = training


def _require_plain(module: Any, source: str) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise refusal(source, "a TorchScript module", "Give the module that it was made from, or export it to ONNX.")
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in (*module.parameters(), *module.buffers())):
        raise InputError(f"{source} has weights without values.\nLoad them, or run a lazy module once.")
    for name, part in module.named_modules():
        if isinstance(part, _ATTENTION):
            raise refusal(f'{source}, layer "{name or source}"', "attention, whose slope has no limit,")


def _shapes_to_try(module: Any, stated: Sequence[int] | None, source: str) -> list[tuple[int, ...]]:
    if stated is not None:
        if not (np.ndim(stated) == 1 and len(stated) and all(int(size) == size > 0 for size in stated)):
            raise InputError(f"input_shape: expected positive whole numbers, found {stated}.\n{_GIVE_SHAPE}")
        require_within(math.prod(stated), MAX_NEURONS, where=source, unit="inputs", remedy="Use a smaller input.")
        return [tuple(map(int, stated))]
    parts = list(module.modules())
    widths = [getattr(part, "in_features", None) or getattr(part, "num_features", None) for part in parts]
    if not any(widths) or any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in parts):
        raise InputError(f"{source} does not show the size of its input.\n{_GIVE_SHAPE}")
    return [(width,) for width in dict.fromkeys(filter(None, widths))]


def _read(module: Any, shape: tuple[int, ...], source: str, reading: dict[str, bool]) -> Network:
    """Two runs must take the same steps, which shows randomness, changing state and any use of the batch's size."""
    first, second = (_follow(module, (batch, *shape), source, reading) for batch in _BATCHES)
    probe = np.ones((1, first.inputs))
    if not (first.graph.matches(second.graph) and np.array_equal(first.scaled(probe), second.scaled(probe))):
        advice = "Give a forward that does not use the batch's size, draw random numbers or change its own state."
        raise refusal(source, "a module whose steps differ from one run to the next", advice)
    return first


def _follow(module: Any, shape: tuple[int, ...], source: str, reading: dict[str, bool]) -> Network:
    floats = (each for each in (*module.parameters(), *module.buffers()) if each.is_floating_point())
    rows = torch.as_tensor(np.random.default_rng(0).normal(size=shape)).to(next(floats, torch.zeros(1)))
    builder, given = NetworkBuilder(source, math.prod(shape[1:]), **reading), rows.clone()
    recorder = Recorder(builder, given)
    try:
        with ExitStack() as hooks:
            for name, part in module.named_modules():
                hooks.enter_context(part.register_forward_pre_hook(recorder.entering(name, part)))
                hooks.enter_context(part.register_forward_hook(recorder.leaving))
            with recorder:
                output = module(given)
    except Exception as error:  # The user's own forward.
        problem = f"{source} fails on inputs of shape {shape} ({error}).\n{_GIVE_SHAPE}"
        raise recorder.refused or _FailedRun(problem) from error
    recorder.end_at(output)
    # Any forward can ask which mode it is in.
    taken = "rows (n, inputs)" if len(shape) == 2 else f"inputs of shape {shape[1:]}"
    network = builder.finish(assumptions=(f"The module runs in evaluation mode, on {taken}.",), _stated_shape=shape[1:])
    _require_same_outputs(network, rows, output, source)
    return network


def _require_same_outputs(network: Network, rows: Any, output: Any, source: str) -> None:
    theirs, ours = output.cpu().double().reshape(len(rows), -1), torch.as_tensor(network(rows))
    ours = _HEADS[network.head](ours) if network.head else ours
    precision = torch.finfo(rows.dtype)
    allowed = max(precision.eps**0.5, 1e-2) * float(ours.abs().max()) + precision.tiny
    # Where the module itself overflows, it shows nothing.
    if theirs.shape != ours.shape or bool(((theirs - ours).abs()[theirs.isfinite()] > allowed).any()):
        raise refusal(source, "a module whose outputs differ from those of the steps that were read")
