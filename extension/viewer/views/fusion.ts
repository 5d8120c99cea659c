/** The regions, what was left out of them, and the question about any two operations. */
import type { Context } from "../context";
import { el, note, section, table } from "../dom";
import { bytes, count, time } from "../format";
import { append } from "../lookup";
import { searchBox } from "../search";

function pairPicker(context: Context): HTMLElement {
  const pick = (role: "node" | "other", label: string) =>
    searchBox(context, label, true, ({ node }, input) => {
      const { selection } = context.host.entry;
      input.value = node === undefined ? "" : context.lookup.nodeName(node);
      context.select({ node: selection.node ?? node, other: selection.other, [role]: node });
    });
  return section(
    "Why weren't these two fused?",
    el("div", "row", pick("node", "First operation"), pick("other", "Second operation")),
    note("Or click one operation and Shift-click another, in any view."),
  );
}

function regions(context: Context): HTMLElement {
  const { lookup, report } = context;
  const seconds = (node: number) => lookup.times.get(node)?.seconds ?? 0;
  const kernels = report.kernels.filter((kernel) => lookup.finalPhase.has(kernel.node));
  kernels.sort((a, b) => seconds(b.node) - seconds(a.node));
  if (kernels.length === 0) return section("Kernels", note("No executor generated a kernel."));
  const rows = table(
    ["Kernel", "Operations", ">Moves", ">Time"],
    kernels,
    (kernel) => [
      context.nodeLink(kernel.node),
      el(
        "span",
        "clip",
        el("span", "faint", `${kernel.region.nodes.length}  `),
        lookup.kernelSummary(kernel),
        el("span", "faint", `  ${lookup.place(kernel.node)}`),
      ),
      bytes(kernel.bytes),
      seconds(kernel.node) ? time(seconds(kernel.node)) : "",
    ],
    10,
  );
  return section(count(kernels.length, "kernel"), rows);
}

function leftToTorch(context: Context): HTMLElement | null {
  const { lookup } = context;
  const byOperator = new Map<string, number[]>();
  for (const id of lookup.finalPhase.keys()) {
    if (!lookup.kernels.has(id)) append(byOperator, lookup.nodeName(id), id);
  }
  if (byOperator.size === 0) return null;
  const groups = [...byOperator.values()].sort((a, b) => b.length - a.length);
  const rows = table(["Operation", ">Count", "Why"], groups, (ids) => {
    const decisions = ids.flatMap((id) => lookup.decisions.get(id) ?? []);
    const declined = decisions.filter((decision) => decision.verdict === "declined");
    const reasons = [...new Set(declined.map((d) => `${d.executor}: ${d.reason}`))].slice(0, 3);
    const why = el("div", "", ...reasons.map((reason) => el("div", "", reason)));
    return [context.nodeLink(ids[0] ?? -1), String(ids.length), why];
  });
  return section("Left to torch", rows);
}

export function fusionView(context: Context): HTMLElement {
  return el("div", "page", pairPicker(context), regions(context), leftToTorch(context));
}
