/** The candidates of a tuning, and what became of each. */
import type { Context } from "../context";
import { attrs, el, note, table, type Child } from "../dom";
import { count, spread, time } from "../format";
import type { Trial } from "../schema";

export const TONES: Record<Trial["outcome"], string> = {
  faster: "good",
  slower: "warning",
  same: "",
  withheld: "",
  wrong: "bad",
  failed: "bad",
  idle: "",
  "not tried": "",
};

const WORDS: Record<Trial["outcome"], string> = {
  faster: "New best",
  slower: "",
  same: "",
  withheld: "Not kept",
  wrong: "Wrong",
  failed: "Failed",
  idle: "",
  "not tried": "Not tried",
};

export function isIdle({ outcome }: Trial): boolean {
  return outcome === "idle";
}

export function remark({ outcome, reason, fault }: Trial): HTMLElement {
  const [word, why] = [WORDS[outcome], [reason, fault].filter(Boolean).join("; ")];
  const heading = word && el("b", `toned ${TONES[outcome]}`, word);
  return el("span", "", heading, word && why && ": ", el("span", "faint", why));
}

export function applyButton(context: Context, trial: Trial): HTMLElement {
  const { label, executors, transforms, in_use: isInUse } = trial;
  if (isInUse) return el("span", "tag", "in use");
  const apply = context.action("Apply", { action: "set_up", executors, transforms });
  return attrs(apply, { "aria-label": `Apply ${label}` });
}

export function trialsTable(context: Context, trials: Trial[]): HTMLElement {
  const idle = trials.filter(isIdle);
  const cells = (trial: Trial): Child[] => [
    attrs(el("span", "nowrap", trial.label), { title: trial.executors.join(", ") }),
    trial.time && attrs(el("span", "", time(trial.time.median)), { title: spread(trial.time) }),
    trial.against &&
      attrs(el("span", "", time(trial.against.median)), { title: spread(trial.against) }),
    el("span", `nowrap toned ${TONES[trial.outcome]}`, trial.difference),
    remark(trial),
    trial.outcome === "withheld" && applyButton(context, trial),
  ];
  const shown = trials.filter((trial) => !isIdle(trial));
  const headings = ["Candidate", ">Time", ">Best before it", "Difference", "", ">"];
  const labels = idle.map(({ label }) => label).join(", ");
  return el(
    "div",
    "column trials",
    shown.length > 0 && table(headings, shown, cells),
    idle.length > 0 && note(`${count(idle.length, "candidate")} gave nothing new: ${labels}.`),
  );
}
