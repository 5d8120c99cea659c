/** One viewer: the header, the tabs, the current view and the inspector. */
import type { Run } from "../kernel/run";
import { Context, type Choices, type Host, type ViewName } from "./context";
import { messageOf } from "./document";
import { attrs, button, el, fill, note, tabs } from "./dom";
import { exportMenu } from "./exports";
import { inspector } from "./inspector";
import { Lookup } from "./lookup";
import type { Report } from "./schema";
import { searchBox } from "./search";
import { Status } from "./status";
import { transformsOf, usableSwitches, verdictLine } from "./switches";
import { eventsView } from "./views/events";
import { executorsView } from "./views/executors";
import { transformsView } from "./views/extensions";
import { fusionView } from "./views/fusion";
import { memoryView } from "./views/memory";
import { numericsView } from "./views/numerics";
import { overview } from "./views/overview";
import { ranksView } from "./views/ranks";
import { sourceView } from "./views/source";
import { stagesView } from "./views/stages";
import { timeView } from "./views/time";

export interface Options {
  /** In a cell the viewer has a height of its own. Elsewhere it fills its element. */
  place: "cell" | "page";
  choices?: Partial<Choices>;
  openLarge?: (run: Run, choices: Choices) => void;
}

const VIEWS: Record<ViewName, [string, (context: Context) => HTMLElement]> = {
  overview: ["Overview", overview],
  time: ["Time", timeView],
  source: ["Source", sourceView],
  stages: ["Stages", stagesView],
  fusion: ["Fusion", fusionView],
  executors: ["Executors", executorsView],
  transforms: ["Transforms", transformsView],
  events: ["Recompiles", eventsView],
  numerics: ["Numerics", numericsView],
  memory: ["Memory", memoryView],
  ranks: ["Ranks", ranksView],
};

const FIRST_CHOICES: Choices = {
  view: "overview",
  phase: "forward",
  stage: null,
  stageAs: "code",
  timeBy: "kernel",
  costliest: "modules",
  wideInspector: false,
};

const lookups = new WeakMap<Report, Lookup>();

/** What the last toggle changed, wherever the user is looking. */
function comparisonBanner({ report: { comparison }, host }: Context): HTMLElement | null {
  if (!comparison) return null;
  const changes = comparison.changes.map(({ label, difference, tone }) =>
    el(
      "span",
      "nowrap",
      el("span", "faint", `${label}: `),
      el("span", `toned ${tone}`, difference),
    ),
  );
  const compare = button("link", () => host.show("executors"), "Compare");
  return el("div", "banner compared", el("b", "", `You ${comparison.action}`), ...changes, compare);
}

export class Shell {
  private run: Run;
  private readonly choices: Choices;
  private status: Status;
  private context: Context | null = null;
  private stopViewing: () => void;
  private hasOpened = false;

  constructor(
    private readonly root: HTMLElement,
    private readonly runs: [Run, ...Run[]],
    private readonly options: Options,
  ) {
    this.choices = { ...FIRST_CHOICES, ...options.choices };
    [this.run] = runs;
    this.status = new Status(this.run);
    this.stopViewing = this.view();
    root.addEventListener("keydown", (event) => {
      if (event.target instanceof HTMLInputElement) return;
      if (event.key === "Escape") this.run.select({});
      if (event.key !== "/") return;
      event.preventDefault();
      root.querySelector("input")?.focus();
    });
  }

  dispose(): void {
    this.stopViewing();
    this.context?.dispose();
  }

  private view(): () => void {
    const stop = this.run.view((change) => {
      const host = this.context?.host;
      if (change === "report") this.draw();
      else if (change === "status") this.status.update();
      else if (host) host.highlight = host.lookup.highlight(this.run.selection);
    });
    this.draw();
    return stop;
  }

