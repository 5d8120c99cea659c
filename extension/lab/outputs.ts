/** Widgets that hold the viewer: a cell's output, a tab, and a report file. */
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import type { Connection, Snapshot } from "../kernel/connection";
import type { Viewer } from "../kernel/loader";
import { messageOf } from "../viewer/document";
import type { Options } from "../viewer/shell";
import { loadViewer } from "./viewer";

export const MIME_TYPE = "application/vnd.thunderlab.report+json";
const COMPARISON_MIME_TYPE = "application/vnd.thunderlab.comparison+json";

type Actions = Pick<Options, "openLarge" | "rerun">;

export class ViewerWidget extends Widget {
  private unmount: (() => void) | undefined;

  async display(mount: (viewer: Viewer) => () => void): Promise<void> {
    try {
      const viewer = await loadViewer();
      if (this.isDisposed) return;
      this.unmount?.();
      this.unmount = mount(viewer);
    } catch (error) {
      this.node.textContent = `thunderlab cannot show this result: ${messageOf(error)}`;
    }
  }

  override dispose(): void {
    this.unmount?.();
    super.dispose();
  }
}

class Output extends ViewerWidget implements IRenderMime.IRenderer {
  private shown = "";

  constructor(
    private readonly connection: Connection,
    private readonly actions: Actions,
  ) {
    super();
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const { connection, actions, node } = this;
    const snapshot = model.data[MIME_TYPE] as unknown as Snapshot;
    // The kernel updates an output once it has measured, which must not reset what is in view.
    const ids = JSON.stringify(snapshot, ["runs", "summary", "id"]);
    if (ids === this.shown) {
      connection.restore(snapshot);
      return Promise.resolve();
    }
    this.shown = ids;
    return this.display((viewer) =>
      viewer.mount(node, connection.restore(snapshot), { place: "cell", ...actions }),
    );
  }
}

class ComparisonOutput extends ViewerWidget implements IRenderMime.IRenderer {
  renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    return this.display((viewer) =>
      viewer.mountComparison(this.node, data[COMPARISON_MIME_TYPE], "cell"),
    );
  }
}

export function outputFactory(
  connection: Connection,
  actions: Actions,
): IRenderMime.IRendererFactory {
  // Safe in untrusted notebooks: a report is validated data, and is never run or read as markup.
  return {
    safe: true,
    mimeTypes: [MIME_TYPE, COMPARISON_MIME_TYPE],
    createRenderer: ({ mimeType }) =>
      mimeType === MIME_TYPE ? new Output(connection, actions) : new ComparisonOutput(),
  };
}
