"""The Lipschitz bound beside LipSDP (cvxpy with Clarabel) and ECLipsE-Fast (eclipse-nn), on the same threads.

Random networks are Gaussian with deviation 0.7 / sqrt(inputs). Trained ones are scikit-learn MLPs on its copy of the
UCI handwritten digits, so no data folder is needed.
"""

import math
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
from harness import cpu_timed, print_table, run_parts, timed
from scipy.linalg import blas, lapack

from seatrial.models.lipschitz import as_network, certify, lipschitz_bound, verify
from seatrial.models.lipschitz.search import uniform
from seatrial.models.lipschitz.sweep import Chain, sweep


def random_network(widths, activation="relu", seed=0):
    random = np.random.default_rng(seed)
    weights = [random.standard_normal((m, n), np.float32) * np.float32(0.7 / n**0.5) for n, m in pairwise(widths)]
    return as_network(weights, activation=activation)


def trained_network(hidden, seed=0):
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier
    from threadpoolctl import threadpool_limits

    pixels, digits = load_digits(return_X_y=True)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        return as_network(MLPClassifier(hidden, random_state=seed).fit(pixels / 16, digits))


def solve_lipsdp(network):
    """One multiplier a neuron. Clarabel splits the block-tridiagonal constraint by itself."""
    import cvxpy as cp

    weights = [layer.weight.astype(np.float64) for layer in network.layers]
    # Only the row space of the first layer matters, which spares the solver the rest of the input.
    weights[0] = np.linalg.qr(weights[0].T)[1].T
    sizes = [weight.shape[1] for weight in weights]
    blocks = [[np.zeros((rows, columns)) for columns in sizes] for rows in sizes]
    squared = cp.Variable()
    blocks[0][0] = squared * np.eye(sizes[0])
    for k, (weight, layer) in enumerate(zip(weights[:-1], network.layers, strict=False)):
        (low, high), multiplier = layer.activation.slopes, cp.diag(cp.Variable(len(weight), nonneg=True))
        if low:
            blocks[k][k] = blocks[k][k] + low * high * weight.T @ multiplier @ weight
        blocks[k + 1][k] = -(low + high) / 2 * multiplier @ weight
        blocks[k][k + 1], blocks[k + 1][k + 1] = blocks[k + 1][k].T, multiplier
    blocks[-1][-1] = blocks[-1][-1] - weights[-1].T @ weights[-1]
    cp.Problem(cp.Minimize(squared), [cp.bmat(blocks) >> 0]).solve(solver="CLARABEL")
    return math.sqrt(squared.value)


def eclipse_fast(layers):
    import torch
    from eclipse_nn import ECLipsE_Fast

    weights = [torch.as_tensor(layer.weight).double() for layer in layers]
    seconds, bound = timed(lambda: ECLipsE_Fast(weights, [0.0] * len(weights), [1.0] * len(weights)))
    return seconds, float(bound)


def smallest(_):
    widths = {"random 2 x 10": [10, 10, 10, 5], "random 6 x 10": [10] * 8, "random 2 x 16": [16, 16, 16, 10]}
    against_lipsdp({name: random_network(each) for name, each in widths.items()})


def lipsdp(_):
    networks = {
        "random 3 x 20": random_network([20] * 4 + [10]),
        "random 3 x 20, GELU": random_network([20] * 4 + [10], "gelu"),
        "random 3 x 20, leaky ReLU": random_network([20] * 4 + [10], "leaky_relu:0.2"),
        "random 2 x 32": random_network([32] * 3 + [10]),
        "digits 2 x 32": trained_network((32, 32)),
    }
    against_lipsdp(networks)


def against_lipsdp(networks):
    """The peer's time is that of building, compiling and solving its program. Neither side pays for imports."""
    for method in (solve_lipsdp, certify):
        method(random_network([2, 2, 2]))
    rows = []
    for name, network in networks.items():
        theirs, optimum = cpu_timed(partial(solve_lipsdp, network))
        # Short runs are noisy, so both sides get the best of five.
        if theirs < 0.5:
            theirs = min(cpu_timed(partial(solve_lipsdp, network))[0] for _ in range(5))
        runs = [cpu_timed(partial(certify, network)) for _ in range(5)]
        ours, certificate = min(seconds for seconds, _ in runs), runs[0][1]
        whole = cpu_timed(partial(lipschitz_bound, network))[0]
        rows.append([name, optimum, f"{certificate.bound / optimum - 1:+.4%}", theirs, ours, theirs / ours, whole])
    columns = ["network", "LipSDP", "ours above it", "cvxpy CPU s", "certify CPU s", "times faster", "lipschitz_bound"]
    print_table(columns, rows)


