/** The report, indexed. Nothing here is worked out: it only follows the report's references. */
import { costOf, Costs } from "./costs";
import { sum } from "./format";
import type {
  Decision,
  Kernel,
  ModuleMemory,
  Node,
  Phase,
  Report,
  Stage,
  Target,
  Timings,
} from "./schema";

const MOST_NAMES = 4;

export function append<Key, Item>(map: Map<Key, Item[]>, key: Key, item: Item): void {
  const items = map.get(key);
  if (items) items.push(item);
  else map.set(key, [item]);
}

function reachable(start: Iterable<number>, edges: Map<number, number[]>): Set<number> {
  const found = new Set(start);
  for (const id of found) for (const next of edges.get(id) ?? []) found.add(next);
  return found;
}

export type ModuleBytes = Omit<ModuleMemory, "module">;
export const NO_BYTES = { weights: 0, gradients: 0, optimizer: 0, activations: 0, saved: 0 };

export function addBytes(a: ModuleBytes, b: ModuleBytes): ModuleBytes {
  const both = { ...NO_BYTES };
  for (const key of Object.keys(both) as (keyof ModuleBytes)[]) both[key] = a[key] + b[key];
  return both;
}

/** Everything that a selection lights up. */
export interface Highlight {
  nodes: Set<number>;
  lines: Set<number>;
  modules: Set<number>;
}

export class Lookup {
  readonly nodes = new Map<number, Node>();
  readonly kernels = new Map<number, Kernel>();
  readonly decisions = new Map<number, Decision[]>();
  readonly times = new Map<number, Timings["nodes"][number]>();
  /** The phase of each node that runs in the end. */
  readonly finalPhase = new Map<number, Phase>();
  /** The pass that took a node out, and why. */
  readonly fates = new Map<number, { stage: Stage; reason: string }>();
  readonly totalSeconds: number;
  readonly costs: Costs;

  private readonly kernelsHolding = new Map<number, number[]>();
  private readonly became = new Map<number, number[]>();
  private readonly cameFrom = new Map<number, number[]>();
  private readonly gradients = new Map<number, number[]>();
  private readonly bytesByModule = new Map<number, ModuleBytes>();
  private readonly sourceLines: string[][];

  constructor(readonly report: Report) {
    this.sourceLines = report.sources.map((source) => source.text.split("\n"));
    for (const kernel of report.kernels) {
      this.kernels.set(kernel.node, kernel);
      for (const id of kernel.region.nodes) append(this.kernelsHolding, id, kernel.node);
    }
    for (const node of report.nodes) {
      this.nodes.set(node.id, node);
      if (this.kernels.has(node.id)) continue;
      for (const forward of node.forward ?? []) append(this.gradients, forward, node.id);
    }
    for (const decision of report.decisions) {
      append(this.decisions, decision.node, decision);
      if (decision.other !== undefined) append(this.decisions, decision.other, decision);
    }
    for (const stage of report.stages) this.addEdits(stage);
    for (const phase of ["forward", "backward"] as const) {
      for (const id of this.finalStage(phase)?.graph?.nodes ?? []) this.finalPhase.set(id, phase);
    }
    const { nodes = [], lines = [], remainder = [] } = report.timings ?? {};
    for (const row of nodes) this.times.set(row.node, row);
    this.totalSeconds =
      sum(lines.map((share) => costOf(share).seconds)) + sum(remainder.map((part) => part.seconds));
    this.costs = new Costs(this);
    for (const { module, ...own } of report.memory?.modules ?? []) {
      for (const index of this.moduleChain(module)) {
        this.bytesByModule.set(index, addBytes(this.moduleBytes(index), own));
      }
    }
  }

