/** The user's code above the trace that it became. */
import { codeView, sourceRows, traceRows, type Row } from "../code";
import type { Context } from "../context";
import { el, note } from "../dom";
import { chosenPosition } from "./stages";

export function sourceView(context: Context): HTMLElement {
  const rows = context.report.sources.flatMap((source, index): Row[] => [
    { text: `# ${source.file}: ${source.function}`, classes: "title" },
    ...sourceRows(context, index),
    { text: "" },
  ]);
  const position = chosenPosition(context);
  const [stage, content] = [context.report.stages[position], context.lookup.content(position)];
  return el(
    "div",
    "column grow",
    rows.length ? codeView(context, rows) : note("This report has no source."),
    stage && el("div", "heading", `${stage.phase}: ${stage.name}`),
    content && codeView(context, traceRows(context, content)),
  );
}
