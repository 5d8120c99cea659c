/** What every view is given: the report, the one selection, and the kernel's actions. */
import type { Command, Entry } from "../kernel/entry";
import type { Calls } from "./calls";
import { attrs, button, el, note, type Child } from "./dom";
import type { Half } from "./graph/changes";
import type { ColourBy } from "./graph/palette";
import type { Grouping } from "./flame/frames";
import { isLit, type Highlight, type Lookup } from "./lookup";
import type { ProfileChoices } from "./profile/scope";
import type { Fact, FlowPhase, Phase, Report, Target } from "./schema";

export type ViewName = Fact["view"] | "overview" | "source";

/** The other views describe a replay of one call. */
export function isRunView(view: ViewName): boolean {
  return view === "run" || view === "changes";
}

/** What the user has chosen to look at. It outlives a report, and goes into an exported page. */
export interface Choices {
  view: ViewName;
  /** By id. Null is the main one. */
  call: number | null;
  /** A position in the run's timeline. */
  step: number | null;
  phase: Phase;
  /** The stage by phase and name, since a toggle moves it. Null follows the last one. */
  stage: string | null;
  stageAs: "code" | "graph" | "edits";
  half: Half;
  /** The direction that the graphs of Overview and Fusion show. */
  flow: FlowPhase;
  colourBy: ColourBy;
  flameBy: Grouping;
  timeBy: "flame" | "kernel" | "module" | "line" | "timeline" | "roofline";
  costliest: "modules" | "lines";
  wideInspector: boolean;
  /** Set once a profile has been shown. */
  profile?: ProfileChoices;
}

export interface Host {
  entry: Entry;
  calls: Calls;
  lookup: Lookup;
  choices: Choices;
  highlight: Highlight;
  show: (view: ViewName) => void;
  open: (entry: Entry, view: ViewName) => void;
  rerun: ((main: Entry) => void) | undefined;
}

/** The life of one drawn part. Redrawing a part disposes of its context and of those inside. */
export class Context {
  private readonly cleanups: (() => void)[] = [];

  constructor(readonly host: Host) {}

  get report(): Report {
    return this.host.lookup.report;
  }

  get lookup(): Lookup {
    return this.host.lookup;
  }

  get choices(): Choices {
    return this.host.choices;
  }

  onDispose(cleanup: () => void): void {
    this.cleanups.push(cleanup);
  }

  dispose(): void {
    for (const cleanup of this.cleanups.splice(0)) cleanup();
  }

  onSelection(listener: () => void): void {
    this.onDispose(this.host.entry.listen((notice) => notice === "selection" && listener()));
  }

  /** Calls `listener` now, and whenever the kernel's side of the entry changes. */
  onStatus(listener: () => void): void {
    listener();
    this.onDispose(this.host.entry.listen((notice) => notice === "status" && listener()));
  }

  get entry(): Entry {
    return this.host.entry;
  }

  /** Draws into `container` now, and again on each call of the result. */
  slot(container: HTMLElement, draw: (context: Context) => HTMLElement): () => void {
    const inner = new Context(this.host);
    this.onDispose(() => inner.dispose());
    const redraw = () => {
      inner.dispose();
      container.replaceChildren(draw(inner));
    };
    redraw();
    return redraw;
  }

  /** With Shift held, a second node or module joins the first. */
  select(target: Target, event?: { shiftKey: boolean }): void {
    const { node, module } = this.entry.selection;
    const isPair = (node ?? module) !== undefined && (target.node ?? target.module) !== undefined;
    this.entry.select(event?.shiftKey && isPair ? { node, module, other: target } : target);
  }

  isLit(target: Target): boolean {
    return isLit(target, this.host.highlight);
  }

  /** A button that selects `target`, and lights up when the selection touches it. */
  pick(classes: string, target: Target, ...children: Child[]): HTMLElement {
    const element = button(classes, (event) => this.select(target, event), ...children);
    const light = () => element.classList.toggle("tl-lit", this.isLit(target));
    light();
    this.onSelection(light);
    return element;
  }

  nodeLink(node: number): HTMLElement {
    const link = this.pick("link mono", { node }, this.lookup.nodeName(node));
    return attrs(link, { title: this.lookup.place(node) });
  }

  lineLink(line: number | null | undefined): HTMLElement | null {
    if (line === null || line === undefined) return null;
    const link = this.pick("link", { line }, this.lookup.lineName(line));
    return attrs(link, { title: this.lookup.lineText(line) });
  }

  /** Keeps `control` disabled while no kernel can work on the call. */
  needsKernel<Control extends HTMLButtonElement>(control: Control): Control {
    const { disabled, title } = control;
    this.onStatus(() => {
      const { obstacle } = this.entry;
      control.disabled = disabled || obstacle !== null;
      control.title = obstacle ?? title;
    });
    return control;
  }

  action(label: string, command: Command, classes = "button"): HTMLButtonElement {
    return this.needsKernel(button(classes, () => this.host.entry.command(command), label));
  }

  /** Stands in for a measurement that the report lacks. */
  unmeasured(what: string, view: ViewName): HTMLElement {
    const { stages, replay_bytes: held, measuring, verdict } = this.report;
    if (stages.length === 0) return note("Nothing was compiled.");
    if (held === null) return note(`${what} cannot be measured: the replay inputs are gone.`);
    if (measuring?.state === "impossible") return note(measuring.reason);
    // A replay was made and left this out. The fact that stands for it says why.
    if (measuring?.state === "done") return note(verdict.find((f) => f.view === view)?.detail);
    const measure = measuring?.state === "due" && this.action("Measure", { action: "measure" });
    return el("div", "row", note(`${what} has not been measured yet.`), measure);
  }
}
