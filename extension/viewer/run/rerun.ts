/** Buttons that run the cell again, in front ends that can. */
import type { Context } from "../context";
import { button, el, note } from "../dom";

export function rerunButton(context: Context, label: string): HTMLElement | undefined {
  const { entry, rerun } = context.host;
  return rerun && context.needsKernel(button("link", () => rerun(entry), label));
}

/** On a GPU, finding the operation takes a run that waits for the device at each check. */
export function catchButton(context: Context): HTMLElement {
  const { entry, rerun } = context.host;
  if (!rerun) {
    return note("To find the operation, run it again with ", el("code", "", "--catch-nan"), ".");
  }
  const control = button(
    "button primary",
    // The command and the cell travel on different channels, so the cell waits for the answer.
    () => entry.commandThen({ action: "catch_nan" }, () => rerun(entry)),
    "Rerun and catch it",
  );
  return context.needsKernel(control);
}
