"""What has been tuned and tried on one call's example inputs, and its place in the report."""

from __future__ import annotations

from thunderlab.report import schema
from thunderlab.report.tuning.tuner import Found
from thunderlab.runtime.compiled import Options
from thunderlab.runtime.setups import Setup
from thunderlab.transforms.registry import name_of


def _is_as_defined(setup: Setup) -> bool:
    """Whether none of its executors and transforms has been replaced or removed since."""
    try:
        return Setup.of(setup.executors, setup.transforms, setup.unfused) == setup
    except ValueError:
        return False


def _choice(options: Options) -> tuple[list[str], list[str]]:
    return list(options.executors), [name_of(each) for each in options.transforms]


class Results:
    """`version` changes whenever what `add_to` adds does."""

    def __init__(self) -> None:
        self.version = 0
        self._tuned: Found | None = None
        self._tried: dict[tuple[Setup, str, str], tuple[Setup, list[schema.Change]]] = {}

    def note_tuned(self, found: Found) -> None:
        self._tuned = found
        self.version += 1

    def note_tried(
        self, present: Setup, kind: str, name: str, tried: Setup, changes: list[schema.Change]
    ) -> None:
        self._tried[present, kind, name] = tried, changes
        self.version += 1

    def add_to(self, report: schema.Report, options: Options, present: Setup) -> None:
        for remedy in (r for finding in report["findings"] for r in finding.get("remedies", ())):
            known = self._tried.get((present, remedy["kind"], remedy["name"]))
            if known is not None and _is_as_defined(known[0]):
                remedy["changes"] = known[1]
        found = self._tuned
        if found is None or not all(map(_is_as_defined, found.setups)):
            return
        choice, unfused = _choice(options), found.setups[0].unfused

        def marked(trials: list[schema.Trial]) -> list[schema.Trial]:
            return [
                {**each, "in_use": (each["executors"], each["transforms"]) == choice}
                for each in trials
            ]

        report["tuning"] = {
            **found.document,
            "trials": marked(found.document["trials"]),
            "tradeoffs": marked(found.document["tradeoffs"]),
            "in_use": _choice(found.options) == choice and present.unfused == unfused,
        }
