"""LPIPS on VGG-16, from the `lpips` package's weights and the hub's copy of torchvision's network.

The paper's limit is on AlexNet's LPIPS, whose network is not on the hub, so the figures do not compare exactly.
"""

import functools
from importlib.metadata import distribution

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn.functional import conv2d, max_pool2d, normalize

_BLOCKS = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
_MEAN, _SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@functools.cache
def _weights():
    heads = torch.load(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth"), "cpu", weights_only=True)
    return load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")), heads


@torch.no_grad()
def lpips(images, others):
    """The distance of each pair of 8-bit images."""
    (vgg, heads), total = _weights(), 0
    both = torch.cat([torch.tensor(images), torch.tensor(others)])
    hidden = ((both / 255 - _MEAN) / _SPREAD).permute(0, 3, 1, 2)
    for block, layers in enumerate(_BLOCKS):
        for layer in layers:
            hidden = conv2d(hidden, vgg[f"features.{layer}.weight"], vgg[f"features.{layer}.bias"], padding=1).relu()
        first, second = normalize(hidden, eps=1e-10).chunk(2)
        total += conv2d((first - second) ** 2, heads[f"lin{block}.model.1.weight"]).mean((1, 2, 3))
        hidden = max_pool2d(hidden, 2)
    return total.numpy()
