"""Imports run natively and stay done. The prologue checks that they would give the same again."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.guards.native_calls import call_as_constant
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.rule_tables import calls_of, instead_of

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def _guard_entry(capture: Capture, name: str) -> None:
    """A test may put a mock into `sys.modules`, or None to make the import fail."""
    sources, modules = capture.sources, capture.sources.source(sys.modules)
    if modules is None or name not in modules.written:
        entry = sys.modules.get(name, MISSING)
        ask = (
            f"{sources.constant(sys.modules, 'modules')}.get({name!r}, {sources.constant(MISSING)})"
        )
        capture.guards.is_object(ask, sources.constant(entry), f"sys.modules[{name!r}]", entry)


def _guard_failure(capture: Capture, name: str) -> None:
    _guard_entry(capture, name)
    capture.sources.touch(capture.sources.item(capture.sources.namespace(sys), "path"))


def _imported(capture: Capture, name: str, function: Any, *args: Any) -> Any:
    try:
        module = call_as_constant(capture, function, *args)
    except ImportError:
        _guard_failure(capture, name)
        raise
    _guard_entry(capture, name)
    return module


@calls_of(builtins.__import__)
def import_statement(
    capture: Capture,
    function: Any,
    /,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    if level:  # Of the globals, a relative import reads only the name of their package.
        package = capture.sources.item(globals, "__package__")
        if type(package) is not str or not fromlist:
            raise GraphBreak("the program makes a relative import that names no package")
        name = call_as_constant(capture, importlib.util.resolve_name, "." * level + name, package)
    return _imported(capture, name, function, name, None, None, fromlist)


@instead_of("importlib", "import_module")
def import_module(capture: Capture, function: Any, name: str, package: Any = None) -> Any:
    if not isinstance(name, str) or (name.startswith(".") and not package):
        return call_as_constant(capture, function, name, package)  # It raises.
    full_name = call_as_constant(capture, importlib.util.resolve_name, name, package)
    return _imported(capture, full_name, function, name, package)


@instead_of("importlib.util", "find_spec")
def find_spec(capture: Capture, function: Any, name: str, package: Any = None) -> Any:
    """A package that is installed stays so, but a missing one may be put on the path."""
    spec = None
    try:
        spec = call_as_constant(capture, function, name, package)
    finally:
        if spec is None and isinstance(name, str):
            _guard_failure(capture, name)
    return spec


@instead_of("importlib.metadata", "version", "packages_distributions")
def what_is_installed(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_as_constant(capture, function, *args, **kwargs)
