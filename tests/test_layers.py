import ast
from pathlib import Path

import pytest

import thunderlab

LAYERS = [
    "util",
    "ir",
    "ops",
    "capture",
    "passes",
    "autodiff",
    "transforms",
    "executors",
    "runtime",
    "recording",
    "report",
    "jupyter",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "thunderlab" and layer in LAYERS:
                    yield layer


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_upward(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    paths = list((Path(thunderlab.__file__).parent / layer).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_layers(path)) <= allowed, path
