/** Why weren't these two fused? The recorded decisions that lie between two operations. */
import type { Context } from "../context";
import { el, note, type Child } from "../dom";
import { append, type Lookup } from "../lookup";
import type { Decision, Graph } from "../schema";

const MOST_BLOCKERS = 4;

/** The shortest chain of nodes along which data flows from one of `starts` to one of `ends`. */
function dataPath(graph: Graph, starts: number[], ends: number[]): number[] | null {
  const users = new Map<number, number[]>();
  graph.nodes.forEach((id, i) => graph.reads[i]?.forEach((source) => append(users, source, id)));
  const previous = new Map<number, number | null>(starts.map((id) => [id, null]));
  for (const id of previous.keys()) {
    if (ends.includes(id)) {
      const path = [];
      for (let at: number | null = id; at !== null; at = previous.get(at) ?? null) path.push(at);
      return path.reverse();
    }
    for (const user of users.get(id) ?? []) if (!previous.has(user)) previous.set(user, id);
  }
  return null;
}

/** The decisions about some nodes, and about the operations of those that are kernels. */
export function decisionsAbout(lookup: Lookup, ids: number[], verdict: Decision["verdict"]) {
  const all = ids
    .flatMap((id) => [...new Set([id, ...lookup.members(id)])])
    .flatMap((id) => lookup.decisions.get(id) ?? []);
  return all.filter((decision) => decision.verdict === verdict);
}

export function distinct(decisions: Decision[]): Decision[] {
  const seen = new Set<string>();
  return decisions.filter(
    ({ executor, reason }) => !seen.has(executor + reason) && seen.add(executor + reason),
  );
}

function boundaries(lookup: Lookup, first: number[], second: number[]): Decision[] {
  const others = new Set(decisionsAbout(lookup, second, "boundary"));
  return distinct(decisionsAbout(lookup, first, "boundary").filter((d) => others.has(d)));
}

export function decisionRow(context: Context, decision: Decision, named = true): HTMLElement {
  const { executor, verdict, node, other, reason } = decision;
  const subject: Child[] =
    other !== undefined
      ? ["keeps ", context.nodeLink(node), " and ", context.nodeLink(other), " apart"]
      : [verdict === "claimed" ? "took " : "declined ", named ? context.nodeLink(node) : "it"];
  return el(
    "div",
    `decision ${verdict}`,
    el("b", "", executor),
    " ",
    ...subject,
    reason && `: ${reason}`,
  );
}

/** Why `id`, which lies on the way, is in no fusion region. */
function refusals(context: Context, id: number): HTMLElement[] {
  const { lookup } = context;
  const kernel = lookup.kernels.get(id);
  const declined = distinct(decisionsAbout(lookup, [id], "declined"));
  if (!kernel && declined.length) return declined.map((d) => decisionRow(context, d));
  const runner = el("b", "", kernel?.executor ?? "torch");
  return [el("div", "decision", runner, " runs ", context.nodeLink(id), " as a call of its own.")];
}

function alongPath(context: Context, path: number[]): Child[] {
  const { lookup } = context;
  const between = path.slice(1, -1);
  const steps = path.flatMap((id, i) => {
    const found = boundaries(lookup, [id], path.slice(i + 1, i + 2));
    const fused = lookup.members(id).length > 1;
    const rows = found.map((decision) => decisionRow(context, decision));
    return found.length || fused ? rows : refusals(context, id);
  });
  const shown = between.slice(0, MOST_BLOCKERS).map((id) => context.nodeLink(id));
  const more = between.length > shown.length && `and ${between.length - shown.length} more`;
  return [
    between.length > 0 && el("div", "", "Between them: ", el("span", "links", ...shown, more)),
    ...steps.slice(0, MOST_BLOCKERS),
    steps.length === 0 && note("No executor recorded a reason."),
  ];
}

export function whyNotFused(context: Context, a: number, b: number): Child[] {
  const { lookup } = context;
  const [first, second] = [lookup.finalNodes(a), lookup.finalNodes(b)];
  const gone = first.length === 0 ? a : second.length === 0 ? b : null;
  if (gone !== null) {
    const fate = lookup.fates.get(gone);
    const why = fate ? `: "${fate.stage.name}" removed it (${fate.reason}).` : ".";
    return [el("div", "", context.nodeLink(gone), ` does not run${why}`)];
  }
  const shared = first.find((id) => second.includes(id));
  if (shared !== undefined)
    return [el("div", "", "They run together, in ", context.nodeLink(shared), ".")];

  const direct = boundaries(lookup, first, second);
  if (direct.length) return direct.map((decision) => decisionRow(context, decision));
  const phases = (ids: number[]) => ids.map((id) => lookup.finalPhase.get(id));
  const phase = phases(first).find((candidate) => phases(second).includes(candidate));
  const graph = phase && lookup.finalStage(phase)?.graph;
  if (!graph) return ["One runs in the forward pass and the other in the backward pass."];
  const path = dataPath(graph, first, second) ?? dataPath(graph, second, first);
  if (path) return alongPath(context, path);
  const declined = distinct(decisionsAbout(lookup, [...first, ...second], "declined"));
  return ["Neither uses the other's result.", ...declined.map((d) => decisionRow(context, d))];
}
