"""The options that the commands on language models share, the texts that they name, and the models that they save."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, model_validator

from seatrial.commands.options import Options
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result

if TYPE_CHECKING:
    from seatrial.engines.execution import Execution
    from seatrial.engines.local import LocalModel

LARGE, LARGE_RANK = 1_000_000_000, 16
"""From so many parameters on, no command trains them all unasked."""
HELD_OUT_SHARE = 0.1
MODEL = "model"


class DeviceOptions(Options):
    """For commands that run torch. `engines.devices.choose_device` resolves the name."""

    device: str | None = None
    """Where to compute, such as cpu, cuda, cuda:1 or mps (default: the best there is)."""


class TuningOptions(DeviceOptions):
    """For every command that trains a language model. One with a rank of its own declares `lora_rank` again."""

    lora_rank: int | None = Field(default=None, ge=1, le=4096)
    """Train a LoRA adapter of this rank (default: 16 from a billion parameters or if quantized, else all weights)."""
    full_fine_tuning: bool = False
    """Train every weight, instead of a LoRA adapter."""
    micro_batch: int | None = Field(default=None, ge=1)
    """The most rows in one training pass. It saves memory, and a step's loss and gradient stay the same."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """With bfloat16, training's passes run under autocast, which is faster where the processor has that type."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass. It saves memory, and costs time."""
    shard: bool = False
    """Under torchrun, split the weights among the processes with FSDP2 (default: each holds them all)."""
    checkpoint_seconds: float | None = Field(default=None, ge=0)
    """The time of training between two checkpoints, from which the same command resumes (default: 300)."""

    @model_validator(mode="after")
    def _trains_one_way(self) -> Self:
        if self.full_fine_tuning:
            for name in ("lora_rank", "lora_alpha", "top_blocks", "quantize"):
                if getattr(self, name, None):
                    flag = f"--{name.replace('_', '-')}"
                    raise ValueError(
                        f"{flag} is for an adapter, and --full-fine-tuning trains none.\nGive one of them."
                    )
        if self.shard and (getattr(self, "quantize", None) or getattr(self, "device_map", None)):
            raise ValueError("--shard goes with neither --quantize nor --device-map.\nGive one of them.")
        return self

    def rank_for(self, module: Any, usual: int | None = None) -> int | None:
        """The rank of the adapter to train, or `None` for all weights. `usual` is the method's own default."""
        from seatrial.engines.placement import is_quantized

        if self.full_fine_tuning:
            return None
        is_large = is_quantized(module) or sum(weight.numel() for weight in module.parameters()) >= LARGE
        return self.lora_rank or usual or (LARGE_RANK if is_large else None)

    def execution(self) -> "Execution":
        from seatrial.engines.execution import Execution

        alike = self.named("precision", "activation_checkpointing", "checkpoint_seconds")
        return Execution(micro_batch_size=self.micro_batch, checkpoint_folder=self.checkpoint_folder(), **alike)

    def placement(self, dtype: str) -> tuple[Any, str]:
        """The device and the dtype in which to load the model. One that is to be sharded waits in main memory."""
        import torch

        from seatrial.engines.devices import choose_device, choose_dtype

        if not self.shard:
            return self.device, dtype
        if int(os.environ.get("WORLD_SIZE", "1")) < 2:
            raise InputError("--shard needs several processes.\nRun: torchrun --nproc-per-node N -m seatrial ...")
        chosen = choose_dtype(dtype, choose_device(self.device))
        return torch.device("cpu"), "saved" if chosen == "auto" else chosen

    @contextmanager
    def distributed(self, module: Any, *, gather: bool = True) -> Iterator[None]:
        """Around the method. Afterwards the first process has the whole model, unless it is not to `gather` it."""
        from seatrial.engines.sharding import across_processes

        with across_processes(module, gather=gather, **self.named("shard", "device")):
            yield

    def require_memory(self, module: Any, rank: int | None) -> None:
        """Before the first measurement. The passes are estimated later, once their lengths are known."""
        from seatrial.engines.training_memory import require_room, state_bytes

        require_room(module, state_bytes(module, rank), is_full=not rank)

    @contextmanager
    def model_to_train(
        self, name: str, usual_rank: int | None = None, *, gather: bool = True
    ) -> Iterator[tuple["LocalModel", int | None]]:
        """For `LocalOptions`: the chat model, on all processes, and the rank to train it at."""
        from seatrial.engines.precision import UnchangedError
        from seatrial.engines.training import DivergedError

        own: Any = self
        device, dtype = self.placement(own.dtype)
        model = own.model_copy(update={"device": device, "dtype": dtype}).local_model(name)
        with self.distributed(model.model, gather=gather):
            self.require_memory(model.model, rank := self.rank_for(model.model, usual_rank))
            try:
                yield model, rank
            except (UnchangedError, DivergedError):
                self.discard_checkpoints()
                raise

    def discard_checkpoints(self) -> None:
        from seatrial.engines.execution import checkpoints_of

        if os.environ.get("RANK", "0") == "0" and (checkpoints := checkpoints_of(self.execution())):
            checkpoints.discard()

    def with_trained(self, result: Result, write: Callable[[Path], object], rejected: str | None) -> Result:
        """`with_model`. The checkpoints go once the model is saved or rejected."""

        def write_and_discard(folder: Path) -> None:
            write(folder)
            self.discard_checkpoints()

        if rejected:
            self.discard_checkpoints()
        return with_model(result, write_and_discard, rejected=rejected, remedy=result.remedy or "", out=self.out)


