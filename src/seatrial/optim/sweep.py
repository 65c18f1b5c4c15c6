"""Training one model with each optimizer: every learning rate on one seed, then the best rate on the others."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial._version import __version__
from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_positive, require_range, require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.parallel import parallel_map
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.devices import choose_device
from seatrial.engines.language import (
    as_tokens,
    context_for,
    held_out_losses,
    random_batches,
    require_unseen,
    require_windows,
    spread_windows,
)
from seatrial.engines.precision import fingerprint
from seatrial.engines.tiny import byte_tokens, tiny_gpt
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train
from seatrial.optim import contenders
from seatrial.optim.comparison import ADAMW, FOAM, MUON, Comparison, Run, Trial
from seatrial.optim.contenders import Contender, held_bytes

RATES_FROM_SCRATCH = (0.002, 0.005, 0.01, 0.025, 0.05)
RATES_FOR_A_MODEL = (0.00003, 0.0001, 0.0003, 0.001, 0.003)
MOST_WIDENINGS, _WIDENING = 4, 3
"""How often the default rates are carried on past an end, and by what factor."""
MOST_WEIGHTS, MANY_PASSES = 2_000_000_000, 10
_CHOOSING_LOSS = attrgetter("choosing_loss")


def compare_optimizers(
    tokens: str | ArrayLike | Tensor,
    held_out: str | ArrayLike | Tensor,
    model: nn.Module | None = None,
    *,
    learning_rates: Sequence[float] = (),
    seeds: int = 3,
    steps: int = 300,
    batch_size: int = 32,
    context: int = 32,
    windows: int = 768,
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    max_block: int | None = None,
    weight_decay: float = 0.0,
    muon: bool = True,
    precision: Literal["float32", "bfloat16"] = "float32",
    device: str | None = None,
    checkpoint_folder: str | os.PathLike[str] | None = None,
    seed: int = 0,
) -> Comparison:
    """Train the same language model with FOAM, AdamW and Muon at several learning rates, and compare each at its best.

    Args:
        tokens: The token ids to train on, in one row. Without `model`, a string is read as its bytes.
        held_out: The same for the text to evaluate on.
        model: A module that maps token ids to logits. Each run trains a float32 copy of it. By default a small GPT
            with `layers` blocks, this `width` and `heads` attention heads is trained from scratch, on the llm extra.
        learning_rates: The rates to try. By default five, and more while the best lies at an end of them.
        seeds: How many runs each optimizer gets at its best rate. The intervals are over these.
        steps: The optimizer steps of a run.
        batch_size: The windows in a step, over all processes.
        context: The tokens in a window.
        windows: The most held-out windows that the losses are measured on. As many others choose the rates.
        max_block: As in `FOAM`.
        weight_decay: That of every optimizer. Biases and norms get none.
        muon: Compare with Muon too.
        precision: The dtype of the forward and backward passes.
        device: Where to train. By default the best device there is.
        checkpoint_folder: Where runs are kept until the last ends, so that an interrupted call resumes.
        seed: The first of the seeds, which fix the initial weights and the batches.
    """
    require_range(1, seeds=seeds, windows=windows)
    require_positive(learning_rates=min(learning_rates, default=None))
    require_choice(("float32", "bfloat16"), precision=precision)
    sizes = {"layers": layers, "width": width, "heads": heads}
    task = prepare(tokens, held_out, model, context=context, windows=windows, device=device, **sizes)
    if (passes := steps * batch_size * context / len(task.tokens)) > MANY_PASSES:
        warn(
            f"Each run reads the text {passes:,.0f} times, so the optimizer that learns fastest may overfit most. "
            "Give more text, or fewer steps."
        )
    field: dict[str, Contender] = {
        FOAM: partial(contenders.foam, weight_decay=weight_decay, max_block=max_block),
        ADAMW: partial(contenders.adamw, weight_decay=weight_decay),
    } | ({MUON: partial(contenders.muon, weight_decay=weight_decay)} if muon else {})
    folder = None
    if checkpoint_folder is not None:
        # Named for all that a run depends on, so that another sweep's runs are never taken for this one's.
        content = fingerprint([task.tokens, task.tuning, task.test, *task.build(0).parameters()])
        settings = [__version__, content, steps, batch_size, context, heads, max_block, weight_decay, precision, device]
        key = hashlib.sha256(json.dumps([*settings, seed]).encode()).hexdigest()
        folder = Path(checkpoint_folder, f"sweep-{key[:12]}")
    sweep = Sweep(task, steps, batch_size, precision, folder)
    rates = sorted(set(map(float, learning_rates)))
    default = RATES_FROM_SCRATCH if model is None else RATES_FOR_A_MODEL
    trials = sweep.trials(field, rates or default, range(seed, seed + seeds), widen=not rates)
    untrained = sweep.loss(task.build(seed), task.test)
    if folder and _is_first_process():
        shutil.rmtree(folder)
    unit = "nats/byte" if model is None and task.tokens.dtype == torch.uint8 else "nats/token"
    return Comparison(trials, steps, untrained, unit, bool(rates), model is not None, weight_decay, max_block)


@dataclass(frozen=True, slots=True)
class Task:
    """The model and the tokens on which the optimizers compete."""

    build: Callable[[int], nn.Module]
    """A fresh model on the device, from a seed."""
    tokens: Tensor
    tuning: Tensor
    """The held-out windows that choose each optimizer's rate."""
    test: Tensor
    """Those that give the reported losses."""


