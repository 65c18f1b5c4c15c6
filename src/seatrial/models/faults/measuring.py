"""Running a model on windows of text or on labelled examples, with and without faults."""

from collections.abc import Sequence
from dataclasses import replace
from glob import escape
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from seatrial.core.arguments import argument
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.progress import report_progress
from seatrial.engines.devices import in_mode
from seatrial.engines.language import Batch
from seatrial.engines.wide_products import wide_products
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.damage import TOLERANCE, ClassifierDamage, Damage, Survey
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.reach import out_of_reach
from seatrial.models.faults.sites import find_sites
from seatrial.models.faults.tasks import Data, Task, Text, digest, is_finite, measured_part, on_device, task_of
from seatrial.models.faults.tiles import Faults

SWEEP = (0.001, 0.005, 0.02)
_LOGITS_AT_ONCE = 1 << 20
"""Or one window's, if that is more. It keeps a large vocabulary in cache."""


def measure(
    model: nn.Module,
    tokens: Data,
    faults: Faults | None = None,
    *,
    checksums: Repair | None = None,
    context: int | None = None,
    windows: int | None = None,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
) -> Damage:
    """How much worse a language model or a classifier predicts under faults.

    With d the faulty less the clean loss of a window, a language model's degradation is exp(mean d) - 1. A classifier's
    is the fall in its accuracy. Either has the interval of a paired difference.

    Args:
        model: Any module that maps token ids, or the inputs of the examples, to logits.
        tokens: The token ids of a text, in one row. For a classifier, its `Examples`.
        faults: How the hardware fails. By default, 2% of the tiles are erased.
        checksums: Check every product, and repair it in this way. See `Injector`.
        context: The tokens in a window. By default 128, or all that the model takes if that is less.
        windows: The most windows or examples to measure on, taken evenly. By default 64 windows, or all examples.
        draws: How many times to draw the faults of each window or example.
        batch_size: The windows or examples in one forward pass. It does not change the result.
        seed: The seed of the faults.

    >>> model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 5))
    >>> measure(model, [0, 1, 2, 3, 4] * 20, Faults(rate=0.0), context=10).degradation.value
    0.0
    """
    faults = faults or Faults()
    task = _reached_task(model, tokens, faults, context, windows)
    return _measure_each(model, task, [faults], checksums, draws, batch_size, seed, "Measuring")[0]


def survey(
    model: nn.Module,
    tokens: Data,
    faults: Faults | None = None,
    *,
    sweep: Sequence[float] = SWEEP,
    site_windows: int = 16,
    tolerance: float = TOLERANCE,
    checksums: Repair | None = None,
    context: int | None = None,
    windows: int | None = None,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
) -> Survey:
    """`measure` at the rate of `faults`, at each rate of `sweep`, and with one site failing at a time.

    Each site is measured on `site_windows` of the windows or examples; 0 skips that. The report's fault budget is the
    rate at which the degradation reaches `tolerance`. `model`, `tokens`, `checksums`, `context`, `windows`, `draws`,
    `batch_size` and `seed` are as in `measure`.
    """
    require_range(0, site_windows=site_windows, tolerance=tolerance)
    faults, how = faults or Faults(), (checksums, draws, batch_size, seed)
    task, rates = _reached_task(model, tokens, faults, context, windows), sorted({faults.rate, *sweep})
    by_rate = _measure_each(model, task, [replace(faults, rate=rate) for rate in rates], *how, "Measuring")
    sites = {}
    if site_windows:
        names = list(dict.fromkeys(site.name for site in find_sites(model, faults.sites)))
        alone = [replace(faults, sites=(escape(name),)) for name in names]
        by_site = _measure_each(model, task.spread(site_windows), alone, *how, "Measuring site by site")
        sites = {name: damage for name, damage in zip(names, by_site, strict=True) if damage.tiles}
    return Survey(by_rate[rates.index(faults.rate)], by_rate, sites, tolerance)


def _reached_task(model: nn.Module, data: Data, faults: Faults, context: int | None, windows: int | None) -> Task:
    task = measured_part(task_of(model, data, context), windows)
    if not faults.sites and (missed := out_of_reach(model, task)):
        raise InputError(
            f"no figure would be the whole model's: {missed}.\n"
            f"To measure the layers that can be reached, name them with {argument('sites')}, as in '*.layers.*'."
        )
    return task


