/** The figures of a box: its time, the bytes that it writes, and what runs it. */
import { total, type Cost } from "../costs";
import { sum } from "../format";
import { append, type Lookup } from "../lookup";
import { callOf, isGraphReplay, isView, outermost, perReport, type Flow, type Mark } from "./flow";
import type { Item } from "./folding";

/** For each operation of the final stages: the calls that run it, and the bytes that it stores. */
const running = perReport((lookup) => {
  const calls = new Map<number, number[]>();
  const written = new Map<number, number>();
  const write = (node: number, bytes: number) =>
    written.set(node, (written.get(node) ?? 0) + bytes);
  const pending = new Set(lookup.finalPhase.keys());
  for (const id of pending) {
    const kernel = lookup.kernels.get(id);
    if (isGraphReplay(lookup, id)) {
      for (const inner of lookup.members(id)) pending.add(inner);
      continue;
    }
    for (const member of lookup.members(id)) append(calls, member, id);
    if (kernel)
      kernel.outputs.forEach(({ bytes }, at) => write(kernel.region.returns[at] ?? id, bytes));
    else if (!isView(lookup, id)) write(id, sum(lookup.nodes.get(id)?.bytes ?? []));
  }
  return { calls, written };
});

function workOf(item: Item): number[] {
  return [...new Set(item.steps.flatMap((step) => step.work))];
}

export function executorOf(lookup: Lookup, call: number): string {
  return lookup.kernels.get(call)?.executor ?? "torch";
}

/** Views and fills are repeated in every kernel that reads them, so they say nothing about one. */
export function doesWork(lookup: Lookup, node: number): boolean {
  return !/^(view|factory)$/.test(lookup.nodes.get(node)?.kind ?? "");
}

export function isCopy(lookup: Lookup, call: number): boolean {
  return lookup.members(call).every((id) => isView(lookup, id) || lookup.nodeName(id) === "clone");
}

/** For each operation that runs, the model's names for it: a leaf module's, or else an operator's. */
const modelNames = perReport((lookup) => {
  const { dataflow = [], modules } = lookup.report;
  const parents = new Set(modules.map(({ parent }) => parent));
  const names = new Map<number, string[]>();
  for (const { graph, work } of dataflow) {
    graph.nodes.forEach((node, at) => {
      const module = lookup.origins(node)[0]?.module ?? null;
      const { path = "", type = "" } =
        module === null || parents.has(module) ? {} : (modules[module] ?? {});
      const name = /[^.]*$/.exec(path)?.[0] ?? "";
      const known = !path ? lookup.nodeName(node) : /^\d+$/.test(name) ? type : name;
      for (const id of work[at] ?? []) append(names, id, known);
    });
  }
  return names;
});

/** What a call does, in the model's words: "add, ln_2". */
export function purposeOf(lookup: Lookup, call: number): string {
  const [members, names] = [lookup.members(call), modelNames(lookup)];
  const working = members.filter((id) => doesWork(lookup, id));
  const all = (working.length ? working : members).flatMap(
    (id) => names.get(id) ?? lookup.nodeName(id),
  );
  const list = [...new Set(all)].join(", ");
  return isCopy(lookup, call) && list !== "clone" ? `a copy for ${list}` : list;
}

/** The kernels, and the operations left to torch, that do the item's work. */
export function callsOf(lookup: Lookup, flow: Flow, item: Item): number[] {
  const { calls } = running(lookup);
  if (flow.kind !== "model") return [...new Set(item.steps.map(callOf))];
  const work = workOf(item).filter((id) => !isView(lookup, id));
  const working = work.filter((id) => doesWork(lookup, id));
  return [...new Set((working.length ? working : work).flatMap((id) => calls.get(id) ?? []))];
}

export function bytesWritten(lookup: Lookup, item: Item): number {
  const { written } = running(lookup);
  return sum(workOf(item).map((id) => written.get(id) ?? 0));
}

/** Null where the box has no time of its own to show. */
export function costOf(lookup: Lookup, flow: Flow, item: Item): Cost | null {
  const { costs, report } = lookup;
  if (!report.timings) return null;
  if (flow.kind !== "model") {
    // A module's kernels are not its time, as a kernel that it shares is drawn outside it.
    const node = item.target?.node;
    const isCall = item.kind === "kernel" || (item.kind === "operation" && item.steps.length === 1);
    return isCall && node !== undefined && lookup.times.has(node) ? costs.ofNode(node) : null;
  }
  if (item.kind === "stack") {
    return total(item.children.flatMap((child) => costOf(lookup, flow, child) ?? []));
  }
  const module = item.kind === "module" && !item.piece ? item.target?.module : undefined;
  return module === undefined ? costs.ofNodes(workOf(item)) : costs.ofModule(module, flow.phase);
}

/** Orders boxes by how much they matter: by changes in a stage, and otherwise by time. */
export function weightOf(lookup: Lookup, flow: Flow, item: Item): number {
  if (flow.kind === "stage") return new Set(item.steps.flatMap((s) => s.mark?.edit ?? [])).size;
  if (flow.kind === "model") return costOf(lookup, flow, item)?.seconds ?? 0;
  return sum(callsOf(lookup, flow, item).map((call) => lookup.times.get(call)?.seconds ?? 0));
}

/** How many operations the pass added and removed in it, and how many replacements it made. */
export function changesIn(item: Item): Record<Mark["change"], number> {
  const found = { added: new Set(), replaced: new Set(), removed: new Set() };
  for (const step of item.steps) {
    const { mark } = step;
    if (mark) found[mark.change].add(mark.change === "replaced" ? mark.edit : outermost(step));
  }
  return { added: found.added.size, replaced: found.replaced.size, removed: found.removed.size };
}
