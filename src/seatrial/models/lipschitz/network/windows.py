"""Where the window of a convolution or a pool lies on its input."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray

Sizes = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Window:
    """On each axis, tap t of output i reads input i * stride + t * dilation - before, or padding if there is none."""

    inputs: Sizes
    outputs: Sizes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes

    @classmethod
    def of(
        cls,
        inputs: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        *,
        ceil: bool = False,
    ) -> "Window":
        """`pads` lists the padding before each axis, then after each. `ceil` keeps a last window that overhangs.

        >>> Window.of([7], [3], strides=[2], pads=[1, 1]).outputs
        (4,)
        """
        rank = len(inputs)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        if not rank or min(*kernel, *strides, *dilations) < 1 or len(pads) != 2 * rank:
            raise ValueError(f"a window of {tuple(kernel)} does not fit an input of {tuple(inputs)}")
        outputs = []
        for size, taps, stride, dilation, before, after in zip(
            inputs, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
        ):
            room = size + before + after - dilation * (taps - 1) - 1
            last = -(-room // stride) if ceil else room // stride
            outputs.append(last + (not ceil or last * stride < size + before))
        if min(outputs) < 1:
            raise ValueError(f"a window of {tuple(kernel)} does not fit an input of {tuple(inputs)}")
        return cls(*(tuple(map(int, each)) for each in (inputs, outputs, kernel, strides, dilations, pads[:rank])))

    def offsets(self, axis: int) -> NDArray[np.int64]:
        """What each tap of output 0 reads."""
        return np.arange(self.kernel[axis]) * self.dilations[axis] - self.before[axis]

    def reads(self, axis: int) -> NDArray[np.int64]:
        """The input position for each output and tap."""
        return np.arange(self.outputs[axis])[:, None] * self.strides[axis] + self.offsets(axis)

    def taps(self) -> Iterator[tuple[Sizes, tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap that touches the input, the outputs at which it does, and the inputs that it reads there."""
        by_axis = []
        for axis, (size, stride) in enumerate(zip(self.inputs, self.strides, strict=True)):
            found = []
            for tap, offset in enumerate(self.offsets(axis).tolist()):
                first, stop = max(0, -(offset // stride)), min(self.outputs[axis], (size - 1 - offset) // stride + 1)
                if first < stop:
                    read = slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)
                    found.append((tap, slice(first, stop), read))
            by_axis.append(found)
        for each in product(*by_axis):
            tap_index, written, taken = zip(*each, strict=True)
            yield tap_index, written, taken

    def counts(self, after: Sequence[int] | None = None) -> NDArray[np.int64]:
        """How many taps of each output lie on the input or, given the padding `after` it, on that or its padding."""
        by_axis = []
        for axis, size in enumerate(self.inputs):
            low, high = (0, size) if after is None else (-self.before[axis], size + after[axis])
            by_axis.append(((self.reads(axis) >= low) & (self.reads(axis) < high)).sum(axis=1))
        return reduce(np.multiply.outer, by_axis)

    @property
    def overlap(self) -> int:
        """The most windows that share one input."""
        reads = [self.reads(axis) for axis in range(len(self.inputs))]
        inside = (each[(each >= 0) & (each < size)] for each, size in zip(reads, self.inputs, strict=True))
        return math.prod(int(np.bincount(each).max()) for each in inside)
