"""Transformers models from a folder or the hub: safetensors weights only, and none of the model's own code."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, logging

from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.files import require_exists, shown
from seatrial.engines.devices import choose_device, choose_dtype
from seatrial.engines.language import require_causal
from seatrial.engines.precision import merge_adapters

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SAVE = "Give a folder written by the model's and the tokenizer's save_pretrained, or a model's name on the hub."
_NO_PICKLES = (
    "Pickled ones are not opened, since they can run code.\n"
    "Load the model in Python, and write it again with save_pretrained."
)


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
) -> tuple[Any, Any, list[str]]:
    """The model in evaluation mode, its tokenizer, and the names of the stored weights that it leaves out.

    `kind` and `advice` word the errors. `check(config, source)` may refuse the model before its weights are read.
    Only weights whose names start with one of `optional` may be missing.
    """
    device, source = choose_device(device), checked_name(name)
    with explained(f"{source} cannot be loaded as {kind}", advice):
        _require_no_adapter(name, source)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if check:
            check(config, source)
        _require_no_code(name, config, source)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        model, loading = auto_class.from_pretrained(name, dtype=choose_dtype(dtype, device), **safely)
    # Transformers fills in missing weights at random, and makes an empty tokenizer where it finds no files.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(optional)):
        raise InputError(f"{source} lacks the weights {listing(missing, 3)}, which would be random.\n{advice}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} holds no tokenizer.\n{advice}")
    return model.to(device).eval(), tokenizer, sorted(loading["unexpected_keys"])


def load_language_model(name: str, device: torch.device | str | None = None, dtype: str = "auto") -> tuple[Any, Any]:
    """A causal model and its tokenizer. The folder of a PEFT adapter gives its base model, with the adapter merged."""
    if _holds(name, _ADAPTER) and not _holds(name, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
        return _merged(Path(name), device, dtype)
    model, tokenizer, left_out = load_pretrained(
        name, AutoModelForCausalLM, device, dtype, kind="a language model", advice=_SAVE, check=require_causal
    )
    # Old checkpoints also hold attention masks, which are no weights.
    if unused := [key for key in left_out if key.endswith("weight")]:
        warn(
            f"{checked_name(name)} holds weights that its config.json has no place for, and they are left out: "
            f"{listing(unused, 3)}."
        )
    return model, tokenizer


@contextmanager
def explained(what: str, advice: str) -> Iterator[None]:
    """Load quietly, and turn a library's error about a model's files into an `InputError`."""
    try:
        with quiet():
            yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        cause = clipped(str(error).strip().partition("\n")[0], 240)
        raise InputError(f"{what}: {cause}\n{advice}") from error


def save_language_model(model: Any, tokenizer: Any, folder: Path) -> None:
    with quiet():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _holds(folder: str, *names: str) -> bool:
    return any(os.path.isfile(Path(folder) / name) for name in names)  # noqa: PTH113 - it never raises


def _merged(folder: Path, device: torch.device | str | None, dtype: str) -> tuple[Any, Any]:
    from peft import PeftModel

    if not (folder / _ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{shown(folder)} holds no safetensors weights. {_NO_PICKLES}")
    try:
        settings = json.loads((folder / _ADAPTER).read_bytes())
        base = settings["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str) or _holds(base, _ADAPTER):
        raise InputError(f'{shown(folder / _ADAPTER)} names no whole model.\nSet its "base_model_name_or_path".')
    if (revision := settings.get("revision")) not in (None, "main") and not _holds(base, "config.json"):
        raise InputError(
            f'{shown(folder)} was trained on revision "{clipped(str(revision))}" of "{clipped(base)}".\n'
            f'Download that with `hf download --revision`, and set "base_model_name_or_path" in its {_ADAPTER}.'
        )
    model, tokenizer = load_language_model(base, device, dtype)
    failure = f'{shown(folder)} cannot be merged into "{clipped(base)}"'
    with explained(failure, f'Check "base_model_name_or_path" in its {_ADAPTER}.'), warnings.catch_warnings():
        # PEFT only warns of weights that it did not find, and the adapter would then change nothing.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        warnings.filterwarnings("ignore", message=".*already merged")
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        _fit_vocabulary(model, folder / _ADAPTER_WEIGHTS)
        wrapped = PeftModel.from_pretrained(model, folder)
        if not hasattr(wrapped, "merge_and_unload"):
            raise InputError(
                f"{shown(folder)} holds a {settings.get('peft_type')} adapter, which no weights can stand for.\n"
                "Serve the model behind an endpoint, or tune it with LoRA."
            )
        merge_adapters(wrapped)
        model = wrapped.merge_and_unload()
    vars(model).pop("peft_config", None)
    return model.requires_grad_().eval(), tokenizer


def _fit_vocabulary(model: Any, adapter: Path) -> None:
    """If tokens were added for the tuning, PEFT saves the whole embedding, and expects a base of that size."""
    embedding = model.get_input_embeddings()
    path = next(name for name, each in model.named_modules() if each is embedding)
    names = [f"base_model.model.{path}{inner}.weight" for inner in ("", ".base_layer", ".token_adapter.base_layer")]
    with safe_open(adapter, "pt") as stored:
        shapes = [stored.get_slice(name).get_shape() for name in set(names) & set(stored.keys())]
    if shapes and shapes[0][0] != embedding.num_embeddings and shapes[0][1:] == [embedding.embedding_dim]:
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(shapes[0][0], mean_resizing=False)


def checked_name(name: str) -> str:
    """The name as messages show it. A mistyped folder is caught here where it can be, before the hub is asked."""
    path = Path(name)
    in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    if _HUB_NAME.fullmatch(name) and not path.exists() and not in_a_folder:
        return f'"{clipped(name)}" is no folder, and the hub model of that name'
    require_exists(path)
    if not (path / "config.json").is_file():
        found = "holds no config.json" if path.is_dir() else "is a file"
        raise InputError(f"{shown(path)} {found}.\n{_SAVE}")
    if not any(path.glob("*.safetensors")):
        raise InputError(f"{shown(path)} holds no safetensors weights. {_NO_PICKLES}")
    return shown(path)


def _require_no_adapter(name: str, source: str) -> None:
    """Transformers would put it on unasked, also from a pickle, and on the hub onto a base that was not checked."""
    with suppress(OSError):
        if cached_file(name, _ADAPTER):
            if _holds(name, _ADAPTER):
                raise InputError(
                    f"{source} holds both a whole model and an adapter, which may be merged into it already.\n"
                    "Move the adapter's files to a folder of their own, and give the one that you mean."
                )
            raise InputError(f"{source} is an adapter.\nGive its folder, or a model that it is merged into.")


def _require_no_code(name: str, config: Any, source: str) -> None:
    """Whatever `use_safetensors` and `trust_remote_code` say, Transformers opens what a config or an index names."""
    if "/" in (kernel := str(config._attn_implementation)):
        raise InputError(
            f'{source} asks for the attention kernel "{clipped(kernel)}", which is code from the hub.\n'
            'Remove "attn_implementation" from its config.json.'
        )
    named = str(getattr(config, "transformers_weights", None) or SAFE_WEIGHTS_INDEX_NAME)
    files = {named}
    if named.endswith(".safetensors.index.json"):
        files = set()
        with suppress(OSError):  # A model in one file has no index.
            if index := cached_file(name, named):
                files = set(map(str, dict(json.loads(Path(index).read_bytes())["weight_map"]).values()))
    if others := sorted(file for file in files if not file.endswith(".safetensors")):
        raise InputError(f"{source} keeps weights in {listing(others, 3)}. {_NO_PICKLES}")


@contextmanager
def quiet() -> Iterator[None]:
    """Transformers' bars and notes would ignore --quiet, and those that matter are errors here."""
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
