"""`thunderlab view` and `thunderlab compare`, which read saved reports."""

from __future__ import annotations

import os
import sys
import tempfile
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from thunderlab.cli.outputs import checked, replace_with
from thunderlab.report.document.verdict import NOT_MEASURED
from thunderlab.report.run.comparison import ComparisonView, compare_reports
from thunderlab.report.views import SavedReport, exported_report, load

SLOWER = 1


def compare(before: str, after: str) -> int:
    result = ComparisonView(compare_reports(exported_report(before), exported_report(after)))
    print(result)
    if result.verdict == NOT_MEASURED:  # A CI job must not pass on what was never checked.
        raise ValueError(f"the two cannot be compared. {result.data['noise']}")
    return SLOWER if result.verdict == "slower" else 0


def view(files: Sequence[str], output: str | None) -> int:
    if output is not None:
        page = checked(output, (".html",), inputs=files)
        report = load(files)
        replace_with(page, report)
        print(f"{report}\nWrote {output}")
        return 0
    pages = [Path(each) for each in files if each.lower().endswith(".html")]
    for page in pages:
        page.open("rb").close()
    for report in _loaded([each for each in files if Path(each) not in pages]):
        print(report)
        # The browser reads it after this process has ended, so it stays.
        descriptor, name = tempfile.mkstemp(".html", "thunderlab-")
        os.close(descriptor)
        report.save(name)
        pages.append(Path(name))
    for page in pages:
        if webbrowser.open(page.resolve().as_uri()):
            print(f"Opened {page}")
        else:
            print(
                f"No browser was found. Copy {page} to a machine with one: it needs nothing else."
            )
    return 0


def _loaded(files: Sequence[str]) -> list[SavedReport]:
    """As one if they are the ranks of a run."""
    if len(files) > 1:
        try:
            return [load(files)]
        except ValueError as reason:
            apart = [load(each) for each in files]
            print(f"thunderlab view: each opens by itself, since {reason}", file=sys.stderr)
            return apart
    return [load(each) for each in files]
