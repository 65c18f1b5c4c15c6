"""The certificate of a dense network of 100 million parameters on a device, against the same on the CPU."""

from functools import partial

import torch
from bench_lipschitz import random_network
from harness import device_timed, print_table, timed

from seatrial.models.lipschitz import certify, verify
from seatrial.models.lipschitz.verifier import verify_chain


def run(device: str, small: bool) -> None:
    network = random_network([300] * 4 if small else [1000] * 101)
    on_cpu, wanted = timed(partial(certify, network, refine=False))
    seconds, found = device_timed(partial(certify, network, refine=False, device=device), device)
    checking, holds = device_timed(partial(verify_chain, network.layers, found, torch.device(device)), device)
    assert holds
    assert verify(network, found)
    parameters = sum(layer.weight.size for layer in network.layers)
    print_table(
        ["parameters", "seconds", "of which the check", "CPU, seconds", "times faster", "bound over the CPU's"],
        [[f"{parameters:,}", seconds, checking, on_cpu, on_cpu / seconds, found.bound / wanted.bound]],
    )
