"""`print`, logging and warnings: sent at once, and on later calls by the epilogue."""

from __future__ import annotations

import _warnings
import io
import logging
import operator
import sys
import types
import warnings
from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.context import Capture, RuleState
from thunderlab.capture.effects.late_text import LateText
from thunderlab.capture.effects.side_effects import Effect
from thunderlab.capture.fallback import GraphBreak, is_program_error, native, program_error
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.raw_reads import cell_contents, contents
from thunderlab.capture.rules.containers import mapping_items
from thunderlab.capture.tracing.eager_saves import Moment
from thunderlab.capture.tracing.numbers import VARYING
from thunderlab.capture.tracing.tensors import view_chain
from thunderlab.capture.training.backward_passes import BackwardPasses
from thunderlab.capture.vm.atoms import has_stable_identity, is_constant
from thunderlab.capture.vm.rule_tables import calls_of, instead_of
from thunderlab.ir import Kind
from thunderlab.util.paths import GENERATED_CODE, OUR_FOLDER

if TYPE_CHECKING:
    from thunderlab.capture.vm.call_stack import FrameView

_CHANGING_EXTRA = "the program logs an object as `extra`, which may change"
_OWN_FILES = OUR_FOLDER, GENERATED_CODE


def is_output(effect: Effect) -> bool:
    return effect.function in (print, log_from, warn_from, filters_mutated)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.requires_grad  # Else it shows its `grad_fn`.


def _printable(capture: Capture, value: Any) -> Any:
    """Text as of now, since the object may change before the epilogue prints it."""
    if _is_plain_tensor(value):
        return value.clone()
    return value if type(value) in (*VARYING, LateText) else capture.call(str, (value,))


@calls_of(print)
def print_values(capture: Capture, function: Any, /, *values: Any, **options: Any) -> None:
    file = options.get("file")
    is_stream = isinstance(file, io.IOBase) and type(file.write) is not types.MethodType
    if not (is_stream or any(file is s for s in (None, sys.stdout, sys.stderr))):
        raise GraphBreak(f"the program prints to a `{type(file).__name__}`, which it may read")
    # The epilogue is too late for an `except` clause.
    if capture.breaks.may_be_caught() and not capture.state(BackwardPasses).may_follow():
        capture.breaks.try_exit("the program may catch an error from `print`")
    guard_deeply(capture, {key: each for key, each in options.items() if key != "file"}, "data")
    native(print, **options | {"file": io.StringIO()})  # The program may catch a bad option.
    printable = [_printable(capture, value) for value in values]
    capture.side_effects.perform(print, *printable, **options)


# Where a message comes from


Place = tuple[dict[str, Any], str, int, str]  # A frame's globals, file, line and function.


def place_of(where: Place | int) -> Place:
    """A number counts frames from the compiled function's caller, who may differ on each call."""
    if not isinstance(where, int):
        return where
    frame: Any = sys._getframe()
    while frame.f_code.co_name not in ("prologue", "epilogue", "capture_call"):
        frame = frame.f_back
    while frame is not None:
        code = frame.f_code
        if not code.co_filename.startswith(_OWN_FILES) and (where := where - 1) < 0:
            return frame.f_globals, code.co_filename, frame.f_lineno, code.co_name
        frame = frame.f_back
    return vars(sys), "sys", 1, "(unknown function)"


def _where(frames: list[FrameView], stacklevel: int) -> Any:
    if (beyond := max(stacklevel, 1) - len(frames)) > 0:
        return beyond - 1
    frame = frames[-max(stacklevel, 1)]
    return frame.globals, frame.code.co_filename, frame.instruction.line, frame.code.co_name


# Logging


def _is_from_outside(capture: Capture, value: Any) -> bool:
    sources = capture.sources
    return sources.knows(value) or (
        has_stable_identity(value) and not sources.is_local_class(value)
    )


