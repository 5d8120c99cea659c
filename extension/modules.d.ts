/** Types for what `build.mjs` supplies, and for the part of Plotly that the viewer calls. */

declare module "*.css" {
  const text: string;
  export default text;
}

declare module "*.html" {
  const text: string;
  export default text;
}

declare module "*.gz" {
  const bytes: Uint8Array<ArrayBuffer>;
  export default bytes;
}

declare module "thunderlab:validators" {
  export interface Validator<Valid> {
    (data: unknown): data is Valid;
    errors?: import("ajv").ErrorObject[] | null;
  }
  export const isReport: Validator<import("./report.schema").Report>;
  export const isComparison: Validator<import("./report.schema").RunComparison>;
}

/** The bundled text of `viewer/graph/worker.ts`. */
declare const LAYOUT_WORKER: string;

declare module "plotly.js/lib/bar";
declare module "plotly.js/lib/core" {
  export type Trace = Record<string, unknown>;
  export type Layout = Record<string, unknown>;
  interface Click {
    points: { curveNumber: number; pointNumber: number }[];
    event: MouseEvent;
  }
  interface Plot {
    on(event: "plotly_click", listener: (click: Click) => void): void;
  }
  const Plotly: {
    register(modules: unknown[]): void;
    react(element: HTMLElement, traces: Trace[], layout: Layout, config: object): Promise<Plot>;
    purge(element: HTMLElement): void;
  };
  export default Plotly;
}
