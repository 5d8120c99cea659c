/**
 * The anywidget, for front ends without the JupyterLab extension. Notebooks save this module
 * with every widget, so it is only a stub that asks the kernel for the viewer.
 */
import type { Request, Update } from "./connection";
import { importViewer, type Viewer } from "./loader";
import type { Summary } from "./entry";

type Listener = (message: Update | { type: "bundle" }, buffers: DataView<ArrayBuffer>[]) => void;

interface Model {
  get(trait: "summary_html"): string;
  get(trait: "runs"): Summary[];
  on(event: "msg:custom", listener: Listener): void;
  off(event: "msg:custom", listener: Listener): void;
  send(request: Request | { action: "bundle" }): void;
}

const page = globalThis as { thunderlabViewer?: Promise<Viewer> };

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  // Escaped by the kernel. It stays where no kernel answers, as in an exported notebook.
  el.innerHTML = model.get("summary_html");
  let listener: Listener = (message, [bundle]) => {
    if (message.type === "bundle" && bundle) {
      void (page.thunderlabViewer ??= importViewer(bundle)).then(start);
    }
  };
  const dispatch: Listener = (message, buffers) => listener(message, buffers);
  let unmount: (() => void) | undefined;

  function start(viewer: Viewer): void {
    if (unmount) return;
    const connection = new viewer.Connection();
    listener = (message, buffers) => {
      if (message.type !== "bundle") connection.receive(message, buffers);
    };
    const entries = model.get("runs").map((summary) => connection.entry(summary));
    unmount = viewer.mount(el, entries, { place: "cell" });
    connection.open((request) => model.send(request));
  }

  model.on("msg:custom", dispatch);
  if (page.thunderlabViewer) void page.thunderlabViewer.then(start);
  else model.send({ action: "bundle" });
  return () => {
    model.off("msg:custom", dispatch);
    unmount?.();
  };
}

export default { render };
