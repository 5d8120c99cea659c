/** A stage as a tree of things that fold: modules, runs of operations, fusion regions. */
import { count } from "../format";
import type { Lookup } from "../lookup";
import type { Graph, Target } from "../schema";

const MOST_CHILDREN = 40;
const CHUNKS = 10;
const LONGEST_LOOSE_RUN = 3;
/** About as many boxes as can be read without zooming. */
const FIRST_SIGHT = 16;

export interface Item {
  key: string;
  kind: "operation" | "kernel" | "module" | "group";
  title: string;
  detail: string;
  target?: Target;
  /** The stage's nodes inside it. For an operation in a region, that operation. */
  nodes: number[];
  children: Item[];
  /** Shared by the layers of one stack, which fold into a single box. */
  series?: string;
  /** Set on the box that stands for several of them. */
  layers?: number;
}

function operation(lookup: Lookup, id: number, key: string): Item {
  const { op = "", type = "" } = lookup.nodes.get(id) ?? {};
  const target = { node: id };
  return { key, kind: "operation", title: op, detail: type, target, nodes: [id], children: [] };
}

export function memberKey(kernel: number, id: number): string {
  return `n${kernel}_${id}`;
}

function nodeItem(lookup: Lookup, id: number): Item {
  const item = operation(lookup, id, `n${id}`);
  const kernel = lookup.kernels.get(id);
  if (!kernel) return item;
  const { nodes } = kernel.region;
  const members = nodes.length > 1 ? nodes.map((n) => operation(lookup, n, memberKey(id, n))) : [];
  const detail = members.length ? lookup.kernelSummary(kernel) : item.detail;
  return { ...item, kind: "kernel", title: kernel.name, detail, children: chunked(members) };
}

function group(children: Item[]): Item {
  const nodes = children.flatMap((child) => child.nodes);
  const detail = [...new Set(children.map((child) => child.title))].slice(0, 8).join(", ");
  const key = `g${children[0]?.key ?? ""}_${nodes.length}`;
  return { key, kind: "group", title: count(nodes.length, "operation"), detail, nodes, children };
}

/** Neighbours for which `together` holds, gathered into runs. */
function runsOf(items: Item[], together: (a: Item, b: Item) => boolean): Item[][] {
  const runs: Item[][] = [];
  for (const item of items) {
    const run = runs.at(-1);
    const last = run?.at(-1);
    if (run && last && together(last, item)) run.push(item);
    else runs.push([item]);
  }
  return runs;
}

const sameSeries = (a: Item, b: Item) => a.series !== undefined && a.series === b.series;

function chunked(items: Item[]): Item[] {
  if (runsOf(items, sameSeries).length <= MOST_CHILDREN) return items;
  const size = Math.max(Math.ceil(items.length / CHUNKS), CHUNKS);
  const chunks = [];
  for (let start = 0; start < items.length; start += size) {
    chunks.push(group(chunked(items.slice(start, start + size))));
  }
  return chunks;
}

function tidy(item: Item): Item {
  let children = item.children.map((child) => (child.kind === "module" ? tidy(child) : child));
  if (children.some((child) => child.kind === "module")) {
    const loose = runsOf(children, (a, b) => a.kind !== "module" && b.kind !== "module");
    children = loose.flatMap((run) => (run.length > LONGEST_LOOSE_RUN ? group(chunked(run)) : run));
  }
  return { ...item, children: chunked(children) };
}

export function buildTree(lookup: Lookup, graph: Graph): Item {
  const root = group([]);
  const modules = new Map<number, Item>();
  for (const id of graph.nodes) {
    let parent = root;
    for (const module of lookup.moduleChain(lookup.moduleOf(id))) {
      let item = modules.get(module);
      if (!item) {
        const { path = "", type = "" } = lookup.report.modules[module] ?? {};
        const stack = /^(.*?)\d+$/.exec(path)?.[1];
        const series = stack === undefined ? undefined : `${stack} ${type}`;
        const [key, title, detail] = [`m${module}`, path || type, path ? type : ""];
        item = {
          key,
          kind: "module",
          title,
          detail,
          target: { module },
          nodes: [],
          children: [],
          series,
        };
        modules.set(module, item);
        parent.children.push(item);
      }
      item.nodes.push(id);
      parent = item;
    }
    parent.children.push(nodeItem(lookup, id));
  }
  let tree = tidy(root);
  while (tree.children.length === 1 && tree.children[0]?.kind === "module") tree = tree.children[0];
  return tree;
}

/** An item's children as drawn: closed layers of one stack become one box, which opens the first. */
export function drawnChildren(item: Item, open: Set<string>): Item[] {
  const closedSeries = (a: Item, b: Item) =>
    sameSeries(a, b) && !open.has(a.key) && !open.has(b.key);
  return runsOf(item.children, closedSeries).flatMap((run) => {
    const [first] = run;
    if (!first || run.length === 1) return run;
    const numbers = run.map((layer) => Number(/\d+$/.exec(layer.title)?.[0]));
    const range = `${Math.min(...numbers)}–${Math.max(...numbers)}`;
    const title = `${first.title.replace(/\d+$/, range)}  × ${run.length}`;
    return { ...first, title, layers: run.length, nodes: run.flatMap((layer) => layer.nodes) };
  });
}

function boxCount(item: Item, open: Set<string>): number {
  const boxes = (child: Item) => (open.has(child.key) ? boxCount(child, open) : 1);
  return drawnChildren(item, open).reduce((total, child) => total + boxes(child), 0);
}

function holdsStack(item: Item): boolean {
  return (
    runsOf(item.children, sameSeries).length < item.children.length ||
    item.children.some(holdsStack)
  );
}

/** Opens the way to each stack of layers, or if there is none what fits, from the outside in. */
export function firstSight(tree: Item): Set<string> {
  const open = new Set<string>();
  const waiting = drawnChildren(tree, open);
  const [alone, stacked] = [waiting.length === 1, holdsStack(tree)];
  for (const item of waiting) {
    const wanted = stacked ? !item.layers && holdsStack(item) : item.kind !== "group" || alone;
    if (!wanted || item.children.length === 0) continue;
    open.add(item.key);
    const limit = item.kind === "kernel" && open.size === 1 ? 2 * FIRST_SIGHT : FIRST_SIGHT;
    if (boxCount(tree, open) > limit) open.delete(item.key);
    else waiting.push(...drawnChildren(item, open));
  }
  return open;
}

/** The keys to open so that the first item for which `wanted` holds is in sight. */
export function pathTo(item: Item, wanted: (item: Item) => boolean): string[] | null {
  for (const child of item.children) {
    // A closed layer would stay hidden in its stack.
    if (wanted(child)) return child.series === undefined ? [] : [child.key];
    const rest = pathTo(child, wanted);
    if (rest) return [child.key, ...rest];
  }
  return null;
}
