/** What makes the memory peak? */
import { axis, chart, COLOURS, literal, MEMORY_KINDS } from "../charts";
import type { Context } from "../context";
import { mainPhase } from "../costs";
import { el, note, section, table } from "../dom";
import { bytes, byteUnit, sum } from "../format";
import type { Allocation, Memory } from "../schema";
import { memoryByModule } from "./memory_modules";

const MOST_MARKERS = 1500;

/** An older report has only the total. */
function curvesOf({ kinds, steps }: Memory) {
  if (!kinds) return [{ label: "live", colour: COLOURS.forward, sizes: steps.map((s) => s.bytes) }];
  return MEMORY_KINDS.map((each) => ({ ...each, sizes: kinds[each.kind] ?? [] }));
}

function figure(label: string, size: number, remark: string, colour?: string): HTMLElement {
  const swatch = colour && el("span", "swatch");
  if (swatch) swatch.style.background = colour;
  const value = el("div", "", el("b", "", bytes(size)), el("span", "note", remark));
  return el("div", "", el("div", "note", swatch, label), value);
}

/** The parts of the peak, which are also the curve's legend. */
function kindsAtPeak(memory: Memory): HTMLElement | null {
  if (!memory.kinds) return null;
  const figures = curvesOf(memory).map(({ label, colour, sizes }) => {
    const [size, most] = [sizes[memory.peak_step] ?? 0, sizes.reduce((a, b) => Math.max(a, b), 0)];
    const remark = bytes(most) === bytes(size) ? "" : `at most ${bytes(most)}`;
    return figure(label, size, remark, colour);
  });
  const saved = memory.saved_bytes ?? 0;
  const kept = saved > 0 && figure("Saved for backward", saved, "");
  return el("div", "memory-kinds", figure("At the peak", memory.peak, "="), ...figures, kept);
}

function curve(context: Context, memory: Memory): HTMLElement {
  const { lookup } = context;
  const [unit, scale] = byteUnit(memory.peak);
  const steps = memory.steps.map((step, x) => {
    const row = lookup.times.get(step.node);
    return { ...step, phase: row ? mainPhase(row) : step.phase, x, y: step.bytes * scale };
  });
  const columns = (some: typeof steps) => ({ x: some.map((s) => s.x), y: some.map((s) => s.y) });
  const curves = curvesOf(memory).filter(({ sizes }) => sizes.some(Boolean));
  const areas = curves.map(({ colour, sizes }) => ({
    trace: {
      type: "scatter",
      mode: "none",
      stackgroup: "live",
      fillcolor: `${colour}b0`,
      x: sizes.flatMap((_, x) => [x - 0.5, x + 0.499]),
      y: sizes.flatMap((size) => [size * scale, size * scale]),
      hoverinfo: "skip",
    },
  }));
  const stride = Math.ceil(steps.length / MOST_MARKERS);
  const marked = steps.filter(({ x }) => x % stride === 0 || x === memory.peak_step);
  const hovertext = marked.map(({ node, phase, bytes: live, x }) =>
    literal(
      `${lookup.nodeName(node)} (${phase})`,
      lookup.place(node),
      `${bytes(live)} in all`,
      ...curves.map(({ label, sizes }) => `${label}: ${bytes(sizes[x] ?? 0)}`),
    ),
  );
  const markers = {
    trace: { type: "scatter", mode: "markers", ...columns(marked), hovertext, marker: { size: 7 } },
    targets: marked.map(({ node }) => ({ node })),
    colour: "rgba(0, 0, 0, 0)",
  };
  const peak = { x: memory.peak_step, y: memory.peak * scale, text: `peak ${bytes(memory.peak)}` };
  const turn = steps.findIndex(({ phase }) => phase === "backward") - 0.5;
  const divider = { type: "line", x0: turn, x1: turn, yref: "paper", y0: 0, y1: 1 };
  const label = { x: turn, y: 0, yref: "paper", xanchor: "left", yanchor: "bottom" };
  const layout = {
    margin: { l: 8, r: 16, t: 24, b: 8 },
    xaxis: axis("operations run", { showgrid: false, showticklabels: steps.length > 10 }),
    yaxis: axis(unit, { rangemode: "tozero" }),
    annotations: [
      { ...peak, ax: 0, ay: -18, arrowcolor: COLOURS.other, arrowwidth: 1 },
      ...(turn > 0 ? [{ ...label, text: "backward →", showarrow: false }] : []),
    ],
    shapes: turn > 0 ? [{ ...divider, line: { color: COLOURS.other, width: 1, dash: "dot" } }] : [],
  };
  return chart(context, [...areas, markers], layout, 170);
}

function tensors(context: Context, title: string, all: Allocation[]): HTMLElement | null {
  const { lookup } = context;
  if (all.length === 0) return null;
  const cells = ({ name, type, bytes: size, node, line, kind, module = null }: Allocation) => [
    node === null ? el("span", "mono", name) : context.pick("link mono", { node }, name),
    el("span", "mono faint nowrap", type),
    el("span", "faint", kind),
    bytes(size),
    el(
      "span",
      "clip",
      line !== null &&
        context.pick("link", { line }, lookup.lineText(line) || lookup.lineName(line)),
      line !== null && module !== null && el("span", "faint", `  ${lookup.moduleName(module)}`),
    ),
  ];
  const rows = table(["Tensor", "Type", "", ">Size", "Source line"], all, cells, 6);
  return section(`${title}: ${bytes(sum(all.map((tensor) => tensor.bytes)))}`, rows);
}

function replayInputs(context: Context): HTMLElement {
  const held = context.report.replay_bytes;
  if (held === null) return note("The replay inputs are gone, so nothing more can be measured.");
  return el(
    "div",
    "row spread",
    note(`Copies of the inputs, kept for measuring, hold ${bytes(held)}.`),
    context.action("Free them", { action: "free_replay" }),
  );
}

export function memoryView(context: Context): HTMLElement {
  const { memory } = context.report;
  if (!memory)
    return el("div", "page", context.unmeasured("Memory", "memory"), replayInputs(context));
  const isOlder = memory.saved_bytes === undefined;
  const savedTitle = `Saved for backward, ${isOlder ? "with" : "beyond"} inputs and weights`;
  return el(
    "div",
    "page",
    kindsAtPeak(memory),
    curve(context, memory),
    memoryByModule(context, memory),
    tensors(context, "Live at the peak", memory.at_peak),
    tensors(context, savedTitle, memory.saved),
    note(memory.note),
    replayInputs(context),
  );
}
