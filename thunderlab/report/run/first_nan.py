"""Names the operation and the line at which a run's first NaN began, while its data still exists.

Compiled calls are replayed on their real inputs. Of the code between them only autograd's graph is
left, so its operations are judged by the tensors that they saved.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from thunderlab.ir import SourceLine
from thunderlab.recording.nan_watch import Cause, PendingCall, Sighting, pending_call
from thunderlab.report.profile.flaws import Culprit, flaw_of, flawed_input, follow_flaws, place_of
from thunderlab.report.profile.footprint import NEGLIGIBLE_BYTES
from thunderlab.report.profile.profiling_run import ProfilingRun, outside_effect, profiling
from thunderlab.runtime.interception import compiling_modules
from thunderlab.util.paths import LIBRARY_FOLDERS

_LINES_SEARCHED = 30
_MAX_NAMED = 3
# These make NaN or infinity only from the like, forward and backward.
_HARMLESS = re.compile(
    r"(add|sub|rsub|neg|sum|mean|view|unsafe_view|reshape\w*|t|transpose|permute|slice|select|index"
    r"|cat|stack|expand|squeeze|unsqueeze|clone|alias|to_copy|abs|relu|where|masked_fill)"
)
_SPELLINGS = {"div": "/", "pow": r"\*\*", "mul": r"\*", "reciprocal": "/"}


def explain(sighting: Sighting) -> Cause:
    """It never raises: the user's loop has to go on."""
    try:
        with compiling_modules(None):
            return _explain(sighting)
    except Exception as error:
        return Cause(f"Looking for its cause raised {type(error).__name__}.")


def _after_the_update(call: PendingCall) -> Cause:
    """Only the inputs that a whole step has left alone can still be looked at."""
    shared = call.program.shared
    for at, (value, item) in enumerate(zip(shared.captured.inputs, call.inputs, strict=True)):
        if at not in shared.overwritten and flaw_of(item) == "NaN":
            return Cause(f"The input `{value.name}` already holds NaN.", call.line, call.usage.id)
    message = (
        "The step had updated its weights by then, so the operation is not known. To find it, "
        "compile only the model."
    )
    return Cause(message, call.line, call.usage.id)


def _explain(sighting: Sighting) -> Cause:
    if sighting.is_too_late and sighting.call is not None:
        return _after_the_update(sighting.call)
    nodes = _graph(sighting.roots)
    found = (pending_call(node) for node in nodes)
    calls = [each for each in dict.fromkeys([*found, sighting.call]) if each and each.inputs]
    native = [node for node in nodes if _name(node) and pending_call(node) is None]
    in_gradients = sighting.subject == "gradient"
    skipped = False
    for call in reversed(calls) if in_gradients else calls:
        if not _can_replay(call):
            skipped = True
        elif (cause := _in_call(call, calls, in_gradients)) is not None:
            return cause
    if not in_gradients and (cause := _made_by(native, calls)) is not None:
        return cause
    can_guess = sighting.subject != "output" and not skipped
    if can_guess and (cause := _guess(native, calls, in_gradients)) is not None:
        return cause
    if skipped or not calls:
        return Cause("It begins in code that cannot be run again, so the operation is not known.")
    return Cause(
        "Replayed in torch, the step's compiled calls do not give it. A compiled kernel, a "
        "transform or the size of the real gradients may be the cause: try `--executors torch`."
    )


def _can_replay(call: PendingCall) -> bool:
    """Not once it has overwritten its arguments, nor if it writes to much, which is copied."""
    written = call.program.shared.overwritten
    size = sum(call.inputs[at].untyped_storage().nbytes() for at in written)
    has_its_data = not set(written) & set(call.usage.example_inputs.argument_positions)
    return has_its_data and size <= NEGLIGIBLE_BYTES and not outside_effect(call.program)


