/** A flow as a tree of things that fold: modules, functions, kernels and runs of operations. */
import { count, shorten } from "../format";
import { append, type Lookup } from "../lookup";
import type { Target } from "../schema";
import { isView, outermost, type Flow, type Step } from "./flow";
import { acyclicRuns, runsOf } from "./grouping";
import { doesWork, purposeOf } from "./measures";

const MOST_CHILDREN = 40;
const CHUNKS = 10;
const LONGEST_LOOSE_RUN = 6;
/** With fewer operations, or with nothing beside it, a function or a line gets no box. */
const SMALLEST: Partial<Record<Item["kind"], number>> = { function: 5, line: 24 };
const SMALLEST_STACK = 3;
const APART = "apart";
const DECORATOR = /wrap|decorat|\binner$/;

export interface Item {
  key: string;
  /** A "stack" stands for the closed layers of one list, and what lies between them. */
  kind:
    "operation" | "view" | "kernel" | "module" | "function" | "line" | "edit" | "group" | "stack";
  title: string;
  detail: string;
  target?: Target;
  steps: Step[];
  children: Item[];
  /** Shared by the layers of one stack. */
  series?: string;
  /** For a module that cannot be one box: which of its boxes this is, and how many there are. */
  piece?: [number, number];
}

type Level = Omit<Item, "steps" | "children">;

function distinctTitles(items: { title: string }[]): string {
  return [...new Set(items.map(({ title }) => title))].slice(0, 8).join(", ");
}

/** A kernel's name says less than what it does. */
function contents(items: Item[]): string {
  const words = ({ kind, title, detail }: Item) =>
    kind === "kernel" || kind === "group" ? detail.split(", ") : title;
  return distinctTitles(items.flatMap(words).map((title) => ({ title })));
}

function group(children: Item[]): Item {
  const steps = children.flatMap((child) => child.steps);
  const key = `g${steps[0]?.key ?? ""}_${steps.length}`;
  const title = count(new Set(steps.map(outermost)).size, "operation");
  return { key, kind: "group", title, detail: contents(children), steps, children };
}

/** Whether it is no module, and so may lie between two layers of a stack. */
const isLoose = (item: Item) => item.kind !== "module";

/** Gathers the layers of each stack for which `folds` holds, with what lies between them. */
function stackRuns(items: Item[], folds: (item: Item) => boolean): Item[][] {
  const runs: Item[][] = [];
  let stack = -1;
  for (const item of items) {
    const continues = item.series !== undefined && item.series === runs[stack]?.[0]?.series;
    if (continues && folds(item)) runs[stack]?.push(...runs.splice(stack + 1).flat(), item);
    else runs.push([item]);
    if (!folds(item)) stack = -1;
    else if (!isLoose(item)) stack = runs.length - 1;
  }
  return runs;
}

function chunked(items: Item[]): Item[] {
  if (stackRuns(items, () => true).length <= MOST_CHILDREN) return items;
  const size = Math.max(Math.ceil(items.length / CHUNKS), CHUNKS);
  const chunks = [];
  for (let start = 0; start < items.length; start += size) {
    chunks.push(group(chunked(items.slice(start, start + size))));
  }
  return chunks;
}

function tidied(items: Item[]): Item[] {
  const layers = new Map<string | undefined, Item[]>();
  for (const item of items) if (item.series) append(layers, item.series, item);
  for (const few of layers.values()) {
    const modules = new Set(few.map(({ target }) => target?.module));
    if (modules.size < SMALLEST_STACK) for (const item of few) item.series = undefined;
  }
  if (items.every(isLoose)) return chunked(items);
  const isPlain = ({ kind }: Item) => kind === "operation" || kind === "view";
  const runs = runsOf(items, (a, b) => isPlain(a) && isPlain(b));
  const isLong = (run: Item[]) => run.filter((i) => i.kind !== "view").length > LONGEST_LOOSE_RUN;
  return chunked(runs.flatMap((run) => (isLong(run) ? group(chunked(run)) : run)));
}

