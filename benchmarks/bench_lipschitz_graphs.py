"""The Lipschitz bound on convolutional and residual networks.

The part `published` takes a checkout of github.com/ppauli/GLipSDP as its folder. GLipSDP itself needs MATLAB and Mosek,
so its figures are those stored there. The other parts need no folder; `resnet` downloads timm/resnet18.a1_in1k.
"""

import json
import math
import os
import subprocess
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import cpu_timed, print_table, run_parts
from lipschitz_graphs import holds_exactly, random_module, steepest_secant, unknowns
from scipy.io import loadmat
from threadpoolctl import threadpool_limits
from torch.nn import functional

from seatrial.io.networks import read_network
from seatrial.models.lipschitz import as_network, certify, verify
from seatrial.models.lipschitz.graph.norms import Product
from seatrial.models.lipschitz.lower import steepest_input
from seatrial.models.lipschitz.network.steps import Convolution, Dense, MaxPool
from seatrial.models.lipschitz.search import search_graph
from seatrial.models.lipschitz.spectrum import lanczos
from seatrial.models.lipschitz.verifier import proved_graph


def sound(_, seeds=range(2000)):
    """Every proof that the search finds is checked, not only the best. Odd seeds are small enough for rationals."""
    counts, ratios = Counter(), []
    torch.set_num_threads(1)
    for seed in seeds:
        module, shape = random_module(seed, 4 if seed % 2 else 9)
        network = as_network(module, input_shape=shape)
        with threadpool_limits(1):
            found, slope = search_graph(network.graph, True, 8, seed), steepest_secant(module, shape)
        counts.update({f"graphs with a {type(step).__name__}" for step in network.graph.steps} | {"graphs"})
        ratios.append(slope / (found.certificate.bound or 1))
        for proof in found.candidates:
            # A secant of length 0.001 in double precision is this exact.
            faults = {
                "below a slope": proof.bound < slope * (1 - 1e-9) - 1e-9,
                "not verified": not verify(network, proof),
            }
            graph = proof.schedule and proved_graph(network.graph, proof)
            if graph and unknowns(graph, proof) <= 50:
                counts["proofs checked in rational numbers"] += 1
                faults["not shown in rational numbers"] = not holds_exactly(graph, proof)
            counts.update({"proofs": 1} | {f"proofs {name}": int(fault) for name, fault in faults.items()})
            if any(faults.values()):
                print(f"seed {seed}: {faults}", flush=True)
    counts["graphs with a slope within 1% of the bound"] = int((np.array(ratios) > 0.99).sum())
    print_table(["", "count"], sorted(counts.items()))


class Published(torch.nn.Module):
    """A network of MNIST images, from a function of the input and of the layers by their names."""

    def __init__(self, path, run):
        super().__init__()
        self.weights, self.run = loadmat(path), run

    def layer(self, name, x, **window):
        weight, bias = (torch.as_tensor(self.weights[f"{name}_{part}"]).contiguous() for part in ("weight", "bias"))
        if weight.ndim == 2:
            return functional.linear(x.flatten(1), weight, bias[0])
        return functional.conv2d(x, weight, bias[0], **window)

    def forward(self, x):
        return self.run(self.layer, x)


def dense_residual(layer, x, after_sum=torch.relu):
    x = layer("input_layer", x).relu()
    for k in range(8):
        x = after_sum(x + layer(f"blocks_{k}_fc2", layer(f"blocks_{k}_fc1", x).relu()))
    return layer("output_layer", x)


def small_cnn(layer, x):
    for name in ("features_0_conv", "features_2_conv"):
        x = layer(name, x, stride=2, padding=1).relu()
    return layer("classifier_3", layer("classifier_1", x).relu())


def convolutional_residual(layer, x):
    x = functional.max_pool2d(layer("stem_0_conv", x, padding=3).relu(), 2)
    for k in range(8):
        hidden = layer(f"blocks_{k}_conv1_conv", x, padding=1).relu()
        x = (x + layer(f"blocks_{k}_conv2_conv", hidden, padding=1)).relu()
    return layer("classifier", functional.avg_pool2d(x, 2))


