/** Runs Graphviz off the page's thread. */
import { instance } from "@viz-js/viz";
import type { Job } from "./layout";

const graphviz = instance();

onmessage = async ({ data: { dot, format } }: MessageEvent<Job>) => {
  try {
    postMessage({ text: (await graphviz).renderString(dot, { format }) });
  } catch (error) {
    postMessage({ error: String(error) });
  }
};
