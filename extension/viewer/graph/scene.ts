/** The boxes and edges of a flow as it is folded now, with their words. */
import { costText, type Cost } from "../costs";
import { bytes, count, percent, shorten, shortenStart, sum } from "../format";
import { append, type Lookup } from "../lookup";
import { boundariesOf } from "./boundaries";
import type { Carried, Flow, Link, Terminal } from "./flow";
import { drawnChildren, isOpen, treeOf, type Item } from "./folding";
import { callsOf, costOf, isCopy } from "./measures";

const MOST_TAGS = 2;
const LABEL_WIDTH = 34;

export interface Box {
  item: Item;
  parent: Box | undefined;
  /** Empty unless it is open. */
  children: Box[];
  title: string;
  detail: string;
  cost: Cost | null;
  /** The kernels that it names. */
  tags: number[];
  /** What runs it, where there are too many kernels to name, or none. */
  runner: string;
}

/** All the links between two boxes. */
export interface Edge {
  from: string;
  to: string;
  tensors: Carried[];
  bytes: number;
  ghost: boolean;
  /** Why its ends are not fused, the reason for the most bytes first. */
  reasons: string[];
  label: string[];
  links: Link[];
}

export interface Scene {
  flow: Flow;
  /** Each comes before those inside it. */
  boxes: Box[];
  terminals: Terminal[];
  edges: Edge[];
}

export function costCaption(lookup: Lookup, cost: Cost | null): string {
  return cost?.seconds ? `${costText(cost)} · ${percent(cost.seconds / lookup.totalSeconds)}` : "";
}

/** Each tensor once, however many operations read it. */
export function tensorsOf(links: Link[]): Carried[] {
  return [...new Map(links.map(({ tensor }) => [tensor.key, tensor])).values()];
}

export function bytesOf(links: Link[]): number {
  return sum(tensorsOf(links).map((tensor) => tensor.bytes));
}

/** From 1 for an empty edge to 4 for the heaviest. What stays inside a kernel is thin. */
export function edgeWidths({ edges, flow }: Scene): (edge: Edge) => number {
  const ends = new Set(flow.terminals.map(({ key }) => key));
  const most = edges.reduce((largest, edge) => Math.max(largest, edge.bytes), 1);
  const isInside = ({ from, to, reasons }: Edge) =>
    flow.kind === "fusion" && reasons.length === 0 && !ends.has(from) && !ends.has(to);
  return (edge) => (isInside(edge) ? 1 : Number((1 + 3 * (edge.bytes / most) ** 0.7).toFixed(2)));
}

/** The links that leave one call for another, by the reason, those with the most bytes first. */
export function linksByReason(lookup: Lookup, flow: Flow, links: Link[]): [string, Link[]][] {
  const boundaries = boundariesOf(lookup, flow);
  const found = new Map<string, Link[]>();
  for (const link of links) {
    const [calls] = boundaries.crossed(link.from, link.to);
    if (calls) append(found, boundaries.reason(...calls), link);
  }
  const sizes = new Map([...found].map(([reason, some]) => [reason, bytesOf(some)]));
  return [...found].sort(([a], [b]) => (sizes.get(b) ?? 0) - (sizes.get(a) ?? 0));
}

function twoLines(text: string): string[] {
  const cut = text.length > LABEL_WIDTH ? text.indexOf(" ", text.length / 2 - 4) : -1;
  const lines = cut < 0 ? [text] : [text.slice(0, cut), text.slice(cut + 1)];
  return lines.map((line) => shorten(line, LABEL_WIDTH + 8));
}

