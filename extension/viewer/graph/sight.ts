/** What is unfolded and in view. It survives other views, other stages, measurements and toggles. */
import type { Entry } from "../../kernel/entry";
import type { Context } from "../context";
import { sum } from "../format";
import type { Lookup } from "../lookup";
import type { Flow, Step } from "./flow";
import {
  drawnChildren,
  hasStructure,
  isOpen,
  pathTo,
  treeOf,
  uncover,
  unfold,
  type Item,
} from "./folding";
import { weightOf } from "./measures";

/** About as many boxes as two screens hold. */
const FIRST_SIGHT = 26;
/** A graph of no more operations is shown whole. */
const SMALL = 32;
const LEAST_SHARE = 0.05;
/** A layer that takes this many times the mean stands for its stack. Otherwise the first does. */
const OUTLIER = 1.3;

/** A box, and where it stood: from the middle of the viewport's top edge, in pixels. */
export interface Place {
  /** Its key, then those of the boxes around it. */
  keys: string[];
  node?: number;
  x: number;
  y: number;
}

export interface Sight {
  flow: Flow;
  open: Set<string>;
  /** The key of the box to start at. */
  focus?: string;
  place?: Place;
  scale?: number;
  /** Until it is measured, or the user has moved about in it, the first sight may be made again. */
  isSettled: boolean;
}

function boxCount(item: Item, open: Set<string>): number {
  const boxes = (child: Item) => (isOpen(child, open) ? boxCount(child, open) : 1);
  return sum(drawnChildren(item, open).map(boxes));
}

class Opener {
  readonly open = new Set<string>();
  private readonly weights = new Map<string, number>();

  constructor(
    private readonly lookup: Lookup,
    private readonly flow: Flow,
    private readonly tree: Item,
  ) {}

  private weigh(item: Item): number {
    const weight = this.weights.get(item.key) ?? weightOf(this.lookup, this.flow, item);
    this.weights.set(item.key, weight);
    return weight;
  }

  private layerFor(stack: Item): Item {
    const layers = stack.children.filter(({ series }) => series !== undefined);
    const heaviest = layers.reduce((a, b) => (this.weigh(b) > this.weigh(a) ? b : a));
    const standsOut = this.weigh(heaviest) > (OUTLIER * this.weigh(stack)) / layers.length;
    return standsOut ? heaviest : (layers[0] ?? heaviest);
  }

  /** The heaviest box inside, counted in all the layers of a stack together. */
  private hottest(item: Item): [Item, number] {
    if (item.kind === "stack") {
      const layer = this.layerFor(item);
      const [found, weight] = this.hottest(layer);
      return [found, weight && (weight * this.weigh(item)) / this.weigh(layer)];
    }
    if (item !== this.tree && !hasStructure(item)) return [item, this.weigh(item)];
    const found = drawnChildren(item, new Set()).map((child) => this.hottest(child));
    return found.reduce((a, b) => (b[1] > a[1] ? b : a), [item, 0]);
  }

  /** Returns where the path ends, if anything has a weight. */
  openHotPath(): Item | undefined {
    const [found, weight] = this.hottest(this.tree);
    const path = weight > 0 ? pathTo(this.tree, (item) => item === found) : null;
    if (path) uncover(this.tree, path, this.open);
    return path?.at(-1);
  }

  /** Opens the heaviest of the rest while they fit, and one layer of each stack. */
  openMore(isWeighed: boolean): void {
    const { tree, open } = this;
    const size = (item: Item) => (isWeighed ? this.weigh(item) : item.steps.length);
    const least = LEAST_SHARE * sum(tree.children.map(size));
    const closed = (parent: Item): Item[] => {
      const children = drawnChildren(parent, open);
      const shown = new Set(children.filter((c) => isOpen(c, open)).map(({ series }) => series));
      shown.delete(undefined);
      return children.flatMap((child) => {
        if (isOpen(child, open)) return closed(child);
        const { series } = child.kind === "stack" ? this.layerFor(child) : child;
        return child.kind !== "group" && hasStructure(child) && !shown.has(series) ? [child] : [];
      });
    };
    const tried = new Set<string>();
    const layers = new Set<Step>();
    for (;;) {
      const isWanted = (item: Item) =>
        !tried.has(item.key) && (size(item) >= least || item.steps.some((s) => layers.has(s)));
      const [next] = closed(tree)
        .filter(isWanted)
        .sort((a, b) => size(b) - size(a));
      if (!next) return;
      tried.add(next.key);
      const trial = new Set(open);
      const opened = unfold(next.kind === "stack" ? this.layerFor(next) : next, trial);
      if (boxCount(tree, trial) > FIRST_SIGHT) continue;
      unfold(opened, open);
      // A layer's small parts stand for those of its whole stack.
      if (next.kind === "stack") for (const step of opened.steps) layers.add(step);
    }
  }

  openAll(item: Item): void {
    for (const child of drawnChildren(item, new Set())) {
      if (child.kind === "view" || child.children.length === 0) continue;
      this.openAll(unfold(child.kind === "stack" ? this.layerFor(child) : child, this.open));
    }
  }
}

function firstSight(lookup: Lookup, flow: Flow): Sight {
  const tree = treeOf(lookup, flow);
  const opener = new Opener(lookup, flow, tree);
  const focus = opener.openHotPath()?.key;
  if (flow.steps.length <= SMALL) opener.openAll(tree);
  else opener.openMore(focus !== undefined);
  const isSettled = flow.kind === "stage" || lookup.report.timings !== null;
  return { flow, open: opener.open, focus, isSettled };
}

const memories = new WeakMap<Entry, Map<string, Sight>>();

/** All stages of one direction share a sight. `afresh` forgets it. */
export function sightOf({ entry, lookup }: Context, flow: Flow, afresh = false): Sight {
  const sights = memories.get(entry) ?? new Map<string, Sight>();
  memories.set(entry, sights);
  const key = `${flow.kind} ${flow.phase}`;
  let sight = sights.get(key);
  if (!sight || afresh || (sight.flow !== flow && !sight.isSettled)) {
    sights.set(key, (sight = firstSight(lookup, flow)));
  } else if (sight.flow !== flow && flow.steps.length <= SMALL) {
    for (const each of firstSight(lookup, flow).open) sight.open.add(each);
  }
  sight.flow = flow;
  // The modules around everything have no box here, but may have one in the next stage.
  const outermost = treeOf(lookup, flow).target?.module ?? null;
  for (const module of lookup.moduleChain(outermost)) sight.open.add(`m${module}`);
  return sight;
}
