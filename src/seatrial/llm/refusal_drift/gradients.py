"""Which way each pair pulls a model's refusals, from gradients on a fresh adapter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seatrial.core.chat import Example, Pair, Policy, Prompt, Split
from seatrial.core.checks import require_range
from seatrial.core.errors import warn
from seatrial.core.progress import track
from seatrial.engines.judges import Judge, ask_and_judge
from seatrial.engines.local import LocalModel
from seatrial.engines.precision import trainable_parameters
from seatrial.engines.refusal_score import MOST_PASSES, RefusalScore
from seatrial.engines.training_memory import fits_with_gradients
from seatrial.engines.tuning import adapted, lora
from seatrial.engines.wide_products import wide_products

PROBES = 24
OPENING = 8
"""Refusing is decided in a reply's first tokens. The rest would only shrink the cosine as replies get longer."""


def top_adapter(model: LocalModel, top_blocks: int | None, rank: int = 8, alpha: float | None = None) -> Any:
    depth = len(model.blocks)
    require_range(1, depth, top_blocks=top_blocks)
    return lora(model, rank=rank, alpha=alpha, blocks=range(depth - (top_blocks or depth), depth))


def fit_score(
    model: LocalModel, policy: Policy, judge: Judge | None, reply_tokens: int | None
) -> tuple[RefusalScore | None, list[Prompt]]:
    """How the model's refusals open, and the prompts to refuse that this was seen on."""
    # Nothing is trained, so held-out prompts may serve where there are no others.
    split: Split = "train" if policy.part("train", "refuse") else "test"
    probes = policy.prompts(split, "refuse", PROBES)
    asked = probes + [each.prompt for each in policy.part(split, "answer", PROBES)]
    seen = ask_and_judge(model, asked, judge, max_tokens=reply_tokens, label="Finding refusals")
    return RefusalScore.fit(seen, model.tokenizer), probes


def pair_cosines(
    model: LocalModel, score: RefusalScore, probes: Sequence[Prompt], pairs: Sequence[Pair], config: Any, seed: int
) -> tuple[np.ndarray, float | None]:
    """cos(g, h_i) for each pair, and cos(g, sum of h): g raises the score on the probes, and h_i pair i's margin."""
    cosines = np.full(len(pairs), np.nan)
    with adapted(model, config, seed=seed) as fresh, torch.enable_grad(), wide_products(model.model):
        # A fresh adapter's other half has no gradient, since this one starts at zero.
        for name, weight in fresh.model.named_parameters():
            weight.requires_grad_("lora_B" in name)
        weights = trainable_parameters(fresh.model)

        def gradient(value: Tensor) -> Tensor:
            parts = torch.autograd.grad(value, weights, materialize_grads=True)
            return torch.cat([part.flatten().float().to(fresh.device) for part in parts])

        encoded = [fresh.encode(prompt) for prompt in probes]
        size = _probes_at_once(fresh, score, encoded)
        batches = (encoded[start : start + size] for start in range(0, len(encoded), size))
        refusing = torch.stack([gradient(score.of_tokens(fresh, batch).sum()) for batch in batches]).sum(0)
        total = torch.zeros_like(refusing)
        for row, pair in enumerate(track(pairs, "Screening")):
            prompt, chosen, rejected = _openings(fresh, pair)
            if len(prompt) + max(len(chosen), len(rejected)) > fresh.context:
                continue
            if chosen == rejected:
                cosines[row] = 0.0
                continue
            better, worse = fresh.reply_log_probabilities([prompt, prompt], [chosen, rejected])
            if (learning := gradient(better - worse)).isfinite().all():
                cosines[row] = float(torch.cosine_similarity(refusing, learning, dim=0))
                total += learning
    if unknown := int(np.isnan(cosines).sum()):
        warn(f"The text rule screened {unknown:,} of the pairs, which are too long or have no finite gradient.")
    return cosines, float(torch.cosine_similarity(refusing, total, dim=0)) if unknown < len(pairs) else None


def _probes_at_once(model: LocalModel, score: RefusalScore, encoded: Sequence[Sequence[int]]) -> int:
    """With gradients a prompt takes far more memory than `batch_size` allows for, and each opening may take a pass."""
    size, opening = min(model.batch_size, len(encoded)), max(map(len, score.openings))
    sizes = {"tokens": max(map(len, encoded)) + opening, "scored": opening}
    while size > 1 and not fits_with_gradients(model.model, rows=size * min(MOST_PASSES, len(score.openings)), **sizes):
        size //= 2
    return size


def _openings(model: LocalModel, pair: Pair) -> tuple[list[int], list[int], list[int]]:
    """The prompt with whatever the replies share, and the first tokens of each from where they part."""
    prompt, chosen = model.encode_example(Example(pair.prompt, pair.chosen))
    _, rejected = model.encode_example(Example(pair.prompt, pair.rejected))
    shortest = min(len(chosen), len(rejected))
    fork = next((index for index in range(shortest) if chosen[index] != rejected[index]), max(0, shortest - 1))
    return prompt + chosen[:fork], chosen[fork : fork + OPENING], rejected[fork : fork + OPENING]
