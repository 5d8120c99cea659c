/** Where each lane is drawn, and which part of the time is in view. */
import type { Profile } from "../schema";
import { widened, type ProfileChoices, type Range, type SpanId } from "./scope";
import { SpanIndex, type Lane } from "./spans";

export const ROW_HEIGHT = 17;
export const HEADING_HEIGHT = 20;
const LANE_GAP = 4;
const SHORTEST_VIEW_NS = 200;

/** A lane in its place. `rows` of its rows are shown. */
export interface Band {
  key: string;
  rank: number;
  index: SpanIndex;
  lane: Lane;
  top: number;
  height: number;
  rows: number;
  canFold: boolean;
}

export class Layout {
  readonly whole: Range;
  readonly indexes: (SpanIndex | null)[];
  bands: Band[] = [];
  width = 1;
  scroll = 0;

  constructor(
    profile: Profile,
    readonly choices: ProfileChoices,
  ) {
    const ends = profile.ranks.map(({ offset, run }) => (offset + run.wall) * 1e9);
    this.whole = widened([0, Math.max(...ends)], 0.005);
    this.indexes = profile.ranks.map((rank) => SpanIndex.of(rank));
    this.arrange();
  }

  /** Deep lanes start folded, so that the GPU's are on the first screen. */
  arrange(): void {
    const hasHeadings = this.indexes.length > 1;
    let top = 0;
    this.bands = this.indexes.flatMap((index, rank) => {
      if (!index) return [];
      if (hasHeadings) top += HEADING_HEIGHT;
      const main = index.lanes.find(({ kind }) => kind === "host");
      return index.lanes.map((lane) => {
        const key = `${rank} ${lane.first} ${lane.kind}`;
        const folded = lane.kind === "python" ? 1 : !hasHeadings ? 10 : lane === main ? 3 : 1;
        const canFold = lane.rows.length > folded + 1;
        const isFolded = canFold && !this.choices.unfolded.includes(key);
        const rows = isFolded ? folded : Math.max(lane.rows.length, 1);
        const height = rows * ROW_HEIGHT + LANE_GAP;
        top += height;
        return { key, rank, index, lane, top: top - height, height, rows, canFold };
      });
    });
  }

  get range(): Range {
    return this.choices.range ?? this.whole;
  }

  set range([from, to]: Range) {
    const [first, last] = this.whole;
    const length = Math.min(Math.max(to - from, SHORTEST_VIEW_NS), last - first);
    const start = Math.min(Math.max((from + to - length) / 2, first), last - length);
    this.choices.range = [start, start + length];
  }

  get nsPerPixel(): number {
    return (this.range[1] - this.range[0]) / this.width;
  }

  x(moment: number): number {
    return (moment - this.range[0]) / this.nsPerPixel;
  }

  moment(x: number): number {
    return this.range[0] + x * this.nsPerPixel;
  }

  /** The moment at `x` stays where it is. */
  zoom(factor: number, x = this.width / 2): void {
    const [[from, to], fixed] = [this.range, this.moment(x)];
    factor = Math.max(factor, SHORTEST_VIEW_NS / (to - from));
    this.range = [fixed - (fixed - from) * factor, fixed + (to - fixed) * factor];
  }

  pan(pixels: number): void {
    const [[from, to], shift] = [this.range, pixels * this.nsPerPixel];
    this.range = [from + shift, to + shift];
  }

  bandOf({ rank, span }: SpanId): Band | undefined {
    const lane = this.indexes[rank]?.laneOf(span);
    return this.bands.find((band) => band.lane === lane);
  }

  /** The top of a span's row on the canvas, or of the last row shown if its own is folded away. */
  y(band: Band, depth: number): number {
    return band.top - this.scroll + 2 + Math.min(depth, band.rows - 1) * ROW_HEIGHT;
  }

  spanAt(x: number, y: number): SpanId | null {
    const band = this.bands.find(({ top, height }) => y + this.scroll < top + height);
    const depth = band ? Math.floor((y - this.y(band, 0)) / ROW_HEIGHT) : -1;
    if (!band || depth >= band.rows) return null;
    const span = band.index.nearest(band.lane.rows[depth], this.moment(x), 3 * this.nsPerPixel);
    return span === undefined ? null : { rank: band.rank, span };
  }
}
