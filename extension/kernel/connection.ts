/** The front end's half of the protocol in `thunderlab/jupyter/hub.py`, over any channel. */
import { Run, type Command, type Progress, type Summary } from "./run";

export type Request = { action: "runs" } | (Command & { id: string });

export type Update =
  | { type: "runs"; runs: Summary[] }
  | { type: "report"; summary: Summary }
  | { type: "script"; id: string; token: string; text: string }
  | { type: "status"; id: string; progress: Progress | null; error: string };

/** What a cell's output holds. */
export interface Snapshot {
  runs: { summary: Summary; report: string | null }[];
}

export function bytesOf(buffer: ArrayBuffer | ArrayBufferView): Uint8Array<ArrayBuffer> {
  return ArrayBuffer.isView(buffer)
    ? new Uint8Array(buffer.buffer, buffer.byteOffset, buffer.byteLength).slice()
    : new Uint8Array(buffer);
}

export class Connection {
  private readonly runs = new Map<string, Run>();
  private send: ((request: Request) => void) | null = null;

  constructor(private readonly changed: () => void = () => undefined) {}

  /** The runs that the kernel holds now. */
  get live(): Run[] {
    return [...this.runs.values()].filter((run) => run.send);
  }

  open(send: (request: Request) => void): void {
    this.send = send;
    send({ action: "runs" });
  }

  close(): void {
    this.send = null;
    this.list([]);
  }

  restore(snapshot: Snapshot): Run[] {
    return snapshot.runs.map(({ summary, report }) => {
      const run = this.run(summary);
      if (report !== null) run.offer(report, summary.revision);
      return run;
    });
  }

  run(summary: Summary): Run {
    const run = this.runs.get(summary.id) ?? new Run(summary);
    this.runs.set(summary.id, run);
    if (summary.revision > run.summary.revision) run.summary = summary;
    return run;
  }

  receive(update: Update, buffers: (ArrayBuffer | ArrayBufferView)[] = []): void {
    if (update.type === "runs") {
      this.list(update.runs);
    } else if (update.type === "report") {
      const run = this.revive(update.summary);
      if (buffers[0]) run.offer(bytesOf(buffers[0]), update.summary.revision);
      this.changed();
    } else if (update.type === "script") {
      const awaited = this.runs.get(update.id)?.awaitedScripts;
      awaited?.get(update.token)?.(update.text);
      awaited?.delete(update.token);
    } else {
      const run = this.runs.get(update.id);
      if (!run) return;
      [run.progress, run.error] = [update.progress, update.error];
      run.announce("status");
    }
  }

  private revive(summary: Summary): Run {
    const run = this.run(summary);
    [run.summary, run.error] = [summary, summary.error];
    run.send = (command) => this.send?.({ ...command, id: summary.id });
    run.announce("status");
    return run;
  }

  private list(summaries: Summary[]): void {
    const listed = new Set(summaries.map((summary) => summary.id));
    for (const run of this.live) {
      if (listed.has(run.summary.id)) continue;
      run.send = run.progress = null;
      run.announce("status");
    }
    for (const summary of summaries) void this.revive(summary).refresh();
    this.changed();
  }
}