/** The nodes that no edge touches, such as copies of weights, if they would clutter the rest. */
function unconnected({ steps, links }: Flow): Set<number> {
  const nodes = new Map(steps.map((step) => [step.key, outermost(step)]));
  const found = new Set(nodes.values());
  const all = found.size;
  for (const link of links) {
    const [from = -1, to = -1] = [nodes.get(link.from), nodes.get(link.to)];
    if (from !== to) [from, to].forEach((node) => found.delete(node));
  }
  return found.size > 2 && found.size < all ? found : new Set();
}

class TreeBuilder {
  private readonly sources = new Map<Step, Step[]>();
  private readonly paths = new Map<Step, Level[]>();
  private readonly places = new Map<number | undefined, Level[]>();
  private readonly homes = new Map<number, Level[]>();
  private readonly pieces = new Map<string, Item[]>();
  private readonly unconnected: Set<number>;

  constructor(
    private readonly lookup: Lookup,
    private readonly flow: Flow,
  ) {
    const steps = new Map(flow.steps.map((step) => [step.key, step]));
    for (const link of flow.links) {
      const [from, to] = [steps.get(link.from), steps.get(link.to)];
      if (from && to) append(this.sources, to, from);
    }
    this.unconnected = flow.kind === "model" ? new Set() : unconnected(flow);
    for (const step of flow.steps) this.paths.set(step, this.pathOf(step));
  }

  build(): Item {
    const root = { ...group([]), steps: this.flow.steps, children: this.nest(this.flow.steps, 0) };
    for (const items of this.pieces.values()) {
      if (items.length === 1 || items[0]?.kind !== "module") continue;
      items.forEach((item, at) => (item.piece = [at + 1, items.length]));
    }
    // A frame around everything says nothing.
    const apart = root.children.filter(({ key }) => key === APART);
    let tree = { ...root, children: root.children.filter(({ key }) => key !== APART) };
    const isWrapper = ([only, other]: Item[]) =>
      !other && only?.children.length && (only.kind === "module" || only.kind === "function");
    while (isWrapper(tree.children)) tree = tree.children[0] ?? tree;
    return { ...tree, steps: root.steps, children: [...tree.children, ...apart] };
  }

  /** The modules of an origin, and the function that the innermost one's `forward` had called. */
  private place(position: number | undefined): Level[] {
    const known = this.places.get(position);
    if (known) return known;
    const { lookup } = this;
    const { origins, modules, sources, lines } = lookup.report;
    const { module: innermost = null, stack = [] } = origins[position ?? -1] ?? {};
    const levels = lookup.moduleChain(innermost).map((module): Level => {
      const { path = "", type = "" } = modules[module] ?? {};
      const list = /^(.*\.)?\d+$/.exec(path);
      const series = list ? `${list[1] ?? ""} ${type}` : undefined;
      const [title, detail] = [path || type, path ? type : ""];
      return { key: `m${module}`, kind: "module", title, detail, target: { module }, series };
    });
    const functions = stack.map((line) => sources[lines[line]?.source ?? -1]?.function ?? "");
    const caller = innermost === null ? 0 : functions.findLastIndex((f) => /\bforward$/.test(f));
    const name = functions.slice(caller + 1).find((each) => !DECORATOR.test(each));
    const line = stack[caller];
    if (line !== undefined && name && this.flow.kind !== "fusion") {
      const key = `f${innermost ?? ""}_${line}`;
      levels.push({ key, kind: "function", title: `${name}()`, detail: "", target: { line } });
    }
    // Outside modules a line is all that there is to go by, as for an optimizer's step.
    if (levels.length === 0 && line !== undefined) {
      const title = shorten(lookup.lineText(line), 44) || lookup.lineName(line);
      levels.push({ key: `l${line}`, kind: "line", title, detail: "", target: { line } });
    }
    this.places.set(position, levels);
    return levels;
  }

