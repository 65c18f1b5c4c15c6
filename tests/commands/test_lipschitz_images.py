import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import numpy_helper
from PIL import ExifTags, Image

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.5])
NORMALISED = [word for flag, values in (("--mean", MEAN), ("--std", STD)) for each in values for word in (flag, each)]
QUICK = ("lipschitz", "net.onnx", "--no-refine", "--json")
GRAPH = """<ir_version: 9, opset_import: ["": 18]> g (float[n, 3, 4, 6] x) => (float[n, 3] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, K)
    r = Relu(c)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
    f = Flatten(p)
    y = MatMul(f, W)
}"""


@pytest.fixture
def images(cli):
    """Saves a CNN, and images under the classes that ONNX Runtime gives them."""
    random, model = np.random.default_rng(1), onnx.parser.parse_model(GRAPH)
    for name, shape in (("K", (2, 3, 3, 3)), ("W", (12, 3))):
        model.graph.initializer.append(numpy_helper.from_array(random.normal(size=shape).astype("f4"), name))
    onnx.save(model, "net.onnx")
    pixels = random.integers(256, size=(5, 4, 6, 3), dtype=np.uint8)
    inputs = ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype("f4")
    labels = onnxruntime.InferenceSession("net.onnx").run(None, {"x": inputs})[0].argmax(axis=1)
    pixels, labels = pixels[np.argsort(labels)], np.sort(labels)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{label}/{index}.png", exif=b"damaged" * index)
    return pixels, labels


def radii(run):
    assert run.status == 0, run.err
    return pd.DataFrame(run.json["tables"]["radii"]["rows"], columns=run.json["tables"]["radii"]["columns"])


def test_a_folder_and_arrays_give_the_runtimes_classes_and_the_same_radii(cli, images):
    pixels, labels = images
    found = radii(cli(*QUICK, *NORMALISED, "--no-local", "--data", "images", "--channel-order", "rgb"))
    assert found["correct"].all()
    for saved in (pixels, pixels.transpose(0, 3, 1, 2) / 255):
        np.savez("images.npz", x=saved, y=labels)
        again = radii(cli(*QUICK, *NORMALISED, "--no-local", "--data", "images.npz", "--target", "y"))
        assert again["radius"].tolist() == pytest.approx(found["radius"].tolist())
    np.savez("images.npz", x=pixels[..., ::-1], y=labels)
    swapped = radii(cli(*QUICK, *NORMALISED, "--no-local", "--data", "images", "--channel-order", "bgr"))
    assert swapped.equals(
        radii(cli(*QUICK, *NORMALISED, "--no-local", "--data", "images.npz", "--target", "y")).assign(
            label=swapped["label"]
        )
    )


def test_local_radii_in_the_maximum_norm_verify_until_an_image_or_the_normalisation_changes(cli, images):
    words = ["--data", "images", "--channel-order", "rgb", "--radius", 0.002]
    run = cli(*QUICK, *words, *NORMALISED, "--norm", "max", "--out", "out")
    assert run.value("median_radius") > 1.2 * run.value("median_global_radius") > 0
    assert "in the maximum norm" in run.json["headline"]
    check = (*QUICK, *words, "--verify-radii", "out/radii.safetensors")
    checked = cli(*check, *NORMALISED, "--norm", "max", "--verify", "out/certificate.json")
    assert radii(checked).equals(radii(run))
    assert "--norm max" in cli(*check, *NORMALISED).err
    assert "does not prove" in cli(*check, "--norm", "max", "--mean", 0, "--std", 0.1).err
    Image.fromarray(images[0][0] // 2).save(min(Path("images").rglob("*.png")))
    assert "radii.safetensors: it does not prove" in cli(*check, *NORMALISED, "--norm", "max").err
    assert "not a certificate of local radii" in cli(*QUICK, *words, "--verify-radii", "out/certificate.json").err


def test_a_dense_network_takes_images_in_the_shape_that_its_file_states(cli, images):
    pixels, _ = images
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[n, 3, 4, 6] x) => (float[n, 3] y) {
        f = Flatten(x)
        y = MatMul(f, W)
    }"""
    model, weight = onnx.parser.parse_model(text), np.random.default_rng(0).normal(size=(72, 3)).astype("f4")
    model.graph.initializer.append(numpy_helper.from_array(weight, "W"))
    onnx.save(model, "net.onnx")
    expected = (((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2).reshape(5, -1) @ weight).argmax(axis=1)
    found = radii(cli(*QUICK, *NORMALISED, "--no-local", "--data", "images", "--channel-order", "rgb"))
    assert found["predicted"].astype(int).tolist() == expected.tolist()


def tag_as_rotated(file):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 3
    Image.new("RGB", (6, 4)).save(file, exif=tags)


STATED = "--data images --mean 0 --std 1 --channel-order rgb"
UNIT_PIXELS = "--data a.npy --mean 0.45 --std 0.25"


@pytest.mark.parametrize(
    ("words", "damage", "message"),
    [
        ("--data images", None, "--mean 0 --std 1"),
        ("--data images --mean 0", None, "--mean needs --std"),
        ("--data images --mean 0 --std 0", None, "--std above 0"),
        ("--data images --mean 0 --mean 1 --std 1", None, "3 channels"),
        ("--data images --mean 0 --std 1", None, "--channel-order rgb"),
        ("--data images --mean 115 --std 58 --channel-order rgb", None, "Divide both by 255"),
        ("--data images --mean 0 --std 255 --channel-order rgb", None, "Divide both by 255"),
        (UNIT_PIXELS, lambda _: np.save("a.npy", np.arange(144.0).reshape(2, 3, 4, 6)), "a.npy: its values run from 0"),
        (UNIT_PIXELS, lambda _: np.save("a.npy", np.arange(144, dtype="u1").reshape(2, 72)), "Divide pixels by 255"),
        (UNIT_PIXELS, lambda _: np.save("a.npy", np.linspace(-1.7, 1.7, 72).reshape(1, 3, 4, 6)), "normalised already"),
        (STATED, tag_as_rotated, "EXIF orientation"),
        (f"{STATED} --target y", None, "name the classes"),
        (STATED, lambda file: Image.new("RGB", (4, 6)).save(file), "6 pixels high and 4 wide"),
        (STATED, lambda file: file.write_bytes(file.read_bytes()[:60]), "damaged"),
        (STATED, lambda file: shutil.copy(file, "images"), "has no class"),
        (STATED, lambda file: file.parent.rename("images/cat"), 'images: the label "cat"'),
        ("--data a.npz --mean 0 --std 1 --target y", lambda _: np.savez("a.npz", x=np.ones((2, 3, 4, 6))), 'array "y"'),
        ("--data a.npy --mean 0 --std 1", lambda _: np.save("a.npy", np.ones((2, 3, 6, 4))), "takes 3 x 4 x 6"),
        ("--data a.npy --mean 0 --std 1", lambda _: np.save("a.npy", np.ones((2, 3, 4, 6), int)), "bytes or floats"),
    ],
)
def test_nothing_about_images_is_guessed(cli, images, words, damage, message):
    if damage:
        damage(min(Path("images").rglob("*.png")))
    run = cli(*QUICK, *words.split())
    assert (run.status, message in run.err) == (2, True), run.err
