import type { Run } from "../kernel/run";
import { attrs, button, el, type Child } from "./dom";

/** Progress, errors and staleness, for the viewer and the sidebar. */
export function statusParts(run: Run): Child[] {
  const { progress, error, staleness } = run;
  if (progress) {
    const bar = attrs(el("progress"), { max: 1, value: progress.fraction ?? undefined });
    const cancel = button("link", () => run.send?.({ action: "cancel" }), "Cancel");
    // Progress redraws this button so often that a whole click might not land on one.
    cancel.addEventListener("pointerdown", () => cancel.click());
    return [el("div", "banner progress", bar, el("span", "clip", progress.label), cancel)];
  }
  const update =
    run.send && button("link", () => run.command({ action: "measure" }), "Show the latest");
  return [
    error && attrs(el("div", "banner error", error), { role: "alert" }),
    staleness && el("div", "banner stale", staleness, update),
  ];
}
