"""Finished checks, each in a folder that is named by everything its result could depend on."""

import hashlib
import json
import platform
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from seatrial.commands.options import HubModel, Options, is_on_disk
from seatrial.commands.registry import Entry
from seatrial.core.errors import InputError
from seatrial.core.files import make_folder, remove, remove_abandoned, replacing, write_text
from seatrial.core.result import Input
from seatrial.io.answerers import bases_of
from seatrial.io.digest import digest
from seatrial.suite.execute import digests
from seatrial.suite.loaded_code import Manifest, is_unchanged, origins, search_path


@dataclass(frozen=True, slots=True)
class Cache:
    """An entry appears whole or not at all."""

    folder: Path

    def prepare(self) -> None:
        is_new = not self.folder.exists()
        make_folder(self.folder, "--cache-dir, or give --no-cache")
        if is_new:
            write_text(self.folder / ".gitignore", "*\n")
        remove_abandoned(self.folder)

    def holds(self, key: str, context: list[str]) -> bool:
        """Whether the entry is as it was stored, and so is the code that made it. A damaged one is simply run again."""
        entry = self.folder / key
        try:
            record = json.loads((entry / "record.json").read_bytes())
            code = record["code"]
            return (
                (not code["folders"] or record["context"] == context)
                and record["origins"] == origins(code["modules"])
                and record["sha256"] == digest(entry / "files")
                and is_unchanged(code)
            )
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def restore(self, key: str, target: Path) -> None:
        shutil.copytree(self.folder / key / "files", target)

    def store(self, key: str, files: Path, code: Manifest, context: list[str]) -> None:
        try:
            remove(self.folder / key)
            with replacing(self.folder / key) as entry:
                shutil.copytree(files, entry / "files")
                sha256, paths = digest(entry / "files"), origins(code["modules"])
                record = {"sha256": sha256, "code": code, "context": context, "origins": paths}
                (entry / "record.json").write_text(json.dumps(record))
        except (OSError, InputError) as error:
            if not self.holds(key, context):  # Another run may have stored the same entry first.
                raise InputError(f"The result could not be cached ({error.__cause__ or error}).") from error


def import_context(options: Options, cwd: Path) -> list[str]:
    """Where the user's own code looks for modules, besides the import path."""
    return [str(cwd), *(spec.target for spec in options.specs() if spec.names_a_file)]


def cache_key(entry: Entry, options: Options, inputs: Mapping[str, Input]) -> str | None:
    """`None` if something that the result depends on has no stable identity, so that it must not be cached."""
    values = options.model_dump(mode="json", exclude={"jobs", "out"})
    if any(each.sha256 is None for each in inputs.values()):
        return None
    # A file counts by its content and its name (which picks its reader and stands in the headline), not by its folder.
    for label, path in options.input_paths():
        key, _, place = label.rstrip("]").partition("[")
        if place:
            values[key][int(place)] = path.name
        else:
            values[key] = path.name

    commits: dict[str, str | None] = {}
    if values.get("base_url") and not values.get("revision"):
        return None
    for key, option in type(options).model_fields.items():
        is_served = values.get("base_url") and not values.get(f"{key}_local")
        named = getattr(options, key) if HubModel in option.metadata and not is_served else None
        revision = values.get(f"{key}_revision" if "model" in values and key not in ("model", "base") else "revision")
        for model in named if isinstance(named, list) else [named]:
            if model and not Path(model).is_absolute() and not values.get(f"{key}_base_url"):
                commits[f"{model}@{revision}"] = hub_commit(model, revision)
            elif model:
                commits |= _base_identities(Path(model))
    # No hash covers a judge behind an endpoint, or the other parties of a federation.
    if any(value for key, value in values.items() if key.endswith("_base_url") or key in ("listen", "server")):
        return None
    for spec in options.specs():
        if spec.kind == "python" and not spec.names_a_file:
            return None
        if spec.names_a_model and not Path(spec.target).is_absolute():
            commits[spec.target] = hub_commit(spec.target, None)
        elif spec.names_a_model:
            commits |= _base_identities(Path(spec.target))
    if None in commits.values():
        return None

    identity = {
        "command": entry.name,
        "options": values,
        "inputs": digests(inputs),
        "commits": commits,
        "device": _accelerator() if values.get("device", "cpu") != "cpu" else None,
        "code": [source_digests(package) for package in ("seatrial", entry.path.partition(":")[0].partition(".")[0])],
        "libraries": _libraries(),
    }
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def forget_environment() -> None:
    """A notebook outlives the packages and the code that it started with."""
    source_digests.cache_clear()
    _libraries.cache_clear()


def _base_identities(folder: Path) -> dict[str, str | None]:
    """An adapter's folder lacks its base's weights."""
    return {f"{base}@{revision}": _base_identity(base, revision) for base, revision in bases_of(folder).items()}


def _base_identity(base: str, revision: str | None) -> str | None:
    """A relative folder has none, since what it names depends on where the check runs."""
    if Path(base).is_absolute():
        return digest(Path(base))
    return None if is_on_disk(base) else hub_commit(base, revision)


def hub_commit(model: str, revision: str | None) -> str | None:
    """The commit that a hub name means now. A name alone is no identity: its branch moves."""
    try:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        return get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision), timeout=10).commit_hash
    except Exception:  # Offline, not installed or not found: the check itself will say, and nothing is cached.
        return None


@cache
def _accelerator() -> Any:
    """What "the best device there is" means on this machine."""
    if find_spec("torch") is None:
        return None
    import torch

    return [torch.cuda.get_device_name(place) for place in range(torch.cuda.device_count())] or torch.mps.is_available()


@cache
def source_digests(package: str) -> list[str | None]:
    """A version number does not change while a checkout is edited."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        return []
    origin = Path(spec.origin)
    return [digest(origin.parent if spec.submodule_search_locations else origin)]


@cache
def _libraries() -> list[str]:
    """Every installed package, since a user's model may use any of them."""
    found = (each.metadata for each in distributions(path=search_path()))
    installed = {f"{about['Name']} {about['Version']}" for about in found}
    return [platform.python_version(), platform.machine(), *sorted(installed)]
