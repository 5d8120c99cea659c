"""One call of a program, forward and backward, on stand-ins for all that it could change."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from thunderlab import _torch
from thunderlab.autodiff.partitioner import BackwardPart
from thunderlab.autodiff.segments import Segment
from thunderlab.distributed import activity, transfers
from thunderlab.distributed.collectives import WAIT, Collective, communicates
from thunderlab.distributed.native_collectives import intercepting
from thunderlab.executors.command_buffers import warming
from thunderlab.ir import (
    FREE,
    CheckFailed,
    Kind,
    Node,
    Sizes,
    TensorType,
    Trace,
    Value,
    concrete,
    sizes_among,
    symbols_in,
    values_in,
)
from thunderlab.ir.interpreter import Interpreter, Observer, Schedule, run_trace, schedule
from thunderlab.ops.differentiation import DROP_GRADIENTS, takes_gradients
from thunderlab.ops.state import CUSTOM_GRADIENT, GRADIENT_HOOK, Box
from thunderlab.report.profile.reference import Rehearsal, eager_reference, timed_reference
from thunderlab.runtime import usage
from thunderlab.runtime.pipeline import Program
from thunderlab.util import phases
from thunderlab.util.rng import drawing_from, generator_states, restore_generators

# Tensors by name: "output 0", "new value of cache", "gradient of weight".
Results: TypeAlias = dict[str, torch.Tensor]
Progress: TypeAlias = Callable[[str, float], None]

_SLOW_NODE = 2e-4  # Seconds. A launch from Python is a few hundredths of that.


NO_RESULTS = "A replay lacks the other ranks' data, so its results cannot be checked."


def _types(trace: Trace) -> set[TensorType]:
    values = [*trace.inputs, *(value for node in trace.nodes for value in node.outputs)]
    return {value.type for value in values if value.type is not None}


def main_device(trace: Trace) -> torch.device:
    accelerators = {each.device for each in _types(trace) if each.device.type != "cpu"}
    return min(accelerators, key=str, default=torch.device("cpu"))


def precision_of(trace: Trace) -> torch.dtype:
    """The narrowest floating dtype that it computes in."""
    floats = {each.dtype for each in _types(trace) if each.dtype.is_floating_point}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def outside_effect(program: Program) -> Node | None:
    """A node that must not run an extra time, and for which a replay has no stand-in."""
    for node in program.forward_stages[0].nodes:
        if (op := node.op) is WAIT or isinstance(op, Collective):
            continue
        has_stand_in = op.random or op in (GRADIENT_HOOK, DROP_GRADIENTS)
        if op.kind is Kind.OPAQUE and op.effect and not has_stand_in:
            return node
    return None


def has_custom_backward(program: Program) -> bool:
    """Then the backward pass is not replayed: it is the user's code, and may do anything."""
    is_custom = any(node.op is CUSTOM_GRADIENT for node in program.forward_stages[0].nodes)
    return is_custom and program.backward is not None


def _refuse(family: str) -> None:
    raise ValueError(f"A replay would call {family}, which the other ranks do not expect.")


