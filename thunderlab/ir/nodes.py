"""Operators, and the nodes that apply them."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from thunderlab.ir.origins import Origin
from thunderlab.ir.values import Value, map_values, values_in

if TYPE_CHECKING:
    from thunderlab.ir.trace import Trace


class Kind(enum.Enum):
    """An operator's family. The first five are the primitives that kernels are made of."""

    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    VIEW = "view"  # when torch runs it, the result may share memory with its first argument
    MOVEMENT = "movement"  # copies elements: cat, pad, gather
    FACTORY = "factory"
    COMPOSITE = "composite"  # decomposes into primitives
    LIBRARY = "library"  # known, but left to a tuned library: matmul, convolution, attention
    OPAQUE = "opaque"  # unknown: torch runs it and autograd differentiates it
    CHECK = "check"  # raises CheckFailed unless a tensor holds what Python read at capture
    WRITE = "write"
    KERNEL = "kernel"
    FREE = "free"


class CheckFailed(Exception):
    """A tensor does not hold the value that the trace was specialised on. Nothing has changed."""

    def __init__(self, label: str, expected: object, found: object) -> None:
        super().__init__(f"{label}: expected {expected!r}, found {found!r}")
        self.label, self.expected, self.found = label, expected, found


class Operator:
    """What a node does. `run` takes the node's arguments, with tensors for values.

    An `effect` is never dropped, merged, recomputed or moved past another effect; drawing random
    numbers is one. An operator that `may_raise` on bad data stays even if its result is unused.
    One that `communicates` starts or awaits an exchange with other processes.
    """

    communicates = False
    is_reversible = False  # A write that leaves no trace if the call then fails.

    def __init__(
        self,
        name: str,
        kind: Kind,
        run: Callable[..., Any],
        *,
        effect: bool = False,
        random: bool = False,
        may_raise: bool = False,
    ) -> None:
        self.name = name
        self.kind = kind
        self.run = run
        self.random = random
        self.effect = effect or random or kind in (Kind.CHECK, Kind.WRITE, Kind.FREE)
        self.may_raise = may_raise

    def __repr__(self) -> str:
        return f"<{self.kind.value} {self.name}>"


class Kernel(Operator):
    """What an executor made of a region. It takes the region's inputs and returns its outputs.

    `sources` maps a language ("c", "triton", "ptx", ...) to generated text. `fault` says why the
    kernel was dropped at its first run, if it was.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        *,
        executor: str,
        region: Trace,
        sources: dict[str, str] | None = None,
    ) -> None:
        inner = [node.op for node in region.nodes]
        super().__init__(
            name,
            Kind.KERNEL,
            run,
            effect=any(op.effect for op in inner),
            random=any(op.random for op in inner),
            may_raise=any(op.may_raise for op in inner),
        )
        self.executor = executor
        self.region = region
        self.sources = {} if sources is None else sources
        self.fault: str | None = None


def _freed_by_the_printer(*values: object) -> None:
    raise AssertionError("a free node prints as `del` and is never called")


FREE = Operator("free", Kind.FREE, _freed_by_the_printer)

new_node_id = itertools.count(1).__next__


class Node:
    """One application of an operator. Never changed once made.

    `id` is unique in the process, and survives a pass that only rewires the node's arguments.
    `run` returns a sequence if `unpacks`, else the single output (or nothing, without outputs).
    """

    __slots__ = ("args", "id", "inputs", "kwargs", "op", "origins", "outputs", "unpacks")

    def __init__(
        self,
        op: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outputs: Sequence[Value],
        *,
        unpacks: bool = False,
        origins: tuple[Origin, ...] = (),
        id: int | None = None,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.inputs = tuple(values_in((args, kwargs) if kwargs else args))
        self.outputs = tuple(outputs)
        self.unpacks = unpacks
        self.origins = origins
        self.id = new_node_id() if id is None else id
        for output in self.outputs:
            output.producer = self

    def reading(self, inputs: tuple[Value, ...], outputs: list[Value] | None = None) -> Node:
        """A copy with the same id that reads `inputs`, and gives `outputs` or new values.

        Every pass copies most nodes, so this does not search the arguments again.
        """
        copy, args = Node.__new__(Node), self.args
        if len(args) >= len(inputs) and all(map(operator.is_, args, self.inputs)):
            copy.args, copy.kwargs = inputs + args[len(inputs) :], self.kwargs
        else:
            given = iter(inputs)
            copy.args, copy.kwargs = map_values(lambda _: next(given), (args, self.kwargs))
        if outputs is None:
            outputs = []
            for output in self.outputs:
                outputs.append(Value(output.type, output.name))
        for output in outputs:
            output.producer = copy
        copy.op, copy.inputs, copy.outputs = self.op, inputs, tuple(outputs)
        copy.unpacks, copy.origins, copy.id = self.unpacks, self.origins, self.id
        return copy

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def result(self) -> Any:
        """The outputs in the form that calling the operator gives them."""
        if self.unpacks:
            return self.outputs
        return self.outputs[0] if self.outputs else None

    def __repr__(self) -> str:
        return f"<node {self.id}: {self.op.name}>"
