"""The paper's scorer: a patch classifier behind Bayar filters, trained against altered enrolled images."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import conv2d, softplus

from seatrial.core.errors import InputError, warn
from seatrial.engines.devices import choose_device, device_of, seeded
from seatrial.engines.full_precision import full_precision
from seatrial.engines.training import TrainingConfig, train
from seatrial.models.fare.features import PLANES, fit_filters
from seatrial.models.fare.hard_samples import near_boundary, with_traces
from seatrial.models.fare.pixels import CONTRADICTIONS, Floats, Pixels, contradictions, map_indices

_HARD_WEIGHT, _TOP_PATCHES, _BATCH_IMAGES, _FILTER_IMAGES = 0.1, 10, 32, 100
_TRAINING_BYTES = 2 << 30
_SCORING = threading.Lock()  # The precision is set for the whole process, so one thread's exit would undo another's.


@dataclass(frozen=True, slots=True)
class Preset:
    patch: int
    stride: int
    """Between the patches that are scored."""
    training_stride: int
    filters: int
    """For each colour channel."""
    padding: int
    whitened: bool
    """Filter brightness and colour differences, scale each residual to a spread of 1, and bound it."""
    gain: float
    widths: tuple[int, ...]
    strides: tuple[int, ...]
    groups: int
    steps: int
    warmup: int
    rate: float
    schedule: Literal["linear", "constant"]
    mining_steps: int
    patches_an_image: int
    hard_share: float
    """The near-boundary samples of a step, and its contradictions, as a share of its enrolled patches."""
    trace_weight: float
    """Of the loss on patches with made-up traces."""


PRESETS = {
    "network-small": Preset(
        patch=20, stride=12, training_stride=4, filters=4, padding=0, whitened=True, gain=1,
        widths=(16, 32, 32, 32), strides=(2, 2, 1), groups=4, steps=700, warmup=0, rate=3e-3, schedule="linear",
        mining_steps=0, patches_an_image=1, hard_share=0.5, trace_weight=0.5,
    ),
    "network": Preset(
        patch=32, stride=32, training_stride=32, filters=8, padding=2, whitened=False, gain=1,
        widths=(64, 64, 128, 128, 256, 256, 256), strides=(1, 2, 1, 2, 1, 1), groups=32,
        steps=20_000, warmup=2000, rate=1e-3, schedule="constant",
        mining_steps=5, patches_an_image=64, hard_share=1, trace_weight=0,
    ),
}  # fmt: skip
SMALL_OF_VERSION_1 = replace(PRESETS["network-small"], whitened=False, gain=64)


class PatchNetwork(nn.Module):
    planes: Tensor
    spreads: Tensor

    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self.preset = preset
        self.bayar = nn.Conv2d(3, 3 * preset.filters, 5, padding=preset.padding, groups=3, bias=False)
        layers = [nn.Conv2d(3 * preset.filters, preset.widths[0], 1), nn.ReLU()]
        for inputs, outputs, stride in zip(preset.widths[:-1], preset.widths[1:], preset.strides, strict=True):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(preset.groups, outputs), nn.ReLU()]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(preset.widths[-1], 1)
        if preset.whitened:
            self.register_buffer("planes", torch.tensor(PLANES, dtype=torch.float32)[:, :, None, None], False)
            self.register_buffer("spreads", torch.ones(3 * preset.filters, 1, 1))
        self.project()

    @torch.no_grad()
    def start_from(self, filters: Floats, spreads: Floats) -> None:
        """Each plane's first filter becomes the least-squares one, and its others that plus a little noise."""
        count = self.preset.filters
        self.bayar.weight *= 0.2
        self.bayar.weight[::count] = 0
        self.bayar.weight += torch.tensor(filters.repeat(count, axis=0))[:, None]
        self.spreads[:, 0, 0] = torch.tensor(spreads.repeat(count))
        self.project()

    def residuals(self, images: Tensor) -> Tensor:
        if not self.preset.whitened:
            return self.bayar(images)
        return self.bayar(conv2d(255 * images - 128, self.planes)) / self.spreads

    def forward(self, patches: Tensor) -> Tensor:
        residuals = self.preset.gain * self.residuals(patches)
        if self.preset.whitened:  # Unbounded, the content's edges drown the traces.
            residuals = residuals * (1 + residuals.square()).rsqrt()
        return self.head(self.body(residuals).mean(dim=(2, 3)))[:, 0]

    @torch.no_grad()
    def project(self) -> None:
        """Give each Bayar filter the centre -1, and shift its other weights to a sum of 1."""
        weight = self.bayar.weight
        weight[:, :, 2, 2] = 0
        weight += (1 - weight.sum(dim=(2, 3), keepdim=True)) / 24
        weight[:, :, 2, 2] = -1


