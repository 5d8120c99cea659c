/** Plotly charts that take part in the selection. The style sheet themes their text. */
import type { Layout, Trace } from "plotly.js/lib/core";
import type { Context } from "./context";
import { el } from "./dom";
import type { Target } from "./schema";

/** Evaluated on first use, so that the first screen does not wait for it. */
export const loadPlotly = async () => (await import("./plotly")).default;

export const COLOURS = {
  forward: "#4c8dd6",
  backward: "#a078d0",
  optimizer: "#d4737f",
  other: "#98a1ab",
  lit: "#f2a93b",
  grid: "rgba(128, 128, 128, 0.2)",
};

export const MEMORY_KINDS = [
  { kind: "weights", label: "Weights", colour: "#4fa596" },
  { kind: "optimizer", label: "Optimizer state", colour: COLOURS.optimizer },
  { kind: "gradients", label: "Gradients", colour: COLOURS.backward },
  { kind: "activations", label: "Activations", colour: COLOURS.forward },
] as const;

/** Plotly reads labels as a subset of HTML. */
export function literal(...lines: string[]): string {
  const escape = (text: string) =>
    text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  return lines.filter(Boolean).map(escape).join("<br>");
}

export interface Series {
  trace: Trace;
  /** What each point selects. */
  targets?: (Target | undefined)[];
  colour?: string | string[];
}

export function axis(title: string, more: Layout = {}): Layout {
  const look = { gridcolor: COLOURS.grid, zeroline: false, automargin: true };
  return { title: { text: title, standoff: 6 }, ...look, ...more };
}

export function chart(context: Context, series: Series[], layout: Layout, height: number) {
  const element = el("div", "chart");
  element.style.height = `${height}px`;

  const traces = () =>
    series.map(({ trace, targets, colour }) => {
      if (!targets) return trace;
      const colours = targets.map((target, i) => {
        if (target && context.isLit(target)) return COLOURS.lit;
        return Array.isArray(colour) ? colour[i] : colour;
      });
      return {
        hoverinfo: "text",
        ...trace,
        marker: { ...(trace.marker as object), color: colours },
      };
    });

  let listening = false;
  async function draw(): Promise<void> {
    const Plotly = await loadPlotly();
    if (element.clientWidth === 0) return;
    const frame = {
      width: element.clientWidth,
      height,
      margin: { l: 8, r: 16, t: 8, b: 8 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(element).fontFamily, size: 11 },
      hoverlabel: {
        bgcolor: "#2b3038",
        bordercolor: "#2b3038",
        font: { color: "#fff" },
        align: "left",
      },
      hovermode: "closest",
      showlegend: false,
      uirevision: "kept",
    };
    const config = { displayModeBar: false, typesetMath: false, showTips: false };
    const plot = await Plotly.react(element, traces(), { ...frame, ...layout }, config);
    if (listening) return;
    listening = true;
    plot.on("plotly_click", ({ points: [point], event }) => {
      const target = point && series[point.curveNumber]?.targets?.[point.pointNumber];
      if (target) context.select(target, event);
    });
  }

  // Plotly redraws are slow, so they wait for the frame that shows the new selection.
  let pending = 0;
  const drawSoon = () => {
    cancelAnimationFrame(pending);
    pending = requestAnimationFrame(() => setTimeout(() => void draw()));
  };
  const observer = new ResizeObserver(drawSoon);
  observer.observe(element);
  context.onSelection(drawSoon);
  context.onDispose(() => {
    observer.disconnect();
    void loadPlotly().then((Plotly) => Plotly.purge(element));
  });
  return element;
}

export function legend(entries: [string, string][]): HTMLElement {
  const items = entries.map(([label, colour]) => {
    const swatch = el("span", "swatch");
    swatch.style.background = colour;
    return el("span", "", swatch, label);
  });
  return el("div", "legend", ...items);
}