def _copy_of(capture: Capture, value: Any, depth: int = 0, *, is_extra: bool = False) -> Any:
    """A copy that later changes cannot reach. Raises LookupError for anything but plain data.

    In `extra`, an outside object is kept as it is, and `Logs` checks that it may be.
    """
    kind = type(value)
    if is_constant(value) or kind in VARYING:
        return value
    if _is_plain_tensor(value):
        return value.clone()
    if is_extra and kind not in (tuple, list, dict) and _is_from_outside(capture, value):
        logs = capture.state(Logs)
        logs.first_object = logs.first_object or capture.saves.now()
        return value
    if kind not in (tuple, list, dict) or depth > 8:
        raise LookupError
    capture.sources.touch(value)
    return kind([_copy_of(capture, each, depth + 1, is_extra=is_extra) for each in contents(value)])


def _message_now(message: Any, args: Any) -> str:
    """Interpreted."""
    if len(args) == 1 and isinstance(args[0], dict) and args[0]:
        args = args[0]
    return str(message) % args if args else str(message)


def log_from(where: Any, logger: Any, level: int, message: Any, args: Any, extra: Any) -> None:
    _, filename, line, function = place_of(where)
    message = str(message) if type(message) is LateText else message
    facts = level, filename, line, message, args, None, function, extra
    logger.handle(logger.makeRecord(logger.name, *facts))


@instead_of("logging", "Logger._log")
def log_record(
    capture: Capture,
    _: Any,
    logger: Any,
    level: int,
    message: Any,
    args: Any,
    exc_info: Any = None,
    extra: Any = None,
    stack_info: bool = False,
    stacklevel: int = 1,
) -> None:
    if exc_info or stack_info:
        raise GraphBreak("the program logs an exception or its stack")
    try:
        extra = extra and _copy_of(capture, dict(mapping_items(capture, extra)), is_extra=True)
    except LookupError:
        raise GraphBreak(_CHANGING_EXTRA) from None
    try:
        args = _copy_of(capture, args)
        message = message if type(message) is LateText else _copy_of(capture, message)
    except LookupError:
        try:
            message, args = capture.call(_message_now, (message, args)), ()
        except Exception as error:  # A handler would report it, and go on.
            if is_program_error(error):
                raise GraphBreak("the program logs a message that cannot be formatted") from None
            raise
    frames = [each for each in capture.stack.frames if each.code.co_filename != logging.__file__]
    where = _where(frames, stacklevel)
    capture.side_effects.perform(log_from, where, logger, level, message, args, extra)


