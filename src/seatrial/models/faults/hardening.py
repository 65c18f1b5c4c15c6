"""Training a model to predict the same with and without faults."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from torch import nn

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.lockstep import agreed, processes
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.precision import UNCHANGED, AsSaved, UnchangedError, fingerprint, trainable_parameters
from seatrial.engines.sharding import is_shard, is_sharded
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train
from seatrial.engines.training_memory import require_pass_room
from seatrial.models.faults.adapters import adapter_for
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.damage import TOLERANCE, Damage, Survey
from seatrial.models.faults.measuring import SWEEP, measure, survey
from seatrial.models.faults.objectives import HardeningLoss, Objective, probe_gradients, require_possible
from seatrial.models.faults.tasks import Data, Task, Text, require_held_out, task_of
from seatrial.models.faults.tiles import Faults

_ADAPTER_RATE, _HIGHEST_RATE = 10, 3e-3


@dataclass(frozen=True, slots=True, repr=False)
class TrainingRun(Reportable):
    """What `harden` did. It says nothing of the model's tolerance: `harden_and_measure` does."""

    objective: Objective
    """What was minimised."""
    losses: list[float]
    """Its value at each step."""

    def report(self) -> Result:
        """The training curve."""
        from seatrial.models.faults.report import training_report

        return training_report(self)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Hardening(Reportable):
    """A model before and after hardening, on the same held-out windows and faults."""

    before: Survey
    """The model as it was given."""
    after: Survey
    """The trained model."""
    training: TrainingRun
    """The run between the two."""
    rivals: dict[str, Damage]
    """The model as the other objectives left it."""
    cosines: dict[str, Estimate]
    """If probed: for each consistency term, the cosine between its gradient and that of the damage."""
    harm: str | None
    """How the trained model is worse than the old one by more than noise, if it is."""
    is_kept: bool
    """Whether the model has the trained weights. Otherwise it has its old ones again."""
    checkpoints: list[Path]
    """The files that the runs resume from. Delete them once the model is saved."""

    def report(self) -> Result:
        """The degradation before and after, what hardening cost, and the objectives in rank."""
        from seatrial.models.faults.report import hardening_report

        return hardening_report(self)


def usual_learning_rate(model: nn.Module, *, for_adapter: bool = False) -> float:
    """A power law in the model's size, through 1.5e-3 at 170,000 weights and 1e-4 at distilgpt2's 82 million.

    An adapter takes ten times that.
    """
    size, factor = sum(weight.numel() for weight in model.parameters()), _ADAPTER_RATE if for_adapter else 1
    return float(f"{min(_HIGHEST_RATE, factor * 1.5e-3 * (size / 170_000) ** -0.44):.1e}")


