/** Has Graphviz place a scene's parts. It is given only their sizes, and no text of the user's. */
import { append } from "../lookup";
import type { Terminal } from "./flow";
import { layOut } from "./layout";
import type { Box, Edge, Scene } from "./scene";

const MARGIN = 8;
/** Edges stay curves even then: a straight one that crosses a box seems to start there. */
const HURRY_BEYOND = 250;
/** How many of an open box's neighbours, and of its own first or last boxes, keep it in line. */
const [MOST_NEIGHBOURS, MOST_ENDS] = [2, 8];

export type Size = [width: number, height: number];
export type Point = [x: number, y: number];

/** In pixels from the top left. */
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
  label?: Rect;
}

export interface Geometry {
  width: number;
  height: number;
  /** By the key of each box and terminal. */
  rects: Map<string, Rect>;
  routes: Map<Edge, Route>;
}

/** For an open box, the size of its label. */
type Measure = (part: Box | Terminal | Edge) => Size;
type Arc = [from: string, to: string];

/** The part of Graphviz's JSON that is read. */
interface Output {
  bb: string;
  objects?: { name: string; bb?: string; pos?: string; width?: string; height?: string }[];
  edges?: { id?: string; pos?: string }[];
}

export function middle({ x, y, width, height }: Rect): Point {
  return [x + width / 2, y + height / 2];
}

export function contains({ x, y, width, height }: Rect, [across, down]: Point): boolean {
  return across >= x && across <= x + width && down >= y && down <= y + height;
}

function around(box: Box | undefined): Box[] {
  return box?.parent ? [...around(box.parent), box.parent] : [];
}

/** Hidden arcs that put an open box wholly below what it reads, and above what reads it. */
function inLine(inside: Set<string>, arcs: Arc[]): Arc[] {
  const within = arcs.filter(([from, to]) => inside.has(from) && inside.has(to));
  const ends = (side: 0 | 1) => {
    const linked = new Set(within.map((arc) => arc[side]));
    return [...inside].filter((key) => !linked.has(key)).slice(0, MOST_ENDS);
  };
  const neighbours = (side: 0 | 1) => {
    const crossing = arcs.filter(
      (arc) => !inside.has(arc[side]) && inside.has(arc[1 - side] ?? ""),
    );
    return [...new Set(crossing.map((arc) => arc[side]))].slice(0, MOST_NEIGHBOURS);
  };
  return [
    ...neighbours(0).flatMap((from) => ends(1).map((to): Arc => [from, to])),
    ...neighbours(1).flatMap((to) => ends(0).map((from): Arc => [from, to])),
  ];
}

/** An edge's label is a vertex on its way, which keeps the edge straight. */
function layoutDot({ boxes, terminals, edges }: Scene, measure: Measure): string {
  const vertices = new Map<Box | undefined, string[]>();
  const members = new Map<Box, string[]>();
  const add = (key: string, [width, height]: Size, outer: Box[]) => {
    append(vertices, outer.at(-1), `${key} [width=${width / 72} height=${height / 72}]`);
    for (const box of outer) append(members, box, key);
  };
  const byKey = new Map(boxes.map((box) => [box.item.key, box]));
  for (const box of boxes) if (!box.children.length) add(box.item.key, measure(box), around(box));
  for (const terminal of terminals) add(terminal.key, measure(terminal), []);

  const arcs: Arc[] = [];
  const lines = edges.flatMap((edge, at) => {
    const { from, to, label } = edge;
    if (label.length === 0) {
      arcs.push([from, to]);
      return `${from} -> ${to} [id=e${at}]`;
    }
    const [key, theirs] = [`label${at}`, around(byKey.get(to))];
    add(
      key,
      measure(edge),
      around(byKey.get(from)).filter((box) => theirs.includes(box)),
    );
    arcs.push([from, key], [key, to]);
    return [`${from} -> ${key} [id=${key} arrowhead=none]`, `${key} -> ${to} [id=e${at}]`];
  });

  const isHurried = boxes.length > HURRY_BEYOND;
  const known = new Set(arcs.map(String));
  for (const inside of isHurried ? [] : members.values()) {
    for (const arc of inLine(new Set(inside), arcs)) {
      if (!known.has(String(arc))) lines.push(`${arc.join(" -> ")} [style=invis weight=0]`);
      known.add(String(arc));
    }
  }

  // A box that nothing touches goes below the rest, which it would otherwise push aside.
  const [touched, last] = [new Set(arcs.flat()), arcs.at(-1)?.[1]];
  const alone = boxes.filter((b) => !b.parent && !b.children.length && !touched.has(b.item.key));
  if (last) lines.push(...alone.map(({ item }) => `${last} -> ${item.key} [style=invis]`));

  const cluster = (box: Box): string[] => {
    if (box.children.length === 0) return [];
    const [width, height] = measure(box);
    return [
      `subgraph cluster_${box.item.key} { label=<<table border="0" cellpadding="0" cellspacing="0">`,
      `<tr><td width="${width}" height="${height}"></td></tr></table>>`,
      ...(vertices.get(box) ?? []),
      ...box.children.flatMap(cluster),
      "}",
    ];
  };
  const gap = edges.some(({ label }) => label.length) ? 0.14 : 0.24;
  const hurry = isHurried ? "nslimit=4 mclimit=0.3" : "";
  return [
    `digraph { newrank=true ranksep=${gap} nodesep=0.22 labeljust=l ${hurry}`,
    'node [shape=box fixedsize=true label=""] edge [arrowsize=0.6]',
    ...boxes.filter(({ parent }) => !parent).flatMap(cluster),
    ...(vertices.get(undefined) ?? []),
    ...lines,
    "}",
  ].join("\n");
}

export async function geometryOf(
  scene: Scene,
  measure: Measure,
  signal: AbortSignal,
): Promise<Geometry> {
  const output = JSON.parse(await layOut(layoutDot(scene, measure), "json0", signal)) as Output;
  const numbers = (text: string) => text.split(",").map(Number);
  const [, , width = 0, height = 0] = numbers(output.bb);
  const point = (x = 0, y = 0): Point => [MARGIN + x, MARGIN + height - y];
  const parse = (text: string) => point(...(numbers(text) as Point));

  const rects = new Map<string, Rect>();
  for (const { name, bb, pos, ...inches } of output.objects ?? []) {
    if (pos) {
      const [x, y] = parse(pos);
      const [across, down] = [72 * Number(inches.width), 72 * Number(inches.height)];
      rects.set(name, { x: x - across / 2, y: y - down / 2, width: across, height: down });
    } else if (bb) {
      const [left = 0, bottom = 0, right = 0, top = 0] = numbers(bb);
      const [x, y] = point(left, top);
      rects.set(name.replace("cluster_", ""), { x, y, width: right - left, height: top - bottom });
    }
  }

  const splines = new Map(output.edges?.map(({ id, pos }) => [id, pos]));
  const spline = (id: string) => splines.get(id)?.replace("e,", "").split(" ").map(parse) ?? [];
  const routes = new Map<Edge, Route>();
  scene.edges.forEach((edge, at) => {
    const [[tip, start, ...rest], before] = [spline(`e${at}`), spline(`label${at}`)];
    if (!tip || !start) return;
    const points = before.length ? [...before, start, start, start, ...rest] : [start, ...rest];
    routes.set(edge, { points, tip, label: rects.get(`label${at}`) });
  });
  return { width: width + 2 * MARGIN, height: height + 2 * MARGIN, rects, routes };
}
