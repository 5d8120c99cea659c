/** What a box's colour says, and the figure that goes with it. */
import { el } from "../dom";
import { bytes, time } from "../format";
import { append, type Lookup } from "../lookup";
import type { Mark } from "./flow";
import { hasStructure } from "./folding";
import { bytesWritten, callsOf, changesIn, executorOf } from "./measures";
import { costCaption, type Box, type Scene } from "./scene";

/** A box with this share of the largest figure, or less, is left plain. */
const COLDEST = 1 / 60;
const EXECUTORS: Record<string, string> = {
  c: "#1fa055",
  triton: "#1fa055",
  gemm: "#2b86e8",
  torch: "#8b949e",
};
const OTHER_EXECUTORS = ["#9a5fe0", "#12a5b0", "#d6549b", "#b08c0c"];
const CHANGES: Record<Mark["change"], [sign: string, colour: string]> = {
  added: ["+", "#1fa055"],
  replaced: ["⇄", "#dd8500"],
  removed: ["−", "#ec3f3f"],
};

export type ColourBy = "time" | "memory" | "executor" | "change";

export interface Paint {
  figure: string;
  colour?: string;
  /** How much of the colour the box takes, from 0 to 1. */
  strength?: number;
  /** For a box that holds several kinds of thing: each one's colour and number. */
  shares?: [string, number][];
}

export interface Palette {
  paint: (box: Box) => Paint;
  legend: HTMLElement[];
}

export function executorColour({ report }: Lookup, name: string): string {
  const others = report.executors.filter((each) => !Object.hasOwn(EXECUTORS, each.name));
  const position = others.findIndex((each) => each.name === name);
  return (
    (position < 0 ? EXECUTORS[name] : OTHER_EXECUTORS[position % OTHER_EXECUTORS.length]) ?? ""
  );
}

function key(label: string, colour: string): HTMLElement {
  const swatch = el("span", "swatch");
  swatch.style.background = colour;
  return el("span", "nowrap", swatch, label);
}

/** On a log scale. Folded parts of the model are left out of it, or all else would be pale. */
function heat(
  scene: Scene,
  colour: string,
  valueOf: (box: Box) => number,
  figureOf: (box: Box) => string,
  format: (value: number) => string,
): Palette {
  const closed = scene.boxes.filter(({ children }) => children.length === 0);
  const largest = (boxes: Box[]) => Math.max(0, ...boxes.map(valueOf));
  const most = largest(closed.filter(({ item }) => !hasStructure(item))) || largest(closed);
  const strength = (box: Box) => {
    const level = 1 - Math.log(valueOf(box) / most) / Math.log(COLDEST);
    return Math.max(0, Math.min(1, level || 0)) ** 1.5;
  };
  const ramp = el("span", "ramp");
  ramp.style.setProperty("--tl-paint", colour);
  const scale = el("span", "nowrap", format(most * COLDEST), ramp, `${format(most)} or more`);
  return {
    paint: (box) => ({ figure: figureOf(box), colour, strength: strength(box) }),
    legend: most > 0 ? [scale] : [],
  };
}

function mixed(shares: [string, number][], strength: number): Omit<Paint, "figure"> {
  const [largest] = [...shares].sort((a, b) => b[1] - a[1]);
  return { colour: largest?.[0], strength, shares: shares.length > 1 ? shares : undefined };
}

function byExecutor(lookup: Lookup, scene: Scene): Palette {
  const callsBy = ({ item }: Box) => {
    const found = new Map<string, number[]>();
    for (const call of callsOf(lookup, scene.flow, item))
      append(found, executorOf(lookup, call), call);
    return [...found].sort(([a], [b]) => a.localeCompare(b));
  };
  const outer = scene.boxes.filter(({ parent }) => !parent);
  const names = new Set(outer.flatMap((box) => callsBy(box).map(([name]) => name)));
  const paint = (box: Box) => {
    const shares = callsBy(box).map(([name, calls]): [string, number] => [
      executorColour(lookup, name),
      calls.length,
    ]);
    const isInKernel = box.parent?.item.kind === "kernel";
    const strength = shares.length > 1 || isInKernel ? 0 : 0.4;
    return { figure: costCaption(lookup, box.cost), ...mixed(shares, strength) };
  };
  return {
    paint,
    legend: [...names].sort().map((name) => key(name, executorColour(lookup, name))),
  };
}

function byChange(lookup: Lookup): Palette {
  const changes = Object.keys(CHANGES) as Mark["change"][];
  const paint = ({ item, cost }: Box): Paint => {
    const counts = changesIn(item);
    const found = changes.filter((change) => counts[change] > 0);
    if (found.length === 0) return { figure: costCaption(lookup, cost) };
    const edit = item.steps[0]?.mark?.edit;
    const isOneEdit = item.steps.every(({ mark }) => mark?.edit === edit);
    const words = found.map((change) => (isOneEdit ? change : CHANGES[change][0] + counts[change]));
    const shares = found.map((change): [string, number] => [CHANGES[change][1], counts[change]]);
    return { figure: words.join("  "), ...mixed(shares, isOneEdit ? 0.5 : 0.2) };
  };
  const legend = changes.map((change) =>
    key(`${CHANGES[change][0]} ${change}`, CHANGES[change][1]),
  );
  return { paint, legend };
}

export function paletteOf(lookup: Lookup, scene: Scene, by: ColourBy): Palette {
  if (by === "executor") return byExecutor(lookup, scene);
  if (by === "change") return byChange(lookup);
  if (by === "time") {
    const seconds = ({ cost }: Box) => cost?.seconds ?? 0;
    return heat(scene, "#f0502d", seconds, ({ cost }) => costCaption(lookup, cost), time);
  }
  const written = new Map(scene.boxes.map((box) => [box, bytesWritten(lookup, box.item)]));
  const size = (box: Box) => written.get(box) ?? 0;
  const figure = (box: Box) => (size(box) ? `writes ${bytes(size(box))}` : "");
  return heat(scene, "#9a5fe0", size, figure, bytes);
}
