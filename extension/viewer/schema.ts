/** The report document. `thunderlab/report/schema.py` says what each field means. */
import * as v from "valibot";

const { array, object, optional, nullable, picklist, record } = v;
const [text, number, flag] = [v.string(), v.number(), v.boolean()];
const numbers = array(number);

const phase = picklist(["prologue", "forward", "backward", "epilogue"]);
const tone = picklist(["good", "neutral", "warning", "bad"]);
const view = picklist([
  "time",
  "stages",
  "fusion",
  "executors",
  "transforms",
  "events",
  "numerics",
  "memory",
  "ranks",
]);
const tensor = object({ name: text, type: text, bytes: number });
const allocation = object({ ...tensor.entries, node: nullable(number), line: nullable(number) });
const spread = object({ median: number, low: number, high: number, runs: number });
const share = object({
  index: nullable(number),
  forward: number,
  backward: number,
  eager: optional(number),
});
const target = object({ node: optional(number), line: optional(number), module: optional(number) });

const change = object({ label: text, before: text, after: text, difference: text, tone });
const places = optional(array(object({ node: number, reason: text })));
const side = object({ time: spread, peak: number, saved: number, error: nullable(number) });

const extension = object({
  kind: picklist(["executor", "transform"]),
  name: text,
  description: text,
  enabled: flag,
  checks: array(object({ phase, error: nullable(number), fault: text })),
  effect: nullable(object({ off: side, on: side, changes: array(change) })),
  stage: optional(text),
  matches: places,
  near_misses: places,
  problem: optional(text),
});

const graph = object({
  inputs: array(tensor),
  nodes: numbers,
  reads: array(numbers),
  returns: numbers,
});

const stage = object({
  phase,
  name: text,
  seconds: number,
  edits: array(object({ removed: numbers, added: numbers, reason: text })),
  text: optional(text),
  graph: optional(graph),
  node_lines: optional(numbers),
  omitted: optional(flag),
});

const timings = object({
  device: text,
  compiled: spread,
  eager: nullable(spread),
  note: text,
  nodes: array(
    object({
      node: number,
      phase,
      seconds: number,
      host_seconds: optional(number),
      bytes: optional(number),
      flops: optional(number),
    }),
  ),
  modules: array(share),
  lines: array(share),
  remainder: array(object({ label: text, seconds: number })),
  lanes: array(
    object({
      name: text,
      kind: picklist(["host", "stream"]),
      spans: array(object({ name: text, start: number, seconds: number, node: optional(number) })),
    }),
  ),
  roofline: nullable(object({ bytes_per_second: number, flops_per_second: number })),
  without_communication: optional(flag),
});

const interval = object({ start: number, seconds: number });

const collective = object({
  kind: text,
  group: number,
  bytes: number,
  phase,
  issuer: picklist(["trace", "DDP", "FSDP2", "Python"]),
  place: text,
  count: number,
  wait: nullable(spread),
  waited: number,
  nodes: numbers,
  line: nullable(number),
});

const rank = object({
  rank: number,
  host: text,
  epoch: number,
  groups: array(object({ name: text, ranks: numbers })),
  collectives: array(collective),
  calls: array(
    object({ ...interval.entries, name: text, kind: picklist(["call", "compiling", "backward"]) }),
  ),
  transfers: array(
    object({
      collective: number,
      sequence: nullable(number),
      peer: nullable(number),
      start: number,
      wait: nullable(interval),
    }),
  ),
  waited: nullable(number),
  held_up: optional(number),
});

const communication = object({
  world_size: number,
  rank: number,
  ranks: array(rank),
  straggler: nullable(number),
  message: text,
  note: text,
});

