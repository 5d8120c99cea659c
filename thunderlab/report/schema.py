"""The report: one tensor-free JSON document that every viewer renders.

It holds only JSON types, no NaN or infinity, no tensor data and no local path. Times are seconds
and sizes are bytes. `line`, `module`, `source` and `origin` fields are positions in the report's
list of that name; `node` fields are `ir.Node.id`. `extension/viewer/schema.ts` mirrors this file.
Saved notebooks hold it compressed, cut down if need be by `jupyter/snapshot.py`.

The viewer drives one `report.explorer.Explorer` per compiled function, from any thread:

    explorer_for(function: CompiledFunction) -> Explorer    the same one each time
    .function                 the CompiledFunction
    .current() -> Report      what is known now: measures nothing, and is the very same object
                              until something changes (a new variant, an action below)
    .report                   `current()`, measured first if it has not been
    .save(path), .graph(), .timings()
    .measure(progress)        fills timings, memory, numerics, verdict, findings and comparison
    .diagnose(progress)       fills `diagnosis`
    .set_executors(names)     recompiles the live function without measuring; the run that it
    .unfuse(kernel_node_id)   replaces becomes `comparison`
    .set_transforms(names)    likewise
    .weigh(name, progress)    fills an extension's `effect`, and leaves the live function alone
    .fuse_again()             undoes every `unfuse`
    .free_replay()
    .script(kernel_node_id)   the text of a script that runs that kernel

`progress(label, fraction)` is optional. It is called often, and cancels the work by raising: the
exception passes through and leaves the explorer usable. An action that cannot be done raises
ValueError with words for the user.
"""

from __future__ import annotations

from typing import Literal, NotRequired, TypeAlias, TypedDict

FORMAT = "thunderlab-report"
VERSION = 1

Phase: TypeAlias = Literal["prologue", "forward", "backward", "epilogue"]
Tone: TypeAlias = Literal["good", "neutral", "warning", "bad"]
View: TypeAlias = Literal[
    "time", "stages", "fusion", "executors", "transforms", "events", "numerics", "memory", "ranks"
]


class Source(TypedDict):
    """The text of one function or cell. `file` is short: "modeling_gpt2.py", "Cell [3]"."""

    file: str
    function: str
    first_line: int
    text: str


class Line(TypedDict):
    source: int
    number: int


class Module(TypedDict):
    """`parent` is the calling module, listed earlier. The outermost module's path is ""."""

    path: str
    type: str
    parent: int | None


class Origin(TypedDict):
    """`stack` lists lines from the outermost call inwards."""

    stack: list[int]
    module: int | None


class Node(TypedDict):
    """Listed once, however many stages and regions hold it. Free nodes are left out everywhere."""

    id: int
    op: str
    kind: str  # the value of an `ir.Kind`
    type: str  # of its outputs: "f32[8, 64], f32[8]"
    origins: list[int]
    forward: NotRequired[list[int]]  # for a gradient node, its forward nodes


class Tensor(TypedDict):
    name: str
    type: str
    bytes: int


class Graph(TypedDict):
    """`reads[i]` says what `nodes[i]` reads: a node's id, or `-1 - k` for `inputs[k]`."""

    inputs: list[Tensor]
    nodes: list[int]
    reads: list[list[int]]
    returns: list[int]  # like an entry of `reads`


class Edit(TypedDict):
    removed: list[int]
    added: list[int]
    reason: str


class Stage(TypedDict):
    """A pass's result. A stage without `text` changed nothing: it equals the one before it."""

    phase: Phase
    name: str
    seconds: float
    edits: list[Edit]
    text: NotRequired[str]
    graph: NotRequired[Graph]  # absent for the prologue and the epilogue
    node_lines: NotRequired[list[int]]  # for each of `graph.nodes`, its line in `text`, from 0
    omitted: NotRequired[bool]  # its text was cut to keep a saved notebook small


class Decision(TypedDict):
    """As `ir.Decision`: "boundary" says why `node` is not in one region with `other`."""

    executor: str
    node: int
    verdict: Literal["claimed", "declined", "boundary"]
    reason: str
    other: NotRequired[int]


