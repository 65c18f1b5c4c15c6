"""Images as a network's inputs: a folder for each class, or an array. They are never resized or cropped."""

import math
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.files import shown
from seatrial.io.containers import MAX_BYTES, binary_format, npy_header, open_archive, read_array
from seatrial.models.lipschitz.network.layers import Network, long_axes

_FEWER = "Give a sample of the images."


def holds_images(path: Path, sheet: str | None) -> bool:
    """Whether this is a folder, or an NPY or NPZ file whose array `sheet`, or any, has three axes or more."""
    shapes = _shapes(path) if path.is_file() else {}
    return path.is_dir() or any(len(shape) > 2 for key, shape in shapes.items() if sheet not in shapes or key == sheet)


def read_images(
    path: Path, network: Network, target: str | None, sheet: str | None, channel_order: Literal["rgb", "bgr"] | None
) -> tuple[NDArray[np.float64], Any]:
    """The images as the network takes them, with bytes divided by 255, and their labels or `None`."""
    if not path.is_dir():
        if channel_order:
            raise InputError(f"an array's channels are taken in their order.\nLeave out {argument('channel_order')}.")
        return _from_arrays(path, network, target, sheet)
    if target:
        raise InputError(f"the folders in {shown(path)} name the classes.\nLeave out {argument('target')}.")
    return _from_folder(path, network, channel_order)


def _from_folder(folder: Path, network: Network, channel_order: str | None) -> tuple[NDArray[np.float64], Any]:
    from seatrial.io.images import ImageFolder

    images, shape = ImageFolder(folder), network.input_shape
    loose = [name for name in images.names if "/" not in name]
    if 0 < len(loose) < len(images):
        raise InputError(f"{shown(folder / loose[0])} has no class.\nPut each image in a folder named after its class.")
    require_within(8 * len(images) * network.inputs, MAX_BYTES, where=shown(folder), unit="bytes", remedy=_FEWER)
    is_colour = len(shape) == 3 and shape[0] == 3
    if is_colour and not channel_order:
        raise InputError(
            f"the network does not show the order of its colours.\nGive {argument('channel_order', 'rgb')}, as for "
            f"torchvision and timm, or {argument('channel_order', 'bgr')}, as for OpenCV."
        )
    rows = np.empty((len(images), network.inputs))
    for index, name in enumerate(images.names):
        where = shown(folder / name)
        if (pixels := images[index]) is None:
            raise InputError(f"{where}: {images.problems[index]}.\nReplace or remove it.")
        if images.deliveries[index].colour.startswith("16-bit"):
            raise InputError(f"{where} has 16 bits a sample.\nSave the images as an array of floats, in an NPZ file.")
        if _is_tagged_as_turned(folder / name):
            raise InputError(
                f"{where} has an EXIF orientation, which some loaders apply and others ignore.\n"
                "Save the images as the network sees them, without that tag."
            )
        if not is_colour and (pixels != pixels[:, :, :1]).any():
            raise InputError(
                f"{where} is in colour, and the network takes {_sides(shape)} inputs.\n"
                "Give grey images, or an NPZ file of the inputs as the network takes them."
            )
        planes = pixels.transpose(2, 0, 1)[: 3 if is_colour else 1][:: -1 if channel_order == "bgr" else 1]
        if planes.shape != shape and (len(shape) > 1 or (planes.size,) != shape):
            raise InputError(
                f"{where} is {planes.shape[1]} pixels high and {planes.shape[2]} wide, and the network takes "
                f"{_sides(shape)} inputs.\nResize and crop the images as you do in production, and save them as PNG."
            )
        rows[index] = planes.ravel() / 255
    return rows, None if loose else np.array([name.partition("/")[0] for name in images.names])


def _is_tagged_as_turned(path: Path) -> bool:
    from PIL import ExifTags, Image

    # Damaged tags turn nothing.
    with suppress(SyntaxError, struct.error), Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    return False


def _from_arrays(path: Path, network: Network, target: str | None, sheet: str | None) -> tuple[Any, Any]:
    name, shapes = shown(path), _shapes(path)
    stacks = [key for key, shape in shapes.items() if len(shape) > 2]
    if sheet not in stacks and (sheet or len(stacks) > 1):
        raise InputError(f"{name} holds images as {listing(stacks)}.\nChoose one with {argument('sheet')}.")
    if target is not None and target not in shapes:
        raise InputError(
            f'{name} has no array "{clipped(target)}".\n'
            f"Save the images and their labels in one NPZ file, and name the labels' array with {argument('target')}."
        )
    images = _array(path, sheet or stacks[0])
    if images.dtype != np.uint8 and images.dtype.kind != "f":
        raise InputError(f"{name}: expected images of bytes or floats, found {images.dtype}.\nSave them as uint8.")
    if not images.size:
        raise InputError(f"{name} holds no images.\nGive at least one.")
    require_within(8 * images.size, MAX_BYTES, where=name, unit="bytes", remedy=_FEWER)
    rows = _channels_first(images, network.input_shape, name).reshape(len(images), -1).astype(np.float64)
    return rows / 255 if images.dtype == np.uint8 else rows, None if target is None else _array(path, target)


def _channels_first(images: NDArray[Any], shape: tuple[int, ...], name: str) -> NDArray[Any]:
    given = images.shape[1:]
    axes = long_axes(given)
    # A flat input shows no layout, and only an image of one channel has just one.
    is_plain = len(shape) == 1 and math.prod(given) == shape[0] and len(axes) <= 2
    is_first, is_last = is_plain or axes == long_axes(shape), axes == long_axes((*shape[1:], shape[0]))
    if is_first and is_last and len(shape) > 1 and 1 < shape[0] < math.prod(shape):
        raise InputError(
            f"{name}: its channels may come first or last.\nSave one flat row of floats an image, channels first."
        )
    if is_first:
        return images
    if is_last:
        return np.moveaxis(images.reshape(len(images), *shape[1:], shape[0]), -1, 1)
    raise InputError(
        f"{name} holds images of {_sides(given)}, and the network takes {_sides(shape)} inputs.\n"
        "Save them in the shape that the network takes."
    )


def _sides(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Each array's, by its name. An NPY file's one array has the name "", and other files have none."""
    name, shapes = shown(path), {}
    with path.open("rb") as stream:
        if (kind := binary_format(stream)) == "npy":
            return {"": npy_header(stream, name)[0]}
    if kind in ("zip", "npz"):
        with open_archive(path, name, _FEWER) as archive:
            for member in (each for each in archive.namelist() if each.endswith(".npy")):
                with archive.open(member) as inner:
                    shapes[member.removesuffix(".npy")] = npy_header(inner, name)[0]
    return shapes


def _array(path: Path, key: str) -> NDArray[Any]:
    if not key:
        with path.open("rb") as stream:
            return read_array(stream, shown(path), _FEWER)
    with open_archive(path, shown(path), _FEWER) as archive, archive.open(f"{key}.npy") as inner:
        return read_array(inner, f'{shown(path)}, array "{clipped(key)}"', _FEWER)
