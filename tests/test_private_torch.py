"""Every private name of torch that thunderlab relies on is listed, and resolves."""

import ast
import functools
import importlib
import pkgutil
import re
import types
from pathlib import Path

import pytest
import torch

import thunderlab
from tests.support import IS_TORCH_2_10
from thunderlab import _torch
from thunderlab.capture.rules import foreach_rules, tensor_attributes, torch_calls
from thunderlab.capture.tracing import opaque_operators, operator_call, operator_recording, schemas
from thunderlab.capture.vm import rule_tables
from thunderlab.distributed import native_collectives
from thunderlab.distributed.capture import collective_rules, functional_collectives
from thunderlab.distributed.dtensor import rules  # noqa: F401
from thunderlab.integrations import wrapt_rules
from thunderlab.jupyter.cell import values
from thunderlab.ops.definition import SPELLINGS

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


# Names that are matched as strings: were one to go, its rule would silently stop applying.

NOT_IN_THIS_TORCH = {
    ("torch.autograd.function", "Function.apply")  # It is C code now, which `vm/calls.py` catches.
    if torch.__version__ >= (2, 14)
    else ("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator_impl")
}
if IS_TORCH_2_10:
    NOT_IN_THIS_TORCH |= {
        ("torch.distributed.fsdp._fully_shard._fsdp_common", "_dynamo_disable.<locals>.wrapper"),
        "const_data_ptr",
        "_wrap_tensor_autograd",
    }
RULES = [key for key in rule_tables.PYTHON_FUNCTIONS if key[0].partition(".")[0] == "torch"]
C10D = torch.ops.c10d, torch.ops._c10d_functional
# Each table of names, and the objects of which one must have each name.
NAME_TABLES = {
    "tensor methods": (
        {*torch_calls._NEED_MEMORY, *torch_calls._ABOUT_THE_OBJECT, *torch_calls._FROM_DATA},
        (torch.Tensor, torch, _torch.C),
    ),
    "tensor attributes": (
        {*tensor_attributes._HISTORY, *tensor_attributes._HOOKS, *tensor_attributes._GRADIENT},
        (torch.Tensor,),
    ),
    "foreach": ({f"_foreach_{name}_" for name in foreach_rules._FORMS.keys() - {"norm"}}, (torch,)),
    "aten": (
        {
            *operator_call._TAKE_SYMBOLIC_SCALARS,
            *operator_recording._PRIVATE_MEMORY,
            *operator_recording._COPY_IF_THEY_MUST,
            *opaque_operators.DEPEND_ON_LAYOUT,
            *opaque_operators._KEEP_THE_SHAPE,
            *opaque_operators._VIEW_LAYOUTS,
            *schemas._KEPT_WHOLE,
        },
        (torch.ops.aten,),
    ),
    "c10d": (
        {
            *(name for names in native_collectives._FAMILIES.values() for name in names),
            *functional_collectives._PLANS,
            *functional_collectives._WAITS,
        },
        C10D,
    ),
}


def source_of(module):
    path = Path(torch.__file__).parents[1].joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


@functools.cache
def functions_in(module):
    """By the qualified names of their code, which is what capture looks a rule up by."""
    found, codes = {"*"}, [compile(source_of(module), module, "exec")]
    for code in codes:
        found.add(code.co_qualname)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return found


def test_each_function_that_has_a_rule_exists():
    expected = [key for key in RULES if key not in NOT_IN_THIS_TORCH]
    assert len(expected) > 40
    assert [(module, name) for module, name in expected if name not in functions_in(module)] == []


@pytest.mark.parametrize("table", NAME_TABLES)
def test_each_name_in_a_table_resolves(table):
    names, owners = NAME_TABLES[table]
    assert (names := names - NOT_IN_THIS_TORCH)
    assert [name for name in names if not any(hasattr(each, name) for each in owners)] == []


def test_each_spelled_overload_resolves():
    assert SPELLINGS
    for overload in SPELLINGS:
        assert str(pkgutil.resolve_name(f"torch:ops.{overload}")) == overload


def test_each_collective_has_a_method_under_one_of_its_names():
    methods = collective_rules._METHODS
    found = {methods[name] for name in methods if hasattr(torch.distributed.ProcessGroup, name)}
    assert found == set(methods.values())


def test_each_module_and_namespace_that_is_matched_by_name_exists():
    prefixes = [each.rstrip(".") for each in values._ARITHMETIC if each.startswith("torch.")]
    for module in (*prefixes, *rule_tables.TENSOR_SUBCLASSES):
        assert importlib.import_module(module).__name__ == module
    registered = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
    assert registered >= rule_tables.OPERATOR_NAMESPACES.keys()


def test_torch_assigns_each_instance_attribute():
    for module, names in _torch.INSTANCE_ATTRIBUTES.items():
        for name in names.split():
            assigned = rf'\.{name}\b(: .+)? = |__setattr__\("{name}"'
            assert re.search(assigned, source_of(module)), f"{module} no longer sets {name}"


def matched_strings(tree):
    """The strings that are compared, listed or looked up, rather than joined into a longer name."""
    for node in ast.walk(tree):
        is_lookup = isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
        if is_lookup or isinstance(node, ast.Compare | ast.Set | ast.Tuple | ast.MatchValue):
            children = ast.iter_child_nodes(node)
            yield from (each.value for each in children if isinstance(each, ast.Constant))


def test_no_private_name_is_matched_as_a_string_unchecked():
    known = {"_collections", "_lru_cache_wrapper", "_no_init_or_replace_init", "_tuplegetter"}
    known.add("_getframe")
    known.add("_original")  # Those are the standard library's, and this is ours.
    known.update(wrapt_rules._FIELDS, ["_FunctionWrapperBase", "_self_owner"])  # See its tests.
    known.update(collective_rules._METHODS, *(names for names, _ in NAME_TABLES.values()))
    for table in (*TABLES, _torch.CUDA_ONLY, _torch.INSTANCE_ATTRIBUTES):
        known.update(path.rpartition(".")[2] for path in _torch.paths(table))
    matched = {}
    for path in set(PACKAGE.rglob("*.py")) - EXEMPT:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        matched |= {each: path.name for each in matched_strings(tree) if isinstance(each, str)}
        for node in ast.walk(tree):  # Our own names need no check.
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                known.add(node.attr)
    private = {name for name in matched if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert {name: matched[name] for name in private - known} == {}
