"""Reads the JSON of a profile into columns, one event at a time, so that it holds little."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct

from thunderlab.report import schema
from thunderlab.report.kineto import labels
from thunderlab.report.kineto.labels import Label

MAX_EVENTS = 5_000_000
MAX_GPUS = 64

# An event is at most four objects: itself, its arguments and the two ends of an arrow.
_OBJECTS_PER_EVENT = 4
# Kineto writes a newline or a tab in a name as it is, which JSON forbids.
_CONTROLS_AS_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
# Nor does it escape a quote in the name of a range. This is how it lays such an event out.
_QUOTED_NAME = re.compile(
    rb'user_annotation", +"name": "(?=[^"]{0,999}"(?!, +"pid"))'
    rb'((?:(?!"ph"|\\).){0,999}?)", +"pid": \d+, +"tid": '
)

_Id = int | str | None
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Microseconds = Annotated[float, msgspec.Meta(ge=-1e17, le=1e17)]


class _Arguments(Struct, gc=False):
    correlation: _Int64 = -1
    device: _Id = None
    stream: _Id = None
    size: _Int64 | None = msgspec.field(default=None, name="bytes")
    grid: Raw = Raw()
    block: Raw = Raw()
    shapes: Raw = msgspec.field(default=Raw(), name="Input Dims")
    dtypes: Raw = msgspec.field(default=Raw(), name="Input type")
    collective: str = msgspec.field(default="", name="Collective name")
    elements: int | None = msgspec.field(default=None, name="In msg nelems")
    dtype: Any = ""
    group: Any = msgspec.field(default="", name="Process Group Name")
    members: Any = msgspec.field(default="", name="Process Group Ranks")


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: _Id = None
    tid: _Id = None
    id: _Id = None
    ts: _Microseconds | None = None
    dur: _Microseconds | None = None
    args: _Arguments | None = None


class _Object(Struct, gc=False):
    """Any object. Decoding a list of these checks its items without keeping them."""


class _World(Struct):
    rank: int | None = None
    world_size: int | None = None


class _Device(Struct):
    id: int = 0
    name: str = ""


class Header(Struct, rename="camel"):
    distributed_info: _World = msgspec.field(default_factory=_World)
    device_properties: list[_Device] = []
    base_time_nanoseconds: Annotated[float, msgspec.Meta(ge=0, le=1e19)] = 0.0
    host: str = msgspec.field(default="", name="host_name")


class _Outline(Header):
    trace_events: list[_Object] = []


class _Body(Struct, rename="camel"):
    trace_events: list[Raw] = []


class Track(NamedTuple):
    """A thread's operators, a thread's Python frames, or a stream of the device `process`."""

    kind: Literal["host", "python", "stream"]
    process: _Id
    thread: _Id


@dataclass
class Parsed:
    """The events in the file's order. Times are the file's microseconds."""

    header: Header
    labels: dict[Label, int] = field(default_factory=dict)
    tracks: list[Track] = field(default_factory=list)
    starts: array[float] = field(default_factory=lambda: array("d"))
    durations: array[float] = field(default_factory=lambda: array("d"))
    label: array[int] = field(default_factory=lambda: array("i"))
    track: array[int] = field(default_factory=lambda: array("i"))
    correlation: array[int] = field(default_factory=lambda: array("q"))
    # The two ends of each arrow from a forward operator to its gradient, by the arrow's id.
    forward: dict[_Id, tuple[Track, float]] = field(default_factory=dict)
    backward: dict[_Id, tuple[Track, float]] = field(default_factory=dict)
    recording_end: float | None = None


def parse(path: Path, chunks: Iterable[bytes]) -> Parsed:
    content = _as_utf8(chunks)
    if content.count(b"{") > _OBJECTS_PER_EVENT * MAX_EVENTS:
        raise _too_many(path)
    try:
        parsed = Parsed(_header(content))
        _add_events(path, parsed, msgspec.json.decode(content, type=_Body).trace_events)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged: {_problem(error, content)}") from None
    except RecursionError:
        raise ValueError(f"{path} is damaged: its JSON is nested too deeply") from None
    if len({each.process for each in parsed.tracks if each.kind == "stream"}) > MAX_GPUS:
        raise ValueError(f"{path} has over {MAX_GPUS} GPUs: give each rank's own file")
    if not parsed.starts:
        raise ValueError(
            f"{path} is not a thunderlab report, and as a profile it is empty: it has no operator, "
            "kernel or range of torch.profiler. With a schedule, export in `on_trace_ready`"
        )
    return parsed


def _as_utf8(chunks: Iterable[bytes]) -> bytearray:
    """Kineto copies names byte for byte, so a few may be in no encoding at all."""
    first, content = next(chunks := iter(chunks)), bytearray()
    encoding = json.detect_encoding(first)
    for text in codecs.iterdecode(itertools.chain([first], chunks), encoding, "replace"):
        content += text.encode().translate(_CONTROLS_AS_SPACES)
    return content


def _header(content: bytearray) -> Header:
    """Checks the syntax of the whole file too, and mends Kineto's own mistake in it."""
    decode = msgspec.json.Decoder(_Outline, strict=False).decode
    try:
        outline = decode(content)
    except msgspec.DecodeError:
        if not (names := [match.span(1) for match in _QUOTED_NAME.finditer(content)]):
            raise
        for start, end in names:  # With apostrophes, nothing has to move.
            content[start:end] = content[start:end].replace(b'"', b"'")
        outline = decode(content)
    outline.trace_events = []
    return outline