@dataclass(frozen=True)
class Network:
    module: PatchNetwork

    @classmethod
    def fit(
        cls,
        load: Callable[[int], Pixels],
        count: int,
        *,
        name: str,
        steps: int | None,
        mining: bool,
        device: str | None,
        seed: int,
        jobs: int | None,
    ) -> "Network":
        preset, (height, width, _) = PRESETS[name], load(0).shape
        if min(height, width) < preset.patch:
            raise InputError(
                f"the {name} scorer needs {preset.patch} pixels a side, and the images have {width} x {height}.\n"
                "Use the closed-form scorer."
            )
        held = min(count, max(1, _TRAINING_BYTES // (3 * height * width * (1 + len(CONTRADICTIONS)))))
        if held < count:
            warn(f"The network learns from {held:,} of the {count:,} images, which fill 2 GB. A lower crop fits more.")
        versions = map_indices(
            lambda index: np.array([image := load(index), *contradictions(image, seed + index)]), held, jobs, "Reading"
        )
        module = _new(preset, seed)
        if preset.whitened:
            module.start_from(*fit_filters((each[0] for each in versions[:_FILTER_IMAGES]), seed))
        module.to(choose_device(device))
        with full_precision(device_of(module)):
            _train(module, versions, steps or preset.steps, mining, np.random.default_rng(seed))
        return cls(module.requires_grad_(False))

    def describe(self, image: Pixels) -> Floats:
        """The image's score, which is the mean of its highest patch logits, and the log of its residuals' power."""
        size, stride = self.module.preset.patch, self.module.preset.stride
        whole = _tensor(image[None], self.module)
        patches = whole[0].unfold(1, size, stride).unfold(2, size, stride)
        # The traces are a fraction of a grey level, which is what TF32 rounds off a pixel.
        with _SCORING, full_precision(whole.device):
            logits = torch.cat([self.module(part) for part in patches.flatten(1, 2).transpose(0, 1).split(256)])
            power = self.module.residuals(whole)[:, :, 2:-2, 2:-2].square().mean().item()
        return np.array([logits.topk(min(_TOP_PATCHES, len(logits))).values.mean().item(), np.log(power + 1e-12)])

    def measures(self, features: Floats) -> Floats:
        return features

    def reasons(self, features: Floats) -> list[str]:
        return [""] * len(features)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {key: weight.cpu().numpy() for key, weight in self.module.state_dict().items()}

    @classmethod
    def restore(cls, arrays: Mapping[str, NDArray[Any]], name: str, device: str | None) -> "Network":
        module = _new(SMALL_OF_VERSION_1 if name == "network-small" and "spreads" not in arrays else PRESETS[name], 0)
        blank = module.state_dict()
        module.load_state_dict({key: torch.tensor(arrays[key].reshape(blank[key].shape)) for key in blank})
        return cls(module.requires_grad_(False).to(choose_device(device)))


def _new(preset: Preset, seed: int) -> PatchNetwork:
    with seeded(seed):
        return PatchNetwork(preset)


def _tensor(images: Pixels, module: PatchNetwork) -> Tensor:
    return torch.tensor(np.ascontiguousarray(images), device=device_of(module)).permute(0, 3, 1, 2) / 255


def _train(module: PatchNetwork, versions: list[Pixels], steps: int, mining: bool, rng: np.random.Generator) -> None:
    """`versions` holds each image followed by its contradictions."""
    preset, size = module.preset, module.preset.patch
    rows, columns = ((side - size) // preset.training_stride + 1 for side in versions[0].shape[1:3])
    each = min(preset.patches_an_image, rows * columns)

    def draw(images: int, altered: bool) -> Tensor:
        patches = []
        for image in rng.integers(len(versions), size=images):
            version = versions[image][rng.integers(1, len(versions[image])) if altered else 0]
            corners = preset.training_stride * np.array(np.divmod(rng.choice(rows * columns, each, False), columns))
            patches += [version[top : top + size, left : left + size] for top, left in corners.T]
        return _tensor(np.array(patches), module)

    hard_images, warmup = round(preset.hard_share * _BATCH_IMAGES), min(preset.warmup, steps // 10)

    def loss(step: int) -> Tensor:
        enrolled, hard = draw(_BATCH_IMAGES, altered=False), list[tuple[float, Tensor]]()
        if step >= warmup:
            start = enrolled[: hard_images * each]
            hard.append((_HARD_WEIGHT, draw(hard_images, altered=True)))
            if mining:
                hard.append((_HARD_WEIGHT, near_boundary(module, start, preset.mining_steps, rng)))
            if preset.trace_weight:
                hard.append((preset.trace_weight, with_traces(start, rng)))
        batches = [enrolled, *(patches for _, patches in hard)]
        accept, *reject = module(torch.cat(batches)).split([*map(len, batches)])
        terms = (weight * softplus(-logits).mean() for (weight, _), logits in zip(hard, reject, strict=True))
        return softplus(accept).mean() + sum(terms)

    config = TrainingConfig(
        steps=steps, learning_rate=preset.rate, weight_decay=0.01, max_grad_norm=None, schedule=preset.schedule
    )
    train(module, config, loss, optimizer=config.adamw(module, fused=False), after_step=module.project)
