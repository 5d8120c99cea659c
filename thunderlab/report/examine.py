"""`examine`: how much of a function thunderlab captures and fuses, and what stands in the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thunderlab.autodiff.traced_backward import traced_backward
from thunderlab.distributed.collectives import Collective
from thunderlab.executors.registry import resolve
from thunderlab.ir import Node, as_comment, short_file_name
from thunderlab.ir.redaction import Redactor
from thunderlab.ops.state import CUSTOM_GRADIENT
from thunderlab.report.document.coverage import coverage
from thunderlab.report.document.wording import counted
from thunderlab.runtime.cache_entry import Event
from thunderlab.runtime.compiled import Options, compiled_function, family
from thunderlab.runtime.wrappers import wrap

_FATES = {
    "fused": "in fused kernels",
    "library": "in our matmul, attention and convolution kernels",
    "torch": "run by torch",
    "opaque": "opaque, run by torch",
    "free": "free: views, or optimised away",
}


@dataclass(frozen=True)
class Stop:
    """A graph break or a fallback."""

    reason: str
    advice: str
    file: str | None
    line: int | None
    source: str


@dataclass(frozen=True)
class Examination:
    """Counts of the captured forward operations.

    `operations` maps each distinct operator to how often it met each fate: "fused", "library",
    "torch", "opaque" or "free". `fused_share` is the share of the pointwise, norm and reduction
    operations that run in fused kernels, or None if there are none. `notes` counts the collectives,
    and says why the backward of an `autograd.Function` runs as Python.
    """

    name: str
    operations: dict[str, dict[str, int]]
    fused_share: float | None
    stops: tuple[Stop, ...]
    notes: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        return sum(sum(fates.values()) for fates in self.operations.values())

    @property
    def shares(self) -> dict[str, float]:
        """The share of all operations that met each fate."""
        return {fate: sum(self._meeting(fate).values()) / (self.total or 1) for fate in _FATES}

    def _meeting(self, fate: str) -> Counter[str]:
        return Counter({op: fates[fate] for op, fates in self.operations.items() if fate in fates})

    def __str__(self) -> str:
        whole = "captured in part" if self.stops else "captured whole"
        if self.stops and not self.total:
            whole = "not captured"
        count = f"{counted(self.total, 'operation')}, {len(self.operations)} distinct"
        lines = [f"{self.name}: {whole}; {count}"]
        for fate, share in self.shares.items():
            if share:
                names = ", ".join(f"{op} {n}" for op, n in self._meeting(fate).most_common())
                lines.append(f"  {share:4.0%} {_FATES[fate]}: {names}")
        if self.fused_share is not None:
            lines.append(
                f"{self.fused_share:.0%} of the pointwise, norm and reduction operations are fused."
            )
        lines += self.notes
        for stop in self.stops:
            place = f" at {short_file_name(stop.file)}:{stop.line}" if stop.file else ""
            lines.append(f"Not traced{place}: {Redactor([stop.source]).prose(stop.reason)}")
            lines += [f"    {text}" for text in (stop.source, stop.advice) if text]
        return "\n".join(map(as_comment, lines))

    def __repr__(self) -> str:
        # Short, as a notebook shows it below what `examine` has just printed.
        counts = f"{counted(self.total, 'operation')}, {counted(len(self.stops), 'stop')}"
        return f"<examination of {self.name}: {counts}>"


def _stop(event: Event) -> Stop:
    if event.line is None:
        return Stop(event.message, event.advice, None, None, "")
    return Stop(event.message, event.advice, event.line.filename, event.line.line, event.line.text)


def _notes(nodes: Sequence[Node]) -> Iterator[str]:
    kinds = Counter(node.op.family for node in nodes if isinstance(node.op, Collective))
    if kinds:
        names = ", ".join(f"{kind} {count}" for kind, count in kinds.most_common())
        yield f"The forward pass starts {counted(kinds.total(), 'collective')}: {names}."
    for node in nodes:
        if node.op is CUSTOM_GRADIENT and traced_backward(node) is None:
            reason = node.kwargs.get("as_python", "it does work that no gradient needs")
            line = node.origins[0].line if node.origins else None
            place = f" at {line.place}" if line else ""
            yield f"The backward of the function applied{place} runs as Python: {reason}."


def examine(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Examination:
    """Call `fn` once under `jit`, and print and return what was captured and fused."""
    if not callable(fn):
        raise TypeError(f"examine takes a function or a module, not a {type(fn).__name__}")
    try:
        fast, function = fn, compiled_function(fn)
    except TypeError:
        fast = wrap(fn, Options(resolve(None)))
        function = compiled_function(fast)
    fast(*args, **kwargs)
    members = family(function)
    operations: dict[str, Counter[str]] = {}
    fusible = fused = 0
    nodes: list[Node] = []
    for member in members:
        for cache_entry in filter(
            None, [member.last] if member is function else member.cache_entries
        ):
            nodes += cache_entry.program.forward_stages[0].nodes
            found = coverage(cache_entry.program.forward_stages)
            fusible, fused = fusible + found.fusible, fused + found.fusible_fused
            for node, fate in found.fates.items():
                operations.setdefault(node.op.name, Counter())[fate] += 1
    stops = (_stop(e) for member in members for e in member.events if e.kind != "recompile")
    examination = Examination(
        function.name,
        {name: dict(fates) for name, fates in sorted(operations.items())},
        fused / fusible if fusible else None,
        tuple(dict.fromkeys(stops)),
        tuple(dict.fromkeys(_notes(nodes))),
    )
    print(examination)
    return examination
