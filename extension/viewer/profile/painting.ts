/** Draws the lanes, the arrows between them, the ruler and the overview on canvases. */
import { COLOURS } from "../charts";
import { time, timeUnit } from "../format";
import { GPU_PARTS } from "./colours";
import { ROW_HEIGHT, type Band, type Layout } from "./layout";
import type { Range, SpanId } from "./scope";
import { at, bisect, gallop, type Row, type SpanIndex } from "./spans";

export const OVERVIEW_HEIGHT = 22;
const BOX_HEIGHT = ROW_HEIGHT - 1;
const NARROWEST_BOX = 1.5;
const NARROWEST_NAME = 22;
/** Boxes let the page through, so that the theme's own text can be read on them. */
const BOX_OPACITY = 0.58;
const SHADES = 5;
const DIMMED = 0.35;
/** More arrows than this hide what they point at. */
const MAX_ARROWS = 80;
const MAX_SELECTED_ARROWS = 400;

type Pen = CanvasRenderingContext2D;

/** Clears the canvas at its size on the screen. Its CSS gives the colour and font of the text. */
function penFor(canvas: HTMLCanvasElement): { pen: Pen; ink: string } | null {
  const [pen, { color, fontFamily }] = [canvas.getContext("2d"), getComputedStyle(canvas)];
  if (!pen) return null;
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width === width && canvas.height === height) pen.reset();
  else [canvas.width, canvas.height] = [width, height];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${fontFamily}`;
  pen.textBaseline = "middle";
  return { pen, ink: color };
}

function box(
  pen: Pen,
  colour: string,
  opacity: number,
  ...place: [number, number, number, number]
) {
  [pen.fillStyle, pen.globalAlpha] = [colour, Math.min(opacity, 1)];
  pen.fillRect(...place);
}

interface Strip {
  range: Range;
  width: number;
  y: number;
  height: number;
  /** Without it, boxes have no names. */
  ink?: string;
  /** A factor on the opacity. */
  tint?: number;
}

/**
 * The spans that share a pixel become one line, as strong as the share of the pixel that they
 * fill. So a GPU that runs many tiny kernels does not look busy from afar. In a row with few spans,
 * each is drawn clearly.
 */
function drawRow(pen: Pen, index: SpanIndex, row: Row, strip: Strip): void {
  const { range, width, y, height, ink, tint = 1 } = strip;
  const { spans, covered, lit } = row;
  const [from, scale] = [range[0], width / (range[1] - range[0])];
  const isFiltered = index.matches !== null;
  const unlit = tint * (isFiltered ? DIMMED : 1);
  const colourAt = (i: number) => index.colours[at(index.spans.label, at(spans, i))] ?? "gray";
  const [first, last] = index.within(row, range);
  const isSparse = last - first < width / 4;
  // Lines that touch and look alike are filled as one.
  let run = { colour: "", opacity: 0, left: 0, right: 0 };
  const flush = () => box(pen, run.colour, run.opacity, run.left, y, run.right - run.left, height);
  const line = (colour: string, opacity: number, x: number) => {
    if (x === run.right && colour === run.colour && opacity === run.opacity) return run.right++;
    flush();
    run = { colour, opacity, left: x, right: x + 1 };
  };
  for (let i = first, next; i < last; i = next) {
    const span = at(spans, i);
    const left = (at(index.start, span) - from) * scale;
    next = i + 1;
    if (index.length(span) * scale >= NARROWEST_BOX) {
      const x = Math.max(left, 0);
      const room = Math.min((at(index.end, span) - from) * scale, width) - x;
      const isLit = at(lit, next) > at(lit, i);
      const [colour, opacity] = isLit ? [COLOURS.lit, 0.75] : [colourAt(i), BOX_OPACITY * unlit];
      box(pen, colour, opacity, x, y, room > 3 ? room - 1 : room, height);
      if (ink && room >= NARROWEST_NAME) {
        [pen.fillStyle, pen.globalAlpha] = [ink, isFiltered && !isLit ? 0.55 : 1];
        pen.fillText(fitted(pen, caption(index, span), room - 7), x + 3, y + height / 2 + 0.5);
      }
      continue;
    }
    const x = Math.floor(left);
    const limit = from + (x + 1) / scale;
    next = gallop(next, last, (j) => at(index.start, at(spans, j)) >= limit);
    if (index.length(at(spans, next - 1)) * scale >= NARROWEST_BOX) next--;
    if (at(lit, next) > at(lit, i)) {
      line(COLOURS.lit, 1, x);
      continue;
    }
    const filled = at(covered, next) - at(covered, i);
    const typical = bisect(i, next - 1, (j) => at(covered, j + 1) >= at(covered, i) + filled / 2);
    const share = Math.round(SHADES * Math.min(filled * scale, 1)) / SHADES;
    line(colourAt(typical), unlit * (isSparse ? 0.8 : 0.2 + (BOX_OPACITY - 0.1) * share), x);
  }
  flush();
}

/** What tells a span from its neighbours in the fewest letters. */
function caption(index: SpanIndex, span: number): string {
  const { kind, cause } = index.label(span);
  if (cause) return GPU_PARTS[cause].label;
  const range = kind === "communication" ? index.text(index.site(span)?.annotation) : "";
  const name = range.startsWith("nccl:") ? range : index.name(span);
  return name.replace(/^(aten::|nccl:_?|autograd::engine::evaluate_function: )/, "").slice(0, 200);
}

function fitted(pen: Pen, text: string, room: number): string {
  const { width } = pen.measureText(text);
  if (width <= room) return text;
  const kept = Math.floor((text.length * (room - 10)) / width);
  return kept > 1 ? `${text.slice(0, kept)}…` : "";
}

function ticks({ range: [from, to], nsPerPixel }: Layout): { moments: number[]; step: number } {
  const least = 110 * nsPerPixel;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  const first = Math.max(Math.ceil(from / step), 0);
  const count = Math.max(Math.floor(to / step) - first + 1, 0);
  return { moments: Array.from({ length: count }, (_, i) => (first + i) * step), step };
}

/** From what `span` answers to, such as its launch, to its start. */
function drawArrow(pen: Pen, layout: Layout, { rank, span }: SpanId): void {
  const index = layout.indexes[rank];
  const source = index?.link(span) ?? -1;
  const [from, to] = [layout.bandOf({ rank, span: source }), layout.bandOf({ rank, span })];
  if (!index || !from || !to) return;
  const nearby = (x: number) => Math.min(Math.max(x, -layout.width), 2 * layout.width);
  const x0 = nearby(layout.x(at(index.start, source) + index.length(source) / 2));
  const x1 = nearby(layout.x(at(index.start, span)));
  const [y0, y1] = [
    layout.y(from, index.depth(source)) + BOX_HEIGHT,
    layout.y(to, index.depth(span)),
  ];
  const bend = Math.max((y1 - y0) / 2, 6);
  pen.beginPath();
  pen.moveTo(x0, y0);
  pen.bezierCurveTo(x0, y0 + bend, x1, y1 - bend, x1, y1 - 4);
  pen.stroke();
  pen.fill(new Path2D(`M${x1 - 3} ${y1 - 5}h6l-3 5z`));
}

/** The device work in view, unless there is too much of it to tell its arrows apart. */
function fewInView(layout: Layout, bands: Band[]): SpanId[] {
  const parts = bands
    .filter(({ lane }) => lane.kind === "stream")
    .flatMap(({ index, lane, rank }) =>
      lane.rows.map((row) => ({
        rank,
        spans: row.spans.subarray(...index.within(row, layout.range)),
      })),
    );
  if (parts.reduce((count, { spans }) => count + spans.length, 0) > MAX_ARROWS) return [];
  const isLaunchShown = ({ rank, span }: SpanId) => {
    const band = layout.bandOf({ rank, span: layout.indexes[rank]?.link(span) ?? -1 });
    return band && band.index.depth(band.index.link(span)) < band.rows;
  };
  return parts
    .flatMap(({ rank, spans }) => Array.from(spans, (span) => ({ rank, span })))
    .filter(isLaunchShown);
}

export interface Marks {
  /** The spans that the selection launched. */
  linked: number[];
  /** What the user is measuring, by dragging. */
  measured: Range | null;
}

/** Returns the number of arrows that it drew. */
export function drawLanes(canvas: HTMLCanvasElement, layout: Layout, marks: Marks): number {
  const tools = penFor(canvas);
  if (!tools) return 0;
  const [{ pen, ink }, { range, width, scroll, choices }] = [tools, layout];
  const height = canvas.clientHeight;
  const bands = layout.bands.filter((b) => b.top < scroll + height && b.top + b.height > scroll);
  for (const moment of ticks(layout).moments) {
    box(pen, ink, 0.07, Math.round(layout.x(moment)), 0, 1, height);
  }
  for (const band of bands) {
    box(pen, ink, 0.1, 0, band.top + band.height - scroll - 1, width, 1);
    band.lane.rows.slice(0, band.rows).forEach((row, depth) => {
      const y = layout.y(band, depth);
      if (y < -ROW_HEIGHT || y > height) return;
      const strip = { range, width, y, height: BOX_HEIGHT, ink };
      if (band.lane.kind !== "idle") return drawRow(pen, band.index, row, strip);
      // Pale and underlined, so that it is not taken for work.
      drawRow(pen, band.index, row, { ...strip, tint: 0.3 });
      drawRow(pen, band.index, row, { range, width, y: y + BOX_HEIGHT - 2, height: 3, tint: 1.6 });
    });
  }

  [pen.strokeStyle, pen.fillStyle, pen.globalAlpha] = [ink, ink, 0.3];
  const { selected } = choices;
  const arrows = choices.arrows && !selected ? fewInView(layout, bands) : [];
  const band = selected && layout.bandOf(selected);
  if (band) {
    const { index, rank } = band;
    const [left, right] = index.range(selected.span).map((moment) => layout.x(moment)) as Range;
    const [x, y] = [Math.max(left, -2), layout.y(band, index.depth(selected.span))];
    [pen.globalAlpha, pen.lineWidth] = [1, 1.5];
    pen.strokeRect(x, y, Math.max(Math.min(right, width + 2) - x, right < 0 ? 0 : 1), BOX_HEIGHT);
    const isInView = (span: number) =>
      at(index.end, span) >= range[0] && at(index.start, index.link(span)) <= range[1];
    const ends = [selected.span, ...marks.linked].filter((s) => index.link(s) >= 0 && isInView(s));
    if (ends.length <= MAX_SELECTED_ARROWS) arrows.push(...ends.map((span) => ({ rank, span })));
    [pen.globalAlpha, pen.lineWidth] = [ends.length > 20 ? 0.3 : 0.8, 1];
  }
  for (const arrow of arrows) drawArrow(pen, layout, arrow);

  if (marks.measured) {
    const [left, right] = marks.measured.map((moment) => layout.x(moment)) as Range;
    box(pen, COLOURS.forward, 0.2, left, 0, right - left, height);
  }
  return arrows.length;
}

/** The whole profile, with the part in view marked, above the ruler. */
export function drawAxis(canvas: HTMLCanvasElement, layout: Layout, { measured }: Marks): void {
  const tools = penFor(canvas);
  if (!tools) return;
  const [{ pen, ink }, { whole, range, width }] = [tools, layout];
  box(pen, ink, 0.04, 0, 0, width, OVERVIEW_HEIGHT);
  const index = layout.indexes[layout.choices.rank] ?? layout.indexes.find(Boolean);
  const streams = index?.lanes.filter(({ kind }) => kind === "stream") ?? [];
  const host = index?.lanes.find(({ kind }) => kind === "host")?.rows.slice(0, 3) ?? [];
  const rows = streams.length ? streams.flatMap((lane) => lane.rows.slice(0, 1)) : host;
  rows.forEach((row, i) => {
    const height = (OVERVIEW_HEIGHT - 4) / rows.length;
    if (index) drawRow(pen, index, row, { range: whole, width, y: 2 + i * height, height });
  });
  const [left, right] = range.map((t) => (width * (t - whole[0])) / (whole[1] - whole[0])) as Range;
  box(pen, COLOURS.forward, 0.12, left, 0, right - left, OVERVIEW_HEIGHT);
  [pen.strokeStyle, pen.globalAlpha, pen.lineWidth] = [COLOURS.forward, 1, 2];
  pen.strokeRect(left + 1, 1, Math.max(right - left - 2, 1), OVERVIEW_HEIGHT - 2);

  const middle = (OVERVIEW_HEIGHT + canvas.clientHeight) / 2 + 1;
  if (measured) {
    const label = time((measured[1] - measured[0]) / 1e9);
    [pen.fillStyle, pen.textAlign] = [ink, "center"];
    return pen.fillText(`↔ ${label}`, layout.x((measured[0] + measured[1]) / 2), middle);
  }
  const { moments, step } = ticks(layout);
  const [unit, perSecond] = timeUnit(range[1] / 1e9);
  const digits = Math.max(Math.ceil(-Math.log10((step / 1e9) * perSecond) - 1e-6), 0);
  for (const moment of moments) {
    const x = Math.round(layout.x(moment));
    box(pen, ink, 0.25, x, middle - 6, 1, 16);
    pen.globalAlpha = 0.7;
    pen.fillText(`${((moment / 1e9) * perSecond).toFixed(digits)} ${unit}`, x + 4, middle);
  }
}
