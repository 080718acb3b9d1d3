"""Rules for the whole source that ruff, mypy and import-linter cannot check."""

import ast
import collections
import graphlib

from helpers import ROOT


def parsed_modules():
    """Returns the syntax tree of every module in jaxckpt, by the module's name."""
    modules = {}
    for file in (ROOT / "jaxckpt").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        modules[name] = ast.parse(file.read_text(encoding="utf-8"))
    return modules


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, tree in parsed_modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_no_import_cycle_goes_through_a_packages_init():
    """import-linter finds cycles between siblings, but not between a package and its modules."""
    modules, graph = parsed_modules(), graphlib.TopologicalSorter()
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                graph.add(module, *(alias.name for alias in node.names))
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph.add(module, *(name if name in modules else node.module for name in names))
    graph.prepare()
