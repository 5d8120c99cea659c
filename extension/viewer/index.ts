/** The viewer bundle: what a cell, JupyterLab and a saved page can mount. */
import { Run } from "../kernel/run";
import { loadPlotly } from "./charts";
import type { Choices } from "./context";
import { messageOf, parseReport, unpack } from "./document";
import { attrs, el, fill } from "./dom";
import { layOut, startWorker } from "./graph/layout";
import type { Target } from "./schema";
import { Shell, type Options } from "./shell";
import { addStyle } from "./theme";

export { Connection } from "../kernel/connection";

/** Starts Graphviz and Plotly ahead of their first use. */
export function warmUp(): void {
  void layOut("digraph { a -> b }").then(loadPlotly, () => undefined);
}

/** Returns its cleanup. */
export function mount(element: HTMLElement, runs: Run[], options: Options): () => void {
  const [first, ...rest] = runs;
  if (!first) return () => undefined;
  startWorker();
  addStyle(element);
  const root = attrs(el("div", `root viewer in-${options.place}`), { tabindex: -1 });
  fill(element, root);
  const shell = new Shell(root, [first, ...rest], options);
  return () => shell.dispose();
}

interface State {
  choices?: Partial<Choices>;
  selection?: Target;
}

/** Shows a report's JSON, or why it cannot be shown. */
export function mountText(element: HTMLElement, text: string, state: State = {}): () => void {
  try {
    const run = Run.ofReport(parseReport(text));
    run.selection = state.selection ?? {};
    return mount(element, [run], { place: "page", choices: state.choices });
  } catch (error) {
    addStyle(element);
    fill(
      element,
      el("div", "root", attrs(el("div", "banner error", messageOf(error)), { role: "alert" })),
    );
    return () => undefined;
  }
}

/** Called by `page.html`. */
export async function mountPage(report: string, state: string): Promise<void> {
  mountText(document.body, await unpack(report), JSON.parse(await unpack(state)) as State);
  document.title = `${document.querySelector(".tl-name")?.textContent ?? "Report"} · thunderlab`;
}
