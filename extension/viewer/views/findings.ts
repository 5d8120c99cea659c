/** A finding, the link that follows it up, and the buttons that try what it suggests. */
import { isRunView, type Context } from "../context";
import { attrs, button, el, note } from "../dom";
import type { Change, Finding, Remedy } from "../schema";
import { tuneButton } from "./tune";

function tuning(context: Context): HTMLElement {
  const outcome = context.report.tuning?.in_use && context.report.tuning.message;
  const details = button("link", () => context.host.show("tune"), "Details");
  return el("div", "remedy", tuneButton(context), outcome && note(outcome, " ", details));
}

function changeRow({ label, before, after, difference, tone }: Change): HTMLElement {
  const figures = el("span", "faint", `${before} → ${after}`);
  return el("div", "", `${label}: `, el("span", `toned ${tone}`, difference), ", ", figures);
}

/** Trying changes nothing. Only then is there a button that does. */
function switching(context: Context, { kind, name, on, changes }: Remedy): HTMLElement {
  if (kind === "tune") return tuning(context);
  const state = `${name} ${on ? "on" : "off"}`;
  const attempt = context.action(changes ? "Try again" : `Try ${state}`, {
    action: "try_switch",
    kind,
    name,
    on,
  });
  attrs(attempt, { "data-focus": `try ${state}` });
  const apply = changes && context.action(`Switch ${state}`, { action: "switch", kind, name, on });
  const element = el(
    "div",
    "remedy",
    changes && el("b", "", `With ${state}`),
    ...(changes ?? []).map(changeRow),
    el("div", "row", apply, attempt, changes && note("Nothing has been switched yet.")),
  );
  return attrs(element, { role: "group", "aria-label": state });
}

export function findingRow(context: Context, finding: Finding): HTMLElement {
  const { host, choices, report } = context;
  const { view, target, call, next_step: advice, remedies = [] } = finding;
  const entry = call === undefined ? host.entry : host.calls.entry(call);
  const follow = () => {
    if (entry === host.entry) context.select(target);
    if (entry) host.open(entry, view);
  };
  const leadsAway = view !== choices.view || Object.keys(target).length > 0;
  const next = entry && leadsAway ? button("link", follow, advice) : el("div", "faint", advice);
  const isAboutCall = isRunView(choices.view) && !isRunView(view);
  const subject = isAboutCall && host.calls.described(call ?? report.call)?.name;
  const message = el(
    "div",
    "",
    subject && el("span", "tag", subject),
    subject && " ",
    finding.message,
  );
  // A file has no kernel, so it shows only what was tried before it was saved.
  const canTry = !host.entry.fromFile && report.replay_bytes !== null;
  const offered = remedies.filter(({ changes }) => canTry || changes);
  const buttons = offered.map((remedy) => switching(context, remedy));
  return el("div", `finding ${finding.tone}`, message, next, ...buttons);
}
