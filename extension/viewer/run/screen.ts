/** The first screen: where the run's time went, what to do about it, and its steps and calls. */
import { coloured } from "../code";
import type { Context } from "../context";
import { button, el, list, note, section, table } from "../dom";
import { percent } from "../format";
import type { HotLine, Run } from "../schema";
import { findingRow } from "../views/findings";
import { callList, replayInBrief } from "./call_list";
import { changeInBrief } from "./changes";
import { breakdown, PARTS, swatch, timeOf } from "./parts";
import { catchButton } from "./rerun";
import { stepsSection } from "./steps";

function sourceLine(context: Context, line: number): HTMLElement {
  const text = el("span", "mono", ...coloured(context.lookup.lineText(line)));
  return el("span", "clip", context.lineLink(line), "  ", text);
}

function firstNan(context: Context, run: Run, showStep: (step: number) => void) {
  const { first_nan: nan, first_nan_step: step } = run;
  if (!nan) return null;
  const { calls, open } = context.host;
  const entry = nan.call === null ? undefined : calls.entry(nan.call);
  return el(
    "div",
    "first-nan",
    el("b", "", nan.message),
    nan.line !== null && sourceLine(context, nan.line),
    el(
      "div",
      "row",
      nan.can_catch && catchButton(context),
      entry && button("link", () => open(entry, "numerics"), "Show the operation"),
      step !== null && run.steps > 1 && button("link", () => showStep(step), `Show step ${step}`),
    ),
  );
}

function sampledLines(context: Context, run: Run): HTMLElement | false {
  const weight = ({ part, share }: HotLine) => share * timeOf(run.seconds, part);
  const lines = run.hot_lines.toSorted((a, b) => weight(b) - weight(a));
  const cells = ({ part, line, share }: HotLine) => [
    sourceLine(context, line),
    el("span", "nowrap", swatch(PARTS[part].colour), PARTS[part].label),
    `≈ ${percent(share)}`,
  ];
  const headings = ["Sampled lines: estimates, not timings", "Part", ">Share of the part"];
  return lines.length > 0 && el("section", "section sampled", table(headings, lines, cells, 3));
}

export function runView(context: Context): HTMLElement {
  const { run } = context.report;
  if (!run) return note("No run was recorded.");
  // The first NaN has a panel of its own.
  const findings = context.report.findings.filter((f) => f.message !== run.first_nan?.message);
  const steps = stepsSection(context, run);
  const rows = list(findings, (finding) => findingRow(context, finding), 3);
  return el(
    "div",
    "page run",
    firstNan(context, run, steps.showStep),
    changeInBrief(context),
    section("Where the time went", breakdown(PARTS, run.seconds)),
    findings.length > 0 && el("section", "section findings", rows),
    steps.element,
    callList(context),
    replayInBrief(context),
    sampledLines(context, run),
    el(
      "details",
      "note",
      el("summary", "", "How this was recorded"),
      el("div", "", run.note),
      run.estimate && el("div", "", run.estimate.note),
    ),
  );
}
