"""Saves and restores the states of random number generators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from thunderlab import _torch

GeneratorStates: TypeAlias = list[tuple[torch.Generator, torch.Tensor]]


def default_generators() -> tuple[torch.Generator, ...]:
    """The CPU's, Apple's GPU's, and those of CUDA and XPU once they are initialised."""
    apple = (_torch.get_default_mps_generator(),) if torch.backends.mps.is_available() else ()
    gpus = (*torch.cuda.default_generators, *torch.xpu.default_generators, *apple)
    return (torch.default_generator, *gpus)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).default_generators[device.index]  # type: ignore[no-any-return]
    return _torch.get_default_mps_generator() if device.type == "mps" else torch.default_generator


def states_of(generators: Iterable[torch.Generator]) -> GeneratorStates:
    return [(generator, generator.get_state()) for generator in generators]


def generator_states(inputs: Iterable[Any] = ()) -> GeneratorStates:
    """The states of the default generators, and of any among a call's `inputs`."""
    return states_of([*default_generators(), *(x for x in inputs if type(x) is torch.Generator)])


def restore_generators(states: GeneratorStates) -> None:
    for generator, state in states:
        generator.set_state(state)


@contextmanager
def drawing_from(states: GeneratorStates) -> Iterator[None]:
    """The block draws from `states`. Afterwards the generators are as they were before it."""
    present = states_of(generator for generator, _ in states)
    try:
        restore_generators(states)
        yield
    finally:
        restore_generators(present)
