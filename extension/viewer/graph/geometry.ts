/** Where Graphviz put a scene's parts, in pixels from the top left. */
import { layoutDot, type Size } from "./dot";
import type { Terminal } from "./flow";
import { layOut } from "./layout";
import type { Box, Edge, Scene } from "./scene";

const MARGIN = 8;

export type Point = [x: number, y: number];

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Route {
  /** A cubic spline: its start, then three points for each piece. */
  points: Point[];
  tip: Point;
  label?: Point;
}

export interface Geometry {
  width: number;
  height: number;
  /** By the key of each box and terminal. */
  rects: Map<string, Rect>;
  routes: Map<Edge, Route>;
}

/** The part of Graphviz's JSON that is read. */
interface Output {
  bb: string;
  objects?: { name: string; bb?: string; pos?: string; width?: string; height?: string }[];
  edges?: { id: string; pos?: string; lp?: string }[];
}

export function middle({ x, y, width, height }: Rect): Point {
  return [x + width / 2, y + height / 2];
}

export function contains({ x, y, width, height }: Rect, [across, down]: Point): boolean {
  return across >= x && across <= x + width && down >= y && down <= y + height;
}

export async function geometryOf(
  scene: Scene,
  sizeOf: (part: Box | Terminal | Edge) => Size,
  signal: AbortSignal,
): Promise<Geometry> {
  const output = JSON.parse(await layOut(layoutDot(scene, sizeOf), "json0", signal)) as Output;
  const numbers = (text: string) => text.split(",").map(Number);
  const [, , width = 0, height = 0] = numbers(output.bb);
  const point = (x = 0, y = 0): Point => [MARGIN + x, MARGIN + height - y];
  const parse = (text: string) => point(...(numbers(text) as Point));

  const rects = new Map<string, Rect>();
  for (const { name, bb, pos, ...inches } of output.objects ?? []) {
    if (pos) {
      const [[x, y], across, down] = [
        parse(pos),
        72 * Number(inches.width),
        72 * Number(inches.height),
      ];
      rects.set(name, { x: x - across / 2, y: y - down / 2, width: across, height: down });
    } else if (bb) {
      const [left = 0, bottom = 0, right = 0, top = 0] = numbers(bb);
      const [x, y] = point(left, top);
      rects.set(name.replace("cluster_", ""), { x, y, width: right - left, height: top - bottom });
    }
  }

  const routes = new Map<Edge, Route>();
  for (const { id, pos, lp } of output.edges ?? []) {
    const edge = scene.edges[Number(id)];
    const [tip, ...points] = pos?.replace("e,", "").split(" ").map(parse) ?? [];
    if (edge && tip) routes.set(edge, { points, tip, label: lp ? parse(lp) : undefined });
  }
  return { width: width + 2 * MARGIN, height: height + 2 * MARGIN, rects, routes };
}
