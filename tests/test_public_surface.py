"""What programs may rely on, pinned in `public_surface.txt`. A released line may grow, and may never go.

After a deliberate addition, write the file again with `python tests/test_public_surface.py`.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from seatrial.cli import init, single, verbs
from seatrial.commands import registry
from seatrial.commands.options import Flag, Options, Positional
from seatrial.suite.checks import CheckKeys

ROOT = Path(__file__).parent.parent
PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = yaml.safe_load((ROOT / "scripts/site/config.yml").read_text(encoding="utf-8"))["extra"]["api"]
ONLY = {
    "LocalModel": {"device", "load", "reply", "word_probabilities"},
    "Options": {"seed", "jobs", "out", "require_out", "side_files"},
    "TableOptions": {"table_format"},
    "LocalOptions": {"local_model"},
    "ChatOptions": {"chat_model"},
    "JudgeOptions": {"refusal_judge"},
}
"""Classes whose other members serve our own methods, and are no promise."""
VERBS = {
    "check": verbs.CheckArguments,
    "init": init.InitArguments,
    "demo": verbs.DemoArguments,
    "report": verbs.ReportArguments,
}


def parameters(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def members(kind):
    """Those that we define. What a library's base class adds is that library's to keep."""
    names = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    names |= set(getattr(kind, "model_fields", ()))
    names |= {name for base in kind.__mro__ if base.__module__.startswith("seatrial") for name in vars(base)}
    for name in sorted(names & ONLY.get(kind.__name__, names)):
        if not re.match(r"_|model_config|model_post_init|set_\w+_request", name):
            member = getattr(kind, name, None)
            yield name + (parameters(member) if inspect.isroutine(member) else "")


def library():
    for path in MODULES:
        module = import_module(path)
        for name in module.__all__:
            found = getattr(module, name)
            is_ours = getattr(found, "__module__", "").startswith("seatrial")
            is_called = inspect.isfunction(found) or (inspect.isclass(found) and not hasattr(found, "model_fields"))
            yield f"{path}.{name}{parameters(found) if is_ours and is_called else ''}"
            if is_ours and inspect.isclass(found) and (listed := ", ".join(members(found))):
                yield f"{path}.{name}: {listed}"


def options(model, inherited=()):
    model.model_rebuild()
    for name, field in model.model_fields.items():
        flags = [each.name for each in field.metadata if isinstance(each, Flag)]
        if name not in inherited:
            yield name.upper() if Positional in field.metadata else "/".join([field.alias or name, *flags])


def command_line():
    yield f"every command: {' '.join([*options(Options), *options(single.Presentation)])}"
    yield f"every check: {' '.join(options(CheckKeys))}"
    yield from (f"{verb}: {' '.join(options(model))}" for verb, model in VERBS.items())
    for entry in registry.BUILT_IN:
        command = entry.load()
        yield f"{entry.name}: {' '.join(options(command.options, Options.model_fields))}"
        for part in ("metrics", "tables", "artifacts"):
            if names := getattr(command, part):
                yield f"{entry.name} {part}: {' '.join(sorted(names))}"


def surface():
    return [*library(), *command_line()]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("pattern", ["docs/**/*.md", "examples/**/*.py", "examples/*.ipynb"])
def test_the_manual_and_the_examples_import_only_what_is_public(pattern):
    pages = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob(pattern) if "build" not in page.parts)
    imports = re.findall(r"from (seatrial[\w.]*) import (\([^)]*|[\w, ]*)", pages)
    names = [(path, name) for path, listed in imports for name in re.findall(r"\w+", listed)]
    public = {(path, name) for path in MODULES for name in import_module(path).__all__}
    assert names
    assert [each for each in names if each not in public and ".".join(each) not in MODULES] == []


def undescribed(found, shared=""):
    """The arguments that its docstring has neither under `Args:` nor in backticks. A field may have its own."""
    words = inspect.getdoc(found) or ""
    if inspect.isclass(found):
        words += inspect.getdoc(found.__init__) or ""
        ours = [base for base in found.__mro__ if base.__module__.startswith("seatrial")]
        source = "".join(map(inspect.getsource, ours))
        words += " ".join(
            f"`{name}`" for name in re.findall(r'^    (\w+): (?:.*\n(?: {8}.*\n| {4}[])].*\n)*)    """', source, re.M)
        )
    elif not words:
        return ["it has no docstring"]
    words += shared  # What its class says of the arguments of all methods.
    names = re.findall(r"\w+", parameters(found))
    return [name for name in names if not re.search(rf"`\**{name}\b|^\s*\**{name}:", words, re.MULTILINE)]


def undescribed_in(path):
    lacking = {}
    for name in import_module(path).__all__:
        found = getattr(import_module(path), name)
        if not (getattr(found, "__module__", "").startswith("seatrial") and callable(found)):
            continue
        if not (hasattr(found, "model_fields") or getattr(found, "_is_protocol", False)):
            lacking[name] = undescribed(found)
        for member in members(found) if inspect.isclass(found) else ():
            if called := re.fullmatch(r"(\w+)\(.+\)", member):
                lacking[f"{name}.{called[1]}"] = undescribed(getattr(found, called[1]), found.__doc__ or "")
    return {name: arguments for name, arguments in lacking.items() if arguments}


@pytest.mark.parametrize("path", MODULES)
def test_every_public_argument_is_described(path):
    assert undescribed_in(path) == {}


def test_every_method_package_is_pinned():
    source = ROOT / "src" / "seatrial"
    packages = [
        path for room in ("data", "models", "llm", "federated") for path in source.glob(f"{room}/*/__init__.py")
    ]
    assert {".".join(path.parent.parts[-3:]) for path in packages} <= set(MODULES)


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
