/** A call's first screen: where its time goes, what to do next, and the graph. */
import { isRunView, type Context } from "../context";
import { attrs, button, el, section, tabs } from "../dom";
import { percent, shortenStart, sum, time } from "../format";
import { modelGraph } from "../graph/panel";
import { append } from "../lookup";
import type { Target } from "../schema";
import { findingRow } from "./findings";
import { symbolsInBrief } from "./symbols";

function costRow(context: Context, target: Target, label: string, hint: string, seconds: number) {
  const share = seconds / context.lookup.totalSeconds;
  const row = context.pick(
    "cost-row",
    target,
    el("span", "clip mono", label),
    el("span", "number", time(seconds)),
    el("span", "number faint", percent(share)),
  );
  row.style.setProperty("--share", `${share * 100}%`);
  return attrs(row, { title: hint });
}

/** The same module in every layer of a stack counts as one, and its slowest copy stands for it. */
function costliest(context: Context, by: "modules" | "lines"): HTMLElement {
  const { lookup, report } = context;
  const groups = new Map<string, { index: number; seconds: number }[]>();
  for (const { index, forward, backward } of report.timings?.[by] ?? []) {
    if (index === null) continue;
    const key =
      by === "lines" ? `${index}` : lookup.moduleName(index).replace(/(?<=^|\.)\d+(?=\.)/g, "*");
    append(groups, key, { index, seconds: forward + backward });
  }
  const rows = [...groups]
    .map(([pattern, copies]) => ({ pattern, copies, seconds: sum(copies.map((c) => c.seconds)) }))
    .sort((a, b) => b.seconds - a.seconds)
    .slice(0, 5)
    .map(({ pattern, copies, seconds }) => {
      const { index } = copies.reduce((a, b) => (b.seconds > a.seconds ? b : a));
      if (by === "lines") {
        const [text, name] = [lookup.lineText(index), lookup.lineName(index)];
        return costRow(context, { line: index }, text || name, name, seconds);
      }
      const name = lookup.moduleName(index);
      if (copies.length === 1) return costRow(context, { module: index }, name, name, seconds);
      const label = `${shortenStart(pattern, 26)} × ${copies.length}`;
      return costRow(context, { module: index }, label, `Slowest: ${name}`, seconds);
    });
  return el("div", "list", ...rows);
}

function costs(context: Context): HTMLElement {
  const { report, choices } = context;
  if (!report.timings) return section("Costliest", context.unmeasured("Time", "time"));
  if (report.modules.length < 2) return section("Costliest lines", costliest(context, "lines"));
  const body = el("div");
  const redraw = context.slot(body, (inner) => costliest(inner, choices.costliest));
  const labels: [typeof choices.costliest, string][] = [
    ["modules", "modules"],
    ["lines", "lines"],
  ];
  const chooser = tabs("segments small", labels, choices.costliest, (by) => {
    choices.costliest = by;
    redraw();
  });
  return el("section", "section", el("div", "heading row", "Costliest", chooser), body);
}

export function overview(context: Context): HTMLElement {
  const { report } = context;
  const findings = report.findings
    .filter(({ view, call = report.call }) => !isRunView(view) && call === report.call)
    .slice(0, 3)
    .map((finding) => findingRow(context, finding));
  const symbols = symbolsInBrief(context);
  const summary = el(
    "div",
    "summary",
    costs(context),
    symbols &&
      section(
        "Symbols, as replayed",
        button("link mono", () => context.host.show("events"), symbols),
      ),
    findings.length > 0 && section("Findings", ...findings),
  );
  if (report.stages.length === 0) return el("div", "page", summary);
  return el("div", "overview grow", summary, modelGraph(context));
}
