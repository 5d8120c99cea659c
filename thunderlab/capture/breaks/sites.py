"""Chooses the instruction that runs natively for a graph break, and remembers it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from thunderlab.capture.fallback import GraphBreak, Site
from thunderlab.capture.vm.call_stack import FrameView, folded
from thunderlab.util.paths import LIBRARY_FOLDERS, MODULE_CALLS, OUR_FOLDER, TORCH_FOLDER

_PLUMBING = TORCH_FOLDER, OUR_FOLDER
_MUST_STAY_WHOLE = operator.attrgetter("must_stay_whole")


@dataclass
class KnownBreaks:
    """What a function's captures have found out, so that the next one stops in time."""

    sites: dict[Site, GraphBreak] = field(default_factory=dict)
    positions: set[int] = field(default_factory=set)  # Of the sites' instructions: a quick filter.
    unresumable: set[Site] = field(default_factory=set)
    # Values that Python reads from tensors keep changing, so each read ends a trace.
    exits_at_checks: bool = False
    locked_writes: set[Site] = field(default_factory=set)  # Where a capture took a lock to write.
    loop_ways: dict[Site, int] = field(default_factory=dict)  # See `value_loops.py`.
    symbolic_sizes: set[int] = field(default_factory=set)  # See `carried_sizes.py`.
    values_seen: dict[Site, set[int]] = field(default_factory=dict)  # See `changing_values.py`.

    def shared(self) -> KnownBreaks:
        """For a continuation. It has the same sites, but sees for itself whether values change."""
        return replace(self)

    def learn(self, graph_break: GraphBreak) -> None:
        self.sites[graph_break.site] = graph_break.without_frames()
        self.positions.add(graph_break.site[-1][1])

    def rule_out(self, site: Site, depth: int) -> None:
        """Tracing cannot resume at the site, nor in the frames on its way from `depth` on."""
        for end in range(depth, len(site) + 1):
            self.unresumable.add(site[:end])
            self.sites.pop(site[:end], None)


def site_of(frames: Sequence[FrameView], ahead: int = 0) -> Site:
    """The instruction that the innermost frame is running, or one so far `ahead` of that."""
    empty: Site = ()
    site = folded(frames, _with_frame, empty)
    return (*site[:-1], (site[-1][0], site[-1][1] + ahead)) if site and ahead else site


def _with_frame(site: Site, frame: FrameView) -> Site:
    return (*site, (frame.code, frame.position - 1))


def _is_forward(frame: FrameView) -> bool:
    return frame.code.co_name == "forward" and frame.slot_names[:1] == ("self",)


def _may_break_in(frame: FrameView, operators_seen: int, is_outermost: bool) -> bool:
    """A library's function that has done no tensor work is better called natively, whole."""
    filename = frame.code.co_filename
    if frame.is_resumed or not filename.startswith(LIBRARY_FOLDERS) or _is_forward(frame):
        return not (filename.startswith(OUR_FOLDER) or frame.is_cell)
    has_worked = operators_seen > frame.operators_before
    return (has_worked or is_outermost) and not filename.startswith(_PLUMBING)


def candidates(frames: Sequence[FrameView], operators_seen: int) -> Iterator[Site]:
    """The sites that could stand for the innermost frame's instruction, best first."""
    whole = site_of(frames)
    depth = [*map(_MUST_STAY_WHOLE, frames), True].index(True)
    return (
        whole[: at + 1]
        for at in reversed(range(depth))
        if _may_break_in(frames[at], operators_seen, not at)
    )


def library_function(frames: Sequence[FrameView]) -> str | None:
    """The name of the first of these calls, if it is a library's."""
    code = frames[0].code if frames else None
    if code is None or code.co_filename == MODULE_CALLS:
        return None
    if not code.co_filename.startswith(LIBRARY_FOLDERS) or code.co_filename.startswith(OUR_FOLDER):
        return None
    package = str(frames[0].globals.get("__name__")).partition(".")[0]
    return f"{package}'s `{code.co_qualname.partition('.<locals>')[0]}`"
