/** What did this pass change? */
import type { Choices, Context } from "../context";
import {
  attrs,
  button,
  copyButton,
  el,
  iconButton,
  list,
  note,
  ownKeys,
  section,
  tabs,
} from "../dom";
import { count, time } from "../format";
import { Canvas } from "../graph/canvas";
import { Changes, type Half } from "../graph/changes";
import type { Flow } from "../graph/flow";
import type { Edit, Stage } from "../schema";
import { diffView } from "./diff";

const MOST_LINKS = 10;

/** Names a stage in a way that survives a toggle. Some passes run twice. */
function stageKey(stages: Stage[], position: number): string {
  const { phase, name } = stages[position] ?? {};
  const earlier = stages.slice(0, position).filter((s) => s.phase === phase && s.name === name);
  return `${name ?? ""}#${earlier.length}`;
}

export function chooseStage({ report, choices }: Context, position: number): void {
  choices.phase = report.stages[position]?.phase ?? "forward";
  choices.stage = stageKey(report.stages, position);
}

export function chosenPosition({ report: { stages }, choices, lookup }: Context): number {
  const named = stages.findIndex(
    (stage, i) => stage.phase === choices.phase && stageKey(stages, i) === choices.stage,
  );
  const fallbacks = [named, lookup.finalPosition(choices.phase), lookup.finalPosition("forward")];
  return fallbacks.find((position) => position >= 0) ?? -1;
}

function chosenHalf({ choices }: Context, changes: Changes): Half {
  return changes.isJoint ? choices.half : "forward";
}

export function chosenStageFlow(context: Context): Flow | undefined {
  const changes = new Changes(context.lookup, chosenPosition(context));
  return changes.flow(chosenHalf(context, changes));
}

function isIdle(stage: Stage): boolean {
  return stage.text === undefined && !stage.omitted;
}

function nodeLinks(context: Context, ids: number[]): HTMLElement {
  const links = ids.slice(0, MOST_LINKS).map((id) => context.nodeLink(id));
  const more = ids.length > MOST_LINKS && `and ${ids.length - MOST_LINKS} more`;
  return el("span", "links", ...links, more);
}

function editList(context: Context, { edits }: Stage): HTMLElement {
  if (edits.length === 0) return el("div", "page", note("This stage records no edits."));
  const rows = list(edits, ({ removed, added, reason }) => {
    const place = context.lookup.place(removed[0] ?? added[0] ?? -1);
    return el(
      "div",
      "edit",
      el("div", "", reason, " ", el("span", "faint", place)),
      removed.length > 0 && el("div", "removed", "− ", nodeLinks(context, removed)),
      added.length > 0 && el("div", "added", "+ ", nodeLinks(context, added)),
    );
  });
  return el("div", "page", rows);
}

/** Goes from one change to the next. */
function changeStepper(edits: Edit[], pointAt: (edit: Edit) => void): HTMLElement {
  const label = el("span", "note nowrap", count(edits.length, "change"));
  let current: number | undefined;
  const step = (by: number) => () => {
    current = ((current ?? (by > 0 ? -1 : 0)) + by + edits.length) % edits.length;
    const edit = edits[current];
    label.textContent = `${current + 1} of ${edits.length}: ${edit?.reason ?? ""}`;
    if (edit) pointAt(edit);
  };
  const buttons = [
    iconButton("↑", "Previous change", step(-1)),
    iconButton("↓", "Next change", step(1)),
  ];
  return el("span", "stepper", ...buttons, label);
}

function halfChooser(context: Context, changes: Changes, redraw: () => void): HTMLElement {
  const label = (half: Half, name: string): [Half, string] => {
    const { length } = changes.editsIn(half);
    return [half, length ? `${name} (${length})` : name];
  };
  const labels = [label("forward", "Forward half"), label("gradients", "Gradients")];
  return tabs("segments small", labels, context.choices.half, (half) => {
    context.choices.half = half;
    redraw();
  });
}

function graphBody(context: Context, changes: Changes, half: Half) {
  const flow = changes.flow(half);
  if (!flow?.steps.length) return { element: note("This stage has no tensor operations to draw.") };
  const canvas = new Canvas(context, flow, "change");
  const pointAt = (edit: Edit) => canvas.pointAt(({ mark }) => mark?.edit === edit);
  return { element: canvas.element, legend: canvas.legend, pointAt };
}

