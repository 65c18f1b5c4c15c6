"""Packages whose names load on first use, so that help and suite validation import neither NumPy nor torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Its `__all__` is imported as its `if TYPE_CHECKING:` block says."""
    module = sys.modules[package]

    def load(name: str) -> Any:
        if name not in module.__all__:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        import ast

        nodes = ast.walk(ast.parse(Path(str(module.__file__)).read_bytes()))
        homes = {each.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
        setattr(module, name, value := getattr(import_module(str(homes[name])), name))
        return value

    return load, lambda: sorted({*vars(module), *module.__all__})
