"""What `knowing train` makes, as a folder: PEFT adapters in safetensors, the tokenizer, and `knowing.json`.

The knowledge adapter is at the top, so the folder also loads as an ordinary adapter. The base model is only named.
"""

import json
import os
import warnings
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ConfigDict, Field, JsonValue

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, warn
from seatrial.core.files import replacing, require_exists, shown
from seatrial.core.record import Record
from seatrial.io.documents import read_document

if TYPE_CHECKING:
    from seatrial.engines.local import LocalModel
    from seatrial.llm.knowing.answerer import Answerer
    from seatrial.llm.knowing.channels import Channel, Channels

__all__ = ["read_answerer", "write_answerer"]

SETTINGS_FILE = "knowing.json"
_FORMAT = "seatrial.knowing/1"
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADVICE = "Give the model folder that `seatrial knowing train --out` wrote."


class _Stack(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    feeling: float
    likelihood: float
    bias: float


class _Stored(Record):
    format: str = _FORMAT
    fingerprint: str
    has_policy: bool
    system: str | None
    template_options: dict[str, JsonValue] = Field(default={}, exclude_if=lambda options: not options)
    stack: _Stack
    threshold: float | None = Field(ge=0, le=1)
    max_tokens: int = Field(ge=1)
    policy_tokens: int = Field(ge=1)
    feeling_request: str
    policy_request: str
    takes_openings: bool
    fitted_to: list[str]


_PLAIN = ("threshold", "max_tokens", "policy_tokens", "feeling_request", "policy_request", "takes_openings")


def answerer_in(name: str | PathLike[str]) -> Path | None:
    """The folder itself if it is a trained model, or the one in it if it is a command's `--out`."""
    folders = (Path(name), Path(name) / "model")
    return next((each for each in folders if os.path.isfile(each / SETTINGS_FILE)), None)  # noqa: PTH113 - never raises


def base_of(folder: Path) -> str | None:
    """The model that an adapter's folder names, if it can be read."""
    try:
        name = json.loads((folder / _CONFIG).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return name if name and isinstance(name, str) else None


def bases_of(folder: Path) -> dict[str, str | None]:
    """Each model below an adapter's folder, with its revision. `knowing train` can put one adapter on another."""
    bases: dict[str, str | None] = {}
    while (name := base_of(folder)) and name not in bases:
        bases[name], folder = base_revision(folder), Path(name)
    return bases


def base_revision(folder: Path) -> str | None:
    """The revision of `base_of(folder)`, which must have been read."""
    revision = json.loads((folder / _CONFIG).read_bytes()).get("revision")
    return str(revision) if revision else None


def write_answerer(answerer: "Answerer", path: str | PathLike[str], *, base: str | PathLike[str] | None = None) -> None:
    """Save `answerer` as the folder `path`. `base` is its base model's folder or hub name, if not as it was loaded."""
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    from seatrial.engines.adapter_bases import note_base
    from seatrial.engines.pretrained import quiet
    from seatrial.llm.knowing.channels import ADAPTERS

    folder, channels = Path(path), answerer.channels
    if folder.exists() and answerer_in(folder) != folder and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{shown(folder)} holds something else, which would be lost.\nChoose another folder.")
    # A model that was loaded from an adapter's folder reports the name of the model below that adapter.
    loaded = channels.base.name if base_of(Path(channels.base.name)) else channels.base.model.name_or_path
    if not (name := str(base or loaded)):
        raise InputError("the base model has no folder or hub name.\nSave it with save_pretrained, and give base=.")
    if Path(name).is_dir() and Path(name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{shown(folder)} holds the base model, which would be lost.\nChoose another folder.")
    stored = _Stored(
        fingerprint=channels.fingerprint(),
        has_policy="policy" in channels,
        system=channels.base.system,
        template_options=channels.base.template_options,
        stack=_Stack(**asdict(answerer.stack)),
        fitted_to=sorted(answerer.fitted_to),
        **{key: getattr(answerer, key) for key in _PLAIN},
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder) as partial, quiet():
        for channel in (each for each in ADAPTERS if each in channels):
            target, config = _adapter_folder(partial, channel), channels.peft.peft_config[ADAPTERS[channel]]
            note_base(channels.base.model, config, partial)
            config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
            source = getattr(channels.base.model, "loaded_from", None)
            config.revision = source.revision if source and source.name == name else None
            config.save_pretrained(str(target))
            weights = get_peft_model_state_dict(channels.peft, None, ADAPTERS[channel], save_embedding_layers=False)
            save_file(
                {key: each.cpu().contiguous() for key, each in weights.items()}, target / _WEIGHTS, {"format": "pt"}
            )
        channels.base.tokenizer.save_pretrained(partial)
        (partial / SETTINGS_FILE).write_text(stored.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_answerer(
    path: str | PathLike[str],
    *,
    base: "str | PathLike[str] | LocalModel | None" = None,
    device: str | None = None,
    dtype: str = "auto",
    batch_size: int = 32,
) -> "Answerer":
    """Open the folder `path`, or the output folder around it. `base` replaces the model that it names, if that moved.

    `device`, `dtype` and `batch_size` are as in `LocalModel.load`.
    """
    require_exists(Path(path))
    if (folder := answerer_in(path)) is None:
        raise InputError(f"{shown(Path(path))} holds no {SETTINGS_FILE}.\n{_ADVICE}")
    stored = read_document(folder / SETTINGS_FILE, {_FORMAT: _Stored}, "seatrial's", _ADVICE)

    from transformers import AutoTokenizer

    from seatrial.engines.adapter_bases import noted_quantization
    from seatrial.engines.local import LocalModel
    from seatrial.engines.placement import require_resident
    from seatrial.engines.pretrained import explained
    from seatrial.llm.knowing.answerer import Answerer
    from seatrial.llm.knowing.channels import ADAPTERS, Channels
    from seatrial.llm.knowing.self_assessment import Stack

    if not isinstance(base, LocalModel):
        name, revision = (str(base), None) if base else named_base(folder)
        bits = noted_quantization(folder)
        base = LocalModel.load(
            name, revision=revision, quantize=bits, device=device, dtype=dtype, batch_size=batch_size
        )
    require_resident(base.model, "A trained model")
    require_exists(folder / "tokenizer_config.json")
    with explained(f"the tokenizer in {shown(folder)} cannot be read", _ADVICE):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    prompting = stored.model_dump(include={"system", "template_options"})
    own = LocalModel(base.model, tokenizer, name=base.name, batch_size=base.batch_size, **prompting)
    channels = Channels(own)
    for channel in list(ADAPTERS)[: 2 + stored.has_policy]:
        _attach(channels, channel, _adapter_folder(folder, channel))
    if channels.fingerprint() != stored.fingerprint:
        warn(
            f"The confidence of {shown(folder)} was trained on other weights than it now runs on, and may be stale. "
            "Train it again on these."
        )
    plain = stored.model_dump(include=set(_PLAIN))
    return Answerer(channels, Stack(**stored.stack.model_dump()), fitted_to=frozenset(stored.fitted_to), **plain)


def _adapter_folder(folder: Path, channel: "Channel") -> Path:
    return folder if channel == "knowledge" else folder / channel


def named_base(folder: Path) -> tuple[str, str | None]:
    """The model that a trained folder belongs on, and its revision."""
    if (name := base_of(folder)) is None:
        raise InputError(f"{shown(folder / _CONFIG)} names no base model.\nGive it with {argument('base')}.")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(
            f"{shown(folder)} was trained on {name}, which is gone.\nGive its place with {argument('base')}."
        )
    return name, None if Path(name).is_dir() else base_revision(folder)


def _attach(channels: "Channels", channel: "Channel", folder: Path) -> None:
    from peft import LoraConfig
    from safetensors.torch import load_file

    from seatrial.engines.pretrained import explained
    from seatrial.llm.knowing.channels import ADAPTERS

    for file in (_CONFIG, _WEIGHTS):
        require_exists(folder / file)
    advice = "Check the base, and that the folder was copied in full."
    with explained(f"the adapter in {shown(folder)} does not fit its base model", advice):
        # Only these keys are taken: others would have PEFT import modules that the file names.
        stated = json.loads((folder / _CONFIG).read_bytes())
        kept = {key: stated[key] for key in ("r", "lora_alpha", "target_modules", "fan_in_fan_out", "task_type")}
        weights = load_file(folder / _WEIGHTS)
        if any(len(each) != kept["r"] for key, each in weights.items() if ".lora_A." in key):
            raise ValueError("its rank is not that of its weights.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"peft\.")
            channels.add(channel, LoraConfig(**kept))
        named = {f"{key.removesuffix('.weight')}.{ADAPTERS[channel]}.weight": each for key, each in weights.items()}
        shapes = [{key: each.shape for key, each in part.items()} for part in (named, channels.weights(channel))]
        if shapes[0] != shapes[1]:
            raise ValueError("its layers are not the model's.")
        channels.peft.load_state_dict(named, strict=False)
