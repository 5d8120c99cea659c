/** What did this pass change? */
import { codeView, traceRows } from "../code";
import type { Choices, Context } from "../context";
import { attrs, button, copyButton, el, list, note, section, tabs } from "../dom";
import { count, time } from "../format";
import { graphView } from "../graph/canvas";
import type { Stage } from "../schema";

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

function isIdle(stage: Stage): boolean {
  return stage.text === undefined && !stage.omitted;
}

function nodeLinks(context: Context, ids: number[]): HTMLElement {
  const links = ids.slice(0, MOST_LINKS).map((id) => context.nodeLink(id));
  const more = ids.length > MOST_LINKS && `and ${ids.length - MOST_LINKS} more`;
  return el("span", "links", ...links, more);
}

function edits(context: Context, stage: Stage): HTMLElement {
  if (stage.edits.length === 0) return el("div", "page", note("This stage records no edits."));
  const rows = list(stage.edits, ({ removed, added, reason }) =>
    el(
      "div",
      "edit",
      el(
        "div",
        "",
        reason,
        " ",
        el("span", "faint", context.lookup.place(removed[0] ?? added[0] ?? -1)),
      ),
      removed.length > 0 && el("div", "removed", "− ", nodeLinks(context, removed)),
      added.length > 0 && el("div", "added", "+ ", nodeLinks(context, added)),
    ),
  );
  return el("div", "page", rows);
}

function stageBody(context: Context, stage: Stage, content: Stage | undefined): HTMLElement {
  const { stageAs } = context.choices;
  if (stageAs === "edits") return edits(context, stage);
  if (!content || content.omitted) {
    return el(
      "div",
      "page",
      note("The saved notebook leaves this stage out. Run the cell to see it."),
    );
  }
  if (stageAs === "graph") return graphView(context, content.graph);
  const added = new Set(stage.edits.flatMap((edit) => edit.added));
  return codeView(context, traceRows(context, content, added));
}

function stagePane(context: Context): HTMLElement {
  const position = chosenPosition(context);
  const stage = context.report.stages[position];
  if (!stage) return note("Nothing was compiled.");
  const content = context.lookup.content(position);
  const body = el("div", "column grow");
  const redraw = context.slot(body, (inner) => stageBody(inner, stage, content));
  const labels: [Choices["stageAs"], string][] = [
    ["code", "Code"],
    ["graph", "Graph"],
    ["edits", `Edits (${stage.edits.length})`],
  ];
  const chooser = tabs("segments", labels, context.choices.stageAs, (form) => {
    context.choices.stageAs = form;
    redraw();
  });
  const facts = [
    isIdle(stage) && "changed nothing",
    content?.graph && count(content.graph.nodes.length, "operation"),
    stage.seconds > 0 && `took ${time(stage.seconds)}`,
  ];
  const copy = content?.text !== undefined && copyButton("Copy", () => content.text ?? "");
  const bar = el(
    "div",
    "row",
    chooser,
    el("span", "note grow clip", facts.filter(Boolean).join(" · ")),
    copy,
  );
  return el("div", "column grow", bar, body);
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
    const entry = button(
      isIdle(stage) ? "stage idle" : "stage",
      choose,
      el("span", "clip", stage.name),
      changes,
    );
    return attrs(entry, { title: `${stage.name}: ${count(stage.edits.length, "change")}` });
  });
  mark();
  const phases = [...new Set(stages.map((stage) => stage.phase))].map((phase) =>
    section(phase, ...buttons.filter((_, i) => stages[i]?.phase === phase)),
  );
  const nav = el("nav", "stage-list", ...phases);
  requestAnimationFrame(() => {
    const { offsetTop = 0 } = buttons[chosenPosition(context)] ?? {};
    if (offsetTop > nav.clientHeight - 30) nav.scrollTop = offsetTop - nav.clientHeight / 2;
  });
  return el("div", "split grow", nav, pane);
}
