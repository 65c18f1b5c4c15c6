"""The generators of the FARE benchmark. What takes minutes to sample is kept in the system's temporary folder."""

import copy
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

CACHE = Path(tempfile.gettempdir()) / "seatrial-bench-fare"
GANS = ("began", "cramer", "dcgan", "dfm", "dragan", "minibatch_dis", "progressive", "sndcgan", "wgan_gp")
HUB_MODEL = "google/ddpm-cifar10-32"
HUB_DECODERS = "stabilityai/sd-vae-ft-mse", "stabilityai/sd-vae-ft-ema"


def cached(make):
    @functools.wraps(make)
    def load(*arguments):
        file = CACHE / f"{'-'.join(map(str, (make.__name__, *arguments)))}.npy"
        if not file.exists():
            CACHE.mkdir(exist_ok=True)
            np.save(file, make(*arguments))
        return np.load(file)

    return load


def published(data, name):
    """The cells of a sheet of samples."""
    file, cells, border = ("ddpm.png", 16, 2) if name == "ddpm" else (f"gan_{name}.png", 10, 0)
    sheet = np.asarray(Image.open(data / "fare" / file))
    starts = border + (32 + border) * np.arange(cells)
    return np.array([sheet[row : row + 32, column : column + 32] for row in starts for column in starts])


@torch.no_grad()
def quantised(model, bits):
    """A copy whose weights are rounded to `bits`, symmetrically, with one scale a tensor."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        if weight.ndim > 1:
            step = weight.abs().max() / (2 ** (bits - 1) - 1)
            weight.copy_((weight / step).round() * step)
    return model


@cached
@torch.no_grad()
def diffusion(count, steps, bits, seed):
    """DDIM samples of the hub's model, run in bfloat16. 16 `bits` leave its weights as they are."""
    from diffusers import DDIMScheduler, UNet2DModel

    model = UNet2DModel.from_pretrained(HUB_MODEL).eval()
    model = (quantised(model, bits) if bits < 16 else model).to(torch.bfloat16, memory_format=torch.channels_last)
    scheduler = DDIMScheduler.from_pretrained(HUB_MODEL)
    scheduler.set_timesteps(steps)
    images = []
    for batch in torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed)).split(10):
        for step in scheduler.timesteps:
            noise = model(batch.to(torch.bfloat16, memory_format=torch.channels_last), step).sample
            batch = scheduler.step(noise.float(), step, batch).prev_sample
        images.append(batch / 2 + 0.5)
    return _bytes(torch.cat(images))


def _bytes(batch):
    return (255 * batch.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


@functools.cache
def _originals():
    """The photographs that scikit-learn, Matplotlib and scikit-image ship. The first three train the small decoders."""
    from matplotlib.cbook import get_sample_data
    from skimage import data
    from sklearn.datasets import load_sample_images

    later = data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.immunohistochemistry()
    hopper = np.asarray(Image.open(get_sample_data("grace_hopper.jpg")))
    return [*map(Image.fromarray, (*load_sample_images().images, hopper, *later, data.stereo_motorcycle()[0]))]


def _tensor(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1) / 255


@functools.cache
def _photographs():
    """Halved, which also wipes out their JPEG grid."""
    return [_tensor(picture.reduce(2)) for picture in _originals()]


@cached
@torch.no_grad()
def stable_diffusion():
    """(2, 9, 256, 256, 3): each photograph through Stable Diffusion's two tuned decoders, which share an encoder."""
    from diffusers import AutoencoderKL

    models = [AutoencoderKL.from_pretrained(name).to(memory_format=torch.channels_last) for name in HUB_DECODERS]
    pictures = (2 * _tensor(ImageOps.fit(picture, (256, 256)))[None] - 1 for picture in _originals())
    latents = [models[0].encode(picture).latent_dist.mode() for picture in pictures]
    return np.array([[_bytes(model.decode(each).sample / 2 + 0.5)[0] for each in latents] for model in models])


def tiles(images, side=32):
    count, height, width, _ = images.shape
    return images.reshape(count, height // side, side, width // side, side, 3).swapaxes(2, 3).reshape(-1, side, side, 3)


def _crops(count, size, rng, pictures=(0, 1, 2)):
    crops, photographs = [], _photographs() if size <= 64 else [*map(_tensor, _originals())]
    for picture in (photographs[place] for place in rng.choice(pictures, count)):
        top, left = (rng.integers(side - size) for side in picture.shape[1:])
        crops.append(picture[:, top : top + size, left : left + size])
    return torch.stack(crops)


def _trained(model, steps, rate, rng):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        crops = _crops(16, 32, rng)
        loss = (model(nn.functional.avg_pool2d(crops, 4) - 0.5) + 0.5 - crops).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@functools.cache
def decoder(variant):
    """A network that rebuilds a crop from a quarter of its side, as a latent model's decoder does."""
    if variant.endswith("-bit"):
        return quantised(decoder("certified"), int(variant[0]))
    if variant == "tuned":
        return _trained(copy.deepcopy(decoder("certified")), 200, 1e-4, np.random.default_rng(9))
    seed = ("certified", "retrained", "narrow", "upsampling").index(variant)
    torch.manual_seed(seed)
    width = 16 if variant == "narrow" else 32

    def double(inputs, outputs):
        if variant == "upsampling":
            return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1))
        return nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)

    layers = nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), double(width, width // 2), nn.ReLU(), double(width // 2, 3)
    return _trained(nn.Sequential(*layers), 1000, 2e-3, np.random.default_rng(seed))


@cached
def decoded(variant, count, seed, pictures="012", side=64):
    """Images from a decoder, of the photographs whose numbers are in `pictures`."""
    model, crops = decoder(variant), _crops(count, side, np.random.default_rng(seed), [*map(int, pictures)])
    with torch.no_grad():
        return _bytes(torch.cat([model(nn.functional.avg_pool2d(part, 4) - 0.5) + 0.5 for part in crops.split(50)]))
