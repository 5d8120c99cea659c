"""Random number generators, which nodes of the trace make, seed and draw from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from thunderlab.capture.fallback import GraphBreak, native
from thunderlab.capture.guards.deep_guards import guard_deeply
from thunderlab.capture.guards.native_calls import call_as_constant
from thunderlab.capture.vm.rule_tables import calls_of, instead_of, methods_of
from thunderlab.ir import TensorType, Value, emit
from thunderlab.ops.opaque import generator_call
from thunderlab.util.rng import default_generators

if TYPE_CHECKING:
    from thunderlab.capture.context import Capture


def _new_generator(device: torch.device) -> tuple[torch.Generator]:
    return (torch.Generator(device),)


class Generators:
    """The generators that the call draws from, and their values in the trace."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.values: dict[int, tuple[torch.Generator, Value]] = {}

    def before_draw(self) -> None:
        self.capture.side_effects.permit()
        self.capture.stack.progress += 1
        self._keep(default_generators())

    def _keep(self, generators: Iterable[torch.Generator]) -> None:
        if self.capture.earlier is not None:
            with self.capture.tensors.paused():
                self.capture.earlier.keep_generators(generators)

    def value(self, generator: torch.Generator) -> Value:
        key = generator._cdata  # type: ignore[attr-defined]
        if key not in self.values:
            sources = self.capture.sources.by_id.values()
            source = next(
                (s for s in sources if type(s.value) is torch.Generator and s.value._cdata == key),  # type: ignore[attr-defined]
                None,
            )
            if source is None:
                raise GraphBreak("a random number generator comes from C code")
            self.capture.sources.slot(source.value, vars(torch.Generator)["device"])
            self._keep([source.value])
            value = self.capture.tensors.add_input(source.value, source.name, source.label)
            self.values[key] = generator, value
        return self.values[key][1]


@calls_of(torch.Generator)
def make_generator(capture: Capture, _: Any, device: Any = "cpu") -> torch.Generator:
    generator: torch.Generator = native(torch.Generator, device)
    capture.breaks.note_made(generator)
    capture.origins.update()
    (value,) = emit(generator_call(_new_generator, "generator"), (generator.device,), [None])
    capture.generators.values[generator._cdata] = generator, value  # type: ignore[attr-defined]
    return generator


@methods_of(torch.Generator)
def generator_method(capture: Capture, method: Any, generator: Any, *args: Any) -> Any:
    name, tensors = method.__name__, capture.tensors
    if name not in ("get_state", "set_state", "manual_seed"):
        raise GraphBreak(f"the program calls `Generator.{name}`")
    guard_deeply(capture, args, "data")
    operands = [
        tensors.value(each) if isinstance(each, torch.Tensor) else capture.numbers.specialize(each)
        for each in args
    ]
    operands.insert(0, capture.generators.value(generator))
    capture.generators.before_draw()
    tensors.note_draw()
    with tensors.paused():
        result = native(method, generator, *args)
    capture.origins.update()
    state = TensorType.of(result) if name == "get_state" else None
    value = emit(generator_call(method, name), operands, state)
    if state is not None:
        tensors.bind(result, value)
    return result


@instead_of("torch.random", "manual_seed")
def seed_everything(capture: Capture, function: Any, seed: Any) -> torch.Generator:
    seed = capture.numbers.specialize(capture.call(int, (seed,)))
    capture.generators.before_draw()
    capture.tensors.note_draw()
    generator = call_as_constant(capture, function, seed)
    capture.origins.update()
    emit(generator_call(function, "manual_seed"), (seed,), None)
    return capture.sources.read(generator, capture.sources.constant(generator), "default generator")  # type: ignore[no-any-return]
