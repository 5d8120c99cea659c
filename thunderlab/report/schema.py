"""The report: one tensor-free JSON document that every viewer renders.

It describes one compiled call, and the recorded run that the call is a part of, if there is one.
It holds only JSON types, no NaN or infinity, no tensor data and no local path. Times are seconds
and sizes are bytes. `line`, `module`, `source` and `origin` fields are positions in the report's
list of that name; `node` fields are `ir.Node.id`. `extension/viewer/schema.ts` mirrors this file.
Saved notebooks hold it compressed, cut down if need be by `jupyter/comm/snapshot.py`.
"""

from __future__ import annotations

from typing import Literal, NotRequired, TypeAlias, TypedDict

FORMAT = "thunderlab-report"
VERSION = 2

Phase: TypeAlias = Literal["prologue", "forward", "backward", "epilogue"]
FlowPhase: TypeAlias = Literal["forward", "backward", "optimizer"]
Tone: TypeAlias = Literal["good", "neutral", "warning", "bad"]
View: TypeAlias = Literal[
    "run",
    "changes",
    "time",
    "stages",
    "fusion",
    "executors",
    "transforms",
    "tune",
    "events",
    "numerics",
    "memory",
    "ranks",
]
Part: TypeAlias = Literal[
    "data", "compile", "forward", "backward", "optimizer", "fused", "waiting", "other"
]
MemoryKind: TypeAlias = Literal["weights", "gradients", "optimizer", "activations"]
GpuPart: TypeAlias = Literal[
    "compute",
    "communication",
    "copy",
    "launch",
    "sync",
    "data",
    "compile",
    "allocation",
    "operator",
    "python",
    "queued",
    "unknown",
]
SpanKind: TypeAlias = Literal[
    "step",
    "annotation",
    "module",
    "python",
    "operator",
    "runtime",
    "sync",
    "kernel",
    "communication",
    "copy",
    "memset",
    "idle",
]
GroupedBy: TypeAlias = Literal["operator", "kernel", "module", "line", "annotation", "copy", "host"]
Mode: TypeAlias = Literal["train", "forward", "eval", "prefill", "decode", "optimizer"]


class Source(TypedDict):
    """The text of one function or cell. `file` is short: "modeling_gpt2.py", "Cell [3]"."""

    file: str
    function: str
    first_line: int
    text: str
    library: NotRequired[bool]  # it is of an installed package, and not the user's own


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
    bytes: NotRequired[list[int]]  # of each output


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
    # Reports without `slots` list a node once, however many of its outputs are read.
    slots: NotRequired[list[list[int]]]  # which output each of `reads`, then of `returns`, is
    weights: NotRequired[list[int]]  # the positions of the inputs that are parameters or buffers


class Dataflow(TypedDict):
    """The model's own operations. In the backward pass, gradients flow against `graph`'s edges."""

    phase: FlowPhase
    graph: Graph
    work: list[list[int]]  # for each node, the operations of the final stages that do its work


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
    requested: NotRequired[bool]  # the user asked for it by name; absent in version 1
    skips: NotRequired[list[str]]  # the regions that it leaves to the next one: "c-3f9a1c08"


class Spread(TypedDict):
    median: float
    low: float
    high: float
    runs: int


class TimePart(TypedDict):
    """The estimated `share` of a node's time that one of its operations takes for one origin."""

    operation: int  # a node
    origin: int
    share: float
    phase: NotRequired[FlowPhase]  # if not its node's, as in a whole training step


class NodeTime(TypedDict):
    """One node of a final stage. On a GPU `seconds` is device time."""

    node: int
    phase: Phase
    seconds: float
    host_seconds: NotRequired[float]
    bytes: NotRequired[int]
    flops: NotRequired[int]
    parts: NotRequired[list[TimePart]]  # their shares add up to 1


class ByPhase(TypedDict):
    forward: float
    backward: float
    optimizer: NotRequired[float]


class Share(ByPhase):
    """Time of one line or module, as `profile/charging.py` defines it. None: of neither."""

    index: int | None
    estimated: NotRequired[ByPhase]  # the part that comes from dividing kernels; if absent, all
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
    modules: list[Share]  # without their submodules
    lines: list[Share]  # without the functions that they call
    inclusive_modules: NotRequired[list[Share]]
    inclusive_lines: NotRequired[list[Share]]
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
    kind: NotRequired[MemoryKind]
    module: NotRequired[int | None]


