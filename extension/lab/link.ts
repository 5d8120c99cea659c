/** A notebook's connection to the hub in its kernel, across reloads and restarts. */
import type { CodeCellModel } from "@jupyterlab/cells";
import { NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import type { IOutputModel } from "@jupyterlab/rendermime";
import type { CommsOverSubshells, Kernel } from "@jupyterlab/services";
import type { CommHandler } from "@jupyterlab/services/lib/kernel/comm";
import { Signal } from "@lumino/signaling";
import { Connection, type Bundle, type Snapshot, type Update } from "../kernel/connection";
import type { Entry } from "../kernel/entry";
import { MIME_TYPE } from "./outputs";
import { loadViewer } from "./viewer";

const UPDATES = "thunderlab.updates";
const COMMANDS = "thunderlab.commands";

function outputsOf({ outputs }: CodeCellModel): IOutputModel[] {
  return Array.from({ length: outputs.length }, (_, i) => outputs.get(i));
}

export class Link {
  readonly changed = new Signal<this, void>(this);
  readonly connection = new Connection({
    changed: () => this.changed.emit(),
    store: (id, data) => this.store(id, data),
  });

  constructor(readonly notebook: NotebookPanel) {
    const { sessionContext } = notebook;
    sessionContext.kernelChanged.connect(() => void this.follow(), this);
    sessionContext.statusChanged.connect((_, status) => {
      if (["restarting", "autorestarting", "dead"].includes(status)) this.connection.close();
    }, this);
    notebook.disposed.connect(() => {
      this.connection.close();
      Signal.clearData(this);
    });
    void this.follow();
  }

  get cells(): CodeCellModel[] {
    const all = [...(this.notebook.model?.cells ?? [])];
    return all.filter((cell) => cell.type === "code") as CodeCellModel[];
  }

  /** The main entry of each of a cell's outputs. */
  shownIn(cell: CodeCellModel): Entry[] {
    return outputsOf(cell).flatMap((output) => this.mainOf(output) ?? []);
  }

  goTo(cell: CodeCellModel): void {
    const { content } = this.notebook;
    const index = content.widgets.findIndex((widget) => widget.model === cell);
    content.activeCellIndex = index;
    void content.scrollToItem(index);
  }

  readonly rerun = (entry: Entry): void => {
    const { content, sessionContext } = this.notebook;
    const cell = content.widgets.find(({ model }) => model.id === entry.summary.cell);
    if (cell) return void NotebookActions.runCells(content, [cell], sessionContext);
    entry.error = "The cell of this run is no longer in the notebook.";
    entry.announce("status");
  };

  private mainOf({ data }: IOutputModel): Entry | undefined {
    if (!(MIME_TYPE in data)) return undefined;
    try {
      return this.connection.restore(data[MIME_TYPE] as unknown as Snapshot)[0];
    } catch {
      return undefined; // The cell itself says that its output is damaged.
    }
  }

  /** So that what was measured after the cell ended is saved with the notebook. */
  private store(id: string, data: Bundle): void {
    for (const output of this.cells.flatMap(outputsOf)) {
      if (this.mainOf(output)?.summary.id !== id) continue;
      output.setData({ data: { ...output.data, ...data } as IOutputModel["data"] });
    }
  }

  private async follow(): Promise<void> {
    this.connection.close();
    const kernel = this.notebook.sessionContext.session?.kernel;
    if (!kernel?.handleComms) return;
    kernel.registerCommTarget(UPDATES, (updates) => void this.attach(kernel, updates));
    // After a reload the hub is already there. A kernel that goes away meanwhile has none.
    const reply = await kernel.requestCommInfo({ target_name: UPDATES }).catch(() => null);
    if (reply?.content.status !== "ok") return;
    for (const id of Object.keys(reply.content.comms)) {
      if (!kernel.hasComm(id)) await this.attach(kernel, kernel.createComm(UPDATES, id));
    }
  }

  private async attach(kernel: Kernel.IKernelConnection, updates: Kernel.IComm): Promise<void> {
    // The user has just loaded thunderlab, and will want the viewer next.
    void loadViewer().then((viewer) => viewer.warmUp());
    updates.onMsg = ({ content, buffers }) => {
      this.connection.receive(content.data as unknown as Update, buffers);
    };
    // On a subshell of its own, this one is answered while a cell runs. Cancel depends on that.
    const commands = kernel.createComm(COMMANDS) as CommHandler;
    // JupyterLab before 4.4 has no subshells, and so lacks the enum.
    commands.commsOverSubshells = "perCommTarget" as CommsOverSubshells;
    await kernel.info;
    if (kernel.supportsSubshells) await commands.subshellStarted;
    if (commands.isDisposed) return;
    commands.open();
    this.connection.open((request) => commands.isDisposed || commands.send(request));
  }
}
