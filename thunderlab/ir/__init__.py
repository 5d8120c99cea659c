"""Values, nodes and traces; printing, validation and the rewrite driver."""

from thunderlab.ir.building import Builder, emit
from thunderlab.ir.nodes import FREE, CheckFailed, Kernel, Kind, Node, Operator
from thunderlab.ir.origins import Origin, SourceLine, merge_origins
from thunderlab.ir.printing import Listing, Names, as_comment
from thunderlab.ir.rewriting import Rewriter, Rule, live_nodes, rewired, rewrite
from thunderlab.ir.trace import Decision, Edit, Trace
from thunderlab.ir.validation import CAPTURED, InvalidTrace, validate
from thunderlab.ir.values import (
    ARITHMETIC,
    Dim,
    Scalar,
    Shape,
    TensorType,
    Value,
    dense_strides,
    map_values,
    values_in,
)

__all__ = [
    "ARITHMETIC",
    "CAPTURED",
    "FREE",
    "Builder",
    "CheckFailed",
    "Decision",
    "Dim",
    "Edit",
    "InvalidTrace",
    "Kernel",
    "Kind",
    "Listing",
    "Names",
    "Node",
    "Operator",
    "Origin",
    "Rewriter",
    "Rule",
    "Scalar",
    "Shape",
    "SourceLine",
    "TensorType",
    "Trace",
    "Value",
    "as_comment",
    "dense_strides",
    "emit",
    "live_nodes",
    "map_values",
    "merge_origins",
    "rewired",
    "rewrite",
    "validate",
    "values_in",
]
