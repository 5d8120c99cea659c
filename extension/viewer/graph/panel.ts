/** A graph with its choice of direction and colour, for Overview and Fusion. */
import type { Context } from "../context";
import { el, note, tabs } from "../dom";
import type { FlowPhase } from "../schema";
import { Canvas } from "./canvas";
import { modelFlows, phasesOf, type Flow, type Flows } from "./flow";
import type { ColourBy } from "./palette";

const PHASES: Record<FlowPhase, string> = {
  forward: "Forward",
  backward: "Backward",
  optimizer: "Optimizer",
};
const COLOURS: [ColourBy, string][] = [
  ["time", "Time"],
  ["memory", "Memory"],
  ["executor", "Executor"],
];

export function chosenFlow({ choices }: Context, flows: Flows): Flow | undefined {
  return (flows.get(choices.flow) ?? flows.get("forward"))?.();
}

/** Turns to the direction in which the selected kernel runs, and says whether it had to. */
function followSelection({ lookup, entry, choices }: Context, flows: Flows): boolean {
  const { node = -1 } = entry.selection;
  const phases = lookup.kernels.has(node) ? phasesOf(lookup, node) : [];
  const phase = phases.find((each) => flows.has(each));
  if (!phase || phases.includes(choices.flow)) return false;
  choices.flow = phase;
  return true;
}

function pane(context: Context, flows: Flows, redraw: () => void): HTMLElement {
  const { choices, report } = context;
  const flow = chosenFlow(context, flows);
  if (!flow?.steps.length) return note("There are no tensor operations to draw.");

  const colours = COLOURS.filter(([by]) => by !== "time" || report.timings);
  const isChoosable = flow.kind === "model";
  const colour = isChoosable && colours.find(([by]) => by === choices.colourBy)?.[0];
  const canvas = new Canvas(context, flow, colour || "executor");
  const colourChooser = tabs("segments small", colours, colour || "executor", (by) => {
    choices.colourBy = by;
    canvas.recolour(by);
  });
  const phases = [...flows.keys()].map((phase): [FlowPhase, string] => [phase, PHASES[phase]]);
  const phaseChooser = tabs("segments small", phases, flow.phase, (phase) => {
    choices.flow = phase;
    redraw();
  });
  const bar = el(
    "div",
    "row",
    phases.length > 1 && phaseChooser,
    isChoosable && colourChooser,
    canvas.legend,
  );
  return el("div", "column grow", bar, canvas.element);
}

/** `onTurn` is called when another direction is shown. */
export function graphPanel(context: Context, flows: Flows, onTurn?: () => void): HTMLElement {
  const panel = el("div", "column grow");
  const turn = () => {
    const hadFocus = panel.contains(document.activeElement);
    redraw();
    if (hadFocus) panel.querySelector<HTMLElement>('[aria-selected="true"]')?.focus();
    onTurn?.();
  };
  followSelection(context, flows);
  context.onSelection(() => followSelection(context, flows) && turn());
  const redraw = context.slot(panel, (inner) => pane(inner, flows, turn));
  return panel;
}

export function modelGraph(context: Context): HTMLElement {
  return graphPanel(context, modelFlows(context.lookup));
}
