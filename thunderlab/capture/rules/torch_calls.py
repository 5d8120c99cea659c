"""Calls into torch's C code. Their operators are traced, and these rules cover the rest."""

from __future__ import annotations

import functools
import operator
import re
import types
from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from thunderlab import _torch
from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import TENSOR_AS_TEXT, guard_deeply
from thunderlab.capture.guards.native_calls import call_guarded, call_untraced
from thunderlab.capture.rules.tensor_attributes import retain_grad, set_requires_grad
from thunderlab.capture.tracing.number_operands import with_numbers_as_tensors
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.ranges import without_varying_range
from thunderlab.capture.tracing.symbolic_calls import map_leaves
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.tracing.torch_warnings import relaying_warnings
from thunderlab.capture.vm.atoms import ATOMS, MISSING, TENSORS, is_constant
from thunderlab.capture.vm.rule_tables import calls_of, instead_of, methods_of
from thunderlab.ir import SymExpr
from thunderlab.ops.layout import is_contiguous
from thunderlab.util.extents import span
from thunderlab.util.trees import leaves, tensors_in

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture

_OPERATOR_MODULES = [
    getattr(_torch.C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")
]
_OPERATORS = {
    member
    for module in _OPERATOR_MODULES
    for name in dir(module)
    if type(member := getattr(module, name)) is types.BuiltinFunctionType
}
_NEED_MEMORY = {
    "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_", "map2_",
    "is_set_to", "from_numpy", "frombuffer", "from_file", "_from_dlpack", "as_subclass",
    "_make_subclass", "_make_wrapper_subclass", "_use_count", "_view_func", "is_pinned",
    "pin_memory",
}  # fmt: skip
_ABOUT_THE_OBJECT = {"_is_view", "is_inference", "is_shared", "storage_offset", "_is_zerotensor"}
# Common functions that read no size before they dispatch, and so need no fake tensors.
_ONLY_DISPATCH = {
    "linear", "layer_norm", "rms_norm", "silu", "gelu", "relu", "tanh", "sigmoid", "rsqrt", "mean",
    "softmax", "transpose", "permute", "unsqueeze", "cat", "dropout", "to",
    "scaled_dot_product_attention",
}  # fmt: skip
_PLAIN = TENSORS | {int, float, bool, type(None), torch.dtype}  # Nothing in them needs a guard.
_FROM_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}
_SEQUENCES = (list, tuple, deque)
_QUERY = re.compile(
    r"_?((cuda|xpu|mps|accelerator)_)?(is|get|has|len|are)([_A-Z]|$)|_dispatch_(has|key)"
)


