/** The timeline, and under it the chosen step: its parts, its events and its calls. */
import type { Context } from "../context";
import { attrs, button, el, iconButton, list, note, table, type Child } from "../dom";
import { time } from "../format";
import type { Run, Steps } from "../schema";
import { callLink, callTime } from "./call_list";
import { barName, barOf, kindsOf, MARKS, marksOf, symbol, type Mark } from "./marks";
import { breakdown, PARTS, total } from "./parts";
import { hasMeans, timeline } from "./timeline";

function markRow(context: Context, mark: Mark, place: Child): HTMLElement {
  const { label, tone } = MARKS[mark.kind];
  const line = context.lineLink(mark.line);
  return el(
    "div",
    "run-event",
    symbol(mark.kind),
    el(
      "div",
      "",
      place,
      el("b", `toned ${tone}`, label),
      mark.function && el("span", "faint", ` of ${mark.function}`),
      mark.message && `: ${mark.message} `,
      line,
      mark.advice && note(mark.advice),
    ),
  );
}

function stepDetails(context: Context, run: Run, bar: Steps, close: () => void): HTMLElement {
  const marks = marksOf(run).filter(({ step }) => run.timeline[barOf(run, step)] === bar);
  const whole = time(total(bar.seconds));
  const figure = bar.count > 1 ? `${whole} in all, the longest ${time(bar.longest)}` : whole;
  const calls = table(["Compiled call", ">Calls", ">Time"], bar.calls, (each) => [
    callLink(context, each.call),
    each.calls.toLocaleString("en"),
    callTime(each.seconds),
  ]);
  const panel = el(
    "div",
    "step-details",
    el(
      "div",
      "row spread",
      el("span", "", el("b", "", barName(bar)), " ", el("span", "faint", figure)),
      iconButton("✕", "Close this step", close),
    ),
    breakdown(PARTS, bar.seconds),
    marks.length > 0 &&
      list(
        marks,
        (mark) => markRow(context, mark, bar.count > 1 && el("span", "", `Step ${mark.step}, `)),
        5,
      ),
    bar.calls.length ? calls : note("No compiled call was made here."),
  );
  return attrs(panel, { role: "region", "aria-label": barName(bar) });
}

/** With no step chosen: what went wrong, and where. The first NaN has its own place above. */
function notableEvents(context: Context, run: Run, choose?: (position: number) => void) {
  const marks = run.events.filter(({ kind }) => kind !== "compile");
  const place = ({ step }: Mark) => {
    const name = step < run.steps ? `Step ${step.toLocaleString("en")}` : "After the last step";
    return (
      choose &&
      el(
        "span",
        "",
        button("link", () => choose(barOf(run, step)), name),
        ", ",
      )
    );
  };
  return marks.length > 0 && list(marks, (mark) => markRow(context, mark, place(mark)), 3);
}

function key(run: Run, showsEager: boolean): HTMLElement {
  const items = kindsOf(marksOf(run)).map((kind) =>
    el("span", "", symbol(kind), ` ${MARKS[kind].label}`),
  );
  const { estimate } = run;
  const eager =
    showsEager &&
    estimate &&
    attrs(el("span", "", el("span", "dash"), `eager, estimated: ${time(estimate.eager_step)}`), {
      title: estimate.note,
    });
  return el("div", "legend", eager, ...items);
}

export function stepsSection(context: Context, run: Run) {
  const { choices } = context;
  const choose = (position: number | null) => {
    choices.step = position;
    plot.select(position);
    redraw();
  };
  const plot = timeline(run, choices.step, choose);
  const details = el("div");
  const redraw = context.slot(details, (inner) => {
    const bar = run.timeline[choices.step ?? -1];
    return bar
      ? stepDetails(inner, run, bar, () => choose(null))
      : el("div", "", notableEvents(inner, run, choose));
  });
  const heading = el(
    "div",
    "heading row",
    hasMeans(run) ? "Mean time per step" : "Time per step",
    key(run, plot.showsEager),
  );
  // One step would only repeat the bar above it.
  const element =
    run.steps > 1
      ? el("section", "section", heading, plot.element, details)
      : notableEvents(context, run);
  const showStep = (step: number) => {
    choose(barOf(run, step));
    details.scrollIntoView({ block: "nearest" });
  };
  return { element, showStep };
}
