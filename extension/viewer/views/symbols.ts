/** Which sizes may change without a new compilation, and which line pinned the others? */
import { coloured } from "../code";
import type { Context } from "../context";
import { el, note, section, table } from "../dom";
import type { Constraint } from "../schema";

const ROWS = 8;

function constraintCells(context: Context, { text, line, pins }: Constraint) {
  return [
    el("span", "mono nowrap", text),
    pins && el("b", "toned warning", "pin"),
    context.lineLink(line),
    line !== null && el("span", "mono clip", ...coloured(context.lookup.lineText(line))),
  ];
}

export function symbolSections(context: Context): HTMLElement[] {
  const { symbols = [], constraints = [] } = context.report;
  if (symbols.length === 0) return [];
  const symbolCells = (symbol: (typeof symbols)[number]) => [
    el("span", "mono", symbol.name, symbol.equals !== undefined && ` = ${symbol.equals}`),
    el("span", symbol.from_data ? "" : "mono", symbol.source),
    String(symbol.value),
  ];
  const names = table(["Symbol", "Comes from", ">Replayed at"], symbols, symbolCells, ROWS);
  const measured = symbols.some((symbol) => symbol.from_data)
    ? "Times and bytes are for these values. One that comes from data is given as it was captured."
    : "Times and bytes are for these values.";
  const cells = (constraint: Constraint) => constraintCells(context, constraint);
  const rows = table(["Holds while", "", "Because of", ""], constraints, cells, ROWS);
  const pinned = constraints.some(({ pins }) => pins) && " A pin allows only one value.";
  return [
    section("Symbols", names, note(measured)),
    constraints.length > 0 &&
      section("Constraints", rows, note("A call that breaks one is compiled anew.", pinned)),
  ].filter((part) => part !== false);
}

/** For the first screen. */
export function symbolsInBrief({ report: { symbols = [] } }: Context): string {
  const free = symbols.filter(({ equals }) => equals === undefined);
  return (free.length ? free : symbols).map(({ name, value }) => `${name} = ${value}`).join(", ");
}
