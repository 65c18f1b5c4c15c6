"""Options that name the owner's own code or model, as in `python:judge.py:refused` or `model:models/judge`."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.files import require_exists, shown

FILE_KINDS, MODEL_KINDS = ("phrases", "judge"), ("model", "classifier", "encoder", "relevant")
_SPEC = re.compile(r"(?:(?P<label>[^=:]+)=)?(?P<kind>[\w-]+)(?::(?P<target>.*))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Spec:
    """`[LABEL=]KIND[:TARGET]`. The kind `python` has the target `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""

    kind: str
    target: str = ""
    function: str = ""
    label: str = ""

    @classmethod
    def parse(cls, text: str) -> "Spec":
        if (found := _SPEC.fullmatch(text)) is None:
            raise InputError(f'expected KIND:TARGET, found "{clipped(text)}".')
        target, function = found["target"] or "", ""
        if found["kind"] == "python":
            target, _, function = target.rpartition(":")
            if not target or not function.isidentifier():
                raise InputError(f'expected python:FILE.py:FUNCTION, found "{clipped(text)}".')
        return cls(found["kind"], target, function, found["label"] or "")

    def __str__(self) -> str:
        return (f"{self.label}=" if self.label else "") + ":".join(
            filter(None, [self.kind, self.target, self.function])
        )

    @property
    def names_a_file(self) -> bool:
        return bool(self.target) and (
            self.kind in FILE_KINDS or (self.kind == "python" and self.target.endswith(".py"))
        )

    @property
    def names_a_model(self) -> bool:
        return bool(self.target) and self.kind in MODEL_KINDS

    @property
    def is_local(self) -> bool:
        return self.names_a_file or (self.names_a_model and Path(self.target).is_absolute())

    def at(self, target: str) -> "Spec":
        return replace(self, target=target)

    def load_function(self) -> Callable[..., Any]:
        """The owner's function. Its faults are the owner's to mend, so they are input errors."""
        path = Path(self.target)
        if self.names_a_file:
            require_exists(path)
        place = shown(path) if self.names_a_file else self.target
        sys.path.insert(0, folder := str(path.parent.absolute() if self.names_a_file else Path.cwd()))
        try:
            module = _run_file(path) if self.names_a_file else import_module(self.target)
        except Exception as error:
            raise InputError(f"{place} cannot be imported: {error!r}.\nMend it, or check the name.") from error
        finally:
            sys.path.remove(folder)
        if not callable(function := getattr(module, self.function, None)):
            known = [name for name, each in vars(module).items() if callable(each) and not name.startswith("_")]
            raise InputError(f'{place} has no function "{self.function}".\n{suggestion(self.function, known)}')

        @wraps(function)  # A reward is given those arguments that its signature takes.
        def guarded(*given: Any, **named: Any) -> Any:
            try:
                return function(*given, **named)
            except Exception as error:
                raise InputError(f"{self.function} in {place} raised {clipped(repr(error), 240)}.\nMend it.") from error

        guarded.__name__ = self.function
        return guarded


def _run_file(path: Path) -> Any:
    found = spec_from_file_location(f"_seatrial_{path.stem}", path)
    assert found is not None
    module = sys.modules[found.name] = module_from_spec(found)
    # Compiled here, since cached bytecode can outlive an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
