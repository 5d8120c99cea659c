/** Why weren't these two fused? Answered about the two things chosen, in the model's own words. */
import type { Context } from "../context";
import { el, note, type Child } from "../dom";
import { bytes, count } from "../format";
import {
  boundariesOf,
  lieBetween,
  listed,
  nounOf,
  Paths,
  unfusible,
  whyByItself,
} from "../graph/boundaries";
import { callOf, fusionFlows, isView, type Flow, type Link, type Step } from "../graph/flow";
import { doesWork } from "../graph/measures";
import { bytesOf } from "../graph/scene";
import { append, type Lookup } from "../lookup";
import type { Decision, Target } from "../schema";

const MOST_ROWS = 4;

export function distinct(decisions: Decision[]): Decision[] {
  const seen = new Set<string>();
  return decisions.filter(
    ({ executor, reason }) => !seen.has(executor + reason) && seen.add(executor + reason),
  );
}

/** That an executor took an operation or declined it, and why. */
export function decisionRow(context: Context, decision: Decision, named: boolean): HTMLElement {
  const { executor, verdict, node, reason } = decision;
  const verb = verdict === "claimed" ? " took " : " declined ";
  const subject = named ? context.nodeLink(node) : "it";
  return el(
    "div",
    `decision ${verdict}`,
    el("b", "", executor),
    verb,
    subject,
    reason && `: ${reason}`,
  );
}

export function nameOf(lookup: Lookup, { node, module }: Target): string {
  return node !== undefined ? lookup.nodeName(node) : lookup.moduleName(module ?? -1);
}

function link(context: Context, target: Target): HTMLElement {
  const { node, module } = target;
  if (node !== undefined) return context.nodeLink(node);
  return context.pick("link mono", { module }, nameOf(context.lookup, target));
}

/** The steps of `flow` that do the work of an operation of any stage, a kernel or a module. */
function stepsFor(lookup: Lookup, flow: Flow, { node, module = -1 }: Target): Step[] {
  const ids = new Set(node === undefined ? [] : [node, ...lookup.descendants(node)]);
  for (const { graph, work } of lookup.report.dataflow ?? []) {
    for (const id of work[graph.nodes.indexOf(node ?? -1)] ?? []) ids.add(id);
  }
  const isInModule = (id: number) =>
    lookup.origins(id).some((origin) => lookup.moduleChain(origin.module).includes(module));
  const isKernel = lookup.kernels.has(node ?? -1);
  const steps = flow.steps.filter((step) => {
    if (node === undefined) return isInModule(step.node);
    return isKernel ? [step.node, ...step.kernels].includes(node) : ids.has(step.node);
  });
  const working = steps.filter((s) => doesWork(lookup, s.node));
  return working.length ? working : steps;
}

function whyAbsent(context: Context, target: Target): Child[] {
  const { lookup } = context;
  const { node = -1 } = target;
  const fate = lookup.fates.get(node);
  const why = isView(lookup, node)
    ? " is a view, which moves no data."
    : ` does not run${fate ? `: "${fate.stage.name}" removed it (${fate.reason}).` : "."}`;
  return [el("div", "", link(context, target), why)];
}

