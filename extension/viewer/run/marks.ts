/** What is marked on the timeline: compilations, fallbacks and the first NaN. */
import type { Run, RunEvent, Steps } from "../schema";
import { attrs, el } from "../dom";

export interface Mark extends Omit<RunEvent, "kind"> {
  kind: RunEvent["kind"] | "nan";
}

/** The gravest first. Shapes differ, so that colour is not the only clue. */
export const MARKS: Record<Mark["kind"], { label: string; symbol: string; tone: string }> = {
  nan: { label: "first NaN", symbol: "✕", tone: "bad" },
  fault: { label: "fault", symbol: "■", tone: "bad" },
  break: { label: "graph break", symbol: "▼", tone: "warning" },
  fallback: { label: "fallback", symbol: "▼", tone: "warning" },
  limit: { label: "recompile limit", symbol: "▽", tone: "warning" },
  recompile: { label: "recompile", symbol: "◆", tone: "warning" },
  compile: { label: "compile", symbol: "◇", tone: "neutral" },
};

export function marksOf({ events, first_nan: nan, first_nan_step: step }: Run): Mark[] {
  if (step === null) return events;
  const { message = "", line = null } = nan ?? {};
  const mark: Mark = { step, kind: "nan", function: "", message, advice: "", line };
  return [...events, mark].sort((a, b) => a.step - b.step);
}

export function kindsOf(marks: Mark[]): Mark["kind"][] {
  return (Object.keys(MARKS) as Mark["kind"][]).filter((k) => marks.some(({ kind }) => kind === k));
}

export function symbol(kind: Mark["kind"]): HTMLElement {
  const { symbol, tone } = MARKS[kind];
  return attrs(el("span", `mark toned ${tone}`, symbol), {
    "data-mark": kind,
    "aria-hidden": true,
  });
}

/** The position in the timeline of the bar that holds `step`. */
export function barOf({ timeline }: Run, step: number): number {
  return timeline.findLastIndex(({ first }) => first <= step);
}

export function barName({ first, count }: Steps): string {
  if (count === 0) return first === 0 ? "Before any step ended" : "After the last step";
  const [from, to] = [first, first + count - 1].map((step) => step.toLocaleString("en"));
  return count === 1 ? `Step ${from}` : `Steps ${from} to ${to}`;
}
