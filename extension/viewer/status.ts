/** Progress, errors and staleness, for the viewer and the sidebar. */
import type { Entry } from "../kernel/entry";
import { attrs, button, el, fill } from "./dom";

export class Status {
  readonly progress: HTMLElement;
  readonly notices = attrs(el("div"), { "aria-live": "polite" });
  private readonly bar = attrs(el("progress"), { max: 1 });
  private readonly label = el("span", "clip");

  constructor(private readonly entry: Entry) {
    const cancel = button("link", () => entry.send?.({ action: "cancel" }), "Cancel");
    this.progress = el("div", "progress", this.bar, this.label, cancel);
    this.update();
  }

  update(): void {
    const { entry } = this;
    const { progress, error, staleness } = entry;
    this.progress.hidden = !progress;
    this.label.textContent = progress?.label ?? "";
    if (progress?.fraction) this.bar.value = progress.fraction;
    else this.bar.removeAttribute("value");
    const latest =
      !entry.obstacle &&
      button("link", () => entry.command({ action: "measure" }), "Show the latest");
    fill(
      this.notices,
      error && attrs(el("div", "banner error", error), { role: "alert" }),
      staleness && !progress && el("div", "banner stale", staleness, latest),
    );
  }
}
