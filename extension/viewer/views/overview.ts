/** A call's first screen: where its time goes, what to do next, and the graph. */
import { isRunView, type Context } from "../context";
import {
  costHint,
  costOf,
  costText,
  ESTIMATE_NOTE,
  estimateMark,
  total,
  type Cost,
} from "../costs";
import { attrs, button, el, note, section, tabs } from "../dom";
import { percent, sum, time } from "../format";
import { modelGraph } from "../graph/panel";
import { append } from "../lookup";
import type { Target } from "../schema";
import { findingRow } from "./findings";
import { symbolsInBrief } from "./symbols";

const LISTED = 5;

interface Entry {
  target: Target;
  label: string;
  hint: string;
  cost: Cost;
  /** What the figure leaves out, if anything. */
  remark?: string;
}

function costRow(context: Context, { target, label, hint, cost, remark }: Entry): HTMLElement {
  const share = cost.seconds / context.lookup.totalSeconds;
  const path = el("span", "mono", ...label.split(/(?<=\.)/).flatMap((part) => [part, el("wbr")]));
  const row = context.pick(
    "cost-row",
    target,
    target.module === undefined ? el("span", "clip mono", label) : path,
    el("span", "number", costText(cost)),
    el("span", "number faint", estimateMark(cost) + percent(share)),
    remark && el("span", "note clip", remark),
  );
  row.style.setProperty("--share", `${share * 100}%`);
  return attrs(row, { title: `${hint}\n${costHint(cost)}` });
}

function remarkOn(own: Cost, whole: Cost, what: string): string | undefined {
  const leavesOut = whole.seconds > own.seconds * (1 + 1e-9);
  return leavesOut ? `without ${what}; ${costText(whole)} in all` : undefined;
}

function lineEntries({ lookup }: Context): Entry[] {
  return [...lookup.costs.ownLines].flatMap(([line, share]) => {
    if (line === null) return [];
    const [text, hint, cost] = [lookup.lineText(line), lookup.lineName(line), costOf(share)];
    const remark = remarkOn(cost, lookup.costs.ofLine(line), "what it calls");
    return { target: { line }, label: text || hint, hint, cost, remark };
  });
}

/** The same module in every layer of a stack counts as one, and its slowest copy stands for it. */
function moduleEntries({ lookup, report }: Context): Entry[] {
  const { costs } = lookup;
  const groups = new Map<string, number[]>();
  report.modules.forEach(({ type }, module) => {
    if (costs.modules.has(module)) append(groups, `${lookup.layerName(module)} ${type}`, module);
  });
  const [root, ...otherRoots] = report.modules.filter(({ parent }) => parent === null);
  const prefix = otherRoots.length ? "" : `${root?.path ?? ""}.`;
  const short = (path: string) => (path.startsWith(prefix) ? path.slice(prefix.length) : path);
  const own = (module: number) => costOf(costs.ownModules.get(module));
  return [...groups.values()].map((copies) => {
    const module = copies.reduce((a, b) => (own(b).seconds > own(a).seconds ? b : a));
    const [name, cost] = [lookup.moduleName(module), total(copies.map(own))];
    const remark = remarkOn(cost, total(copies.map((at) => costs.ofModule(at))), "submodules");
    const target = { module };
    if (copies.length === 1) return { target, label: short(name), hint: name, cost, remark };
    const pattern = short(lookup.layerName(module));
    const type = pattern.endsWith("*") ? ` (${report.modules[module]?.type})` : "";
    const label = `${pattern}${type}\u00a0×\u00a0${copies.length}`;
    return { target, label, hint: `Slowest: ${name}`, cost, remark };
  });
}

/** In a whole training step. It belongs to no module, and its costliest line stands for it. */
function optimizerEntries({ lookup: { costs } }: Context): Entry[] {
  const cost = costOf(costs.ownModules.get(null), "optimizer");
  const seconds = (line: number | null) => costOf(costs.ownLines.get(line), "optimizer").seconds;
  const [line] = [...costs.ownLines.keys()].sort((a, b) => seconds(b) - seconds(a));
  const hint = "What the step does with its gradients";
  return [{ target: { line: line ?? undefined }, label: "the optimizer", hint, cost }];
}

/** The costliest few, and what else makes up the whole. */
function costliest(context: Context, by: "modules" | "lines"): HTMLElement {
  const { lookup, report } = context;
  const kinds = by === "lines" ? [lineEntries] : [moduleEntries, optimizerEntries];
  const entries = kinds
    .flatMap((kind) => kind(context))
    .filter(({ cost }) => cost.seconds > 0)
    .sort((a, b) => b.cost.seconds - a.cost.seconds);
  const [listed, others] = [entries.slice(0, LISTED), entries.slice(LISTED)];
  const outside = lookup.costs.ownModules.get(null);
  const unplaced =
    by === "lines"
      ? costOf(lookup.costs.ownLines.get(null))
      : total([costOf(outside, "forward"), costOf(outside, "backward")]);
  const overhead = sum(report.timings?.remainder.map(({ seconds }) => seconds) ?? []);
  const rest = [
    others.length > 0 && `${costText(total(others.map(({ cost }) => cost)))} in other ${by}`,
    unplaced.seconds > 0 && `${costText(unplaced)} in no ${by.slice(0, -1)}`,
    overhead > 0 && `${time(overhead)} of overhead`,
  ].filter(Boolean);
  const remarks = [
    rest.length > 0 && `Not listed: ${rest.join(", ")}.`,
    entries.some(({ cost }) => cost.estimated > 0) && "≈ is an estimate.",
  ];
  const footer = attrs(note(remarks.filter(Boolean).join(" ")), { title: ESTIMATE_NOTE });
  return el("div", "list", ...listed.map((entry) => costRow(context, entry)), footer);
}

function costs(context: Context): HTMLElement {
  const { report, choices } = context;
  if (!report.timings) return section("Costliest", context.unmeasured("Time", "time"));
  if (report.modules.length < 2) return section("Costliest lines", costliest(context, "lines"));
  const body = el("div");
  const redraw = context.slot(body, (inner) => costliest(inner, choices.costliest));
  const labels: [typeof choices.costliest, string][] = [
    ["modules", "modules"],
    ["lines", "lines"],
  ];
  const chooser = tabs("segments small", labels, choices.costliest, (by) => {
    choices.costliest = by;
    redraw();
  });
  return el("section", "section", el("div", "heading row", "Costliest", chooser), body);
}

export function overview(context: Context): HTMLElement {
  const { report } = context;
  const findings = report.findings
    .filter(({ view, call = report.call }) => !isRunView(view) && call === report.call)
    .slice(0, 3)
    .map((finding) => findingRow(context, finding));
  const symbols = symbolsInBrief(context);
  const summary = el(
    "div",
    "summary",
    costs(context),
    symbols &&
      section(
        "Symbols, as replayed",
        button("link mono", () => context.host.show("events"), symbols),
      ),
    findings.length > 0 && section("Findings", ...findings),
  );
  if (report.stages.length === 0) return el("div", "page", summary);
  return el("div", "overview grow", summary, modelGraph(context));
}
