/** A rank's spans, indexed so that drawing costs by the pixel and not by the span. */
import type { ProfiledRank, Site, SpanLabel, SpanLane, Spans } from "../schema";
import { colourOf } from "./colours";
import type { Filter, Range } from "./scope";

const MAX_ROWS = 200;
const NO_LABEL: SpanLabel = { name: 0, kind: "operator", detail: 0 };

/** The first position from `low` to `high` at which `isPast` holds, or else `high`. */
export function bisect(low: number, high: number, isPast: (position: number) => boolean): number {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Like `bisect`, and quicker where the answer is near `low`. */
export function gallop(low: number, high: number, isPast: (position: number) => boolean): number {
  let stride = 1;
  while (low + stride < high && !isPast(low + stride)) [low, stride] = [low + stride, 4 * stride];
  return bisect(low, Math.min(low + stride, high), isPast);
}

export function at(column: ArrayLike<number>, position: number): number {
  return column[position] ?? -1;
}

/** Spans of one depth in one lane. They do not overlap, so their ends are in order too. */
export interface Row {
  spans: Int32Array;
  /** For each position, the length of the spans before it, and how many of them are lit. */
  covered: Float64Array;
  lit: Int32Array;
}

export interface Lane extends SpanLane {
  rows: Row[];
}

const indexes = new WeakMap<Spans, SpanIndex>();

export class SpanIndex {
  readonly start: Float64Array;
  readonly end: Float64Array;
  readonly lanes: Lane[];
  readonly colours: string[];
  /** How many spans the filter lets through, or null without one. */
  matches: number | null = null;

  static of({ spans, offset }: ProfiledRank): SpanIndex | null {
    if (!spans) return null;
    const index = indexes.get(spans) ?? new SpanIndex(spans, Math.round(offset * 1e9));
    indexes.set(spans, index);
    return index;
  }

  private constructor(
    readonly spans: Spans,
    offset: number,
  ) {
    const count = spans.label.length;
    [this.start, this.end] = [new Float64Array(count), new Float64Array(count)];
    for (let span = 0, start = offset; span < count; span++) {
      this.start[span] = start += at(spans.start_delta_ns, span);
      this.end[span] = start + at(spans.duration_ns, span);
    }
    this.lanes = spans.lanes.map((lane) => ({ ...lane, rows: this.rowsOf(lane) }));
    this.colours = spans.labels.map(colourOf);
  }

  private rowsOf({ first, count }: SpanLane): Row[] {
    const members: number[][] = [];
    const last = Math.min(first + count, this.start.length);
    for (let span = Math.max(first, 0); span < last; span++) {
      (members[this.depth(span)] ??= []).push(span);
    }
    return Array.from(members, (spans: number[] | undefined = []) => {
      const covered = new Float64Array(spans.length + 1);
      spans.forEach((span, i) => (covered[i + 1] = at(covered, i) + this.length(span)));
      return { spans: Int32Array.from(spans), covered, lit: new Int32Array(spans.length + 1) };
    });
  }

  depth(span: number): number {
    return Math.min(Math.max(at(this.spans.depth, span), 0), MAX_ROWS - 1);
  }

  length(span: number): number {
    return at(this.spans.duration_ns, span);
  }

  range(span: number): Range {
    return [at(this.start, span), at(this.end, span)];
  }

  label(span: number): SpanLabel {
    return this.spans.labels[at(this.spans.label, span)] ?? NO_LABEL;
  }

  text(position: number | undefined): string {
    return this.spans.names[position ?? 0] ?? "";
  }

  name(span: number): string {
    return this.text(this.label(span).name);
  }

  site(span: number): Site | undefined {
    return this.spans.sites[at(this.spans.site, span)];
  }

  link(span: number): number {
    return at(this.spans.link, span);
  }

  laneOf(span: number): Lane | undefined {
    return this.lanes.find(({ first, count }) => span >= first && span < first + count);
  }

  /** The positions in `row` of the first span that reaches into `range`, and after the last. */
  within({ spans }: Row, [from, to]: Range): [number, number] {
    const first = bisect(0, spans.length, (i) => at(this.end, at(spans, i)) >= from);
    return [first, bisect(first, spans.length, (i) => at(this.start, at(spans, i)) > to)];
  }

  /** The span of `row` that is nearest to `moment`, if one is within `reach` of it. */
  nearest(row: Row | undefined, moment: number, reach: number): number | undefined {
    if (!row) return undefined;
    const [after] = this.within(row, [moment, moment]);
    const distance = (span: number) =>
      Math.max(at(this.start, span) - moment, moment - at(this.end, span), 0);
    return [...row.spans.subarray(Math.max(after - 1, 0), after + 1)]
      .sort((a, b) => distance(a) - distance(b))
      .find((span) => distance(span) <= reach);
  }

  /** The spans that `span` or one inside it launched, or that are their gradients. */
  linkedTo(span: number): number[] {
    const lane = this.laneOf(span);
    if (lane?.kind !== "host") return [];
    const end = at(this.end, span);
    const last = bisect(span + 1, lane.first + lane.count, (i) => at(this.start, i) >= end);
    const found: number[] = [];
    this.spans.link.forEach((link, other) => link >= span && link < last && found.push(other));
    return found;
  }

  light(filter: Filter | null): void {
    if (!filter && this.matches === null) return;
    const isLit = filter ? this.test(filter) : () => false;
    let matches = 0;
    for (const { spans, lit } of this.lanes.flatMap((lane) => lane.rows)) {
      spans.forEach((span, i) => (lit[i + 1] = at(lit, i) + Number(isLit(span))));
      matches += at(lit, spans.length);
    }
    this.matches = filter && matches;
  }

  /** The first lit span that starts after `moment`. */
  nextLit(moment: number): number | undefined {
    const candidates = this.lanes.flatMap(({ rows }) =>
      rows.flatMap(({ spans, lit }) => {
        const from = bisect(0, spans.length, (i) => at(this.start, at(spans, i)) > moment);
        return spans[bisect(from, spans.length, (i) => at(lit, i + 1) > at(lit, from))] ?? [];
      }),
    );
    return candidates.sort((a, b) => at(this.start, a) - at(this.start, b))[0];
  }

  private test({ by, name }: Filter): (span: number) => boolean {
    const { names, labels, label, sites, site } = this.spans;
    const query = name.toLowerCase();
    const fits = names.map((text) =>
      by === "text" ? text.toLowerCase().includes(query) : text === name,
    );
    if (by === "operator" || by === "module" || by === "line" || by === "annotation") {
      const owned = sites.map((each) => fits[each[by]]);
      // As in the tables: the kernels, or the operators if there are none.
      const hasKernels = labels.some(({ kind }) => kind === "kernel");
      const kinds = hasKernels ? ["kernel", "communication"] : ["operator"];
      const isWork = labels.map(({ kind }) => kinds.includes(kind));
      return (span) => Boolean(isWork[at(label, span)] && owned[at(site, span)]);
    }
    const named = labels.map((each) => fits[each.name]);
    return (span) => named[at(label, span)] ?? false;
  }
}
