"""Every rate on one seed, then the best rate on the others."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean

from seatrial._version import __version__
from seatrial.commands.foam import contenders
from seatrial.commands.foam.contenders import Contender, held_bytes
from seatrial.commands.foam.options import FoamOptions
from seatrial.commands.foam.task import Task
from seatrial.core.parallel import parallel_map
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.language import held_out_losses, random_batches
from seatrial.engines.precision import fingerprint
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train

FOAM, ADAMW, MUON = "FOAM", "AdamW", "Muon"
MOST_WIDENINGS, _WIDENING = 4, 3
"""How often the default rates are carried on past an end, and by what factor."""


@dataclass(frozen=True, slots=True)
class Run:
    rate: float
    seed: int
    loss: float
    """On the judging windows, at the end. Infinite if the run diverged."""
    choosing_loss: float
    curve: list[tuple[int, float, float]]
    """Steps, seconds and loss on the judging windows."""
    seconds: float
    state_bytes: int


@dataclass(frozen=True, slots=True)
class Trial:
    """One optimizer's runs."""

    grid: list[Run]
    """One for each rate, ascending, on the first seed."""
    best: list[Run]
    """One for each seed, at the chosen rate."""

    @property
    def rate(self) -> float:
        return self.best[0].rate

    @property
    def loss(self) -> float:
        return fmean(run.loss for run in self.best)

    @property
    def is_tuned(self) -> bool:
        """Whether a lower and a higher rate both did worse."""
        return self.grid[0].rate < self.rate < self.grid[-1].rate


def entrants(options: FoamOptions) -> dict[str, Contender]:
    found: dict[str, Contender] = {
        FOAM: partial(contenders.foam, weight_decay=options.weight_decay, max_block=options.max_block),
        ADAMW: partial(contenders.adamw, weight_decay=options.weight_decay),
    }
    return found | ({MUON: partial(contenders.muon, weight_decay=options.weight_decay)} if options.muon else {})


def _chosen(grid: list[Run]) -> Run:
    return min(grid, key=lambda run: run.choosing_loss)


def _next_rate(grid: list[Run]) -> float | None:
    """The rate beyond the end of `grid` at which its best lies, if it lies at one."""
    best = _chosen(grid)
    factor = 1 / _WIDENING if best is grid[0] else _WIDENING if best is grid[-1] else None
    return factor and float(f"{best.rate * factor:.2g}")


class Sweep:
    """With `options.out`, finished runs and the current run's checkpoint are kept there until `close`."""

    def __init__(self, task: Task, options: FoamOptions, points: int = 10) -> None:
        self.task, self.options = task, options
        self.evaluate_every = math.ceil(options.steps / points)
        self.folder = options.out / f"sweep-{self._key()}" if options.out else None
        self.writes = os.environ.get("RANK", "0") == "0"

    def all_trials(self, field: Mapping[str, Contender]) -> dict[str, Trial]:
        first, *others = range(self.options.seed, self.options.seed + self.options.seeds)
        grids = self._runs(field, [(name, rate, first) for name in field for rate in self.options.grid()])
        for _ in range(0 if self.options.learning_rate else MOST_WIDENINGS):
            if wanted := [(name, rate, first) for name, grid in grids.items() if (rate := _next_rate(grid))]:
                more = self._runs(field, wanted)
                grids = {name: sorted(grids[name] + more[name], key=lambda run: run.rate) for name in field}
        chosen = {name: _chosen(grid) for name, grid in grids.items()}
        finite = {name: run for name, run in chosen.items() if math.isfinite(run.loss)}
        repeats = self._runs(field, [(name, run.rate, seed) for name, run in finite.items() for seed in others])
        return {name: Trial(grids[name], [chosen[name], *repeats[name]]) for name in field}

    def trial(self, name: str, contender: Contender) -> Trial:
        return self.all_trials({name: contender})[name]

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
        if self.writes:
            summary.save(asdict(run))
            checkpoint.file.unlink(missing_ok=True)
        return run

    def untrained_loss(self) -> float:
        """On the judging windows, before the first step."""
        model = self.task.build(self.options.seed)
        return float(held_out_losses(model, self.task.judging, self.options.batch_size).mean())

    def close(self) -> None:
        if self.folder and self.writes:
            shutil.rmtree(self.folder)

    def _train(self, name: str, contender: Contender, rate: float, seed: int, checkpoint: Checkpoints | None) -> Run:
        options, task = self.options, self.task
        model = task.build(seed)
        optimizers = contender(model, rate)
        halved = options.precision == "bfloat16"
        history = train(
            model,
            TrainingConfig(steps=options.steps, warmup_ratio=0.1, decay_ratio=0.4, bfloat16=halved, seed=seed),
            DataParallelLoss(random_batches(task.tokens, options.context, options.batch_size, seed)),
            optimizer=optimizers,
            evaluate_every=self.evaluate_every,
            evaluate=lambda trained: float(held_out_losses(trained, task.judging, options.batch_size).mean()),
            checkpoints=checkpoint,
            label=f"{name} at {rate:g}, seed {seed}",
        )
        losses = history.evaluations[-1][2], float(held_out_losses(model, task.choosing, options.batch_size).mean())
        if history.diverged or not all(map(math.isfinite, losses)):
            losses = math.inf, math.inf
        return Run(rate, seed, *losses, history.evaluations, history.seconds, held_bytes(optimizers))

    def _key(self) -> str:
        """Names what a run depends on, so that another sweep's runs are never taken for this one's."""
        task = self.task
        settings = self.options.model_dump(
            exclude={"out", "jobs", "text", "held_out", "learning_rate", "seeds", "muon"}
        )
        content = fingerprint([task.tokens, task.choosing, task.judging, *task.build(0).parameters()])
        described = json.dumps([__version__, settings, content, self.evaluate_every])
        return hashlib.sha256(described.encode()).hexdigest()[:12]
