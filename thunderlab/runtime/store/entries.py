"""Runs passes, or loads what they made of the same arguments in an earlier process."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from thunderlab.executors import native
from thunderlab.ir import Builder, Constraint, Origin, guard_equal
from thunderlab.ir.faults import log_fault
from thunderlab.runtime import stages
from thunderlab.runtime.setups import Setup
from thunderlab.runtime.store import environment, pickling
from thunderlab.runtime.store.fingerprint import Fingerprint, Unstorable
from thunderlab.util import dependencies

Result = TypeVar("Result")

MIN_NODES = 50  # The passes over fewer take no longer than finding an entry.
_MAX_BYTES = 64 << 20
# The last two take nothing on the CPU, and no trace with tensors elsewhere is stored.
_EXECUTORS = frozenset(("gemm", "c", "torch", "nvfuser", "triton"))
# Of `SharedStages`: what only the program's own calls and views read or fill.
_NOT_FOR_PASSES = ("_lowered", "patterns_seen", "step_parts")


def can_be_stored(shared: stages.SharedStages, setup: Setup) -> bool:
    """Its fingerprint may still refuse it."""
    return (
        not setup.unfused
        and _EXECUTORS.issuperset(each.name for each in setup.available)
        and os.environ.get("TRITON_INTERPRET", "0") == "0"
        and not any(node.op.communicates for node in shared.captured.nodes)
    )


def _is_worth_storing(shared: stages.SharedStages, setup: Setup) -> bool:
    return (
        os.environ.get("THUNDERLAB_STORE") != "0"
        and os.name == "posix"  # Elsewhere, nothing tells who can write to the cache.
        and len(shared.early[-1].nodes) >= MIN_NODES
        and can_be_stored(shared, setup)
        and environment.source_digest() is not None
    )


def fingerprint_of(shared: stages.SharedStages, setup: Setup, more: Any) -> Fingerprint:
    facts = {name: item for name, item in vars(shared).items() if name not in _NOT_FOR_PASSES}
    names = [value.name for value in shared.captured.inputs]  # A kernel's error may give one.
    executors = setup.executors, [each.name for each in setup.available]
    return Fingerprint((facts, names, executors, stages.PASSES, more))


def stored(
    shared: stages.SharedStages, setup: Setup, more: Any, run_passes: Callable[[], Result]
) -> tuple[Result, bool]:
    """The result, and whether it came from disk. The passes read only the other arguments."""
    given, name = None, ""
    with _recovering("looking for a stored program failed"):
        if _is_worth_storing(shared, setup):
            found = fingerprint_of(shared, setup, more)
            key = native.cache.digest(environment.environment(), found.digest)
            given, name = found, f"programs/{key}"
            return _load(name, given), True
    if given is None:
        return run_passes(), False
    known = set(_constraints(given))
    with dependencies.collecting() as read:
        result = run_passes()
    with _recovering("storing a program failed"):
        if read.may_be_stored and environment.is_source_as_imported():
            added = [each for each in _constraints(given) if each not in known]
            content = pickle.dumps((read.answers, pickling.dumps((result, added), given)))
            if len(content) <= _MAX_BYTES:
                native.cache.write(name, content)
    return result, False


class _Absent(Exception):
    """There is no entry, or none that still holds."""


@contextlib.contextmanager
def _recovering(what: str) -> Iterator[None]:
    """What goes wrong here costs only time. With `BuildError`, a library has left the cache."""
    try:
        yield
    except (_Absent, Unstorable, native.BuildError):
        pass
    except Exception as error:
        log_fault(what, error)


def _constraints(given: Fingerprint) -> list[Constraint]:
    return [constraint for env in given.shape_envs for constraint in env]


def _load(name: str, given: Fingerprint) -> Any:
    if (content := native.cache.read(name)) is None:
        raise _Absent
    answers, pickled = pickle.loads(content)
    if any(function(argument) != answer for (function, argument), answer in answers.items()):
        raise _Absent
    result, constraints = pickling.loads(pickled, given)
    _assume(constraints)
    return result


def _assume(constraints: Sequence[Constraint]) -> None:
    """As the passes did. The hints are the same, so each comes out as it did then."""
    for each in constraints:
        with Builder((Origin((each.line,)),) if each.line else ()):
            if each.relation == ">=":
                each.expr.owner.is_not_negative(each.expr)
            else:
                guard_equal(each.expr, 0)