def lenet(layer, x):
    for name, padding in (("net_0", 2), ("net_3", 0)):
        x = functional.avg_pool2d(layer(name, x, padding=padding).relu(), 2)
    return layer("net_11", layer("net_9", layer("net_7", x).relu()).relu())


PUBLISHED = {
    "FC-R18, no ReLU after the sums": ("FC-R18", partial(dense_residual, after_sum=lambda x: x)),
    "FC-R18": ("FC-R18", dense_residual),
    "2C2F": ("2C2F", small_cnn),
    "LeNet-5": ("LeNet5ReLU", lenet),
    "C-R18": ("C-R18", convolutional_residual),
}


def published_network(folder, name):
    file, run = PUBLISHED[name]
    return as_network(Published(folder / f"Versatility/models/weights_mat/{file}.mat", run), input_shape=(1, 28, 28))


def published(folder):
    rows = []
    for name in PUBLISHED:
        network = published_network(folder, name)
        seconds, certificate = cpu_timed(partial(certify, network))
        checking, holds = cpu_timed(partial(verify, network, certificate))
        assert holds
        product, swept = Product.of(network.graph).certificate.bound, certify(network, refine=False).bound
        rows.append([name, product, swept, certificate.bound, steepest_input(network, None, 0)[0], seconds, checking])
    print_table(["network", "product", "no refinement", "upper", "lower", "certify CPU s", "verify CPU s"], rows)
    stored = loadmat(folder / "Versatility/results/mnist_resnet_fc.mat")
    print(f"GLipSDP stores {stored['Lip_GLipSDP'].item():.4g}, in {stored['time_GLipSDP'].item():.0f} s, for row 1.")


class ResNet18(torch.nn.Module):
    """timm's resnet18, from its weights alone."""

    def __init__(self):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        self.weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def normed(self, x, convolution, norm, stride):
        kernel = self.weights[f"{convolution}.weight"]
        statistics = (self.weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), *statistics)

    def forward(self, x):
        x = functional.max_pool2d(self.normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
            stride = 1 + (f"{name}.downsample.0.weight" in self.weights)
            hidden = self.normed(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
            skip = self.normed(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x
            x = (self.normed(hidden, f"{name}.conv2", f"{name}.bn2", 1) + skip).relu()
        return functional.linear(x.mean((2, 3)), self.weights["fc.weight"], self.weights["fc.bias"])


def exact_product(graph):
    """With the norm of each zero-padded layer itself, by Lanczos from below, in place of its norm on a torus."""
    gains = []
    for step in graph.steps:
        gain = math.sqrt(step.window.overlap) if isinstance(step, MaxPool) else 1.0
        if isinstance(step, Dense | Convolution):
            start = np.random.default_rng(0).normal(size=step.size)
            gram = partial(lambda step, v: step.push((), *step.pull((), v[None]))[0].copy(), step)
            gain = math.sqrt(lanczos(gram, start, 64, 1e-3)[0][-1])
        gains.append(gain)
    return Product(graph, gains, None).so_far()[-1]


def command(*arguments):
    """Wall and CPU seconds, and peak gigabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "seatrial", "lipschitz", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def resnet(_):
    """It leaves the network, its certificate and its report in build/resnet18."""
    (folder := Path("build/resnet18")).mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(ResNet18().eval(), (torch.zeros(1, 3, 224, 224),), path := folder / "net.onnx", dynamo=False)
    rows = [["lipschitz", *command(path, "--out", folder / "proof")]]
    rows.append(["--verify", *command(path, "--verify", folder / "proof/certificate.json")])
    print_table(["command", "wall s", "CPU s", "peak GB"], rows)
    metrics = json.loads((folder / "proof/result.json").read_text())["metrics"]
    figures = [metrics[f"{name}_bound"]["value"] for name in ("upper", "lower", "product")]
    figures.append(exact_product(read_network(path).graph))
    print_table(["upper", "lower", "product on tori", "product of exact norms"], [figures])


if __name__ == "__main__":
    run_parts(__doc__, {"sound": sound, "published": published, "resnet": resnet})