@instead_of(
    "logging", "Logger.setLevel", "Logger.addHandler", "Logger.removeHandler", "disable",
    "basicConfig",
)  # fmt: skip
def configure_logging(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> None:
    raise GraphBreak(f"the program configures logging, with `{function.__name__}`")


def _written_by_handlers(logger: Any) -> list[Any]:
    """Where a logger's handlers and filters would keep what they are given."""
    receivers = list(logger.filters)
    while logger is not None:
        for handler in logger.handlers:
            receivers += [handler, handler.emit, *handler.filters]
        logger = logger.parent if logger.propagate else None
    found: list[Any] = []
    for each in receivers:
        each = getattr(each, "__func__", each)
        if type(each) is types.FunctionType:
            found += map(cell_contents, each.__closure__ or ())
            found += map(each.__globals__.get, each.__code__.co_names)
        else:
            state = getattr(each, "__dict__", {})
            found += [getattr(each, "__self__", None), state, *state.values()]
    return [each for each in found if isinstance(each, list | dict | set | deque)]


class Logs(RuleState):
    """Checks that handlers, which run only in the epilogue, do there what they do in eager."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self.first_object: Moment | None = None  # When an outside object first went into `extra`.

    def on_return(self) -> None:
        _require_unread_logs(self.capture)
        if self.first_object and _may_differ_in_epilogue(self.capture, self.first_object):
            raise GraphBreak(_CHANGING_EXTRA)


def _may_differ_in_epilogue(capture: Capture, logged: Moment) -> bool:
    """Whether an outside object may look different to a handler than when it was logged.

    The epilogue replays writes to such objects in order. But by then tensors, and objects that the
    call made and stored earlier, are in their final state.
    """
    nodes = capture.tensors.builder.nodes[logged.nodes :]
    younger = set(nodes)
    writes = (node for node in nodes if node.op.kind is Kind.WRITE)
    if any(view_chain(node.args[0])[-1].producer not in younger for node in writes):
        return True
    earlier = capture.side_effects.deferred[: logged.effects]
    return not all(
        isinstance(each, torch.Tensor)
        or type(each) in VARYING
        or is_constant(each)
        or _is_from_outside(capture, each)
        for effect in earlier
        if not is_output(effect)
        for each in effect.args
    )


def _require_unread_logs(capture: Capture) -> None:
    """Handlers run only in the epilogue, so the call must not look at what they keep."""
    loggers = {each.args[1] for each in capture.side_effects.deferred if each.function is log_from}
    for store in (store for logger in loggers for store in _written_by_handlers(logger)):
        source = capture.sources.source(store)
        if source and (source.reads or source.length_seen or source.seen_whole):
            raise GraphBreak(f"the program logs, and reads `{source.label}`, which a handler uses")


# Warnings


def warn_from(where: Any, message: Any, category: Any) -> None:
    namespace, filename, line, _ = place_of(where)
    registry = namespace.setdefault("__warningregistry__", {})
    module = namespace.get("__name__", "<string>")
    warnings.warn_explicit(message, category, filename, line, module, registry)


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if type(pattern) is str else pattern.match(text))


def is_error(where: Any, text: str, category: type) -> bool:
    """Whether the filters turn this warning into an exception."""
    filters: Any = warnings.filters
    default: str = warnings.defaultaction  # type: ignore[attr-defined]
    if default != "error" and "error" not in map(operator.itemgetter(0), filters):
        return False
    namespace, _, line, _ = place_of(where)
    for action, message, kind, module, at in filters:
        is_from_there = _matches(module, namespace.get("__name__", "<string>")) and at in (0, line)
        if is_from_there and issubclass(category, kind) and _matches(message, text):
            return bool(action == "error")
    return default == "error"


def _has_set(capture: Capture, name: str) -> bool:
    """Whether this attribute of `warnings` is, by now, the call's own."""
    names = vars(warnings)
    source = capture.sources.source(names)
    if source is None or source.original is None:
        return False
    return names[name] is not dict(source.original)[name]


@calls_of(warnings.warn)
def warn(
    capture: Capture,
    function: Any,
    message: Any,
    category: Any = None,
    stacklevel: int = 1,
    **ignored: Any,
) -> None:
    if _has_set(capture, "_showwarnmsg_impl") or _has_set(capture, "showwarning"):
        raise GraphBreak("the program records its own warnings")
    category = type(message) if isinstance(message, Warning) else category or UserWarning
    if not (isinstance(category, type) and issubclass(category, Warning)):
        native(function, "", category)  # It raises.
    text, sources = capture.call(str, (message,)), capture.sources
    where = _where(capture.stack.frames, capture.numbers.specialize(stacklevel))
    raises = is_error(where, text, category)
    # Filters that the call has copied or changed are guarded already.
    if not (_has_set(capture, "filters") or sources.has_changed(warnings.filters)):
        arguments = ", ".join(map(sources.constant, (where, text, category)))
        subject = f"whether a {category.__name__} is an error"
        capture.guards.equals(f"{sources.constant(is_error)}({arguments})", raises, subject)
    elif isinstance(where, int) and any(each[0] == "error" for each in warnings.filters):
        raise GraphBreak("the program filters a warning that it blames on its caller")
    if not isinstance(message, Warning):
        message = capture.call(category, (message,)) if raises else text
    if raises:
        raise program_error(message)
    # A custom backward's warning comes with the compiled forward pass.
    effects = capture.side_effects
    (effects.defer if effects.allowed == "none" else effects.perform)(
        warn_from, where, message, category
    )


def filters_mutated() -> None:
    warnings._filters_mutated()  # type: ignore[attr-defined]


@calls_of(*(getattr(_warnings, name) for name in dir(_warnings) if "filters_mutated" in name))
def filters_changed(capture: Capture, function: Any) -> None:
    capture.side_effects.perform(filters_mutated)


@calls_of(*(getattr(_warnings, name) for name in dir(_warnings) if name.endswith("e_lock")))
def lock_filters(capture: Capture, function: Any) -> None:
    """Python 3.14 takes and releases this lock around writes that the epilogue replays."""
