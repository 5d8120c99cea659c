/** One compiled function, as all its viewers on a page see it. They share its selection. */
import { messageOf, parseReport, unpack, type Packed } from "../viewer/document";
import type { Executor, Fact, Report, Target, Transform } from "../viewer/schema";

/** `thunderlab/jupyter/hub.py` writes summaries and carries out commands. */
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
}

export interface Progress {
  label: string;
  fraction: number | null;
}

export type Command =
  | { action: "report" | "measure" | "diagnose" | "fuse_again" | "free_replay" | "cancel" }
  | { action: "set_executors" | "set_transforms"; names: string[] }
  | { action: "weigh"; kind: string; name: string }
  | { action: "unfuse"; node: number }
  | { action: "script"; node: number; token: string };

export type Change = "report" | "status" | "selection";

export class Run {
  report: Report | null = null;
  selection: Target = {};
  progress: Progress | null = null;
  error = "";
  /** Set while a kernel holds the function. */
  send: ((command: Command) => void) | null = null;

  /** By token, since the kernel answers every page that it serves. */
  readonly awaitedScripts = new Map<string, (text: string) => void>();

  private packed: Packed | null = null;
  private revision = -1;
  private readonly listeners = new Set<(change: Change) => void>();
  private viewers = 0;

  /** A run that is `fromFile` never had a kernel, so it is not stale without one. */
  constructor(
    public summary: Summary,
    readonly fromFile = false,
  ) {}

  static ofReport(report: Report): Run {
    const { name, verdict, executors } = report;
    const summary = {
      id: "",
      name,
      revision: 0,
      outdated: false,
      cell: null,
      error: "",
      verdict,
      executors,
    };
    const run = new Run(summary, true);
    run.report = report;
    return run;
  }

  listen(listener: (change: Change) => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  /** Like `listen`, and the report is unpacked and kept up to date meanwhile. */
  view(listener: (change: Change) => void): () => void {
    const stop = this.listen(listener);
    this.viewers++;
    void this.refresh();
    return () => {
      this.viewers--;
      stop();
    };
  }

  announce(change: Change): void {
    for (const listener of [...this.listeners]) listener(change);
  }

  select(target: Target): void {
    this.selection = target;
    this.announce("selection");
  }

  command(command: Command): void {
    if (!this.send) return;
    this.error = "";
    this.progress ??= { label: "Waiting for the kernel", fraction: null };
    this.send(command);
    this.announce("status");
  }

  askForScript(node: number, receive: (text: string) => void): void {
    const token = Math.random().toString(36);
    this.awaitedScripts.set(token, receive);
    this.command({ action: "script", node, token });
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

  async refresh(): Promise<void> {
    if (this.viewers === 0) return;
    const { packed, revision } = this;
    if (packed !== null) {
      this.packed = null;
      try {
        const report = parseReport(await unpack(packed));
        if (revision !== this.revision) return;
        this.report = report;
      } catch (error) {
        this.error = messageOf(error);
      }
      this.announce("report");
    }
    if (this.revision < this.summary.revision || this.isPartial) {
      this.send?.({ action: "report" });
    }
  }

  /** Why the result may no longer describe the user's function, if so. */
  get staleness(): string | null {
    if (this.fromFile) return null;
    if (!this.send) return "Saved result: no kernel holds this function. Run its cell to use it.";
    return this.summary.outdated ? "The function has changed since this result." : null;
  }
}
