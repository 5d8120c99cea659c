"""What the pipeline asks of a transform that the user may switch on."""

from __future__ import annotations

from thunderlab.ir import Trace


class Transform:
    """Rewrites the forward trace before gradients are taken. It is a stage and a switch.

    Say `keeps_order` if it moves no read past a write. Writes into a cache then stay in place.
    Say `rounds` if it gives up accuracy on purpose, which `check=True` then accepts.
    """

    name: str
    description = ""
    keeps_order = False
    rounds = False

    def __repr__(self) -> str:
        return f"<thunderlab transform {self.name!r}>"

    def __call__(self, trace: Trace) -> Trace:
        """The next stage, made with a `Rewriter`, with the same inputs and output types."""
        raise NotImplementedError