export const reportSchema = object({
  format: text,
  version: number,
  name: text,
  environment: record(text, text),
  verdict: array(object({ label: text, value: text, detail: text, tone, view })),
  findings: array(object({ tone, message: text, next_step: text, view, target })),
  sources: array(object({ file: text, function: text, first_line: number, text })),
  lines: array(object({ source: number, number })),
  modules: array(object({ path: text, type: text, parent: nullable(number) })),
  origins: array(object({ stack: numbers, module: nullable(number) })),
  nodes: array(
    object({
      id: number,
      op: text,
      kind: text,
      type: text,
      origins: numbers,
      forward: optional(numbers),
    }),
  ),
  stages: array(stage),
  decisions: array(
    object({
      executor: text,
      node: number,
      verdict: picklist(["claimed", "declined", "boundary"]),
      reason: text,
      other: optional(number),
    }),
  ),
  kernels: array(
    object({
      node: number,
      name: text,
      executor: text,
      region: graph,
      outputs: array(tensor),
      bytes: number,
      sources: record(text, text),
      fault: optional(text),
    }),
  ),
  executors: array(
    object({
      name: text,
      description: text,
      enabled: flag,
      unavailable: nullable(text),
      claimed: number,
    }),
  ),
  extensions: optional(array(extension)),
  unfused: numbers,
  magic_line: text,
  events: array(
    object({
      kind: picklist(["recompile", "fallback", "limit", "fault"]),
      message: text,
      line: nullable(number),
      guard: text,
      old: text,
      new: text,
      advice: text,
    }),
  ),
  symbols: optional(
    array(
      object({ name: text, source: text, value: number, from_data: flag, equals: optional(text) }),
    ),
  ),
  constraints: optional(array(object({ text, line: nullable(number), pins: flag }))),
  communication: optional(communication),
  cache_hits: number,
  cache_misses: number,
  replay_bytes: nullable(number),
  timings: nullable(timings),
  memory: nullable(
    object({
      peak: number,
      peak_step: number,
      eager_peak: nullable(number),
      note: text,
      steps: array(object({ node: number, phase, bytes: number })),
      at_peak: array(allocation),
      saved: array(allocation),
    }),
  ),
  numerics: nullable(
    array(
      object({
        name: text,
        matches: flag,
        absolute: nullable(number),
        relative: nullable(number),
        note: text,
      }),
    ),
  ),
  diagnosis: nullable(
    object({
      problem: picklist(["none", "nonfinite", "drift"]),
      message: text,
      target,
      phase: optional(phase),
      stage: optional(number),
      executor: optional(text),
    }),
  ),
  comparison: nullable(
    object({
      executors: array(text),
      action: text,
      compiled: nullable(spread),
      changes: array(change),
      text,
    }),
  ),
  redacted: optional(flag),
  /** Only from a kernel: each path that `redaction.ts` overwrites in an export, and with what. */
  redactions: optional(array(v.tuple([array(v.union([text, number])), v.unknown()]))),
  abridged: optional(text),
});

export type Report = v.InferOutput<typeof reportSchema>;
export type Phase = v.InferOutput<typeof phase>;
export type Graph = v.InferOutput<typeof graph>;
export type Stage = v.InferOutput<typeof stage>;
export type Spread = v.InferOutput<typeof spread>;
export type Timings = v.InferOutput<typeof timings>;
export type Allocation = v.InferOutput<typeof allocation>;
export type Change = v.InferOutput<typeof change>;
export type Extension = v.InferOutput<typeof extension>;
export type Collective = v.InferOutput<typeof collective>;
export type Rank = v.InferOutput<typeof rank>;
export type Communication = v.InferOutput<typeof communication>;
export type Transform = Pick<Extension, "name" | "description" | "enabled">;
export type Node = Report["nodes"][number];
export type Kernel = Report["kernels"][number];
export type Decision = Report["decisions"][number];
export type Executor = Report["executors"][number];
export type Fact = Report["verdict"][number];

/** What a click selects. With `other`, the question is why the two nodes are not fused. */
export type Target = v.InferOutput<typeof target> & { other?: number };
