/** Time, memory and error side by side, with a row for each transform. */
import type { Context } from "../context";
import { attrs, el, note, type Child } from "../dom";
import { bytes, spread, time } from "../format";
import type { Trial } from "../schema";
import { applyButton, isIdle, remark, TONES } from "./trials";

/** The error's bar is logarithmic, from about f32's rounding up to no correct digit. */
const ERROR_DECADES = 8;

function errorText(error: number | null): string {
  return error === null ? "not finite" : error === 0 ? "0" : error.toExponential(1);
}

function errorShare(error: number | null): number {
  return error === null ? 1 : Math.min(Math.max(1 + Math.log10(error) / ERROR_DECADES, 0), 1);
}

/** `mark` is where the tuned program's bar ends. Both are shares of the column. */
function bar(share: number, mark: number, tone: string, ...label: Child[]): HTMLElement {
  const track = el("div", `trade-bar ${tone}`);
  track.style.setProperty("--share", `${share * 100}%`);
  track.style.setProperty("--mark", `${mark * 100}%`);
  return attrs(el("div", "", track, el("div", "trade-label", ...label)), { role: "cell" });
}

/** Each row took turns with the tuned program, so only their ratio compares across rows. */
function ratio({ time: own, against }: Trial): number {
  return own && against ? own.median / against.median : 1;
}

function worstError({ error = 0, gradient_error: ofGradients = 0 }: Trial): number | null {
  return error === null || ofGradients === null ? null : Math.max(error, ofGradients);
}

export function tradeoffChart(context: Context, trials: Trial[]): HTMLElement {
  const measured = trials.filter((trial) => trial.time);
  const slowest = Math.max(...measured.map(ratio));
  const largest = Math.max(1, ...measured.map(({ peak = 0 }) => peak));
  const [base] = trials;
  const basePeak = base?.peak ?? 0;
  const baseError = base ? errorShare(worstError(base)) : 0;

  const cells = (trial: Trial): HTMLElement[] => {
    const { time: own, against, peak = 0, error = 0, gradient_error: ofGradients } = trial;
    if (!own) return [attrs(el("div", "trade-remark", remark(trial)), { role: "cell" })];
    const tone = TONES[trial.outcome];
    const isAlike = !basePeak || bytes(peak) === bytes(basePeak);
    const sizeTone = isAlike ? "" : peak < basePeak ? "good" : "warning";
    const more = `${bytes(Math.abs(peak - basePeak))} ${peak < basePeak ? "less" : "more"}`;
    const errorTone = trial.matches ? "" : "warning";
    const toned = (name: string, text: string) => el("span", `toned ${name}`, text);
    const figures = against
      ? [toned(tone, trial.difference), note(`${time(own.median)} vs ${time(against.median)}`)]
      : [time(own.median)];
    const timeBar = bar(ratio(trial) / slowest, 1 / slowest, tone, ...figures);
    const hint = spread(own) + (against ? `, in turns with ${spread(against)} as tuned` : "");
    return [
      attrs(timeBar, { title: hint }),
      bar(
        peak / largest,
        basePeak / largest,
        sizeTone,
        el("span", "", bytes(peak)),
        !isAlike && toned(sizeTone, more),
      ),
      bar(
        errorShare(worstError(trial)),
        baseError,
        errorTone,
        el("span", "", errorText(error)),
        ofGradients !== undefined && el("span", "", `gradients ${errorText(ofGradients)}`),
        !trial.matches && toned(errorTone, "beyond rounding"),
      ),
    ];
  };
  const row = (trial: Trial) => {
    const name = attrs(el("div", "trade-name", trial.label), { role: "rowheader" });
    const pick = attrs(el("div", "number", trial.time && applyButton(context, trial)), {
      role: "cell",
    });
    const warning = trial.time && trial.fault && el("div", "trade-warning note", trial.fault);
    return attrs(el("div", "trade-row", name, ...cells(trial), pick, warning), { role: "row" });
  };
  const headings = ["", "Time", "Peak memory", "Error against eager (log)", ""].map((heading) =>
    attrs(el("div", "note", heading), { role: "columnheader" }),
  );
  const head = attrs(el("div", "trade-row", ...headings), { role: "row" });
  const chart = el("div", "trade-chart", head, ...trials.filter((t) => !isIdle(t)).map(row));
  const idle = trials.filter(isIdle).map(({ label }) => label);
  const trains = trials.some((trial) => trial.gradient_error !== undefined);
  return el(
    "div",
    "column",
    attrs(chart, { role: "table", "aria-label": "Time, memory and error" }),
    note(
      "Shorter is better, and the tick marks the tuned program. The figures are this call's.",
      trains && " A replay updates no weight, so it leaves out remaking any copies of them.",
      idle.length > 0 && ` These change nothing in it: ${idle.join(", ")}.`,
    ),
  );
}
