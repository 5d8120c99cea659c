/** A profile from `torch.profiler` has no compiled call, so it has a header and tabs of its own. */
import type { Context } from "../context";
import { attrs, el, note, tabs, type Child } from "../dom";
import { count, sum } from "../format";
import type { Profile } from "../schema";
import { verdictLine } from "../switches";
import { communicationTab } from "./communication";
import { groupsTab } from "./groups";
import { rankName, type ProfileChoices, type Scope, type Tab } from "./scope";
import { summaryTab } from "./summary";
import { timelineTab } from "./timeline";

const TABS: Record<Tab, (scope: Scope) => HTMLElement> = {
  run: summaryTab,
  timeline: timelineTab,
  time: groupsTab,
  ranks: communicationTab,
};

function tabOf(view: string): Tab {
  return view === "time" || view === "ranks" ? view : "run";
}

function firstChoices({ ranks, straggler }: Profile, view: string): ProfileChoices {
  const late = ranks.findIndex(({ rank }) => rank === straggler);
  return {
    tab: tabOf(view),
    rank: Math.max(late, 0),
    step: null,
    by: "operator",
    range: null,
    selected: null,
    filter: null,
    unfolded: [],
    arrows: true,
  };
}

function labels({ profile, rank }: Scope): [Tab, string][] {
  const all: [Tab, string][] = [
    ["run", "Run"],
    ["timeline", "Timeline"],
    ["time", rank.totals.kernels ? "Kernels" : "Operators"],
    ["ranks", "Communication"],
  ];
  return rank.communication || profile.ranks.length > 1 ? all : all.slice(0, -1);
}

function header({ profile, rank, choose }: Scope, tools: Child[]): HTMLElement {
  const { ranks, world_size: size, straggler } = profile;
  const options = ranks.map((each) => {
    const text = rankName(each) + (each.rank === straggler ? ", the straggler" : "");
    return new Option(text, undefined, false, each === rank);
  });
  const chooser = attrs(el("select", "input", ...options), {
    "aria-label": "Rank",
    "data-focus": "rank",
  });
  chooser.addEventListener("change", () => choose({ rank: chooser.selectedIndex, step: null }));
  const world =
    size &&
    (ranks.length > 1 ? `${ranks.length} of ${size} ranks` : `rank ${rank.rank} of ${size}`);
  const events = sum(ranks.map(({ totals }) => totals.events));
  const about = ["torch.profiler", world, count(events, "event")];
  return el(
    "div",
    "header",
    attrs(el("b", "name clip", rank.file), { title: rank.file }),
    ranks.length > 1 && chooser,
    el("span", "grow faint clip", about.filter(Boolean).join(" · ")),
    el("div", "tools", ...tools),
  );
}

export function profileScreen(outer: Context, profile: Profile, tools: Child[]): HTMLElement {
  // A copy, since a tab that is opened from a cell starts with that cell's choices.
  const choices =
    structuredClone(outer.choices.profile) ?? firstChoices(profile, outer.choices.view);
  outer.choices.profile = choices;
  const container = el("div", "profile");
  const choose = (changes: Partial<ProfileChoices>) => {
    const focus = container.querySelector<HTMLElement>(":focus")?.dataset.focus;
    Object.assign(choices, changes);
    redraw();
    const successor = focus ? `[data-focus="${focus}"]` : ".tl-lanes-canvas";
    container.querySelector<HTMLElement>(successor)?.focus({ preventScroll: true });
  };
  const redraw = outer.slot(container, (context) => {
    const rank = profile.ranks[choices.rank] ?? profile.ranks[0];
    if (!rank) return note("The profile has no rank.");
    const scope: Scope = { context, profile, rank, choices, choose };
    const offered = labels(scope);
    const tab = offered.some(([name]) => name === choices.tab) ? choices.tab : "run";
    const { abridged } = context.report;
    return el(
      "div",
      `profile on-${tab}-tab`,
      header(scope, tools),
      tabs("tabs", offered, tab, (next) => choose({ tab: next })),
      tab !== "timeline" &&
        verdictLine(rank.run.verdict, ({ view }) => choose({ tab: tabOf(view) })),
      el("div", "main", TABS[tab](scope)),
      abridged !== undefined && el("div", "banner", note(abridged)),
    );
  });
  return container;
}
