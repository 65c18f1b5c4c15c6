"""The options that say which weights a command loads, and where they go."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from seatrial.commands.training import DeviceOptions
from seatrial.core.errors import clipped

_LIMIT = re.compile(r"(cpu|mps|(?:cuda:)?\d+)=\d+(\.\d+)?[KMG]i?B", re.IGNORECASE)


class LoadingOptions(DeviceOptions):
    """For commands that load a language model, which they call `model`."""

    revision: str | None = None
    """The branch, tag or commit of a model on the hub (default: main)."""
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | None = None
    """Spread the model over all GPUs, and offload what does not fit to main memory and then to the disk."""
    max_memory: list[str] = Field(default=[])
    """DEVICE=SIZE that the weights may take, such as 0=70GB or cpu=20GB (default: by what is free). Repeatable."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Quantize the linear layers as the model loads, with bitsandbytes: to NF4, or to LLM.int8()."""

    @field_validator("max_memory")
    @classmethod
    def _are_limits(cls, texts: list[str]) -> list[str]:
        if wrong := [text for text in texts if not _LIMIT.fullmatch(text)]:
            raise ValueError(f'expected DEVICE=SIZE, such as 0=70GB or cpu=20GB, found "{clipped(wrong[0])}".')
        return texts

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        # An endpoint's revision says nothing of weights that are loaded here.
        return {"revision"} if "base_url" in defaults and "base_url" not in cls.model_fields else set()

    def loading(self, name: str) -> dict[str, Any]:
        """The keyword arguments of `load_language_model` and `LocalModel.load`, but for device and dtype."""
        return self.named("device_map", "quantize") | {
            "max_memory": dict(text.lower().split("=") for text in self.max_memory),
            "revision": self.revision if name == getattr(self, "model", name) else None,
        }
