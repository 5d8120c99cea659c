"""Writes the JSON Schema from which the viewer's types and its validator are made.

Run `python extension/write_schema.py` after changing `thunderlab/report/schema.py`.
"""

import json
from pathlib import Path
from typing import Any

import msgspec

from thunderlab.report.schema import Report

PATH = Path(__file__).parent / "report.schema.json"


def schema_text() -> str:
    """One line for each type. The docstrings stay behind, so rewording one changes nothing."""
    _, types = msgspec.json.schema_components([Report], ref_template="#/definitions/{name}")
    lines = [f"{json.dumps(name)}: {json.dumps(_bare(types[name]))}" for name in sorted(types)]
    return '{"definitions": {\n' + ",\n".join(lines) + "\n}}\n"


def _bare(definition: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key != "description"}


if __name__ == "__main__":
    PATH.write_text(schema_text())
