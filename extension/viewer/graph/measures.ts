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

/** The kernels, and the operations left to torch, that do the item's work. */
export function callsOf(lookup: Lookup, flow: Flow, item: Item): number[] {
  const { calls } = running(lookup);
  if (flow.kind !== "model") return [...new Set(item.steps.map(callOf))];
  // Every kernel that reads a view repeats it, which is no work for the view's module.
  const working = workOf(item).filter(
    (id) => !/view|factory/.test(lookup.nodes.get(id)?.kind ?? ""),
  );
  return [...new Set(working.flatMap((id) => calls.get(id) ?? []))];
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
  if (module === undefined || flow.phase === "optimizer") return costs.ofNodes(workOf(item));
  return costs.ofModule(module, flow.phase);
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
