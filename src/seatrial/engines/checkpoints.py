"""A run's state in one safetensors file: tensors as they are, the rest as JSON in its header, and no pickled code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from seatrial.core.checks import refuse_later
from seatrial.core.errors import InputError, listing
from seatrial.core.files import remove, remove_abandoned, replacing, shown
from seatrial.core.lockstep import agreed, is_follower
from seatrial.engines.sharding import is_shard, wait_for_all, whole

FORMAT = "seatrial.checkpoint/1"
_START_AGAIN = "Delete it to start again, or choose another folder."
USUAL_SECONDS = 300.0
_DIGITS = 16


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """Where a run keeps its latest state. If the file is there, the run resumes from it.

    In lockstep, every process makes each call, and the first one writes. Sharded tensors are stored whole, so a run
    can resume with another number of processes.
    """

    file: Path
    seconds: float | None = None
    """The time of training between two saves, if not the usual."""
    identity: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that define the run. The checkpoint of a run with other values is refused."""
    is_named_by_identity: bool = False
    """Whether a run with other values has another file instead."""

    @classmethod
    def in_folder(cls, folder: Path, seconds: float | None = None) -> "Checkpoints":
        return cls(folder / "checkpoint.safetensors", seconds, is_named_by_identity=True)

    def of_run(self, identity: Mapping[str, Any]) -> "Checkpoints":
        """With more values that define the run."""
        identity, file = {**identity, **self.identity}, self.file
        if self.is_named_by_identity:
            file = file.with_stem(f"checkpoint-{agreed(digest_of(identity))[:_DIGITS]}")
        return replace(self, file=file, identity=identity)

    def is_due(self, seconds: float, usual: float = USUAL_SECONDS) -> bool:
        """Whether to save, so long after the last time."""
        return agreed(seconds >= (usual if self.seconds is None else self.seconds))

    def save(self, state: Any) -> None:
        tensors: dict[str, Tensor] = {}
        header = {"identity": json.dumps(self.identity), "state": json.dumps(_packed(state, tensors, {}))}
        if not is_follower():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned(self.file.parent)
            with replacing(self.file) as partial:
                save_file(tensors, partial, {"format": FORMAT} | header)
        wait_for_all()

    def discard(self) -> None:
        """Delete the file, or if runs are named by identity, those of all runs."""
        named = self.file.parent.glob(f"checkpoint-{'[0-9a-f]' * _DIGITS}.safetensors")
        for file in () if is_follower() else named if self.is_named_by_identity else [self.file]:
            remove(file)

    def load(self) -> Any:
        """The state that this run saved last, or `None` if there is no file."""
        if not agreed(self.file.exists()):
            return None
        if not self.file.exists():
            raise InputError("only some processes can see the checkpoint.\nChoose a folder that all share.")
        try:
            with safe_open(self.file, "pt") as stored:
                header = stored.metadata() or {}
                _require_same_run(shown(self.file), header, json.loads(json.dumps(self.identity)))
                state = _unpacked(json.loads(header["state"]), stored)
        except (SafetensorError, json.JSONDecodeError, KeyError, OSError) as error:
            raise InputError(f"{shown(self.file)} is damaged or cut short ({error}).\n{_START_AGAIN}") from error
        wait_for_all()
        return state


def digest_of(data: Any) -> str:
    """Of a run's data or settings: numbers, text, arrays and tensors, in any nesting of lists and mappings."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=lambda each: each.tolist()).encode()).hexdigest()


def _require_same_run(name: str, header: Mapping[str, str], identity: Mapping[str, Any]) -> None:
    version = header.get("format", "")
    if version != FORMAT:
        refuse_later(version, name, FORMAT)
        raise InputError(f"{name} is not a checkpoint of seatrial.\n{_START_AGAIN}")
    theirs = json.loads(header["identity"])
    if changed := [key for key in sorted({*theirs, *identity}) if _differs(key, theirs.get(key), identity.get(key))]:
        raise InputError(f"{name} is the checkpoint of a run that differs in {listing(changed)}.\n{_START_AGAIN}")


def _differs(key: str, theirs: Any, ours: Any) -> bool:
    if key == "optimizer_settings" and theirs and ours and len(theirs) == len(ours):
        # These keys are torch's, and its releases add some.
        return any(a[name] != b[name] for a, b in zip(theirs, ours, strict=True) for name in a.keys() & b.keys())
    return bool(theirs != ours)


def _packed(value: Any, tensors: dict[str, Tensor], seen: dict[Any, str]) -> Any:
    if isinstance(value, Tensor):
        # Tied weights are stored once. The strides are kept because they decide how a product is rounded.
        place = id(value) if is_shard(value) else value.data_ptr()
        view = (value.device, place, value.dtype, value.shape, value.stride())
        if view not in seen:
            seen[view] = name = str(len(tensors))
            tensors[name] = whole(value).to("meta" if is_follower() else "cpu", copy=True).contiguous()
        strides = value.stride() if is_shard(value) else torch.empty_like(value, device="meta").stride()
        return {"tensor": seen[view], "strides": strides}
    if isinstance(value, Mapping):
        return {"dict": [[key, _packed(each, tensors, seen)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_packed(each, tensors, seen) for each in value]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"a checkpoint cannot hold a {type(value).__name__}.\nKeep state in tensors, numbers and text.")


def _unpacked(tree: Any, stored: Any) -> Any:
    match tree:
        case {"tensor": name, "strides": strides}:
            values = stored.get_tensor(name)
            return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)
        case {"dict": pairs}:
            return {key: _unpacked(each, stored) for key, each in pairs}
        case {"list": items}:
            return [_unpacked(each, stored) for each in items]
        case {"tuple": items}:
            return tuple(_unpacked(each, stored) for each in items)
    return tree
