/** The viewer bundle: what a cell, JupyterLab and a saved page can mount. */
import { Entry } from "../kernel/entry";
import { Calls } from "./calls";
import { loadPlotly } from "./charts";
import { isRunView, type Choices } from "./context";
import { messageOf, parseComparison, parseReport, unpack } from "./document";
import { attrs, el, fill } from "./dom";
import { layOut, startWorker } from "./graph/layout";
import { comparisonPage } from "./run/changes";
import type { Target } from "./schema";
import { Shell, type Options } from "./shell";
import { addStyle } from "./theme";

export { unpack };
export { Connection } from "../kernel/connection";

/** Starts Graphviz and Plotly ahead of their first use. */
export function warmUp(): void {
  void layOut("digraph { a -> b }").then(loadPlotly, () => undefined);
}

/** Returns its cleanup. */
export function mount(element: HTMLElement, entries: Entry[], options: Options): () => void {
  const [first, ...rest] = entries;
  if (!first) return () => undefined;
  startWorker();
  addStyle(element);
  const root = attrs(el("div", `root viewer in-${options.place}`), { tabindex: -1 });
  fill(element, root);
  const shell = new Shell(root, [first, ...rest], options);
  return () => shell.dispose();
}

function showError(element: HTMLElement, error: unknown): void {
  addStyle(element);
  const banner = attrs(el("div", "banner error", messageOf(error)), { role: "alert" });
  fill(element, el("div", "root", banner));
}

/** Shows a comparison of two runs, or why it cannot be shown. */
export function mountComparison(element: HTMLElement, data: unknown, place: Options["place"]) {
  try {
    const page = el("div", "main", comparisonPage(parseComparison(data)));
    addStyle(element);
    fill(element, el("div", `root viewer on-run in-${place}`, el("div", "body", page)));
  } catch (error) {
    showError(element, error);
  }
  return () => undefined;
}

interface State {
  choices?: Partial<Choices>;
  selection?: Target;
}

/** Shows a report's JSON, or why it cannot be shown. */
export function mountText(element: HTMLElement, text: string, state: State = {}): () => void {
  try {
    const { choices, selection = {} } = state;
    const calls = new Calls([Entry.ofReport(parseReport(text))]);
    const onRun = isRunView(choices?.view ?? "run");
    ((onRun ? undefined : calls.entry(choices?.call ?? null)) ?? calls.main).selection = selection;
    return mount(element, calls.entries, { place: "page", choices });
  } catch (error) {
    showError(element, error);
    return () => undefined;
  }
}

/** Called by `page.html`. */
export async function mountPage(report: string, state: string): Promise<void> {
  mountText(document.body, await unpack(report), JSON.parse(await unpack(state)) as State);
  document.title = `${document.querySelector(".tl-name")?.textContent ?? "Report"} · thunderlab`;
}
