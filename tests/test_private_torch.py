"""Every private name of torch that thunderlab relies on is listed, and resolves."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import thunderlab
from thunderlab import _torch

PACKAGE = Path(thunderlab.__file__).parent
# A script must stand alone, so what is pasted into it names torch itself.
EXEMPT = {PACKAGE / "_torch.py", PACKAGE / "report" / "scripts" / "support.py"}
TABLES = [_torch.ALWAYS, _torch.ON_DEMAND, _torch.MEMBERS]
TABLES += [_torch.CUDA_ONLY] * torch.backends.cuda.is_built()


@pytest.mark.parametrize("table", TABLES, ids=lambda table: next(iter(table)))
def test_each_listed_name_resolves(table):
    for path in _torch.paths(table):
        pkgutil.resolve_name(path)
    assert _torch.paths(table)


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_other_file_names_one_and_each_is_used():
    used, allowed = set(), set(_torch.paths(_torch.MEMBERS))
    for path in set(PACKAGE.rglob("*.py")) - EXEMPT:
        for name in dotted_names(path):
            if re.fullmatch(r"torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]\w*", name):
                assert name in allowed, f"{path} names {name}"
            if match := re.fullmatch(r"(?:thunderlab\.)?_torch\.([a-zA-Z]\w*)", name):
                used.add(match[1])
    assert used - {"PATHS"} == set(_torch.PATHS)