def _measure_each(
    model: nn.Module,
    task: Task,
    settings: Sequence[Faults],
    checksums: Repair | None,
    draws: int,
    batch_size: int,
    seed: int,
    label: str,
) -> list[Damage]:
    """Several settings beside one clean pass, whose false alarms are counted at the first setting's sites."""
    require_range(1, draws=draws, batch_size=batch_size)
    injectors = [Injector(model, faults, checksums=checksums, seed=seed) for faults in settings]
    watcher = Injector(model, replace(settings[0], rate=0), checksums="recompute" if checksums else None)
    watcher._share_checksums(*injectors)
    clean, faulty = np.empty((4, len(task))), np.zeros((len(settings), 4, len(task)))
    seen, done = [""] * len(task), 0
    labels, guesses = np.zeros((2, len(task)), np.intp)
    with in_mode(model, training=False), torch.no_grad(), wide_products(model):
        for given in task.batches(batch_size):
            batch, numbers = on_device(given, model), given["window"].numpy()
            for row, number in enumerate(() if isinstance(task, Text) else numbers):
                seen[number] = digest({name: each[row : row + 1] for name, each in given.items()})
            with watcher._at(batch["window"]):
                reference = _Reference(task, batch, task.logits(model, batch))
            clean[:, numbers] = reference.own
            if reference.answers is not None:
                labels[numbers], guesses[numbers] = task.targets(given)[:, 0].numpy(), reference.answers.numpy()
            for index, injector in enumerate(injectors):
                report_progress(label, done + index * len(numbers), len(settings) * len(task))
                for draw in range(draws):
                    with injector._at(batch["window"], draw):
                        faulty[index][:, numbers] += reference.compared(task.logits(model, batch))
            del reference
            done += len(settings) * len(numbers)
    report_progress(label, done, done)
    _require_sound_passes(clean[0], watcher)
    shared = watcher.alarms.total(), bool(checksums), task.order(seen), checksums == "recompute"
    damages: list[Damage] = []
    for faults, (losses, apart, scores, changed), each in zip(settings, faulty / draws, injectors, strict=True):
        found: Any = (
            faults,
            clean[0],
            losses,
            apart,
            each.tiles.total(),
            each.hits.total(),
            each.alarms.total(),
            *shared,
        )
        if isinstance(task, Text):
            damages.append(Damage(*found))
            continue
        chance = None if task.examples.metric else _chance(labels, guesses, task.classes)
        answers = {"clean_scores": clean[2], "faulty_scores": scores, "changed": changed}
        damages.append(ClassifierDamage(*found, chance=chance, **answers))
    return damages


def _chance(labels: NDArray[np.intp], answers: NDArray[np.intp], classes: int) -> float:
    """The accuracy of guessing evenly, or of the model's own answers in a random order, as in Cohen's kappa."""
    due, given = (np.bincount(each, minlength=classes) / len(each) for each in (labels, answers))
    return max(1 / classes, float(due @ given))


class _Reference:
    """A batch's clean predictions. A row's figures are its loss, its KL, its score, and whether its answer moved."""

    def __init__(self, task: Task, batch: Batch, logits: Tensor) -> None:
        self._task, self._rows = task, max(1, _LOGITS_AT_ONCE // logits[0].numel())
        self._scored = slice(-1 if isinstance(task, Text) else None)
        self._targets = task.targets(batch)[:, self._scored, None].to(logits.device).split(self._rows)
        self._logs = [*map(self._log_probabilities, logits.split(self._rows))]
        self.answers = None if isinstance(task, Text) else logits[:, 0].argmax(1).cpu()
        self.own = self._figures(logits, torch.cat([*map(_loss, self._logs, self._targets)])[None])

    def compared(self, logits: Tensor) -> NDArray[np.float64]:
        parts = zip(map(self._log_probabilities, logits.split(self._rows)), self._targets, self._logs, strict=True)
        columns = [
            torch.stack([_loss(logs, targets), torch.linalg.vecdot(due.exp(), due - logs).mean(1)])
            for logs, targets, due in parts
        ]
        return self._figures(logits, torch.cat(columns, dim=1))

    def _figures(self, logits: Tensor, first: Tensor) -> NDArray[np.float64]:
        figures = np.zeros((4, len(logits)))
        figures[: len(first)] = first.cpu().numpy()
        if not isinstance(self._task, Text):
            outputs = logits[:, 0].float().cpu()
            figures[2] = self._task.scores(outputs, torch.cat(self._targets).flatten().cpu())
            figures[3] = ((outputs.argmax(1) != self.answers) | ~is_finite(outputs)).numpy()
        return figures

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        # The floor keeps a class that the model rules out from making the divergence 0 times infinity.
        return logits[:, self._scored].float().log_softmax(-1).clamp_(min=-1e30)


def _loss(logs: Tensor, targets: Tensor) -> Tensor:
    return -logs.gather(2, targets).mean((1, 2))


def _require_sound_passes(clean: NDArray[np.float64], injector: Injector) -> None:
    if not np.isfinite(clean).all():
        raise InputError("the model's loss is not finite even without faults.\nCheck its weights, or use float32.")
    idle = [name for name, tiles in injector.tiles.items() if not tiles]
    if len(idle) == len(injector.tiles):
        raise InputError(f"the model never calls {listing(idle, 3)}, so nothing could fail.\nChoose other sites.")
    if idle:
        warn(f"The model never called {listing(idle, 3)}, so no fault went in there.")
