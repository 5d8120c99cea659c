"""A JIT compiler for PyTorch that you can see into."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from thunderlab import extend
from thunderlab.distributed import plugin as _distributed  # noqa: F401
from thunderlab.distributed.passes import plugin as _distributed_passes  # noqa: F401
from thunderlab.executors.registry import resolve as _resolve
from thunderlab.integrations import dynamo as _dynamo  # noqa: F401
from thunderlab.integrations import einops_rules as _einops_rules  # noqa: F401
from thunderlab.integrations import generation as _generation  # noqa: F401
from thunderlab.integrations import lightning as _lightning  # noqa: F401
from thunderlab.integrations import methods as _methods  # noqa: F401
from thunderlab.integrations import optimizers as _optimizers  # noqa: F401
from thunderlab.integrations import sequence_rules as _sequence_rules  # noqa: F401
from thunderlab.integrations import triton_kernels as _triton_kernels  # noqa: F401
from thunderlab.integrations import wrapt_rules as _wrapt_rules  # noqa: F401
from thunderlab.runtime.compiled import CompiledFunction as _CompiledFunction
from thunderlab.runtime.compiled import Options as _Options
from thunderlab.runtime.compiled import compiled_function as _compiled_function
from thunderlab.runtime.compiled import family as _family
from thunderlab.runtime.grad import GradientFunction as _GradientFunction
from thunderlab.runtime.wrappers import wrap as _wrap
from thunderlab.transforms.registry import resolve_transforms as _resolve_transforms

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from thunderlab.capture import Prologue
    from thunderlab.ir import Trace
    from thunderlab.recording.recorder import Call
    from thunderlab.report.examine import Examination
    from thunderlab.report.explorer import Explorer
    from thunderlab.report.run.comparison import ComparisonView
    from thunderlab.report.views import Location, ReportView, SavedReport
    from thunderlab.runtime.cache_entry import CacheEntry

__all__ = [
    "cache_hits",
    "cache_misses",
    "compare",
    "examine",
    "explore",
    "extend",
    "grad",
    "jit",
    "last_backward_traces",
    "last_prologue_traces",
    "last_traces",
    "load",
    "record",
    "save_script",
    "set_executors",
    "set_transforms",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


_NOT_GIVEN: Any = object()


@overload
def jit(
    fn_or_module: _Function,
    executors: Iterable[str] | None = ...,
    transforms: Iterable[str | Callable[[Trace], Trace]] = ...,
    fallback: bool = ...,
    check: bool = ...,
    dynamic: bool | None = ...,
) -> _Function: ...


@overload
def jit(
    *,
    executors: Iterable[str] | None = ...,
    transforms: Iterable[str | Callable[[Trace], Trace]] = ...,
    fallback: bool = ...,
    check: bool = ...,
    dynamic: bool | None = ...,
) -> Callable[[_Function], _Function]: ...


def jit(
    fn_or_module: Any = _NOT_GIVEN,
    executors: Iterable[str] | None = None,
    transforms: Iterable[str | Callable[[Trace], Trace]] = (),
    fallback: bool = True,
    check: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Compile a function or module when it is first called. The result is used like the original.

    `executors` names the back ends in order of preference; `torch` takes what they leave.
    `transforms`, by name or as functions, are applied to the trace before its gradients are taken.
    With `fallback=False`, a call that cannot be captured whole raises instead of running natively.
    With `check=True`, a new compilation whose results differ from eager's raises.
    A size or number becomes a symbol once it has changed; with `dynamic=True` those of the
    arguments are symbols from the start, and with `dynamic=False` none ever is.
    Given only options, it returns a decorator: `@jit(dynamic=True)`.
    """
    options = _options(executors, transforms, fallback, check, dynamic)

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"jit takes a function or a module, not a {type(function).__name__}")
        return _wrap(function, options)

    return decorate if fn_or_module is _NOT_GIVEN else decorate(fn_or_module)


def _options(
    executors: Iterable[str] | None,
    transforms: Iterable[str | Callable[[Trace], Trace]],
    fallback: bool,
    check: bool,
    dynamic: bool | None,
) -> _Options:
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"`dynamic` must be True, False or None, not {dynamic!r}")
    if isinstance(executors, Iterable) and not isinstance(executors, str):
        executors = tuple(executors)
    chosen = _resolve(executors)
    named = tuple(name for name in chosen if name in (executors or ()))
    return _Options(chosen, _resolve_transforms(transforms), fallback, check, dynamic, named)


def record(
    *,
    executors: Iterable[str] | None = None,
    transforms: Iterable[str | Callable[[Trace], Trace]] = (),
    fallback: bool = True,
    check: bool = False,
    dynamic: bool | None = None,
    catch_nan: bool = False,
) -> AbstractContextManager[Explorer]:
    """`with record() as view:` compiles a block's module calls and optimizer steps, and records it.

    The options are those of `jit`. With `catch_nan`, each check for NaN waits for the GPU, so that
    the operation can be named as well as the step.
    """
    from thunderlab.report.run.block import RecordedBlock

    _enable_display()
    return RecordedBlock(_options(executors, transforms, fallback, check, dynamic), catch_nan)


