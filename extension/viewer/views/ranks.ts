/** Where do the ranks wait, and for whom? */
import { axis, chart, COLOURS, legend, literal } from "../charts";
import type { Context } from "../context";
import { el, note, section, table, type Child } from "../dom";
import { bytes, count, spread, time, timeUnit } from "../format";
import type { Collective, Communication, Rank, Target } from "../schema";

const MOST_LANES = 32;
const MOST_MARKS = 4000;
const STEPS_AT_FIRST = 3;
const PAINT = {
  call: COLOURS.forward,
  backward: COLOURS.backward,
  compiling: COLOURS.other,
  wait: "#e0605a",
};

interface Mark {
  row: number;
  kind: keyof typeof PAINT | "start";
  start: number;
  seconds: number;
  label: string[];
  target?: Target;
}

function groupName(rank: Rank, { group }: Collective): string {
  const { name = "", ranks = [] } = rank.groups[group] ?? {};
  const [first = 0] = ranks;
  const isRun = ranks.length > 2 && ranks.every((each, i) => each === first + i);
  const listed = ranks.length > 6 ? `${ranks.slice(0, 4).join(", ")}, …, ${ranks.at(-1)}` : null;
  const members = isRun ? `${first}–${ranks.at(-1)}` : (listed ?? ranks.join(", "));
  return `${name.slice(0, 8)} (ranks ${members})`;
}

function issuer({ issuer: by, place, phase }: Collective): string {
  return `${place || by}, ${phase}`;
}

/** One rank's calls and waits, and the moments at which it started a collective. */
export function marksOf(rank: Rank, row = 0): Mark[] {
  const calls = rank.calls.map(({ name, kind, start, seconds }): Mark => {
    return { row, kind, start, seconds, label: [`${name} (${kind})`] };
  });
  const transfers = rank.transfers.flatMap(({ collective, start, wait }): Mark[] => {
    const what = rank.collectives[collective];
    if (!what) return [];
    const [node] = what.nodes;
    const about = [`${bytes(what.bytes)}, group ${groupName(rank, what)}`, issuer(what)];
    const common = { row, target: node === undefined ? undefined : { node } };
    const label = (verb: string) => [`${verb} ${what.kind}`, ...about];
    return [
      { ...common, kind: "start", start, seconds: 0, label: label("start of") },
      ...(wait ? [{ ...common, ...wait, kind: "wait" as const, label: label("wait for") }] : []),
    ];
  });
  return [...calls, ...transfers];
}

function timeline(context: Context, { ranks, straggler }: Communication): HTMLElement | null {
  const others = ranks.filter(({ rank }) => rank !== straggler).slice(0, MOST_LANES - 1);
  const lanes = ranks.filter((each) => each.rank === straggler || others.includes(each));
  const all = lanes.flatMap(marksOf).sort((a, b) => a.start - b.start);
  const marks = all.slice(-MOST_MARKS);
  const [earliest] = marks;
  if (!earliest) return null;
  const end = marks.reduce((last, mark) => Math.max(last, mark.start + mark.seconds), 0);
  const steps = lanes.map(({ calls }) => {
    const forward = calls.filter(({ kind }) => kind !== "backward");
    const same = forward.filter(({ name }) => name === forward[0]?.name);
    return same.at(-STEPS_AT_FIRST)?.start ?? earliest.start;
  });
  const from = Math.max(Math.min(...steps), earliest.start);
  const [unit, scale] = timeUnit(end - from);
  const series = (some: Mark[], look: object) => ({
    trace: {
      y: some.map((mark) => mark.row),
      hovertext: some.map(({ label, kind, seconds }) =>
        literal(...label, kind === "start" ? "" : time(seconds)),
      ),
      ...look,
    },
    targets: some.map((mark) => mark.target),
    colour: some.map(({ kind }) => (kind === "start" ? PAINT.wait : PAINT[kind])),
  });
  const x = (mark: Mark) => (mark.start - from) * scale;
  const bars = (some: Mark[]) =>
    series(some, {
      type: "bar",
      orientation: "h",
      base: some.map(x),
      x: some.map((mark) => mark.seconds * scale),
      width: 0.56,
      marker: { line: { width: 0 } },
    });
  const starts = marks.filter(({ kind }) => kind === "start");
  const drawn = [
    bars(marks.filter(({ kind }) => kind !== "start" && kind !== "wait")),
    bars(marks.filter(({ kind }) => kind === "wait")),
    series(starts, {
      type: "scatter",
      mode: "markers",
      x: starts.map(x),
      y: starts.map((mark) => mark.row - 0.37),
      marker: { symbol: "triangle-down", size: 7 },
    }),
  ];
  const margin = (end - from) * scale * 0.01;
  const layout = {
    barmode: "overlay",
    xaxis: axis(unit, { range: [-margin, (end - from) * scale + margin] }),
    yaxis: axis("", {
      tickvals: lanes.map((_, row) => row),
      ticktext: lanes.map(({ rank }) => `rank ${rank} `),
      range: [lanes.length - 0.5, -0.5],
      fixedrange: true,
      showgrid: false,
    }),
  };
  const key = legend([
    ["call", PAINT.call],
    ["backward", PAINT.backward],
    ["waiting", PAINT.wait],
    ["call that compiled", PAINT.compiling],
  ]);
  return el(
    "section",
    "section",
    el("div", "heading row", "The last real calls", key),
    chart(context, drawn, layout, 52 + (lanes.length > 4 ? 22 : 42) * lanes.length),
    note(
      "A triangle starts a collective; a gap is other code. Drag to zoom, double-click for all. ",
      lanes.length < ranks.length && `${lanes.length} of ${ranks.length} ranks are drawn. `,
      (marks.length < all.length || lanes.length < ranks.length) && "The Chrome trace has more.",
    ),
  );
}

