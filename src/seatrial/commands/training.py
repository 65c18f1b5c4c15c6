"""The options that the commands on language models share, the texts that they name, and the models that they save."""

from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from seatrial.commands.options import Options
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result

HELD_OUT_SHARE = 0.1
MODEL = "model"


class DeviceOptions(Options):
    """For commands that run torch. `engines.devices.choose_device` resolves the name."""

    device: str | None = None
    """Where to compute, such as cpu, cuda, cuda:1 or mps (default: the best there is)."""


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