class Kernel(TypedDict):
    """A kernel node and its region, whose nodes are in `Report.nodes` too."""

    node: int
    name: str
    executor: str
    region: Graph
    outputs: list[Tensor]
    bytes: int  # read and written by one call
    sources: dict[str, str]  # language to generated text
    fault: NotRequired[str]  # why it was dropped at its first run


class Executor(TypedDict):
    """Enabled ones come first, in the order in which they claim."""

    name: str
    description: str
    enabled: bool
    unavailable: str | None
    claimed: int  # operations that it runs in the final stages


class Spread(TypedDict):
    median: float
    low: float
    high: float
    runs: int


class NodeTime(TypedDict):
    """One node of a final stage. On a GPU `seconds` is device time."""

    node: int
    phase: Phase
    seconds: float
    host_seconds: NotRequired[float]
    bytes: NotRequired[int]
    flops: NotRequired[int]


class Share(TypedDict):
    """Time of one line, or of one module without its children. None: no line or no module."""

    index: int | None
    forward: float
    backward: float
    eager: NotRequired[float]  # what eager spends there, forward and backward


class Remainder(TypedDict):
    """Time in no node: "guards", "launch gaps", "unattributed"."""

    label: str
    seconds: float


class Span(TypedDict):
    name: str
    start: float
    seconds: float
    node: NotRequired[int]


class Lane(TypedDict):
    name: str  # "host", "stream 7"
    kind: Literal["host", "stream"]
    spans: list[Span]


class Roofline(TypedDict):
    """This machine's measured limits."""

    bytes_per_second: float
    flops_per_second: float


class Timings(TypedDict):
    """`remainder` plus any one of `nodes`, `modules` and `lines` adds up to the whole."""

    device: str
    compiled: Spread
    eager: Spread | None
    note: str  # how it was measured, and what stands for eager
    nodes: list[NodeTime]
    modules: list[Share]
    lines: list[Share]
    remainder: list[Remainder]
    lanes: list[Lane]
    roofline: Roofline | None
    without_communication: NotRequired[bool]  # collectives were replaced by stand-ins


class MemoryStep(TypedDict):
    node: int
    phase: Phase
    bytes: int  # live once the node has run


class Allocation(Tensor):
    node: int | None  # that made it; None for an input
    line: int | None


class Memory(TypedDict):
    """Aliases count once. The lists of tensors are largest first."""

    peak: int
    peak_step: int  # position in `steps`
    eager_peak: int | None
    note: str
    steps: list[MemoryStep]
    at_peak: list[Allocation]
    saved: list[Allocation]


class Difference(TypedDict):
    """One result against eager's. An error is None where it is not finite."""

    name: str  # "output 0", "gradient of h.0.weight"
    matches: bool
    absolute: float | None
    relative: float | None
    note: str


class Target(TypedDict, total=False):
    """What a click selects."""

    node: int
    line: int
    module: int


class Diagnosis(TypedDict):
    """The first NaN, infinity or drift from eager."""

    problem: Literal["none", "nonfinite", "drift"]
    message: str
    target: Target
    phase: NotRequired[Phase]
    stage: NotRequired[int]  # position in `Report.stages` of the stage at fault
    executor: NotRequired[str]


class Event(TypedDict):
    kind: Literal["recompile", "fallback", "limit", "fault"]
    message: str
    line: int | None
    guard: str
    old: str
    new: str
    advice: str


class Fact(TypedDict):
    """One part of the verdict line: "Time", "1.8x faster", "3.1 ms (3.0 to 3.3), eager 5.6 ms"."""

    label: str
    value: str
    detail: str
    tone: Tone
    view: View  # where to learn more


class Finding(TypedDict):
    tone: Tone
    message: str
    next_step: str
    view: View
    target: Target


class Change(TypedDict):
    label: str  # "Time", "Peak memory", "Accuracy", "Kernels"
    before: str
    after: str
    difference: str  # "1.4x slower", "no detectable difference", "not measured"
    tone: Tone


class Comparison(TypedDict):
    """The run before the last toggle."""

    executors: list[str]
    action: str  # "switched c off"
    compiled: Spread | None
    changes: list[Change]
    text: str  # its final forward trace


class Place(TypedDict):
    """The last operation of a match, or of a near miss."""

    node: int
    reason: str


class KernelCheck(TypedDict):
    """How a user's kernel has fared against torch, in any function."""

    phase: Phase
    error: float | None  # the largest relative one; None before its first use, or if not finite
    fault: str  # why it was dropped, if it was


