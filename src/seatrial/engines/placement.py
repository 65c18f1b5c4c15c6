"""Where a model's weights go as it loads: one device, several, or partly the disk; whole or quantized."""

import copy
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, redirect_stderr
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, suggestion, warn
from seatrial.core.files import cache_home
from seatrial.engines.devices import choose_dtype, is_offloaded
from seatrial.engines.memory import free_memory, gigabytes, require_memory, row_bytes, weight_bytes
from seatrial.engines.sources import Source

DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_BITS = {"4bit": 4.5, "8bit": 8.0}
"""With the scale that each block of weights has."""
_LIBRARIES = {
    "bitsandbytes": "bitsandbytes",
    "gptq": "gptqmodel optimum",
    "awq": "gptqmodel",
    "compressed-tensors": "compressed-tensors",
    "quanto": "optimum-quanto",
    "torchao": "torchao",
    "hqq": "hqq",
}
_SERVE = "serve it, such as with vLLM, and give its endpoint"
_TYPICAL_TOKENS = 256
_SHARE_FOR_WEIGHTS = 0.8
"""Of each device's free memory, under a device map. The rest is for batches, and for offloaded layers in use."""


@dataclass(frozen=True, slots=True)
class Placement:
    """The arguments of `LocalModel.load` of these names."""

    device_map: str | None = None
    max_memory: Mapping[str, str | int] | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        for name, known in (("device_map", DEVICE_MAPS), ("quantize", tuple(_BITS))):
            if (value := getattr(self, name)) not in (None, *known):
                raise InputError(f'unknown {argument(name)} "{clipped(str(value))}".\n{suggestion(str(value), known)}')
        if self.device_map and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError(
                f"{argument('device_map')} spreads one process over the devices, and torchrun starts one for each.\n"
                "Use one or the other."
            )

    def load(self, auto_class: Any, source: Source, config: Any, device: torch.device, dtype: str) -> tuple[Any, Any]:
        """The model, once it is known to fit, and Transformers' account of its weights."""
        method, chosen = self._quantization(config, source), choose_dtype(dtype, device)
        wanted = getattr(torch, chosen, None) or config.dtype or config.get_text_config().dtype
        # Left alone, Transformers fetches kernels from the hub and runs them.
        arguments = source.arguments | {"dtype": chosen, "use_kernels": False, "output_loading_info": True}
        if source.gguf_file:
            arguments["quantization_config"] = transformers.GgufConfig(dequantize=True)
        else:
            arguments["use_safetensors"] = True
        if self.quantize:
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(
                **{f"load_in_{self.quantize}": True},
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=wanted or torch.bfloat16,
            )
        with ExitStack() as cleanup:
            if self.device_map:
                arguments |= {"device_map": self.device_map, "max_memory": self._budgets(device)}
                # Not in /tmp, which is often main memory. Only weights that change as they load are written there.
                (home := cache_home()).mkdir(parents=True, exist_ok=True)
                arguments["offload_folder"] = offloaded = tempfile.mkdtemp(prefix="offload-", dir=home)
                cleanup.callback(shutil.rmtree, offloaded, ignore_errors=True)
            else:
                self._require_fit(auto_class, config, device, wanted, source)
                if method or device.type != "cpu":  # Straight to the device, with no whole copy in main memory.
                    arguments["device_map"] = {"": device}
            try:
                with redirect_stderr(io.StringIO()) if source.gguf_file else nullcontext():  # Its bar has no switch.
                    model, account = auto_class.from_pretrained(source.name, **arguments)
            except ImportError as error:
                if not method:
                    raise
                raise InputError(_lacks(source.shown, method, error)) from error
            if is_offloaded(model):
                weakref.finalize(model, cleanup.pop_all().close)
                warn("Some weights are offloaded, and are read in again for every token. That is slow.")
        for layer in model.modules() if method else ():
            # At its first use on such a CPU, bitsandbytes repacks a layer into a form that passes no gradient on.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
            if _is_left_unpacked(layer):
                raise InputError(
                    f"{source.shown} names bitsandbytes in its config, and its weights are not quantized.\n"
                    'Remove "quantization_config" from its config.json.'
                )
        return model, account

    def _quantization(self, config: Any, source: Source) -> str | None:
        """The method's name, if the checkpoint is quantized or is to be."""
        if source.gguf_file and self.quantize:
            raise InputError(f"{source.shown} is a GGUF file.\nLeave {argument('quantize')} out.")
        if stated := _stated_quantization(config):
            is_bnb = stated.get("load_in_4bit") or stated.get("load_in_8bit")
            method = "bitsandbytes" if is_bnb else str(stated.get("quant_method") or "a method that it does not name")
            if self.quantize:
                raise InputError(f"{source.shown} is already quantized by {method}.\nLeave {argument('quantize')} out.")
            # Transformers would skip the quantization, and take the packed numbers for weights.
            if not (is_bnb or method == "bitsandbytes" or method in AUTO_QUANTIZER_MAPPING):
                raise InputError(
                    f"{source.shown} is quantized with {clipped(method)}, which Transformers does not read.\n"
                    f"Give the model that it was made from, or {_SERVE}."
                )
            return method
        if self.quantize and not find_spec("bitsandbytes"):
            raise InputError(f"{argument('quantize')} needs bitsandbytes.\nRun: pip install bitsandbytes")
        return "bitsandbytes" if self.quantize else None

    def _stated_memory(self) -> dict[int | str, int]:
        from accelerate.utils import convert_file_size_to_int

        sizes: dict[int | str, int] = {}
        for place, size in (self.max_memory or {}).items():
            index = str(place).removeprefix("cuda:")
            try:
                sizes[index if index in ("cpu", "mps") else int(index)] = convert_file_size_to_int(size)
            except ValueError as error:
                raise InputError(
                    f'{argument("max_memory")} gives "{clipped(str(size))}" for "{clipped(index)}".\n'
                    "Give cpu or a GPU's number, and a size such as 20GB."
                ) from error
        return sizes

    def _budgets(self, device: torch.device) -> dict[int | str, int]:
        """Accelerate's own would ignore a container's limit, and leave no room for a batch."""
        devices = [torch.device("cpu")]
        if device.type != "cpu":
            count = torch.accelerator.device_count()
            indices = range(count) if device.index is None else [device.index]
            devices = [*(torch.device(device.type, index) for index in indices), *devices]
        free = {_key(each): free_memory(each) for each in devices}
        if unknown := (stated := self._stated_memory()).keys() - free.keys():
            raise InputError(
                f'{argument("max_memory")} names the device "{min(map(str, unknown))}", which this run does not use.\n'
                f"Choose from {', '.join(map(str, free))}."
            )
        if None in free.values():
            from accelerate.utils import get_max_memory

            free = {key: size or get_max_memory()[key] for key, size in free.items()}
        return {key: round(_SHARE_FOR_WEIGHTS * (size or 0)) for key, size in free.items()} | stated

    def _require_fit(self, auto_class: Any, config: Any, device: torch.device, dtype: Any, source: Source) -> None:
        """From the config alone, so before a download. One prompt must fit, since batches shrink as needed."""
        free = self._stated_memory().get(_key(device)) if self.max_memory else None
        if (free := free_memory(device) if free is None else free) is None:
            return
        with torch.device("meta"):
            outline = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        size = dtype.itemsize if dtype else 2
        if stated := _stated_quantization(config):  # Which layers are packed varies, so this is the least.
            weights = weight_bytes(outline, min(size, (stated.get("bits") or 4) / 8))
        else:
            weights = weight_bytes(outline, size, _BITS.get(self.quantize or ""))
        tokens = min(_TYPICAL_TOKENS, getattr(config.get_text_config(), "max_position_embeddings", 0) or 1 << 30)
        prompt = row_bytes(outline.config, size, read=tokens, cached=tokens)
        smaller = {}
        if size > 2 and not stated:
            smaller[argument("dtype", "bfloat16")] = weight_bytes(outline, 2, _BITS.get(self.quantize or ""))
        if not (stated or source.gguf_file) and self.quantize != "4bit":
            flags = " with ".join([argument("quantize", "4bit"), *smaller])
            smaller[flags] = weight_bytes(outline, 2, _BITS["4bit"])
        choices = [f"{flags} ({gigabytes(each)})" for flags, each in smaller.items() if each < 0.9 * free]
        spread = f"{argument('device_map', 'auto')} to spread it over the GPUs, main memory and the disk"
        advice = f"Give {', or '.join([*choices, spread])}. Or {_SERVE}."
        require_memory({"the weights": weights, **prompt}, free, what=source.shown, where=device, advice=advice)


