"""Loading and saving Transformers models, with their adapters, and with the parts that do not read text."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.files import shown
from seatrial.engines.adapter_bases import note_base, noted_quantization
from seatrial.engines.devices import choose_device, is_offloaded
from seatrial.engines.language import require_causal
from seatrial.engines.placement import Placement, is_quantized
from seatrial.engines.precision import adapted_weights, merge_adapters
from seatrial.engines.sources import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    NO_PICKLES,
    SAVE,
    Source,
    adapter_folder,
    checked_name,
    explained,
    holds,
    quiet,
)

__all__ = ["checked_name", "explained", "load_language_model", "load_pretrained", "quiet", "save_language_model"]

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def load_pretrained(
    name: str,
    auto_class: Any,
    device: torch.device | str | None,
    dtype: str,
    *,
    kind: str,
    advice: str,
    check: Callable[[Any, str], None] | None = None,
    optional: tuple[str, ...] = (),
    revision: str | None = None,
    placement: Placement | None = None,
    preprocessor: Any = None,
) -> tuple[Any, Any, list[str]]:
    """The model in evaluation mode, its tokenizer, and the names of the stored weights that it leaves out.

    `kind` and `advice` word the errors. `check(config, source)` may refuse the model before its weights are read.
    Only weights whose names start with one of `optional` may be missing. The model's `loaded_from` is its `Source`.
    `preprocessor` is the class of what stands in for the tokenizer, such as `AutoImageProcessor`.
    """
    device, source, placement = choose_device(device), Source.of(name, revision), placement or Placement()
    advice = source.how_to_serve() if source.gguf_file else advice
    with explained(f"{source.shown} cannot be loaded as {kind}", advice):
        source.require_readable()
        config = AutoConfig.from_pretrained(source.name, **source.arguments)
        if check:
            check(config, source.shown)
        source.require_no_code(config)
        tokenizer = (preprocessor or AutoTokenizer).from_pretrained(source.name, **source.arguments)
        if auto_class is AutoModelForCausalLM and type(config) not in auto_class._model_mapping and _has_towers(config):
            auto_class = AutoModelForImageTextToText  # Mistral 3 and others have no class for their text alone.
        model, account = placement.load(auto_class, source, config, device, dtype)
    # Transformers fills in missing weights at random, and makes an empty tokenizer where it finds no files.
    if missing := sorted(key for key in account["missing_keys"] if not key.startswith(optional)):
        raise InputError(f"{source.shown} lacks the weights {listing(missing, 3)}, which would be random.\n{advice}")
    if not preprocessor and len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source.shown} holds no tokenizer.\n{advice}")
    place = str(Path(name).resolve()) if holds(name, "config.json") else source.name
    model.loaded_from = replace(source, name=place, has_towers=_has_towers(config))
    left_out = sorted(account["unexpected_keys"])
    if _has_towers(config) and not _has_towers(model.config):
        left_out = [key for key in left_out if "language_model" in key or key.startswith(("model.layers", "lm_head"))]
    return model.eval(), tokenizer, left_out


def load_language_model(
    name: str,
    device: torch.device | str | None = None,
    dtype: str = "auto",
    *,
    revision: str | None = None,
    device_map: str | None = None,
    max_memory: Mapping[str, str | int] | None = None,
    quantize: str | None = None,
) -> tuple[Any, Any]:
    """A causal model and its tokenizer. The arguments are those of `LocalModel.load`.

    A PEFT adapter is merged into its base. Where that is quantized or offloaded, the model is a `PeftModel` instead.
    """
    folder = adapter_folder(name, revision)
    placement = Placement(device_map, max_memory, quantize or (noted_quantization(folder) if folder else None))

    def load(name: str, revision: str | None, auto_class: Any = AutoModelForCausalLM) -> tuple[Any, Any]:
        stated: dict[str, Any] = {"advice": SAVE, "check": require_causal, "revision": revision, "placement": placement}
        model, tokenizer, left_out = load_pretrained(name, auto_class, device, dtype, kind="a language model", **stated)
        # Old checkpoints also hold attention masks, which are no weights.
        if unused := [key for key in left_out if key.endswith("weight")]:
            warn(
                f"{model.loaded_from.shown} holds weights that its config.json has no place for, and they are left "
                f"out: {listing(unused, 3)}."
            )
        return model, tokenizer

    return load(name, revision) if folder is None else _with_adapter(folder, load)


def _with_adapter(folder: Path, load: Callable[..., tuple[Any, Any]]) -> tuple[Any, Any]:
    from peft import PeftModel

    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{shown(folder)} holds no safetensors weights. {NO_PICKLES}")
    try:
        settings = json.loads((folder / ADAPTER).read_bytes())
        base = settings["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str) or holds(base, ADAPTER):
        raise InputError(f'{shown(folder / ADAPTER)} names no whole model.\nSet its "base_model_name_or_path".')
    if settings.get("layer_replication"):  # The copies share their weights, and each would get the others' changes.
        raise InputError(f"{shown(folder)} repeats layers of its base model.\nServe the model behind an endpoint.")
    failure = f'{shown(folder)} cannot be merged into "{clipped(base)}"'
    advice = f'Check "base_model_name_or_path" in its {ADAPTER}.'
    with explained(failure, advice), safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118 - it is no dict
    # An adapter names its layers as the class did that it was trained on.
    is_whole = any(".language_model." in key for key in shapes)
    revision = str(settings["revision"]) if settings.get("revision") and not holds(base, "config.json") else None
    model, tokenizer = load(base, revision, AutoModelForImageTextToText if is_whole else AutoModelForCausalLM)
    with explained(failure, advice), warnings.catch_warnings():
        # PEFT only warns of weights that it did not find, and the adapter would then change nothing.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        warnings.filterwarnings("ignore", message=".*already merged")
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        _fit_vocabulary(model, shapes)
        if is_offloaded(model):
            return _beside_offloaded(model, folder), tokenizer
        wrapped = PeftModel.from_pretrained(model, folder)
        if not hasattr(wrapped, "merge_and_unload"):
            raise InputError(
                f"{shown(folder)} holds a {settings.get('peft_type')} adapter, which no weights can stand for.\n"
                "Serve the model behind an endpoint, or tune it with LoRA."
            )
        if is_quantized(model):  # Quantizing the sum again would round the adapter away.
            return wrapped.eval(), tokenizer
        _untie(model, adapted_weights(wrapped))
        merge_adapters(wrapped)
        model = wrapped.merge_and_unload()
    vars(model).pop("peft_config", None)
    return model.requires_grad_().eval(), tokenizer


def _untie(model: Any, changing: Sequence[torch.Tensor]) -> None:
    """Merged into a weight that the embedding and the output layer share, an adapter of one would change both."""
    seen, changed = set(), set(changing)
    for layer in model.modules():
        if (weight := layer._parameters.get("weight")) in seen and weight in changed:
            layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        seen.add(weight)


def _beside_offloaded(model: Any, folder: Path) -> Any:
    """The adapter stays in memory. PEFT's own loading would place the model anew, and write a copy of its files."""
    from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
    from peft.tuners.lora import LoraLayer

    config, weights = PeftConfig.from_pretrained(str(folder)), load_peft_weights(str(folder), device="cpu")
    # PiSSA and its like change the base's weights as they start.
    is_plain = config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")
    if not is_plain or config.target_parameters or not all(re.search(r"\.lora_[AB]\.weight$", key) for key in weights):
        raise InputError(
            f"{shown(folder)} holds more than a plain LoRA adapter, and its base model is partly offloaded.\n"
            "Merge it with PEFT's merge_and_unload, and give the merged model."
        )
    with torch.random.fork_rng([]):
        wrapped = get_peft_model(model, config)
    for layer in wrapped.modules():
        if isinstance(layer, LoraLayer) and layer.get_base_layer().weight.is_meta:
            for factor in (layer.lora_A, layer.lora_B):
                factor.to_empty(device=layer.get_base_layer()._hf_hook.execution_device)
    if any(".lora_" in key for key in set_peft_model_state_dict(wrapped, weights).missing_keys):
        raise ValueError("it lacks weights for some of its layers.")
    return wrapped.eval()


