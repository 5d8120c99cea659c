/** Time as the machine sees it: lanes of work, and distance from its limits. */
import { axis, chart, COLOURS, literal } from "../charts";
import type { Context } from "../context";
import { mainPhase } from "../costs";
import { el, note } from "../dom";
import { bytes, time, timeUnit } from "../format";
import type { Timings } from "../schema";

const MOST_SPANS = 1500;

function colourOf({ lookup }: Context, node: number | undefined): string {
  const row = node === undefined ? undefined : lookup.times.get(node);
  return row ? COLOURS[mainPhase(row)] : COLOURS.other;
}

export function timeline(context: Context, { lanes }: Timings): HTMLElement {
  const all = lanes.flatMap((lane, row) => lane.spans.map((span) => ({ ...span, row })));
  if (all.length === 0) return note("This report has no timeline.");
  const spans = all.toSorted((a, b) => b.seconds - a.seconds).slice(0, MOST_SPANS);
  const [unit, scale] = timeUnit(all.reduce((end, s) => Math.max(end, s.start + s.seconds), 0));
  const place = (node?: number) => (node === undefined ? "" : context.lookup.place(node));
  const trace = {
    type: "bar",
    orientation: "h",
    base: spans.map((span) => span.start * scale),
    x: spans.map((span) => span.seconds * scale),
    y: spans.map((span) => span.row),
    width: 0.7,
    hovertext: spans.map((span) => literal(span.name, place(span.node), time(span.seconds))),
    marker: { line: { width: 0.4, color: "rgba(255, 255, 255, 0.6)" } },
  };
  const targets = spans.map(({ node }) => (node === undefined ? undefined : { node }));
  const colour = spans.map((span) => colourOf(context, span.node));
  const yaxis = axis("", {
    tickvals: lanes.map((_, row) => row),
    ticktext: lanes.map((lane) => literal(`${lane.name} `)),
    range: [lanes.length - 0.5, -0.5],
    fixedrange: true,
    showgrid: false,
  });
  const layout = { barmode: "overlay", xaxis: axis(unit), yaxis };
  const cut =
    all.length > spans.length && `The ${MOST_SPANS} longest spans; the Chrome trace has all.`;
  return el(
    "div",
    "",
    chart(context, [{ trace, targets, colour }], layout, 70 + 56 * lanes.length),
    note("Drag to zoom, double-click to zoom out. ", cut),
  );
}

export function roofline(context: Context, timings: Timings): HTMLElement {
  const { lookup } = context;
  const points = timings.nodes
    .flatMap(({ node, seconds, flops, bytes: moved }) =>
      seconds && flops && moved ? { node, seconds, flops, moved } : [],
    )
    .sort((a, b) => b.seconds - a.seconds)
    .slice(0, MOST_SPANS);
  const [slowest] = points;
  if (!timings.roofline || !slowest) return note("This report has no roofline.");
  const { bytes_per_second: bandwidth, flops_per_second: peak } = timings.roofline;
  const x = points.map((point) => point.flops / point.moved);
  const ridge = peak / bandwidth;
  const edges = [Math.min(ridge, ...x) / 2, ridge, Math.max(ridge, ...x) * 2];
  const roof = {
    type: "scatter",
    mode: "lines",
    x: edges,
    y: edges.map((intensity) => Math.min(peak, intensity * bandwidth) / 1e9),
    line: { color: COLOURS.other, width: 2 },
    hoverinfo: "skip",
  };
  const trace = {
    type: "scatter",
    mode: "markers",
    x,
    y: points.map((point) => point.flops / point.seconds / 1e9),
    marker: {
      size: points.map((p) => 6 + 16 * Math.sqrt(p.seconds / slowest.seconds)),
      opacity: 0.75,
    },
    hovertext: points.map(({ node, seconds, moved }) =>
      literal(
        lookup.nodeName(node),
        lookup.place(node),
        `${time(seconds)}, ${bytes(moved / seconds)}/s`,
      ),
    ),
  };
  const targets = points.map(({ node }) => ({ node }));
  const colour = points.map(({ node }) => colourOf(context, node));
  const log = { type: "log", dtick: 1, exponentformat: "none" };
  const layout = { xaxis: axis("FLOP per byte", log), yaxis: axis("GFLOP/s", log) };
  return el(
    "div",
    "",
    chart(context, [{ trace: roof }, { trace, targets, colour }], layout, 340),
    note(
      `The roof is this machine's measured ${bytes(bandwidth)}/s and ${(peak / 1e9).toFixed(0)} GFLOP/s. ` +
        "Larger dots take longer. A kernel whose data stays in cache can pass the slope.",
    ),
  );
}