def harden(
    model: nn.Module,
    tokens: Data,
    faults: Faults | None = None,
    *,
    objective: Objective = "output-kl",
    weight: float | None = None,
    steps: int = 300,
    batch_size: int = 16,
    context: int | None = None,
    learning_rate: float | None = None,
    micro_batch: int | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    activation_checkpointing: bool = False,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_seconds: float | None = None,
    seed: int = 0,
) -> TrainingRun:
    """Train a model in place to predict the same with and without faults.

    The default minimises CE(p) + weight KL(p, q), with p the clean and q the faulty prediction. Under torchrun, the
    processes share each batch.

    Args:
        model: Any module that `measure` takes. Parameters with `requires_grad` off stay as they are, so a PEFT model
            trains its adapter. The statistics of batch normalisation stay too.
        tokens: The token ids of the training text, in one row. For a classifier, its `Examples`.
        faults: The faults to train under. By default, 2% of the tiles are erased.
        objective: What to minimise. The method's page gives each formula.
        weight: The weight of the objective's penalty. By default 2 for "output-kl", and 1 for the others.
        steps: The optimizer steps.
        batch_size: The windows or examples in a step, over all processes.
        context: The tokens in a window. By default 128, or all that the model takes if that is less.
        learning_rate: The peak learning rate of AdamW. By default it follows from the model's size.
        micro_batch: The most of them in one forward pass, to save memory.
        precision: The dtype of the forward and backward passes.
        activation_checkpointing: Keep only each block's input, and run the block again, with the same faults, for its
            gradient.
        checkpoint: A file that the trainable weights and the optimizer are saved to, and that the run resumes from.
        checkpoint_seconds: The time between two saves. By default five minutes.
        seed: The seed of the batches and the faults.
    """
    faults = faults or Faults()
    if faults.kind == "bitflip":
        raise InputError("bit flips give no finite gradient.\nTrain on erase: checksums turn a flip into an erasure.")
    if not (weights := trainable_parameters(model)):
        raise InputError("every weight of the model is frozen.\nSwitch requires_grad on for those to train.")
    if any(each.element_size() < 4 and not is_shard(each) for each in weights):
        raise InputError('small updates vanish in 16-bit weights.\nCall model.float(), and give precision="bfloat16".')
    require_choice(("float32", "bfloat16"), precision=precision)
    require_range(1, batch_size=batch_size)
    require_range(0, weight=weight, checkpoint_seconds=checkpoint_seconds)
    require_possible(model, objective, adapts=not any(map(is_shard, weights)))
    if weight is None:
        weight = 2.0 if objective == "output-kl" else 1.0
    task = task_of(model, tokens, context)
    _require_room(model, task, batch_size, micro_batch, activation_checkpointing)
    batches = task.training_batches(batch_size, seed)
    loss = HardeningLoss(model, task, objective, faults, weight, seed)
    checkpoints, start = None, fingerprint(weights)
    if checkpoint is not None:
        identity = asdict(faults) | {"objective": objective, "weight": weight} | task.identity(steps * batch_size, seed)
        checkpoints = Checkpoints(Path(checkpoint), checkpoint_seconds, identity=identity)
    with loss.running() as dropout:
        config = TrainingConfig(
            steps=steps,
            learning_rate=usual_learning_rate(model) if learning_rate is None else learning_rate,
            betas=(0.9, 0.95),
            warmup_ratio=0.1,
            decay_ratio=0.9,
            micro_batch_size=micro_batch,
            bfloat16=precision == "bfloat16",
            activation_checkpointing=activation_checkpointing,
            dropout=dropout,
            seed=seed,
        )
        history = train(
            model,
            config,
            DataParallelLoss(batches, loss),
            after_step=loss.after_step,
            extra_state=loss.carried,
            checkpoints=checkpoints,
            label=f"Training on {objective}",
        )
    diverged = history.diverged or len(history.skipped) == steps
    if diverged or fingerprint(weights) == start:
        if checkpoints:
            checkpoints.discard()  # It is of no use, and would block a run at another rate.
        if not diverged:
            raise InputError(UNCHANGED)
        raise InputError(f"training diverged by step {len(history.losses):,}.\nLower the learning rate or the weight.")
    if history.skipped:
        warn(f"{count(len(history.skipped), 'step')} had a gradient that was not finite, and changed nothing.")
    return TrainingRun(objective, history.losses)


