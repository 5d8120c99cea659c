"""One command buffer: its program for driver.h, its scratch memory, and its launch."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunderlab import _torch
from thunderlab.executors.command_buffers.commands import DOUBLES, Command, address_of
from thunderlab.executors.kernel.autotune import is_deterministic
from thunderlab.executors.kernel.c_calls import Address
from thunderlab.executors.kernel.launcher import KnownLayouts, conform
from thunderlab.executors.kernel.prebuilt import CountedReference
from thunderlab.executors.kernel.reference import Tensors
from thunderlab.executors.native import buffers
from thunderlab.ir import Kernel, Trace, Value
from thunderlab.util import phases
from thunderlab.util.trampoline import Trampoline

_ALIGNMENT = 64
# Between large values, whose equal elements would else compete for one set of the CPU's cache.
_PAGE, _STAGGER = 4096, 5 * _ALIGNMENT
_WORD = 8
_data_ptr, _call, _threads = torch.Tensor.data_ptr, operator.call, torch.get_num_threads


class _Place(NamedTuple):
    """A byte of one of the launch's tensors, or of the program's own words if `tensor` is -1."""

    tensor: int
    offset: int


class _Scratch:
    """Hands out parts of one tensor. The part that was freed last is likeliest to be cached."""

    def __init__(self, tensor: int) -> None:
        self._tensor, self.nbytes = tensor, 0
        self._free: dict[int, list[_Place]] = {}
        self._sizes: dict[_Place, int] = {}

    def take(self, nbytes: int) -> _Place:
        size = nbytes + -nbytes % _ALIGNMENT + _STAGGER * (nbytes >= _PAGE)
        if self._free.get(size):
            return self._free[size].pop()
        self._sizes[place := _Place(self._tensor, self.nbytes)] = size
        self.nbytes += size
        return place

    def free(self, place: _Place) -> None:
        if place in self._sizes:
            self._free.setdefault(self._sizes[place], []).append(place)


class _ProgramWriter:
    """Writes a `struct program` of driver.h."""

    def __init__(self) -> None:
        self._data: list[int | _Place] = []
        self._commands: list[list[int | _Place]] = []

    def add(self, command: Command, places: Sequence[_Place]) -> None:
        function, arguments, _ = command.call
        integers = [self._word(x, places) for x in arguments if not isinstance(x, float)]
        doubles = array("d", (x for x in arguments if isinstance(x, float))).tobytes()
        bits = array("l", doubles.ljust(DOUBLES * _WORD, b"\0"))
        self._commands.append([address_of(function), len(integers), *bits, *integers])

    def _word(self, argument: Any, places: Sequence[_Place]) -> int | _Place:
        if isinstance(argument, int):
            return argument
        if isinstance(argument, Address):
            return places[argument.position]
        start = _Place(-1, len(self._data) * _WORD)
        if isinstance(argument, bytes):
            self._data += array("l", argument + bytes(-len(argument) % _WORD))
        else:
            self._data += [self._word(each, places) for each in argument]
        return start

    def finish(self) -> bytes:
        words = [*self._data, *(word for command in self._commands for word in command)]
        pairs = [(at, word.tensor) for at, word in enumerate(words) if isinstance(word, _Place)]
        program = array("l", (len(self._commands), len(self._data), len(words), len(pairs)))
        program.extend(word.offset if isinstance(word, _Place) else word for word in words)
        program.extend(number for pair in pairs for number in pair)
        return program.tobytes()


def _program_for(commands: Sequence[Command], tensors: Sequence[Any]) -> tuple[bytes, int]:
    """Also the bytes of scratch memory, which is the tensor after these values."""
    places = {value: _Place(at, 0) for at, value in enumerate(tensors)}
    scratch, writer = _Scratch(len(tensors)), _ProgramWriter()
    last_use: dict[Value, int] = {}
    for at, command in enumerate(commands):
        last_use |= dict.fromkeys(command.node.outputs, at)
        last_use |= {each.source: at for each in command.operands}
    for at, command in enumerate(commands):
        sources, results = [each.source for each in command.operands], command.node.outputs
        read = [
            _Place(places[x].tensor, places[x].offset + each.offset * x.dtype.itemsize)
            for x, each in zip(sources, command.operands, strict=True)
        ]
        places |= {x: scratch.take(x.tensor_type.nbytes) for x in results if x not in places}
        own = [scratch.take(each.nbytes) for each in command.call.allocated[len(results) :]]
        writer.add(command, [*read, *(places[x] for x in results), *own])
        dying = [places[x] for x in dict.fromkeys((*sources, *results)) if last_use[x] == at]
        for place in (*own, *dying):
            scratch.free(place)
    return writer.finish(), scratch.nbytes


class CommandBuffer:
    """`run` computes `region`. Its nodes run one by one for any call that the commands cannot take.

    `agrees` says whether the first results had the same bits as theirs, once that is known.
    """

    def __init__(self, commands: Sequence[Command], region: Trace, driver: ctypes.CDLL) -> None:
        self.region = region
        self.agrees: bool | None = None
        self._one_by_one, self._known = CountedReference(region), KnownLayouts()
        self._program, scratch = _program_for(commands, (*region.inputs, *region.outputs))
        results = [x.tensor_type for x in region.outputs if x is not None]
        self._allocators = [buffers.allocator(t.shape, t.strides, t.dtype) for t in results]
        # Not from the pool, where its size would displace those of the results.
        self._allocators.append(
            functools.partial(_torch.empty_strided_cpu, (scratch,), (1,), torch.uint8)
        )
        self._pack = struct.Struct(f"{len(region.inputs) + len(self._allocators)}P").pack
        self._driver = driver.run_commands
        ops = (command.node.op for command in commands)
        self._is_autotuned = any(isinstance(op, Kernel) and op.executor == "gemm" for op in ops)
        self.run = Trampoline(self._first_run)

    def _launch(self, *given: torch.Tensor) -> Tensors:
        tensors = given if self._known.match(*given) else self._conformed(given)
        if tensors is None or (self._is_autotuned and is_deterministic()):
            return self._one_by_one(*given)
        made = [*map(_call, self._allocators)]
        if self._driver(self._program, self._pack(*map(_data_ptr, (*tensors, *made))), _threads()):
            return self._one_by_one(*given)  # It raises eager's error, if there is one.
        del made[-1]
        return made

    def _conformed(self, given: Tensors) -> Tensors | None:
        if not all(map(_is_plain, given)):
            return None
        tensors: list[Any] = [
            conform(tensor, x.tensor_type)
            for tensor, x in zip(given, self.region.inputs, strict=True)
        ]
        if all(map(operator.is_, tensors, given)):
            self._known.learn(*given)
        return None if any(each is None for each in tensors) else tensors

    def _first_run(self, *given: torch.Tensor) -> Tensors:
        expected, calls = self._one_by_one.run(*given), self._one_by_one.calls
        with phases.compiling():
            pairs = zip(self._launch(*given), expected, strict=True)
            self.agrees = calls == self._one_by_one.calls and all(
                torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs
            )
        self.run.to(self._launch if self.agrees else self._one_by_one.run)
        return expected


def _is_plain(tensor: torch.Tensor) -> bool:
    """A gradient may be a subclass's, be batched by `vmap`, or be zeros without memory."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _torch.has_storage(tensor)
    return is_ordinary and not tensor._is_zerotensor()
