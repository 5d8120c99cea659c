/** What an export leaves out. `thunderlab/report/export/redaction.py` decides, and the kernel sends it. */
import type { Report } from "./schema";

type Part = Record<string | number, unknown>;

/** A report that came from a file or a saved output has been redacted already. */
export function redacted({ redactions = [], ...report }: Report): Report {
  const copy = structuredClone(report);
  for (const [path, content] of redactions) {
    let owner = copy as Part;
    for (const key of path.slice(0, -1)) {
      if (!Object.hasOwn(owner, key)) throw new Error("This report is damaged.");
      owner = owner[key] as Part;
    }
    owner[path.at(-1) ?? ""] = structuredClone(content);
  }
  return copy;
}
