"""A report as one HTML file that holds its own viewer and needs no network."""

from __future__ import annotations

import base64
import gzip
import json
import re
from pathlib import Path

from thunderlab.report.schema import Report
from thunderlab.util.paths import OUR_FOLDER

_STATIC = Path(OUR_FOLDER, "static")


def built_file(name: str) -> bytes:
    """One of the files that `npm run build` makes."""
    try:
        return (_STATIC / name).read_bytes()
    except FileNotFoundError:
        raise FileNotFoundError(
            f"the viewer is not built ({_STATIC / name} is missing): "
            "install thunderlab with pip, or run `npm ci && npm run build` in its checkout"
        ) from None


def packed(document: object) -> bytes:
    """Gzipped JSON, the form in which a report reaches the viewer."""
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return gzip.compress(text.encode(), compresslevel=5, mtime=0)


def render_page(report: Report) -> str:
    # Only base64 goes into the page, so no text of the user's can be read as markup.
    parts = {"viewer": built_file("viewer.js.gz"), "report": packed(report), "state": packed({})}
    template = built_file("page.html").decode()
    return re.sub(
        r"\{\{(\w+)\}\}", lambda slot: base64.b64encode(parts[slot[1]]).decode(), template
    )
