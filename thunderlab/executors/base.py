"""What the pipeline asks of a back end."""

from __future__ import annotations

from dataclasses import dataclass

from thunderlab.ir import Node, Trace
from thunderlab.transforms.base import Transform


@dataclass(frozen=True)
class Context:
    """What an executor may know beyond the trace.

    `unfused` holds ids of nodes that the user took out of fusion: leave them to the next executor.
    `scratch_outputs` holds the positions of outputs that the user never sees (tensors saved for
    the backward pass), which may have any layout and may alias anything.
    `following` holds the available executors after the one that is asked.
    `inputs_overlap` says whether an input that is written shares memory with another.
    `is_deterministic` says whether the program was captured under deterministic algorithms. A view
    or a switch may claim it at any later time, so torch's present setting says nothing.
    """

    unfused: frozenset[int] = frozenset()
    scratch_outputs: frozenset[int] = frozenset()
    following: tuple[Executor, ...] = ()
    inputs_overlap: bool = False
    is_deterministic: bool = False


class Executor:
    """Replaces the nodes that it claims with `Kernel` nodes, and records its decisions."""

    name: str
    description = ""
    # Runs after the transforms, to set its operations aside before gradients and decomposition.
    marking: Transform | None = None

    def __repr__(self) -> str:
        return f"<thunderlab executor {self.name!r}>"

    def unavailable_reason(self) -> str | None:
        """Why it cannot run on this machine, in words for the user."""
        return None

    @property
    def fuses(self) -> bool:
        """Whether it ever wants a composite's parts."""
        return type(self).wants_parts is not Executor.wants_parts

    def wants_parts(self, node: Node) -> bool:
        """Whether it would fuse this composite node's primitives. Only then is it decomposed.

        Asked of a primitive too: only what would be fused is recomputed in the backward pass.
        """
        return False

    def wants_channels_last(self, node: Node) -> bool:
        """Whether this is a convolution, or its gradient, that it runs faster on such images."""
        return False

    def anticipate(self, node: Node) -> None:
        """Capture has just recorded this library node. It may start a build, and nothing else."""

    def claim(self, trace: Trace, context: Context) -> Trace:
        """The next stage, made with a `Rewriter`. Earlier executors' kernels stay as they are."""
        raise NotImplementedError