def _fit_vocabulary(model: Any, adapter: Mapping[str, list[int]]) -> None:
    """If tokens were added for the tuning, PEFT saves the whole embedding, and expects a base of that size."""
    embedding = model.get_input_embeddings()
    path = next(name for name, each in model.named_modules() if each is embedding)
    names = [f"base_model.model.{path}{inner}.weight" for inner in ("", ".base_layer", ".token_adapter.base_layer")]
    shapes = [adapter[name] for name in names if name in adapter]
    if shapes and shapes[0][0] != embedding.num_embeddings and shapes[0][1:] == [embedding.embedding_dim]:
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(shapes[0][0], mean_resizing=False)


def save_language_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """A model that came with a vision or audio tower is saved with it, and with its processor's settings."""
    source = getattr(model, "loaded_from", None)
    with quiet():
        if source and not source.gguf_file and not hasattr(model, "peft_config"):
            model = _with_towers(model, source)
        for config in getattr(model, "peft_config", {}).values():
            note_base(model, config, folder)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name in _PROCESSOR_FILES if _has_towers(model.config) else ():
            if source and (file := source.file(name)):
                (folder / name).write_bytes(file.read_bytes())


def _has_towers(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config


def _with_towers(model: Any, source: Source) -> Any:
    """The whole model around `model`, if that is the text part of its checkpoint. Only the rest is read."""
    if not source.has_towers or _has_towers(model.config):
        return model
    with explained(
        f"The towers of {source.shown} cannot be read again, to save them", "Leave it in place during a run."
    ):
        bare = AutoConfig.from_pretrained(source.name, **source.arguments)
        bare.get_text_config().num_hidden_layers = 0
        safely = {"use_safetensors": True, "use_kernels": False, "output_loading_info": True, **source.arguments}
        whole, account = AutoModelForImageTextToText.from_pretrained(source.name, config=bare, dtype="auto", **safely)
    if account["missing_keys"]:  # The checkpoint had no tower either.
        return model
    for weight in () if is_quantized(model) else whole.parameters():  # Not the buffers: Llama 4's are complex.
        weight.data = weight.data.to(model.dtype)
    decoder = whole.get_decoder()
    path = next(name for name, each in whole.named_modules() if each is decoder)
    whole.set_submodule(path, model if type(decoder) is type(model) else model.get_decoder())
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config = copy.deepcopy(model.config)
    whole.config.text_config.architectures = None
    del whole.config.text_config._name_or_path
    if is_quantized(model):
        whole.config.quantization_config = model.config.quantization_config
    whole.generation_config = model.generation_config
    return whole
