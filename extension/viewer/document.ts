/** Reads reports, which may come from anywhere, and packs them. */
import { isComparison, isReport, type Validator } from "thunderlab:validators";
import type { Report, RunComparison } from "./schema";

const FORMAT = "thunderlab-report";
const VERSION = 2;
const LARGEST_MB = 256;

function checkSize(bytes: number): void {
  if (bytes > LARGEST_MB * 2 ** 20) {
    throw new Error(`This report is too large: the viewer opens up to ${LARGEST_MB} MB.`);
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

function danglingReference(report: Report): string | undefined {
  const nodes = new Set(report.nodes.map((node) => node.id));
  const drawn = [...report.stages, ...(report.dataflow ?? [])];
  const graphs = [...drawn.map(({ graph }) => graph), ...report.kernels.map((k) => k.region)];
  const calls = new Set(report.calls?.map((call) => call.id));
  const isCall = (id?: number | null) => id === undefined || id === null || calls.has(id);
  const { timeline = [], events = [], hot_lines: hot = [], first_nan: nan } = report.run ?? {};
  const checks: Record<string, boolean> = {
    lines: report.lines.every((line) => line.source in report.sources),
    modules: report.modules.every((m, i) => m.parent === null || (m.parent >= 0 && m.parent < i)),
    origins: report.origins.every(
      (origin) =>
        origin.stack.every((line) => line in report.lines) &&
        (origin.module === null || origin.module in report.modules),
    ),
    nodes: report.nodes.every((node) => node.origins.every((origin) => origin in report.origins)),
    graphs: graphs.every((graph) => graph?.nodes.every((id) => nodes.has(id)) ?? true),
    findings: report.findings.every(({ call }) => isCall(call)),
    steps:
      [...events, ...hot, ...(nan ? [nan] : [])].every(
        ({ line }) => line === null || line in report.lines,
      ) &&
      timeline.every((bar) => bar.calls.every(({ call }) => isCall(call))) &&
      isCall(nan?.call),
  };
  const broken = Object.keys(checks).find((list) => !checks[list]);
  return broken ?? report.others?.map(danglingReference).find(Boolean);
}

function validated<Valid>(isValid: Validator<Valid>, data: unknown, noun: string): Valid {
  if (isValid(data)) return data;
  // A field that may be null also fails for not being null. The deepest error is the real one.
  const [error] = (isValid.errors ?? [])
    .filter(({ params }) => params.type !== "null")
    .sort((a, b) => b.instancePath.length - a.instancePath.length);
  const place = error?.instancePath.slice(1).replaceAll("/", ".");
  throw new Error(`This ${noun} is damaged${place ? ` at ${place}` : ""}: it ${error?.message}.`);
}

export function parseComparison(data: unknown): RunComparison {
  return validated(isComparison, data, "comparison");
}

/** Fills in the fields for what version 1 says only in its prose. */
function upgrade(report: Report): void {
  for (const result of report.numerics ?? []) {
    result.finite ??= !result.note.includes("NaN or infinity");
  }
  const reason = report.verdict.find(({ view }) => view === "time")?.detail ?? "";
  report.measuring ??= report.timings
    ? { state: "done", reason: "" }
    : { state: reason ? "impossible" : "due", reason };
}

/** Throws an error whose message names what is wrong with the text. */
export function parseReport(text: string): Report {
  checkSize(text.length);
  let data: { format?: unknown; version?: unknown } | null;
  try {
    data = JSON.parse(text) as typeof data;
  } catch (error) {
    throw new Error(`This report is damaged: it is not valid JSON (${messageOf(error)}).`);
  }
  if (data?.format !== FORMAT) throw new Error("This file is not a thunderlab report.");
  if (typeof data.version === "number" && data.version > VERSION) {
    throw new Error(
      `This report has version ${data.version}, newer than this viewer's version ${VERSION}. ` +
        "Upgrade thunderlab to open it.",
    );
  }
  const report = validated(isReport, data, "report");
  const broken = danglingReference(report);
  if (broken) throw new Error(`This report is damaged: its ${broken} refer to missing entries.`);
  if (report.version === 1) upgrade(report);
  return report;
}

/** Gzipped bytes, or their base64. */
export type Packed = Uint8Array<ArrayBuffer> | string;

export async function unpack(packed: Packed): Promise<string> {
  let size = 0;
  const limit = new TransformStream<Uint8Array, Uint8Array>({
    transform(chunk, output) {
      checkSize((size += chunk.length));
      output.enqueue(chunk);
    },
  });
  try {
    const bytes = typeof packed === "string" ? fromBase64(packed) : packed;
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return await new Response(stream.pipeThrough(limit)).text();
  } catch {
    checkSize(size);
    throw new Error("This report is damaged: its compressed data cannot be read.");
  }
}

function fromBase64(text: string): Uint8Array<ArrayBuffer> {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

export async function pack(text: string): Promise<string> {
  const stream = new Blob([text]).stream().pipeThrough(new CompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let binary = "";
  for (let start = 0; start < bytes.length; start += 8192) {
    binary += String.fromCharCode(...bytes.subarray(start, start + 8192));
  }
  return btoa(binary);
}
