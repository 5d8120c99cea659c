/** Where does the time go? */
import { axis, chart, COLOURS, legend, literal, type Series } from "../charts";
import type { Choices, Context } from "../context";
import {
  costHint,
  costOf,
  costOfParts,
  costText,
  ESTIMATE_NOTE,
  estimateMark,
  NO_COST,
  phaseOf,
  PHASES,
  total,
  type Cost,
} from "../costs";
import { el, fill, note, tabs } from "../dom";
import { flameChart } from "../flame/chart";
import { framesOf, hasParts, type Grouping } from "../flame/frames";
import { bytes, count, percent, shorten, shortenStart, spread, time, timeUnit } from "../format";
import type { Share, Target, Timings } from "../schema";
import { roofline, timeline } from "./hardware";

const MOST_BARS = 18;
const PARTS = [...PHASES, "other"] as const;
const GROUPINGS: [Grouping, string][] = [
  ["layers", "Layers together"],
  ["modules", "Each layer"],
  ["lines", "By call stack"],
  ["order", "As it ran"],
];

interface Bar {
  label: string;
  hover: string[];
  target?: Target;
  times: Partial<Record<(typeof PARTS)[number], Cost>>;
  cost: Cost;
  eager?: number;
}

/** The costliest bars, then one for all the rest, then the overheads: together, the whole. */
function bars(context: Context, timings: Timings, all: Bar[], noun: string): HTMLElement {
  all.sort((a, b) => b.cost.seconds - a.cost.seconds);
  const [shown, rest] = [all.slice(0, MOST_BARS), all.slice(MOST_BARS)];
  const longest = shown[0]?.cost.seconds ?? context.lookup.totalSeconds;
  if (rest.length) {
    const parts = PARTS.map((part) => [
      part,
      total(rest.flatMap(({ times }) => times[part] ?? [])),
    ]);
    shown.push({
      label: count(rest.length, `other ${noun}`),
      hover: [],
      times: Object.fromEntries(parts) as Bar["times"],
      cost: total(rest.map(({ cost }) => cost)),
    });
  }
  for (const { label, seconds } of timings.remainder) {
    const cost = { seconds, estimated: 0 };
    shown.push({ label, hover: [], times: { other: cost }, cost });
  }
  const [unit, scale] = timeUnit(longest);
  // The sum of the rest would flatten the bars that the chart is about.
  const squeeze = ({ cost }: Bar) => Math.min(1, longest / cost.seconds) * scale;
  const y = shown.map((_, i) => i);
  const caption = ({ cost }: Bar) =>
    `${costText(cost)} · ${estimateMark(cost)}${percent(cost.seconds / context.lookup.totalSeconds)}`;
  const series = PARTS.map((part): Series => {
    const x = shown.map((bar) => (bar.times[part]?.seconds ?? 0) * squeeze(bar));
    const hovertext = shown.map(({ label, hover, times: { [part]: cost = NO_COST } }) =>
      literal(label, ...hover, `${part}: ${costText(cost)}`, costHint(cost)),
    );
    const opacity = shown.map(({ cost }) => (cost.seconds > longest ? 0.45 : 1));
    const trace = { type: "bar", orientation: "h", x, y, hovertext, marker: { opacity } };
    return { trace, targets: shown.map((bar) => bar.target), colour: COLOURS[part] };
  });
  const x = shown.map((bar) => bar.cost.seconds * squeeze(bar));
  const text = shown.map(
    (bar) => ` ${caption(bar)}${bar.eager ? ` · eager ${time(bar.eager)}` : ""}`,
  );
  const captions = {
    mode: "text",
    textposition: "middle right",
    hoverinfo: "skip",
    cliponaxis: false,
  };
  series.push({ trace: { type: "scatter", x, y, text, ...captions } });
  const ticktext = shown.map(({ label, cost }) =>
    literal(`${shorten(label, 72)}${cost.seconds > longest ? " (off the scale)" : ""} `),
  );
  const layout = {
    barmode: "stack",
    bargap: 0.25,
    margin: { l: 8, r: shown.some((bar) => bar.eager) ? 190 : 110, t: 4, b: 8 },
    xaxis: axis(unit, { range: [0, longest * scale * 1.02] }),
    yaxis: axis("", {
      tickvals: y,
      ticktext,
      range: [y.length - 0.5, -0.5],
      showgrid: false,
      fixedrange: true,
    }),
  };
  return chart(context, series, layout, 50 + 20 * shown.length);
}

function byKernel(context: Context, timings: Timings): HTMLElement {
  const { lookup } = context;
  const all = timings.nodes.map((row): Bar => {
    const { node, seconds, host_seconds: host, bytes: moved } = row;
    const kernel = lookup.kernels.get(node);
    const hover = [
      lookup.place(node),
      kernel ? shorten(lookup.kernelSummary(kernel), 70) : "",
      host === undefined ? "" : `host: ${time(host)}`,
      moved && seconds ? `${bytes(moved / seconds)}/s` : "",
    ];
    const modules = lookup.modulesOf(node).filter((at) => lookup.report.modules[at]?.path);
    const where = shortenStart(lookup.moduleNames(modules), 40);
    const label = [lookup.nodeName(node), where].filter(Boolean).join(" · ");
    const parts = row.parts
      ? PHASES.map((phase) => [phase, costOfParts(row, (part) => phaseOf(row, part) === phase)])
      : [[phaseOf(row), { seconds, estimated: 0 }]];
    const times = Object.fromEntries(parts) as Bar["times"];
    return { label, hover, target: { node }, times, cost: { seconds, estimated: 0 } };
  });
  return bars(context, timings, all, "kernel");
}

