"""A weight as a stack of matrices of outputs by inputs, with the inputs cut into equal blocks."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from seatrial.optim.sorting import STACKED, TRANSPOSED, Treatment

WIDEST_BLOCK = 2048
_NARROWEST_BLOCK, _MOST_BLOCKS = 64, 4
"""Of the default cut. A basis costs the square of its width, so a wide matrix would cost many times a tall one."""


class Blocks(NamedTuple):
    number: int
    outputs: int
    width: int
    """The inputs in each block. Zeros fill up the last, so that all can be multiplied in one batch."""

    @classmethod
    def of(cls, weight: Tensor, treatment: Treatment, max_block: int | None) -> "Blocks":
        """
        >>> Blocks.of(Tensor(3, 5, 2), "foam", max_block=4), Blocks.of(Tensor(8, 3072, 768), "transposed_experts", None)
        (Blocks(number=3, outputs=3, width=4), Blocks(number=4, outputs=768, width=768))
        """
        shape = weight.shape[treatment in STACKED :]
        outputs = shape[treatment in TRANSPOSED]
        inputs = shape.numel() // outputs
        number = math.ceil(inputs / (max_block or WIDEST_BLOCK))
        if max_block is None:
            number = max(number, min(_MOST_BLOCKS, inputs // max(outputs, _NARROWEST_BLOCK)))
        return cls(number, outputs, math.ceil(inputs / number))

    def cut(self, values: Tensor, treatment: Treatment) -> Tensor:
        """A tensor of the weight's shape as (matrices * number, outputs, width); a view where that is possible."""
        first = int(treatment in STACKED)
        matrices = (values.transpose(first, first + 1) if treatment in TRANSPOSED else values).flatten(first + 1)
        if missing := self.number * self.width - matrices.shape[-1]:
            matrices = functional.pad(matrices, (0, missing))
        if self.number > 1:
            matrices = matrices.view(*matrices.shape[:-1], self.number, self.width).transpose(-2, -3)
        return matrices.reshape(-1, self.outputs, self.width)

    def join(self, blocks: Tensor, like: Tensor, treatment: Treatment) -> Tensor:
        """The inverse of `cut`."""
        first = int(treatment in STACKED)
        shape = (like.transpose(first, first + 1) if treatment in TRANSPOSED else like).shape
        if self.number > 1:
            matrices = blocks.view(-1, *self).transpose(1, 2).flatten(2)
            blocks = matrices[..., : shape[first + 1 :].numel()]
        return blocks.reshape(shape).transpose(first, first + 1) if treatment in TRANSPOSED else blocks.reshape(shape)
