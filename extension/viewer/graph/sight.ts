/** What is unfolded and in view. It survives other views, new measurements and toggles. */
import type { Entry } from "../../kernel/entry";
import type { Context } from "../context";
import type { Graph } from "../schema";
import { buildTree, firstSight, type Item } from "./folding";

interface Sight {
  tree: Item;
  open: Set<string>;
  position?: { scale: number; left: number; top: number };
}

interface Memory {
  /** By the graph's nodes, since each report brings new objects for the same graph. */
  sights: Map<string, Sight>;
  /** The modules that the user opened, which open in every other graph too. */
  modules: Set<string>;
}

const memories = new WeakMap<Entry, Memory>();

function memoryOf({ host: { entry } }: Context): Memory {
  const memory = memories.get(entry) ?? {
    sights: new Map<string, Sight>(),
    modules: new Set<string>(),
  };
  memories.set(entry, memory);
  return memory;
}

export function sightOf(context: Context, graph: Graph): Sight {
  const { sights, modules } = memoryOf(context);
  const key = graph.nodes.join();
  let sight = sights.get(key);
  if (!sight) {
    const tree = buildTree(context.lookup, graph);
    sights.set(key, (sight = { tree, open: new Set([...firstSight(tree), ...modules]) }));
  }
  return sight;
}

export function toggle(context: Context, graph: Graph, { key, kind }: Item): void {
  const [{ open }, { modules }] = [sightOf(context, graph), memoryOf(context)];
  if (open.delete(key)) {
    modules.delete(key);
    return;
  }
  open.add(key);
  if (kind === "module") modules.add(key);
}

export function forget(context: Context): void {
  memories.delete(context.host.entry);
}
