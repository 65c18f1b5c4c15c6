"""Training a model to predict the same with and without faults."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike
from torch import Tensor, nn

from seatrial.core.arguments import argument
from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.files import remove
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.engines.checkpoints import Checkpoints
from seatrial.engines.language import as_tokens, context_for, random_batches, require_unseen
from seatrial.engines.precision import (
    UNCHANGED,
    Snapshot,
    UnchangedError,
    fingerprint,
    in_float32,
    must_change,
    trainable_parameters,
)
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.damage import TOLERANCE, Damage, Survey
from seatrial.models.faults.measuring import SWEEP, measure, survey
from seatrial.models.faults.objectives import HardeningLoss, Objective, probe_gradients
from seatrial.models.faults.tiles import Faults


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
    """The copies that were trained on other objectives."""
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


def usual_learning_rate(model: nn.Module) -> float:
    """A power law in the model's size, through 1.5e-3 at 170,000 weights and 1e-4 at distilgpt2's 82 million."""
    size = sum(weight.numel() for weight in model.parameters())
    return float(f"{min(3e-3, 1.5e-3 * (size / 170_000) ** -0.44):.1e}")


def harden(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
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
    checkpoint: str | PathLike[str] | None = None,
    seed: int = 0,
) -> TrainingRun:
    """Train a model in place to predict the same with and without faults.

    The default minimises CE(p) + weight KL(p, q), with p the clean and q the faulty prediction. Under torchrun, the
    processes share each batch.

    Args:
        model: Any module that maps token ids to logits. Parameters with `requires_grad` off stay as they are.
        tokens: The token ids of the training text, in one row.
        faults: The faults to train under. By default, 2% of the tiles are erased.
        objective: What to minimise. The method's page gives each formula.
        weight: The weight of the objective's penalty. By default 2 for "output-kl", and 1 for the others.
        steps: The optimizer steps.
        batch_size: The windows in a step, over all processes.
        context: The tokens in a window. By default 128, or all that the model takes if that is less.
        learning_rate: The peak learning rate of AdamW. By default it follows from the model's size.
        micro_batch: The most windows in one forward pass, to save memory.
        precision: The dtype of the forward and backward passes.
        checkpoint: A file that the run is saved to every five minutes, and resumes from.
        seed: The seed of the batches and the faults.
    """
    faults = faults or Faults()
    if faults.kind == "bitflip":
        raise InputError("bit flips give no finite gradient.\nTrain on erase: checksums turn a flip into an erasure.")
    if not (weights := trainable_parameters(model)):
        raise InputError("every weight of the model is frozen.\nSwitch requires_grad on for those to train.")
    if any(each.element_size() < 4 for each in weights):
        raise InputError('small updates vanish in 16-bit weights.\nCall model.float(), and give precision="bfloat16".')
    require_choice(("float32", "bfloat16"), precision=precision)
    require_range(1, batch_size=batch_size)
    require_range(0, weight=weight)
    if weight is None:
        weight = 2.0 if objective == "output-kl" else 1.0
    tokens = as_tokens(tokens, model)
    batches = random_batches(tokens, context_for(model, context), batch_size, seed)
    loss = HardeningLoss(model, objective, faults, weight, seed)
    checkpoints, start = None, fingerprint(weights)
    if checkpoint is not None:
        identity = asdict(faults) | {"objective": objective, "weight": weight, "text": fingerprint([tokens])}
        checkpoints = Checkpoints(Path(checkpoint), identity=identity)
    with loss.dropout() as dropout:
        config = TrainingConfig(
            steps=steps,
            learning_rate=usual_learning_rate(model) if learning_rate is None else learning_rate,
            betas=(0.9, 0.95),
            warmup_ratio=0.1,
            decay_ratio=0.9,
            micro_batch_size=micro_batch,
            bfloat16=precision == "bfloat16",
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
            checkpoints.file.unlink(missing_ok=True)  # It is of no use, and would block a run at another rate.
        if not diverged:
            raise InputError(UNCHANGED)
        raise InputError(f"training diverged by step {len(history.losses):,}.\nLower the learning rate or the weight.")
    if history.skipped:
        warn(f"{count(len(history.skipped), 'step')} had a gradient that was not finite, and changed nothing.")
    return TrainingRun(objective, history.losses)


def harden_and_measure(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    held_out: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    objective: Objective = "output-kl",
    compare: Sequence[Objective] = (),
    probe: bool = False,
    keep_worse: bool = False,
    train_rate: float | None = None,
    checkpoint_folder: str | PathLike[str] | None = None,
    batch_size: int = 16,
    micro_batch: int | None = None,
    context: int | None = None,
    sweep: Sequence[float] = SWEEP,
    site_windows: int = 16,
    tolerance: float = TOLERANCE,
    checksums: Repair | None = None,
    windows: int = 64,
    draws: int = 1,
    weight: float | None = None,
    steps: int = 300,
    learning_rate: float | None = None,
    precision: Literal["float32", "bfloat16"] = "float32",
    seed: int = 0,
) -> Hardening:
    """`survey` a model, `harden` it in place, and survey it again. A model that got worse gets its old weights back.

    `model`, `tokens`, `objective`, `weight`, `steps`, `batch_size`, `micro_batch`, `context`, `learning_rate`,
    `precision` and `seed` are as in `harden`, but 16-bit weights are accepted. `sweep`, `site_windows`, `tolerance`,
    `checksums`, `windows` and `draws` are as in `survey`.

    Args:
        held_out: The token ids of the text to measure on.
        faults: The faults to measure under. For bit flips, and with checksums, training erases tiles instead.
        compare: Also train a copy on each of these objectives. "plain" shows what training alone does.
        probe: Also measure how well each consistency term's gradient points against the damage.
        keep_worse: Keep the trained weights even if they measure worse.
        train_rate: The share of tiles that fail in training. By default the rate of `faults`.
        checkpoint_folder: Where each run is saved every five minutes, and resumes from.
    """
    faults = faults or Faults()
    if not (rate := train_rate or faults.rate):
        advice = f"Raise {argument('rate')}, or give {argument('train_rate')}."
        raise InputError(f"at a rate of 0 there is nothing to harden against.\n{advice}")
    require_unseen(as_tokens(tokens, model), as_tokens(held_out, model))
    in_training = replace(faults, kind="erase" if faults.kind == "bitflip" or checksums else faults.kind, rate=rate)
    folder, objectives = checkpoint_folder, (objective, *compare)
    files = {name: Path(folder, f"checkpoint-{name}.safetensors") for name in objectives if folder is not None}
    at_once = min(batch_size, micro_batch or batch_size)
    batching: dict[str, Any] = {"batch_size": at_once, "context": context, "seed": seed}
    measuring: dict[str, Any] = batching | {"checksums": checksums, "windows": windows, "draws": draws}
    training: dict[str, Any] = batching | {"batch_size": batch_size, "micro_batch": micro_batch, "steps": steps}
    training |= {"weight": weight, "learning_rate": learning_rate, "precision": precision}
    look = partial(survey, model, held_out, faults, sweep=sweep, site_windows=site_windows, tolerance=tolerance)

    def train_on(name: Objective, trained: nn.Module) -> TrainingRun:
        with must_change(trained.parameters()), in_float32(trained):
            return harden(trained, tokens, in_training, objective=name, checkpoint=files.get(name), **training)

    def measure_rival(name: Objective) -> Damage:
        train_on(name, rival := copy.deepcopy(model))
        return measure(rival, held_out, faults, **measuring)

    before = look(**measuring)
    cosines = probe_gradients(model, tokens, in_training, **batching) if probe else {}
    rivals: dict[str, Damage] = {name: measure_rival(name) for name in dict.fromkeys(compare) if name != objective}
    run = None
    with Snapshot(model.parameters()) as old:
        try:
            run = train_on(objective, model)
            after = look(**measuring)
        except InputError as error:
            if run or isinstance(error, UnchangedError):
                _discard(files.values())
            raise
        harm = after.damage.harm_since(before.damage)
        if is_kept := keep_worse or not harm:
            old.keep()
        else:
            _discard(files.values())
    return Hardening(before, after, run, rivals, cosines, harm, is_kept, list(files.values()) * is_kept)


def _discard(checkpoints: Iterable[Path]) -> None:
    """They would give the same useless model again, and block a run with other settings."""
    for file in checkpoints:
        remove(file)
