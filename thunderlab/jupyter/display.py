"""Shows a view as a cell's output."""

from __future__ import annotations

from collections.abc import Callable

from IPython import get_ipython
from IPython.display import DisplayHandle

from thunderlab.jupyter.comm import snapshot
from thunderlab.jupyter.comm.hub import Hub
from thunderlab.report.explorer import Explorer
from thunderlab.report.export.summary import summary
from thunderlab.report.views import MAX_SAVED_CALLS, ReportView

_hub: Hub | None = None


class MeasuringStopped(KeyboardInterrupt):
    """It stops the queued cells, like any interrupt. Its frames are all ours, so it hides them."""

    def _render_traceback_(self) -> list[str]:
        return ["thunderlab: measuring was stopped. The cell's own code had finished."]


def enable_display() -> Hub | None:
    """In a Jupyter kernel, make views display as the viewer and answer the sidebar."""
    global _hub
    shell = get_ipython()
    if _hub is None and hasattr(shell, "kernel"):
        _hub = Hub(shell)
        shell.display_formatter.ipython_display_formatter.for_type(ReportView, show)
    return _hub


def show(view: ReportView, *, measure: bool = True) -> None:
    """Display the viewer, or a text summary outside a Jupyter kernel.

    The viewer appears at once. Then, with `measure`, the main call is measured if that is due; the
    user can cancel that, and a failure is shown rather than raised.
    """
    try:
        if (hub := enable_display()) is not None:
            _show_viewer(hub, view, measure)
            return
        is_due = isinstance(view, Explorer) and view.current()["measuring"]["state"] == "due"
        print(summary(view.report if measure and is_due else view.current()))
    except KeyboardInterrupt:
        raise MeasuringStopped from None


def _show_viewer(hub: Hub, view: ReportView, measure: bool) -> None:
    # Imported late: ipywidgets is slow to load, and only a kernel needs it.
    from thunderlab.jupyter.comm.widget import ViewerWidget

    entries = hub.output_to_display(view).entries
    for entry in entries[:MAX_SAVED_CALLS]:  # The others' reports are built when they are picked.
        hub.publish(entry)
    widget = ViewerWidget(hub, entries)
    handle = DisplayHandle()

    def send(how: Callable[..., None]) -> None:
        bundle = snapshot.mime_bundle(entries)
        data, metadata = widget.refreshed(bundle["text/html"])
        how(bundle | data, raw=True, metadata=metadata)

    send(handle.display)
    if measure and entries[0].wants_measuring:
        hub.perform(entries[0], {"action": "measure"})
        send(handle.update)
