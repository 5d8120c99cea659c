"""The viewer as an ipywidget, for front ends without the JupyterLab extension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anywidget
import traitlets

from thunderlab.jupyter.comm.entries import Entry
from thunderlab.jupyter.comm.hub import Hub
from thunderlab.report.export.html import built_file

_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class ViewerWidget(anywidget.AnyWidget):
    """Notebooks save a widget's traits, so the viewer and the reports travel as messages."""

    _esm = built_file("widget.js").decode()
    runs: traitlets.List[dict[str, Any]] = traitlets.List().tag(sync=True)
    summary_html = traitlets.Unicode().tag(sync=True)

    def __init__(self, hub: Hub, entries: Sequence[Entry]) -> None:
        super().__init__(runs=[entry.summary(saved=True) for entry in entries])
        self._hub = hub
        self._ids = {entry.id for entry in entries}
        self.on_msg(self._answer)

    def refreshed(self, summary_html: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The widget's part of an output's data, and the metadata that Colab needs to load it.

        `summary_html` shows until a kernel answers.
        """
        self.summary_html = summary_html
        data, metadata = self._repr_mimebundle_()  # type: ignore[misc]
        return {_MIME_TYPE: data[_MIME_TYPE]}, metadata

    def receive(self, update: dict[str, Any], buffers: list[bytes]) -> None:
        if update["type"] == "runs" or update["id"] in self._ids:
            self.send(update, buffers)

    def _answer(self, widget: object, request: dict[str, Any], buffers: object) -> None:
        if request.get("action") == "bundle":
            self.send({"type": "bundle"}, [built_file("viewer.js.gz")])
        else:
            self._hub.listeners.add(self)
            self._hub.handle(request)
