/** Did my edit help? */
import type { Context } from "../context";
import { button, el, list, note, section, table } from "../dom";
import type { Change, ChangeGroup, RunComparison } from "../schema";

export function changesTable(headings: [string, string], changes: Change[]): HTMLElement {
  const cells = (change: Change) => [
    change.label,
    change.before,
    change.after,
    el("span", `difference toned ${change.tone}`, change.difference),
  ];
  return table(["", ...headings, "Difference"], changes, cells, 10);
}

function figures({ label, before, after }: Change): HTMLElement {
  return el("span", "figures", el("span", "faint", `${label}: `), `${before} → ${after}`);
}

/** One line for the first screen. */
export function changeInBrief({ report, host }: Context): HTMLElement | null {
  const headline = report.since_previous?.headline;
  if (!headline) return null;
  return el(
    "div",
    `since-previous ${headline.tone}`,
    el(
      "div",
      "row",
      el("span", "", "Since the run before: ", el("b", "toned", headline.difference)),
      figures(headline),
    ),
    button("link nowrap", () => host.show("changes"), "Details"),
  );
}

function group({ title, note: text, changes }: ChangeGroup): HTMLElement {
  const rows = changes.length > 0 && changesTable(["Before", "After"], changes);
  return section(title, rows, text && note(text));
}

function kernels(title: string, classes: string, names: string[]): HTMLElement | false {
  const rows = list(names, (name) => el("div", `mono kernel-change ${classes}`, name), 8);
  return names.length > 0 && section(`${title} (${names.length})`, rows);
}

export function comparisonPage(comparison: RunComparison): HTMLElement {
  const { before, after, headline, noise, groups } = comparison;
  const lists = [
    kernels("Kernels lost", "lost", comparison.kernels_lost),
    kernels("Kernels gained", "gained", comparison.kernels_gained),
  ];
  return el(
    "div",
    "page changes",
    el(
      "div",
      "headline",
      el("div", "faint", `${before} → ${after}`),
      el("div", `headline-value toned ${headline.tone}`, headline.difference),
      figures(headline),
      noise && note(noise),
    ),
    ...groups.map(group),
    lists.some(Boolean) && el("div", "pair", ...lists),
  );
}

export function changesView({ report }: Context): HTMLElement {
  const comparison = report.since_previous;
  return comparison ? comparisonPage(comparison) : note("There is no earlier run to compare with.");
}
