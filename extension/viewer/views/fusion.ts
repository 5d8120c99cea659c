/** The kernels as a graph, what crosses between them and why, and the question about any two. */
import type { Context } from "../context";
import { button, el, list, note, section, table } from "../dom";
import { bytes, count, time } from "../format";
import { boundariesOf, nounOf, whyByItself } from "../graph/boundaries";
import { callOf, fusionFlows, type Flow } from "../graph/flow";
import { purposeOf } from "../graph/measures";
import { chosenFlow, graphPanel } from "../graph/panel";
import { bytesOf, linksByReason } from "../graph/scene";
import { append } from "../lookup";
import type { Target } from "../schema";
import { searchBox } from "../search";
import { nameOf } from "./blockers";

function pairPicker(context: Context): HTMLElement {
  // Kept here too, so that the second may be named before the first.
  const pair: (Target | undefined)[] = [];
  const boxes = ["First operation or module", "Second operation or module"].map((label, at) =>
    searchBox(context, label, true, (target) => {
      pair[at] = target;
      const [first, other] = pair;
      if (first) context.select({ ...first, other });
      else show();
    }),
  );
  const show = () =>
    boxes.forEach((box, at) => {
      const [input, target] = [box.querySelector("input"), pair[at]];
      if (input) input.value = target ? nameOf(context.lookup, target) : "";
    });
  const follow = () => {
    const { node, module, other } = context.entry.selection;
    pair.splice(0, 2, (node ?? module) === undefined ? undefined : { node, module }, other);
    show();
  };
  follow();
  context.onSelection(follow);
  const hint = el("span", "note", "or click an edge");
  return el("div", "row pair-picker", el("b", "nowrap", "Why not fused?"), ...boxes, hint);
}

function reasons(context: Context, flow: Flow): HTMLElement | false {
  const { lookup } = context;
  const boundaries = boundariesOf(lookup, flow);
  const found = linksByReason(lookup, flow, flow.links);
  const most = bytesOf(found[0]?.[1] ?? []);
  const rows = list(
    found,
    ([reason, links]) => {
      const { from, to } = links.reduce((a, b) => (b.tensor.bytes > a.tensor.bytes ? b : a));
      const [[node, other] = []] = boundaries.crossed(from, to);
      const size = bytesOf(links);
      const ask = () => context.select({ node, other: { node: other } });
      const row = button(
        "cost-row reason-row",
        ask,
        el("span", "", reason),
        el("span", "number", size > 0 && bytes(size)),
      );
      row.style.setProperty("--share", `${(size / (most || 1)) * 100}%`);
      return row;
    },
    5,
  );
  return found.length > 0 && section("What crosses between kernels, and why", rows);
}

function kernelTable(context: Context, calls: number[]): HTMLElement {
  const { lookup } = context;
  const seconds = (node: number) => lookup.times.get(node)?.seconds ?? 0;
  const kernels = calls.flatMap((call) => lookup.kernels.get(call) ?? []);
  kernels.sort((a, b) => seconds(b.node) - seconds(a.node));
  if (kernels.length === 0) return section("Kernels", note("No executor generated a kernel."));
  const rows = table(
    ["Kernel", ">Moves", ">Time"],
    kernels,
    (kernel) => [
      el(
        "span",
        "clip faint",
        context.nodeLink(kernel.node),
        `  ${purposeOf(lookup, kernel.node)}`,
      ),
      bytes(kernel.bytes),
      seconds(kernel.node) ? time(seconds(kernel.node)) : "",
    ],
    8,
  );
  return section(count(kernels.length, "kernel"), rows);
}

function leftToTorch(context: Context, calls: number[]): HTMLElement | false {
  const { lookup } = context;
  const groups = new Map<string, number[]>();
  for (const id of calls) {
    if (!lookup.kernels.has(id))
      append(groups, `${nounOf(lookup, id)} ${whyByItself(lookup, id)}`, id);
  }
  const largestFirst = [...groups.values()].sort((a, b) => b.length - a.length);
  const rows = table(["Operation", ">Count", "Why"], largestFirst, ([id = -1, ...rest]) => [
    context.nodeLink(id),
    String(rest.length + 1),
    whyByItself(lookup, id),
  ]);
  return groups.size > 0 && section("Left to torch", rows);
}

function summary(context: Context): HTMLElement {
  const flow = chosenFlow(context, fusionFlows(context.lookup));
  if (!flow) return el("div");
  const calls = [...new Set(flow.steps.map(callOf))];
  const parts = [reasons(context, flow), kernelTable(context, calls), leftToTorch(context, calls)];
  return el("div", "page", ...parts);
}

export function fusionView(context: Context): HTMLElement {
  const lists = el("div", "fusion-lists");
  const graph = graphPanel(context, fusionFlows(context.lookup), () => redraw());
  const redraw = context.slot(lists, summary);
  return el("div", "column grow", pairPicker(context), el("div", "fusion grow", graph, lists));
}
