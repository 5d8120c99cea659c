/** Runs Graphviz on one graph at a time, in a worker that is replaced if it fails or is cancelled. */

const PATIENCE_MS = 30_000;
const REMEMBERED = 20;

export interface Job {
  dot: string;
  format: "svg" | "json0";
}

let workerUrl: string | undefined;
let worker: Worker | undefined;
let queue: Promise<unknown> = Promise.resolve();
const finished = new Map<string, string>();

/** Graphviz takes a moment to start, so the viewer calls this before it needs a graph. */
export function startWorker(): Worker {
  workerUrl ??= URL.createObjectURL(new Blob([LAYOUT_WORKER], { type: "text/javascript" }));
  return (worker ??= new Worker(workerUrl));
}

function runWorker(job: Job, signal?: AbortSignal): Promise<string> {
  signal?.throwIfAborted();
  const running = startWorker();
  return new Promise((resolve, reject) => {
    const settle = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", cancel);
    };
    const fail = (reason: string) => {
      settle();
      running.terminate();
      worker = undefined;
      reject(new Error(reason));
    };
    // A short layout is let finish, which is quicker than starting Graphviz again.
    const cancel = () => {
      clearTimeout(timer);
      timer = setTimeout(() => fail("The layout was cancelled."), 1000);
    };
    let timer = setTimeout(() => fail("The layout took too long: fold some modules."), PATIENCE_MS);
    signal?.addEventListener("abort", cancel);
    running.onerror = (event) => fail(`Graphviz failed: ${event.message}`);
    running.onmessage = ({ data }: MessageEvent<{ text?: string; error?: string }>) => {
      if (data.text === undefined) return fail(`Graphviz failed: ${data.error ?? ""}`);
      settle();
      resolve(data.text);
    };
    running.postMessage(job);
  });
}

export async function layOut(
  dot: string,
  format: Job["format"] = "svg",
  signal?: AbortSignal,
): Promise<string> {
  const known = finished.get(format + dot);
  if (known) return known;
  const result = queue.then(() => runWorker({ dot, format }, signal));
  queue = result.catch(() => undefined);
  const text = await result;
  finished.set(format + dot, text);
  for (const old of [...finished.keys()].slice(0, -REMEMBERED)) finished.delete(old);
  return text;
}