  /** A kernel is drawn in the innermost module that holds all of its work. */
  private home(node: number): Level[] {
    const { lookup } = this;
    const placeOf = (id: number) => this.place(lookup.nodes.get(id)?.origins[0]);
    if (!lookup.kernels.has(node)) return placeOf(node);
    let home = this.homes.get(node);
    if (home) return home;
    const members = lookup.members(node);
    const working = members.filter((id) => doesWork(lookup, id));
    for (const place of (working.length ? working : members).map(placeOf)) {
      home = (home ?? place).filter(({ key }, depth) => key === place[depth]?.key);
    }
    this.homes.set(node, (home ??= placeOf(node)));
    return home;
  }

  private kernelLevel(node: number): Level {
    const [title, detail] = [this.lookup.nodeName(node), purposeOf(this.lookup, node)];
    return { key: `n${node}`, kind: "kernel", title, detail, target: { node } };
  }

  private pathOf(step: Step): Level[] {
    const { lookup } = this;
    const isApart = this.unconnected.has(outermost(step));
    const path: Level[] = isApart
      ? [{ key: APART, kind: "group", title: `${this.unconnected.size} unconnected`, detail: "" }]
      : [...this.home(outermost(step))];
    const { change, edit } = step.mark ?? {};
    const [replaced] = edit?.removed ?? [];
    if (change === "replaced" && replaced !== undefined && (edit?.added.length ?? 0) > 1) {
      const title = distinctTitles(
        edit?.removed.map((id) => ({ title: lookup.nodeName(id) })) ?? [],
      );
      path.push({
        key: `e${replaced}`,
        kind: "edit",
        title,
        detail: "",
        target: { node: replaced },
      });
    }
    for (const node of step.kernels) {
      path.push({ key: `n${node}`, kind: "kernel", title: "", detail: "", target: { node } });
    }
    if (!isView(lookup, step.node)) return path;

    // A chain of views is one small box.
    const [source] = this.sources.get(step) ?? [];
    const before = source && source.mark?.change === change ? this.paths.get(source) : undefined;
    const chain = before?.at(-1);
    const continues = chain?.kind === "view" && before?.at(-2)?.key === path.at(-1)?.key;
    return [
      ...path,
      continues ? chain : { key: `v${step.key}`, kind: "view", title: "", detail: "" },
    ];
  }

  private leaf(step: Step): Item {
    const { lookup } = this;
    const { key, node } = step;
    if (lookup.kernels.has(node)) return { ...this.kernelLevel(node), steps: [step], children: [] };
    const kind = isView(lookup, node) ? "view" : "operation";
    const title = lookup.nodeName(node);
    const isCall = this.flow.kind === "fusion" && step.kernels.length === 0;
    const purpose = isCall ? purposeOf(lookup, node) : title;
    const detail = purpose === title ? (lookup.nodes.get(node)?.type ?? "") : purpose;
    return { key, kind, title, detail, target: { node }, steps: [step], children: [] };
  }

  private nest(steps: Step[], depth: number): Item[] {
    return tidied(this.items(steps, depth));
  }

  private items(steps: Step[], depth: number): Item[] {
    const levelOf = (step: Step | undefined) => step && this.paths.get(step)?.[depth];
    const keyOf = (step: Step) => levelOf(step)?.key ?? step.key;
    const runs = acyclicRuns(steps, keyOf, (step) => this.sources.get(step) ?? []);
    return runs.flatMap((run) => {
      const level = levelOf(run[0]);
      if (!level) return run.map((step) => this.leaf(step));
      const smallest = SMALLEST[level.kind];
      // An optimizer's step is a tangle of the same few operations for every weight.
      const isAlone = runs.length === 1 && this.flow.phase !== "optimizer";
      const isNeedless = smallest
        ? run.length < smallest || isAlone
        : level.kind === "view" && run.length === 1;
      return isNeedless ? this.items(run, depth + 1) : this.folded(level, run, depth);
    });
  }

