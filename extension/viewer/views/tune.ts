/** Can it be faster, and what would a transform cost? */
import type { Context } from "../context";
import { attrs, button, copyButton, el, note, section } from "../dom";
import { time } from "../format";
import type { Tuning } from "../schema";
import { tradeoffChart } from "./tradeoffs";
import { trialsTable } from "./trials";

const BUDGETS = new Map([
  [10, "10 seconds"],
  [30, "30 seconds"],
  [120, "2 minutes"],
  [600, "10 minutes"],
]);
let budget = 30;

export function tuneButton(context: Context): HTMLButtonElement {
  const tune = () => context.entry.command({ action: "tune", budget });
  const control = button("button primary", tune, context.report.tuning ? "Tune again" : "Tune");
  context.onStatus(() => {
    const { obstacle, progress } = context.entry;
    control.disabled = obstacle !== null || progress !== null;
    control.title = obstacle ?? "";
  });
  return control;
}

function budgetChooser(context: Context): HTMLElement {
  const options = [...BUDGETS].map(
    ([seconds, label]) => new Option(label, String(seconds), false, seconds === budget),
  );
  const chooser = attrs(el("select", "input", ...options), { "aria-label": "Time budget" });
  chooser.addEventListener("change", () => (budget = Number(chooser.value)));
  context.onStatus(() => (chooser.disabled = context.entry.obstacle !== null));
  return el("label", "nowrap", "for at most ", chooser);
}

function controls(context: Context): HTMLElement | false {
  const { stages, replay_bytes: held, measuring } = context.report;
  if (context.entry.fromFile) return !context.report.tuning && note("This call was not tuned.");
  if (stages.length === 0 || held === null || measuring?.state === "impossible") {
    return !context.report.tuning && context.unmeasured("A candidate", "tune");
  }
  const help =
    "Tries the executors, whole and region by region, and keeps a change only if it matches " +
    "eager and is faster beyond noise. It also measures each transform, and applies none.";
  return el(
    "div",
    "row tune-controls",
    tuneButton(context),
    budgetChooser(context),
    !context.report.tuning && el("span", "note grow", help),
  );
}

function outcome(tuning: Tuning): HTMLElement {
  const { gain, magic_line: magic, jit_arguments: given } = tuning;
  const spelled = (text: string, copied: string, what: string) =>
    el(
      "div",
      "row",
      el("code", "", text),
      attrs(
        copyButton("Copy", () => copied),
        { title: `Copy the ${what}` },
      ),
    );
  return el(
    "div",
    `finding tuned ${gain ? "good" : ""}`,
    el("b", "", tuning.message),
    note(
      gain && `From ${gain.before} to ${gain.after}, timed in turns. `,
      `Tuning took ${time(tuning.seconds)}.`,
      !tuning.in_use && " The function has been switched since.",
    ),
    el(
      "div",
      "row",
      spelled(magic, magic, "magic line"),
      spelled(`jit(…, ${given})`, given, "arguments"),
    ),
  );
}

export function tuneView(context: Context): HTMLElement {
  const { tuning, magic_line: magic } = context.report;
  if (!tuning) return el("div", "page", controls(context));
  const { trials, tradeoffs } = tuning;
  const now =
    !tuning.in_use &&
    el(
      "div",
      "row",
      note("In use now:"),
      el("code", "magic", magic),
      copyButton("Copy", () => magic),
    );
  return el(
    "div",
    "page",
    controls(context),
    outcome(tuning),
    now,
    tradeoffs.length > 1 &&
      section("Transforms: applied only if you pick one", tradeoffChart(context, tradeoffs)),
    trials.length > 0 && section("Executors, in the order tried", trialsTable(context, trials)),
  );
}
