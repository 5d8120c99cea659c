"""The kernel's part in opening a profile from JupyterLab's file browser."""

from __future__ import annotations

import base64
from pathlib import Path

from IPython.display import display

from thunderlab.report.export.html import packed
from thunderlab.report.export.loading import read_report

MIME_TYPE = "application/vnd.thunderlab.packed-report"


def send_report(names: list[str]) -> None:
    """`extension/lab/loading.ts` calls this, in a kernel that it starts in the files' folder."""
    report = read_report(*map(Path, names))
    display({MIME_TYPE: base64.b64encode(packed(report)).decode()}, raw=True)