interface Body {
  element: HTMLElement;
  legend?: HTMLElement;
  pointAt?: (edit: Edit) => void;
}

function stageBody(context: Context, stage: Stage, changes: Changes, redraw: () => void) {
  const { stageAs } = context.choices;
  if (stageAs === "edits") return editList(context, stage);
  if (!changes.after || changes.after.omitted) {
    const words = "The saved notebook leaves this stage out. Run the cell to see it.";
    return el("div", "page", note(words));
  }
  const half = chosenHalf(context, changes);
  const { element, legend, pointAt }: Body = (stageAs === "graph" ? graphBody : diffView)(
    context,
    changes,
    half,
  );
  const edits = changes.editsIn(half);
  const controls = [
    changes.isJoint && halfChooser(context, changes, redraw),
    edits.length > 0 && pointAt && changeStepper(edits, pointAt),
    edits.length > 0 && legend,
  ];
  // The row is there even if empty, so that nothing moves from one stage to the next.
  return el("div", "column grow", el("div", "row change-bar", ...controls), element);
}

function stagePane(context: Context): HTMLElement {
  const position = chosenPosition(context);
  const stage = context.report.stages[position];
  if (!stage) return note("Nothing was compiled.");
  const changes = new Changes(context.lookup, position);
  const content = changes.after;

  const body = el("div", "column grow");
  const redraw: () => void = context.slot(body, (inner) =>
    stageBody(inner, stage, changes, () => redraw()),
  );
  const labels: [Choices["stageAs"], string][] = [
    ["code", "Code"],
    ["graph", "Graph"],
    ["edits", `Edits (${stage.edits.length})`],
  ];
  const chooser = tabs("segments", labels, context.choices.stageAs, (form) => {
    context.choices.stageAs = form;
    redraw();
  });
  const [before, after] = [changes.before?.graph?.nodes.length, content?.graph?.nodes.length];
  const earlier =
    before !== undefined && before !== after ? `${before.toLocaleString("en")} → ` : "";
  const facts = [
    isIdle(stage) && "changed nothing",
    after !== undefined && earlier + count(after, "operation"),
    stage.seconds > 0 && `took ${time(stage.seconds)}`,
  ];
  const copy = content?.text !== undefined && copyButton("Copy", () => content.text ?? "");
  const summary = el("span", "note grow clip", facts.filter(Boolean).join(" · "));
  return el("div", "column grow", el("div", "row", chooser, summary, copy), body);
}

export function stagesView(context: Context): HTMLElement {
  const { stages } = context.report;
  const pane = el("div", "column grow");
  const redraw = context.slot(pane, stagePane);

  const mark = () => {
    const chosen = chosenPosition(context);
    buttons.forEach((entry, i) => attrs(entry, { "aria-current": i === chosen }));
  };
  const buttons = stages.map((stage, position) => {
    const choose = () => {
      chooseStage(context, position);
      mark();
      redraw();
    };
    const changes = stage.edits.length > 0 && el("span", "badge", String(stage.edits.length));
    const classes = isIdle(stage) ? "stage idle" : "stage";
    const entry = button(classes, choose, el("span", "clip", stage.name), changes);
    return attrs(entry, { title: `${stage.name}: ${count(stage.edits.length, "change")}` });
  });
  mark();

  const phases = [...new Set(stages.map((stage) => stage.phase))].map((phase) =>
    section(phase, ...buttons.filter((_, i) => stages[i]?.phase === phase)),
  );
  const nav = ownKeys(el("nav", "stage-list", ...phases), (key) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[key];
    const next = step && buttons[chosenPosition(context) + step];
    if (next) next.focus();
    if (next) next.click();
    return step !== undefined;
  });
  requestAnimationFrame(() => {
    const { offsetTop = 0 } = buttons[chosenPosition(context)] ?? {};
    if (offsetTop > nav.clientHeight - 30) nav.scrollTop = offsetTop - nav.clientHeight / 2;
  });
  return el("div", "split grow", nav, pane);
}
