/** Why two calls of a final stage are not one kernel, in the words of the model. */
import { append, type Lookup } from "../lookup";
import type { Decision } from "../schema";
import { callOf, isView, type Flow } from "./flow";
import { executorOf, purposeOf } from "./measures";

const NUMBERS = ["no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"];
const NOUNS: [RegExp, string][] = [
  [/^(int8_)?(linear|matmul)$/, "matmul"],
  [/^attention(_forward)?$/, "attention"],
  [/^convolution$/, "convolution"],
  [/^max_pool2d(_forward)?$/, "max pooling"],
  [/^(aten_)?bernoulli_?$/, "dropout mask"],
  [/^(write|update_input)$/, "in-place update"],
];
const COUNTABLE = /^(matmul|convolution|dropout mask|in-place update|.* gradient)$/;

/** The decisions about some nodes, and about the operations of those that are kernels. */
export function decisionsAbout(lookup: Lookup, ids: number[], verdict: Decision["verdict"]) {
  const all = ids
    .flatMap((id) => [...new Set([id, ...lookup.members(id)])])
    .flatMap((id) => lookup.decisions.get(id) ?? []);
  return all.filter((decision) => decision.verdict === verdict);
}

/** What a user would call an operation: "matmul" for `linear`, "cumsum" for `aten_cumsum`. */
export function nounOf(lookup: Lookup, node: number): string {
  const name = lookup.nodeName(node);
  const forward = name.replace(/_backward$/, "");
  const noun =
    NOUNS.find(([pattern]) => pattern.test(forward))?.[1] ?? forward.replace(/^aten_/, "");
  return forward === name ? noun : `${noun} gradient`;
}

/** "attention and two matmuls". */
export function listed(lookup: Lookup, nodes: number[]): string {
  const byNoun = new Map<string, number[]>();
  for (const node of nodes) append(byNoun, nounOf(lookup, node), node);
  const phrases = [...byNoun]
    .sort(([, a], [, b]) => a.length - b.length)
    .map(([noun, { length }]) => {
      const isCountable = COUNTABLE.test(noun);
      if (length === 1) return isCountable ? `${/^[aeiou]/.test(noun) ? "an" : "a"} ${noun}` : noun;
      return `${NUMBERS[length] ?? length} ${noun}${isCountable ? "s" : " calls"}`;
    });
  return new Intl.ListFormat("en-GB").format(phrases);
}

export function lieBetween(lookup: Lookup, nodes: number[]): string {
  return `${listed(lookup, nodes)} ${nodes.length === 1 ? "lies" : "lie"} between them`;
}

/** The operations for which a call is run by itself. None for a fusion region. */
export function unfusible(lookup: Lookup, call: number): number[] {
  if (!lookup.kernels.has(call)) return isView(lookup, call) ? [] : [call];
  const kindOf = (id: number) => lookup.nodes.get(id)?.kind ?? "";
  return lookup.members(call).filter((id) => /library|opaque|write|composite/.test(kindOf(id)));
}

export function whyByItself(lookup: Lookup, call: number): string {
  if (lookup.kernels.has(call)) return `${executorOf(lookup, call)} runs it whole`;
  return decisionsAbout(lookup, [call], "declined").at(-1)?.reason ?? "torch runs it";
}

/** A directed graph that can say what lies on the paths between two sets of its vertices. */
export class Paths<Vertex> {
  private readonly next = new Map<Vertex, Vertex[]>();
  private readonly previous = new Map<Vertex, Vertex[]>();
  private readonly ranks: Map<Vertex, number>;

  /** `vertices` are in topological order. */
  constructor(vertices: Vertex[], edges: [Vertex, Vertex][]) {
    this.ranks = new Map(vertices.map((vertex, rank) => [vertex, rank]));
    for (const [from, to] of edges) {
      append(this.next, from, to);
      append(this.previous, to, from);
    }
  }

  /** In order, with those of `starts` and `ends` that lie on a path. */
  between(starts: Vertex[], ends: Vertex[]): Vertex[] {
    const rank = (vertex: Vertex) => this.ranks.get(vertex) ?? Infinity;
    const last = ends.reduce((most, end) => Math.max(most, rank(end)), -1);
    const reached = new Set(starts);
    for (const at of reached) {
      for (const to of this.next.get(at) ?? []) if (rank(to) <= last) reached.add(to);
    }
    const found = new Set(ends.filter((end) => reached.has(end)));
    for (const at of found) {
      for (const from of this.previous.get(at) ?? []) if (reached.has(from)) found.add(from);
    }
    return [...found].sort((a, b) => rank(a) - rank(b));
  }
}

export class Boundaries {
  /** By the key of each step. */
  readonly calls: Map<string, number>;
  private readonly paths: Paths<number>;
  private readonly reasons = new Map<string, string>();

  constructor(
    private readonly lookup: Lookup,
    flow: Flow,
  ) {
    this.calls = new Map(flow.steps.map((step) => [step.key, callOf(step)]));
    const edges = flow.links.flatMap((link) => this.crossed(link.from, link.to));
    this.paths = new Paths([...new Set(this.calls.values())], edges);
  }

  /** The calls of two steps, unless they are one. */
  crossed(from: string, to: string): [number, number][] {
    const [a, b] = [this.calls.get(from), this.calls.get(to)];
    return a === undefined || b === undefined || a === b ? [] : [[a, b]];
  }

  /** Why `to`, which reads what `from` made, is not in one kernel with it. */
  reason(from: number, to: number): string {
    const reason = this.reasons.get(`${from} ${to}`) ?? this.find(from, to);
    this.reasons.set(`${from} ${to}`, reason);
    return reason;
  }

  private find(from: number, to: number): string {
    const { lookup } = this;
    for (const call of [to, from]) {
      const [node] = unfusible(lookup, call);
      if (node !== undefined) return `${nounOf(lookup, node)}: ${whyByItself(lookup, call)}`;
    }
    const blockers = this.paths.between([from], [to]).flatMap((call) => unfusible(lookup, call));
    if (blockers.length) return lieBetween(lookup, blockers);
    const theirs = new Set(decisionsAbout(lookup, [to], "boundary"));
    const recorded = decisionsAbout(lookup, [from], "boundary").find((each) => theirs.has(each));
    if (!recorded) return "no reason was recorded";
    // The planner names a primitive, which the user may never have written.
    const subject = `${lookup.nodeName(recorded.node)} runs apart:`;
    return recorded.reason.replace(subject, () => `${purposeOf(lookup, recorded.node)}:`);
  }
}

const known = new WeakMap<Flow, Boundaries>();

export function boundariesOf(lookup: Lookup, flow: Flow): Boundaries {
  const boundaries = known.get(flow) ?? new Boundaries(lookup, flow);
  known.set(flow, boundaries);
  return boundaries;
}
