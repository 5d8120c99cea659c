/** Runs `thunderlab.load` for the file browser. A kernel does it, so the server imports no torch. */
import { KernelMessage, type ServiceManager } from "@jupyterlab/services";

/** `thunderlab/jupyter/files.py` sends it. */
const MIME_TYPE = "application/vnd.thunderlab.packed-report";

function code(names: string[]): string {
  // A kernel imports from its folder, and opening a file must not run the scripts beside it.
  return `import sys
sys.path[:] = filter(None, sys.path)
from thunderlab.jupyter.files import send_report
send_report(${JSON.stringify(names)})`;
}

/** The packed report of `paths`, which are in one folder. The kernel ends with the call. */
export async function loadInKernel(
  { sessions, kernelspecs, contents }: ServiceManager.IManager,
  paths: string[],
  signal: AbortSignal,
): Promise<string> {
  await kernelspecs.ready;
  // The server's own environment, where this extension was installed, is "python3".
  const name = kernelspecs.specs?.kernelspecs.python3?.name ?? kernelspecs.specs?.default;
  const session = await sessions.startNew(
    {
      path: `${contents.localPath(paths[0] ?? "")}-${Math.random().toString(36).slice(2)}`,
      name: "thunderlab",
      type: "thunderlab",
      kernel: { name },
    },
    { kernelConnectionOptions: { handleComms: false } },
  );
  try {
    const { kernel } = session;
    if (!kernel || signal.aborted) throw new Error("No kernel was started to read the file.");
    const names = paths.map((path) => contents.localPath(path).replace(/^.*\//, ""));
    const future = kernel.requestExecute({ code: code(names), store_history: false });
    signal.addEventListener("abort", () => future.dispose());
    let packed: unknown;
    future.onIOPub = (message) => {
      if (KernelMessage.isDisplayDataMsg(message)) packed ??= message.content.data[MIME_TYPE];
    };
    const { content } = await future.done.catch(() => {
      throw new Error("The kernel died while it read the file. It may have run out of memory.");
    });
    if (typeof packed === "string") return packed;
    const { ename = "", evalue = "it sent nothing" } = content.status === "error" ? content : {};
    throw new Error(
      ename === "ValueError" ? evalue : `The kernel "${name}" could not read the file: ${evalue}`,
    );
  } finally {
    void session.shutdown().catch(() => undefined); // The user may have shut it down already.
  }
}
