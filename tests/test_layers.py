"""The import rules of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/ugg4d"


@pytest.fixture(scope="module")
def imports():
    """(file, module, name) for each name that one ugg4d module imports from another."""
    imported = []
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ugg4d"):
                imported += [(path.relative_to(SOURCE), node.module, alias.name) for alias in node.names]
    return imported


def read_documented_layers():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Packages")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {name: layer for layer, row in enumerate(rows) for name in re.findall(r"\w+", row)}


def test_imports_follow_documented_layers(imports):
    layers = read_documented_layers()
    edges = {(Path(path.parts[0]).stem, f"{module}.{name}".split(".")[1]) for path, module, name in imports}
    package_edges = [(importer, dependency) for importer, dependency in edges if not importer.startswith("__")]
    assert {
        (importer, dependency) for importer, dependency in package_edges if layers[importer] < layers[dependency]
    } == set()


def test_import_graph_is_acyclic(imports):
    files = {path: ".".join(("ugg4d", *path.with_suffix("").parts)) for path, _, _ in imports}
    modules = {path: name.removesuffix(".__init__") for path, name in files.items()}
    graph = TopologicalSorter()
    for path, module, name in imports:
        is_module = any((SOURCE.parent / module.replace(".", "/") / suffix).exists() for suffix in (name, f"{name}.py"))
        graph.add(modules[path], f"{module}.{name}" if is_module else module)
    order = list(graph.static_order())
    assert order.index("ugg4d.scene_data") < order.index("ugg4d.exports") < order.index("ugg4d.scene")


def test_private_names_are_not_imported(imports):
    assert [(path, name) for path, _, name in imports if name.startswith("_")] == []


def test_only_model_package_reads_codec_kind():
    packages = {path.parent.name for path in SOURCE.rglob("*.py") if b"codec.kind" in path.read_bytes()}
    assert packages == {"model"}
