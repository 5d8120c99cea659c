/** A finding, and the link that follows it up. */
import { isRunView, type Context } from "../context";
import { button, el } from "../dom";
import type { Finding } from "../schema";

export function findingRow(context: Context, finding: Finding): HTMLElement {
  const { host, choices } = context;
  const { view, target, call, next_step: advice } = finding;
  const entry = call === undefined ? host.entry : host.calls.entry(call);
  const follow = () => {
    if (entry === host.entry) context.select(target);
    if (entry) host.open(entry, view);
  };
  const leadsAway = view !== choices.view || Object.keys(target).length > 0;
  const next = entry && leadsAway ? button("link", follow, advice) : el("div", "faint", advice);
  const isAboutCall = isRunView(choices.view) && !isRunView(view);
  const subject = isAboutCall && host.calls.described(call ?? context.report.call)?.name;
  const message = el(
    "div",
    "",
    subject && el("span", "tag", subject),
    subject && " ",
    finding.message,
  );
  return el("div", `finding ${finding.tone}`, message, next);
}
