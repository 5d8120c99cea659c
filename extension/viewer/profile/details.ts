/** What the timeline says of a span: under the pointer, and under the lanes once it is selected. */
import { attrs, button, el, note, type Child } from "../dom";
import { count, shorten, time } from "../format";
import { swatch } from "../run/parts";
import { colourOf, KINDS } from "./colours";
import { at, type SpanIndex } from "./spans";

const OWNERS = { operator: "Operator", module: "Module", line: "Line", annotation: "Range" };

function heading(index: SpanIndex, span: number): HTMLElement {
  const label = index.label(span);
  const kind = el("span", "faint", swatch(colourOf(label)), KINDS[label.kind].label);
  return el("div", "row", kind, el("b", "", time(index.length(span) / 1e9)));
}

export function spanHint(index: SpanIndex, span: number): Child[] {
  const operator = index.text(index.site(span)?.operator);
  const isOnDevice = index.laneOf(span)?.kind === "stream";
  return [
    heading(index, span),
    el("div", "mono", shorten(index.name(span), 160)),
    isOnDevice && operator && note(`from ${shorten(operator, 80)}`),
  ];
}

export function legend(indexes: (SpanIndex | null)[]): HTMLElement {
  const labels = indexes.flatMap((index) => index?.spans.labels ?? []);
  const kinds = new Set<string>(labels.map(({ kind }) => kind));
  const items = Object.entries(KINDS)
    .filter(([kind]) => kinds.has(kind) && kind !== "idle")
    .map(([, { label, colour }]) => el("span", "nowrap", swatch(colour), label));
  return el(
    "div",
    "column",
    el("div", "row faint", ...items),
    note(
      "Click a span for its owners and its launch, and double-click to zoom to it. ",
      "Drag or A and D pan. Ctrl and the wheel, or W and S, zoom. Shift-drag measures. ",
      "Pale means sparse.",
    ),
  );
}

export function spanDetails(
  index: SpanIndex,
  span: number,
  linked: number[],
  go: (span: number) => void,
): HTMLElement {
  const link = (other: number, text = index.name(other)) =>
    button("link", () => go(other), shorten(text, 60));
  const [label, site, source] = [index.label(span), index.site(span), index.link(span)];
  const facts: [string, ...Child[]][] = [];
  if (source >= 0 && index.laneOf(span)?.kind === "stream") {
    const wait = (at(index.start, span) - at(index.start, source)) / 1e9;
    facts.push(["Launch", link(source), wait >= 0 && `, ${time(wait)} earlier`]);
  } else if (source >= 0) facts.push(["Gradient of", link(source)]);
  const gradient = linked.find((other) => index.laneOf(other)?.kind === "host");
  const work = linked.filter((other) => index.laneOf(other)?.kind === "stream");
  if (work[0] !== undefined) {
    const more = work.length > 1 && ` and ${count(work.length - 1, "other")}`;
    facts.push(["Launched", link(work[0]), more]);
  }
  if (gradient !== undefined && label.kind === "operator") {
    facts.push(["Backward", link(gradient, index.name(gradient).replace(/^.*: /, ""))]);
  }
  for (const [owner, title] of Object.entries(OWNERS)) {
    const name = index.text(site?.[owner as keyof typeof OWNERS]);
    if (name && name !== index.name(span)) facts.push([title, name]);
  }
  const start = (at(index.start, span) / 1e6).toLocaleString("en", { maximumFractionDigits: 3 });
  const title = heading(index, span);
  title.append(el("span", "faint", `at ${start} ms, on ${index.laneOf(span)?.name}`));
  const rows = facts.flatMap(([name, ...value]) => [
    el("span", "faint", name),
    el("span", "", ...value),
  ]);
  const panel = el(
    "div",
    "span-details",
    el("div", "", title, el("div", "mono", index.name(span)), note(index.text(label.detail))),
    el("div", "facts", ...rows),
  );
  return attrs(panel, { role: "region", "aria-label": "Selected span" });
}
