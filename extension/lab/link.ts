/** A notebook's connection to the hub in its kernel, across reloads and restarts. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import { CommsOverSubshells, type Kernel } from "@jupyterlab/services";
import type { CommHandler } from "@jupyterlab/services/lib/kernel/comm";
import { Signal } from "@lumino/signaling";
import { Connection, type Update } from "../kernel/connection";
import { loadViewer } from "./viewer";

const UPDATES = "thunderlab.updates";
const COMMANDS = "thunderlab.commands";

export class Link {
  readonly changed = new Signal<this, void>(this);
  readonly connection = new Connection(() => this.changed.emit());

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
    commands.commsOverSubshells = CommsOverSubshells.PerCommTarget;
    await kernel.info;
    if (kernel.supportsSubshells) await commands.subshellStarted;
    if (commands.isDisposed) return;
    commands.open();
    this.connection.open((request) => commands.isDisposed || commands.send(request));
  }
}
