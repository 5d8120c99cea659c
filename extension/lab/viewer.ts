import { importViewer, type Viewer } from "../kernel/loader";

let loading: Promise<Viewer> | undefined;

/** The viewer is large, so JupyterLab fetches it only when there is something to show. */
export function loadViewer(): Promise<Viewer> {
  return (loading ??= import("../../thunderlab/static/viewer.js.gz").then((bundle) =>
    importViewer(bundle.default),
  ));
}
