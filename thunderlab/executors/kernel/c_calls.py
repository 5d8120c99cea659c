"""The C call behind a launcher, as data, so that a command buffer can make it without Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from thunderlab.ir import TensorType


class Address(NamedTuple):
    """Of a tensor, by its position among the call's inputs and then what it allocates."""

    position: int


# Bytes and lists are passed by their address. In a list, 0 is a null pointer.
Argument: TypeAlias = int | float | bytes | Address | list[Address | int]


class CCall(NamedTuple):
    """`function` takes the number of threads last, and returns non-zero if it has no result.

    It reads inputs that are laid out as their types say. `allocated` begins with its results.
    """

    function: Any
    arguments: Sequence[Argument]
    allocated: Sequence[TensorType]


def described(launch: Callable[..., Any], call: CCall) -> Callable[..., Any]:
    vars(launch)["c_call"] = call
    return launch