class Side(TypedDict):
    time: Spread
    peak: int
    saved: int  # for the backward pass, beyond inputs and weights
    error: float | None  # the largest relative one against eager


class Effect(TypedDict):
    """The program without and with one extension, timed in turns."""

    off: Side
    on: Side
    changes: list[Change]


class Extension(TypedDict):
    """A transform, or an executor made of a pattern. Enabled transforms are listed in order."""

    kind: Literal["executor", "transform"]
    name: str
    description: str
    enabled: bool
    checks: list[KernelCheck]
    effect: Effect | None
    stage: NotRequired[str]  # the name of its forward stage, while it is on
    matches: NotRequired[list[Place]]  # of a pattern, also while it is off
    near_misses: NotRequired[list[Place]]
    problem: NotRequired[str]  # why there are neither


class Symbol(TypedDict):
    """A size or a whole number that may differ from call to call."""

    name: str
    source: str  # "x.shape[1]"
    value: int  # at capture, and so in every measurement unless it comes from data
    from_data: bool
    equals: NotRequired[str]  # the number or formula that stands for it in the traces


class Constraint(TypedDict):
    text: str  # "seq >= 2"
    line: int | None
    pins: bool  # it leaves a symbol only one value


class Group(TypedDict):
    name: str
    ranks: list[int]


class Collective(TypedDict):
    """One place that communicates. The counts and times leave out steps that compiled, if any
    other steps were recorded.
    """

    kind: str  # "all_reduce"
    group: int  # position in `Rank.groups`
    bytes: int  # the larger of what this rank sends and receives
    phase: Phase
    issuer: Literal["trace", "DDP", "FSDP2", "Python"]
    place: str  # "train.py:12"
    count: int
    wait: Spread | None  # None where no wait was measured
    waited: float  # in all
    nodes: list[int]  # its start and its wait, if they are in this report
    line: int | None


class Interval(TypedDict):
    start: float  # since `Rank.epoch`
    seconds: float


class Call(Interval):
    """A "compiling" call is one in whose step, up to the next call, something was compiled."""

    name: str
    kind: Literal["call", "compiling", "backward"]


class Transfer(TypedDict):
    collective: int  # position in `Rank.collectives`
    sequence: int | None  # the same on all ranks of the group
    peer: int | None  # of a send or a receive
    start: float
    wait: Interval | None


class Rank(TypedDict):
    """What one process did in its latest real calls."""

    rank: int
    host: str  # a digest, equal for ranks that share a clock
    epoch: float  # Unix time
    groups: list[Group]
    collectives: list[Collective]
    calls: list[Call]
    transfers: list[Transfer]
    waited: float | None
    held_up: NotRequired[float]  # how long other ranks were blocked until this one arrived


class Communication(TypedDict):
    world_size: int
    rank: int  # the one that the rest of the report describes
    ranks: list[Rank]
    straggler: int | None
    message: str
    note: str


class Report(TypedDict):
    format: str
    version: int
    name: str
    environment: dict[str, str]  # thunderlab, torch, python, device
    verdict: list[Fact]  # time, numerical match, peak memory, compile time, share captured
    findings: list[Finding]  # most important first
    sources: list[Source]
    lines: list[Line]
    modules: list[Module]
    origins: list[Origin]
    nodes: list[Node]
    stages: list[Stage]  # by phase, first to last; empty if nothing was captured
    decisions: list[Decision]
    kernels: list[Kernel]
    executors: list[Executor]
    extensions: NotRequired[list[Extension]]
    unfused: list[int]
    magic_line: str  # reproduces the choice of executors and transforms
    events: list[Event]
    symbols: NotRequired[list[Symbol]]
    constraints: NotRequired[list[Constraint]]  # pins first
    communication: NotRequired[Communication]
    cache_hits: int
    cache_misses: int
    replay_bytes: int | None  # None once the replay inputs are gone: nothing can be measured
    timings: Timings | None
    memory: Memory | None
    numerics: list[Difference] | None
    diagnosis: Diagnosis | None
    comparison: Comparison | None
    redacted: NotRequired[bool]  # strings or tensor values were left out, by `redaction.py`
    abridged: NotRequired[str]  # what was cut to keep a saved notebook small
