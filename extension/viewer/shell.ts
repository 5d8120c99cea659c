/** One viewer: the header, the tabs, the current view and the inspector. */
import type { Entry, Notice } from "../kernel/entry";
import { banners } from "./banners";
import { Calls } from "./calls";
import { Context, isRunView, type Choices, type Host, type ViewName } from "./context";
import { messageOf } from "./document";
import { attrs, button, el, fill, note, tabs } from "./dom";
import { exportMenu } from "./exports";
import { clock, runName } from "./format";
import { inspector } from "./inspector";
import { Lookup } from "./lookup";
import { profileScreen } from "./profile/screen";
import { sizesNote } from "./run/call_list";
import { changesView } from "./run/changes";
import { runView } from "./run/screen";
import type { Report } from "./schema";
import { searchBox } from "./search";
import { Status } from "./status";
import { headerSwitches, transformsOf, verdictLine } from "./switches";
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
import { tuneView } from "./views/tune";

export interface Options {
  /** In a cell the viewer has a height of its own. Elsewhere it fills its element. */
  place: "cell" | "page";
  choices?: Partial<Choices>;
  openLarge?: (main: Entry, choices: Choices) => void;
  /** Runs the entry's cell again, where the front end can. */
  rerun?: (main: Entry) => void;
}

const VIEWS: Record<ViewName, [string, (context: Context) => HTMLElement]> = {
  run: ["Run", runView],
  changes: ["Changes", changesView],
  overview: ["Overview", overview],
  time: ["Time", timeView],
  source: ["Source", sourceView],
  stages: ["Stages", stagesView],
  fusion: ["Fusion", fusionView],
  executors: ["Executors", executorsView],
  transforms: ["Transforms", transformsView],
  tune: ["Tune", tuneView],
  events: ["Recompiles", eventsView],
  numerics: ["Numerics", numericsView],
  memory: ["Memory", memoryView],
  ranks: ["Ranks", ranksView],
};

const FIRST_CHOICES: Choices = {
  view: "run",
  call: null,
  step: null,
  phase: "forward",
  stage: null,
  stageAs: "code",
  half: "forward",
  flow: "forward",
  colourBy: "time",
  timeBy: "flame",
  flameBy: "layers",
  costliest: "modules",
  wideInspector: false,
};

const lookups = new WeakMap<Report, Lookup>();

export class Shell {
  private readonly calls: Calls;
  private readonly choices: Choices;
  /** The call that every view but the run's describes. */
  private call: Entry;
  private status: Status;
  private context: Context | null = null;
  private readonly stopViewingMain: () => void;
  private stopViewingCall: (() => void) | undefined;
  private hasOpened = false;

  constructor(
    private readonly root: HTMLElement,
    entries: [Entry, ...Entry[]],
    private readonly options: Options,
  ) {
    this.choices = { ...FIRST_CHOICES, ...options.choices };
    this.calls = new Calls(entries);
    this.call = this.calls.main;
    this.status = new Status(this.call);
    this.stopViewingMain = this.view(this.call);
    if (this.choices.call !== null) this.choose(this.calls.entry(this.choices.call) ?? this.call);
    this.draw();
    root.addEventListener("keydown", (event) => {
      if (event.target instanceof HTMLInputElement) return;
      if (event.key === "Escape") this.shown.select({});
      if (event.key !== "/") return;
      event.preventDefault();
      root.querySelector("input")?.focus();
    });
  }

  dispose(): void {
    this.stopViewingMain();
    this.stopViewingCall?.();
    this.context?.dispose();
  }

  private get shown(): Entry {
    return isRunView(this.choices.view) ? this.calls.main : this.call;
  }

  private view(entry: Entry): () => void {
    return entry.view((notice: Notice) => {
      const host = this.context?.host;
      if (entry !== this.shown) return;
      if (notice === "report") this.redrawInPlace();
      else if (notice === "status") this.status.update();
      else if (host) host.highlight = host.lookup.highlight(entry.selection);
    });
  }

  private choose(entry: Entry): void {
    if (entry === this.call) return;
    this.stopViewingCall?.();
    this.stopViewingCall = entry === this.calls.main ? undefined : this.view(entry);
    [this.call, this.choices.call] = [entry, entry.summary.call ?? null];
    entry.measureIfDue();
  }

  private readonly open = (entry: Entry, view: ViewName): void => {
    if (!isRunView(view)) this.choose(entry);
    this.choices.view = view;
    this.draw();
  };

  private views(): ViewName[] {
    const { run, since_previous: changes, calls } = this.calls.main.report ?? {};
    const isOffered = (view: ViewName) => {
      if (view === "run") return run;
      if (view === "changes") return changes;
      if (view === "ranks") return this.call.report?.communication?.ranks.length;
      const isEmpty = run && calls?.length === 0;
      return !isEmpty || ["events", "executors", this.choices.view].includes(view);
    };
    return (Object.keys(VIEWS) as ViewName[]).filter(isOffered);
  }

  private settleView(main: Report): void {
    if (main.profile) return;
    const { choices } = this;
    const hasRanks = (main.communication?.ranks.length ?? 0) > 1;
    if (hasRanks && !this.hasOpened && !this.options.choices?.view) choices.view = "ranks";
    this.hasOpened = true;
    if (!this.views().includes(choices.view)) choices.view = "overview";
  }

  private redrawInPlace(): void {
    const top = this.root.querySelector(".tl-main")?.scrollTop;
    this.draw();
    this.root.querySelector(".tl-main")?.scrollTo({ top });
  }

