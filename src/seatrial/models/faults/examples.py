"""A classifier's labelled data, taken apart into examples so that no result depends on how it was batched."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from seatrial.core.errors import InputError, listing
from seatrial.engines.devices import seeded

Row = dict[str, Tensor]
"""A batch of one. Positional inputs are named "0", "1" and so on."""

LABELS = "labels"
_SHAPE = 'Give batches of (inputs, labels), or mappings of the model\'s arguments with "labels".'


class Examples:
    """A classifier's labelled batches, which `measure`, `survey` and `harden` take in place of token ids.

    Args:
        batches: A `DataLoader`, a `Dataset`, or any batches. A batch is `(inputs, labels)`, or a mapping of the model's
            arguments with `labels`, which are class numbers. A loader's examples are read as they are needed, in this
            process; other batches are held in memory.
        metric: From logits (examples, classes) and labels, on the CPU, to a score from 0 to 1 for each example. Higher
            is better. By default it is whether the top class is right, so that the mean is the accuracy.

    >>> len(Examples([(torch.zeros(3, 8), torch.tensor([0, 1, 1]))]))
    3
    """

    def __init__(
        self,
        batches: Iterable[Any] | Dataset[Any],
        metric: Callable[[Tensor, Tensor], ArrayLike | Tensor] | None = None,
    ) -> None:
        self.metric = metric
        """As given."""
        self._loader: Any = None
        self._items: Sequence[Any]
        with seeded(0):
            loader = DataLoader(batches) if isinstance(batches, Dataset) else batches
            if isinstance(loader, DataLoader) and _is_indexed(loader):
                # The sampler may leave examples out, as one that makes a split does.
                groups = loader.batch_sampler if loader.batch_size is None else [loader.sampler]
                self._loader, self._items = loader, sorted(index for group in groups or () for index in group)
            else:
                self._items = [row for batch in loader for row in _rows_of(_named(batch))]
        if not self._items:
            raise InputError("there are no examples.\nGive at least one batch; a generator can be read only once.")

    def __len__(self) -> int:
        return len(self._items)

    def _row(self, number: int) -> Row:
        item: Any = self._items[number]
        row: Row = _named(self._loader.collate_fn([self._loader.dataset[item]])) if self._loader else item
        if len(row[LABELS]) != 1:
            raise InputError("the loader makes several examples of one item.\nGive list(loader) instead.")
        return row


def _is_indexed(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _named(batch: Any) -> Row:
    if isinstance(batch, Mapping):
        inputs = {name: each for name, each in batch.items() if name not in (LABELS, "label")}
        if (labels := batch.get(LABELS, batch.get("label"))) is None:
            raise InputError(f'a batch has no "{LABELS}", only {listing(batch)}.\n{_SHAPE}')
    elif isinstance(batch, list | tuple) and len(batch) > 1:
        *given, labels = batch
        is_named = len(given) == 1 and isinstance(given[0], Mapping)
        inputs = dict(given[0]) if is_named else {str(place): each for place, each in enumerate(given)}
    else:
        raise InputError(f"expected a batch with labels, found a {type(batch).__name__}.\n{_SHAPE}")
    row = {name: _tensor(each, name) for name, each in (inputs | {LABELS: labels}).items()}
    classes = row[LABELS][:, 0] if row[LABELS].shape[1:] == (1,) else row[LABELS]
    if classes.ndim != 1 or (classes != classes.long()).any():
        raise InputError(
            f"labels must be one class number for each example, found {classes.dtype} of shape "
            f"{tuple(classes.shape)}.\nFor one-hot labels, give their argmax."
        )
    if wrong := [name for name, each in row.items() if each.shape[:1] != classes.shape]:
        raise InputError(
            f"a batch has {len(classes):,} labels, and an input of shape {tuple(row[wrong[0]].shape)}.\n"
            f"Put the examples on the first axis. {_SHAPE}"
        )
    return row | {LABELS: classes.long()}


def _tensor(values: Any, name: str) -> Tensor:
    try:
        return values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    except (TypeError, ValueError, RuntimeError) as error:
        what = f"input {name}" if name.isdigit() else f'"{name}"'
        raise InputError(f"{what} of a batch is no array of numbers.\nEncode it, or leave it out. {_SHAPE}") from error


def _rows_of(batch: Row) -> list[Row]:
    return [{name: each[row : row + 1] for name, each in batch.items()} for row in range(len(batch[LABELS]))]
