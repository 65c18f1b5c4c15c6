"""What a model is run on and scored by: the next tokens of a text, or the labels of examples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn import functional

from seatrial.core.arguments import argument
from seatrial.core.arrays import order_digest
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.wording import count
from seatrial.engines.devices import device_of, in_mode, seeded
from seatrial.engines.language import (
    Batch,
    as_tokens,
    context_for,
    logits_of,
    random_batches,
    require_unseen,
    spread_windows,
)
from seatrial.engines.precision import fingerprint
from seatrial.models.faults.examples import LABELS, Examples, Row

Data: TypeAlias = ArrayLike | Tensor | Examples
NO_TARGET = -100
USUAL_WINDOWS = 64
_WAITING_BATCHES, _SEARCHED, _PROBED = 32, 4096, 4


@dataclass(frozen=True, slots=True)
class Text:
    tokens: Tensor
    context: int

    def __len__(self) -> int:
        return len(self.tokens) // self.context

    def spread(self, most: int | None) -> "Text":
        """So many windows, taken evenly."""
        return replace(self, tokens=spread_windows(self.tokens, self.context, most or USUAL_WINDOWS).flatten())

    def batches(self, size: int) -> Iterator[Batch]:
        """To measure on. `window` numbers the rows, and so chooses their faults."""
        windows = spread_windows(self.tokens, self.context)
        for numbers in torch.arange(len(windows)).split(size):
            yield {"input_ids": windows[numbers], "window": numbers}

    def training_batches(self, size: int, seed: int) -> Callable[[int], Batch]:
        return random_batches(self.tokens, self.context, size, seed)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """(rows, positions, classes)."""
        return logits_of(model, batch["input_ids"])

    def targets(self, batch: Batch) -> Tensor:
        """(rows, positions)."""
        return functional.pad(batch["input_ids"][:, 1:], (0, 1), value=NO_TARGET)

    def identity(self, rows: int, seed: int) -> dict[str, Any]:
        return {"text": fingerprint([self.tokens])}

    def order(self, seen: list[str]) -> str:
        return order_digest(spread_windows(self.tokens, self.context).numpy())


@dataclass(frozen=True, slots=True)
class Classification:
    """As `Text`. An example has one position."""

    examples: Examples
    numbers: NDArray[np.intp]
    padding: int
    classes: int = 0

    def __len__(self) -> int:
        return len(self.numbers)

    def spread(self, most: int | None) -> "Classification":
        kept = min(len(self), most or len(self))
        return replace(self, numbers=self.numbers[np.arange(kept) * len(self) // kept])

    def row(self, place: int, seed: int | None = None) -> Row:
        """A data set that crops or flips at random does so by `seed`, and without one always in the same way."""
        number = int(self.numbers[place])
        with seeded(number if seed is None else seed):
            row = self.examples._row(number)
        if self.classes and not 0 <= (label := int(row[LABELS])) < self.classes:
            raise InputError(
                f"example {number:,} has the label {label}, and the model has {self.classes:,} classes.\n"
                "Number them from 0, as the model does."
            )
        return row

    def batches(self, size: int) -> Iterator[Batch]:
        """Only examples of one shape share a batch. Padding would have tiles too, and their NaN would spread."""
        waiting: dict[Any, list[Row]] = {}
        for place in range(len(self)):
            row = self.row(place) | {"window": torch.tensor([place])}
            waiting.setdefault(tuple((name, each.shape) for name, each in row.items()), []).append(row)
            fullest = max(waiting, key=lambda shape: len(waiting[shape]))
            if len(waiting[fullest]) == size or sum(map(len, waiting.values())) > _WAITING_BATCHES * size:
                yield self._stacked(waiting.pop(fullest))
        yield from map(self._stacked, waiting.values())

    def training_batches(self, size: int, seed: int) -> Callable[[int], Batch]:
        epoch = lru_cache(maxsize=2)(partial(self._epoch, seed))

        def batch(step: int) -> Batch:
            serials = range(step * size, (step + 1) * size)
            rows = [self.row(epoch(each // len(self))[each % len(self)], hash((seed, each))) for each in serials]
            return self._stacked(rows) | {"window": torch.tensor(serials)}

        return batch

    def _epoch(self, seed: int, number: int) -> NDArray[np.intp]:
        return np.random.default_rng([seed, number]).permutation(len(self))

    def _stacked(self, rows: list[Row]) -> Row:
        stacked = {}
        for name in rows[0]:
            parts = [row[name][0] for row in rows]
            if len({each.shape for each in parts}) == 1:
                stacked[name] = torch.stack(parts)
            elif "attention_mask" in rows[0] and len({each.shape[1:] for each in parts}) == 1:
                fill = self.padding if name == "input_ids" else 0
                stacked[name] = nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=fill)
            else:
                raise InputError(
                    "the training examples differ in shape, and have no attention_mask to be padded by.\n"
                    "Bring them to one size."
                )
        return stacked

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
        inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in batch.items()}
        rows = len(inputs.pop(LABELS))
        del inputs["window"]
        given = [inputs.pop(name) for name in list(inputs) if name.isdigit()]
        # A decoder's cache would be written twice by a checkpointed block.
        uncached = {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) is True else {}
        with _with_padding_token(model, inputs) as padded:
            output = model(*given, **padded, **uncached)
        logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != rows or logits.shape[1] < 2:
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
            raise InputError(
                f"a classifier must return logits of shape (examples, classes), found {found}.\n"
                "Wrap it in a module that does. A single logit z stands for the two logits (0, z)."
            )
        return logits[:, None]

    def targets(self, batch: Batch) -> Tensor:
        return batch[LABELS][:, None]

    def scores(self, logits: Tensor, labels: Tensor) -> NDArray[np.float64]:
        """From logits (rows, classes) on the CPU. An output that is not finite is no answer, and scores 0."""
        is_answer, scores = is_finite(logits), np.zeros(len(labels))
        if is_answer.any():
            given, metric = (logits[is_answer], labels[is_answer]), self.examples.metric
            found = np.asarray(metric(*given) if metric else given[0].argmax(1) == given[1], dtype=np.float64)
            if found.shape != given[1].shape or not ((found >= 0) & (found <= 1)).all():
                raise InputError(
                    f"the metric must give each of {count(len(given[1]), 'example')} a score from 0 to 1, found "
                    f"{np.array2string(found, threshold=4, edgeitems=2)}.\nReturn the scores, and not their mean."
                )
            scores[is_answer.numpy()] = found
        return scores

    def identity(self, rows: int, seed: int) -> dict[str, Any]:
        """Of a run that trains on so many `rows`. Only the examples that it gets to are read."""
        reached = replace(self, numbers=self.numbers[self._epoch(seed, 0)[:rows]])
        return {"examples": [len(self), order_digest(reached.digests())]}

    def order(self, seen: list[str]) -> str:
        return order_digest(seen)

    def digests(self) -> list[str]:
        return [digest(self.row(place)) for place in range(len(self))]


Task = Text | Classification


def _text_config(model: nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


@contextmanager
def _with_padding_token(model: nn.Module, inputs: Row) -> Iterator[Row]:
    """A decoder classifies a row at its last token that is no padding, and without such a token takes no batch."""
    config = _text_config(model)
    if getattr(config, "pad_token_id", 0) is not None or "input_ids" not in inputs:
        yield inputs
        return
    tokens = inputs["input_ids"]
    is_own = inputs.get("attention_mask", torch.ones_like(tokens)) != 0
    ends = tokens.gather(1, is_own.cumsum(1).argmax(1, keepdim=True))
    config.pad_token_id = min(set(range(len(tokens) + 1)) - set(ends.flatten().tolist()))
    try:
        yield inputs | {"input_ids": tokens.masked_fill(~is_own, config.pad_token_id)}
    finally:
        config.pad_token_id = None


def is_finite(logits: Tensor) -> Tensor:
    """For each row. A class that is ruled out may have a logit of minus infinity."""
    return logits.amax(-1).isfinite()


def digest(row: Batch) -> str:
    """Of one example, without the padding that its batch gave it."""
    mask = row.get("attention_mask")
    own = (row[name] for name in sorted(row) if name != "window")
    return fingerprint(each[mask != 0] if mask is not None and each.shape == mask.shape else each for each in own)


def on_device(batch: Batch, model: nn.Module) -> Batch:
    return {name: values.to(device_of(model)) for name, values in batch.items()}


def task_of(model: nn.Module, data: Data, context: int | None) -> Task:
    if not isinstance(data, Examples):
        if isinstance(data, torch.utils.data.DataLoader | torch.utils.data.Dataset):
            raise InputError("tokens must be integers.\nFor a classifier, give its batches as Examples(batches).")
        return Text(as_tokens(data, model), context_for(model, context))
    if context is not None:
        raise InputError(f"{argument('context')} cuts a text into windows, and examples are whole.\nLeave it out.")
    padding = getattr(_text_config(model), "pad_token_id", None) or 0
    task = Classification(data, np.arange(len(data)), padding)
    with in_mode(model, training=False), torch.no_grad():
        some = task.spread(_PROBED).batches(1)
        outputs = torch.cat([task.logits(model, on_device(batch, model))[:, 0] for batch in some]).float()
    if (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 0.01).all():
        raise InputError("the model returns probabilities, and the loss needs logits.\nLeave its last softmax out.")
    return replace(task, classes=outputs.shape[1])


def measured_part(task: Task, windows: int | None) -> Task:
    require_range(1, windows=windows)
    return task.spread(windows)


def require_held_out(training: Task, held_out: Task) -> None:
    if isinstance(training, Text) and isinstance(held_out, Text):
        require_unseen(training.tokens, held_out.tokens)
        return
    if isinstance(training, Text) or isinstance(held_out, Text):
        raise InputError("the training and the held-out data differ in kind.\nGive token ids or Examples for both.")
    searched, held = training.spread(_SEARCHED), set(held_out.digests())
    if not (shared := len(held.intersection(searched.digests()))):
        return
    leak = f"at least {shared:,} of the {len(held):,} different held-out examples are also trained on"
    if shared * len(training) / len(searched) >= len(held) / 2:
        raise InputError(
            f"{leak}, so their figures would flatter the trained model.\nGive others as {argument('held_out')}."
        )
    warn(f"{leak.capitalize()}, which flatters the trained model.")
