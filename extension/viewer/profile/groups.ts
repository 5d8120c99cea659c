/** Kernels, or on a CPU operators, added up by their owners. */
import { COLOURS } from "../charts";
import { attrs, button, el, fill, list, note, tabs } from "../dom";
import { count, percent, sum, time } from "../format";
import { swatch } from "../run/parts";
import type { Grouping, WorkGroup, WorkPart } from "../schema";
import { showSpan, type GroupedBy, type Scope } from "./scope";

const TITLES: Record<GroupedBy, string> = {
  operator: "Operator",
  kernel: "Kernel",
  module: "Module",
  line: "Line",
  annotation: "Range",
  copy: "Copies",
  host: "Host time",
};

const NOTES: Partial<Record<GroupedBy, string>> = {
  module: "A module has its own work, without its children's, and that work's backward pass.",
  line: "The innermost function outside torch. The profiler gives the line on which it starts.",
  annotation: "The innermost record_function range that was open on the launching thread.",
  host: "The host's own time in each operator and GPU call, without the ones inside it.",
};

/** Totals are exact, so that they can be checked against another tool's. */
export function microseconds(seconds: number): string {
  return `${(seconds * 1e6).toLocaleString("en", { maximumFractionDigits: 2 })} µs`;
}

function unit({ rank }: Scope, by: GroupedBy): string {
  return rank.totals.kernels > 0 && by !== "copy" && by !== "host" ? "Kernel" : "Call";
}

function figures({ count: calls, seconds }: WorkPart, whole: number): HTMLElement[] {
  return [
    el("span", "number faint", calls.toLocaleString("en")),
    el("span", "number faint", time(seconds / (calls || 1))),
    el("span", "number", time(seconds)),
    el("span", "number faint", percent(seconds / (whole || 1))),
  ];
}

/** A name on a bar, whose forward and backward parts are shares of the table. */
function bar(name: string, group: WorkGroup, whole: number): HTMLElement {
  const element = el("span", group.name ? "work-name clip" : "work-name clip faint", name);
  const share = (seconds: number) => `${(100 * seconds) / (whole || 1)}%`;
  element.style.setProperty("--forward", share(group.seconds - group.backward));
  element.style.setProperty("--all", share(group.seconds));
  return attrs(element, { title: name });
}

function groupRow(scope: Scope, by: GroupedBy, group: WorkGroup, whole: number): HTMLElement {
  const { name, longest, parts } = group;
  const inner = parts.map((part) =>
    el(
      "div",
      "work-row",
      attrs(el("span", "clip mono", part.name), { title: part.name }),
      ...figures(part, whole),
    ),
  );
  const show =
    longest !== null &&
    scope.rank.spans &&
    button("link", () => showSpan(scope, longest, { by, name }), "Show on the timeline");
  const label = name.replace("::engine::evaluate_function", "") || `No ${TITLES[by].toLowerCase()}`;
  const head = el("summary", "work-row", bar(label, group, whole), ...figures(group, whole));
  return el("details", "work", head, el("div", "work-parts", ...inner, show));
}

export function groupTable(scope: Scope, { by, groups }: Grouping, page: number, query = "") {
  const whole = sum(groups.map(({ seconds }) => seconds));
  const shown = groups.filter(({ name }) => name.toLowerCase().includes(query.toLowerCase()));
  const headings = [`${unit(scope, by)}s`, "Mean", "Time", "Share"];
  const key =
    groups.some(({ backward }) => backward > 0) &&
    el("span", "legend", el("span", "", swatch(COLOURS.backward), "backward"));
  return el(
    "div",
    "work-table",
    el(
      "div",
      "work-row note",
      el("span", "row", TITLES[by], key),
      ...headings.map((heading) => el("span", "number", heading)),
    ),
    list(shown, (group) => groupRow(scope, by, group, whole), page),
    shown.length === 0 && note("No name has that text."),
  );
}

function total(scope: Scope, { by, groups }: Grouping): string {
  const calls = count(sum(groups.map((group) => group.count)), unit(scope, by).toLowerCase());
  return `${calls} in ${microseconds(sum(groups.map(({ seconds }) => seconds)))}`;
}

export function groupsTab(scope: Scope): HTMLElement {
  const { rank, choices, choose } = scope;
  const grouping = rank.groupings.find(({ by }) => by === choices.by) ?? rank.groupings[0];
  if (!grouping) return note("The profile has no kernels or operators.");
  const labels = rank.groupings.map(({ by }): [GroupedBy, string] => [by, TITLES[by]]);
  const search = attrs(el("input", "input"), {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter",
  });
  const rows = el("div");
  const drawRows = () => fill(rows, groupTable(scope, grouping, 40, search.value));
  search.addEventListener("input", drawRows);
  drawRows();
  const lacksStacks = !rank.groupings.some(({ by }) => by === "module" || by === "line");
  return el(
    "div",
    "column",
    el(
      "div",
      "row",
      tabs("segments", labels, grouping.by, (by) => choose({ by })),
      search,
      el("span", "grow"),
      el("span", "faint work-total", total(scope, grouping)),
    ),
    note(
      NOTES[grouping.by] ?? "Click a row for its parts.",
      lacksStacks && " For modules and lines, profile with with_stack=True.",
    ),
    rows,
  );
}
