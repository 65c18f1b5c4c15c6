"""Whether a consistency term pulls the weights the way that would undo the damage."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.progress import track
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import random_batches
from seatrial.models.faults.intake import as_tokens, context_for
from seatrial.models.faults.objectives import CONSISTENCY_TERMS, Passes, cross_entropy
from seatrial.models.faults.tiles import Faults


def probe(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    batches: int = 16,
    batch_size: int = 16,
    context: int | None = None,
    seed: int = 0,
) -> dict[str, Estimate]:
    """For each objective with a consistency term, the mean cosine of its gradient with that of CE(q) - CE(p).

    Both are taken on the same batch and faults, over the weights of the blocks. The model is left as it was.
    """
    passes = Passes(model, faults or Faults(), seed, hidden=True)
    weights = [weight for block in passes.blocks for weight in block.parameters() if weight.requires_grad]
    draw = random_batches(as_tokens(tokens, model), context_for(model, context), batch_size, seed)

    def slope(term: Tensor) -> Tensor:
        parts = torch.autograd.grad(term, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten().float() for part in parts])

    cosines: dict[str, list[float]] = {name: [] for name in CONSISTENCY_TERMS}
    with in_mode(model, training=False), torch.enable_grad():
        for number in track(range(batches), "Probing"):
            batch = {name: values.to(device_of(model)) for name, values in draw(number).items()}
            hits = passes.injector.hits.total()
            clean, faulty = passes.clean(batch), passes.faulty(batch)
            if passes.injector.hits.total() == hits:
                continue  # Without a fault there is no damage, and no direction.
            damage = slope(cross_entropy(faulty[0], batch) - cross_entropy(clean[0], batch))
            for name, term in CONSISTENCY_TERMS.items():
                cosines[name].append(float(functional.cosine_similarity(slope(term(clean, faulty)), damage, dim=0)))
    if not passes.injector.hits.total():
        raise InputError("no tile failed in any batch of the probe.\nRaise the rate or the number of batches.")
    return {name: mean_interval(values) for name, values in cosines.items()}