def _too_many(path: Path) -> ValueError:
    return ValueError(
        f"{path} is too large: a profile has at most {MAX_EVENTS:,} events. Profile fewer steps"
    )


def _problem(error: msgspec.DecodeError, content: bytearray) -> str:
    if "truncated" in str(error):
        return "its JSON is cut short. Was it copied whole, and had the profiler finished?"
    if place := re.search(r"\(byte (\d+)\)", str(error)):
        near = content[max(int(place[1]) - 50, 0) : int(place[1]) + 20].decode(errors="replace")
        return f"{error}, near `{' '.join(near.split())}`"
    return str(error).replace(" - at `$.", " at `")


def _add_events(path: Path, parsed: Parsed, events: list[Raw]) -> None:
    decode, no_arguments = msgspec.json.Decoder(_Event, strict=False).decode, _Arguments()
    known_labels: dict[Hashable, int] = {}
    known_tracks: dict[Any, int] = {}
    for position, raw in enumerate(events):
        try:
            event = decode(raw)
        except msgspec.ValidationError as error:
            problem = str(error).replace(" - at `$", f" at `traceEvents[{position}]")
            raise ValueError(f"{path} is damaged: {problem}") from None
        kind = labels.KINDS.get(event.cat.lower()) if event.ph == "X" else None
        if kind is None:
            _note_other(parsed, event)
            continue
        if event.ts is None or event.dur is None:
            raise ValueError(f"{path} is damaged: `traceEvents[{position}]` lacks `ts` or `dur`")
        given = event.args or no_arguments
        key: Hashable
        if kind in labels.ON_DEVICE:
            if not event.ts and not event.dur:  # CUPTI's mark of a record that it could not time.
                continue
            device = event.pid if given.device is None else given.device
            track = "stream", device, event.tid if given.stream is None else given.stream
            key = kind, event.name, bytes(given.grid), bytes(given.block), given.size, _sent(given)
        else:
            is_frame = kind == "python" and not event.name.startswith(labels.MODULE_PREFIX)
            track = "python" if is_frame else "host", event.pid, event.tid
            key = kind, event.name, bytes(given.shapes), bytes(given.dtypes)
        if (label := known_labels.get(key)) is None:
            made = _label(kind, event.name, given)
            label = known_labels[key] = parsed.labels.setdefault(made, len(parsed.labels))
        parsed.starts.append(event.ts)
        parsed.durations.append(event.dur)
        parsed.label.append(label)
        parsed.track.append(known_tracks.setdefault(track, len(known_tracks)))
        parsed.correlation.append(given.correlation)
    if len(parsed.starts) > MAX_EVENTS:
        raise _too_many(path)
    parsed.tracks = [Track(*track) for track in known_tracks]


def _note_other(parsed: Parsed, event: _Event) -> None:
    if event.ts is None:
        return
    if event.cat in ("fwdbwd", "forward_backward"):
        ends = parsed.forward if event.ph == "s" else parsed.backward
        ends[event.id] = Track("host", event.pid, event.tid), event.ts
    elif event.cat == "Trace" and event.dur is not None:
        parsed.recording_end = max(event.ts + event.dur, parsed.recording_end or event.ts)


def _sent(given: _Arguments) -> labels.Message | None:
    if not given.collective:
        return None
    group = f"{given.group} {given.members}".strip()
    return labels.stated_message(given.collective, given.elements, str(given.dtype), group)


def _label(kind: schema.SpanKind, name: str, given: _Arguments) -> Label:
    if kind == "kernel":
        return labels.kernel_label(name, _items(given.grid), _items(given.block), _sent(given))
    if kind in labels.ON_DEVICE:
        return labels.copy_label(kind, name, given.size)
    return labels.host_label(kind, name, _items(given.shapes), _items(given.dtypes))


def _items(raw: Raw) -> list[Any]:
    items = msgspec.json.decode(raw) if len(raw) else None
    return items if isinstance(items, list) else []
