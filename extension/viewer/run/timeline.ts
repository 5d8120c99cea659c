/** A bar for each step, stacked by part. It is plain DOM, so the first screen waits for no chart. */
import { attrs, button, el, ownKeys } from "../dom";
import { time } from "../format";
import type { Run, Steps } from "../schema";
import { barName, barOf, kindsOf, MARKS, marksOf, symbol } from "./marks";
import { PARTS, segments, total } from "./parts";

/** A step that is this many times the usual is cut off, so that it does not flatten the rest. */
const TALLEST = 3;
const ROUND_NUMBERS = [1, 1.2, 1.5, 2, 3, 4, 5, 6, 8, 10];
/** As a share of the width, between the labels of bars that are cut off. */
const LABEL_ROOM = 0.14;
const MAX_TICKS = 6;

function height({ seconds, count }: Steps): number {
  return total(seconds) / Math.max(count, 1);
}

export function hasMeans({ timeline }: Run): boolean {
  return timeline.some(({ count }) => count > 1);
}

/** The estimate is of a median step, so it is not drawn over means, which outliers raise. */
function eagerLevel(run: Run): number | undefined {
  return hasMeans(run) ? undefined : run.estimate?.eager_step;
}

/** The time per step at the top of the plot. */
function ceiling(run: Run): number {
  const { timeline } = run;
  const steady = timeline.filter(({ count, seconds }) => count > 0 && seconds.compile === 0);
  const heights = (steady.length ? steady : timeline).map(height).sort((a, b) => a - b);
  const usual = heights[Math.ceil(0.75 * (heights.length - 1))] ?? 0;
  const fitting = [...heights, eagerLevel(run) ?? 0].filter((h) => h <= TALLEST * usual);
  const tallest = Math.max(...fitting) || 1;
  const power = 10 ** Math.floor(Math.log10(tallest));
  return power * (ROUND_NUMBERS.find((factor) => factor * power > tallest) ?? 10);
}

function level(classes: string, share: number, label: string): HTMLElement {
  const line = el("div", `level ${classes}`, el("span", "", label));
  line.style.bottom = `${100 * share}%`;
  return line;
}

/** Every so many bars, 1, 2 or 5 times a power of ten. */
function tickStride(bars: number): number {
  const power = 10 ** Math.floor(Math.log10(Math.max(bars / MAX_TICKS, 1)));
  return power * ([1, 2, 5].find((factor) => factor * power * MAX_TICKS >= bars) ?? 10);
}

export function timeline(
  run: Run,
  chosen: number | null,
  choose: (position: number | null) => void,
): { element: HTMLElement; select: (position: number | null) => void; showsEager: boolean } {
  const [top, marks, stride] = [ceiling(run), marksOf(run), tickStride(run.timeline.length)];
  const positions = marks.map(({ step }) => barOf(run, step));
  let labelled = -Infinity;

  const bars = run.timeline.map((bar, position) => {
    const kinds = kindsOf(marks.filter((_, i) => positions[i] === position));
    const isCut = height(bar) > top;
    const stack = el(
      "span",
      isCut ? "step-stack cut" : "step-stack",
      ...segments(PARTS, bar.seconds),
    );
    const isLabelled = isCut && position - labelled >= LABEL_ROOM * run.timeline.length;
    if (isLabelled) labelled = position;
    const figure = time(height(bar)) + (bar.count > 1 ? " each" : "");
    const label = [`${barName(bar)}: ${figure}`, ...kinds.map((kind) => MARKS[kind].label)];
    const isNearEnd = position > run.timeline.length - 1 - stride / 2 && stride > 1;
    const hasTick = position % stride === 0 && !isNearEnd;
    const tick = bar.count === 0 ? "after" : hasTick && bar.first.toLocaleString("en");
    const element = button(
      bar.count ? "step" : "step after",
      () => choose(position === chosen ? null : position),
      stack,
      kinds[0] && symbol(kinds[0]),
      isLabelled && el("span", "cut-label", time(height(bar))),
      tick && el("span", "tick", tick),
    );
    element.style.setProperty("--height", `${100 * Math.min(height(bar) / top, 1)}%`);
    const text = label.join(", ");
    const focus = `step ${position}`;
    return attrs(element, { role: "option", title: text, "aria-label": text, "data-focus": focus });
  });

  const select = (position: number | null) => {
    chosen = position;
    bars.forEach((bar, i) =>
      attrs(bar, { "aria-selected": i === chosen, tabindex: i === (chosen ?? 0) ? 0 : -1 }),
    );
  };
  select(chosen);
  const row = el("div", bars.length > 120 ? "steps dense" : "steps", ...bars);
  ownKeys(
    attrs(row, { role: "listbox", "aria-label": "Steps", "aria-orientation": "horizontal" }),
    (key) => {
      const at = bars.findIndex((bar) => bar.matches(":focus"));
      const keys = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: bars.length - 1 };
      const next = { ...keys, Enter: at, " ": at }[key];
      if (next !== undefined && next in bars) {
        bars[next]?.focus();
        choose(next);
      }
      if (key === "Escape") choose(null);
      return next !== undefined;
    },
  );

  const eager = eagerLevel(run) ?? Infinity;
  const element = el(
    "div",
    "timeline",
    level("", 0, "0"),
    level("", 0.5, time(top / 2)),
    level("", 1, time(top)),
    row,
    eager <= top && level("eager", eager / top, ""),
  );
  return { element, select, showsEager: eager <= top };
}
