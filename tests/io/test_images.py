import contextlib
import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from seatrial.core.errors import InputError
from seatrial.io.detectors import read_detector, read_history, write_detector
from seatrial.io.images import ImageFolder
from seatrial.models.fare.pixels import Delivery, Expected

RGB = np.random.default_rng(0).integers(256, size=(10, 12, 3), dtype=np.uint8)
GREY, PALETTE = RGB[:, :, :1].repeat(3, axis=2), Image.fromarray(RGB).quantize(16)
LOOKED_UP = np.reshape(PALETTE.getpalette(), (-1, 3))[np.asarray(PALETTE)]
TURNED = Image.Exif()
TURNED[0x0112] = 6


def png(width, height, depth, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def with_alpha(pixels, alpha):
    return Image.fromarray(np.dstack([pixels, np.full((10, 12), alpha, np.uint8)]))


@pytest.mark.parametrize(
    ("image", "saving", "pixels", "colour"),
    [
        (Image.fromarray(RGB), {"format": "PNG", "exif": TURNED}, RGB, "colour"),
        (Image.fromarray(RGB), {"format": "WEBP", "lossless": True, "exif": TURNED}, RGB, "colour"),
        (with_alpha(RGB, 255), {"format": "PNG"}, RGB, "colour"),
        (with_alpha(RGB, 9), {"format": "PNG"}, RGB, "colour with transparency"),
        (Image.fromarray(RGB[:, :, 0]), {"format": "PNG"}, GREY, "grey"),
        (with_alpha(RGB[:, :, 0], 9), {"format": "PNG"}, GREY, "grey with transparency"),
        (Image.fromarray(RGB[:, :, 0] * np.uint16(257)), {"format": "PNG"}, GREY, "16-bit grey"),
        (PALETTE, {"format": "PNG"}, LOOKED_UP, "palette"),
        (PALETTE, {"format": "PNG", "transparency": bytes(range(16))}, LOOKED_UP, "palette with transparency"),
        (
            Image.fromarray(RGB),
            {"format": "WEBP", "lossless": True, "save_all": True, "append_images": [PALETTE]},
            RGB,
            "colour",
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_lossless_files_give_their_pixels_unturned_whatever_their_name(image, saving, pixels, colour, tmp_path):
    image.save(tmp_path / "wrongly named.JPG", **saving)
    folder = ImageFolder(tmp_path)
    assert np.array_equal(folder[0], pixels)
    assert folder.deliveries[0] == Delivery(12, 10, colour, "lossless")


def test_16_bit_colour_is_read_by_its_high_byte(tmp_path):
    rows = b"".join(b"\0" + (row * np.uint16(257)).astype(">u2").tobytes() for row in RGB)
    (tmp_path / "deep.png").write_bytes(png(12, 10, 16, rows))
    folder = ImageFolder(tmp_path / "deep.png")
    assert np.array_equal(folder[0], RGB)
    assert folder.deliveries[0].colour == "16-bit colour"


@pytest.mark.parametrize(
    ("mode", "saving", "name"),
    [
        ("RGB", {"format": "JPEG", "quality": 75}, "JPEG quality 75, 4:2:0"),
        ("RGB", {"format": "JPEG", "quality": 98, "subsampling": 0, "progressive": True}, "JPEG quality 98, 4:4:4"),
        ("L", {"format": "JPEG", "quality": 90}, "JPEG quality 90"),
        ("CMYK", {"format": "JPEG", "quality": 90}, "JPEG quality 90"),
        ("RGB", {"format": "JPEG", "qtables": "web_high"}, "JPEG with tables"),
        ("RGB", {"format": "WEBP", "exif": TURNED}, "lossy WebP"),
    ],
)
def test_compression_is_named(mode, saving, name, tmp_path):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "download", **saving)
    folder = ImageFolder(tmp_path)
    assert folder[0].shape == RGB.shape
    assert folder.deliveries[0].compression.startswith(name)


def test_a_folder_is_read_in_natural_order_without_its_litter(tmp_path):
    for name in ("10.png", "9.png", "sub/1.png", "._9.png", ".cache/2.png", "__MACOSX/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(RGB).save(tmp_path / name)
    (tmp_path / "prompts.txt").write_text("a boat")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    folder = ImageFolder(tmp_path)
    assert (folder.names, folder.strays) == (["9.png", "10.png", "gone.png", "sub/1.png"], ["prompts.txt"])
    assert [image is None for image in folder] == [False, False, True, False]


@given(st.floats(0, 0.999), st.booleans())
def test_a_damaged_png_gives_its_true_pixels_or_is_named(tmp_path, where, cut):
    content = bytearray(png(12, 10, 8, b"".join(b"\0" + row.tobytes() for row in RGB)))
    content[int(where * len(content))] ^= 4
    (tmp_path / "a.png").write_bytes(content[: int(where * len(content))] if cut else content)
    folder = ImageFolder(tmp_path)
    assert np.array_equal(folder[0], RGB) or folder.problems[0]


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_a_file_cut_short_is_named(suffix, tmp_path):
    file = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(file)
    file.write_bytes(file.read_bytes()[:-30])
    folder = ImageFolder(tmp_path)
    assert folder[0] is None
    assert "cut short" in folder.problems[0]


def test_an_enormous_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.png").write_bytes(png(50_000, 50_000, 8, b""))
    with pytest.raises(InputError, match=r"huge.png: 2,500,000,000 pixels"):
        ImageFolder(tmp_path)[0]


def test_a_new_size_is_a_change_unless_sizes_varied_freely():
    def sized(side):
        return Delivery(side, side, "colour", "lossless")

    assert Expected([sized(32), sized(64)]).changes(sized(49)) == {"size": "49 x 49"}
    free = Expected(map(sized, range(32, 100, 2)))
    assert (free.changes(sized(49)), free.changes(sized(200))) == ({}, {"size": "200 x 200"})


@given(st.floats(0, 0.999))
def test_a_damaged_detector_is_never_read_as_another(tmp_path, where):
    write_detector({"crop": [32, 32], "calibration": np.arange(9.0)}, file := tmp_path / "stored")
    content = bytearray(file.read_bytes())
    content[int(where * len(content))] ^= 1
    file.write_bytes(content)
    with contextlib.suppress(InputError):
        state = read_detector(file)
        assert (state["crop"], state["calibration"].tolist()) == ([32, 32], list(range(9)))


def test_another_kind_or_a_later_version_is_named(tmp_path):
    write_detector({"calibration": np.arange(9.0)}, file := tmp_path / "stored")
    with pytest.raises(InputError, match="is not a history"):
        read_history(file)
    file.write_bytes(file.read_bytes().replace(b"detector/2", b"detector/3"))
    with pytest.raises(InputError, match="later release"):
        read_detector(file)