function timesOf(share: Share): Pick<Bar, "times" | "cost" | "eager"> {
  const times = Object.fromEntries(PHASES.map((phase) => [phase, costOf(share, phase)]));
  return { times, cost: costOf(share), eager: share.eager };
}

function byLine(context: Context, timings: Timings): HTMLElement {
  const { lookup } = context;
  const all = timings.lines.map((share): Bar => {
    const { index: line } = share;
    if (line === null) return { label: "no source line", hover: [], ...timesOf(share) };
    const [text, name] = [lookup.lineText(line), lookup.lineName(line)];
    return { label: text || name, hover: [name], target: { line }, ...timesOf(share) };
  });
  const meaning = note("Each line without the functions that it calls. Source has it with them.");
  return el("div", "", meaning, bars(context, timings, all, "line"));
}

function byModule(context: Context, timings: Timings): HTMLElement {
  const { lookup, report } = context;
  const parents = new Set(report.modules.map(({ parent }) => parent));
  const all = timings.modules.map((share): Bar => {
    const { index: module } = share;
    if (module === null) return { label: "outside modules", hover: [], ...timesOf(share) };
    const isParent = parents.has(module);
    const label = shortenStart(lookup.moduleName(module), 56) + (isParent ? " (own)" : "");
    const hover = [
      report.modules[module]?.type ?? "",
      isParent ? `${costText(lookup.costs.ofModule(module))} with its submodules` : "",
    ];
    return { label, hover, target: { module }, ...timesOf(share) };
  });
  const meaning = note('"(own)" leaves out the submodules, which have bars of their own.');
  return el("div", "", meaning, bars(context, timings, all, "module"));
}

function flame(context: Context, timings: Timings): HTMLElement {
  const { lookup, report, choices } = context;
  const offered = GROUPINGS.filter(([grouping]) =>
    hasParts(timings)
      ? report.modules.length > 0 || grouping === "order" || grouping === "lines"
      : grouping === "layers" || grouping === "modules",
  );
  const chosen = () =>
    (offered.find(([by]) => by === choices.flameBy) ?? offered[0])?.[0] ?? "lines";
  const [body, tools] = [el("div"), el("div", "row grow")];
  const redraw = context.slot(body, (inner) => {
    const [element, buttons] = flameChart(inner, framesOf(lookup, timings, chosen()));
    fill(tools, buttons);
    return element;
  });
  const chooser = tabs("segments small", offered, chosen(), (grouping) => {
    choices.flameBy = grouping;
    redraw();
  });
  return el("div", "", el("div", "row", chooser, tools), body);
}

/** The whole call beside eager's, and beside the run before the last toggle. */
function totals({ report }: Context, { compiled, eager }: Timings): HTMLElement {
  const runs = Object.entries({ compiled, "earlier run": report.comparison?.compiled, eager });
  const longest = Math.max(...runs.map(([, run]) => run?.median ?? 0));
  const rows = runs.flatMap(([label, run]) => {
    if (!run) return [];
    const bar = el("span", label === "compiled" ? "total-bar ours" : "total-bar");
    bar.style.width = `${(run.median / longest) * 100}%`;
    return [el("span", "faint", label), bar, el("span", "number", spread(run))];
  });
  return el("div", "totals", ...rows);
}

const CHARTS = { flame, kernel: byKernel, module: byModule, line: byLine, timeline, roofline };
const LABELS: [Choices["timeBy"], string][] = [
  ["flame", "Flame chart"],
  ["kernel", "Kernels"],
  ["module", "Modules"],
  ["line", "Lines"],
  ["timeline", "Timeline"],
  ["roofline", "Roofline"],
];

export function timeView(context: Context): HTMLElement {
  const { report, choices } = context;
  const { timings } = report;
  if (!timings) return el("div", "page", context.unmeasured("Time", "time"));
  // An older report's flame chart shows only modules.
  const hasFlame = hasParts(timings) || report.modules.length > 0;
  const labels = LABELS.filter(([by]) => hasFlame || by !== "flame");
  const chosen = () => (hasFlame || choices.timeBy !== "flame" ? choices.timeBy : "kernel");
  const body = el("div");
  const redraw = context.slot(body, (inner) => CHARTS[chosen()](inner, timings));
  const chooser = tabs("segments", labels, chosen(), (by) => {
    choices.timeBy = by;
    redraw();
  });
  const key = PHASES.filter((phase) => timings.lines.some((share) => share[phase])).map(
    (phase): [string, string] => [phase, COLOURS[phase]],
  );
  key.push(["overhead", COLOURS.other]);
  const again =
    report.replay_bytes !== null && context.action("Measure again", { action: "measure" });
  return el(
    "div",
    "page",
    totals(context, timings),
    el("div", "row", chooser, legend(key)),
    body,
    el("div", "row spread", note(`${ESTIMATE_NOTE} ${timings.device}. ${timings.note}`), again),
  );
}
