/** The parts into which wall time is split, as a stacked bar with its legend. */
import { COLOURS } from "../charts";
import { attrs, el } from "../dom";
import { sum, time } from "../format";
import type { Part, Seconds } from "../schema";

/** A colour is any CSS background. */
export type Palette<Name extends string> = Record<Name, { label: string; colour: string }>;

export const PARTS: Palette<Part> = {
  data: { label: "Data loading", colour: "#e9a23b" },
  compile: { label: "Compiling", colour: "#dd7fa4" },
  forward: { label: "Forward", colour: COLOURS.forward },
  backward: { label: "Backward", colour: COLOURS.backward },
  optimizer: { label: "Optimizer", colour: "#45b5c4" },
  fused: { label: "Fused passes", colour: "#6fae6a" },
  waiting: { label: "Waiting", colour: "#a9825f" },
  other: { label: "Other Python", colour: COLOURS.other },
};

type Times<Name extends string> = Partial<Record<Name, number>>;

function namesOf<Name extends string>(palette: Palette<Name>): Name[] {
  return Object.keys(palette) as Name[];
}

/** Older reports lack some parts. */
export function timeOf<Name extends string>(seconds: Times<Name>, part: Name): number {
  return seconds[part] ?? 0;
}

function namesWithTime<Name extends string>(palette: Palette<Name>, seconds: Times<Name>): Name[] {
  return namesOf(palette).filter((part) => timeOf(seconds, part) > 0);
}

export function total(seconds: Seconds): number {
  return sum(namesOf(PARTS).map((part) => timeOf(seconds, part)));
}

/** Thousandths that add up to 1,000: the largest remainders are rounded up. */
function thousandths(times: number[]): number[] {
  const whole = sum(times);
  if (whole <= 0) return times.map(() => 0);
  const exact = times.map((seconds) => (1000 * seconds) / whole);
  const byRemainder = [...exact.entries()].sort(([, a], [, b]) => (b % 1) - (a % 1));
  const raised = byRemainder.slice(0, 1000 - sum(exact.map(Math.floor))).map(([i]) => i);
  return exact.map((share, i) => Math.floor(share) + Number(raised.includes(i)));
}

function coloured(element: HTMLElement, colour: string): HTMLElement {
  element.style.background = colour;
  return element;
}

export function swatch(colour: string): HTMLElement {
  return coloured(el("span", "swatch"), colour);
}

/** The labels and colours of the parts that have time. */
export function partsIn<Name extends string>(palette: Palette<Name>, seconds: Times<Name>) {
  return namesWithTime(palette, seconds).map((part) => palette[part]);
}

/** Flex items that fill their container in proportion. */
export function segments<Name extends string>(
  palette: Palette<Name>,
  seconds: Times<Name>,
): HTMLElement[] {
  const names = namesWithTime(palette, seconds);
  const whole = sum(names.map((part) => timeOf(seconds, part)));
  return names.map((part) => {
    const segment = coloured(el("span", "segment"), palette[part].colour);
    segment.style.flexGrow = String((1000 * timeOf(seconds, part)) / whole);
    return segment;
  });
}

export function breakdown<Name extends string>(
  palette: Palette<Name>,
  seconds: Times<Name>,
): HTMLElement {
  const names = namesWithTime(palette, seconds);
  const shares = thousandths(names.map((part) => timeOf(seconds, part)));
  const items = names.map((part, i) => {
    const item = el(
      "div",
      "part",
      el("span", "faint", swatch(palette[part].colour), palette[part].label),
      el(
        "span",
        "part-figures",
        el("b", "part-time", time(timeOf(seconds, part))),
        el("span", "part-share faint", shares[i] ? `${(shares[i] / 10).toFixed(1)}%` : "<0.1%"),
      ),
    );
    return attrs(item, { "data-part": part });
  });
  const bar = attrs(el("div", "stack", ...segments(palette, seconds)), { "aria-hidden": true });
  return el("div", "breakdown", bar, el("div", "parts", ...items));
}