def compare(before: ReportView | Location, after: ReportView | Location) -> ComparisonView:
    """Say whether the second run is faster, and what changed. Each is a view or a file's path.

    It prints the answer, except in a notebook, where the result displays itself.
    """
    from thunderlab.report.run.comparison import ComparisonView, compare_reports
    from thunderlab.report.views import exported_report

    result = ComparisonView(compare_reports(exported_report(before), exported_report(after)))
    if not _enable_display():
        print(result)
    return result


def grad(
    fn: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    create_graph: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """A compiled function that returns the gradient of `fn`, whose result is a scalar.

    `argnums` and `has_aux` are as in `torch.func.grad`, and `options` are those of `jit`.
    The gradients are differentiable in turn only with `create_graph`, or inside another `grad`.
    """
    fast = fn if hasattr(fn, "_thunderlab") and not options else jit(fn, **options)
    return _GradientFunction(fast, argnums, has_aux, create_graph)


def _last_cache_entry(fast: Any) -> CacheEntry | None:
    call: Call | None = getattr(fast, "_thunderlab_call", None)  # that of a view of one call
    if call is not None:
        return call.cache_entry
    members = _family(_compiled_function(fast).latest)
    latest = [member.last for member in members if member.last is not None]
    return min(latest, key=lambda each: each.is_idle, default=None)


def last_traces(fast: Any) -> list[Trace]:
    """The stages of the latest call's forward pass, the final one last. Empty before any call."""
    cache_entry = _last_cache_entry(fast)
    return [] if cache_entry is None else list(cache_entry.program.forward_stages)


def last_backward_traces(fast: Any) -> list[Trace]:
    """The stages of the latest call's backward pass. Empty if it has none."""
    cache_entry = _last_cache_entry(fast)
    return [] if cache_entry is None else list(cache_entry.program.backward_stages())


def last_prologue_traces(fast: Any) -> list[Prologue]:
    """The program that checks the latest call's guards and fetches its tensors."""
    cache_entry = _last_cache_entry(fast)
    return [] if cache_entry is None else [cache_entry.prologue]


def cache_hits(fast: Any) -> int:
    """How many calls used an earlier compilation."""
    return sum(each.hits for each in _compiled_function(fast).counted)


def cache_misses(fast: Any) -> int:
    """How many calls did not: they were compiled, or ran natively."""
    return sum(each.misses for each in _compiled_function(fast).counted)


def _switched(fast: Any) -> Explorer | _CompiledFunction:
    """A cell's view switches all the functions of the cell."""
    explorers = sys.modules.get("thunderlab.report.explorer")
    return fast if explorers and isinstance(fast, explorers.Explorer) else _compiled_function(fast)


def set_executors(fast: Any, executors: Iterable[str] | None) -> None:
    """Use these executors from now on, without capturing again."""
    _switched(fast).set_executors(executors)


def set_transforms(fast: Any, transforms: Iterable[str | Callable[[Trace], Trace]]) -> None:
    """Apply these transforms from now on, without capturing again."""
    _switched(fast).set_transforms(transforms)


def examine(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Examination:
    """Call `fn` once, and print and return what is fused, run by torch or not captured, and why."""
    from thunderlab.report import examine

    return examine.examine(fn, *args, **kwargs)


def explore(fast: Any) -> Explorer:
    """The viewer of a compiled function. In a notebook it displays itself."""
    from thunderlab.report import subjects

    _enable_display()
    return subjects.explore(fast)


def save_script(
    fast: Any,
    path: str | os.PathLike[str],
    of: Trace | str | None = None,
    *,
    real_inputs: bool = False,
) -> None:
    """Write a script that runs part of the latest call's compilation, and needs only torch.

    `of` is one of its traces or a kernel's name; by default, the final forward trace.
    With `real_inputs`, the call's tensors, weights included, go in a `.pt` file beside it.
    """
    from thunderlab.report import scripts

    if (cache_entry := _last_cache_entry(fast)) is None:
        raise ValueError("nothing has been compiled yet; call the function first")
    scripts.save_script(cache_entry, path, of, real_inputs)


def load(path: Location | Iterable[Location], *more_paths: Location) -> SavedReport:
    """Open a report that `view.save("name.json")` wrote, or a profile from `torch.profiler`.

    Either may be gzipped. Several files, or a folder of them, are the ranks of one run.
    """
    from thunderlab.report import views

    _enable_display()
    return views.load(path, *more_paths)


def _enable_display() -> bool:
    """Whether this is a notebook."""
    if "IPython" not in sys.modules:
        return False
    from thunderlab.jupyter import enable_display

    return enable_display() is not None


def load_ipython_extension(ipython: Any) -> None:
    """`%load_ext thunderlab` calls this."""
    from thunderlab import jupyter

    jupyter.load_ipython_extension(ipython)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "thunderlab"}]
