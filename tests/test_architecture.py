"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import grimp
import networkx as nx
import pytest

from seatrial.commands.registry import BUILT_IN

SOURCE = Path(__file__).parent.parent / "src" / "seatrial"
METHODS = {
    path.parent.name: path.parent
    for room in ("data", "models", "llm", "federated")
    for path in SOURCE.glob(f"{room}/*/__init__.py")
} | {"optim": SOURCE / "optim"}
COMMANDS = {entry.path.partition(":")[0] for entry in BUILT_IN}
PACKAGE_OF = {"foam": "optim", "judge": "judging"}


@cache
def imports(with_types):
    graph = grimp.build_graph("seatrial", exclude_type_checking_imports=not with_types, cache_dir=None)
    return nx.DiGraph(
        [(each, other) for each in graph.modules for other in graph.find_modules_directly_imported_by(each)]
    )


def owner(module):
    """The method whose package or command this is, "datasets", or "shared" for the gate and the reports."""
    room, name, *_ = [*module.split(".")[1:], "", ""]
    if module in COMMANDS:
        return PACKAGE_OF.get(name, name)
    if room in ("cli", "report", "suite"):
        return "shared"
    if room in ("optim", "datasets"):
        return room
    return name if room != "io" and name in METHODS else None


def test_no_files_import_each_other_but_for_a_value_and_its_report():
    def draws_itself(importer, imported):
        package = importer.rpartition(".")[0]
        return re.fullmatch(rf"{package}\.\w*report", imported) or (
            package == "seatrial.core" and ".report." in imported
        )

    kept = nx.DiGraph([edge for edge in imports(False).edges if not draws_itself(*edge)])
    assert [sorted(circle) for circle in nx.strongly_connected_components(kept) if len(circle) > 1] == []


def test_no_file_of_core_or_engines_serves_a_single_method():
    graph = imports(True).copy()
    # A package's list of exports is no user, and a method's code is not passed through.
    graph.remove_nodes_from(["seatrial", "seatrial.llm", "seatrial.commands", "seatrial.datasets"])
    graph.remove_edges_from([(importer, imported) for importer, imported in graph.edges if owner(imported)])
    users = {
        module: {owner(each) for each in nx.ancestors(graph, module)} - {None}
        for module in graph
        if module.startswith(("seatrial.core.", "seatrial.engines."))
    }
    assert {module: each for module, each in users.items() if len(each) == 1 and each != {"shared"}} == {}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_names_no_flag(method):
    strings = [
        f"{path.name}: {node.value}"
        for path in METHODS[method].rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.search(r"(?<![\w-])--[a-z]", node.value)
    ]
    assert strings == []


def test_a_command_is_one_module():
    assert [path.parent.name for path in SOURCE.glob("commands/*/__init__.py")] == []


def test_no_lazy_export_has_the_name_of_a_file_whose_import_would_hide_it():
    hidden = [
        f"{package}.{name}"
        for path in SOURCE.rglob("__init__.py")
        if "lazy_exports" in path.read_text(encoding="utf-8")
        for package in [".".join(path.parent.relative_to(SOURCE.parent).parts)]
        for name in import_module(package).__all__
        if (path.parent / f"{name}.py").exists()
    ]
    assert hidden == []
