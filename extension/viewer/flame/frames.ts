/** The tree that a flame chart draws: modules or calling lines, then kernels, then operations. */
import { costOf, NO_COST, phaseOf, total, type Cost } from "../costs";
import type { Lookup } from "../lookup";
import type { NodeTime, Target, TimePart, Timings } from "../schema";

/** "modules": each once. "layers": repeated ones together. "order": as they ran. */
export type Grouping = "modules" | "layers" | "order" | "lines";

interface Identity {
  key: string;
  /** A class of the style sheet: a phase for kernels and operations. */
  look: string;
  label: string;
  detail: string;
  target?: Target;
}

export interface Frame extends Identity {
  start: number;
  cost: Cost;
  /** What it stands for: one target, or one for each repeated layer. */
  targets: Map<number | undefined, Target>;
  children: Frame[];
  /** The latest child with each key. */
  known: Map<string, Frame>;
}

export function frameOf(
  { key, look, label, detail, target }: Identity,
  cost = { ...NO_COST },
): Frame {
  const [targets, known] = [new Map<number, Target>(), new Map<string, Frame>()];
  return { key, look, label, detail, target, start: 0, cost, targets, children: [], known };
}

class Builder {
  readonly root = frameOf({ key: "", look: "whole", label: "the whole call", detail: "" });
  private readonly paths = new Map<number, Identity[]>();

  constructor(
    private readonly lookup: Lookup,
    private readonly grouping: Grouping,
  ) {}

  private child(parent: Frame, identity: Identity): Frame {
    const { known } = parent;
    let frame = this.grouping === "order" ? parent.children.at(-1) : known.get(identity.key);
    if (frame?.key !== identity.key) {
      frame = frameOf(identity);
      known.set(identity.key, frame);
      parent.children.push(frame);
    }
    const { target } = identity;
    if (target) frame.targets.set(target.node ?? target.module ?? target.line, target);
    return frame;
  }

  private descend(path: Identity[]): Frame[] {
    let frame = this.root;
    return path.map((identity) => (frame = this.child(frame, identity)));
  }

  private module(module: number): Identity {
    const { lookup } = this;
    const { type = "", parent = null } = lookup.report.modules[module] ?? {};
    const together = this.grouping === "layers";
    const name = (at: number) => (together ? lookup.layerName(at) : lookup.moduleName(at));
    const [whole, outer] = [name(module), parent === null ? "" : `${name(parent)}.`];
    const label = outer && whole.startsWith(outer) ? whole.slice(outer.length) : whole;
    return {
      key: together ? `${whole} ${type}` : `m${module}`,
      look: "module",
      label: /\*$|^\d+$/.test(label) ? `${label} (${type})` : label,
      detail: type,
      target: { module },
    };
  }

  private line(line: number): Identity {
    const [text, name] = [this.lookup.lineText(line), this.lookup.lineName(line)];
    const look = this.lookup.isLibraryLine(line) ? "library" : "module";
    return { key: `l${line}`, look, label: text || name, detail: name, target: { line } };
  }

  private callers(origin: number): Identity[] {
    const { lookup } = this;
    const { stack = [], module = null } = lookup.report.origins[origin] ?? {};
    const path =
      this.paths.get(origin) ??
      (this.grouping === "lines"
        ? stack.map((line) => this.line(line))
        : lookup.moduleChain(module).map((at) => this.module(at)));
    this.paths.set(origin, path);
    return path;
  }

  private path(row: NodeTime, part: TimePart, summary: string, isFused: boolean): Identity[] {
    const { lookup, grouping } = this;
    const look = phaseOf(row, part);
    const [name, operation] = [lookup.nodeName(row.node), lookup.nodeName(part.operation)];
    // Each layer has kernels of its own, which are alike if they hold the same operations.
    const alike = grouping === "layers" || grouping === "lines";
    const label = alike ? summary : name;
    const key = `${look} ${alike ? summary : row.node}`;
    return [
      ...(grouping === "order" ? [{ key: look, look, label: look, detail: "" }] : []),
      ...this.callers(part.origin),
      { key, look, label, detail: label === summary ? "" : summary, target: { node: row.node } },
      ...(isFused
        ? [{ key: operation, look, label: operation, detail: "", target: { node: part.operation } }]
        : []),
    ];
  }

  addNode(row: NodeTime): void {
    const { lookup } = this;
    const { seconds, parts = [] } = row;
    const kernel = lookup.kernels.get(row.node);
    const summary = kernel ? lookup.kernelSummary(kernel) : lookup.nodeName(row.node);
    const isFused = new Set(parts.map(({ operation }) => lookup.nodeName(operation))).size > 1;
    const touched = new Map<Frame, { share: number; count: number }>();
    for (const part of parts) {
      for (const frame of this.descend(this.path(row, part, summary, isFused))) {
        const sums = touched.get(frame) ?? { share: 0, count: 0 };
        if (sums.count++ === 0) touched.set(frame, sums);
        sums.share += part.share;
      }
    }
    for (const [frame, { share, count }] of touched) {
      frame.cost.seconds += seconds * share;
      if (count < parts.length) frame.cost.estimated += seconds * share;
    }
  }

  /** For a report that has the modules' times, but not the parts of its kernels. */
  addModules({ modules }: Timings): void {
    for (const share of modules) {
      const path = this.lookup.moduleChain(share.index).map((module) => this.module(module));
      const outside = { key: "outside", look: "overhead", label: "outside modules", detail: "" };
      for (const frame of this.descend(path.length ? path : [outside])) {
        frame.cost = total([frame.cost, costOf(share)]);
      }
    }
  }
}

/** Leaves out the lines of a library's wrappers, which only pass all their time on. */
function skipWrappers(frame: Frame): void {
  const isLine = (each: Frame) => each.target?.line !== undefined;
  for (;;) {
    const [only, second] = frame.children;
    if (second || only?.look !== "library" || !only.children.every(isLine)) break;
    frame.children = only.children;
  }
  frame.children.forEach(skipWrappers);
}

function place(frame: Frame, start: number, heaviestFirst: boolean): void {
  frame.start = start;
  if (heaviestFirst) frame.children.sort((a, b) => b.cost.seconds - a.cost.seconds);
  for (const child of frame.children) {
    place(child, start, heaviestFirst);
    start += child.cost.seconds;
  }
}

export function hasParts({ nodes }: Timings): boolean {
  return nodes.some((row) => row.parts);
}

export function framesOf(lookup: Lookup, timings: Timings, grouping: Grouping): Frame {
  const builder = new Builder(lookup, grouping);
  const { root } = builder;
  if (hasParts(timings)) for (const row of timings.nodes) builder.addNode(row);
  else builder.addModules(timings);
  if (grouping === "lines") root.children.forEach(skipWrappers);
  place(root, 0, grouping === "layers" || grouping === "lines");
  let start = total(root.children.map(({ cost }) => cost)).seconds;
  for (const { label, seconds } of timings.remainder) {
    const identity = { key: label, look: "overhead", label, detail: "in no operation" };
    root.children.push({ ...frameOf(identity, { seconds, estimated: 0 }), start });
    start += seconds;
  }
  root.cost = { seconds: start, estimated: 0 };
  return root;
}
