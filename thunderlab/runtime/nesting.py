"""What becomes of a compiled function's options when another is put around it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from thunderlab.capture.fallback import GraphBreak
from thunderlab.capture.vm.rule_tables import instead_of

if TYPE_CHECKING:
    from thunderlab.capture.session import Capture
    from thunderlab.runtime.compiled import CompiledFunction, Options


def combined(inner: Options, outer: Options) -> Options:
    """For `jit(jit(f))`, which is one compiled function."""
    added = (each for each in outer.transforms if each not in inner.transforms)
    return replace(
        outer,
        transforms=(*inner.transforms, *added),
        fallback=inner.fallback and outer.fallback,
        check=inner.check or outer.check,
    )


def before_inlining(function: Any, compiled: CompiledFunction) -> None:
    """Capture interprets this, and so guards the options that it reads."""
    options = compiled.options
    if options.transforms or options.check:
        _keep_apart(function, compiled.name)
    if not options.fallback:
        _keep_whole()


def _keep_whole() -> None:
    pass


@instead_of(__name__, "_keep_whole")
def _forbid_breaks_inside(capture: Capture, _: Any) -> None:
    """A break inside a strict function then makes its call native, and that raises."""
    capture.stack.frames[-2].must_stay_whole = True


def _keep_apart(function: Any, name: str) -> None:
    pass


@instead_of(__name__, "_keep_apart")
def _end_capture(capture: Capture, _: Any, function: Any, name: str) -> None:
    """A transform rewrites a whole trace, so the function that asks for it needs its own."""
    if function is not capture.function:  # Or else it calls itself.
        reason = f"`{name}` is compiled by itself, with its own transforms or check"
        advice = "To fuse across the call, give those options to the outer function only."
        raise GraphBreak(reason, advice, kind="wrapper")
