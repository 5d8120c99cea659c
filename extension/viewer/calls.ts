/** The compiled calls of one output or one file, each with its entry if a report can be had. */
import { Entry } from "../kernel/entry";
import { redacted } from "./redaction";
import type { CompiledCall, Report } from "./schema";

export class Calls {
  private readonly fromFile = new Map<number | null | undefined, Entry>();

  constructor(private readonly listed: [Entry, ...Entry[]]) {}

  /** Its report holds the run. */
  get main(): Entry {
    return this.listed[0];
  }

  get entries(): Entry[] {
    const isListed = ({ call }: Report) => this.listed.some(({ summary }) => summary.call === call);
    for (const other of this.main.report?.others ?? []) {
      if (isListed(other) || this.fromFile.has(other.call)) continue;
      this.fromFile.set(other.call, Entry.ofReport(other));
    }
    return [...this.listed, ...this.fromFile.values()];
  }

  entry(call: number | null): Entry | undefined {
    return this.entries.find(({ summary }) => summary.call === call);
  }

  described(call: number | null | undefined): CompiledCall | undefined {
    return this.main.report?.calls?.find(({ id }) => id === call);
  }

  /** One report with the run and every call that has reached this page, redacted for a file. */
  async document(): Promise<Report> {
    const reports = await Promise.all(this.entries.map((entry) => entry.unpacked()));
    const [main, ...others] = reports.flatMap((report) =>
      report ? [redacted({ ...report, others: undefined })] : [],
    );
    if (!main) throw new Error("There is no report to export.");
    return others.length ? { ...main, others } : main;
  }
}
