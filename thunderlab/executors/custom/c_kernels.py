"""The user's own C, as functions on tensors."""

from __future__ import annotations

import ctypes
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Callable
from typing import Any

import torch

from thunderlab.executors import native
from thunderlab.executors.c.expressions import MEMORY_TYPES, functions_used_by, loaded, stored
from thunderlab.ir import dense_strides

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 16384
# The C library's own would keep a loop from being vectorised.
_VECTORISED = re.compile(r"\b(exp|expm1|log|log1p|tanh|erf)f\(")
_NAMES = r"\s*[A-Za-z]\w*\s*(?:,\s*[A-Za-z]\w*\s*)*"
_ELEMENTWISE = """\
struct tl_call {{ long count; void *data[{total}]; }};

static void tl_chunk(void *tl_context, long tl_task) {{
    const struct tl_call *tl = tl_context;
    long tl_first = tl_task * {chunk};
    long tl_end = tl_first + {chunk} < tl->count ? tl_first + {chunk} : tl->count;
{pointers}
#pragma omp simd
    for (long tl_i = tl_first; tl_i < tl_end; tl_i++) {{
{body}
    }}
}}

void kernel(struct tl_call *call, int threads) {{
    parallel_for(tl_chunk, call, (call->count + {chunk} - 1) / {chunk}, threads);
}}
"""


def _build(source: str) -> ctypes.CDLL:
    try:
        return native.build(source)
    except native.BuildError as error:
        raise ValueError(f"the C code does not build: {error}") from None


class Elementwise:
    """C statements for one element, run over whole tensors. See `extend.c_elementwise`."""

    def __init__(self, signature: str, body: str) -> None:
        if not re.fullmatch(f"{_NAMES}->{_NAMES}", signature, re.ASCII):
            raise ValueError(f'a signature looks like "a, b -> y", not {signature!r}')
        self._inputs, self._outputs = (re.findall(r"\w+", side) for side in signature.split("->"))
        self._body = _VECTORISED.sub(r"\1_float(", textwrap.dedent(body).strip())
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in self._inputs])
        self._built: dict[torch.dtype, Any] = {}
        self.sources = {"c": self._source(torch.float32)}
        self._kernel(torch.float32)  # A mistake in the C shows in the cell that holds it.

    def _source(self, dtype: torch.dtype) -> str:
        names = [*self._inputs, *self._outputs]
        pointers = [
            f"    {MEMORY_TYPES[dtype]} *restrict tl_{at} = tl->data[{at}];"
            for at in range(len(names))
        ]
        body = [
            *(f"float {n} = {loaded(f'tl_{names.index(n)}[tl_i]', dtype)};" for n in self._inputs),
            f"float {', '.join(self._outputs)};",
            self._body,
            *(f"tl_{names.index(n)}[tl_i] = {stored(n, dtype)};" for n in self._outputs),
        ]
        return _ELEMENTWISE.format(
            total=len(names),
            chunk=_CHUNK,
            pointers="\n".join(pointers),
            body=textwrap.indent("\n".join(body), " " * 8),
        )

    def _kernel(self, dtype: torch.dtype) -> Any:
        if dtype not in self._built:
            source = self._source(dtype)
            prelude = f"#include <math.h>\n{functions_used_by(source)}{native.PARALLEL_FOR}"
            self._built[dtype] = _build(prelude + source).kernel
        return self._built[dtype]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        if len(tensors) != len(self._inputs) or not all(map(torch.is_tensor, tensors)):
            raise TypeError(f"this C kernel takes the tensors {', '.join(self._inputs)}")
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
        if dtype not in _FLOATS or not all(each.is_cpu for each in tensors):
            raise TypeError("this C kernel takes f32, bf16 or f16 tensors on the CPU")
        tensors = tuple(each.to(dtype) for each in tensors)
        if any(each.shape != tensors[0].shape for each in tensors):
            tensors = torch.broadcast_tensors(*tensors)
        inputs, shape = [each.contiguous() for each in tensors], tuple(tensors[0].shape)
        outputs = [native.buffers.empty(shape, dense_strides(shape), dtype) for _ in self._outputs]
        fields = inputs[0].numel(), *(each.data_ptr() for each in (*inputs, *outputs))
        self._kernel(dtype)((ctypes.c_long * len(fields))(*fields), torch.get_num_threads())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


_PROTOTYPE = re.compile(r"(static\s+(?:inline\s+)?)?\bvoid\s+(\w+)\s*\(([^()]*)\)\s*\{")
_QUALIFIERS = {"const", "restrict", "__restrict", "__restrict__"}
_NUMBERS = {"int": ctypes.c_int, "long": ctypes.c_long, "float": ctypes.c_float}
_NUMBERS |= {"double": ctypes.c_double}
_POINTEES = {name: dtype for dtype, name in MEMORY_TYPES.items() if dtype.itemsize > 2}


def _converter(function: str, declaration: str) -> Callable[[Any], Any]:
    *words, name = (w for w in re.findall(r"\w+|\*", declaration) if w not in _QUALIFIERS)
    kind = " ".join(words)
    if kind in _NUMBERS:
        return _NUMBERS[kind]
    if words[1:] != ["*"] or words[0] not in ("void", *_POINTEES):
        known = "int, long, float, double, a pointer to one of those, or void *"
        raise ValueError(f"`{name}` of the C function {function} must be {known}")
    dtype = _POINTEES.get(words[0])

    def pointer(tensor: Any) -> ctypes.c_void_p:
        is_plain = torch.is_tensor(tensor) and tensor.is_cpu and tensor.is_contiguous()
        if not is_plain or dtype not in (None, tensor.dtype):
            wanted = f"a contiguous CPU tensor{f' of {dtype}' if dtype else ''}"
            raise TypeError(f"`{name}` of the C function {function} takes {wanted}")
        return ctypes.c_void_p(tensor.data_ptr())

    return pointer


def _checked(library: ctypes.CDLL, name: str, parameters: str) -> Callable[..., None]:
    declared = [each for each in parameters.split(",") if each.strip() not in ("", "void")]
    converters, function = [_converter(name, each) for each in declared], library[name]

    def call(*arguments: Any) -> None:
        if len(arguments) != len(converters):
            raise TypeError(f"the C function {name} takes {len(converters)} arguments")
        function(*(convert(each) for convert, each in zip(converters, arguments, strict=True)))

    return call


def library(source: str) -> types.SimpleNamespace:
    built = _build(f'#include <math.h>\n#line 1 "source"\n{source}')
    code = re.sub(r"/\*.*?\*/|//[^\n]*", " ", source, flags=re.DOTALL)
    found = [(name, given) for static, name, given in _PROTOTYPE.findall(code) if not static]
    if not found:
        raise ValueError("the C code defines no `void` function that is not static")
    return types.SimpleNamespace(**{name: _checked(built, name, given) for name, given in found})
