/** What makes the memory peak? */
import { axis, chart, COLOURS, literal } from "../charts";
import type { Context } from "../context";
import { el, note, section, table } from "../dom";
import { bytes, byteUnit, sum } from "../format";
import type { Allocation, Report } from "../schema";

const MOST_MARKERS = 1500;

function curve(context: Context, memory: NonNullable<Report["memory"]>): HTMLElement {
  const { lookup } = context;
  const [unit, scale] = byteUnit(memory.peak);
  const steps = memory.steps.map((step, x) => ({ ...step, x, y: step.bytes * scale }));
  const columns = (some: typeof steps) => ({ x: some.map((s) => s.x), y: some.map((s) => s.y) });
  const areas = (["forward", "backward"] as const).map((phase) => {
    const look = {
      mode: "lines",
      fill: "tozeroy",
      line: { color: COLOURS[phase], width: 1.5 },
    };
    const own = steps
      .filter((step) => step.phase === phase)
      .flatMap((step) => [-0.5, 0.5].map((side) => ({ ...step, x: step.x + side })));
    return { trace: { type: "scatter", ...columns(own), ...look, hoverinfo: "skip" } };
  });
  const stride = Math.ceil(steps.length / MOST_MARKERS);
  const marked = steps.filter(({ x }) => x % stride === 0 || x === memory.peak_step);
  const hovertext = marked.map(({ node, phase, bytes: live }) =>
    literal(`${lookup.nodeName(node)} (${phase})`, lookup.place(node), bytes(live)),
  );
  const markers = {
    trace: { type: "scatter", mode: "markers", ...columns(marked), hovertext, marker: { size: 7 } },
    targets: marked.map(({ node }) => ({ node })),
    colour: "rgba(0, 0, 0, 0)",
  };
  const peak = { x: memory.peak_step, y: memory.peak * scale, text: `peak ${bytes(memory.peak)}` };
  const layout = {
    margin: { l: 8, r: 16, t: 24, b: 8 },
    xaxis: axis("operations run", { showgrid: false, showticklabels: steps.length > 10 }),
    yaxis: axis(unit, { rangemode: "tozero" }),
    annotations: [{ ...peak, ax: 0, ay: -18, arrowcolor: COLOURS.other, arrowwidth: 1 }],
  };
  return chart(context, [...areas, markers], layout, 200);
}

function tensors(context: Context, title: string, all: Allocation[]): HTMLElement | null {
  if (all.length === 0) return null;
  const cells = ({ name, type, bytes: size, node, line }: Allocation) => [
    node === null ? el("span", "mono", name) : context.pick("link mono", { node }, name),
    el("span", "mono faint nowrap", type),
    bytes(size),
    line !== null &&
      context.pick(
        "link clip",
        { line },
        context.lookup.lineText(line) || context.lookup.lineName(line),
      ),
  ];
  const rows = table(["Tensor", "Type", ">Size", "Source line"], all, cells, 6);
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
  return el(
    "div",
    "page",
    curve(context, memory),
    tensors(context, "Live at the peak", memory.at_peak),
    tensors(context, "Saved for backward", memory.saved),
    note(memory.note),
    replayInputs(context),
  );
}
