"""Float sums whose number of terms only the call knows.

Summing in double throughout would halve the speed of the short ones. So they run in float, and
after each `SHORT_SUM` terms they move what they have into a double.
"""

from __future__ import annotations

from dataclasses import dataclass

from thunderlab.executors.c.inner_loops import Code

SHORT_SUM = 128


@dataclass(frozen=True)
class Carry:
    """The C arrays `floats` and `doubles`, of `length`. The latter needs no initial values."""

    floats: str
    doubles: str
    length: str


def carry_over(code: Code, carries: list[Carry], terms: str) -> None:
    """Goes before each term. `terms` is the C for how many have been added."""
    if carries:
        with code.block(f"if ({terms} && {terms} % {SHORT_SUM} == 0)"):
            for each in carries:
                with code.block(f"for (long k = 0; k < {each.length}; k++)"):
                    earlier = f"({terms} > {SHORT_SUM} ? {each.doubles}[k] : 0)"
                    code.line(f"{each.doubles}[k] = {earlier} + {each.floats}[k];")
                    code.line(f"{each.floats}[k] = 0;")


def carry_back(code: Code, carries: list[Carry], terms: str) -> None:
    """Goes after the last term, and leaves each whole sum in its `floats`."""
    for each in carries:
        loop = f"for (long k = 0; k < {each.length}; k++) {each.floats}[k] += {each.doubles}[k];"
        code.line(f"if ({terms} > {SHORT_SUM}) {loop}")