class ModuleMemory(TypedDict):
    """The bytes of one module without its submodules. The kinds are those live at the peak."""

    module: int | None
    weights: int
    gradients: int
    optimizer: int
    activations: int
    saved: int


class Memory(TypedDict):
    """Aliases count once. The lists of tensors are largest first."""

    peak: int
    peak_step: int  # position in `steps`
    eager_peak: int | None
    note: str
    steps: list[MemoryStep]
    at_peak: list[Allocation]
    saved: list[Allocation]
    # Older reports lack the rest. Their `saved` lists inputs and weights too.
    saved_bytes: NotRequired[int]  # for the backward pass, beyond inputs and weights
    kinds: NotRequired[dict[str, list[int]]]  # for each `MemoryKind`, its bytes at each step
    modules: NotRequired[list[ModuleMemory]]
    resident: NotRequired[int]  # int8 copies, and optimizer state that the call does not read


class Difference(TypedDict):
    """One result against eager's. An error is None where it is not finite."""

    name: str  # "output 0", "gradient of h.0.weight"
    matches: bool
    absolute: float | None
    relative: float | None
    note: str
    finite: NotRequired[bool]  # it holds no NaN or infinity; absent in version 1
    near_tie: NotRequired[bool]  # it matches only once eager breaks near ties the same way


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
    step: NotRequired[int]  # of the recorded run, if it was found there and not in a replay


class Event(TypedDict):
    kind: Literal["recompile", "break", "fallback", "limit", "fault"]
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


class Remedy(TypedDict):
    """A change that a finding suggests: a switch, or else tuning, which has no name."""

    kind: Literal["executor", "transform", "tune"]
    name: str
    on: bool
    changes: list[Change] | None  # from the present program to the switched one, once tried


class Finding(TypedDict):
    tone: Tone
    message: str
    next_step: str
    view: View
    target: Target
    call: NotRequired[int]  # the id of the call to look at, if it is not this report's
    window: NotRequired[Interval]  # in a profile, where the timeline shows it
    remedies: NotRequired[list[Remedy]]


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


class Trial(TypedDict):
    """One candidate of a tuning, timed in turns with the best program so far.

    "withheld": it is faster, but cannot be shown to harm no other call. "idle": it gives the same
    program as an earlier one.
    """

    label: str  # "c off", "int8 on"
    executors: list[str]
    transforms: list[str]
    outcome: Literal["faster", "slower", "same", "withheld", "wrong", "failed", "idle", "not tried"]
    time: Spread | None
    against: Spread | None  # the time of the program that it took turns with
    difference: str  # "1.4x faster"
    reason: str
    fault: str  # what it raised or warned of
    in_use: bool
    # Only for a trade-off. An error is the largest relative one against eager; None if not finite.
    peak: NotRequired[int]
    error: NotRequired[float | None]
    gradient_error: NotRequired[float | None]
    matches: NotRequired[bool]


class Tuning(TypedDict):
    """The latest search for faster executors on this call."""

    budget: float
    seconds: float
    message: str
    gain: Change | None  # None if nothing was kept
    trials: list[Trial]
    tradeoffs: list[Trial]  # the best program, and then each transform switched on it
    magic_line: str
    jit_arguments: str
    in_use: bool  # False once something else has been switched


class Symbol(TypedDict):
    """A size or a whole number that may differ from call to call."""

    name: str
    source: str  # "x.shape[1]"
    value: int  # in the call that is measured, or at capture if it comes from data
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
    start: float  # since `Rank.epoch`, or since a profiled rank's first event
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


class CompiledCall(TypedDict):
    """One compilation of one function, and the real calls that it served."""

    id: int
    name: str  # unique in its list
    mode: Mode  # "forward": with gradients on, but no backward pass ran
    sizes: str  # "x f32[32, 64], y i64[32]": its usual arguments, at which it is measured
    calls: int
    calls_at_sizes: int
    rows: int | None  # the first size of its first argument
    seconds: float  # in all, forward and backward, without compiling
    timed_calls: NotRequired[int]  # without a first call that ran in eager while it was captured
    part_of: NotRequired[str]  # the function, if graph breaks divide it into several calls


