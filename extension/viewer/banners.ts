/** What the user must know about the figures, whichever view shows them. */
import { isRunView, type Context } from "./context";
import { button, el } from "./dom";
import { count } from "./format";
import { rerunButton } from "./run/rerun";

function outcome({ report: { run } }: Context): HTMLElement | null {
  if (!run || run.outcome === "finished") return null;
  const what = run.outcome === "raised" ? `raised ${run.error}` : "was stopped";
  const text = el("b", "", `This run ${what} after ${count(run.steps, "step")}.`);
  return el("div", `banner outcome ${run.outcome}`, text, "The figures cover it up to there.");
}

function switchedSince(context: Context): HTMLElement | null {
  if (!context.report.run?.switched_since) return null;
  const text =
    "This run was recorded before you switched. Run the cell again to record the effect.";
  return el("div", "banner switched", text, rerunButton(context, "Run it again"));
}

/** What the last toggle changed in the replayed call. */
function lastToggle({ report, choices, host }: Context): HTMLElement | null {
  const { comparison } = report;
  if (!comparison) return null;
  const changes = comparison.changes.map(({ label, difference, tone }) =>
    el(
      "span",
      "nowrap",
      el("span", "faint", `${label}: `),
      el("span", `toned ${tone}`, difference),
    ),
  );
  const name = host.calls.described(report.call)?.name ?? report.name;
  return el(
    "div",
    "banner compared",
    el("b", "", `You ${comparison.action}`),
    isRunView(choices.view) && `In a replay of ${name}`,
    ...changes,
    button("link", () => host.show("executors"), "Compare"),
  );
}

function measuringOnRequest(context: Context): HTMLElement | null {
  const { measuring } = context.report;
  if (measuring?.state !== "on request") return null;
  const measure = context.action("Measure anyway", { action: "measure" });
  return el("div", "banner on-request", el("b", "", "Not measured."), measuring.reason, measure);
}

export function banners(context: Context): (HTMLElement | null)[] {
  const ofRun = isRunView(context.choices.view) ? [outcome, switchedSince] : [];
  return [...ofRun, lastToggle, measuringOnRequest].map((banner) => banner(context));
}
