"""A weight as a matrix of outputs by inputs, with the inputs cut into equal blocks."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class Blocks(NamedTuple):
    number: int
    outputs: int
    width: int
    """The inputs in each block. Zeros fill up the last, so that all can be multiplied in one batch."""

    @classmethod
    def of(cls, weight: Tensor, transposed: bool, max_block: int) -> "Blocks":
        """
        >>> Blocks.of(Tensor(3, 5, 2), transposed=False, max_block=4)
        Blocks(number=3, outputs=3, width=4)
        """
        outputs = weight.shape[1 if transposed else 0]
        inputs = weight.numel() // outputs
        number = math.ceil(inputs / max_block)
        return cls(number, outputs, math.ceil(inputs / number))

    def cut(self, values: Tensor, transposed: bool) -> Tensor:
        """A tensor of the weight's shape as (number, outputs, width); a view where that is possible."""
        matrix = (values.transpose(0, 1) if transposed else values).flatten(1)
        if missing := self.number * self.width - matrix.shape[1]:
            matrix = functional.pad(matrix, (0, missing))
        return matrix.unflatten(1, (self.number, self.width)).transpose(0, 1)

    def join(self, blocks: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """The inverse of `cut`."""
        matrix = blocks.transpose(0, 1).flatten(1)[:, : weight.numel() // self.outputs]
        if transposed:
            return matrix.reshape(weight.transpose(0, 1).shape).transpose(0, 1)
        return matrix.reshape(weight.shape)