def prepare(
    tokens: str | ArrayLike | Tensor,
    held_out: str | ArrayLike | Tensor,
    model: nn.Module | None = None,
    *,
    context: int,
    windows: int,
    device: str | None = None,
    **sizes: int,
) -> Task:
    texts = (byte_tokens(each) if isinstance(each, str) and model is None else each for each in (tokens, held_out))
    rows = [as_tokens(text, model) for text in texts]
    for name, row in zip(("tokens", "held_out"), rows, strict=True):
        require_windows(row, context_for(model, context), 2, name)
    require_unseen(*rows)
    vocabulary, chosen = 0, choose_device(device)
    if model is None:
        # The vocabulary is the tokens that occur. A table lookup keeps a corpus of bytes at one byte a token.
        occurs = sum(row.bincount(minlength=max(int(each.max()) for each in rows) + 1) for row in rows) > 0
        numbers = (torch.cumsum(occurs, 0) - 1).to(torch.promote_types(rows[0].dtype, rows[1].dtype)).numpy()
        rows, vocabulary = [torch.from_numpy(numbers[row.numpy()]) for row in rows], int(numbers[-1]) + 1

    def build(seed: int) -> nn.Module:
        fresh = SmallGPT(vocabulary, context=context, seed=seed, **sizes) if model is None else deepcopy(model)
        return fresh.to(chosen, torch.float32)

    cut = spread_windows(rows[1], context, 2 * windows)
    return Task(build, rows[0], cut[1::2], cut[::2])


