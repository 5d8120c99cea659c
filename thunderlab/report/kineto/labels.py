"""What an event is, read from its category, name and arguments. Many events share one label."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from thunderlab.report import schema
from thunderlab.report.document import wording

# In lower case. Those without an underscore are from before torch 1.12.
KINDS: dict[str, schema.SpanKind] = {
    "cpu_op": "operator",
    "operator": "operator",
    "user_annotation": "annotation",
    "python_function": "python",
    "runtime": "runtime",
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
    **{
        f"{backend}_{api}": "runtime"
        for backend in ("cuda", "xpu", "mtia", "privateuse1")
        for api in ("runtime", "driver")
    },
}
ON_DEVICE = frozenset({"kernel", "copy", "memset"})
MODULE_PREFIX = "nn.Module: "
STEP = re.compile(r"ProfilerStep#(\d{1,15})")

_MAX_TEXT = 400
_ELEMENT_BYTES = {
    **dict.fromkeys(("double", "long", "long int"), 8),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("bool", "byte", "char", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), 1),
}
_COLLECTIVE_KERNEL = re.compile(r"(?:nccl|rccl|msccl)\w*?Kernel(?:_([A-Za-z]+))?")
_COLLECTIVE_RANGE = re.compile(r"(nccl|gloo|mpi|ucc|xccl):(\w+).*")
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
_NAMESPACES = re.compile(r"^void |\(anonymous namespace\)::|\b(?:at|c10)::(?:native::|detail::)?")
_FRAME = re.compile(r"(.+)\((\d+)\): (.+)")
_LIBRARY = re.compile(
    r"(?:^|/)(?:torch|thunderlab|triton|torchinductor_[^/]*)/|^<(?!ipython|stdin|string)"
    r"|^(?:contextlib|functools|runpy|threading|typing)\.py$"
)
_FOLDERS = re.compile(r"^(?:[A-Za-z]:)?/(?:.*-packages/|.*/)?")
# The range that `THUNDERLAB_ANNOTATE_TRACES=1` puts around a line of a trace.
_TRACE_LINE = re.compile(r"([\w.]+) \((.+(?:\.py|\]|>):\d+)\)")


class Message(NamedTuple):
    """What a collective moves. `group` is "" where the profile does not name it."""

    kind: str
    bytes: int | None
    group: str = ""


class Label(NamedTuple):
    name: str
    kind: schema.SpanKind
    detail: str = ""
    line: str = ""  # the place in the user's code that the event stands for
    message: Message | None = None


def host_label(kind: schema.SpanKind, name: str, shapes: list[Any], dtypes: list[Any]) -> Label:
    name = name[:_MAX_TEXT]
    if kind == "python":
        return _python_label(name)
    if kind == "runtime":
        return Label(name, "sync" if name.endswith("Synchronize") else kind)
    if STEP.fullmatch(name):
        return Label(name, "step")
    tensors = [(shape, str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=False) if shape]
    detail = ", ".join(f"{dtype.removeprefix('c10::')}{shape}" for shape, dtype in tensors)
    detail = detail[:_MAX_TEXT]
    if match := _COLLECTIVE_RANGE.fullmatch(name):
        size = _bytes(*tensors[0]) if tensors else None
        # NCCL's range covers only the launch. The others' cover the transfer, on a worker thread.
        kind = "annotation" if match[1] in ("nccl", "xccl") else "communication"
        return Label(name, kind, detail, message=Message(_collective(match[2]), size))
    if kind == "annotation" and (match := _TRACE_LINE.fullmatch(name)):
        return Label(match[1], "operator", line=match[2])
    is_range = name.startswith(("Optimizer.", "enumerate(DataLoader)#"))
    return Label(name, "annotation" if is_range else kind, detail)


def _python_label(name: str) -> Label:
    if name.startswith(MODULE_PREFIX):
        return Label(name.removeprefix(MODULE_PREFIX), "module")
    if not (frame := _FRAME.fullmatch(name)):
        return Label(re.sub(r" at 0x\w+", "", name), "python")
    file = frame[1].replace("\\", "/")
    name = f"{_FOLDERS.sub('', file)}:{frame[2]} {frame[3]}"
    return Label(name, "python", line="" if _LIBRARY.search(file) else name)


def copy_label(kind: schema.SpanKind, name: str, size: int | None) -> Label:
    return Label(name[:_MAX_TEXT], kind, "" if size is None else wording.size(size))


def kernel_label(name: str, grid: list[Any], block: list[Any], message: Message | None) -> Label:
    name = _without_parameters(_NAMESPACES.sub("", name))[:_MAX_TEXT]
    sizes = (("grid", grid), ("block", block))
    detail = ", ".join(f"{noun} {size}" for noun, size in sizes if size)[:_MAX_TEXT]
    if match := _COLLECTIVE_KERNEL.match(name):
        message = message or Message(_collective(match[1] or "collective"), None)
        return Label(name, "communication", detail, message=message)
    return Label(name, "kernel", detail)


def stated_message(name: str, elements: int | None, dtype: str, group: str) -> Message:
    """From the arguments that torch 2.2 and later give an NCCL kernel."""
    return Message(_collective(name), _bytes([elements], dtype), group)


def _without_parameters(name: str) -> str:
    depth = 0
    for at in reversed(range(len(name) if name.endswith(")") else 0)):
        depth += (name[at] == ")") - (name[at] == "(")
        if depth == 0:
            return name[:at] or name
    return name


def _collective(name: str) -> str:
    """One spelling for "AllReduce", "allreduce_coalesced" and "all_reduce"."""
    plain = name.lower().replace("_", "")
    return next((each for each in _COLLECTIVES if each.replace("_", "") in plain), name.lower())


def _bytes(shape: Any, dtype: str) -> int | None:
    size = _ELEMENT_BYTES.get(dtype.removeprefix("c10::").lower())
    is_shape = isinstance(shape, list) and all(type(each) is int for each in shape)
    total = size * math.prod(shape[:64]) if size and is_shape else -1
    return total if 0 <= total < 2**53 else None
