"""The C of an epilogue. Sizes are run-time arguments, so equal layers share one function."""

from __future__ import annotations

import torch

from thunderlab import ops
from thunderlab.executors.c import expressions
from thunderlab.executors.fusion.loops import Apply, Constant
from thunderlab.executors.gemm.epilogues import Epilogue, operand_dtype, varies_along_rows
from thunderlab.ir import Node, Value

_FUNCTION = """\
void epilogue(char *const *tensors, long width, long channels, long first, long stride, long rows,
              long columns) {{
    for (long start = first; rows > 0; rows--, start += stride) {{
        long row = start / width, column = start % width;
{for_row}
#pragma omp simd
        for (long j = 0; j < columns; j++) {{
{for_element}
        }}
    }}
}}
"""


def write(epilogue: Epilogue) -> str:
    """An `epilogue_function` of epilogue.h. It rounds as the `c` executor's kernels do."""
    tensors = {value: f"tensor{at}" for at, value in enumerate(epilogue.tensors)}
    for_row = [
        f"float *{name} = (float *)tensors[{at}];" for at, name in enumerate(tensors.values())
    ]
    for_element: list[str] = []
    names: dict[Value, str] = {}
    varying: set[Value] = set()

    def define(value: Value, text: str, varies: bool) -> None:
        names[value] = name = f"t{len(names)}"
        lines = for_element if varies else for_row
        lines.append(f"{expressions.VALUE_TYPES[value.dtype]} {name} = {text};")
        varying.update([value] * varies)

    define(epilogue.product, "tensor0[start + j]", True)
    for value, read in epilogue.reads.items():
        element = tensors[read.operand.source] + (read.subscript or "[start + j]")
        define(value, element, varies_along_rows(read))
    for node in epilogue.nodes:
        if node.op is not ops.reshape:
            define(node.output, _applied(node, names), not varying.isdisjoint(node.inputs))
    for at, value in enumerate(epilogue.outputs):
        if at > 0 or names.get(value, "t0") != "t0":  # The sums are there already.
            for_element.append(f"{tensors[value]}[start + j] = {names[value]};")
    text = _FUNCTION.format(for_row=_indented(for_row, 8), for_element=_indented(for_element, 12))
    return expressions.functions_used_by(text) + text


def _applied(node: Node, names: dict[Value, str]) -> str:
    dtypes = [operand_dtype(node)] * len(node.args)
    if node.op is ops.where:
        dtypes[0] = torch.bool
    operands = [
        names[argument] if type(argument) is Value else expressions.literal(argument, dtype)
        for argument, dtype in zip(node.args, dtypes, strict=True)
    ]
    typed = tuple(Constant(dtype, 0) for dtype in dtypes)  # Only their types are read.
    return expressions.applied(Apply(node.output.dtype, node.op.name, typed), operands)


def _indented(lines: list[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)
