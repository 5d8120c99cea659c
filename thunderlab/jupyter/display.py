"""Shows compiled functions as a cell's output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from IPython import get_ipython
from IPython.display import display

from thunderlab.jupyter import snapshot
from thunderlab.jupyter.hub import Hub
from thunderlab.report.explorer import Explorer, SavedReport, entries, explorer_for
from thunderlab.report.summary import summary

if TYPE_CHECKING:
    from thunderlab.runtime.compiled import CompiledFunction

# The others' reports are built when the user picks them.
_MOST_REPORTS_AT_ONCE = 6

_hub: Hub | None = None


def enable_display() -> Hub | None:
    """In a Jupyter kernel, make explorers display as the viewer and answer the sidebar."""
    global _hub
    shell = get_ipython()
    if _hub is None and hasattr(shell, "kernel"):
        _hub = Hub(shell)
        formatter = shell.display_formatter.ipython_display_formatter
        formatter.for_type(Explorer, lambda explorer: show(entries(explorer.function)))
        formatter.for_type(SavedReport, lambda saved: show([saved], measure=False))
    return _hub


def show(functions: Sequence[CompiledFunction | SavedReport], *, measure: bool = True) -> None:
    """Display one viewer for `functions`, or a text summary of each outside a Jupyter kernel.

    The viewer appears at once. Then, with `measure`, the first function is measured unless it has
    been already; the user can cancel that, and a failure is shown rather than raised.
    """
    hub = enable_display()
    if hub is None:
        for position, function in enumerate(functions):
            explorer = function if isinstance(function, SavedReport) else explorer_for(function)
            print(summary(explorer.report if measure and position == 0 else explorer.current()))
        return
    if not functions:
        return
    # Imported late: ipywidgets is slow to load, and only a kernel needs it.
    from thunderlab.jupyter.widget import ViewerWidget

    runs = [hub.run_of(function) for function in functions]
    for run in runs[:_MOST_REPORTS_AT_ONCE]:
        hub.publish(run)
    widget = ViewerWidget(hub, runs)

    def output() -> dict[str, Any]:
        bundle = snapshot.mime_bundle(runs)
        return bundle | widget.refreshed(bundle["text/html"])

    handle = display(output(), raw=True, display_id=True)
    if measure and runs[0].wants_measuring:
        hub.perform(runs[0], {"action": "measure"})
        handle.update(output(), raw=True)
