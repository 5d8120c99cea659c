/** The parts into which wall time is split, as a stacked bar with its legend. */
import { COLOURS } from "../charts";
import { attrs, el } from "../dom";
import { sum, time } from "../format";
import type { Part, Seconds } from "../schema";

export const PARTS: Record<Part, { label: string; colour: string }> = {
  data: { label: "Data loading", colour: "#e9a23b" },
  compile: { label: "Compiling", colour: "#dd7fa4" },
  forward: { label: "Forward", colour: COLOURS.forward },
  backward: { label: "Backward", colour: COLOURS.backward },
  optimizer: { label: "Optimizer", colour: "#45b5c4" },
  waiting: { label: "Waiting", colour: "#a9825f" },
  other: { label: "Other Python", colour: COLOURS.other },
};

const NAMES = Object.keys(PARTS) as Part[];

export function total(seconds: Seconds): number {
  return sum(NAMES.map((part) => seconds[part]));
}

/** Thousandths that add up to 1,000: the largest remainders are rounded up. */
function thousandths(seconds: Seconds): number[] {
  const whole = total(seconds);
  if (whole <= 0) return NAMES.map(() => 0);
  const exact = NAMES.map((part) => (1000 * seconds[part]) / whole);
  const byRemainder = [...exact.entries()].sort(([, a], [, b]) => (b % 1) - (a % 1));
  const raised = byRemainder.slice(0, 1000 - sum(exact.map(Math.floor))).map(([i]) => i);
  return exact.map((share, i) => Math.floor(share) + Number(raised.includes(i)));
}

function coloured(element: HTMLElement, part: Part): HTMLElement {
  element.style.background = PARTS[part].colour;
  return element;
}

export function swatch(part: Part): HTMLElement {
  return coloured(el("span", "swatch"), part);
}

/** Flex items that fill their container in proportion. */
export function segments(seconds: Seconds): HTMLElement[] {
  const whole = total(seconds);
  return NAMES.filter((part) => seconds[part] > 0).map((part) => {
    const segment = coloured(el("span", "segment"), part);
    segment.style.flexGrow = String((1000 * seconds[part]) / whole);
    return segment;
  });
}

export function breakdown(seconds: Seconds): HTMLElement {
  const shares = thousandths(seconds);
  const items = NAMES.flatMap((part, i) => {
    if (seconds[part] <= 0) return [];
    const item = el(
      "div",
      "part",
      el("span", "faint", swatch(part), PARTS[part].label),
      el(
        "span",
        "part-figures",
        el("b", "part-time", time(seconds[part])),
        el("span", "part-share faint", shares[i] ? `${(shares[i] / 10).toFixed(1)}%` : "<0.1%"),
      ),
    );
    return [attrs(item, { "data-part": part })];
  });
  const bar = attrs(el("div", "stack", ...segments(seconds)), { "aria-hidden": true });
  return el("div", "breakdown", bar, el("div", "parts", ...items));
}
