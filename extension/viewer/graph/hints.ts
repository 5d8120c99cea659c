/** What the graph says about the box, edge or kernel under the pointer. */
import { costHint, type Cost } from "../costs";
import { el, facts, note, type Child } from "../dom";
import { bytes, count, shorten, shortenStart, sum } from "../format";
import type { Lookup } from "../lookup";
import type { Carried } from "./flow";
import { bytesWritten, callsOf, executorOf, purposeOf } from "./measures";
import { costCaption, type Box, type Edge, type Scene } from "./scene";

const MOST_ROWS = 5;

function some(rows: string[], classes = ""): HTMLElement | false {
  const more = rows.length > MOST_ROWS && `and ${rows.length - MOST_ROWS} more`;
  const shown = rows.slice(0, MOST_ROWS).map((row) => el("div", classes, row));
  return rows.length > 0 && el("div", "", ...shown, more);
}

function tensorList(tensors: Carried[]): HTMLElement | false {
  const describe = ({ name, type, bytes: size }: Carried) =>
    [shortenStart(name, 24), type, size > 0 && `· ${bytes(size)}`].filter(Boolean).join(" ");
  return some(tensors.map(describe), "mono");
}

function estimateNote(cost: Cost | null): Child {
  return cost !== null && cost.estimated > 0 && note(costHint(cost));
}

function callName(lookup: Lookup, call: number): string {
  return lookup.kernels.has(call) ? lookup.nodeName(call) : `torch: ${lookup.nodeName(call)}`;
}

export function boxHint(lookup: Lookup, { flow, edges }: Scene, { item, cost }: Box): Child[] {
  const { steps, kind, target } = item;
  const [first] = steps;
  const isOneEdit = steps.every(({ mark }) => mark?.edit === first?.mark?.edit);
  const edit = isOneEdit ? first?.mark?.edit : undefined;
  const fate = steps.length === 1 && first?.work.length === 0 && lookup.fates.get(first.node);
  const isGradient = flow.kind === "model" && flow.phase === "backward";
  const leaving = edges.filter(({ from }) => from === item.key).flatMap(({ tensors }) => tensors);
  const hidden = steps.flatMap((step) => step.hidden);
  const whole = item.piece && lookup.report.timings && flow.kind === "model" && target?.module;
  const written = flow.kind === "stage" ? 0 : bytesWritten(lookup, item);
  const distinct = (tensors: Carried[]) => [...new Map(tensors.map((t) => [t.key, t])).values()];
  const calls = flow.kind === "stage" || kind === "kernel" ? [] : callsOf(lookup, flow, item);
  return [
    el("b", "", item.title),
    kind !== "operation" &&
      kind !== "view" &&
      item.detail &&
      el("div", "", shorten(item.detail, 120)),
    facts({
      Time: costCaption(lookup, cost),
      "All its calls":
        typeof whole === "number" && costCaption(lookup, lookup.costs.ofModule(whole, flow.phase)),
      Writes: written > 0 && bytes(written),
      "Runs in": some(calls.map((call) => callName(lookup, call))),
      Gives: tensorList(distinct(leaving)),
      [isGradient ? "Gradients of" : "Also reads"]: tensorList(distinct(hidden)),
      Replaces: some(edit?.added.length ? edit.removed.map((id) => lookup.nodeName(id)) : []),
      Why: edit?.reason ?? (fate && !isGradient && `${fate.reason} (stage "${fate.stage.name}")`),
      Where: target?.node !== undefined && lookup.place(target.node),
    }),
    estimateNote(cost),
  ];
}

export function edgeHint({ boxes, terminals }: Scene, edge: Edge): Child[] {
  const name = (key: string) =>
    (boxes.find(({ item }) => item.key === key) ?? terminals.find((t) => t.key === key))?.title;
  const { from, to, tensors, reasons, ghost } = edge;
  const total = sum(tensors.map((tensor) => tensor.bytes));
  return [
    el("b", "", `${name(from) ?? ""} → ${name(to) ?? ""}`),
    tensorList(tensors),
    facts({
      "In all": tensors.length > 1 && `${count(tensors.length, "tensor")} · ${bytes(total)}`,
      "Not fused": some(reasons),
    }),
    ghost && note("The pass removed this edge."),
  ];
}

export function kernelHint(lookup: Lookup, node: number): Child[] {
  const kernel = lookup.kernels.get(node);
  return [
    el("b", "", lookup.nodeName(node)),
    facts({
      Time: costCaption(lookup, lookup.costs.ofNode(node)),
      "Run by": executorOf(lookup, node),
      "Reads and writes": kernel && bytes(kernel.bytes),
      Runs: shorten(purposeOf(lookup, node), 120),
      For: lookup.moduleNames(lookup.modulesOf(node)),
    }),
  ];
}
