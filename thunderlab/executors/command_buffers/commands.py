"""Which nodes a command buffer can hold, and the C call that each becomes."""

from __future__ import annotations

import ctypes
import functools
import math
import platform
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thunderlab import _torch, ops
from thunderlab.executors.gemm.operands import Neighbours, Operand
from thunderlab.executors.kernel.c_calls import Address, Argument, CCall
from thunderlab.ir import Kernel, Node, Value
from thunderlab.ops.layout import is_contiguous
from thunderlab.passes.aliasing import same_layout
from thunderlab.passes.liveness import bytes_of
from thunderlab.util.trampoline import Trampoline

_MAX_ARGUMENTS = 40
# These go in registers of their own, wherever they stand among the other arguments.
DOUBLES = 8 if platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64") else 0
# Beside the work on a larger result or operand, a launch from Python costs nothing.
_MAX_RESULT_BYTES, _MAX_OPERAND_BYTES = 1 << 20, 4 << 20


class Command(NamedTuple):
    """`operands` say where the inputs of `call` lie, as it reads through their views."""

    node: Node
    call: CCall
    operands: Sequence[Operand]


@functools.cache
def driver_source() -> str:
    """C cannot build a call at run time, so there is one for each number of integers."""
    head = "static int call(void *run, long count, const long *n, const double *x, int threads)"
    lines = [f"#define DOUBLES {DOUBLES}", f"{head} {{"]
    doubles = "".join(f", x[{at}]" for at in range(DOUBLES))
    for count in range(_MAX_ARGUMENTS + 1):
        integers = "".join(f"n[{at}], " for at in range(count))
        function = f"((int (*)({'long, ' * count}int{', double' * DOUBLES}))run)"
        lines.append(f"    if (count == {count}) return {function}({integers}threads{doubles});")
    driver = Path(__file__).with_name("driver.h").read_text()
    return "\n".join([*lines, "    return 1;", "}", "", driver])


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def command_for(node: Node, around: Neighbours, driver: ctypes.CDLL) -> Command | None:
    is_matmul = node.op is ops.linear or node.op is ops.matmul
    if node.op.effect or not (is_matmul or isinstance(node.op, Kernel)):
        return None
    if not all(_is_small(x, _MAX_RESULT_BYTES) for x in node.outputs):
        return None
    operands = list(map(around.operand, node.inputs))
    if not all(_is_small(each.source, _MAX_OPERAND_BYTES) for each in operands):
        return None
    return _matmul(node, operands, driver) if is_matmul else _kernel(node, operands)


def _is_small(value: Value, most: int) -> bool:
    return value.type is not None and value.device.type == "cpu" and 0 < bytes_of(value) <= most


def _kernel(node: Node, operands: Sequence[Operand]) -> Command | None:
    """Only once a kernel has passed its first run does its function lead to its launcher."""
    run: Any = node.op.run
    while not hasattr(run, "c_call"):
        run = run.func if type(run) is Trampoline else getattr(run, "__wrapped__", None)
        if run is None:
            return None
    call, region = run.c_call, node.op.region  # type: ignore[attr-defined]
    layouts = [*zip(region.inputs, operands, strict=True)]
    layouts += zip(node.outputs, call.allocated, strict=False)
    fits = all(same_layout(x.shape, x.strides, other.strides) for x, other in layouts)
    doubles = sum(type(each) is float for each in call.arguments)
    is_short = doubles <= DOUBLES and len(call.arguments) - doubles <= _MAX_ARGUMENTS
    return Command(node, call, operands) if fits and is_short else None


@functools.cache
def _sgemm() -> int:
    """The address of the BLAS function that torch calls. Zero if it is hidden."""
    return address_of(getattr(ctypes.CDLL(_torch.C.__file__), "sgemm_", None))


class _Matrix(NamedTuple):
    rows: int
    columns: int
    row_stride: int
    column_stride: int

    def transposed(self) -> _Matrix:
        return _Matrix(self.columns, self.rows, self.column_stride, self.row_stride)

    def for_blas(self) -> tuple[bytes, int] | None:
        """Whether it is transposed, and its leading dimension. None where torch would copy it."""
        if self.row_stride == 1 and self.column_stride >= self.rows:
            return b"n", self.column_stride
        if self.column_stride == 1 and self.row_stride >= self.columns:
            return b"t", self.row_stride
        return None


def _matrix_of(operand: Operand) -> _Matrix | None:
    shape, strides = operand.shape, operand.strides
    if len(shape) == 2:
        return _Matrix(*shape, *strides)
    if len(shape) > 2 and is_contiguous(shape, strides):
        return _Matrix(math.prod(shape[:-1]), shape[-1], shape[-1], 1)
    return None


def _matmul(node: Node, operands: Sequence[Operand], driver: ctypes.CDLL) -> Command | None:
    """With the arguments that torch would give BLAS, so that the result has the same bits."""
    result, left, right = node.output, _matrix_of(operands[0]), _matrix_of(operands[1])
    is_plain = result.dtype is torch.float32 and is_contiguous(result.shape, result.strides)
    if not (is_plain and left and right and len(operands[1].shape) == 2 and _sgemm()):
        return None
    right = right.transposed() if node.op is ops.linear else right
    a, b, factors = left, right, [Address(0), Address(1)]
    if right.columns > 1:  # BLAS writes by columns, so it computes the transpose.
        a, b, factors = right.transposed(), left.transposed(), factors[::-1]
    if not ((a_form := a.for_blas()) and (b_form := b.for_blas())):
        return None
    has_bias = len(operands) == 3
    if has_bias and result.ndim > 2 and operands[2].strides != (1,):
        return None  # Torch adds such a bias afterwards.
    plan = struct.pack(
        "P3l5i2c",
        *(_sgemm(), left.rows, right.columns, operands[2].strides[0] if has_bias else 0),
        *(a.rows, b.columns, a.columns, a_form[1], b_form[1], a_form[0], b_form[0]),
    )
    bias: Argument = Address(2) if has_bias else 0
    arguments = [plan, *factors, bias, Address(len(operands))]
    return Command(node, CCall(driver.matmul, arguments, [result.tensor_type]), operands)
