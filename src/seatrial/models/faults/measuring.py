"""Running a language model on windows of text, with and without faults."""

from collections.abc import Sequence
from dataclasses import replace
from glob import escape

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from seatrial.core.arguments import argument
from seatrial.core.arrays import order_digest
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.progress import report_progress
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import as_tokens, context_for, logits_of, spread_windows
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.damage import TOLERANCE, Damage, Survey
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.reach import out_of_reach
from seatrial.models.faults.sites import find_sites
from seatrial.models.faults.tiles import Faults

SWEEP = (0.001, 0.005, 0.02)


def measure(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    checksums: Repair | None = None,
    context: int | None = None,
    windows: int = 64,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
) -> Damage:
    """How much worse a language model predicts under faults.

    With d the faulty less the clean loss of a window, the degradation is exp(mean d) - 1, and its interval is
    that of a paired difference over the windows.

    Args:
        model: Any module that maps token ids to logits, such as a Transformers causal language model.
        tokens: The token ids of a text, in one row.
        faults: How the hardware fails. By default, 2% of the tiles are erased.
        checksums: Check every product, and repair it in this way. See `Injector`.
        context: The tokens in a window. By default 128, or all that the model takes if that is less.
        windows: The most windows to measure on, taken evenly from the text.
        draws: How many times to draw the faults of each window.
        batch_size: The windows in one forward pass. It does not change the result.
        seed: The seed of the faults.

    >>> model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 5))
    >>> measure(model, [0, 1, 2, 3, 4] * 20, Faults(rate=0.0), context=10).degradation.value
    0.0
    """
    faults = faults or Faults()
    cut = _windows(model, tokens, faults, context, windows)
    return _measure_each(model, cut, [faults], checksums, draws, batch_size, seed, "Measuring")[0]


def survey(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    sweep: Sequence[float] = SWEEP,
    site_windows: int = 16,
    tolerance: float = TOLERANCE,
    checksums: Repair | None = None,
    context: int | None = None,
    windows: int = 64,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
) -> Survey:
    """`measure` at the rate of `faults`, at each rate of `sweep`, and with one site failing at a time.

    Each site is measured on `site_windows` of the windows; 0 skips that. The report's fault budget is the rate at
    which the degradation reaches `tolerance`. `model`, `tokens`, `checksums`, `context`, `windows`, `draws`,
    `batch_size` and `seed` are as in `measure`.
    """
    faults, how = faults or Faults(), (checksums, draws, batch_size, seed)
    cut, rates = _windows(model, tokens, faults, context, windows), sorted({faults.rate, *sweep})
    by_rate = _measure_each(model, cut, [replace(faults, rate=rate) for rate in rates], *how, "Measuring")
    sites = {}
    if site_windows:
        names = [site.name for site in find_sites(model, faults.sites)]
        alone = [replace(faults, sites=(escape(name),)) for name in names]
        some = spread_windows(cut.flatten(), cut.shape[1], site_windows)
        by_site = _measure_each(model, some, alone, *how, "Measuring site by site")
        sites = {name: damage for name, damage in zip(names, by_site, strict=True) if damage.tiles}
    return Survey(by_rate[rates.index(faults.rate)], by_rate, sites, tolerance)


def _windows(model: nn.Module, tokens: ArrayLike | Tensor, faults: Faults, context: int | None, most: int) -> Tensor:
    windows = spread_windows(as_tokens(tokens, model), context_for(model, context), most)
    if not faults.sites and (missed := out_of_reach(model, windows[0])):
        raise InputError(
            f"no figure would be the whole model's: {missed}.\n"
            f"To measure the layers that can be reached, name them with {argument('sites')}, as in '*.layers.*'."
        )
    return windows


def _measure_each(
    model: nn.Module,
    windows: Tensor,
    settings: Sequence[Faults],
    checksums: Repair | None,
    draws: int,
    batch_size: int,
    seed: int,
    label: str,
) -> list[Damage]:
    """Several settings beside one clean pass, whose false alarms are counted at the first setting's sites."""
    if min(draws, batch_size) < 1:
        raise InputError(f"draws and batch_size must be at least 1, found {draws} and {batch_size}.")
    injectors = [Injector(model, faults, checksums=checksums, seed=seed) for faults in settings]
    sound = Faults(rate=0, tile=settings[0].tile, sites=settings[0].sites)
    watcher = Injector(model, sound, checksums="recompute" if checksums else None)
    clean = np.empty(len(windows))
    faulty, divergences = np.zeros((2, len(settings), len(windows)))
    with in_mode(model, training=False), torch.no_grad():
        for start in range(0, len(windows), batch_size):
            ids = windows[start : start + batch_size].to(device_of(model))
            numbers = np.arange(start, start + len(ids))
            with watcher._at(numbers):
                reference = _Reference(logits_of(model, ids), ids)
            clean[numbers] = reference.losses
            for index, injector in enumerate(injectors):
                report_progress(label, start * len(settings) + index * len(ids), len(settings) * len(windows))
                for draw in range(draws):
                    with injector._at(numbers, draw):
                        losses, apart = reference.compare(logits_of(model, ids))
                    faulty[index, numbers] += losses / draws
                    divergences[index, numbers] += apart / draws
    report_progress(label, len(settings) * len(windows), len(settings) * len(windows))
    _require_sound_passes(clean, watcher)
    shared = watcher.alarms.total(), bool(checksums), order_digest(windows.cpu().numpy())
    return [
        Damage(faults, clean, losses, apart, each.tiles.total(), each.hits.total(), each.alarms.total(), *shared)
        for faults, losses, apart, each in zip(settings, faulty, divergences, injectors, strict=True)
    ]


class _Reference:
    """The clean prediction of a batch. Windows are compared one at a time, which keeps large vocabularies in cache."""

    def __init__(self, logits: Tensor, ids: Tensor) -> None:
        self.targets = ids[:, 1:, None]
        self.logs = [self._logs(each) for each in logits]
        self.losses = _as_array([self._loss(logs, row) for row, logs in enumerate(self.logs)])

    def compare(self, logits: Tensor) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        losses, apart = [], []
        for row, (clean, each) in enumerate(zip(self.logs, logits, strict=True)):
            logs = self._logs(each)
            losses.append(self._loss(logs, row))
            apart.append(torch.linalg.vecdot(clean.exp(), clean - logs).mean())
        return _as_array(losses), _as_array(apart)

    def _loss(self, logs: Tensor, row: int) -> Tensor:
        return -logs.gather(1, self.targets[row]).mean()

    @staticmethod
    def _logs(logits: Tensor) -> Tensor:
        # The floor keeps a token that the model rules out from making the divergence 0 times infinity.
        return logits[:-1].float().log_softmax(-1).clamp_(min=-1e30)


def _as_array(values: list[Tensor]) -> NDArray[np.float64]:
    return torch.stack(values).cpu().double().numpy()


def _require_sound_passes(clean: NDArray[np.float64], watcher: Injector) -> None:
    if not np.isfinite(clean).all():
        raise InputError("the model's loss is not finite even without faults.\nCheck its weights, or use float32.")
    idle = [name for name, tiles in watcher.tiles.items() if not tiles]
    if len(idle) == len(watcher.tiles):
        raise InputError(f"the model never calls {listing(idle, 3)}, so nothing could fail.\nChoose other sites.")
    if idle:
        warn(f"The model never called {listing(idle, 3)}, so no fault went in there.")
