"""First-run validation: a new kernel has to agree with torch, or the next executor takes over.

Compilers have bugs, and they meet devices and versions that our tests never met.
"""

from __future__ import annotations

import functools
import textwrap
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.executors.base import Context, Executor
from thunderlab.executors.kernel.comparison import Mismatch, RegionCheck
from thunderlab.executors.kernel.reference import Run, Tensors, in_torch
from thunderlab.ir import Kernel, Trace, concrete
from thunderlab.util import phases
from thunderlab.util.dependencies import forbid_storing
from thunderlab.util.interrupts import pass_on_interrupt
from thunderlab.util.locks import reentrant_lock
from thunderlab.util.trampoline import Trampoline

# Inputs that give only zeros prove little, so this many calls are compared in the hope of others.
_MAX_TRIALS = 8
# Elements. Comparing a whole result takes several times its memory, which eager would not need.
_MAX_COMPARED_WHOLE = 1 << 22


def summary(error: BaseException) -> str:
    """The cause in one line, without the program or the C++ stack that a compiler adds."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    cause = message.partition("Exception raised from")[0]
    return f"{type(error).__name__}: {textwrap.shorten(cause, 500, placeholder=' ...')}"


def _largest_value(region: Trace) -> int:
    return max(concrete(value.numel) for node in region.nodes for value in node.outputs)


class Trial(NamedTuple):
    """A comparison that passed. `results` is None if it was made on copies of the inputs."""

    results: Sequence[Any] | None
    is_conclusive: bool


class Candidate:
    """An executor's code for a region, until it is `approved` or has a `fault`.

    Equal regions share it, and so its verdict.
    """

    may_fail_later = False  # It compiles anew for other sizes, or is the user's own code.
    samples_when_large = False  # Its region holds only primitives, of which parts can be computed.
    c_arguments: tuple[Any, ...] | None = None  # For a script that calls its C by itself.

    def __init__(self, region: Trace) -> None:
        self.region = region
        self.sources: dict[str, str] = {}
        self.approved: Run | None = None
        self.fault: str | None = None
        self._prepared: Run | None = None
        self._trials = 0
        self._lock = reentrant_lock()

    def __getstate__(self) -> dict[str, Any]:
        """Another process reaches its own verdict, or recalls one."""
        return vars(self) | {"approved": None, "fault": None, "_prepared": None, "_trials": 0}

    @functools.cached_property
    def reference(self) -> Run:
        return in_torch(self.region)

    def prepare(self, inputs: Tensors) -> Run:
        """Finish building, now that there are tensors to compile or tune for."""
        raise NotImplementedError

    def trial(self, run: Run, inputs: Tensors) -> Trial:
        """Raises `Mismatch`."""
        check = RegionCheck(self.region, inputs)
        if self.samples_when_large and _largest_value(self.region) > _MAX_COMPARED_WHOLE:
            check.in_samples(results := run(*inputs))
        else:
            expected, results = self.reference(*inputs), run(*inputs)
            check.in_full(results, expected)
        return Trial(results, check.is_conclusive)

    def recall(self) -> None:
        """Take over a verdict that was reached elsewhere."""

    def approve(self, run: Run, *, is_conclusive: bool) -> None:
        self.approved = run

    def reject(self, fault: str, *, is_wrong: bool) -> bool:
        """Returns whether the fault is new. `is_wrong` means a wrong result, not an exception."""
        self.fault, self.approved = fault, None
        return True

    def describe_failure(self, error: Exception) -> str:
        when = "to build or launch" if self.approved is None else "at other sizes"
        return f"it failed {when} ({summary(error)})"

    def warn(self, kernel: Kernel) -> None:
        message = f"thunderlab dropped {kernel.name}: {kernel.fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    def validate(self, inputs: Tensors) -> tuple[Run | None, bool]:
        """What serves this call, if the verdict does not say, and whether a new fault was found.

        What torch itself raises on these inputs is passed on, and decides nothing.
        """
        with self._lock, torch.no_grad(), _torch.DisableAutocast():
            self.recall()
            if self.approved is not None or self.fault is not None:
                return None, False
            try:
                run = self._prepared = self._prepared or self.prepare(inputs)
                results, is_conclusive = self.trial(run, inputs)
            except Mismatch as mismatch:
                return None, self.reject(str(mismatch), is_wrong=True)
            except torch.OutOfMemoryError:
                fault = "there was no memory to compare its first result with torch's"
                return None, self.reject(fault, is_wrong=False)
            except Exception as error:
                pass_on_interrupt(error)
                results = self.reference(*inputs)
                return lambda *_: results, self.reject(self.describe_failure(error), is_wrong=False)
            self._trials += 1
            if is_conclusive or self._trials >= _MAX_TRIALS:
                self.approve(run, is_conclusive=is_conclusive)
            return run if results is None else lambda *_: results, False


class Specialized(Candidate):
    """Stands for several candidates, of which each call selects one. Each has its own first run."""

    def select(self, *inputs: Any) -> Hashable:
        """A key for `specialization`. Every call asks, so it has to be quick."""
        raise NotImplementedError

    def specialization(self, key: Any) -> Candidate | None:
        """None where torch has to run the region. By default, the key is the candidate."""
        specialization: Candidate | None = key
        return specialization

    def dispatcher(self, runs: Mapping[Hashable, Run]) -> Run:
        select = self.select
        return lambda *inputs: runs[select(*inputs)](*inputs)


def validated(candidate: Candidate, kernel: Kernel, following: Sequence[Executor] = ()) -> Run:
    """What `kernel` has to call to run `candidate`. On a fault, `following` take its region."""
    candidate.recall()
    if candidate.fault is not None:  # A view may make anew a kernel that has been dropped.
        kernel.fault = candidate.fault
        forbid_storing()  # A fault may quote the user's data.
    runs = _Runs(candidate, kernel, following)
    run: Any = candidate.dispatcher(runs) if isinstance(candidate, Specialized) else runs[None]
    if isinstance(run, functools.partial):  # The verdict is yet to come.
        run = runs.entry = Trampoline(run)
    if candidate.c_arguments is not None:
        run.c_arguments = candidate.c_arguments
    return run  # type: ignore[no-any-return]


class _Runs(dict[Hashable, Run]):
    """One kernel's function for each specialization, replaced as verdicts are reached."""

    def __init__(self, candidate: Candidate, kernel: Kernel, following: Sequence[Executor]) -> None:
        self._candidate, self._kernel, self._following = candidate, kernel, following
        self.entry: Trampoline | None = None  # what the program calls, if that is `self[None]`

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the functions, which follow from the verdicts."""
        return _Runs, (self._candidate, self._kernel, self._following), {"entry": self.entry}

    @phases.compiling()
    def __missing__(self, key: Hashable) -> Run:
        whole = self._candidate
        specialization = whole.specialization(key) if isinstance(whole, Specialized) else whole
        if specialization is None:
            self[key] = whole.reference
        else:
            specialization.recall()
            self[key] = functools.partial(self._first_run, key, specialization)
            if specialization.approved is not None:
                self._settle(key, specialization)
        return self[key]

    def _first_run(
        self, key: Hashable, specialization: Candidate, *inputs: torch.Tensor
    ) -> Tensors:
        is_new = specialization.approved is None and specialization.fault is None
        # Comparing waits for the device, which the user's own graph capture forbids.
        if is_new and self._is_on_cuda() and torch.cuda.is_current_stream_capturing():
            return specialization.reference(*inputs)
        with phases.compiling():
            run, is_new_fault = specialization.validate(inputs)
            if is_new_fault:
                self.clear()  # Other specializations may be the same code.
            self._settle(key, specialization)
        if is_new_fault:
            specialization.warn(self._kernel)
        return (run or self[key])(*inputs)

    def _is_on_cuda(self) -> bool:
        region = self._kernel.region
        types = (value.type for value in (*region.inputs, *region.outputs) if value is not None)
        return any(each is not None and each.device.type == "cuda" for each in types)

    def _settle(self, key: Hashable, specialization: Candidate) -> None:
        if specialization.fault is not None:
            self[key] = self._replacement(specialization)
        elif specialization.approved is not None:
            watched: Callable[..., Any] = functools.partial(self._watched_run, key, specialization)
            self[key] = watched if specialization.may_fail_later else specialization.approved
        if self.entry is not None:
            self.entry.to(self[key])

    def _watched_run(
        self, key: Hashable, specialization: Candidate, *inputs: torch.Tensor
    ) -> Tensors:
        if (run := specialization.approved) is None:
            return self._first_run(key, specialization, *inputs)
        try:
            return run(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            results = specialization.reference(
                *inputs
            )  # If torch raises too, the inputs are at fault.
            is_new_fault = specialization.reject(
                specialization.describe_failure(error), is_wrong=False
            )
        self._settle(key, specialization)
        if is_new_fault:
            specialization.warn(self._kernel)
        return results

    @phases.compiling()
    def _replacement(self, specialization: Candidate) -> Run:
        trace = self._kernel.region
        for position, executor in enumerate(self._following):
            trace = executor.claim(trace, Context(following=(*self._following[position + 1 :],)))
        successors = dict.fromkeys(n.op.executor for n in trace.nodes if isinstance(n.op, Kernel))
        self._kernel.fault = (
            f"{specialization.fault}; {' and '.join(successors) or 'torch'} runs it"
        )
        return in_torch(trace) if successors else specialization.reference