@contextlib.contextmanager
def _alone(program: Program) -> Iterator[None]:
    """No other rank is involved: a trace's collectives give stand-ins, and any other is refused."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    guard = intercepting(_refuse) if is_distributed else contextlib.nullcontext()
    with activity.paused(), transfers.silenced(), guard:
        try:
            yield
        except (RuntimeError, IndexError) as error:
            if not communicates(program.shared.captured):
                raise
            raise ValueError(
                f"Without the other ranks' data, a replay raises {error!r}."
            ) from error


@contextlib.contextmanager
def _uncounted(program: Program) -> Iterator[None]:
    """A replay's time is no part of the real calls'."""
    backward, observer = program.backward, usage.thread.observer
    counted = backward.usage if backward else None
    try:
        usage.thread.observer = None
        if backward is not None:
            backward.usage = None
        yield
    finally:
        usage.thread.observer = observer
        if backward is not None:
            backward.usage = counted


@contextlib.contextmanager
def profiling(
    program: Program, inputs: Sequence[Any], random_state: torch.Tensor | None = None
) -> Iterator[ProfilingRun]:
    """Sets the modes that traces expect, and puts the random number generators back.

    It draws from `random_state`, which is the CPU generator's, or else from the present one.
    """
    # A replay rebinds the sizes that depend on data, and a pending backward pass reads the call's.
    inputs = [copy.copy(each) if type(each) is Sizes else each for each in inputs]
    with (
        sizes_among(inputs),
        _alone(program),
        _uncounted(program),
        drawing_from(generator_states() if program.is_random else []),
        torch.inference_mode(False),
        torch.no_grad(),
        _torch.DisableAutocast(),
    ):
        if random_state is not None and program.is_random:
            torch.set_rng_state(random_state)
        try:
            yield ProfilingRun(program, inputs)
        except CheckFailed as failure:
            raise ValueError(
                f"The replay no longer takes the captured path ({failure}). It depends on weights "
                "that have changed, on random numbers, or on other ranks."
            ) from None


class ProfilingRun:
    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self.program = program
        self.captured = program.forward_stages[0]
        self.communicates = communicates(self.captured)
        self._reference = eager_reference(self.captured)
        self.backward_stages = [] if has_custom_backward(program) else program.backward_stages()
        self.originals = list(inputs)
        self.names = self.captured.listing().value_names
        self.device, self.precision = main_device(self.captured), precision_of(self.captured)

        self._restorers: list[Callable[[], object]] = []
        if program.is_random:
            states = generator_states()
            self._restorers.append(lambda: restore_generators(states))
        self._copies: dict[int, torch.UntypedStorage] = {}
        # Parameters require gradients even in a call that has no backward pass.
        flags = program.differentiation.inputs if program.backward else ()
        self.sources = [at for at, flag in enumerate(flags) if flag]
        self.inputs = [self._stand_in(position, item) for position, item in enumerate(inputs)]
        self._generator = torch.Generator().manual_seed(0)
        self.sizes = sizes_among(inputs)
        if any(symbol.unbacked for symbol in symbols_in(self.captured.nodes)):
            # The inputs may be a later call's, and so give these symbols other values.
            self.run_stage(self.captured, Observer())
            self.reset()
        self.cotangents = {
            position: self.cotangent(value)
            for position in self._seeded_outputs()
            if (value := self.captured.outputs[position]) is not None
        }
        self._schedules: dict[Trace, list[Schedule]] = {}

    def _stand_in(self, position: int, item: Any) -> Any:
        if isinstance(item, Box):
            hook = Box()
            hook.content = lambda grad: grad
            return hook
        if type(item) is list:
            return []
        if isinstance(item, torch.Generator):
            generator, state = torch.Generator(item.device), item.get_state()
            self._restorers.append(lambda: generator.set_state(state))
            return generator.set_state(state)
        if not isinstance(item, torch.Tensor):
            return item
        # A new leaf, so that no gradient and no hook of the user's is touched.
        tensor = item.detach()
        if position in self.program.shared.overwritten:
            storage = item.untyped_storage()
            if storage.data_ptr() not in self._copies:
                clone = self._copies[storage.data_ptr()] = storage.clone()
                self._restorers.append(lambda: clone.copy_(storage))
            window = item.storage_offset(), item.shape, item.stride()
            tensor = tensor.new_empty(0).set_(self._copies[storage.data_ptr()], *window)
        is_source = self.program.shared.trains and self.program.differentiation.inputs[position]
        return tensor.requires_grad_() if is_source else tensor

    @property
    def changes_state(self) -> bool:
        return bool(self._restorers)

    def reset(self) -> None:
        """Undo the writes and the random draws of the last run."""
        for restore in self._restorers:
            restore()

    def detached_inputs(self) -> list[Any]:
        return [item.detach() if isinstance(item, torch.Tensor) else item for item in self.inputs]

    def run_stage(self, stage: Trace, observer: Observer, seeds: Sequence[Any] = ()) -> list[Any]:
        """Until its formulas are in place, torch's engine runs a whole step's backward pass."""
        if not takes_gradients(stage):
            return run_trace(stage, [*self.detached_inputs(), *seeds], observer)
        with torch.enable_grad():
            return run_trace(eager_reference(stage), self.inputs, observer)

    def cotangent(self, value: Value) -> torch.Tensor:
        """One for a loss. Otherwise random, as a constant would cancel in norms and softmax."""
        form = concrete(value.tensor_type)
        tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)
        if 0 in form.strides:
            tensor = tensor.new_empty(form.shape)
        if form.numel == 1:
            return tensor.fill_(1)
        noise = torch.randn(form.shape, generator=self._generator, device="cpu")
        return tensor.copy_(noise.mul_(max(form.numel, 1) ** -0.5))

    def _parts(self) -> list[tuple[Segment, BackwardPart]]:
        """Each segment with its part of the backward trace, in the order in which they run."""
        assert self.program.backward is not None
        pairs = zip(self.program.shared.segments, self.program.backward.split.parts, strict=True)
        return list(pairs)[::-1]

    def _seeded_outputs(self) -> list[int]:
        """The outputs whose gradient the backward pass takes from outside."""
        if not self.backward_stages:
            return []
        stage = self.backward_stages[1]
        read = {*stage.users(), *stage.outputs}
        seeded: set[Value] = set()
        reached: set[Value] = set()
        for segment, part in self._parts():
            exits = zip(segment.exits, part.cotangents, strict=True)
            seeded.update(v for v, cotangent in exits if cotangent in read and v not in reached)
            entries = zip(segment.entries, stage.outputs[part.outputs], strict=True)
            reached.update(value for value, gradient in entries if gradient is not None)
        return sorted(at for value, at in self.program.shared.results.items() if value in seeded)

    def compiled(self, program: Program | None = None) -> tuple[Sequence[Any], Sequence[Any]]:
        """The outputs and the gradients, as a real call computes them."""
        outputs = (program or self.program).run(*self.inputs)
        return outputs, self.gradients(outputs, self.inputs)

    def warm_up(self, program: Program, between_runs: Callable[[], None]) -> None:
        """Run it until it has its command buffers, unless it is too slow for them to matter.

        `between_runs` may raise to cancel.
        """
        if self.device.type != "cpu" or not warming.can_warm(program.setup.available):
            return
        for _ in range(warming.WARM_AT):
            between_runs()
            self.reset()
            started = phases.running_time()
            self.compiled(program)
            if phases.running_time() - started > _SLOW_NODE * len(program.final.nodes):
                break
        self.reset()

    def eager(
        self, observer: Observer, inputs: Sequence[Any] | None = None, trace: Trace | None = None
    ) -> tuple[Any, Any]:
        """The same from the captured operations, which torch runs and differentiates."""
        inputs = self.inputs if inputs is None else inputs
        with torch.enable_grad():
            outputs = run_trace(trace or self._reference, inputs, observer)
        observer.phase = "backward"
        return outputs, self.gradients(outputs, inputs)

    @functools.cached_property
    def timed_reference(self) -> Trace:
        if not any(node.op.kind in (Kind.WRITE, Kind.CHECK) for node in self.captured.nodes):
            return self._reference
        rehearsal = Rehearsal()
        self.reset()
        with torch.enable_grad():
            run_trace(self._reference, self.inputs, rehearsal)
        self.reset()
        return timed_reference(self.captured, rehearsal)

    def eager_at_speed(self) -> Callable[[], object]:
        """A call like `eager`, without the cost of stepping."""
        trace, nodes = self.timed_reference, []
        for node, dying in schedule(trace.nodes, {*trace.inputs, *trace.outputs}):
            nodes += [node, Node(FREE, tuple(dying), {}, ())] if dying else [node]
        forward = Trace(trace.name, trace.inputs, tuple(nodes), trace.outputs).to_callable()
        if not self.program.shared.trains:
            return lambda: forward(*self.inputs)

        def call() -> object:
            with torch.enable_grad():
                outputs = forward(*self.inputs)
            return outputs, self.gradients(outputs, self.inputs)

        return call

    def gradients(self, outputs: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        """`outputs` is indexed by the positions of those that are seeded."""
        seeded = [at for at in self.cotangents if outputs[at].requires_grad]
        if not seeded:
            return [None] * len(self.sources)
        return torch.autograd.grad(
            [outputs[at] for at in seeded],
            [inputs[at] for at in self.sources],
            [self.cotangents[at] for at in seeded],
            allow_unused=True,
        )

    def named(
        self, outputs: Sequence[Any], gradients: Sequence[Any], inputs: Sequence[Any] | None = None
    ) -> Results:
        inputs = self.inputs if inputs is None else inputs
        names = [value.name or self.names[value] for value in self.captured.inputs]
        if len(set(names)) < len(names):
            names = [self.names[value] for value in self.captured.inputs]
        results = {f"output {position}": item for position, item in enumerate(outputs)}
        for position in self.program.written_inputs:
            results[f"new value of {names[position]}"] = inputs[position].detach().clone()
        for position, gradient in zip(self.sources, gradients, strict=False):
            results[f"gradient of {names[position]}"] = gradient
        return {k: item.detach() for k, item in results.items() if isinstance(item, torch.Tensor)}

    def stepwise(
        self, observer: Observer, forward: Trace | None = None, backward: Trace | None = None
    ) -> tuple[list[Any], list[Any]]:
        """The outputs and the gradients, node by node. The stages default to the final ones."""
        observer.phase = "forward"
        forward = forward or self.program.forward_stages[-1]
        returned = run_trace(forward, self.detached_inputs(), observer)
        outputs = returned[: self.program.output_count]
        if not self.cotangents:
            return outputs, []
        observer.phase = "backward"
        interpreter = Interpreter(observer)
        for _, part in self._parts():
            interpreter.bind(part.saved_inputs, [returned[position] for position in part.saved])
        # From here on, only the backward pass holds what was saved for it.
        held = dict(zip(forward.outputs, returned, strict=True))
        for value in held.keys() - {*forward.inputs, *forward.outputs[: len(outputs)]}:
            observer.drop(held[value])
        del held, returned
        return outputs, self._step_backward(interpreter, backward or self.backward_stages[-1])

    def _step_backward(self, interpreter: Interpreter, stage: Trace) -> list[Any]:
        """Does autograd's job of handing each segment's gradients to the ones before it."""
        prepared, totals = self.program.shared.prepared, Interpreter(interpreter.observer)
        results = {position: value for value, position in self.program.shared.results.items()}
        seeds = [results[position] for position in self.cotangents]
        totals.bind(seeds, self.cotangents.values())
        for (segment, part), steps in zip(self._parts(), self._by_part(stage), strict=True):
            given = [totals.items.get(value) for value in segment.exits]
            gradients = stage.outputs[part.outputs]
            if any(gradient is not None for gradient in gradients):
                interpreter.bind(part.cotangents, given)
                del given
                totals.release(segment.exits)
                # Only a kernel that spans two segments reads a cotangent that has not arrived.
                early = {v for node, _ in steps for v in node.inputs if v.producer is None}
                early = {value for value in early if interpreter.items.get(value) is None}
                interpreter.bind(early, [self.cotangent(v) if v.type else None for v in early])
                interpreter.run(steps)
                _accumulate(totals, segment.entries, interpreter.read(gradients))
            interpreter.release((*part.saved_inputs, *part.cotangents, *values_in(gradients)))
        return [totals.items.get(prepared.inputs[position]) for position in self.sources]

    def _by_part(self, stage: Trace) -> list[Schedule]:
        if stage not in self._schedules:
            parts = [part for _, part in self._parts()]
            turn = {
                v: at
                for at, p in reversed(list(enumerate(parts)))
                for v in stage.outputs[p.outputs]
            }
            nodes = [node for node in stage.nodes if node.op.kind is not Kind.FREE]
            turns = {}
            for node in reversed(nodes):
                turns[node] = min(
                    (turn[v] for v in node.outputs if v in turn), default=len(parts) - 1
                )
                for value in node.inputs:
                    turn[value] = min(turn.get(value, len(parts)), turns[node])
            steps = schedule(sorted(nodes, key=turns.__getitem__), set(stage.outputs))
            self._schedules[stage] = [
                [step for step in steps if turns[step[0]] == at] for at in range(len(parts))
            ]
        return self._schedules[stage]


def _accumulate(totals: Interpreter, values: Sequence[Value], gradients: Sequence[Any]) -> None:
    for value, gradient in zip(values, gradients, strict=True):
        if gradient is not None:
            earlier = totals.items.get(value)
            totals.release([value])
            totals.bind([value], [gradient if earlier is None else earlier + gradient])
