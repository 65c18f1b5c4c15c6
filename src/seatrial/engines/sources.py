"""What a model's name stands for, and whether it is safe to open: no pickles, and none of the model's own code."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, logging

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.files import require_exists, shown
from seatrial.engines.memory import is_out_of_memory

ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SAVE = "Give a folder written by the model's and the tokenizer's save_pretrained, or a model's name on the hub."
NO_PICKLES = (
    "Pickled ones are not opened, since they can run code.\n"
    "Load the model in Python, and write it again with save_pretrained."
)
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
_HUB_GGUF = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})/([\w./-]+\.gguf)")


@dataclass(frozen=True, slots=True)
class Source:
    """A folder or a repository on the hub."""

    name: str
    shown: str
    """How messages start."""
    revision: str | None = None
    gguf_file: str | None = None
    has_towers: bool = False
    """Whether its config has a vision or audio tower beside the language model. Known once it is loaded."""

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Source":
        path = Path(name)
        if revision and os.path.exists(name):  # noqa: PTH110 - it never raises
            raise InputError(
                f'{shown(path)} is on the disk, so it has no revision "{clipped(revision)}".\n'
                f"Leave {argument('revision')} out, or give the model's name on the hub."
            )
        if (found := _HUB_GGUF.fullmatch(name)) and not Path(path.parts[0]).exists():
            return cls(found[1], f'"{clipped(name)}"', revision, found[2])
        if file := _gguf_at(path):
            return cls(str(file.parent), shown(file), None, file.name)
        at = f' at revision "{clipped(revision)}"' if revision else ""
        return cls(name, checked_name(name) + at, revision)

    @property
    def arguments(self) -> dict[str, Any]:
        """For any `from_pretrained`."""
        file = {"gguf_file": self.gguf_file} if self.gguf_file else {}
        return {"revision": self.revision, "trust_remote_code": False, **file}

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be."""
        with suppress(OSError):
            if found := cached_file(self.name, name, revision=self.revision):
                return Path(found)
        return None

    def how_to_serve(self) -> str:
        return (
            f"Serve it with llama.cpp, as in `llama-server -m {self.gguf_file} --port 8080`, and give "
            f"{argument('base_url', 'http://127.0.0.1:8080/v1')}."
        )

    def require_readable(self) -> None:
        """Transformers would put an adapter on unasked, also from a pickle, and onto a base that was not checked."""
        if self.gguf_file and not find_spec("gguf"):
            raise InputError(
                f"{self.shown} is a GGUF file.\nRun `pip install gguf` to read it here. Or: {self.how_to_serve()}"
            )
        if not self.file(ADAPTER):
            return
        if holds(self.name, ADAPTER):
            raise InputError(
                f"{self.shown} holds both a whole model and an adapter, which may be merged into it already.\n"
                "Move the adapter's files to a folder of their own, and give the one that you mean."
            )
        raise InputError(f"{self.shown} is an adapter.\nGive its folder, or a model that it is merged into.")

    def require_no_code(self, config: Any) -> None:
        """Whatever `use_safetensors` and `trust_remote_code` say, Transformers opens what a config or index names."""
        if "/" in (kernel := str(config._attn_implementation)):
            raise InputError(
                f'{self.shown} asks for the attention kernel "{clipped(kernel)}", which is code from the hub.\n'
                'Remove "attn_implementation" from its config.json.'
            )
        named = str(getattr(config, "transformers_weights", None) or SAFE_WEIGHTS_INDEX_NAME)
        files = {named}
        if named.endswith(".safetensors.index.json"):
            index = self.file(named)  # A model in one file has none.
            files = set(map(str, dict(json.loads(index.read_bytes())["weight_map"]).values())) if index else set()
        if others := sorted(file for file in files if not file.endswith(".safetensors")):
            raise InputError(f"{self.shown} keeps weights in {listing(others, 3)}. {NO_PICKLES}")


def holds(folder: str | Path, *names: str) -> bool:
    return any(os.path.isfile(Path(folder) / name) for name in names)  # noqa: PTH113 - it never raises


def adapter_folder(name: str, revision: str | None) -> Path | None:
    """The folder of a PEFT adapter that comes without a whole model. One on the hub is downloaded."""
    if holds(name, ADAPTER) and not revision:
        return None if holds(name, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) else Path(name)
    source = Source.of(name, revision)
    if os.path.isdir(source.name) or source.gguf_file:  # noqa: PTH112 - it never raises
        return None
    with explained(f"{source.shown} cannot be loaded as a language model", SAVE):
        if not source.file(ADAPTER) or source.file("config.json"):
            return None
        from huggingface_hub import snapshot_download

        wanted = [ADAPTER, ADAPTER_WEIGHTS, "*token*.json", "*.model", "*.jinja", "vocab.*", "merges.txt"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))


def _gguf_at(path: Path) -> Path | None:
    if os.path.isfile(path):  # noqa: PTH113 - it never raises
        with path.open("rb") as stream:  # Ollama's have no suffix.
            return path if stream.read(4) == b"GGUF" else None
    if not os.path.isdir(path) or any(path.glob("*.safetensors")):  # noqa: PTH112
        return None
    if len(files := sorted(path.glob("*.gguf"))) > 1:
        names = listing((each.name for each in files), 4)
        raise InputError(f"{shown(path)} holds several GGUF files: {names}.\nGive one of them.")
    return files[0] if files else None


def checked_name(name: str) -> str:
    """The name as messages show it. A mistyped folder is caught here where it can be, before the hub is asked."""
    path = Path(name)
    in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    if _HUB_NAME.fullmatch(name) and not path.exists() and not in_a_folder and path.suffix != ".gguf":
        return f'"{clipped(name)}" is no folder, and the hub model of that name'
    require_exists(path)
    if not (path / "config.json").is_file():
        found = "holds no config.json" if path.is_dir() else "is a file"
        raise InputError(f"{shown(path)} {found}.\n{SAVE}")
    if not any(path.glob("*.safetensors")):
        raise InputError(f"{shown(path)} holds no safetensors weights. {NO_PICKLES}")
    return shown(path)


@contextmanager
def explained(what: str, advice: str) -> Iterator[None]:
    """Load quietly, and turn a library's error about a model's files into an `InputError`."""
    try:
        with quiet():
            yield
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        if isinstance(error, InputError | ImportError) or is_out_of_memory(error):
            raise
        cause = clipped(str(error).strip().partition("\n")[0], 240)
        raise InputError(f"{what}: {cause}\n{advice}") from error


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