  private addEdits(stage: Stage): void {
    for (const { removed, added, reason } of stage.edits) {
      // A kernel is tied to its operations by its region, which leaves them apart from each other.
      const plain = added.filter((id) => !this.kernels.has(id));
      for (const old of removed) {
        if (!this.fates.has(old)) this.fates.set(old, { stage, reason });
        for (const id of plain) {
          append(this.became, old, id);
          append(this.cameFrom, id, old);
        }
      }
    }
    // What the forward pass leaves out comes back in the backward pass.
    for (const id of stage.graph?.nodes ?? []) this.fates.delete(id);
  }

  /** The stage that holds the text of the one at `position`: an idle pass has none itself. */
  content(position: number): Stage | undefined {
    const { stages } = this.report;
    const phase = stages[position]?.phase;
    return stages.findLast(
      (s, i) => i <= position && s.phase === phase && (s.text !== undefined || s.omitted),
    );
  }

  finalPosition(phase: Phase): number {
    return this.report.stages.findLastIndex((stage) => stage.phase === phase);
  }

  finalStage(phase: Phase): Stage | undefined {
    return this.content(this.finalPosition(phase));
  }

  /** A kernel's operations, or else the node itself. */
  members(id: number): number[] {
    return this.kernels.get(id)?.region.nodes ?? [id];
  }

  descendants(id: number): Set<number> {
    return reachable(this.members(id), this.became);
  }

  /** The nodes of the final stages that do the work of `id`. */
  finalNodes(id: number): number[] {
    if (this.finalPhase.has(id)) return [id];
    const holders = this.withKernels(this.descendants(id));
    return [...holders].filter((holder) => this.finalPhase.has(holder));
  }

  private withKernels(ids: Iterable<number>): Set<number> {
    return reachable(ids, this.kernelsHolding);
  }

  private lineage(ids: number[]): number[] {
    return [...reachable(ids, this.became), ...reachable(ids, this.cameFrom)];
  }

  /** `id` in every stage, and its counterparts in the other direction. */
  private relatives(id: number): number[] {
    const members = this.members(id);
    const own = this.lineage(members);
    const backward = own.flatMap((node) => this.gradients.get(node) ?? []);
    const forward = members.flatMap((node) => this.nodes.get(node)?.forward ?? []);
    return [id, ...own, ...backward, ...this.lineage(forward)];
  }

  origins(id: number): Report["origins"] {
    return (this.nodes.get(id)?.origins ?? []).flatMap((i) => this.report.origins[i] ?? []);
  }

  /** The innermost source lines of a node. */
  linesOf(id: number): number[] {
    return [...new Set(this.origins(id).flatMap((origin) => origin.stack.at(-1) ?? []))];
  }

  /** From the outermost module down to `module`. */
  moduleChain(module: number | null): number[] {
    const chain = [];
    for (let at = module; at !== null; at = this.report.modules[at]?.parent ?? null) chain.push(at);
    return chain.reverse();
  }

  /** Every module for which a node works. A view inside a kernel does no work. */
  modulesOf(id: number): number[] {
    const members = this.members(id);
    const working = members.filter((member) => this.nodes.get(member)?.kind !== "view");
    const origins = (working.length ? working : members).flatMap((member) => this.origins(member));
    return [...new Set(origins.flatMap((origin) => origin.module ?? []))];
  }

  /** The bytes of a module with its submodules: those live at the peak, and those it saves. */
  moduleBytes(index: number): ModuleBytes {
    return this.bytesByModule.get(index) ?? NO_BYTES;
  }

  highlight({ node, other, line, module }: Target): Highlight {
    if (other) {
      const [a, b] = [this.highlight({ node, module }), this.highlight(other)];
      const both = (part: keyof Highlight) => new Set([...a[part], ...b[part]]);
      return { nodes: both("nodes"), lines: both("lines"), modules: both("modules") };
    }
    const chosen = node === undefined ? [] : [node];
    let related = chosen.flatMap((id) => this.relatives(id));
    let origins = chosen.flatMap((id) => this.origins(id));
    if (node === undefined) {
      const matches = this.report.origins.map((origin) =>
        line !== undefined
          ? origin.stack.includes(line)
          : module !== undefined && this.moduleChain(origin.module).includes(module),
      );
      origins = this.report.origins.filter((_, i) => matches[i]);
      related = this.report.nodes.filter((n) => n.origins.some((i) => matches[i])).map((n) => n.id);
    }
    const lines = origins.flatMap((origin) => origin.stack.at(-1) ?? []);
    const modules = origins.flatMap((origin) => origin.module ?? []);
    return {
      nodes: this.withKernels(related),
      lines: new Set(line !== undefined ? [line] : lines),
      modules: new Set(module !== undefined ? [module, ...modules] : modules),
    };
  }