function measured(seconds: number | null | undefined): Child {
  return typeof seconds === "number" ? time(seconds) : el("span", "faint", "not measured");
}

function totals({ ranks, straggler }: Communication): HTMLElement {
  const sorted = ranks.toSorted((a, b) => (b.held_up ?? 0) - (a.held_up ?? 0));
  const cells = ({ rank, waited, held_up: heldUp }: Rank) => [
    rank === straggler ? el("b", "toned warning", `${rank}, the straggler`) : String(rank),
    measured(waited),
    measured(heldUp),
  ];
  return table(["Rank", ">Waited", ">Kept others waiting"], sorted, cells, 4);
}

function whyNoWait(rank: Rank, row: Collective): string {
  const ran = () => rank.transfers.some(({ collective }) => rank.collectives[collective] === row);
  return row.count === 0 && ran() ? "only while compiling" : "not measured";
}

function collectives(context: Context, { ranks }: Communication): HTMLElement {
  // The ranks' rows for one place stay together, and the dearest place comes first.
  const places = new Map<string, [Rank, Collective][]>();
  for (const rank of ranks) {
    const seen = new Map<string, number>();
    for (const row of rank.collectives) {
      const key = `${row.kind} ${issuer(row)}`;
      seen.set(key, (seen.get(key) ?? 0) + 1);
      const place = `${key} ${seen.get(key)}`;
      places.set(place, [...(places.get(place) ?? []), [rank, row]]);
    }
  }
  const cost = (rows: [Rank, Collective][]) => Math.max(...rows.map(([, row]) => row.waited));
  const rows = [...places.values()].sort((a, b) => cost(b) - cost(a)).flat();
  const headings = ["Collective", "Rank", "Started by", "Group", ">Bytes", ">Times", ">Each wait"];
  const cells = ([rank, row]: [Rank, Collective]) => [
    row.nodes[0] === undefined
      ? el("span", "mono", row.kind)
      : context.pick("link mono", { node: row.nodes[0] }, row.kind),
    String(rank.rank),
    issuer(row),
    el("span", "nowrap", groupName(rank, row)),
    bytes(row.bytes),
    String(row.count),
    row.wait ? time(row.wait.median) : el("span", "faint", whyNoWait(rank, row)),
    row.wait && time(row.waited),
  ];
  return section("Collectives", table([...headings, ">In all"], rows, cells, 12));
}

/** For the inspector, if the node starts a collective or waits for one. */
export function collectiveFacts({ report }: Context, node: number): Record<string, Child> {
  const rank = report.communication?.ranks.find((each) => each.rank === report.communication?.rank);
  const row = rank?.collectives.find(({ nodes }) => nodes.includes(node));
  if (!rank || !row) return {};
  return {
    Group: groupName(rank, row),
    Bytes: bytes(row.bytes),
    Waiting: row.wait
      ? `${spread(row.wait)} in ${count(row.wait.runs, "real call")}`
      : "not measured",
  };
}

export function ranksView(context: Context): HTMLElement {
  const { communication } = context.report;
  if (!communication) return note("This report has no collective.");
  const { ranks, rank, straggler, message, world_size: size } = communication;
  const isAlone = ranks.length === 1;
  const finding = el("div", `finding ${straggler === null ? "" : "warning"}`, message);
  const hint = isAlone
    ? `This is rank ${rank} of ${size}. To find the straggler, save each rank's report and give ` +
      "the list of files to thunderlab.load."
    : `The other tabs describe rank ${rank}.`;
  return el(
    "div",
    "page",
    !isAlone && finding,
    timeline(context, communication),
    !isAlone && totals(communication),
    collectives(context, communication),
    note(hint, " ", communication.note),
  );
}