  private title(): HTMLElement {
    if (this.runs.length === 1) return el("b", "name clip", this.run.summary.name);
    const options = this.runs.map(
      (run) => new Option(run.summary.name, "", false, run === this.run),
    );
    const chooser = attrs(el("select", "name input", ...options), { "aria-label": "Function" });
    chooser.addEventListener("change", () => {
      this.dispose();
      this.run = this.runs[chooser.selectedIndex] ?? this.run;
      this.stopViewing = this.view();
      // A detail beside "not measured" says why it cannot be.
      const time = this.run.summary.verdict.find(({ view }) => view === "time");
      const isDue = !time || (time.value === "not measured" && !time.detail);
      if (isDue) this.run.command({ action: "measure" });
    });
    return chooser;
  }

  private draw(): void {
    const { run, root } = this;
    const focusedSwitch = root.querySelector(".tl-header .tl-switch:focus")?.textContent;
    this.context?.dispose();
    this.status = new Status(run);
    try {
      if (run.report) fill(root, ...this.parts(run.report));
      else
        fill(
          root,
          el("div", "header", this.title(), this.status.progress),
          this.status.notices,
          verdictLine(run.summary.verdict, () => undefined),
        );
    } catch (error) {
      fill(root, el("div", "banner error", `This report cannot be shown: ${messageOf(error)}`));
    }
    const switches = root.querySelectorAll<HTMLElement>(".tl-header .tl-switch");
    [...switches]
      .find((control) => control.textContent === focusedSwitch)
      ?.focus({ preventScroll: true });
  }

  private parts(report: Report): (HTMLElement | null)[] {
    const { run, choices } = this;
    const lookup = lookups.get(report) ?? new Lookup(report);
    lookups.set(report, lookup);
    const { node, other } = run.selection;
    if ([node, other].some((id) => id !== undefined && !lookup.nodes.has(id))) run.selection = {};
    const ranks = report.communication?.ranks.length ?? 0;
    if (ranks > 1 && !this.hasOpened && !this.options.choices?.view) choices.view = "ranks";
    if (ranks === 0 && choices.view === "ranks") choices.view = "overview";
    this.hasOpened = true;
    const views = (Object.keys(VIEWS) as ViewName[]).filter((name) => name !== "ranks" || ranks);
    const show = (view: ViewName) => {
      choices.view = view;
      drawTabs();
      drawView();
    };
    const host: Host = { run, lookup, choices, highlight: lookup.highlight(run.selection), show };
    const context = (this.context = new Context(host));

    const [tabBar, main, side] = [el("div", "tab-bar"), el("div", "main"), el("div", "side")];
    const drawTabs = context.slot(tabBar, () => {
      const labels = views.map((name): [ViewName, string] => {
        const events =
          name === "events" && report.events.length ? ` (${report.events.length})` : "";
        return [name, VIEWS[name][0] + events];
      });
      return tabs("tabs", labels, choices.view, (view) => {
        choices.view = view;
        drawView();
      });
    });
    context.onSelection(context.slot(side, inspector));
    const drawView = context.slot(main, (inner) => VIEWS[choices.view][1](inner));
    return [
      this.header(context),
      verdictLine(report.verdict, (fact) => show(fact.view)),
      this.status.notices,
      comparisonBanner(context),
      tabBar,
      el("div", "body", main, side),
      report.abridged === undefined ? null : el("div", "banner", note(report.abridged)),
    ];
  }

  private header(context: Context): HTMLElement {
    const { run, choices, options } = this;
    const { report } = context;
    const switches = usableSwitches(run, report.executors, transformsOf(report)).map((s) =>
      context.needsKernel(s),
    );
    const { openLarge } = options;
    const large = openLarge && button("button", () => openLarge(run, choices), "Open in a tab");
    return el(
      "div",
      "header",
      this.title(),
      el("div", "row", ...switches),
      el("div", "grow", this.status.progress),
      searchBox(context, "Search", false, (target) => context.select(target)),
      exportMenu(context),
      large,
    );
  }
}
