"""Forward hooks that put faults into a model's products for as long as a `with` block lasts."""

import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.models.faults import masks
from seatrial.models.faults.checksums import Checksums, Repair
from seatrial.models.faults.experts import intercepted
from seatrial.models.faults.sites import Site, find_sites
from seatrial.models.faults.tiles import Faults, Keys, corrupt, failing, keyed, tile_keys

_TILES_AT_ONCE = 1 << 21


@dataclass(frozen=True, slots=True)
class _Draw:
    """The faults of one pass."""

    key: Keys
    windows: Tensor | None = None
    """The number of each row of the batch. Without them, rows count from 0."""
    ahead: dict[Any, masks.Mask] = field(default_factory=dict)
    """On an accelerator, masks for the sites that are still to run."""


class Injector:
    """Makes `model` fail inside `with injector:`, anew at each call. Nothing is copied, and nothing stays behind.

    `faults` says how it fails, and `seed` fixes which tiles do.
    With `checksums`, every product is checked after its faults, and a wrong strip is erased (`"strip"`), erased with
    its whole tile (`"tile"`) or computed again (`"recompute"`). With gradient checkpointing, call `backward` inside
    the block and before the next call of the model.

    >>> layer = nn.Linear(32, 32, bias=False)
    >>> with Injector(layer, Faults(rate=1.0)) as injector:
    ...     layer(torch.ones(2, 16, 32)).any().item(), injector.hits.total()
    (False, 4)
    """

    def __init__(
        self, model: nn.Module, faults: Faults | None = None, *, checksums: Repair | None = None, seed: int = 0
    ) -> None:
        require_choice((None, *get_args(Repair)), checksums=checksums)
        self._model, self._faults, self._repair = model, faults or Faults(), checksums
        self._sites = find_sites(model, self._faults.sites)
        self.tiles: Counter[str] = Counter({site.name: 0 for site in self._sites})
        """The tiles computed so far, by site."""
        self._hits: dict[str, Tensor | int] = {}
        self._alarms: dict[str, Tensor | int] = {}
        self._checks = {
            site.layer: Checksums(site, self._faults.tile) for site in self._sites if checksums and not site.parameter
        }
        self._root, self._calls = keyed(seed, 0), 0
        self._draw: _Draw | None = None
        self._replayed: dict[int, _Draw | None] = {}
        self._hooks: ExitStack | None = None

    @property
    def hits(self) -> Counter[str]:
        """The tiles that failed, by site. They are counted on the device, so reading them waits for it."""
        return Counter({name: int(count) for name, count in self._hits.items()})

    @property
    def alarms(self) -> Counter[str]:
        """The strips that the checksums found wrong, likewise."""
        return Counter({name: int(count) for name, count in self._alarms.items()})

    def __enter__(self) -> Self:
        hooks = self._install()
        hooks.enter_context(self._model.register_forward_pre_hook(self._draw_afresh))
        self._draw = _Draw(keyed(self._root, self._calls))
        return self

    def __exit__(self, *error: object) -> None:
        assert self._hooks is not None
        self._hooks.close()
        self._hooks, self._draw, self._replayed = None, None, {}

    def _install(self) -> ExitStack:
        if self._hooks is not None:
            raise InputError("this injector is already on.\nTo mix kinds of fault, nest two injectors.")
        self._hooks = ExitStack()
        inner: dict[nn.Module, list[Site]] = {}
        for site in self._sites:
            if site.parameter:
                inner.setdefault(site.runner, []).append(site)
                continue
            hook = partial(self._fail, site)
            # First in line, so that other hooks see what the next layer will.
            self._hooks.enter_context(site.runner.register_forward_hook(hook, prepend=True, with_kwargs=True))
        for owner, sites in inner.items():
            self._hooks.enter_context(intercepted(owner, sites, self._corrupted, self._windows_now))
        return self._hooks

    @contextmanager
    def _standing_by(self) -> Iterator[None]:
        """The hooks are on, and only a `_pass` meets faults."""
        self._install()
        try:
            yield
        finally:
            self.__exit__()

    @contextmanager
    def _at(self, windows: ArrayLike | Tensor, draw: int = 0) -> Iterator[Self]:
        """Like `with injector:`, but row i of a batch always gets the faults of the numbers (`windows[i]`, `draw`)."""
        with self._standing_by():
            self._draw = _Draw(keyed(self._root, draw), torch.as_tensor(windows).long())
            yield self

    @contextmanager
    def _pass(self, windows: Tensor | None, draw: int = 0) -> Iterator[None]:
        """While `_standing_by`: a pass with the faults of `_at`, or without `windows` a clean one, to backpropagate.

        Activation checkpointing runs a block again then, between the blocks of other passes. It first unpacks the
        block's saved inputs, which is the cue to bring back the faults that they were saved under.
        """
        own = None if windows is None else _Draw(keyed(self._root, draw), windows)

        def replay(saved: Any = None) -> Any:
            self._replayed[threading.get_ident()] = own  # Each device's backward pass has a thread of its own.
            return saved

        replay()
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, replay):
            yield

    def _share_checksums(self, *others: "Injector") -> None:
        """For injectors at some of these sites, while the weights stay as they are: each is summed only once."""
        for check in self._checks.values():
            check.are_weights_fixed = True
        for other in others:
            other._checks |= self._checks

    def _now(self) -> _Draw | None:
        return self._replayed.get(threading.get_ident(), self._draw)

    def _windows_now(self) -> Tensor | None:
        return draw.windows if (draw := self._now()) else None

    def _draw_afresh(self, *call: object) -> None:
        self._draw = _Draw(keyed(self._root, self._calls))
        self._calls += 1

    def _fail(self, site: Site, module: nn.Module, arguments: Any, named: Any, returned: Any) -> Any:
        output = returned[0] if isinstance(returned, tuple) else returned
        if output.numel() == 0 or self._now() is None:
            return None
        inputs = (*arguments, *named.values())[0].to(output.device)
        with site.loaded():
            faulty = site.as_returned(self._corrupted(site, inputs, site.columns_last(output)))
        return (faulty, *returned[1:]) if isinstance(returned, tuple) else faulty

    def _corrupted(
        self, site: Site, inputs: Tensor, output: Tensor, expert: int | None = None, windows: Tensor | None = None
    ) -> Tensor:
        if (draw := self._now()) is None:
            return output
        windows, faults = _windows_of(output, draw) if windows is None else windows, self._faults
        product = output.reshape(len(windows), -1, output.shape[-1])
        hits: Tensor | int = 0
        if faults.rate and masks.is_on_host(product):
            sequences = keyed(_keys(draw, [site], expert), windows.cpu().numpy())
            keys = tile_keys(sequences, product.shape, faults.tile)
            tiles = np.nonzero(failing(keys, faults.rate))
            if hits := len(tiles[0]):
                product = corrupt(product, site.bias, tiles, keys, faults)
        elif faults.rate:
            mask = self._mask(draw, site, expert, windows, product)
            product, hits = masks.corrupt(product, site.bias, mask, faults), mask.hits
        self.tiles[site.name] += self._tiles_in(product)
        self._hits[site.name] = self._hits.get(site.name, 0) + hits
        if self._repair:
            check = self._checks.get(site.layer) or Checksums(site, faults.tile)
            product, alarms = check.repaired(inputs, product, self._repair)
            self._alarms[site.name] = self._alarms.get(site.name, 0) + alarms
        return product.reshape(output.shape)

    def _tiles_in(self, product: Tensor) -> int:
        (sequences, rows, columns), (height, width) = product.shape, self._faults.tile
        return sequences * -(-rows // height) * -(-columns // width)

    def _mask(self, draw: _Draw, site: Site, expert: int | None, windows: Tensor, product: Tensor) -> masks.Mask:
        """A hash takes dozens of small kernels, so the later sites of the same width get their masks along with it."""
        layout = product.shape, product.dtype, product.device
        if mask := draw.ahead.pop((site.name, layout), None):
            return mask
        alike = [each for each in self._sites if site.width and each.width == site.width]
        start = next((place for place, each in enumerate(alike, 1) if each is site), len(alike))
        later = alike[start : start + _TILES_AT_ONCE // self._tiles_in(product)]
        mask, *others = masks.draw_masks(_keys(draw, [site, *later], expert), windows, product, self._faults)
        draw.ahead.update({(each.name, layout): other for each, other in zip(later, others, strict=True)})
        return mask


def _keys(draw: _Draw, sites: list[Site], expert: int | None) -> Keys:
    own = keyed(draw.key, [zlib.crc32(site.name.encode()) for site in sites])
    return own if expert is None else keyed(own, expert)


def _windows_of(output: Tensor, draw: _Draw) -> Tensor:
    """A number for each sequence in `output`. A bare matrix is one sequence, unless `_at` said otherwise."""
    if draw.windows is None:
        return torch.arange(len(output) if output.ndim > 2 else 1)
    # Some models flatten the batch into the rows; an expert that is a module of its own gets no whole sequence.
    is_whole = (output.numel() // output.shape[-1]) % len(draw.windows) == 0
    return draw.windows if is_whole else draw.windows[:1]