class Seconds(TypedDict):
    """Wall time on the recording thread, each moment counted once."""

    data: float
    compile: float
    forward: float
    backward: float
    optimizer: float
    fused: NotRequired[float]  # in a whole step, the kernels that work for several of those three
    waiting: float
    other: float


class CallTime(TypedDict):
    call: int  # the id of a `CompiledCall`
    calls: int
    seconds: float


class Steps(TypedDict):
    """One bar of the timeline: a step, or several in a long run, added up.

    A last bar with a `count` of 0 is what ran after the last step.
    """

    first: int
    count: int
    seconds: Seconds
    longest: float  # of its steps
    calls: list[CallTime]


class RunEvent(TypedDict):
    """A mark on the timeline. A fallback is marked where it first happens."""

    step: int  # equal to `Run.steps` after the last step
    kind: Literal["compile", "recompile", "break", "fallback", "limit", "fault"]
    function: str
    message: str
    advice: str
    line: int | None


class StepTime(TypedDict):
    """The steps in which nothing was compiled."""

    whole: Spread
    parts: dict[str, Spread]  # by `Part`
    means: dict[str, Spread]  # "whole" and each part, over a few blocks of steps: stalls count
    count: int


class Estimate(TypedDict):
    """Not measured: a step's time, plus what replays say that its calls would add in eager."""

    eager_step: float
    payback_steps: int | None  # after which compiling has paid; None if it never does
    note: str


class HotLine(TypedDict):
    """Where samples of the stack found the user's code. An estimate, not a timing."""

    part: Part
    line: int
    share: float  # of that part's samples


class FirstNan(TypedDict):
    message: str
    line: int | None
    call: int | None  # the id of the call whose report has the diagnosis
    can_catch: bool  # only the step is known: a rerun that waits for the GPU finds the rest


class Run(TypedDict):
    """What really ran in a cell or a `record` block."""

    started: float  # Unix time
    outcome: Literal["finished", "raised", "stopped"]
    error: str  # the class of the exception
    wall: float  # the sum of `seconds`
    seconds: Seconds
    compiled_seconds: float  # the part of forward, backward and optimizer that ran compiled
    steps: int
    step_ends_at: Literal["optimizer", "call", "profiler"]
    step: StepTime | None
    estimate: Estimate | None
    first_nan_step: int | None
    first_nan: FirstNan | None
    timeline: list[Steps]
    events: list[RunEvent]
    hot_lines: list[HotLine]
    loader_workers: int | None  # the fewest of any DataLoader
    verdict: list[Fact]  # wall time, share compiled, step time, compiling, NaN
    switched_since: bool  # executors or transforms were switched after it was recorded
    note: str  # how it was recorded, and what was not


class ChangeGroup(TypedDict):
    title: str  # "Time per step", "Modules", "Kernels", "Memory"
    note: str  # what was compared, and its noise
    changes: list[Change]


class RunComparison(TypedDict):
    """Two runs, or two reports."""

    before: str
    after: str
    verdict: Literal["faster", "slower", "no detectable difference", "not measured"]
    headline: Change
    noise: str
    groups: list[ChangeGroup]
    kernels_gained: list[str]
    kernels_lost: list[str]


class Measuring(TypedDict):
    """Whether the call has been replayed. "on request": it would take more memory than the run."""

    state: Literal["done", "due", "on request", "impossible"]
    reason: str


class GpuSeconds(TypedDict):
    """A GPU's wall time, each moment counted once. From `launch` on, it was idle for that cause."""

    compute: float
    communication: float  # while nothing computes
    copy: float  # while nothing else runs
    launch: float
    sync: float
    data: float
    compile: float
    allocation: float
    operator: float
    python: float
    queued: float
    unknown: float


class Gap(Interval):
    """A stretch in which a GPU ran nothing."""

    cause: GpuPart  # of most of it
    during: str  # what the host was in, or ""
    before: str  # the operator or kernel that ended it, or ""