def call(capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call something whose only effects are the operators that it dispatches."""
    if not capture.is_live:
        return capture.call_natively(function, args, kwargs)
    return relaying_warnings(capture, _call, capture, function, args, kwargs)


def _call(capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in _NEED_MEMORY:
        raise GraphBreak(f"the program calls `{name}`, which reaches a tensor's memory directly")
    is_plain, round_to = not kwargs and _PLAIN.issuperset(map(type, args)), None
    if not is_plain:
        args, kwargs = map_leaves(functools.partial(without_varying_range, capture), (args, kwargs))
    if kwargs.get("requires_grad"):
        made = _call(capture, function, args, kwargs | {"requires_grad": False})
        return set_requires_grad(capture, made)
    if name in _FROM_DATA and (keyword := "obj" if name == "asarray" else "data") in kwargs:
        args, kwargs = (*args, kwargs[keyword]), {k: v for k, v in kwargs.items() if k != keyword}
    if name in _FROM_DATA and len(args) > _FROM_DATA[name]:
        return _from_data(capture, function, args, kwargs)
    if not is_plain:
        args, kwargs, round_to = with_numbers_as_tensors(capture, name, args, kwargs)
        args, kwargs = _with_numbers_as_sizes(capture, name, args, kwargs)
    if name in ("__getitem__", "__setitem__") and len(args) > 1:
        args = (*capture.symbolic.selected(*args[:2]), *args[2:])
    if name in ("__getitem__", "__setitem__", "new") or isinstance(function, type):
        _check_tensors_in_lists(capture, args[isinstance(function, type) ^ 1 :])
    # A cast that autocast had cached would reach the tracing mode from nowhere.
    torch.clear_autocast_cache()
    dispatched = capture.tensors.operators_seen
    if name in _ABOUT_THE_OBJECT or _is_arithmetic(name):
        result = native(function, *capture.sizes.plain(args), **capture.sizes.plain(kwargs))
    elif name in _ONLY_DISPATCH and (is_plain or _has_no_symbolic_number(args, kwargs)):
        result = native(function, *args, **kwargs)
    else:
        result = capture.symbolic.call(function, args, kwargs)
        result = map_leaves(capture.numbers.of_size, result)
    if result is None and capture.tensors.operators_seen == dispatched and name != "__setitem__":
        capture.side_effects.note_effect()
        reason = f"the program calls `{name}`, whose effect the dispatcher does not see"
        capture.breaks.stop(GraphBreak(reason))
    return result if round_to is None else result.to(round_to)


def _has_no_symbolic_number(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    kinds = map(type, leaves((args, tuple(kwargs.values()))))
    return all(kind in TENSORS or kind in ATOMS for kind in kinds)


@functools.lru_cache(maxsize=1024)
def _is_arithmetic(name: str) -> bool:
    """These read no size, and torch would wrap a symbolic number in a tensor with a dummy value."""
    if name.startswith("__"):
        return name not in ("__getitem__", "__setitem__", "__len__")
    return name in vars(operator) or _torch.should_allow_numbers_as_tensors(name)


def _needs_no_guard(item: Any) -> bool:
    """A constant from outside was guarded by value when it was read."""
    return type(item) in _PLAIN or type(item) is SymExpr or is_constant(item)


def _with_numbers_as_sizes(
    capture: Capture, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Varying ints become symbolic expressions, and all else is guarded."""
    if name not in _ABOUT_THE_OBJECT and not _is_arithmetic(name):
        count = 2 if name == "__setitem__" else len(args)
        leading, kwargs = map_leaves(capture.numbers.size_of, (args[:count], kwargs))
        args = (*leading, *args[count:])
    if others := [each for each in (*args, *kwargs.values()) if not _needs_no_guard(each)]:
        guard_deeply(capture, others, "data")
    return args, kwargs


def _check_tensors_in_lists(capture: Capture, items: Any) -> None:
    """Torch builds a tensor from a list by reading each item, out of the dispatcher's sight."""
    for item in items:
        for part in item if type(item) is tuple else (item,):
            for tensor in tensors_in(part) if isinstance(part, list | tuple) else ():
                if tensor.numel() == 1:
                    capture.tensors.check_contents(tensor)


def _from_data(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    position = _FROM_DATA[function.__name__]
    data = args[position]

    def touch(item: Any) -> None:
        if isinstance(item, _SEQUENCES):
            capture.sources.touch(item)
            for each in item:
                touch(each)
        elif type(item) not in VARYING:
            guard_deeply(capture, item, "data")

    touch(data)
    guard_deeply(capture, (args[position + 1 :], kwargs), "data")
    if isinstance(data, torch.Tensor):
        return capture.symbolic.call(function, args, kwargs)
    if all(type(leaf) in ATOMS for leaf in leaves(data)):
        return native(function, *args, **kwargs)
    with capture.tensors.paused():
        like = native(function, *args, **kwargs)

    def build(item: Any) -> torch.Tensor:
        if isinstance(item, _SEQUENCES):
            return torch.stack([build(each) for each in item])
        if isinstance(item, torch.Tensor):
            return item.detach().reshape(()).to(like.device, like.dtype, copy=True)
        return capture.numbers.as_tensor(item, like.dtype, like.device).clone()

    return build(data)


def is_torch_function(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return function in _OPERATORS or module == "torch" or module.startswith("torch._C")


def call_function(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name = function.__name__
    if function in _OPERATORS or name in ("_infer_size", "_group_tensors_by_device_and_dtype"):
        return call(capture, function, args, kwargs)
    if name == "_log_api_usage_once":
        guard_deeply(capture, (args, kwargs), "data")
        return native(function, *args, **kwargs)
    if name.startswith("_has_torch_function"):
        return _has_torch_function(capture, args[0] if name == "_has_torch_function" else args)
    if _QUERY.match(name) and "rng" not in name.lower():
        if is_constant((*args, *kwargs.values())):
            return call_guarded(capture, function, args, kwargs)
        if "functorch" in function.__module__ or "functional" in name:
            return native(function, *args, **kwargs)
    graph_break = GraphBreak(f"the program calls `torch._C.{name}`, whose effects are not known")
    graph_break.names_internals = True
    raise graph_break


def _has_torch_function(capture: Capture, items: Any) -> bool:
    """A device mode has no other effect than the one that the tracing mode sees anyway."""
    capture.sources.touch(items)
    others = (type(item) for item in items if type(item) not in TENSORS)
    hooks = (capture.sources.lookup(kind, "__torch_function__") for kind in others)
    return any(hook not in (MISSING, _torch.disabled_torch_function_impl) for hook in hooks)


def _is_foreign(capture: Capture, operand: Any) -> bool:
    """Whether a tensor's operators leave the operation to this other operand."""
    kind = type(operand)
    if kind in TENSORS or kind in ATOMS or issubclass(kind, int | float | complex):
        return False
    hooks = ("__array__", "__torch_function__")
    return all(capture.sources.lookup(kind, hook) is MISSING for hook in hooks)


@methods_of(_torch.TensorBase)
def tensor_method(capture: Capture, method: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    match name:
        case "item":
            return capture.numbers.from_tensor(tensor)
        case "tolist":
            return capture.tensors.check_contents(tensor)
        case "requires_grad_":
            return set_requires_grad(capture, tensor, *args, **kwargs)
        case "retain_grad":
            return retain_grad(capture, tensor)
        case "storage_offset" | "_is_view" | "is_inference" | "is_shared":
            capture.tensors.guard_base_of(tensor, f"{name}()")
            if (
                name == "storage_offset"
                and (value := capture.tensors.known_value(tensor)) is not None
            ):
                views = view_chain(value)
                capture.sizes.specialize(
                    [(v.strides, v.producer and v.producer.args[1:]) for v in views]
                )
        case "stride" | "is_contiguous":
            capture.sizes.exclude_one(capture.sizes.type_of(tensor).shape)
        case "contiguous" if not args and not kwargs:
            # Torch's own test would rule out sizes of 1.
            if form := capture.sizes.symbolic_type(tensor):
                is_contiguous(form.shape, form.strides)  # It constrains what a "yes" rests on.
                return native(method, tensor)
        case "__len__" if tensor.ndim:
            return capture.numbers.of_size(capture.sizes.type_of(tensor).shape[0])
    is_operator = name.startswith("__") and "item" not in name and len(args) == 1
    if is_operator and _is_foreign(capture, args[0]):
        return NotImplemented
    return call(capture, method, (tensor, *args), kwargs)


@calls_of(torch.Tensor, *_torch.tensor_classes)
@instead_of("torch._ops", "OpOverload.__call__", "OpOverloadPacket.__call__")
def call_operator(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call(capture, function, args, kwargs)


@instead_of(
    "torch._ops", "_Ops.__getattr__", "_OpNamespace.__getattr__", "OpOverloadPacket.__getattr__"
)
@instead_of("torch._VF", "VFModule.__getattr__")
def find_operator(capture: Capture, function: Any, owner: Any, name: str) -> Any:
    operator = call_untraced(capture, function, owner, name)
    capture.sources.forget_absence(
        capture.sources.namespace(owner), name
    )  # It is cached there now.
    return capture.sources.read(
        operator,
        f"{capture.sources.constant(getattr)}({capture.sources.expression(owner)}, {name!r})",
        name,
    )


@instead_of(
    "torch._tensor",
    "Tensor.__repr__",
    "Tensor.__array__",
    "Tensor.__dlpack__",
    "Tensor.__reduce_ex__",
)
def needs_contents(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "__repr__":
        capture.breaks.at_return(
            TENSOR_AS_TEXT
        )  # If the text is for an error's message, that error counts.
        return call_untraced(capture, function, *args, **kwargs)
    what = "a NumPy array" if function.__name__ == "__array__" else "raw memory"
    raise GraphBreak(f"the program turns a tensor into {what}")


@instead_of("torch._tensor", "Tensor.__deepcopy__")
def deep_copy(capture: Capture, function: Any, tensor: torch.Tensor, memo: Any) -> Any:
    """A clone, unless the copy would be a leaf or might share memory with another copy."""
    tensors, sources = capture.tensors, capture.sources
    base = view_chain(tensors.value(tensor))[-1]
    memory = "copied input" if base in tensors.inputs else f"copied {id(base)}"
    if (
        sources.knows(memo)
        or memory in memo
        or tensor.requires_grad
        or span(tensor) != tensor.nbytes
        or sources.length(sources.namespace(tensor))
        or sources.c_attribute(tensor, "grad") is not None
    ):
        return needs_contents(capture, function)
    memo[memory] = True
    return tensor.clone()


@calls_of(torch.autograd.Variable)
def legacy_variable(
    capture: Capture, _: Any, data: torch.Tensor, requires_grad: bool = False
) -> torch.Tensor:
    detached = call(capture, torch.Tensor.detach, (data,), {})
    return set_requires_grad(capture, detached) if requires_grad else detached  # type: ignore[no-any-return]


@instead_of("torch._dynamo.mutation_guard", "GenerationTracker.tag")
@instead_of("torch.cuda.nvtx", "range_push", "range_pop", "mark")
@instead_of("torch._dynamo.decorators", "graph_break", "mark_static_address")
def only_annotates(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> None:
    """No program can tell whether these ran."""


@instead_of(
    "torch._dynamo.eval_frame",
    "DisableContext.__call__.<locals>._fn",
    "_TorchDynamoContext.__call__.<locals>.compile_wrapper",
)
@instead_of("torch._compile", "_disable_dynamo.<locals>.inner")
def see_through_dynamo(capture: Capture, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    cell = capture.sources.closure_of(wrapper)[wrapper.__code__.co_freevars.index("fn")]
    function = capture.sources.cell_contents(cell)
    module = str(getattr(function, "__module__", "")).partition(".")[0]
    if wrapper.__code__.co_qualname.startswith("DisableContext") and module != "torch":
        name = getattr(function, "__name__", type(function).__name__)
        graph_break = GraphBreak(f"`{name}` is marked with `torch.compiler.disable`", "")
        graph_break.compiles_modules = False
        raise graph_break
    return capture.call(function, args, kwargs)
