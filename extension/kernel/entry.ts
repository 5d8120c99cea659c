/** One compiled call of one output, as all its viewers on a page see it. They share its selection. */
import { messageOf, parseReport, unpack, type Packed } from "../viewer/document";
import type {
  Change,
  Executor,
  Fact,
  Measuring,
  Report,
  RunComparison,
  Target,
  Transform,
} from "../viewer/schema";

/** `thunderlab/jupyter/comm/hub.py` writes summaries and carries out commands. */
export interface Summary {
  id: string;
  name: string;
  revision: number;
  outdated: boolean;
  cell: string | null;
  error: string;
  verdict: Fact[];
  executors: Executor[];
  transforms?: Transform[];
  // Outputs saved with report version 1 have none of the rest.
  /** Equal for the entries of one output, whose first is `main` and holds the run. */
  group?: string;
  main?: boolean;
  call?: number | null;
  started?: number | null;
  execution_count?: number | null;
  /** Its cell has run again, so it can be read and compared, but not measured or switched. */
  superseded?: boolean;
  measuring?: Measuring;
  change?: Change | null;
  /** If `verdict` is the run's: the main call against eager, once that is measured. */
  replay?: Fact[];
}

export interface Progress {
  label: string;
  fraction: number | null;
}

export interface Switch {
  kind: "executor" | "transform";
  name: string;
  on: boolean;
}

export type Command =
  | { action: "report" | "measure" | "diagnose" | "fuse_again" | "free_replay" | "cancel" }
  | { action: "catch_nan" }
  | ({ action: "switch" | "try_switch" } & Pick<Switch, keyof Switch>)
  | { action: "set_executors"; names: string[] }
  | { action: "set_up"; executors: string[]; transforms: string[] }
  | { action: "tune"; budget: number }
  | { action: "weigh"; kind: string; name: string }
  | { action: "unfuse"; node: number }
  | { action: "script"; node: number; token: string }
  | { action: "compare"; other: string; token: string };

export type Notice = "report" | "status" | "selection";

export class Entry {
  report: Report | null = null;
  selection: Target = {};
  progress: Progress | null = null;
  /** Switches that were asked for and are not yet in effect, oldest first. */
  pending: Switch[] = [];
  error = "";
  /** Set while a kernel holds the call. */
  send: ((command: Command) => void) | null = null;

  /** By token, since the kernel answers every page that it serves. */
  readonly awaited = new Map<string, (answer: never) => void>();

  private packed: Packed | null = null;
  private unpacking = Promise.resolve();
  private revision = -1;
  private readonly listeners = new Set<(notice: Notice) => void>();
  private viewers = 0;

  /** An entry that is `fromFile` never had a kernel, so it is not stale without one. */
  constructor(
    public summary: Summary,
    readonly fromFile = false,
  ) {}

  static ofReport(report: Report): Entry {
    const { name, verdict, executors, call, measuring } = report;
    const fixed = { id: "", revision: 0, outdated: false, cell: null, error: "" };
    const entry = new Entry({ ...fixed, name, verdict, executors, call, measuring }, true);
    entry.report = report;
    return entry;
  }

  listen(listener: (notice: Notice) => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  /** Like `listen`, and the report is unpacked and kept up to date meanwhile. */
  view(listener: (notice: Notice) => void): () => void {
    const stop = this.listen(listener);
    this.viewers++;
    void this.refresh();
    return () => {
      this.viewers--;
      stop();
    };
  }

  announce(notice: Notice): void {
    for (const listener of [...this.listeners]) listener(notice);
  }

  select(target: Target): void {
    this.selection = target;
    this.announce("selection");
  }

  command(command: Command): void {
    if (!this.send) return;
    this.error = "";
    this.progress ??= { label: "Waiting for the kernel", fraction: null };
    if (command.action === "switch") this.pending = [...this.pending, command];
    this.send(command);
    this.announce("status");
  }

  /** Calls `next` once the kernel has carried the command out. */
  commandThen(command: Command, next: () => void): void {
    this.command(command);
    const stop = this.listen((notice) => {
      if (notice !== "status" || this.progress) return;
      stop();
      if (this.send && !this.error) next();
    });
  }

  /** Measures a call that was just opened, unless that needs the user's consent. */
  measureIfDue(): void {
    if (this.obstacle === null && !this.progress && this.summary.measuring?.state === "due") {
      this.command({ action: "measure" });
    }
  }

  askForScript(node: number, receive: (text: string) => void): void {
    this.command({ action: "script", node, token: this.tokenFor(receive) });
  }

  askForComparison(before: Entry, receive: (comparison: RunComparison) => void): void {
    this.command({ action: "compare", other: before.summary.id, token: this.tokenFor(receive) });
  }

  private tokenFor(receive: (answer: never) => void): string {
    const token = Math.random().toString(36);
    this.awaited.set(token, receive);
    return token;
  }

  /** Whether the report is a saved one, of which the kernel has more. */
  private get isPartial(): boolean {
    const { report } = this;
    return report !== null && !report.redactions && Boolean(report.redacted ?? report.abridged);
  }

  /** Takes a report, unless a later one is known. A whole report replaces a saved one. */
  offer(packed: Packed, revision: number): void {
    const completes = typeof packed !== "string" && this.isPartial;
    if (revision < this.revision || (revision === this.revision && !completes)) return;
    [this.packed, this.revision] = [packed, revision];
    void this.refresh();
  }

  /** The latest report that has reached this page. */
  async unpacked(): Promise<Report | null> {
    const { packed, revision } = this;
    this.packed = null;
    if (packed !== null) this.unpacking = this.unpack(packed, revision);
    await this.unpacking;
    return this.report;
  }

  private async unpack(packed: Packed, revision: number): Promise<void> {
    try {
      const report = parseReport(await unpack(packed));
      if (revision !== this.revision) return;
      this.report = report;
    } catch (error) {
      this.error = messageOf(error);
    }
    this.announce("report");
  }

  async refresh(): Promise<void> {
    if (this.viewers === 0) return;
    await this.unpacked();
    const isLacking = this.revision < this.summary.revision || this.isPartial;
    if (isLacking) this.send?.({ action: "report" });
  }

  /** Why the call cannot be measured or switched, if so. */
  get obstacle(): string | null {
    if (!this.send) return "This needs the kernel that compiled the function.";
    return this.summary.superseded ? "Its cell has run again since. Use the latest run." : null;
  }

  /** Why the result may no longer describe the user's function, if so. */
  get staleness(): string | null {
    if (this.fromFile) return null;
    if (!this.send) return "Saved result: no kernel holds this function. Run its cell to use it.";
    if (this.summary.superseded) return "An earlier run: its cell has run again since.";
    return this.summary.outdated ? "The function has changed since this result." : null;
  }
}