class Gpu(TypedDict):
    name: str
    seconds: GpuSeconds
    steps: list[GpuSeconds]  # for each bar of the run's timeline
    gaps: list[Gap]  # the longest


class WorkPart(TypedDict):
    name: str
    count: int
    seconds: float


class WorkGroup(WorkPart):
    """The kernels or operators of one owner. Those that have none are under the name ""."""

    backward: float  # the part of `seconds` in the backward pass
    longest: int | None  # position in `Spans`; None in the row for all the smallest groups
    parts: list[WorkPart]  # its costliest kernels, operators or shapes


class Grouping(TypedDict):
    by: GroupedBy
    groups: list[WorkGroup]  # the costliest first


class CollectiveRow(TypedDict):
    kind: str
    bytes: int | None  # what this rank puts in
    count: int
    seconds: float
    overlapped: float  # with computation
    longest: int  # position in `Spans`


class Overlap(TypedDict):
    """`overlapped` and `exposed` count a moment once, however many collectives run in it."""

    count: int
    seconds: float
    overlapped: float
    exposed: float
    collectives: list[CollectiveRow]


class SpanLabel(TypedDict):
    """`name` and `detail` are positions in `Spans.names`, as are the fields of a `Site`."""

    name: int
    kind: SpanKind
    detail: int  # shapes, a kernel's grid, or a copy's size
    cause: NotRequired[GpuPart]  # of idle time


class Site(TypedDict):
    operator: int
    module: int
    line: int
    annotation: int


class SpanLane(TypedDict):
    """Its spans are `count` consecutive ones from `first`, in the order of their starts."""

    name: str
    kind: Literal["host", "python", "stream", "idle"]
    first: int
    count: int
    seconds: float  # that they cover


class Spans(TypedDict):
    """Every event of a rank, as columns of whole numbers, since there may be millions."""

    lanes: list[SpanLane]
    names: list[str]
    labels: list[SpanLabel]
    sites: list[Site]
    start_delta_ns: list[int]  # since the start of the span before
    duration_ns: list[int]
    depth: list[int]  # its row in its lane
    label: list[int]
    site: list[int]  # or -1
    link: list[int]  # a kernel's launch, or a backward function's forward operator, or -1


class ProfileTotals(TypedDict):
    events: int
    operators: int
    kernels: int  # those that communicate too
    kernel_seconds: float
    copies: int
    copy_seconds: float
    memsets: int
    memset_seconds: float


class ProfiledRank(TypedDict):
    """One file of `torch.profiler`. Its times count from its first event."""

    rank: int | None
    file: str
    has_stacks: bool  # it was recorded `with_stack`
    offset: float  # of its first event, on the clock that all ranks share
    run: Run
    step_windows: list[Interval]  # for each bar of the run's timeline
    findings: list[Finding]
    totals: ProfileTotals
    gpus: list[Gpu]  # the busiest first
    groupings: list[Grouping]
    communication: Overlap | None
    waited: float | None  # in collectives, for other open ranks
    held_up: float | None  # how long other ranks were in collectives before this one arrived
    spans: Spans | None  # None where they were left out for their size


class Profile(TypedDict):
    world_size: int | None
    ranks: list[ProfiledRank]
    straggler: int | None
    message: str  # about the straggler, if several ranks are open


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
    dataflow: NotRequired[list[Dataflow]]
    decisions: list[Decision]
    kernels: list[Kernel]
    executors: list[Executor]
    extensions: NotRequired[list[Extension]]
    tuning: NotRequired[Tuning]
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
    # Version 1 has none of the next seven.
    read_numbers: NotRequired[bool]  # the program turned a tensor's contents into Python numbers
    call: NotRequired[int | None]  # the id of the call that the fields above describe
    calls: NotRequired[list[CompiledCall]]  # most time first, and optimizers last
    measuring: NotRequired[Measuring]
    run: NotRequired[Run | None]  # only in the report of the run's main call
    since_previous: NotRequired[RunComparison | None]  # against the cell's run before this one
    others: NotRequired[list[Report]]  # in a saved file, the reports of further calls
    profile: NotRequired[Profile]  # only in a report made from files of `torch.profiler`
    abridged: NotRequired[str]  # what was cut to keep a saved notebook small