function runners(
  lookup: Lookup,
  flow: Flow,
  item: Item,
  cost: Cost | null,
): Pick<Box, "tags" | "runner"> {
  const isFolded = item.children.length > 0 && item.kind !== "kernel";
  if (item.kind === "view" || flow.kind === "stage" || (flow.kind === "fusion" && !isFolded)) {
    return { tags: [], runner: "" };
  }
  const calls = callsOf(lookup, flow, item);
  const kernels = calls.filter((call) => lookup.kernels.has(call));
  const others = calls.length > kernels.length ? "torch" : "";
  // The copies that keep a weight for the backward pass would crowd out the kernel that computes.
  const computing = kernels.filter((kernel) => !isCopy(lookup, kernel));
  const tags = kernels.length > 1 && computing.length ? computing : kernels;
  if (flow.kind === "model" && tags.length <= MOST_TAGS) {
    const isGone = flow.phase === "forward" && item.steps.every(({ work }) => work.length === 0);
    const copies = kernels.length - tags.length;
    const rest = [others, copies > 0 && (copies > 1 ? `${copies} copies` : "a copy")];
    const runner =
      rest.filter(Boolean).join(" + ") + (tags.length && rest.some(Boolean) ? " +" : "");
    return { tags, runner: isGone && !cost?.seconds ? "optimized away" : runner };
  }
  const parts = [kernels.length > 0 && count(kernels.length, "kernel"), others];
  return { tags: [], runner: parts.filter(Boolean).join(" + ") };
}

function boxOf(lookup: Lookup, flow: Flow, item: Item, parent: Box | undefined, path: string): Box {
  // A bare number says little, so it keeps the name of its list.
  const outer = /^\.\d/.test(item.title.slice(path.length)) ? path.replace(/\.?[^.]*$/, "") : path;
  const own = item.title.startsWith(`${outer}.`) ? item.title.slice(outer.length + 1) : item.title;
  const detail = item.steps.every((step) => step.isRecomputed) ? "recomputed" : item.detail;
  const cost = costOf(lookup, flow, item);
  const piece = item.piece ? ` (${item.piece[0]} of ${item.piece[1]})` : "";
  return {
    item,
    parent,
    children: [],
    title: shortenStart(own, 48) + piece,
    detail: item.kind === "view" ? "" : shorten(detail, 30),
    cost,
    ...runners(lookup, flow, item, cost),
  };
}

function edgesOf(lookup: Lookup, flow: Flow, boxes: Box[]): Edge[] {
  const homes = new Map<string, string>();
  for (const { item, children } of boxes) {
    if (children.length === 0) for (const step of item.steps) homes.set(step.key, item.key);
  }
  const bundles = new Map<string, Link[]>();
  for (const link of flow.links) {
    const [from, to] = [homes.get(link.from) ?? link.from, homes.get(link.to) ?? link.to];
    if (from !== to) append(bundles, `${from} ${to}`, link);
  }
  return [...bundles].map(([ends, all]) => {
    const [from = "", to = ""] = ends.split(" ");
    const ghost = all.every((link) => link.ghost);
    const links = ghost ? all : all.filter((link) => !link.ghost);
    const byReason = flow.kind === "fusion" ? linksByReason(lookup, flow, links) : [];
    const [reasons, size] = [byReason.map(([reason]) => reason), bytesOf(links)];
    const more = reasons.length > 1 ? `  +${count(reasons.length - 1, "reason")}` : "";
    const label = reasons[0] ? [(size ? bytes(size) : "") + more, ...twoLines(reasons[0])] : [];
    return { from, to, tensors: tensorsOf(links), bytes: size, ghost, reasons, label, links };
  });
}

export function sceneOf(lookup: Lookup, flow: Flow, open: Set<string>): Scene {
  const boxes: Box[] = [];
  const add = (outer: Item, parent: Box | undefined, outerPath: string) => {
    const path = outer.kind === "module" ? outer.title : outerPath;
    for (const item of drawnChildren(outer, open)) {
      const box = boxOf(lookup, flow, item, parent, path);
      boxes.push(box);
      parent?.children.push(box);
      if (isOpen(item, open)) add(item, box, path);
    }
  };
  add(treeOf(lookup, flow), undefined, "");
  return { flow, boxes, terminals: flow.terminals, edges: edgesOf(lookup, flow, boxes) };
}
