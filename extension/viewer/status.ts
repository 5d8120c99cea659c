/** Progress, errors and staleness, for the viewer and the sidebar. */
import type { Run } from "../kernel/run";
import { attrs, button, el, fill } from "./dom";

export class Status {
  readonly progress: HTMLElement;
  readonly notices = attrs(el("div"), { "aria-live": "polite" });
  private readonly bar = attrs(el("progress"), { max: 1 });
  private readonly label = el("span", "clip");

  constructor(private readonly run: Run) {
    const cancel = button("link", () => run.send?.({ action: "cancel" }), "Cancel");
    this.progress = el("div", "progress", this.bar, this.label, cancel);
    this.update();
  }

  update(): void {
    const { run } = this;
    const { progress, error, staleness } = run;
    this.progress.hidden = !progress;
    this.label.textContent = progress?.label ?? "";
    if (progress?.fraction) this.bar.value = progress.fraction;
    else this.bar.removeAttribute("value");
    const latest =
      run.send && button("link", () => run.command({ action: "measure" }), "Show the latest");
    fill(
      this.notices,
      error && attrs(el("div", "banner error", error), { role: "alert" }),
      staleness && !progress && el("div", "banner stale", staleness, latest),
    );
  }
}
