"""The options that the commands on language models share, and the texts that they name."""

from pathlib import Path

from pydantic import Field

from seatrial.commands.options import Options
from seatrial.core.errors import warn
from seatrial.core.files import shown

HELD_OUT_SHARE = 0.1


class DeviceOptions(Options):
    """For commands that run torch. `engines.devices.choose_device` resolves the name."""

    device: str | None = None
    """Where to compute, such as cpu, cuda, cuda:1 or mps (default: the best there is)."""


class TextOptions(DeviceOptions):
    """For commands that read a corpus."""

    text: Path
    """The text: a plain file, or JSON Lines with a "text" in each record."""
    encoding: str | None = None
    """The text's encoding, such as cp1251, if it is not UTF-8."""

    def read_text(self) -> str:
        from seatrial.io.text import read_text

        return read_text(self.text, self.encoding)


class TrainingOptions(TextOptions):
    """For commands that train on a corpus. To change a default, declare the field again, with its docstring."""

    held_out: Path | None = None
    """The text to evaluate on (default: the last tenth of the text, which training then leaves out)."""
    steps: int = Field(default=300, ge=1, le=10_000_000)
    """How many steps to train."""
    batch_size: int = Field(default=16, ge=1, le=65_536)
    """Windows in a step, over all processes."""

    def read_split(self) -> tuple[str, str]:
        """The text to train on, and the text to evaluate on."""
        from seatrial.io.text import read_text

        text = self.read_text()
        if self.held_out is None:
            cut = len(text) - round(HELD_OUT_SHARE * len(text))
            return text[:cut], text[cut:]
        held_out = read_text(self.held_out, self.encoding)
        if held_out.strip() in text:
            warn(f"{shown(self.held_out)} is part of the training text, so its figures flatter the trained model.")
        return text, held_out