  private draw(): void {
    const { root } = this;
    const focus = root.querySelector<HTMLElement>(":focus");
    this.context?.dispose();
    this.context = null;
    if (this.calls.main.report) this.settleView(this.calls.main.report);
    const entry = this.shown;
    this.status = new Status(entry);
    root.classList.toggle("tl-on-run", isRunView(this.choices.view));
    try {
      fill(root, ...(entry.report ? this.parts(entry, entry.report) : this.placeholder(entry)));
    } catch (error) {
      fill(root, el("div", "banner error", `This report cannot be shown: ${messageOf(error)}`));
    }
    if (!focus) return;
    const controls = [...root.querySelectorAll<HTMLElement>("[data-focus]")];
    const successor = controls.find(({ dataset }) => dataset.focus === focus.dataset.focus);
    (successor ?? root).focus({ preventScroll: true });
  }

  private placeholder(entry: Entry): (HTMLElement | false)[] {
    const isOther = entry !== this.calls.main;
    return [
      el("div", "header", this.title(), this.status.progress),
      isOther && this.callBar(),
      this.status.notices,
      verdictLine(entry.summary.verdict, () => undefined),
      isOther && !entry.send && el("div", "banner", note("This call's report was not saved.")),
    ];
  }

  private parts(entry: Entry, report: Report): (HTMLElement | false | null)[] {
    const { choices, calls, open } = this;
    const lookup = lookups.get(report) ?? new Lookup(report);
    lookups.set(report, lookup);
    const chosen = [entry.selection.node, entry.selection.other?.node];
    if (chosen.some((id) => id !== undefined && !lookup.nodes.has(id))) entry.selection = {};
    const onRun = isRunView(choices.view);
    const turnTo = (view: ViewName) => {
      if (isRunView(view) !== onRun) return open(this.call, view);
      choices.view = view;
      drawView();
    };
    const show = (view: ViewName) => open(entry, view);
    const { rerun } = this.options;
    const highlight = lookup.highlight(entry.selection);
    const host: Host = { entry, calls, lookup, choices, highlight, show, open, rerun };
    const context = (this.context = new Context(host));

    if (report.profile) {
      const screen = profileScreen(context, report.profile, this.tools(context));
      return [screen, entry.error !== "" && this.status.notices];
    }
    const [main, side] = [el("div", "main"), el("div", "side")];
    context.onSelection(context.slot(side, inspector));
    const drawView = context.slot(main, (inner) => VIEWS[choices.view][1](inner));
    const facts = onRun ? (report.run?.verdict ?? []) : report.verdict;
    return [
      this.header(context),
      tabs("tabs", this.labels(), choices.view, turnTo),
      !onRun && this.callBar(),
      verdictLine(facts, (fact) => show(fact.view)),
      this.status.notices,
      ...banners(context),
      el("div", "body", main, side),
      report.abridged !== undefined && el("div", "banner", note(report.abridged)),
    ];
  }

  private labels(): [ViewName, string][] {
    const events = this.call.report?.events.length;
    return this.views().map((name) => [
      name,
      VIEWS[name][0] + (name === "events" && events ? ` (${events})` : ""),
    ]);
  }

  private title(): HTMLElement {
    const { report, summary } = this.calls.main;
    if (!report?.run) return this.chooser();
    const name = el("b", "name", runName(summary));
    return el("span", "nowrap", name, el("span", "faint started", clock(report.run.started)));
  }

  private chooser(): HTMLElement {
    const { entries } = this.calls;
    const nameOf = ({ summary }: Entry) => this.calls.described(summary.call)?.name ?? summary.name;
    if (entries.length === 1) return el("b", "name clip", nameOf(this.call));
    const options = entries.map(
      (each) => new Option(nameOf(each), undefined, false, each === this.call),
    );
    const chooser = el("select", "name input", ...options);
    chooser.addEventListener("change", () =>
      this.open(entries[chooser.selectedIndex] ?? this.call, this.choices.view),
    );
    return attrs(chooser, { "aria-label": "Function call", "data-focus": "call" });
  }

  /** Says which call, at which sizes, the figures below it describe. */
  private callBar(): HTMLElement | false {
    const hasRun = Boolean(this.calls.main.report?.run);
    const { report, summary } = this.call;
    const described =
      report?.calls?.find(({ id }) => id === report.call) ?? this.calls.described(summary.call);
    if (!hasRun && !described) return false;
    const back = button("link nowrap", () => this.open(this.call, "run"), "← Run");
    return el(
      "div",
      "call-bar",
      hasRun && attrs(back, { "aria-label": "Back to the run" }),
      hasRun && this.chooser(),
      described && sizesNote(described),
    );
  }

  private tools(context: Context): (HTMLElement | undefined)[] {
    const { choices, calls } = this;
    const { openLarge } = this.options;
    const large =
      openLarge && button("button", () => openLarge(calls.main, choices), "Open in a tab");
    return [large, exportMenu(context)];
  }

  private header(context: Context): HTMLElement {
    const { choices } = this;
    const { report, host } = context;
    const search = searchBox(context, "Search", false, (target) => {
      context.select(target);
      if (isRunView(choices.view)) host.show("overview");
    });
    return el(
      "div",
      "header",
      this.title(),
      el("div", "row switches", ...headerSwitches(context, report.executors, transformsOf(report))),
      el("div", "grow", this.status.progress),
      el("div", "tools", search, ...this.tools(context)),
    );
  }
}
