"""Running a language model on windows of text, with and without faults, once faults are known to reach all of it."""

from collections.abc import Sequence
from dataclasses import replace
from glob import escape
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.core.arguments import argument
from seatrial.core.arrays import order_digest
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.progress import report_progress
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import as_tokens, context_for, logits_of, spread_windows
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.damage import TOLERANCE, Damage, Survey
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.sites import find_sites
from seatrial.models.faults.tiles import Faults

SWEEP = (0.001, 0.005, 0.02)
MOST_UNREACHED = 0.01
"""Of the multiplied weights. A hybrid model's short convolutions, which its kernels apply directly, stay below it."""

_PRODUCTS = ("mm", "mv", "matmul", "linear", "convolution", "attention", "transformer", "rnn")
_COPIES = ("_to_copy", "clone", "index", "index_select", "cat", "stack")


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
    require_range(0, site_windows=site_windows, tolerance=tolerance)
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
    require_range(1, windows=most)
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
    require_range(1, draws=draws, batch_size=batch_size)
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
                reference = [*map(_log_probabilities, logits_of(model, ids))]
            clean[numbers] = torch.stack([*map(_loss, reference, ids)]).tolist()
            for index, injector in enumerate(injectors):
                report_progress(label, start * len(settings) + index * len(ids), len(settings) * len(windows))
                for draw in range(draws):
                    with injector._at(numbers, draw):
                        losses, apart = _compared(logits_of(model, ids), ids, reference)
                    faulty[index, numbers] += losses / draws
                    divergences[index, numbers] += apart / draws
    report_progress(label, len(settings) * len(windows), len(settings) * len(windows))
    _require_sound_passes(clean, watcher)
    shared = watcher.alarms.total(), bool(checksums), order_digest(windows.cpu().numpy())
    return [
        Damage(faults, clean, losses, apart, each.tiles.total(), each.hits.total(), each.alarms.total(), *shared)
        for faults, losses, apart, each in zip(settings, faulty, divergences, injectors, strict=True)
    ]


def _log_probabilities(logits: Tensor) -> Tensor:
    # The floor keeps a token that the model rules out from making the divergence 0 times infinity.
    return logits[:-1].float().log_softmax(-1).clamp_(min=-1e30)


def _compared(logits: Tensor, ids: Tensor, clean: list[Tensor]) -> NDArray[np.float64]:
    """Each window's loss, and its KL from `clean`. One window at a time keeps a large vocabulary in cache."""
    rows = [
        torch.stack([_loss(logs, window), torch.linalg.vecdot(due.exp(), due - logs).mean()])
        for logs, window, due in zip(map(_log_probabilities, logits), ids, clean, strict=True)
    ]
    return torch.stack(rows).T.cpu().double().numpy()


def _loss(logs: Tensor, window: Tensor) -> Tensor:
    return -logs.gather(1, window[1:, None]).mean()


def _require_sound_passes(clean: NDArray[np.float64], watcher: Injector) -> None:
    if not np.isfinite(clean).all():
        raise InputError("the model's loss is not finite even without faults.\nCheck its weights, or use float32.")
    idle = [name for name, tiles in watcher.tiles.items() if not tiles]
    if len(idle) == len(watcher.tiles):
        raise InputError(f"the model never calls {listing(idle, 3)}, so nothing could fail.\nChoose other sites.")
    if idle:
        warn(f"The model never called {listing(idle, 3)}, so no fault went in there.")


def out_of_reach(model: nn.Module, window: Tensor) -> str | None:
    """In words, the products that no fault can enter, if they hold over 1% of the multiplied weights."""
    weights = {name: each for name, each in model.named_parameters() if each.ndim > 1}
    watcher, injector = _Watcher(weights), Injector(model, Faults(rate=0))
    with in_mode(model, training=False), torch.no_grad(), injector, watcher:
        logits_of(model, window[None].to(device_of(model)))
    reached = {
        id(getattr(site.layer, site.parameter or "weight")) for site in find_sites(model) if injector.tiles[site.name]
    }
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    body = {name: each for name, each in weights.items() if each is not getattr(head, "weight", None)}
    missed = [name for name, each in body.items() if name in watcher.multiplied and id(each) not in reached]
    size = sum(each.numel() for each in body.values() if id(each) in reached)
    lost = sum(body[name].numel() for name in missed)
    if lost <= MOST_UNREACHED * (size + lost):
        return None
    return f"faults reach {size / (size + lost):.0%} of the weights that it multiplies by, and not {listing(missed, 3)}"


class _Watcher(TorchDispatchMode):
    """Follows each weight through views, which share its storage, and through copies."""

    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.multiplied: set[str] = set()
        self._names = {_storage(each): {name} for name, each in weights.items()}
        self._copies: list[Tensor] = []  # Held, so that no activation takes the place of one.

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        output = operator(*arguments, **(named or {}))
        given = [each for one in arguments for each in (one if isinstance(one, list | tuple) else [one])]
        tensors = [each for each in given if isinstance(each, Tensor)]
        if names := set().union(*(self._names.get(_storage(each), ()) for each in tensors)):
            name = operator.overloadpacket.__name__
            if operator.namespace != "aten" or any(word in name for word in _PRODUCTS):
                self.multiplied |= names
            elif name in _COPIES and all(_storage(each) in self._names for each in tensors if each.is_floating_point()):
                self._names[_storage(output)] = names
                self._copies.append(output)
        return output


def _storage(values: Tensor) -> int:
    return values.untyped_storage().data_ptr()
