"""Forward hooks that put faults into a model's products for as long as a `with` block lasts."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError
from seatrial.models.faults.checksums import Checksums, Repair
from seatrial.models.faults.experts import intercepted
from seatrial.models.faults.sites import Site, find_sites
from seatrial.models.faults.tiles import Faults, Keys, corrupt, failing, keyed, tile_keys


class Injector:
    """Makes `model` fail inside `with injector:`, anew at each call. Nothing is copied, and nothing stays behind.

    `faults` says how it fails, and `seed` fixes which tiles do.
    With `checksums`, every product is checked after its faults, and a wrong strip is erased (`"strip"`), erased with
    its whole tile (`"tile"`) or computed again (`"recompute"`). With gradient checkpointing, call `backward` inside
    the block and before the next call of the model.

    >>> import torch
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
        self.hits: Counter[str] = Counter()
        """Those that failed."""
        self.alarms: Counter[str] = Counter()
        """The strips that the checksums found wrong."""
        self._checks = {
            site.name: Checksums(site, self._faults.tile) for site in self._sites if checksums and not site.parameter
        }
        self._root, self._calls = keyed(seed, 0), 0
        self._draw = keyed(self._root, 0)
        self._windows: Keys | None = None
        self._hooks: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise InputError("this injector is already on.\nTo mix kinds of fault, nest two injectors.")
        self._hooks = ExitStack()
        if self._windows is None:
            self._hooks.enter_context(self._model.register_forward_pre_hook(self._draw_afresh))
        inner: dict[nn.Module, list[Site]] = {}
        for site in self._sites:
            if site.parameter:
                inner.setdefault(site.runner, []).append(site)
                continue
            hook = partial(self._fail, site)
            # First in line, so that other hooks see what the next layer will.
            self._hooks.enter_context(site.runner.register_forward_hook(hook, prepend=True, with_kwargs=True))
        for owner, sites in inner.items():
            self._hooks.enter_context(intercepted(owner, sites, self._corrupted, lambda: self._windows))
        return self

    def __exit__(self, *error: object) -> None:
        assert self._hooks is not None
        self._hooks.close()
        self._hooks = None

    @contextmanager
    def _at(self, windows: ArrayLike | Tensor, draw: int = 0) -> Iterator[Self]:
        """Like `with injector:`, but row i of a batch always gets the faults of the numbers (`windows[i]`, `draw`)."""
        self._windows = np.asarray(windows.cpu() if isinstance(windows, Tensor) else windows).astype(np.uint64)
        self._draw = keyed(self._root, draw)
        try:
            with self:
                yield self
        finally:
            self._windows = None

    def _draw_afresh(self, *call: object) -> None:
        self._draw = keyed(self._root, self._calls)
        self._calls += 1

    def _fail(self, site: Site, module: nn.Module, arguments: Any, named: Any, returned: Any) -> Any:
        output = site.columns_last(returned[0] if isinstance(returned, tuple) else returned)
        if output.numel() == 0:
            return None
        faulty = site.as_returned(self._corrupted(site, (*arguments, *named.values())[0], output))
        return (faulty, *returned[1:]) if isinstance(returned, tuple) else faulty

    def _corrupted(
        self, site: Site, inputs: Tensor, output: Tensor, expert: int | None = None, windows: Keys | None = None
    ) -> Tensor:
        windows = self._windows_of(output) if windows is None else windows
        product = output.reshape(len(windows), -1, output.shape[-1])
        own = keyed(self._draw, zlib.crc32(site.name.encode()))
        sequences = keyed(own if expert is None else keyed(own, expert), windows)
        keys = tile_keys(sequences, product.shape, self._faults.tile)
        tiles = np.nonzero(failing(keys, self._faults.rate))
        self.tiles[site.name] += keys.size
        self.hits[site.name] += len(tiles[0])
        if len(tiles[0]):
            product = corrupt(product, site.layer.bias, tiles, keys, self._faults)
        if self._repair:
            check = self._checks.get(site.name) or Checksums(site, self._faults.tile)
            strips = check.flag(inputs, product)
            self.alarms[site.name] += len(strips[0])
            if len(strips[0]):
                product = check.repair(inputs, product, strips, self._repair)
        return product.view(output.shape)

    def _windows_of(self, output: Tensor) -> Keys:
        """A number for each sequence in `output`. A bare matrix is one sequence, unless `_at` said otherwise."""
        if self._windows is None:
            return np.arange(len(output) if output.ndim > 2 else 1, dtype=np.uint64)
        # Some models flatten the batch into the rows; an expert that is a module of its own gets no whole sequence.
        is_whole = (output.numel() // output.shape[-1]) % len(self._windows) == 0
        return self._windows if is_whole else self._windows[:1]