TUNING = TuningOptions.model_fields.keys() - DeviceOptions.model_fields.keys()
"""The names of its own options."""


class SavingOptions(Options):
    """For commands that save the model that they trained."""

    keep_worse: bool = False
    """Save the trained model even if it measures worse than the old one. The report then says so."""

    def rejection(self, harm: str | None) -> str | None:
        """`harm` is how the method found the model to be worse, if it did."""
        from seatrial.core.harm import kept_although

        if harm and self.keep_worse:
            warn(kept_although(harm))
            return None
        return harm


def with_model(
    result: Result, write: Callable[[Path], object], *, rejected: str | None, remedy: str, out: Path | None
) -> Result:
    """The result with the model among its artifacts, or else with the reason why not, which fails the gate."""
    if not rejected:
        return result.replace(artifacts={MODEL: Artifact(MODEL, write)} | result.artifacts)
    if out and (out / MODEL).exists():
        warn(f"{shown(out / MODEL)} is an earlier run's, and these figures do not describe it.")
    return result.replace(rejected=rejected, headline=f"No model was saved. {result.headline}", remedy=remedy)


class TextOptions(DeviceOptions):
    """For commands that read a corpus."""

    text: Path
    """The text: a plain file, or JSON Lines with a "text" in each record."""
    encoding: str | None = None
    """The text's encoding, such as cp1251, if it is not UTF-8."""

    def read_text(self) -> str:
        from seatrial.io.records import read_text

        return read_text(self.text, self.encoding)


class TrainingOptions(TextOptions):
    """For commands that train on a corpus. To change a default, declare the field again, with its docstring."""

    held_out: Path | None = None
    """The text to evaluate on (default: the last tenth of the text, which training then leaves out)."""
    steps: int = Field(default=300, ge=1, le=10_000_000)
    """How many steps to train."""
    batch_size: int = Field(default=16, ge=1, le=65_536)
    """Windows in a step, over all processes."""

    def split_names(self) -> tuple[str, str]:
        """What messages call the two texts of `read_split`."""
        name = shown(self.text)
        return f"the training part of {name}", shown(self.held_out) if self.held_out else f"the last tenth of {name}"

    def read_split(self) -> tuple[str, str]:
        """The text to train on, and the text to evaluate on."""
        from seatrial.io.records import read_text

        text = self.read_text()
        if self.held_out is None:
            cut = len(text) - round(HELD_OUT_SHARE * len(text))
            return text[:cut], text[cut:]
        held_out = read_text(self.held_out, self.encoding)
        if held_out.strip() and held_out.strip() in text:
            raise InputError(
                f"{shown(self.held_out)} is part of the training text, so its figures would flatter the trained "
                "model.\nGive other text, or leave --held-out out to set the last tenth aside."
            )
        return text, held_out
