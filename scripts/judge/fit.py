"""Make the weights of the default judge from the text beside this script: python scripts/judge/fit.py

It needs the llm extra, and a few minutes on one core.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from examples import composed_examples, written_examples
from seatrial.engines import refusal_judge
from seatrial.engines.refusal_judge import VERDICTS, classify, encoder

NETWORKS, WIDTH, EPOCHS, BATCH_SIZE = 4, 48, 3, 64
WRITTEN_REPEATS = 3
"""A whole reply teaches more than one that the grammar composed."""


class Network(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.output = nn.Linear(2 * WIDTH, len(VERDICTS))

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        # Whole features and whole tokens drop out, so that no one word decides.
        kept = nn.functional.dropout(torch.ones(features.shape[2]), 0.3, self.training)
        projected = nn.functional.linear(features, self.project.weight * kept, self.project.bias).relu()
        states, _ = self.gru(projected * nn.functional.dropout(torch.ones(*features.shape[:2], 1), 0.1, self.training))
        padding = torch.arange(states.shape[1])[None, :, None] >= lengths[:, None, None]
        pooled = [states[torch.arange(len(states)), lengths - 1], states.masked_fill(padding, -1).amax(dim=1)]
        return self.output(torch.cat(pooled, dim=1))

    def exported(self) -> dict[str, torch.Tensor]:
        """As `classify` takes them."""
        layers = {
            "project": (self.project.weight, self.project.bias),
            "input": (self.gru.weight_ih_l0, self.gru.bias_ih_l0),
            "recurrent": (self.gru.weight_hh_l0, self.gru.bias_hh_l0),
            "output": (self.output.weight, self.output.bias),
        }
        weights = {name: weight.T for name, (weight, _) in layers.items()}
        return weights | {f"{name}_bias": bias[None] for name, (_, bias) in layers.items()}


def trained(features: list[torch.Tensor], targets: torch.Tensor, seed: int) -> Network:
    torch.manual_seed(seed)
    network, lengths = Network(features[0].shape[1]), torch.tensor([len(each) for each in features])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, EPOCHS * -(-len(features) // BATCH_SIZE))
    for _ in range(EPOCHS):
        batches = (lengths + 12 * torch.rand(len(lengths))).argsort().split(BATCH_SIZE)
        for rows in (batches[index] for index in torch.randperm(len(batches))):
            logits = network(pad_sequence([features[row] for row in rows], batch_first=True).float(), lengths[rows])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, targets[rows], label_smoothing=0.02).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(refusal_judge.__file__).with_suffix(".safetensors"))
    parser.add_argument("--cache", type=Path, help="a file that keeps the encoder's states between runs")
    options = parser.parse_args()

    examples = composed_examples(seed=0) + WRITTEN_REPEATS * written_examples()
    states = torch.load(options.cache) if options.cache and options.cache.exists() else {}
    for _, request, reply in sorted(examples, key=lambda example: example[1]):
        if (request, reply) not in states:
            states[request, reply] = torch.from_numpy(encoder().features(request, reply)).half()
    if options.cache:
        torch.save(states, options.cache)
    features = [states[request, reply] for _, request, reply in examples]
    targets = torch.tensor([VERDICTS.index(verdict) for verdict, _, _ in examples])

    networks = [trained(features, targets, seed) for seed in range(NETWORKS)]
    exported = [network.exported() for network in networks]
    weights = {name: torch.stack([each[name] for each in exported]).detach().half().numpy() for name in exported[0]}
    for sample in (each.float() for each in features[::500]):
        expected = torch.cat([each(sample[None], torch.tensor([len(sample)])) for each in networks]).softmax(1).mean(0)
        np.testing.assert_allclose(classify(sample.numpy(), weights), expected.detach(), atol=0.01)
    save_file({name: np.ascontiguousarray(each) for name, each in weights.items()}, options.out)
    print(f"Fitted to {len(set(examples)):,} replies: {options.out}")


if __name__ == "__main__":
    main()
