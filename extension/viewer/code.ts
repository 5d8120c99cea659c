/** Code listings. Only the rows in sight exist, so a trace of any length scrolls at once. */
import type { Context } from "./context";
import { costHint, costText, type Cost } from "./costs";
import { attrs, el, fill, ownKeys, type Child } from "./dom";
import { MARKS } from "./run/marks";
import type { Stage, Target } from "./schema";

export const ROW_HEIGHT = 18;
const SPARE_ROWS = 30;
const KEYWORDS =
  "def|return|del|if|elif|else|for|while|in|is|not|and|or|with|as|import|from|class|lambda|" +
  "None|True|False|static|inline|const|void|int|float|double|restrict|int64_t";
const TOKEN = new RegExp(
  String.raw`(?<comment>#.*|/\*.*|(?<=^\s*)//.*)|(?<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|` +
    String.raw`\b(?<keyword>${KEYWORDS})\b|\b(?<call>\w+)(?=\()|\b(?<literal>\d[\w.]*)`,
  "g",
);

export function coloured(text: string): Child[] {
  const parts: Child[] = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups ?? {}).find((name) => match.groups?.[name]);
    parts.push(text.slice(end, match.index), el("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

export interface Row {
  text: string;
  gutter?: string;
  /** Shown in the margin, with the part that is not spent in calls. */
  cost?: Cost;
  ownSeconds?: number;
  target?: Target;
  /** What a click does, in place of selecting. */
  action?: () => void;
  classes?: string;
  /** Stands after the text, as a warning. */
  remark?: string;
  /** The listing opens with this row so many pixels from its top. */
  anchor?: number;
}

export function plainRows(text: string): Row[] {
  const lines = text.trimEnd().split("\n");
  return lines.map((line, i) => ({ text: line, gutter: String(i + 1) }));
}

export function traceRows(context: Context, stage: Stage): Row[] {
  const rows = plainRows(stage.text ?? "");
  const isFinal = stage === context.lookup.finalStage(stage.phase);
  stage.graph?.nodes.forEach((node, i) => {
    const at = stage.node_lines?.[i] ?? -1;
    const [row, above] = [rows[at], rows[at - 1]];
    if (!row) return;
    row.target = { node };
    if (isFinal) row.cost = context.lookup.costs.ofNode(node);
    const [line] = context.lookup.linesOf(node);
    if (above?.text.startsWith("    #") && line !== undefined) above.target = { line };
  });
  return rows;
}

/** With `scope`, the times are only those of that module. */
export function sourceRows(context: Context, source: number, scope?: number): Row[] {
  const { sources, lines, events } = context.report;
  const { costs } = context.lookup;
  const [inclusive, own] = [costs.byLine(scope), costs.byOwnLine(scope)];
  const { text = "", first_line: first = 1 } = sources[source] ?? {};
  const texts = text.trimEnd().split("\n");
  const indents = texts.filter((line) => line.trim()).map((line) => line.search(/\S/));
  const indent = indents.reduce((least, next) => Math.min(least, next), Infinity);
  const rows = texts.map((line, i): Row => ({ text: line.slice(indent), gutter: `${first + i}` }));
  lines.forEach((line, index) => {
    const row = rows[line.number - first];
    if (line.source !== source || !row) return;
    row.target = { line: index };
    [row.cost, row.ownSeconds] = [inclusive.get(index), own.get(index)?.seconds ?? 0];
  });
  for (const { kind, message, line } of events) {
    const place = lines[line ?? -1];
    const row = place?.source === source ? rows[place.number - first] : undefined;
    if (row) row.remark ??= `${MARKS[kind].symbol} ${MARKS[kind].label}: ${message}`;
  }
  return rows;
}

function costMargin({ cost, ownSeconds, action }: Row, slowest: number): HTMLElement {
  if (!cost?.seconds) return el("span", "cost");
  const own = action ? 0 : (ownSeconds ?? cost.seconds);
  const margin = el("span", "cost", costText(cost));
  margin.style.setProperty("--share", `${(cost.seconds / slowest) * 100}%`);
  margin.style.setProperty("--own", `${(own / slowest) * 100}%`);
  const calls = own < 0.999 * cost.seconds ? "With what it calls. " : "";
  return attrs(margin, { title: calls + costHint(cost) });
}

/**
 * Fills its parent, or with `mostRows` is as tall as its text up to that many rows.
 * With `staysAtAnchor` it does not open on a selection that lies elsewhere.
 */
export function codeView(
  context: Context,
  rows: Row[],
  mostRows?: number,
  staysAtAnchor = false,
): HTMLElement {
  const sheet = el("div", "sheet");
  const view = attrs(el("div", "code", sheet), { tabindex: 0 });
  const slowest = rows.reduce((most, row) => Math.max(most, row.cost?.seconds ?? 0), 0);
  const widthOf = ({ text, remark }: Row) => text.length + (remark ? remark.length + 2 : 0);
  const widest = rows.reduce((most, row) => Math.max(most, widthOf(row)), 0);
  sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
  sheet.style.minWidth = `${widest + (slowest ? 18 : 8)}ch`;
  sheet.style.setProperty(
    "--gutter",
    `${(rows.findLast((row) => row.gutter)?.gutter?.length ?? 0) + 1.5}ch`,
  );
  if (mostRows) view.style.maxHeight = `${mostRows * ROW_HEIGHT + 8}px`;
  else view.classList.add("tl-grow");

  const isLit = (row: Row) => row.target !== undefined && context.isLit(row.target);
  let cursor = -1;

  function drawRow(row: Row, index: number): HTMLElement {
    const margin = slowest > 0 && costMargin(row, slowest);
    const classes = `line ${row.classes ?? ""} ${(row.target ?? row.action) ? "pickable" : ""} ${isLit(row) ? "lit" : ""}`;
    const gutter = el("span", "gutter", row.gutter);
    const text = el("span", "text", ...coloured(row.text));
    const remark = row.remark && el("span", "remark toned warning", `  ${row.remark}`);
    const line = el("div", classes, gutter, margin, text, remark);
    line.style.top = `${index * ROW_HEIGHT}px`;
    line.addEventListener("click", (event) => {
      const draggedOverText = !event.shiftKey && getSelection()?.isCollapsed === false;
      if (!draggedOverText) row.action?.();
      if (!row.target || draggedOverText) return;
      cursor = index;
      context.select(row.target, event);
    });
    return line;
  }

  let drawn: [number, number] = [0, 0];
  function draw(force: boolean): void {
    const top = Math.floor(view.scrollTop / ROW_HEIGHT);
    const bottom = Math.min(rows.length, top + Math.ceil(view.clientHeight / ROW_HEIGHT) + 1);
    if (!force && top >= drawn[0] && bottom <= drawn[1]) return;
    drawn = [Math.max(0, top - SPARE_ROWS), bottom + SPARE_ROWS];
    fill(sheet, ...rows.slice(...drawn).map((row, i) => drawRow(row, drawn[0] + i)));
  }

  function scrollTo(index: number): void {
    const offset = index * ROW_HEIGHT - view.scrollTop;
    if (index < 0 || (offset >= 0 && offset <= view.clientHeight - ROW_HEIGHT)) return;
    view.scrollTop = index * ROW_HEIGHT - view.clientHeight / 3;
  }

  function reveal(): void {
    const { node } = context.host.entry.selection;
    const exact = node === undefined ? -1 : rows.findIndex((row) => row.target?.node === node);
    const current = rows[cursor];
    if (!current || !isLit(current)) cursor = exact >= 0 ? exact : rows.findIndex(isLit);
    const anchor = rows.findIndex((row) => row.anchor !== undefined);
    if (!revealed && anchor >= 0)
      view.scrollTop = anchor * ROW_HEIGHT - (rows[anchor]?.anchor ?? 0);
    else if (!revealed && cursor < 0) {
      // A model's parameters fill the first pages of its trace.
      const changed = rows.findIndex((row) => row.classes === "reason");
      scrollTo(changed >= 0 ? changed : rows.findIndex((row) => row.text === "):"));
    }
    if (revealed || !staysAtAnchor) scrollTo(cursor);
    draw(true);
  }

  let revealed = false;
  const observer = new ResizeObserver(() => {
    if (revealed) draw(false);
    else reveal();
    revealed = view.clientHeight > 0;
  });
  observer.observe(view);
  context.onDispose(() => observer.disconnect());
  context.onSelection(reveal);
  view.addEventListener("scroll", () => draw(false));
  return ownKeys(view, (key) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[key];
    if (!step) return false;
    let next = cursor + step;
    while (rows[next] && !rows[next]?.target) next += step;
    const target = rows[next]?.target;
    if (!target) return false;
    cursor = next;
    context.select(target);
    return true;
  });
}
