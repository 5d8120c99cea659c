/** A stage's code with what the pass took out, each change under its reason. */
import type { Entry } from "../../kernel/entry";
import { codeView, ROW_HEIGHT, traceRows, type Row } from "../code";
import type { Context } from "../context";
import { el } from "../dom";
import type { Changes, Half } from "../graph/changes";
import { append } from "../lookup";
import type { Edit } from "../schema";

const RULER_MARKS = 150;

interface DiffRow extends Row {
  edit?: Edit;
}

const isComment = ({ text }: Row) => /^\s*#/.test(text);

/** Equal for lines that differ only in how their values are numbered. */
function outline({ text }: Row): string {
  if (text.startsWith("    return ")) return `return ${text.split(",").length}`;
  return text.replace(/(?<=[a-z])_?\d+\b/gi, "");
}

/** The nodes that stay, but read something else because what they read is gone. */
function rewired({ before, marks }: Changes): Map<number, Edit> {
  const found = new Map<number, Edit>();
  before?.graph?.nodes.forEach((node, at) => {
    for (const read of before.graph?.reads[at] ?? []) {
      const { change, edit } = marks.get(read) ?? {};
      if (change === "removed" && edit?.added.length === 0 && !marks.has(node))
        found.set(node, edit);
    }
  });
  return found;
}

/** Marks the new lines of `rows`, and returns the old lines that go above each position. */
function compare(context: Context, changes: Changes, rows: DiffRow[]): Map<number, DiffRow[]> {
  const { before, marks } = changes;
  const changed = rewired(changes);
  const positions = new Map<number, number>();
  const unmatched = new Map<string, number[]>();
  rows.forEach((row, at) => {
    const node = row.target?.node;
    if (node === undefined) return void (isComment(row) || append(unmatched, outline(row), at));
    positions.set(node, at);
    row.edit = marks.get(node)?.edit ?? changed.get(node);
    if (row.edit) row.classes = "added";
  });

  const above = new Map<number, DiffRow[]>();
  if (!before) return above;
  for (const same of unmatched.values()) same.reverse();
  let next = 1;
  for (const row of traceRows(context, before)) {
    if (isComment(row)) continue;
    const node = row.target?.node;
    const edit = marks.get(node ?? -1)?.edit ?? changed.get(node ?? -1);
    const kept = node === undefined ? unmatched.get(outline(row))?.pop() : positions.get(node);
    const heirs =
      kept === undefined ? edit?.added.flatMap((id) => positions.get(id) ?? []) : [kept];
    if (kept === undefined || edit) {
      append(above, heirs?.[0] ?? next, {
        text: row.text,
        target: row.target,
        classes: "removed",
        edit,
      });
    }
    next = (heirs?.at(-1) ?? next - 1) + 1;
  }
  for (const at of [...unmatched.values()].flat())
    Object.assign(rows[at] ?? {}, { classes: "added" });
  return above;
}

function diffRows(context: Context, changes: Changes, half: Half): DiffRow[] {
  if (!changes.after) return [];
  const own: DiffRow[] = traceRows(context, changes.after);
  const above = compare(context, changes, own);
  const isShown = (row: Row | undefined) => {
    const node = row?.target?.node;
    return node === undefined || changes.isIn(half, node);
  };
  const rows: DiffRow[] = [];
  let reason: string | undefined;
  own.forEach((line, at) => {
    const isAboutHidden = at > 0 && isComment(line) && !isShown(own[at + 1]);
    for (const row of [...(above.get(at) ?? []), ...(isAboutHidden ? [] : [line])].filter(
      isShown,
    )) {
      const { edit } = row;
      if (edit && edit.reason !== reason) rows.push({ text: edit.reason, classes: "reason", edit });
      if (!isComment(row)) reason = edit?.reason;
      rows.push(row);
    }
  });
  return rows;
}

/** Where the changes lie in the whole listing, beside its scroll bar. */
function ruler(rows: Row[]): HTMLElement {
  const marks = new Map<string, HTMLElement>();
  rows.forEach(({ classes }, at) => {
    const slot = Math.floor((at / rows.length) * RULER_MARKS);
    if ((classes !== "added" && classes !== "removed") || marks.has(`${classes} ${slot}`)) return;
    const mark = el("span", `mark-${classes}`);
    mark.style.top = `${(slot / RULER_MARKS) * 100}%`;
    marks.set(`${classes} ${slot}`, mark);
  });
  const element = el("div", "ruler", ...marks.values());
  element.style.maxHeight = `${rows.length * ROW_HEIGHT}px`;
  return element;
}

/** The first operation in view, and how many pixels lay above it. */
const places = new WeakMap<Entry, { node: number; offset: number }>();

/** Opens at the operation that the last stage was at, or what became of it. */
function keepPlace(context: Context, rows: Row[]): (view: HTMLElement) => void {
  const { entry, lookup } = context;
  const place = places.get(entry);
  const related = () => {
    const { nodes } = lookup.highlight({ node: place?.node });
    return rows.find(({ target }) => nodes.has(target?.node ?? -1));
  };
  const row = place && (rows.find(({ target }) => target?.node === place.node) ?? related());
  if (row) row.anchor = place?.offset;
  return (view) =>
    context.onDispose(() => {
      const first = Math.ceil(view.scrollTop / ROW_HEIGHT);
      const at = rows.findIndex((each, i) => i >= first && each.target?.node !== undefined);
      const node = rows[at]?.target?.node;
      if (node === undefined || !view.clientHeight) return;
      places.set(entry, { node, offset: at * ROW_HEIGHT - view.scrollTop });
    });
}

/** Also returns a function that scrolls to an edit. */
export function diffView(context: Context, changes: Changes, half: Half) {
  const rows = diffRows(context, changes, half);
  const watch = keepPlace(context, rows);
  const view = codeView(context, rows);
  watch(view);
  const pointAt = (edit: Edit) => {
    view.scrollTop = (rows.findIndex((row) => row.edit === edit) - 2) * ROW_HEIGHT;
  };
  return { element: el("div", "diff column grow", view, ruler(rows)), pointAt };
}
