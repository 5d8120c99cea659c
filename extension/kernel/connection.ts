/** The front end's half of the protocol in `thunderlab/jupyter/comm/hub.py`, over any channel. */
import type { RunComparison } from "../viewer/schema";
import { Entry, type Command, type Progress, type Summary, type Switch } from "./entry";

export type Request = { action: "runs" } | (Command & { id: string });

/** An output's data, by MIME type. */
export type Bundle = Record<string, unknown>;

export type Update =
  | { type: "runs"; runs: Summary[] }
  | { type: "report"; summary: Summary }
  | { type: "script"; id: string; token: string; text: string }
  | { type: "comparison"; id: string; token: string; comparison: RunComparison }
  | { type: "status"; id: string; progress: Progress | null; error: string; pending: Switch[] }
  | { type: "output"; id: string; data: Bundle };

/** What a cell's output holds. */
export interface Snapshot {
  runs: { summary: Summary; report: string | null }[];
}

interface Observer {
  /** The list of entries, or a summary in it, has changed. */
  changed?: () => void;
  /** The output whose main entry is `id` has more to save. */
  store?: (id: string, data: Bundle) => void;
}

export function bytesOf(buffer: ArrayBuffer | ArrayBufferView): Uint8Array<ArrayBuffer> {
  return ArrayBuffer.isView(buffer)
    ? new Uint8Array(buffer.buffer, buffer.byteOffset, buffer.byteLength).slice()
    : new Uint8Array(buffer);
}

export class Connection {
  private readonly entries = new Map<string, Entry>();
  private send: ((request: Request) => void) | null = null;

  constructor(private readonly observer: Observer = {}) {}

  /** The entries that the kernel holds now. */
  get live(): Entry[] {
    return [...this.entries.values()].filter((entry) => entry.send);
  }

  /** `entry`, then the other calls of its output that this page knows. */
  groupOf(entry: Entry): Entry[] {
    const { group } = entry.summary;
    const isSibling = (other: Entry) => other !== entry && other.summary.group === group;
    return [entry, ...(group ? [...this.entries.values()].filter(isSibling) : [])];
  }

  open(send: (request: Request) => void): void {
    this.send = send;
    send({ action: "runs" });
  }

  close(): void {
    this.send = null;
    this.list([]);
  }

  restore(snapshot: Snapshot): Entry[] {
    return snapshot.runs.map(({ summary, report }) => {
      const entry = this.entry(summary);
      if (report !== null) entry.offer(report, summary.revision);
      return entry;
    });
  }

  entry(summary: Summary): Entry {
    let entry = this.entries.get(summary.id);
    if (!entry) {
      this.entries.set(summary.id, (entry = new Entry(summary)));
      const main = this.groupOf(entry).find((other) => other.summary.main && other.send);
      if (main) this.attach(entry, main);
    }
    if (summary.revision > entry.summary.revision) entry.summary = summary;
    return entry;
  }

  receive(update: Update, buffers: (ArrayBuffer | ArrayBufferView)[] = []): void {
    if (update.type === "runs") return this.list(update.runs);
    if (update.type === "output") return this.observer.store?.(update.id, update.data);
    if (update.type === "report") {
      const entry = this.revive(update.summary);
      if (buffers[0]) entry.offer(bytesOf(buffers[0]), update.summary.revision);
      return this.observer.changed?.();
    }
    const entry = this.entries.get(update.id);
    if (!entry) return;
    if (update.type === "status") {
      [entry.progress, entry.error] = [update.progress, update.error];
      for (const member of this.groupOf(entry)) {
        member.pending = update.pending;
        member.announce("status");
      }
    } else {
      const answer = update.type === "script" ? update.text : update.comparison;
      entry.awaited.get(update.token)?.(answer as never);
      entry.awaited.delete(update.token);
    }
  }

  /** The kernel lists an output's main entry, and the other calls share its fate. */
  private attach(entry: Entry, main: Entry): void {
    entry.summary = { ...entry.summary, superseded: main.summary.superseded };
    entry.send = (command) => this.send?.({ ...command, id: entry.summary.id });
    entry.announce("status");
  }

  private revive(summary: Summary): Entry {
    const entry = this.entry(summary);
    [entry.summary, entry.error] = [summary, summary.error];
    for (const member of summary.main ? this.groupOf(entry) : [entry]) this.attach(member, entry);
    return entry;
  }

  private list(summaries: Summary[]): void {
    const listed = new Set(summaries.map(({ id, group }) => group ?? id));
    for (const entry of this.live) {
      if (listed.has(entry.summary.group ?? entry.summary.id)) continue;
      [entry.send, entry.progress, entry.pending] = [null, null, []];
      entry.announce("status");
    }
    for (const summary of summaries) this.revive(summary);
    for (const entry of this.live) void entry.refresh();
    this.observer.changed?.();
  }
}
