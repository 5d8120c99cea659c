"""The shape of the tree that docs/architecture.md describes."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import thunderlab

PACKAGE = Path(thunderlab.__file__).parent
CORE = [
    "_torch",
    "util",
    "ir",
    "ops",
    "capture",
    "passes",
    "autodiff",
    "transforms",
    "executors",
    "runtime",
]
PLUG_INS = ["distributed", "integrations"]
LAYERS = [*CORE, *PLUG_INS, "recording", "report", "extend", "jupyter", "cli", "__main__"]
MAX_FILES = 20


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


FILES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports(node, with_types):
    """Those inside functions too. Imports for annotations alone never run."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test) and not with_types:
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            name = prefix + alias.name
            if (found := name if name in FILES else prefix[:-1]) in FILES:
                yield found
    for child in ast.iter_child_nodes(node):
        yield from imports(child, with_types)


TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}


def layer_of(name):
    return f"{name}.".split(".")[1]


def test_every_part_has_a_layer():
    assert {*map(layer_of, FILES)} == {"", *LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones_so_the_core_no_plug_in(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    for name in (each for each in FILES if layer_of(each) == layer):
        assert {layer_of(each) for each in imports(TREES[name], True)} <= allowed, name


def test_there_is_no_import_circle_outside_ops():
    """Operators are defined by one another."""
    graph = {
        name: {each for each in imports(tree, False) if {*map(layer_of, (name, each))} != {"ops"}}
        for name, tree in TREES.items()
    }
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(FILES)


def test_no_folder_but_ops_is_crowded():
    counts = Counter(path.parent for path in FILES.values() if path.name != "__init__.py")
    assert [folder.name for folder, count in counts.items() if count > MAX_FILES] == ["ops"]
