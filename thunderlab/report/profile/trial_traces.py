"""Copies of a trace with symbols of their own, on which passes can be tried out.

A pass may add constraints, which would narrow the calls that the user's compilation serves.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from thunderlab.ir import (
    Node,
    ShapeEnv,
    Symbol,
    SymExpr,
    Trace,
    Value,
    guard_equal,
    map_exprs,
    map_values,
    symbols_in,
)
from thunderlab.runtime.pipeline import Program
from thunderlab.runtime.setups import Setup


class _Twins:
    def __init__(self, original: ShapeEnv) -> None:
        own = ShapeEnv()
        self._values: dict[Value, Value] = {}
        self._symbols: dict[Symbol, int] = {}
        for each in original.symbols:
            self._symbols[each] = own.symbol(each.name, each.hint, unbacked=each.unbacked)
            own.symbols[-1].low, own.symbols[-1].high = each.low, each.high
        own.close()
        for constraint in original:
            size = self._sizes(original.simplified(constraint.expr))
            if constraint.relation == ">=":
                own.is_not_negative(size)
            else:
                guard_equal(size, 0)

    def _sizes(self, tree: Any) -> Any:
        def twin(formula: SymExpr) -> int:
            return formula.substituted(self._symbols.__getitem__)

        return map_exprs(twin, tree)

    def _value(self, value: Value) -> Value:
        if value not in self._values:
            self._values[value] = Value(self._sizes(value.type), value.name)
            self._values[value].is_parameter = value.is_parameter
        return self._values[value]

    def _node(self, node: Node) -> Node:
        args, kwargs = map_values(self._value, self._sizes((node.args, node.kwargs)))
        kwargs = {k: self.trace(v) if isinstance(v, Trace) else v for k, v in kwargs.items()}
        outputs = [self._value(output) for output in node.outputs]
        return Node(
            node.op, args, kwargs, outputs, unpacks=node.unpacks, origins=node.origins, id=node.id
        )

    def trace(self, trace: Trace) -> Trace:
        inputs, outputs = map_values(self._value, (trace.inputs, trace.outputs))
        nodes = tuple(map(self._node, trace.nodes))
        return replace(trace, inputs=inputs, nodes=nodes, outputs=outputs)


def twin_trace(trace: Trace) -> Trace:
    """For a stage without kernels. Nodes keep their ids, and symbols their names."""
    symbols = symbols_in(trace.inputs, trace.nodes)
    return _Twins(symbols[0].owner).trace(trace) if symbols else trace


def trial_program(program: Program, setup: Setup) -> Program:
    """The same capture compiled otherwise, only to be replayed."""
    if (captured := twin_trace(program.shared.captured)) is not program.shared.captured:
        program = copy.copy(program)
        program.shared = copy.copy(program.shared)
        # No setup has these steps, so none of the original's later stages is shared.
        program.shared.captured, program.shared.transforms = captured, (twin_trace,)
    return program.with_setup(setup)