class SmallGPT(nn.Module):
    """GPT-2 with an untied head. `nn.Linear` without biases replaces its `Conv1D`, which stores weights transposed."""

    def __init__(self, vocabulary: int, *, layers: int, width: int, heads: int, context: int, seed: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"{heads} heads cannot share a width of {width}.\nMake it a multiple of heads.")
        remedy = f"Lower {argument('width')} or {argument('layers')}."
        weights = width * (12 * layers * width + context)
        require_within(weights, MOST_WEIGHTS, where="the small GPT", unit="weights", remedy=remedy)
        tokens = {"vocab_size": vocabulary, "eos_token_id": None, "tie_word_embeddings": False}
        model = tiny_gpt("gpt2", layers=layers, width=width, heads=heads, context=context, seed=seed, **tokens)
        model.set_attn_implementation("sdpa")  # It is causal without a mask.
        self.body, self.head = model.transformer, model.lm_head
        for name, layer in list(self.named_modules()):
            if hasattr(layer, "nf"):
                self.set_submodule(name, nn.utils.skip_init(nn.Linear, layer.nx, layer.nf, bias=False))
        for block in self.body.h:
            # Norms first. The order rounds the gradient's norm, and the published losses were measured in this one.
            block._modules = dict(sorted(block._modules.items(), key=lambda pair: not pair[0].startswith("ln")))
        draws = torch.Generator().manual_seed(seed)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02, generator=draws)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Transformers' own spends a millisecond on its wrappers and the mask, a sixth of a step at the demo's size."""
        hidden = self.body.wte(input_ids) + self.body.wpe.weight[: input_ids.shape[1]]
        for block in self.body.h:
            hidden = block(hidden)
        return self.head(self.body.ln_f(hidden))


@dataclass
class Sweep:
    task: Task
    steps: int
    batch_size: int
    precision: str = "float32"
    folder: Path | None = None
    """Holds the finished runs, and the current run's checkpoint."""
    evaluations: int = 10

    def trials(
        self, field: Mapping[str, Contender], rates: Sequence[float], seeds: Sequence[int], *, widen: bool = False
    ) -> dict[str, Trial]:
        first, *others = seeds
        grids = self._runs(field, [(name, rate, first) for name in field for rate in rates])
        for _ in range(MOST_WIDENINGS * widen):
            if wanted := [(name, rate, first) for name, grid in grids.items() if (rate := _next_rate(grid))]:
                more = self._runs(field, wanted)
                grids = {name: sorted(grids[name] + more[name], key=lambda run: run.rate) for name in field}
        chosen = {name: min(grid, key=_CHOOSING_LOSS) for name, grid in grids.items()}
        finite = {name: run for name, run in chosen.items() if math.isfinite(run.loss)}
        repeats = self._runs(field, [(name, run.rate, seed) for name, run in finite.items() for seed in others])
        return {name: Trial(grids[name], [chosen[name], *repeats[name]]) for name in field}

    def _runs(self, field: Mapping[str, Contender], wanted: list[tuple[str, float, int]]) -> dict[str, list[Run]]:
        # One at a time on one machine, where runs would share torch's threads and its generator.
        runs = parallel_map(lambda each: self.run(each[0], field[each[0]], *each[1:]), wanted, jobs=1)
        return {name: [run for (whose, *_), run in zip(wanted, runs, strict=True) if whose == name] for name in field}

    def run(self, name: str, contender: Contender, rate: float, seed: int) -> Run:
        if self.folder is None:
            return self._train(name, contender, rate, seed, None)
        files = (self.folder / f"{name}-{rate}-{seed}.{kind}.safetensors" for kind in ("done", "state"))
        summary, checkpoint = map(Checkpoints, files)
        if finished := summary.load():
            return Run(**finished)
        run = self._train(name, contender, rate, seed, checkpoint)
        if _is_first_process():
            summary.save(asdict(run))
            checkpoint.file.unlink(missing_ok=True)
        return run

    def loss(self, model: nn.Module, windows: Tensor) -> float:
        return float(held_out_losses(model, windows, self.batch_size).mean())

    def _train(self, name: str, contender: Contender, rate: float, seed: int, checkpoint: Checkpoints | None) -> Run:
        task, model, halved = self.task, self.task.build(seed), self.precision == "bfloat16"
        optimizers = contender(model, rate)
        history = train(
            model,
            TrainingConfig(steps=self.steps, warmup_ratio=0.1, decay_ratio=0.4, bfloat16=halved, seed=seed),
            DataParallelLoss(random_batches(task.tokens, task.test.shape[1], self.batch_size, seed)),
            optimizer=optimizers,
            evaluate=partial(self.loss, windows=task.test),
            evaluate_every=math.ceil(self.steps / self.evaluations),
            checkpoints=checkpoint,
            label=f"{name} at {rate:g}, seed {seed}",
        )
        losses = history.evaluations[-1][2], self.loss(model, task.tuning)
        if history.diverged or not all(map(math.isfinite, losses)):
            losses = math.inf, math.inf
        return Run(rate, seed, *losses, history.evaluations, history.seconds, held_bytes(optimizers))


def _next_rate(grid: list[Run]) -> float | None:
    """The rate beyond the end of `grid` at which its best lies, if it lies at one."""
    best = min(grid, key=_CHOOSING_LOSS)
    factor = 1 / _WIDENING if best is grid[0] else _WIDENING if best is grid[-1] else None
    return factor and float(f"{best.rate * factor:.2g}")


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
