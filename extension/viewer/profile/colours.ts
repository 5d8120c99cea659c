/** The colours and names of a GPU's time, and of each kind of span. */
import { PARTS, type Palette } from "../run/parts";
import type { GpuSeconds, SpanLabel } from "../schema";

export type GpuPart = keyof GpuSeconds;

export const BUSY = {
  compute: { label: "Computing", colour: "#35a468" },
  communication: { label: "Communicating", colour: "#c45ec4" },
  copy: { label: "Copying", colour: "#2fb0c4" },
};

export const IDLE = {
  launch: { label: "Launches", colour: "#e8603c" },
  sync: { label: "After a sync", colour: PARTS.waiting.colour },
  data: PARTS.data,
  compile: PARTS.compile,
  allocation: { label: "Allocating", colour: "#bfae2e" },
  operator: { label: "Slow host calls", colour: PARTS.forward.colour },
  python: { label: "Other host code", colour: PARTS.other.colour },
  queued: { label: "Work queued", colour: "#8577d6" },
  unknown: { label: "Unknown", colour: "#6b7480" },
};

function hatched(colour: string): string {
  return `repeating-linear-gradient(135deg, ${colour} 0 3px, ${colour}55 3px 6px)`;
}

/** Idle time is hatched. */
export const GPU_PARTS = {
  ...BUSY,
  ...Object.fromEntries(
    Object.entries(IDLE).map(([part, { label, colour }]) => [
      part,
      { label, colour: hatched(colour) },
    ]),
  ),
} as Palette<GpuPart>;

export const KINDS: Palette<SpanLabel["kind"]> = {
  step: { label: "Step", colour: "#98a1ab" },
  annotation: { label: "Range", colour: "#c9b78a" },
  module: { label: "Module", colour: "#a078d0" },
  python: { label: "Python", colour: "#8fa8b8" },
  operator: { label: "Operator", colour: "#4c8dd6" },
  runtime: { label: "GPU call", colour: "#e8603c" },
  sync: { label: "Sync", colour: PARTS.waiting.colour },
  kernel: { label: "Kernel", colour: BUSY.compute.colour },
  communication: { label: "Collective", colour: BUSY.communication.colour },
  copy: { label: "Copy", colour: BUSY.copy.colour },
  memset: { label: "Memset", colour: "#6f9fa8" },
  idle: { label: "Idle", colour: IDLE.unknown.colour },
};

export function colourOf({ kind, cause }: SpanLabel): string {
  return cause && cause in IDLE ? IDLE[cause as keyof typeof IDLE].colour : KINDS[kind].colour;
}
