/** Runs Graphviz off the page's thread. */
import { instance } from "@viz-js/viz";

const graphviz = instance();

onmessage = async ({ data: dot }: MessageEvent<string>) => {
  try {
    postMessage({ svg: (await graphviz).renderString(dot, { format: "svg" }) });
  } catch (error) {
    postMessage({ error: String(error) });
  }
};