def harden_and_measure(
    model: nn.Module,
    tokens: Data,
    held_out: Data,
    faults: Faults | None = None,
    *,
    objective: Objective = "output-kl",
    compare: Sequence[Objective] = (),
    probe: bool = False,
    keep_worse: bool = False,
    train_rate: float | None = None,
    lora_rank: int | None = None,
    activation_checkpointing: bool = False,
    checkpoint_folder: str | PathLike[str] | None = None,
    checkpoint_seconds: float | None = None,
    batch_size: int = 16,
    micro_batch: int | None = None,
    context: int | None = None,
    sweep: Sequence[float] = SWEEP,
    site_windows: int = 16,
    tolerance: float = TOLERANCE,
    checksums: Repair | None = None,
    windows: int | None = None,
    draws: int = 1,
    weight: float | None = None,
    steps: int = 300,
    learning_rate: float | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    seed: int = 0,
) -> Hardening:
    """`survey` a model, `harden` it in place, and survey it again. A model that got worse gets its old weights back.

    `model`, `tokens`, `objective`, `weight`, `steps`, `batch_size`, `micro_batch`, `context`, `learning_rate`,
    `precision`, `activation_checkpointing`, `checkpoint_seconds` and `seed` are as in `harden`, but 16-bit weights are
    accepted. `sweep`, `site_windows`, `tolerance`, `checksums`, `windows` and `draws` are as in `survey`.

    Args:
        held_out: The token ids of the text to measure on, or a classifier's `Examples`.
        faults: The faults to measure under. For bit flips, and with checksums, training erases tiles instead.
        compare: Also train on each of these objectives, from the same start. "plain" shows what training alone does.
        probe: Also measure how well each consistency term's gradient points against the damage.
        keep_worse: Keep the trained weights even if they measure worse.
        train_rate: The share of tiles that fail in training. By default the rate of `faults`.
        lora_rank: Train a LoRA adapter of this rank, and not all weights. It is merged in the end, but a quantized
            model keeps it as an adapter.
        checkpoint_folder: Where each run is saved, and resumes from.
    """
    from seatrial.engines.tuning import RejectedError, trainable_module  # Late: `harden` does without Transformers.

    faults = faults or Faults()
    if not (rate := train_rate or faults.rate):
        advice = f"Raise {argument('rate')}, or give {argument('train_rate')}."
        raise InputError(f"at a rate of 0 there is nothing to harden against.\n{advice}")
    require_range(1, lora_rank=lora_rank)
    for name in (objectives := tuple(dict.fromkeys([objective, *compare]))):
        require_possible(model, name, adapts=bool(lora_rank))
    if probe and is_sharded(model):
        raise InputError(f"a sharded model cannot be probed.\nLeave {argument('probe')} out.")
    require_held_out(task := task_of(model, tokens, context), task_of(model, held_out, context))
    in_training = replace(faults, kind="erase" if faults.kind == "bitflip" or checksums else faults.kind, rate=rate)
    folder = checkpoint_folder
    files = {name: Path(folder, f"checkpoint-{name}.safetensors") for name in objectives if folder is not None}
    if learning_rate is None:
        learning_rate = usual_learning_rate(model, for_adapter=bool(lora_rank))
    at_once = min(batch_size, micro_batch or batch_size)
    batching: dict[str, Any] = {"batch_size": at_once, "context": context, "seed": seed}
    measuring: dict[str, Any] = batching | {"checksums": checksums, "windows": windows, "draws": draws}
    training: dict[str, Any] = batching | {"batch_size": batch_size, "micro_batch": micro_batch, "steps": steps}
    training |= {"weight": weight, "learning_rate": learning_rate, "precision": precision}
    training |= {"activation_checkpointing": activation_checkpointing, "checkpoint_seconds": checkpoint_seconds}
    look = partial(survey, model, held_out, faults, sweep=sweep, site_windows=site_windows, tolerance=tolerance)

    @contextmanager
    def trainable(*, keep: bool) -> Iterator[AsSaved]:
        """An adapter goes into the model's own layers, so the model itself is what trains."""
        adapter = adapter_for(model, lora_rank) if lora_rank else None
        with trainable_module(model, adapter, seed=seed, keep=keep) as (_, as_saved):
            yield as_saved

    def train_on(name: Objective) -> TrainingRun:
        return harden(model, tokens, in_training, objective=name, checkpoint=files.get(name), **training)

    with trainable(keep=False) if lora_rank else nullcontext():
        _require_room(model, task, batch_size, micro_batch, activation_checkpointing)  # Before the long survey.
        cosines = probe_gradients(model, tokens, in_training, **batching) if probe else {}
    before, rivals, run = look(**measuring), {}, None
    for name in objectives[1:]:
        with trainable(keep=False) as as_saved:
            train_on(name)
            with as_saved():
                rivals[str(name)] = measure(model, held_out, faults, **measuring)
    try:
        with suppress(RejectedError), trainable(keep=True) as as_saved:
            run = train_on(objective)
            with as_saved():
                after = look(**measuring)
            harm = agreed(after.damage.harm_since(before.damage))
            if not (is_kept := keep_worse or not harm):
                _discard(files.values())
                raise RejectedError
    except InputError as error:
        if run or isinstance(error, UnchangedError):
            _discard(files.values())
        raise
    assert run is not None
    return Hardening(before, after, run, rivals, cosines, harm, is_kept, list(files.values()) * is_kept)


def _require_room(model: Any, task: Task, batch_size: int, micro_batch: int | None, is_checkpointed: bool) -> None:
    """For a clean and a faulty pass at once. Only a Transformers language model states its sizes."""
    if isinstance(task, Text) and hasattr(getattr(model, "config", None), "get_text_config"):
        rows = min(math.ceil(batch_size / processes().count), micro_batch or batch_size)
        sizes = {"rows": 2 * rows, "tokens": task.context, "scored": task.context}
        require_pass_room(model, **sizes, activation_checkpointing=is_checkpointed)


def _discard(checkpoints: Iterable[Path]) -> None:
    """They would give the same useless model again, and block a run with other settings."""
    for file in checkpoints:
        Checkpoints(file).discard()
