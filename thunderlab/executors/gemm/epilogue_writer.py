"""The C of an epilogue. Sizes are run-time arguments, so equal layers share one function."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from thunderlab import ops
from thunderlab.executors.c import expressions
from thunderlab.executors.fusion.loops import Apply, Constant
from thunderlab.executors.gemm.epilogues import Epilogue, Varies, operand_dtype, variation_of
from thunderlab.ir import Node, Value

_COLUMNS = 512  # at a time, so that what is computed for each fits on the stack
_FUNCTION = """\
void epilogue(char *const *tensors, long width, long channels, long first, long stride, long rows,
              long columns) {{
    const long down = stride / width, across = stride % width;
{for_block}
    for (long left = 0; left < columns; left += {step}) {{
        long count = columns - left < {step} ? columns - left : {step};
        long start = first + left, row = start / width, column = start % width;
{for_column}
        for (long i = 0; i < rows; i++) {{
{for_row}
#pragma omp simd
            for (long j = 0; j < count; j++) {{
{for_element}
            }}
            start += stride, row += down, column += across;
            if (column >= width) column -= width, row++;
        }}
    }}
}}
"""
_EVERYWHERE = Varies.BY_ROW | Varies.BY_COLUMN


def write(epilogue: Epilogue) -> str:
    """An `epilogue_function` of epilogue.h. It rounds as the `c` executor's kernels do."""
    tensors = {value: f"tensor{at}" for at, value in enumerate(epilogue.tensors)}
    lines: dict[Varies, list[str]] = {Varies(number): [] for number in range(4)}
    lines[Varies(0)] = [
        f"{expressions.MEMORY_TYPES[value.dtype]} *{name} = (void *)tensors[{at}];"
        for at, (value, name) in enumerate(tensors.items())
    ]
    names: dict[Value, str] = {}
    variation: dict[Value, Varies] = {}

    def define(value: Value, text: str, varies: Varies) -> None:
        name, kind = f"t{len(names)}", expressions.VALUE_TYPES[value.dtype]
        if varies is Varies.BY_COLUMN and not epilogue.matrix.has_tall_blocks:
            varies = _EVERYWHERE
        names[value], variation[value] = name, varies
        if varies is Varies.BY_COLUMN:
            names[value] += "[j]"
            lines[Varies(0)].append(f"_Alignas(64) {kind} {name}[{_COLUMNS}];")
            lines[varies].append(f"{name}[j] = {text};")
        else:
            lines[varies].append(f"{kind} {name} = {text};")

    sums = expressions.loaded("tensor0[start + j]", epilogue.outputs[0].dtype)
    define(epilogue.product, sums, _EVERYWHERE)
    for value, read in epilogue.reads.items():
        element = tensors[read.operand.source] + (read.subscript or "[start + j]")
        element = expressions.loaded(element, value.dtype)
        if variation_of(read) is Varies.BY_COLUMN:
            names[value], variation[value] = element, Varies.BY_COLUMN
        else:
            define(value, element, variation_of(read))
    for node in epilogue.nodes:
        if node.op is not ops.reshape:
            varies = functools.reduce(operator.or_, map(variation.__getitem__, node.inputs))
            define(node.output, _applied(node, names), varies)
    for at, value in enumerate(epilogue.outputs):
        if at > 0 or names.get(value, "t0") != "t0":  # The sums are there already.
            stored = expressions.stored(names[value], value.dtype)
            lines[_EVERYWHERE].append(f"{tensors[value]}[start + j] = {stored};")
    if for_column := lines[Varies.BY_COLUMN]:
        head = ["#pragma omp simd", "for (long j = 0; j < count; j++) {"]
        for_column = [*head, *(f"    {line}" for line in for_column), "}"]
    text = _FUNCTION.format(
        step=_COLUMNS,
        for_block=_indented(lines[Varies(0)], 4),
        for_column=_indented(for_column, 8),
        for_row=_indented(lines[Varies.BY_ROW], 12),
        for_element=_indented(lines[_EVERYWHERE], 16),
    )
    return expressions.functions_used_by(text) + text


def _applied(node: Node, names: dict[Value, str]) -> str:
    args: tuple[Any, ...] = node.inputs if node.op is ops.cast else node.args
    dtypes = [operand_dtype(node)] * len(args)
    if node.op is ops.where:
        dtypes[0] = torch.bool
    operands = [
        names[argument] if type(argument) is Value else expressions.literal(argument, dtype)
        for argument, dtype in zip(args, dtypes, strict=True)
    ]
    typed = tuple(Constant(dtype, 0) for dtype in dtypes)  # Only their types are read.
    return expressions.applied(Apply(node.output.dtype, node.op.name, typed), operands)


def _indented(lines: list[str], spaces: int) -> str:
    return "\n".join(" " * spaces + line for line in lines)
