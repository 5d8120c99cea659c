/** Where is the first NaN or drift from eager? */
import type { Context } from "../context";
import { button, el, note, section, table } from "../dom";
import type { Diagnosis, Difference } from "../schema";
import { chooseStage } from "./stages";

function diagnosis(context: Context, found: Diagnosis): HTMLElement {
  const { lookup, report } = context;
  const { node, line, module } = found.target;
  const position = found.stage ?? -1;
  const showStage = () => {
    chooseStage(context, position);
    context.select(found.target);
    context.host.show("stages");
  };
  const stage = report.stages[position];
  const facts = Object.entries({
    Step: found.step !== undefined && String(found.step),
    Operation: node !== undefined && context.nodeLink(node),
    Line: context.lineLink(line),
    Module: module !== undefined && context.pick("link", { module }, lookup.moduleName(module)),
    Pass: found.phase,
    Stage: stage && button("link", showStage, stage.name),
    Executor: found.executor,
  }).flatMap(([label, value]) =>
    value ? [el("span", "faint", label), el("span", "", value)] : [],
  );
  const tone = found.problem !== "none" ? "bad" : node === undefined ? "good" : "neutral";
  return el(
    "div",
    `finding diagnosis ${tone}`,
    el("div", "", found.message),
    el("div", "facts", ...facts),
  );
}

function errorText(error: number | null, { near_tie: isTie }: Difference): string {
  if (isTie && error === null) return ""; // Indexes have no error to measure.
  return error === null ? "not finite" : error === 0 ? "0" : error.toExponential(1);
}

function outcome({ matches, finite, near_tie: isTie }: Difference): HTMLElement {
  if (!matches) return el("b", "toned bad", "differs");
  if (isTie) return el("b", "nowrap", "near tie");
  return finite ? el("span", "toned good", "matches") : el("b", "toned warning", "as in eager");
}

export function numericsView(context: Context): HTMLElement {
  const { report } = context;
  const find = context.action(
    "Find the first NaN or drift",
    { action: "diagnose" },
    "button primary",
  );
  const results = report.numerics?.toSorted(
    (a, b) => Number(a.matches) - Number(b.matches) || Number(!a.note) - Number(!b.note),
  );
  const rows =
    results &&
    table(["Result", "", ">Absolute error", ">Relative error"], results, (result) => [
      el("div", "", el("span", "mono", result.name), result.note !== "" && note(result.note)),
      outcome(result),
      errorText(result.absolute, result),
      errorText(result.relative, result),
    ]);
  return el(
    "div",
    "page",
    report.replay_bytes !== null &&
      el("div", "row", find, note("Replays every stage, operation by operation.")),
    report.diagnosis && diagnosis(context, report.diagnosis),
    section("Against eager", rows ?? context.unmeasured("The match", "numerics")),
  );
}