def is_quantized(model: Any) -> bool:
    """Whether some weights are packed, so that they can be neither trained nor added to."""
    return bool(getattr(model, "is_quantized", False))


def require_resident(model: Any, what: str) -> None:
    """For `what`, such as "Training", which reads or changes the weights themselves."""
    if is_offloaded(model):
        raise InputError(
            f"{what} needs all weights in memory, and {argument('device_map')} had to offload some.\n"
            f"Give {argument('dtype', 'bfloat16')} or {argument('quantize', '4bit')}, or use more GPUs."
        )


def _is_left_unpacked(layer: Any) -> bool:
    """A model that was dequantized to merge an adapter is often saved with its old config."""
    is_packing = type(layer).__name__ in ("Linear4bit", "Linear8bitLt")
    return is_packing and type(layer.weight) is torch.nn.Parameter and not layer.weight.is_meta


def _stated_quantization(config: Any) -> dict[str, Any]:
    stated = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, stated), {}))


def _key(device: torch.device) -> int | str:
    """A device as Accelerate names it."""
    return device.type if device.type in ("cpu", "mps") else device.index or 0


def _lacks(source: str, method: str, error: ImportError) -> str:
    cause = clipped(str(error).strip().partition("\n")[0], 200)
    remedy = f"Run `pip install {_LIBRARIES[method]}`" if method in _LIBRARIES else "Install it"
    return f"{source} is quantized with {method}, whose library is missing: {cause}\n{remedy}, or {_SERVE}."
