"""What messages and pages quote exists, so that a rename cannot leave advice that fails."""

import ast
import re
from functools import cache
from pathlib import Path

from seatrial.cli import parsing, single, verbs
from seatrial.commands import registry

ROOT = Path(__file__).parent.parent
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9]*(?:-[a-z0-9]+)*(?![\w-])")
OTHER_PROGRAMS = {
    "Flower": "--insecure --isolation --ssl-ca-certfile --ssl-certfile --ssl-keyfile --superexec-auth-secret-file",
    "hf": "--repo-type",
    "lm-eval and Inspect": "--limit --samples",
    "pip": "--index-url --no-deps",
    "ray": "--head",
    "torchrun": "--nproc-per-node",
    "vLLM": "--reasoning-parser",
}


def flags_of(*models):
    flags = set()
    for model in models:
        model.model_rebuild()
        for key, field in parsing.fields_of(model).items():
            flag = parsing.flag_of(key, field)
            flags |= {flag, f"--no-{flag[2:]}"} if parsing.is_negatable(field) else {flag}
    return flags


@cache
def known_flags(method):
    """Those of the method's own commands; of every command, if there is no such method."""
    own = [entry for entry in registry.BUILT_IN if entry.name.split()[0] == method] or registry.BUILT_IN
    shared = (verbs.CheckArguments, verbs.DemoArguments, single.Presentation)
    others = " ".join(OTHER_PROGRAMS.values()).split()
    return flags_of(*shared, *(entry.load().options for entry in own)) | {"--help", "--version", *others}


def unknown_flags(path, text):
    parts = [part.replace("_", "-") for part in path.relative_to(ROOT).with_suffix("").parts]
    methods = {entry.name.split()[0] for entry in registry.BUILT_IN}
    method = next((part for part in parts if part in methods), None)
    return [f"{path.relative_to(ROOT)}: {flag}" for flag in sorted(set(FLAG.findall(text)) - known_flags(method))]


def strings_of(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    return "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def test_every_quoted_flag_exists():
    texts = {path: strings_of(path) for path in (ROOT / "src").rglob("*.py")}
    texts |= {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}
    assert [each for path, text in texts.items() for each in unknown_flags(path, text)] == []


def test_the_readme_asks_the_questions_that_the_commands_do():
    rows = re.findall(r"^\| \[`([\w-]+)`\]\S+ \| (.+?) \|", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    asked = {(entry.name.split()[0], entry.question) for entry in registry.BUILT_IN}
    assert set(rows) - asked == set()
    assert dict(rows).keys() == dict(asked).keys()