def _graph(roots: Sequence[torch.Tensor]) -> list[Any]:
    """The autograd nodes behind these tensors, in the order of the forward pass."""
    seen: set[Any] = set()
    pending = [root.grad_fn for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return sorted(seen, key=lambda node: node._sequence_nr())


def _in_call(call: PendingCall, calls: Sequence[PendingCall], in_gradients: bool) -> Cause | None:
    with profiling(call.program, call.inputs, call.random_state) as profiling_run:
        if profiling_run.communicates:
            return None
        flaws = follow_flaws(profiling_run, in_gradients=in_gradients)
        if not flaws.results:
            return None
        given = flawed_input(profiling_run)
        # Masks hold minus infinity on purpose.
        if given and (given[2].what == "NaN" or (not in_gradients and given[1].isposinf().any())):
            return _from_input(call, profiling_run, calls, *given)
        if (cause := flaws.cause) is None:
            return None
        message = f"The first {cause.what} comes from {place_of(cause.node, cause.phase)}."
        return _about(call, cause, message)


def _from_input(
    call: PendingCall,
    profiling_run: ProfilingRun,
    calls: Sequence[PendingCall],
    value: Any,
    item: torch.Tensor,
    reader: Culprit,
) -> Cause:
    name, place = value.name or profiling_run.names[value], place_of(reader.node, "forward")
    if isinstance(item, torch.nn.Parameter):
        message = (
            f"The weight `{name}` already holds {reader.what}, from its initialiser or an earlier "
            f"update. It is first read by {place}."
        )
        return _about(call, reader, message)
    native = [node for node in _graph([item]) if _name(node) and pending_call(node) is None]
    if (made := _made_by(native, calls)) is not None:
        return made
    message = f"The input `{name}` already holds {reader.what}. It is first read by {place}."
    return _about(call, reader, message)


def _about(call: PendingCall, culprit: Culprit, message: str) -> Cause:
    stack = [line for origin in culprit.node.origins[:1] for line in origin.stack]
    own = [line for line in stack if not line.filename.startswith(LIBRARY_FOLDERS)]
    line = own[-1] if own else call.line
    if line is not None and line.place not in message:
        message += f" Your code reaches it at {line.place}."
    phase = "backward" if culprit.phase == "backward" else "forward"
    return Cause(message, line, call.usage.id, culprit.node, phase)  # type: ignore[arg-type]


def _name(node: Any) -> str:
    """ "mse_loss" for MseLossBackward0. Empty for a leaf's node and for a compiled call's."""
    match = re.fullmatch(r"(\w+?)Backward\d*", type(node).__name__)
    if match is None or match[1] == "Compiled":
        return ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match[1]).lower()


def _saved(node: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Not those that a hook packed: unpacking could run a checkpoint again."""
    for attribute in dir(node):
        name = attribute.removeprefix("_raw_saved_")
        raw = getattr(node, attribute) if name != attribute else ()
        is_plain = not isinstance(raw, tuple) and raw.unpack_hook is None
        if is_plain and isinstance(item := getattr(node, f"_saved_{name}"), torch.Tensor):
            yield name, item.detach()


def _result_of(node: Any, saved: dict[str, torch.Tensor]) -> Any:
    """The node's result, if it saved that or all that it takes to compute it."""
    if "result" in saved:
        return saved["result"]
    name = _name(node)
    if name == "div" and "other" in saved:
        return saved.get("self", 1) / saved["other"]
    if name == "pow" and "self" in saved and hasattr(node, "_saved_exponent"):
        return saved["self"] ** node._saved_exponent
    is_unary = re.fullmatch(r"log(2|10|1p|it)?|a(cos|sin|cosh|tanh)|cosh|sinh|lgamma|erfinv", name)
    return getattr(torch, name)(saved["self"]) if is_unary and "self" in saved else None


def _made_by(nodes: Sequence[Any], calls: Sequence[PendingCall]) -> Cause | None:
    for node in nodes:
        saved, name = dict(_saved(node)), _name(node)
        flawed = [(key, flaw) for key, each in saved.items() if (flaw := flaw_of(each))]
        if given := next((each for each in flawed if each[0] != "result"), None):
            if given[1] == "NaN" or given[0] == "target":
                what = "target" if given[0] == "target" else "operand"
                return _native(f"The {what} of {name} already holds {given[1]}", [name], calls)
        elif flaw := flaw_of(_result_of(node, saved)):
            return _native(f"The first {flaw} comes from {name}", [name], calls)
    return None


def _guess(nodes: Sequence[Any], calls: Sequence[PendingCall], in_gradients: bool) -> Cause | None:
    names = [*dict.fromkeys(map(_name, reversed(nodes)))]
    suspects = [name for name in names if not _HARMLESS.fullmatch(name)] or names
    if not suspects:
        return None
    more = " or another operation" if len(suspects) > _MAX_NAMED else ""
    where = "the backward pass of " if in_gradients else "or beside "
    start = f"It probably begins in {where}{' or '.join(suspects[:_MAX_NAMED])}{more}"
    return _native(start, suspects[:_MAX_NAMED], calls)


def _native(start: str, names: Sequence[str], calls: Sequence[PendingCall]) -> Cause:
    """Autograd keeps no lines, so look for the operation's name from the last call's line on."""
    last = next((call.line for call in reversed(calls) if call.line), None)
    if last is None:
        return Cause(f"{start}, which was not compiled.")
    for name in names:
        spelling = re.compile(f"{name}|{_SPELLINGS.get(name, name)}")
        for number in range(last.line, last.line + _LINES_SEARCHED):
            if spelling.search(linecache.getline(last.filename, number).partition("#")[0]):
                line = SourceLine(last.filename, number, last.function)
                return Cause(f"{start}, which was not compiled ({line.place} names it).", line)
    return Cause(f"{start}, which was not compiled and ran near the call at {last.place}.", last)
