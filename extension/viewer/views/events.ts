/** Why did it recompile, break its graph or fall back? */
import { coloured } from "../code";
import type { Context } from "../context";
import { el, list, note, section } from "../dom";
import type { Report } from "../schema";
import { symbolSections } from "./symbols";

function eventRow(context: Context, event: Report["events"][number]): HTMLElement {
  const source = event.line === null ? "" : context.lookup.lineText(event.line);
  const what = event.guard
    ? [
        el("code", "", event.guard),
        " was ",
        el("code", "", event.old),
        ", now ",
        el("code", "", event.new),
      ]
    : [event.message];
  return el(
    "div",
    `finding event ${event.kind === "fault" ? "bad" : "warning"}`,
    el("div", "", el("b", "", event.kind === "break" ? "graph break" : event.kind), " ", ...what),
    event.line !== null &&
      el(
        "div",
        "clip",
        context.lineLink(event.line),
        "  ",
        el("span", "mono", ...coloured(source)),
      ),
    event.advice && note(event.advice),
  );
}

export function eventsView(context: Context): HTMLElement {
  const { events, cache_hits: hits, cache_misses: misses } = context.report;
  const symbols = symbolSections(context);
  const history = events.length
    ? list(events, (event) => eventRow(context, event))
    : "It never recompiled or fell back, and has no graph break.";
  return el(
    "div",
    "page",
    note(`Cache hits: ${hits}. Cache misses: ${misses}.`),
    ...symbols,
    symbols.length ? section("Recompiles, graph breaks and fallbacks", history) : history,
  );
}
