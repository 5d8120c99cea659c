"""thunderlab in IPython and Jupyter: the magic, the viewer in a cell, and the sidebar's link."""

from __future__ import annotations

from typing import TYPE_CHECKING

from thunderlab.jupyter.display import enable_display

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = ["enable_display", "load_ipython_extension"]


def load_ipython_extension(ipython: InteractiveShell) -> None:
    from thunderlab.jupyter import magic

    enable_display()
    magic.register(ipython)
