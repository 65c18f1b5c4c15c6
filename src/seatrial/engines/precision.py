"""The one rule for 16-bit weights: a change is made in float32, rounded back at random, and only then measured.

Most of a fine-tune's changes lie below the last bit of a bfloat16 weight. Rounding to the nearest value drops them,
whereas stochastic rounding keeps them on average. Its draws follow from each weight's name, so it is repeatable.
"""

import hashlib
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seatrial.core.errors import InputError
from seatrial.core.files import cache_home, explaining_full_disk, shown
from seatrial.engines.sharding import gathered, is_shard, local, placed_like, whole

AsSaved = Callable[[], AbstractContextManager[None]]
"""Within it, a model in training has exactly the weights that would be saved if training ended now."""

UNCHANGED = (
    "training changed no weight of the model.\n"
    "Raise the learning rate, and check that some weights require gradients and that the data can teach it."
)
_NARROW = (torch.bfloat16, torch.float16)
_CHUNK = 1 << 22
_MOST_IN_MEMORY = 1 << 26


class UnchangedError(InputError):
    """Training changed no weight, so its checkpoint is of no use either."""


def is_narrow(model: nn.Module) -> bool:
    return any(weight.dtype in _NARROW for weight in model.parameters())


def rounded(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Each value goes to one of its two neighbours in `dtype`, with the probability that keeps its mean."""
    generator = torch.Generator(values.device).manual_seed(seed)
    result = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
    for exact, nearest in zip(values.reshape(-1).split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        lost = exact - nearest
        other = nearest.nextafter(torch.where(lost > 0, torch.inf, -torch.inf).to(dtype))
        draws = torch.rand(len(exact), generator=generator, device=values.device)
        nearest.copy_(torch.where(draws * (other.float() - nearest).abs() < lost.abs(), other, nearest))
    return result


@contextmanager
def in_float32(model: nn.Module, prefix: str = "") -> Iterator[AsSaved]:
    """Widen 16-bit weights while they change, and round them back afterwards. Buffers keep their types throughout.

    Shards cannot change their type, and are left to `ShardedAdamW`.
    """
    narrow = [
        (weight, weight.dtype, zlib.crc32(name.encode()))
        for name, weight in model.named_parameters(prefix)
        if weight.dtype in _NARROW and not is_shard(weight)
    ]

    def round_back() -> None:
        for weight, dtype, seed in narrow:
            weight.grad, weight.data = None, rounded(weight.data, dtype, seed)

    @contextmanager
    def as_saved() -> Iterator[None]:
        wide = [weight.data for weight, _, _ in narrow]
        try:
            round_back()
            yield
        finally:
            for (weight, _, _), values in zip(narrow, wide, strict=True):
                weight.data = values

    for weight, _, _ in narrow:
        weight.grad, weight.data = None, weight.data.float()
    try:
        yield as_saved
    finally:
        round_back()


class ShardedAdamW(torch.optim.AdamW):
    """It updates a float32 master of each 16-bit shard, and rounds that into the model after every step."""

    def __init__(self, weights: Iterable[nn.Parameter], **settings: Any) -> None:
        self.weights = list(weights)
        self._masters = [each.detach().float() if each.dtype in _NARROW else each for each in self.weights]
        super().__init__(self._masters, foreach=False, **settings)  # Which takes shards beside plain tensors.

    def _narrow(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for pair in zip(self.weights, self._masters, strict=True) if pair[0] is not pair[1]]

    def step(self, closure: Any = None) -> None:
        for weight, master in self._narrow():
            master.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        super().step()
        for seed, (weight, master) in enumerate(self._narrow()):
            master.grad = None
            local(weight).copy_(rounded(local(master), weight.dtype, seed))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"masters": [master for _, master in self._narrow()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It takes whole tensors, also plain AdamW's. Restore the weights first."""
        for index, (weight, master) in enumerate(self._narrow()):
            stored = placed_like(master, state_dict["masters"][index]) if "masters" in state_dict else weight
            local(master).copy_(local(stored))
        state = {
            index: {
                key: each if key == "step" else placed_like(self._masters[index], each) for key, each in own.items()
            }
            for index, own in state_dict["state"].items()
        }
        super().load_state_dict({"state": state, "param_groups": super().state_dict()["param_groups"]})


def merge_adapters(model: nn.Module) -> None:
    """Add a PEFT model's active adapters to its weights. One layer is widened at a time."""
    for name, layer in _adapted_layers(model):
        with gathered(base := layer.get_base_layer()), _in_place(base), in_float32(base, name):
            layer.merge()


@contextmanager
def _in_place(layer: nn.Module) -> Iterator[None]:
    """New values end up in the weights' old memory. As part of a mapped file it could not be freed."""
    homes = [(weight, weight.data) for weight in layer.parameters()]
    yield
    for weight, home in homes:
        weight.data = home.copy_(weight.data)


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """`merge_adapters` for the length of a block. PEFT's own `unmerge` would not give the old weights back exactly."""
    with Snapshot(adapted_weights(model)):
        try:
            merge_adapters(model)
            yield
        finally:
            for _, layer in _adapted_layers(model):
                layer.merged_adapters.clear()


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def adapted_weights(model: nn.Module) -> list[Tensor]:
    """The weights that merging changes."""
    return [*{weight: None for _, layer in _adapted_layers(model) for weight in layer.get_base_layer().parameters()}]


def _adapted_layers(model: nn.Module) -> list[tuple[str, Any]]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [(name, each) for name, each in model.named_modules() if isinstance(each, BaseTunerLayer)]


class Snapshot:
    """A copy of some weights, or their given `values`. A `with` block restores them at its end.

    A large copy goes to a file without a name, so that it takes no memory, and nothing is left if the run is killed.
    """

    def __init__(self, weights: Iterable[Tensor], values: Iterable[Tensor] | None = None) -> None:
        self._weights, self._restores, self._file = list(weights), True, None
        parts = list(map(local, self._weights))
        if values is not None or sum(each.nbytes for each in parts) <= _MOST_IN_MEMORY:
            self._values = list(values or (each.to("cpu", copy=True) for each in parts))
            return
        (home := cache_home()).mkdir(parents=True, exist_ok=True)  # /tmp is often main memory.
        self._values = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in parts]
        self._file = tempfile.TemporaryFile(dir=home)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with explaining_full_disk(f"a copy of the weights in {shown(home)}", "set XDG_CACHE_HOME"):
            self._file.writelines(map(_bytes_of, parts))
            self._file.flush()

    def restore(self) -> None:
        if self._file:
            self._file.seek(0)
        for weight, values in zip(self._weights, self._values, strict=True):
            stored = torch.empty_like(values, device="cpu") if self._file else values
            if self._file:
                self._file.readinto(_bytes_of(stored))
            local(weight).copy_(stored)

    def keep(self) -> None:
        """Leave the changed weights in place at the end of the block."""
        self._restores = False

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        if self._restores:
            self.restore()


@contextmanager
def must_change(weights: Iterable[Tensor]) -> Iterator[None]:
    """Around training. A model that it left as it was would pass for one that it did no harm."""
    weights = list(weights)
    before = fingerprint(weights)
    yield
    if fingerprint(weights) == before:
        raise UnchangedError(UNCHANGED)


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' bytes."""
    digest = hashlib.sha256()
    for values in tensors:
        digest.update(_bytes_of(whole(values)))
    return digest.hexdigest()


def _bytes_of(values: Tensor) -> Any:
    return values.cpu().contiguous().view(-1).view(torch.uint8).numpy()
