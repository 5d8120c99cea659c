"""The process-wide flags by which torch chooses kernels, and their precision.

A flag is guarded only once the call uses an operator that reads it, so most calls check few. An
operator that runs under flags which the call itself has set takes those flags into the trace.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import call_guarded
from thunderlab.capture.vm.atoms import MISSING
from thunderlab.capture.vm.rule_tables import calls_of, instead_of
from thunderlab.ops.opaque import Opaque

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

State = tuple[Any, ...]


class _Flag(NamedTuple):
    getter: Callable[..., Any]
    setter: Callable[..., Any]
    key: tuple[str, ...] = ()

    def get(self) -> Any:
        try:
            value = self.getter(*self.key)
        except RuntimeError:  # The older TF32 getters raise once the newer setters disagree.
            return MISSING
        return tuple(value) if type(value) is list else value

    def put(self, value: Any) -> None:
        if self.key:  # A precision of "none" follows its parent's, which the getter cannot tell.
            self.setter(*self.key, "none")
            if self.get() != value:
                self.setter(*self.key, value)
        elif self.setter is _torch.set_sdp_priority_order:
            self.setter(list(value))
        else:
            self.setter(*value if type(value) is tuple else (value,))


_ATTENTION_KERNELS: tuple[str, ...] = ("flash", "math", "mem_efficient", "cudnn", "overrideable")
_CUBLAS = (
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
)
_CUDNN: tuple[str, ...] = ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")
if torch.__version__ >= "2.13":  # nvFuser needs torch 2.10, which lacks these.
    _ATTENTION_KERNELS += ("fa3",)
    _CUDNN += ("cudnn_depthwise_kernel",)
_MKLDNN = ("mkldnn_enabled", "mkldnn_deterministic")
_MATH_ATTENTION = "math_sdp_allow_fp16_bf16_reduction"
_OLDER_PRECISIONS = ("float32_matmul_precision", "cublas_allow_tf32", "cudnn_allow_tf32")
_PRECISIONS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]
# In the order in which they are set: a setter may change the flags that come after it.
_FLAGS = {
    name: _Flag(getattr(_torch.C, f"_get_{name}"), getattr(_torch.C, f"_set_{name}"))
    for name in (
        *_OLDER_PRECISIONS, *_CUBLAS, *_CUDNN, *_MKLDNN, _MATH_ATTENTION, "onednn_allow_tf32",
        "nnpack_enabled", "miopen_immediate", "sdp_priority_order",
    )
}  # fmt: skip
_FLAGS |= {
    f"{name}_sdp": _Flag(
        getattr(_torch.C, f"_get_{name}_sdp_enabled"), getattr(_torch.C, f"_set_sdp_use_{name}")
    )
    for name in _ATTENTION_KERNELS
}
_FLAGS |= {
    f"{backend}.{op}.fp32_precision": _Flag(
        _torch.get_fp32_precision_getter, _torch.set_fp32_precision_setter, (backend, op)
    )
    for backend, op in _PRECISIONS
}
if hasattr(_torch.C, "_cuda_get_cudnn_benchmark_limit"):  # Only in builds for CUDA.
    _FLAGS["cudnn_benchmark_limit"] = _Flag(
        _torch.cuda_get_cudnn_benchmark_limit, _torch.cuda_set_cudnn_benchmark_limit
    )

_ATTENTION = "^attention$|scaled_dot_product|multi_head_attention|transformer_encoder"
_RECURRENT = "lstm|gru|rnn"
_CONVOLUTION = "conv(?!ert)"
_PRODUCT = r"(^|_|add|b)mm(_|$)|^(add)?mv|matmul|^(bi)?linear|einsum|tensordot|^inner|cdist|linalg"
# The operators' names, and the flags that they read on a CPU and on a GPU.
_READERS = [
    (
        _ATTENTION,
        ("flash_sdp", "math_sdp", _MATH_ATTENTION),
        (*(f"{name}_sdp" for name in _ATTENTION_KERNELS), _MATH_ATTENTION, "sdp_priority_order"),
    ),
    (
        f"{_PRODUCT}|{_ATTENTION}|{_RECURRENT}",
        ("mkldnn_enabled", "mkldnn.matmul.fp32_precision"),
        (*_CUBLAS, "cuda.matmul.fp32_precision"),
    ),
    (
        _CONVOLUTION,
        (*_MKLDNN, "nnpack_enabled", "mkldnn.conv.fp32_precision"),
        (*_CUDNN, "miopen_immediate", "cuda.conv.fp32_precision"),
    ),
    (_RECURRENT, ("mkldnn.rnn.fp32_precision",), (*_CUDNN, "cuda.rnn.fp32_precision")),
    ("batch_norm|instance_norm|grid_sampler|affine_grid|ctc_loss", (), ("cudnn_enabled",)),
]


@functools.cache
def _flags_read_by(operator: str, *, on_cpu: bool) -> tuple[str, ...]:
    rows = (cpu if on_cpu else gpu for names, cpu, gpu in _READERS if re.search(names, operator))
    return tuple(name for row in rows for name in row)


def gpu_flag_getters(operators: Iterable[str]) -> list[Callable[[], Any]]:
    """For each flag that one of these operators reads on a GPU."""
    names = {name for each in operators for name in _flags_read_by(each, on_cpu=False)}
    flags = (_FLAGS[name] for name in sorted(names))
    return [functools.partial(flag.getter, *flag.key) for flag in flags]


def flag_state() -> State:
    return tuple([flag.get() for flag in _FLAGS.values()])


def set_flag_state(state: State) -> None:
    for flag, value in zip(_FLAGS.values(), state, strict=True):
        if value is not MISSING and flag.get() != value:
            flag.put(value)


@functools.cache
def under_flags(op: Opaque, state: State) -> Opaque:
    """As in eager, the flags hold while the operator runs, and not for its backward pass."""

    def run(*args: Any, **kwargs: Any) -> Any:
        before = flag_state()
        try:
            set_flag_state(state)
            return op.run(*args, **kwargs)
        finally:
            set_flag_state(before)

    return Opaque(op.overload, run, random=op.random, effect=op.effect, may_raise=op.may_raise)


class BackendFlags:
    """What one capture has read and changed of the flags."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.at_start: dict[str, Any] | None = None  # Once the call has set any.
        self._guarded: set[tuple[str, Any]] = set()

    def _guard(self, name: str, value: Any) -> None:
        if (name, value) in self._guarded:
            return
        self._guarded.add((name, value))
        guards, flag = self.capture.guards, _FLAGS[name]
        read = f"{guards.scope.constant(flag.getter)}({', '.join(map(repr, flag.key))})"
        if value is MISSING or name in _OLDER_PRECISIONS:
            read = f"{guards.scope.constant(flag, name)}.get()"
        elif name == "sdp_priority_order":
            read = f"tuple({read})"
        expected = repr(value) if type(value) is tuple else guards.scope.constant(value)
        guards.reject(f"(found := {read}) != {expected}", f"torch's {name}", repr(value), "found")

    def before_operator(self, operator: str, device: torch.device) -> State | None:
        """Guard the flags that it reads. Returns all flags if the call has changed one of those."""
        names = _flags_read_by(operator, on_cpu=device.type == "cpu")
        if self.at_start is None:
            for name in names:
                self._guard(name, _FLAGS[name].get())
        elif any(_FLAGS[name].get() != self.at_start[name] for name in names):
            return flag_state()
        return None

    def before_change(self) -> None:
        self.capture.side_effects.note_effect()
        state = flag_state()
        if self.at_start is None:
            self.at_start = dict(zip(_FLAGS, state, strict=True))
            for name, value in self.at_start.items():
                self._guard(name, value)

    def finish(self) -> None:
        if self.at_start is not None and flag_state() != tuple(self.at_start.values()):
            self.capture.side_effects.defer(set_flag_state, flag_state())


@calls_of(*(flag.getter for flag in _FLAGS.values()))
def get_flag(capture: Capture, getter: Any, *key: Any) -> Any:
    guard_deeply(capture, key, "data")
    if capture.flags.at_start is None:
        return call_guarded(capture, getter, key, {})
    return native(getter, *key)


@calls_of(*(flag.setter for flag in _FLAGS.values()))
def set_flag(capture: Capture, setter: Any, *args: Any) -> Any:
    guard_deeply(capture, args, "data")
    if any(flag.setter is setter and flag.get() is MISSING for flag in _FLAGS.values()):
        raise GraphBreak("the program mixes torch's older and newer ways to allow TF32")
    capture.flags.before_change()
    return native(setter, *args)


@instead_of("torch.nn.attention", "sdpa_kernel")
def choose_attention(capture: Capture, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It runs natively, as it converts the members of a C enum."""
    guard_deeply(capture, (args, kwargs), "compared")
    capture.flags.before_change()
    choice = native(generator, *args, **kwargs)
    capture.breaks.note_made(choice)
    return choice
