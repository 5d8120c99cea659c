/** Reads reports, which may come from anywhere, and packs them. */
import * as v from "valibot";
import { reportSchema, type Report } from "./schema";

const FORMAT = "thunderlab-report";
const VERSION = 1;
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
  const graphs = [...report.stages.map((s) => s.graph), ...report.kernels.map((k) => k.region)];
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
  };
  return Object.keys(checks).find((list) => !checks[list]);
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
  const result = v.safeParse(reportSchema, data, { abortEarly: true });
  if (!result.success) {
    const [issue] = result.issues;
    throw new Error(`This report is damaged at ${v.getDotPath(issue) ?? ""}: ${issue.message}.`);
  }
  const broken = danglingReference(result.output);
  if (broken) throw new Error(`This report is damaged: its ${broken} refer to missing entries.`);
  return result.output;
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
