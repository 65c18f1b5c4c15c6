"""What a saved adapter says about the model below it, so that it loads onto the weights that it was measured on."""

import json
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError
from seatrial.core.files import shown

QUANTIZATION = "quantization_config.json"
"""Transformers' `BitsAndBytesConfig`, beside an adapter whose base was quantized as it loaded."""


def note_base(model: Any, config: Any, folder: Path) -> None:
    """Name the base of `model` in the adapter's `config`, before that is saved to `folder`."""
    if source := getattr(model, "loaded_from", None):
        config.base_model_name_or_path, config.revision = source.name, source.revision
    if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.pre_quantized:
        folder.mkdir(parents=True, exist_ok=True)
        quantizer.quantization_config.to_json_file(folder / QUANTIZATION)


def noted_quantization(folder: Path) -> str | None:
    """The `quantize` with which to load the base of the adapter in `folder`."""
    if not (file := folder / QUANTIZATION).is_file():
        return None
    try:
        stated = json.loads(file.read_bytes())
        return next(bits for bits in ("4bit", "8bit") if stated[f"load_in_{bits}"])
    except (ValueError, LookupError, TypeError, StopIteration) as error:
        raise InputError(
            f"{shown(file)} is no config of bitsandbytes.\nDelete it to load the base model as it is stored."
        ) from error