function capitalized(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

function atMost(rows: HTMLElement[]): Child[] {
  const more = rows.length - MOST_ROWS;
  return [...rows.slice(0, MOST_ROWS), more > 0 && note(`and ${more} more`)];
}

/** An operation that shares no kernel, where it is, and why. */
function byItself(context: Context, step: Step): HTMLElement {
  const { lookup } = context;
  const name = context.pick("link", { node: step.node }, nounOf(lookup, step.node));
  const where = lookup.moduleNames(lookup.modulesOf(step.node));
  const reason = `: ${whyByItself(lookup, callOf(step))}`;
  return el("div", "decision", name, where && el("span", "faint", ` in ${where}`), reason);
}

function together(context: Context, first: Step[], second: Step[]): Child[] | null {
  const [ours, theirs] = [new Set(first.map(callOf)), new Set(second.map(callOf))];
  const shared = [...ours].filter((call) => theirs.has(call));
  if (shared.length === 0) return null;
  const links = el(
    "span",
    "links",
    ...shared.slice(0, MOST_ROWS).map((id) => context.nodeLink(id)),
  );
  const others = new Set([...ours, ...theirs]).size - shared.length;
  if (others === 0) return [el("div", "", "They run together, in ", links, ".")];
  const rest = `. The rest of their work takes ${count(others, "more call")}.`;
  return [el("div", "", "Parts of them run together, in ", links, rest)];
}

/** Each place on the way where a tensor leaves one kernel for another. */
function crossings(context: Context, flow: Flow, links: Link[]): Child[] {
  const boundaries = boundariesOf(context.lookup, flow);
  const found = new Map<string, Link[]>();
  for (const each of links) {
    const [calls] = boundaries.crossed(each.from, each.to);
    if (calls) append(found, calls.join(), each);
  }
  const rows = [...found].map(([calls, some]) => {
    const [from = -1, to = -1] = calls.split(",").map(Number);
    const size = bytesOf(some);
    const route = [context.nodeLink(from), " → ", context.nodeLink(to)];
    const reason = el("div", "", `${capitalized(boundaries.reason(from, to))}.`);
    return el(
      "div",
      "decision",
      reason,
      el("div", "faint", ...route, size > 0 && ` · ${bytes(size)}`),
    );
  });
  return atMost(rows);
}

function answer(context: Context, flow: Flow, first: Step[], second: Step[]): Child[] {
  const { lookup } = context;
  const chosen = new Set([...first, ...second].map(({ key }) => key));
  if (chosen.size === Math.max(first.length, second.length)) return ["One is a part of the other."];

  const keysOf = (steps: Step[]) => steps.map(({ key }) => key);
  const edges = flow.links.map(({ from, to }): [string, string] => [from, to]);
  const paths = new Paths(keysOf(flow.steps), edges);
  const onTheWay = new Set([
    ...paths.between(keysOf(first), keysOf(second)),
    ...paths.between(keysOf(second), keysOf(first)),
  ]);
  const isUnfusible = (step: Step) => unfusible(lookup, callOf(step)).includes(step.node);
  const naming = (steps: Step[], sentence: (nodes: number[]) => string) => [
    el("b", "", `${capitalized(sentence(steps.map(({ node }) => node)))}.`),
    ...atMost(steps.map((step) => byItself(context, step))),
  ];

  const between = flow.steps.filter(({ key }) => onTheWay.has(key) && !chosen.has(key));
  const blockers = between.filter(isUnfusible);
  if (blockers.length) return naming(blockers, (nodes) => lieBetween(lookup, nodes));
  const fused = together(context, first, second);
  if (fused) return fused;
  if (onTheWay.size === 0) {
    const rows = [...first, ...second].filter(isUnfusible).map((step) => byItself(context, step));
    return ["Neither uses the other's result.", ...atMost(rows)];
  }

  const boundaries = boundariesOf(lookup, flow);
  const sides = [first, second].map((steps) => new Set(steps.map(callOf)));
  const leadsOn = (calls: number[]) => !sides.some((side) => calls.every((id) => side.has(id)));
  const links = flow.links.filter(
    ({ from, to }) =>
      onTheWay.has(from) && onTheWay.has(to) && boundaries.crossed(from, to).some(leadsOn),
  );
  const touched = new Set(links.flatMap(({ from, to }) => boundaries.crossed(from, to).flat()));
  const ends = [...first, ...second].filter((s) => touched.has(callOf(s)) && isUnfusible(s));
  if (ends.length) return naming(ends, (nodes) => `fusion stops at ${listed(lookup, nodes)}`);
  return crossings(context, flow, links);
}

/** The boundaries of the kernels that do an operation's work. */
export function whereFusionStops(context: Context, node: number): Child[] {
  const { lookup } = context;
  for (const make of lookup.kernels.size ? fusionFlows(lookup).values() : []) {
    const flow = make();
    const calls = new Set(stepsFor(lookup, flow, { node }).map(callOf));
    if (calls.size === 0) continue;
    const { calls: all } = boundariesOf(lookup, flow);
    const isOurs = (key: string) => calls.has(all.get(key) ?? -1);
    return crossings(
      context,
      flow,
      flow.links.filter(({ from, to }) => isOurs(from) || isOurs(to)),
    ).filter(Boolean);
  }
  return [];
}

function explain(context: Context, a: Target, b: Target): Child[] {
  const { lookup, choices } = context;
  const found = [...fusionFlows(lookup)]
    .sort(([x], [y]) => Number(y === choices.flow) - Number(x === choices.flow))
    .map(([, make]) => make())
    .map((flow) => ({ flow, first: stepsFor(lookup, flow, a), second: stepsFor(lookup, flow, b) }));
  const both = found.find(({ first, second }) => first.length && second.length);
  if (both) {
    const { phase } = both.flow;
    return [
      phase !== "forward" &&
        note(phase === "backward" ? "In the backward pass:" : "In the optimizer:"),
      ...answer(context, both.flow, both.first, both.second),
    ];
  }
  if (found.every(({ first }) => first.length === 0)) return whyAbsent(context, a);
  if (found.every(({ second }) => second.length === 0)) return whyAbsent(context, b);
  return ["They run in different parts of the training step."];
}

/** The two things, and the answer. */
export function whyNotFused(context: Context, a: Target, b: Target): Child[] {
  const { lookup, report } = context;
  const operands = [a, b].map((target) => {
    const { node, module = -1 } = target;
    const detail = node !== undefined ? lookup.place(node) : report.modules[module]?.type;
    return el("div", "clip", link(context, target), " ", el("span", "faint", detail));
  });
  return [el("div", "", ...operands), el("div", "answer", ...explain(context, a, b))];
}