  nodeName(id: number): string {
    return this.kernels.get(id)?.name ?? this.nodes.get(id)?.op ?? "an earlier operation";
  }

  /** A kernel's distinct operations, views last since they cost nothing. */
  kernelSummary(kernel: Kernel): string {
    const nodes = kernel.region.nodes.flatMap((id) => this.nodes.get(id) ?? []);
    nodes.sort((a, b) => Number(a.kind === "view") - Number(b.kind === "view"));
    return [...new Set(nodes.map((node) => node.op))].join(", ");
  }

  moduleName(index: number): string {
    const module = this.report.modules[index];
    return module ? module.path || module.type : "";
  }

  /** The same for a module's copies in the layers of a stack: "h.*.mlp". */
  layerName(index: number): string {
    return this.moduleName(index).replace(/\b\d+\b/g, "*");
  }

  /** Its costliest line, or the one that calls it if it is torch's own. */
  lineOfModule(index: number): number | undefined {
    const inside = this.report.origins.filter((o) => this.moduleChain(o.module).includes(index));
    // Its own code is where the stacks of its operations part.
    const first = inside[0]?.stack ?? [];
    const parting = first.findIndex((line, at) => inside.some(({ stack }) => stack[at] !== line));
    const lines = inside.flatMap(({ stack }) => stack.at(parting) ?? []);
    const costs = this.costs.byLine(index);
    return lines.sort((a, b) => (costs.get(b)?.seconds ?? 0) - (costs.get(a)?.seconds ?? 0))[0];
  }

  isLibraryLine(index: number): boolean {
    return this.report.sources[this.report.lines[index]?.source ?? -1]?.library ?? false;
  }

  /** With what their paths share written once: "layers.0.attention.{q, k, v}". */
  moduleNames(indexes: number[]): string {
    const paths = indexes.map((index) => this.moduleName(index).split("."));
    const [first = []] = paths;
    if (paths.length < 2) return first.join(".");
    let shared = 0;
    while (paths.every((path) => shared < path.length - 1 && path[shared] === first[shared]))
      shared++;
    const ends = paths.slice(0, MOST_NAMES).map((path) => path.slice(shared).join("."));
    if (paths.length > MOST_NAMES) ends.push(`${paths.length - MOST_NAMES} more`);
    return shared ? `${first.slice(0, shared).join(".")}.{${ends.join(", ")}}` : ends.join(", ");
  }

  lineName(index: number): string {
    const line = this.report.lines[index];
    return line ? `${this.report.sources[line.source]?.file ?? ""}:${line.number}` : "";
  }

  lineText(index: number): string {
    const line = this.report.lines[index];
    if (!line) return "";
    const first = this.report.sources[line.source]?.first_line ?? 1;
    return this.sourceLines[line.source]?.[line.number - first]?.trim() ?? "";
  }

  /** Where a node is, in a few words. */
  place(id: number): string {
    const [line] = this.linesOf(id);
    const parts = [this.moduleNames(this.modulesOf(id)), line !== undefined && this.lineName(line)];
    return parts.filter(Boolean).join(" · ");
  }
}

export function isLit({ node, line, module }: Target, highlight: Highlight): boolean {
  if (node !== undefined) return highlight.nodes.has(node);
  if (line !== undefined) return highlight.lines.has(line);
  return module !== undefined && highlight.modules.has(module);
}