  private folded(level: Level, steps: Step[], depth: number): Item {
    const inner = this.nest(steps, depth + 1);
    const [only] = inner.length === 1 ? inner : [];
    const isCall =
      only?.kind === "kernel" || (this.flow.kind === "fusion" && !only?.children.length);
    if (only && /module|line/.test(level.kind) && only.kind !== "module" && isCall) return only;

    const earlier = this.pieces.get(level.key)?.length;
    const item: Item = {
      ...(level.kind === "kernel" ? this.kernelLevel(level.target?.node ?? -1) : level),
      key: earlier ? `${level.key}_p${earlier}` : level.key,
      steps,
      children: steps.length === 1 && only?.kind !== "module" ? [] : inner,
    };
    if (level.kind === "view") item.title = distinctTitles(inner);
    else if (level.kind !== "module") item.detail ||= contents(inner);
    append(this.pieces, level.key, item);
    return item;
  }
}

const trees = new WeakMap<Flow, Item>();

export function treeOf(lookup: Lookup, flow: Flow): Item {
  const tree = trees.get(flow) ?? new TreeBuilder(lookup, flow).build();
  trees.set(flow, tree);
  return tree;
}

function stack(children: Item[]): Item[] {
  const layers = children.filter((child) => child.series !== undefined);
  const numbers = new Set(layers.map(({ title }) => Number(/\d+$/.exec(title)?.[0])));
  const [first] = layers;
  if (!first || numbers.size === 1) return children;
  const range = `${Math.min(...numbers)}–${Math.max(...numbers)}`;
  const title = `${first.title.replace(/\d+$/, range)}  × ${numbers.size}`;
  const steps = children.flatMap((child) => child.steps);
  const { detail, target } = first;
  return [{ key: `s${first.key}`, kind: "stack", title, detail, target, steps, children }];
}

/** An item's children as drawn. A stack never opens: one of its layers does, and leaves it. */
export function drawnChildren(item: Item, open: Set<string>): Item[] {
  return stackRuns(item.children, ({ key }) => !open.has(key)).flatMap(stack);
}

/** Whether it is more than one of the model's building blocks, as the parts of a `LayerNorm` are. */
export function hasStructure({ kind, children }: Item): boolean {
  if (kind === "group" || kind === "stack") return true;
  const isPart = (child: Item) => /^(operation|view|edit)$/.test(child.kind);
  return kind === "module" && !children.every(isPart);
}

export function isOpen(item: Item, open: Set<string>): boolean {
  return item.children.length > 0 && open.has(item.key);
}

/** Opens `item`, and goes on while that shows only one more box to open. */
export function unfold(item: Item, open: Set<string>): Item {
  const [first] = item.children;
  if (first && item.kind === "stack") return unfold(first, open);
  open.add(item.key);
  if (first && item.children.length === 1 && first.kind !== "view") unfold(first, open);
  return item;
}

/** From the outermost item down to the first for which `wanted` holds. */
export function pathTo(item: Item, wanted: (item: Item) => boolean): Item[] | null {
  for (const child of item.children) {
    const rest = wanted(child) ? [] : pathTo(child, wanted);
    if (rest) return [child, ...rest];
  }
  return null;
}

/** From the outermost item down to the kernel, leaf module or operation that holds `step`. */
export function pathToStep(item: Item, step: Step): Item[] {
  const child = item.children.find(({ steps }) => steps.includes(step));
  if (!child) return [];
  return hasStructure(child) ? [child, ...pathToStep(child, step)] : [child];
}

/** Brings the last item of `path` into sight. Returns whether that took unfolding. */
export function uncover(tree: Item, path: Item[], open: Set<string>): boolean {
  const before = open.size;
  for (const { key } of path.slice(0, -1)) open.add(key);
  const last = path.at(-1);
  if (last && !drawnChildren(path.at(-2) ?? tree, open).includes(last)) open.add(last.key);
  return open.size > before;
}
