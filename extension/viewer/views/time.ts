/** Where does the time go? */
import { axis, chart, COLOURS, legend, literal, type Series } from "../charts";
import type { Choices, Context } from "../context";
import { el, note, tabs } from "../dom";
import {
  bytes,
  count,
  percent,
  shorten,
  shortenStart,
  spread,
  sum,
  time,
  timeUnit,
} from "../format";
import type { Phase, Target, Timings } from "../schema";
import { roofline, timeline } from "./hardware";

const MOST_BARS = 18;
const PARTS = ["forward", "backward", "other"] as const;

interface Bar {
  label: string;
  hover: string[];
  target?: Target;
  forward?: number;
  backward?: number;
  other?: number;
  eager?: number;
}

const total = (bar: Bar) => sum(PARTS.map((part) => bar[part] ?? 0));
const phasePart = (phase: Phase) => (phase === "backward" ? "backward" : "forward");

/** The costliest bars, then one for all the rest, then the overheads: together, the whole. */
function bars(context: Context, timings: Timings, all: Bar[], noun: string): HTMLElement {
  all.sort((a, b) => total(b) - total(a));
  const rest = all.slice(MOST_BARS);
  const shown = all.slice(0, MOST_BARS);
  if (rest.length) {
    const parts = PARTS.map((part) => [part, sum(rest.map((bar) => bar[part] ?? 0))] as const);
    shown.push({
      label: count(rest.length, `other ${noun}`),
      hover: [],
      ...Object.fromEntries(parts),
    });
  }
  shown.push(...timings.remainder.map((r) => ({ label: r.label, hover: [], other: r.seconds })));

  const longest = Math.max(...shown.map(total));
  const [unit, scale] = timeUnit(longest);
  const y = shown.map((_, i) => i);
  const caption = (bar: Bar) =>
    `${time(total(bar))} · ${percent(total(bar) / context.lookup.totalSeconds)}`;
  const series = PARTS.map((part): Series => {
    const x = shown.map((bar) => (bar[part] ?? 0) * scale);
    const hovertext = shown.map((b) =>
      literal(b.label, ...b.hover, `${part}: ${time(b[part] ?? 0)}`),
    );
    const trace = { type: "bar", orientation: "h", x, y, hovertext };
    return { trace, targets: shown.map((bar) => bar.target), colour: COLOURS[part] };
  });
  const x = shown.map((bar) => total(bar) * scale);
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
  const ticktext = shown.map((bar) => literal(`${shorten(bar.label, 40)} `));
  const layout = {
    barmode: "stack",
    bargap: 0.25,
    margin: { l: 8, r: shown.some((bar) => bar.eager) ? 175 : 96, t: 4, b: 8 },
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
  const all = timings.nodes.map(
    ({ node, phase, seconds, host_seconds: host, bytes: moved }): Bar => {
      const kernel = lookup.kernels.get(node);
      const hover = [
        lookup.place(node),
        kernel ? shorten(lookup.kernelSummary(kernel), 70) : "",
        host === undefined ? "" : `host: ${time(host)}`,
        moved && seconds ? `${bytes(moved / seconds)}/s` : "",
      ];
      const module = lookup.moduleOf(node);
      const where = module === null ? "" : lookup.report.modules[module]?.path;
      const label = [lookup.nodeName(node), shortenStart(where ?? "", 18)]
        .filter(Boolean)
        .join(" · ");
      return { label, hover, target: { node }, [phasePart(phase)]: seconds };
    },
  );
  return bars(context, timings, all, "kernel");
}

function byLine(context: Context, timings: Timings): HTMLElement {
  const { lookup } = context;
  const all = timings.lines.map(({ index, ...times }): Bar => {
    if (index === null) return { label: "no source line", hover: [], ...times };
    const [text, name] = [lookup.lineText(index), lookup.lineName(index)];
    return { label: text || name, hover: [name], target: { line: index }, ...times };
  });
  return bars(context, timings, all, "line");
}

function moduleMap(context: Context, timings: Timings): HTMLElement {
  const { lookup, report } = context;
  const own = report.modules.map(() => 0);
  const whole = report.modules.map(() => 0);
  for (const { index, forward, backward } of timings.modules) {
    if (index !== null) own[index] = forward + backward;
    for (const at of lookup.moduleChain(index)) whole[at] = (whole[at] ?? 0) + forward + backward;
  }
  const labels = report.modules.map(({ path, type, parent }) => {
    const outer = parent === null ? "" : report.modules[parent]?.path;
    return literal(
      (outer && path.startsWith(`${outer}.`) ? path.slice(outer.length + 1) : path) || type,
    );
  });
  const trace = {
    type: "treemap",
    ids: report.modules.map((_, i) => `m${i}`),
    parents: report.modules.map(({ parent }) => (parent === null ? "" : `m${parent}`)),
    labels,
    values: own,
    hovertext: report.modules.map((m, i) => literal(m.path, m.type, time(whole[i] ?? 0))),
    maxdepth: 4,
    tiling: { pad: 1 },
    marker: { pad: { t: 18, l: 3, r: 3, b: 3 }, line: { width: 1, color: COLOURS.grid } },
  };
  const targets = report.modules.map((_, module) => ({ module }));
  const layout = { margin: { l: 0, r: 0, t: 22, b: 0 } };
  return chart(context, [{ trace, targets, colour: "rgba(76, 141, 214, 0.14)" }], layout, 220);
}

function byModule(context: Context, timings: Timings): HTMLElement {
  const { lookup, report } = context;
  const all = timings.modules.map(({ index, ...times }): Bar => {
    if (index === null) return { label: "outside modules", hover: [], ...times };
    const hover = [report.modules[index]?.type ?? "", "without its submodules"];
    return {
      label: shortenStart(lookup.moduleName(index), 40),
      hover,
      target: { module: index },
      ...times,
    };
  });
  const map = report.modules.length > 1 && moduleMap(context, timings);
  return el("div", "", map, bars(context, timings, all, "module"));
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

const CHARTS = { kernel: byKernel, module: byModule, line: byLine, timeline, roofline };
const LABELS: [Choices["timeBy"], string][] = [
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
  const body = el("div");
  const redraw = context.slot(body, (inner) => CHARTS[choices.timeBy](inner, timings));
  const chooser = tabs("segments", LABELS, choices.timeBy, (by) => {
    choices.timeBy = by;
    redraw();
  });
  const key: [string, string][] = [["forward", COLOURS.forward]];
  if (timings.nodes.some((row) => row.phase === "backward"))
    key.push(["backward", COLOURS.backward]);
  key.push(["overhead", COLOURS.other]);
  const again =
    report.replay_bytes !== null && context.action("Measure again", { action: "measure" });
  return el(
    "div",
    "page",
    totals(context, timings),
    el("div", "row", chooser, legend(key)),
    body,
    el("div", "row spread", note(`${timings.device}. ${timings.note}`), again),
  );
}
