"""Max pools of pairs, spelt out as max(a, b) = (a + b) / 2 + |a - b| / 2.

Taken whole, a pool forgets how its inputs move together. Spelt out, their mean passes exactly, and only their
difference needs a multiplier. Neighbouring pixels mostly move alike, so that difference is small.
"""

import math
from dataclasses import replace

import numpy as np

from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.steps import Activate, Convolution, Graph, MaxPool, Step, Sum, layout
from seatrial.models.lipschitz.network.windows import Window

_ABSOLUTE = Activation("leaky_relu", (-1.0,))


def with_pairs_spelt_out(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """The same function and, for its tensors that move as far as one of `graph`'s or further, that one's number."""
    pools = {tensor: step for tensor, step in enumerate(graph.steps, 1) if _is_of_pairs(step)}
    if not pools:
        return graph, {tensor: tensor for tensor in range(len(graph.steps) + 1)}
    readers, steps, numbers, originals = graph.readers, list[Step](), {0: 0}, {}
    sources = (step.sources[0] for step in pools.values())
    delayed = {each for each in sources if each and readers[each] == 1 and _commutes(graph.steps[each - 1])}
    for tensor, step in enumerate(graph.steps, 1):
        if tensor in delayed:
            numbers[tensor] = numbers[step.sources[0]]
            continue
        if tensor in pools:
            assert isinstance(step, MaxPool)
            _add_pairs(steps, step, numbers[step.sources[0]])
            if step.sources[0] in delayed:
                originals[len(steps)] = tensor
                steps.append(replace(graph.steps[step.sources[0] - 1], sources=(len(steps),), shape=step.shape))
        else:
            steps.append(replace(step, sources=tuple(numbers[each] for each in step.sources)))
        numbers[tensor], originals[len(steps)] = len(steps), tensor
    return Graph(graph.shape, tuple(steps)), originals


def _is_of_pairs(step: Step) -> bool:
    """Whether, on each axis, it takes two real inputs or leaves all as they are."""
    if not isinstance(step, MaxPool):
        return False
    window = step.window
    axes = zip(window.kernel, window.inputs, window.outputs, strict=True)
    fits = all(taps == 2 or (taps == 1 and size == count) for taps, size, count in axes)
    return fits and 2 in window.kernel and bool((window.counts() == math.prod(window.kernel)).all())


def _commutes(step: Step) -> bool:
    """One rising function for all neurons keeps each window's winner, so it can be applied after the pool."""
    if not isinstance(step, Activate):
        return False
    (low, high), by_neuron = step.activation.slopes, step.activation.name == "leaky_relu"
    return low >= 0 and high <= 1 and not (by_neuron and len(step.activation.parameters) > 1)


def _add_pairs(steps: list[Step], pool: MaxPool, source: int) -> None:
    """One axis at a time."""
    channels, whole, sizes = pool.shape[0], pool.window, pool.window.inputs
    for axis in (axis for axis, taps in enumerate(whole.kernel) if taps == 2):
        along = np.arange(len(sizes)) == axis
        pattern = (np.where(along, each, 1).tolist() for each in (whole.kernel, whole.strides, whole.dilations))
        outputs = (*sizes[:axis], whole.outputs[axis], *sizes[axis + 1 :])
        window, shape = replace(Window.of(sizes, *pattern), outputs=outputs), layout(channels, outputs)
        for sign in (1, -1):
            kernel = np.tile([0.5, sign * 0.5], channels).reshape(channels, 1, *window.kernel)
            bias = np.zeros(math.prod(shape))
            steps.append(Convolution(pool.name, (source,), shape, kernel, bias, None, window, channels))
        steps.append(Activate(pool.name, (len(steps),), shape, _ABSOLUTE))
        steps.append(Sum(pool.name, (len(steps) - 2, len(steps)), shape))
        source, sizes = len(steps), outputs