def many_small(_):
    """Networks of 1 to 5 hidden layers of 1 to 10 neurons, with rows of uneven size."""
    random, excess = np.random.default_rng(2026), []
    for _ in range(200):
        widths = random.integers(1, 11, random.integers(3, 8))
        activation = str(random.choice(["relu", "gelu", "silu", "sigmoid", "leaky_relu:0.1"]))
        weights = [random.normal(size=(m, n)) * random.lognormal(0, 0.5, (m, 1)) for n, m in pairwise(widths)]
        found = certify(as_network(weights, activation=activation))
        # Scaling neurons leaves LipSDP's optimum as it is. Without it, the solver itself can be 0.06% off.
        hidden = [np.sqrt(each) * 2.0**power for each, power in zip(found.multipliers, found.exponents, strict=True)]
        scales = [np.ones(widths[0]), *hidden, np.full(widths[-1], found.bound)]
        scaled = [weight * scales[k] / scales[k + 1][:, None] for k, weight in enumerate(weights)]
        with warnings.catch_warnings(action="ignore"):
            excess.append(1 / solve_lipsdp(as_network(scaled, activation=activation)) - 1)
    shares = [f"{each:+.5%}" for each in np.quantile(excess, [0, 0.5, 1])]
    print_table(["networks", "least above LipSDP", "median", "most"], [[len(excess), *shares]])


def tightness(_):
    networks = {
        "digits 3 x 128": partial(trained_network, (128,) * 3),
        "digits 3 x 128, seed 1": partial(trained_network, (128,) * 3, 1),
        "digits 3 x 128, seed 2": partial(trained_network, (128,) * 3, 2),
        "digits 8 x 64": partial(trained_network, (64,) * 8),
        "digits 3 x 512": partial(trained_network, (512,) * 3),
        "random 20 x 50": partial(random_network, [50] * 21 + [10]),
        "random 50 x 100": partial(random_network, [100] * 51 + [10]),
    }
    rows = []
    for name, make in networks.items():
        network = make()
        seconds, bound = cpu_timed(partial(lipschitz_bound, network))
        assert verify(network, bound.certificate)
        peer, swept = eclipse_fast(network.layers)[1], certify(network, refine=False).bound
        rows.append([name, bound.product, peer, swept, bound.upper, bound.lower, bound.upper / bound.lower, seconds])
    print_table(["network", "product", "ECLipsE-Fast", "no refinement", "upper", "lower", "ratio", "CPU s"], rows)


def bare_kernels(network):
    """The seconds inside the sweep's three calls a layer, on matrices that are laid out for them beforehand."""
    total, solved = 0.0, np.asfortranarray(network.layers[0].weight.T, np.float64)
    square = np.zeros_like(solved)
    for layer in (*network.layers[1:], None):
        total += timed(partial(blas.dsyrk, -1.0, solved, trans=1, c=square, overwrite_c=1))[0]
        square[np.diag_indices_from(square)] -= 8 * square.diagonal().mean()
        seconds, (factor, failed) = timed(partial(lapack.dpotrf, square, clean=0, overwrite_a=1))
        assert not failed
        total += seconds
        if layer:
            solved[:] = layer.weight.T
            total += timed(partial(blas.dtrsm, 1.0, factor, solved, trans_a=1, overwrite_b=1))[0]
            solved /= np.abs(solved[0]).max()
    return total


def large(_):
    network = random_network([1000] * 101)
    bare = ours = whole = math.inf
    for _ in range(3):
        bare = min(bare, bare_kernels(network))
        seconds, certificate = timed(partial(certify, network, refine=False))
        ours = min(ours, seconds)
        seconds, bound = timed(partial(lipschitz_bound, network, refine=False))
        whole = min(whole, seconds)
    checking, holds = timed(partial(verify, network, certificate))
    assert holds
    # The peer takes the same time for every layer, and over a minute for all of them.
    sample = network.layers[:10]
    seconds, sampled = eclipse_fast(sample)
    chain, start = Chain.of(network), Chain.of(as_network([layer.weight for layer in sample], activation="relu"))
    assert math.isclose(sweep(start, uniform(start)).certificate.bound, sampled, rel_tol=1e-6)
    peer, theirs = sweep(chain, uniform(chain)).certificate.bound, 10 * seconds
    print_table(
        ["100 x 1,000", "bound", "s", "s over bare BLAS", "ECLipsE-Fast s over it"],
        [
            ["bare BLAS calls", "", bare, 1.0, theirs / bare],
            ["certify", certificate.bound, ours, ours / bare, theirs / ours],
            ["lipschitz_bound", bound.upper, whole, whole / bare, theirs / whole],
            ["verify", "", checking, checking / bare, theirs / checking],
            ["ECLipsE-Fast (10 layers timed; its rule in our sweep)", peer, theirs, theirs / bare, 1.0],
        ],
    )
    print(f"{peer / certificate.bound:,.0f} times tighter. Product {bound.product:.3g}, lower bound {bound.lower:.3g}.")


if __name__ == "__main__":
    run_parts(
        __doc__,
        {"smallest": smallest, "lipsdp": lipsdp, "many-small": many_small, "tightness": tightness, "large": large},
    )
