/** A profile's first screen: what to do, and where the GPU's and the host's time went. */
import { attrs, button, el, fill, note, section, table } from "../dom";
import { time } from "../format";
import { barName } from "../run/marks";
import { breakdown, PARTS, swatch, total } from "../run/parts";
import { hasMeans, timeline } from "../run/timeline";
import type { Finding, Gap } from "../schema";
import { GPU_PARTS } from "./colours";
import { groupTable } from "./groups";
import { showWindow, type Scope } from "./scope";

function findingRow(scope: Scope, { tone, message, next_step: advice, view, window }: Finding) {
  const follow =
    view === "time" || view === "ranks"
      ? button("link nowrap", () => scope.choose({ tab: view }), "Details")
      : window &&
        scope.rank.spans &&
        button("link nowrap", () => showWindow(scope, window), "Show on the timeline");
  return el(
    "div",
    `finding ${tone}`,
    el("div", "", message),
    el("div", "faint", advice, " ", follow),
  );
}

/** Of the chosen step, or else of the whole profile. */
function breakdowns(scope: Scope): HTMLElement[] {
  const { rank, choices } = scope;
  const position = choices.step ?? -1;
  const [bar, window] = [rank.run.timeline[position], rank.step_windows[position]];
  const place = bar ? `, in ${barName(bar).toLowerCase()}` : "";
  const gpus = rank.gpus.map(({ name, seconds, steps }) =>
    section(
      `${name}${place}. Hatched is idle, by cause`,
      breakdown(GPU_PARTS, steps[position] ?? seconds),
    ),
  );
  const host = section(`Host${place}`, breakdown(PARTS, bar?.seconds ?? rank.run.seconds));
  const show =
    bar &&
    window &&
    el(
      "div",
      "row",
      el("b", "", `${barName(bar)}: ${time(total(bar.seconds))}`),
      rank.spans && button("link", () => showWindow(scope, window, 0.02), "Show on the timeline"),
    );
  return [...gpus, host, ...(show ? [show] : [])];
}

function steps({ rank: { run }, choices }: Scope, changed: () => void): HTMLElement | false {
  if (run.steps < 2) return false;
  const plot = timeline(run, choices.step, (position) => {
    choices.step = position;
    plot.select(position);
    changed();
  });
  return section(
    hasMeans(run) ? "The host's mean time per step" : "The host's time per step",
    plot.element,
  );
}

function gaps(scope: Scope): HTMLElement | false {
  const { gpus, spans } = scope.rank;
  const clipped = (text: string) => attrs(el("span", "clip", text), { title: text });
  const cells = (gap: Gap) => [
    spans
      ? button("link nowrap", () => showWindow(scope, gap), time(gap.seconds))
      : time(gap.seconds),
    el("span", "nowrap", swatch(GPU_PARTS[gap.cause].colour), GPU_PARTS[gap.cause].label),
    clipped(gap.during),
    clipped(gap.before),
  ];
  const longest = gpus[0]?.gaps ?? [];
  const rows = table(["Gap", "Main cause", "The host was in", "Ended by"], longest, cells, 5);
  return (
    longest.length > 0 &&
    el("section", "section gaps", el("div", "heading", "Longest idle gaps"), rows)
  );
}

export function summaryTab(scope: Scope): HTMLElement {
  const { findings, groupings, run } = scope.rank;
  const bars = el("div", "page");
  const drawBars = () => fill(bars, ...breakdowns(scope));
  drawBars();
  const rows = findings.map((finding) => findingRow(scope, finding));
  return el(
    "div",
    "profile-summary",
    el(
      "div",
      "page",
      rows.length > 0 && el("section", "section findings", ...rows),
      groupings[0] && section("Costliest", groupTable(scope, groupings[0], 8)),
      el("details", "note", el("summary", "", "How this was recorded"), note(run.note)),
    ),
    el("div", "page", bars, steps(scope, drawBars), gaps(scope)),
  );
}
