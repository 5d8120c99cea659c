/** A laid-out scene as SVG. Colours come from the style sheet and the palette. */
import { attrs } from "../dom";
import { shortenStart, sum } from "../format";
import { append, type Lookup } from "../lookup";
import type { Terminal } from "./flow";
import {
  contains,
  middle,
  type Geometry,
  type Point,
  type Rect,
  type Route,
  type Size,
} from "./geometry";
import { executorOf } from "./measures";
import { executorColour, type Paint, type Palette } from "./palette";
import { edgeWidths, type Box, type Edge, type Scene } from "./scene";

const PADDING = 8;
const GAP = 10;
/** Kept for the figure whatever it is, so that neither a measurement nor a colour moves a box. */
const FIGURE = "≈88.8 ms · 8.8%";
const HALO = 4;
const LINE = 12;

/** As in `styles/graph.css`. */
const FONTS = { title: "600 12px", small: "11px", tiny: "10px" };
let ruler: CanvasRenderingContext2D | null | undefined;

function widthOf(text: string, font: keyof typeof FONTS): number {
  ruler ??= document.createElement("canvas").getContext("2d");
  if (!ruler || !text) return 7 * text.length;
  ruler.font = `${FONTS[font]} system-ui, sans-serif`;
  return Math.ceil(ruler.measureText(text).width);
}

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  classes: string,
  attributes: Record<string, string | number | undefined> = {},
  ...children: (Node | string | false | undefined)[]
): SVGElementTagNameMap[Tag] {
  const element = attrs(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
  for (const name of classes.split(" ")) if (name) element.classList.add(`tl-${name}`);
  for (const child of children) if (child) element.append(child);
  return element;
}

function heading({ item, children, title }: Box): string {
  if (item.kind === "view" && !children.length) return title;
  return (children.length ? "▾ " : item.children.length ? "▸ " : "") + title;
}

const tagWidth = (lookup: Lookup, tag: number) => widthOf(lookup.nodeName(tag), "tiny") + 10;
const isSlim = ({ item, parent }: Box) => item.kind === "view" || parent?.item.kind === "kernel";
const terminalTitle = ({ title }: Terminal) => shortenStart(title, 36);

export function sizeOf(lookup: Lookup, part: Box | Terminal | Edge): Size {
  if ("label" in part) {
    const widths = part.label.map((line) => widthOf(line, "tiny"));
    return [Math.max(...widths) + GAP, LINE * widths.length + 2];
  }
  if (!("item" in part)) {
    const text = widthOf(terminalTitle(part), "title") + widthOf(` ${part.detail}`, "small");
    return [text + 2 * GAP, 22];
  }
  const [title, figure] = [widthOf(heading(part), "title"), widthOf(FIGURE, "small")];
  if (part.children.length) return [title + GAP + figure, 8];
  if (part.item.kind === "view") return [widthOf(part.title, "tiny") + 2 * PADDING, 15];
  const detail = widthOf(part.detail, "small");
  if (isSlim(part)) return [title + GAP + detail + 2 * PADDING, 20];
  const tags = sum(part.tags.map((tag) => tagWidth(lookup, tag) + 3));
  const second = detail + tags + widthOf(part.runner, "tiny");
  return [Math.max(title + figure, second) + GAP + 2 * PADDING, 36];
}

function text(classes: string, x: number, y: number, content: string): SVGElement | false {
  return content !== "" && svg("text", classes, { x, y }, content);
}

function painted<Part extends SVGElement>(element: Part, colour?: string, strength = 0): Part {
  if (colour) element.style.setProperty("--tl-paint", colour);
  if (colour) element.style.setProperty("--tl-strength", strength.toFixed(3));
  return element;
}

function shareBar({ x, y, width, height }: Rect, shares: Paint["shares"] = []): SVGElement[] {
  const unit = (width - 8) / sum(shares.map(([, amount]) => amount));
  let left = x + 4;
  return shares.map(([fill, amount]) => {
    const part = { x: left, y: y + height - 3.5, width: unit * amount, height: 3, fill };
    left += part.width;
    return svg("rect", "", part);
  });
}

function pathOf({ points: [start, ...rest] }: Route): string {
  return `M${start?.join() ?? "0,0"}C${rest.join(" ")}`;
}

function arrowhead({ points, tip: [x, y] }: Route, width: number): string {
  const [baseX, baseY] = points.at(-1) ?? [x, y];
  const spread = (2.4 + width * 0.6) / (Math.hypot(x - baseX, y - baseY) || 1);
  const [across, down] = [(y - baseY) * spread, (baseX - x) * spread];
  return `M${x},${y}L${baseX + across},${baseY + down}L${baseX - across},${baseY - down}Z`;
}

/** The picture, and what each of its elements shows. */
export class Drawing {
  readonly root: SVGSVGElement;
  readonly boxes = new Map<Element, Box>();
  readonly edges = new Map<Element, Edge>();
  /** A kernel's ribbon, and its names on the boxes. */
  readonly kernels = new Map<Element, number>();

  constructor(
    private readonly lookup: Lookup,
    readonly scene: Scene,
    readonly geometry: Geometry,
    readonly palette: Palette,
  ) {
    const { boxes, terminals, edges } = scene;
    const closed = boxes.filter(({ children }) => children.length === 0);
    const open = boxes.filter(({ children }) => children.length > 0);
    const tagged = new Map<number, Box[]>();
    for (const box of closed) for (const tag of box.tags) append(tagged, tag, box);
    const widthOfEdge = edgeWidths(scene);

    const frames = open.map((box) => this.frame(box));
    this.root = svg("svg", "", { viewBox: `0 0 ${geometry.width} ${geometry.height}` });
    const layers = [
      frames,
      [...tagged].flatMap(([kernel, some]) => (some.length > 1 ? this.ribbon(kernel, some) : [])),
      edges.flatMap((edge) => this.edge(edge, widthOfEdge(edge))),
      open.map((box) => this.label(box)),
      closed.map((box) => this.box(box)),
      terminals.map((terminal) => this.terminal(terminal)),
      [...tagged].map(([kernel, some]) => this.tags(kernel, some)),
    ];
    for (const element of layers.flat()) this.root.append(element);
  }

  rect(key: string): Rect {
    return this.geometry.rects.get(key) ?? { x: 0, y: 0, width: 0, height: 0 };
  }

  private register(box: Box, element: SVGElement, { colour, strength }: Paint): SVGElement {
    this.boxes.set(element, box);
    const { key, kind, target } = box.item;
    const module = kind === "module" ? target?.module : undefined;
    return painted(attrs(element, { "data-key": key, "data-module": module }), colour, strength);
  }

  private frame(box: Box): SVGElement {
    const { kind, key } = box.item;
    const shape = svg("rect", "shape", { ...this.rect(key), rx: 7 });
    const element = svg("g", "frame", {}, shape);
    const isPainted = kind === "kernel" || kind === "edit";
    const paint = this.palette.paint(box);
    return this.register(box, element, isPainted ? paint : { figure: "" });
  }

  /** Above the edges, which would strike it through. */
  private label(box: Box): SVGElement {
    const { x, y } = this.rect(box.item.key);
    const { figure } = this.palette.paint(box);
    const words = [
      svg("tspan", "box-title", {}, heading(box)),
      svg("tspan", "", { dx: GAP / 2 }, ` ${figure}`),
    ];
    const element = svg(
      "g",
      `frame-label ${box.item.kind}-box`,
      {},
      svg("text", "", { x: x + 7, y: y + 15 }, ...words),
    );
    return this.register(box, element, { figure });
  }

  private box(box: Box): SVGElement {
    const { item } = box;
    const rect = this.rect(item.key);
    const [left, right, { y }] = [rect.x + PADDING, rect.x + rect.width - PADDING, rect];
    const paint = this.palette.paint(box);
    const tags = sum(box.tags.map((tag) => tagWidth(this.lookup, tag) + 3));
    const words =
      item.kind === "view"
        ? [text("tiny", left, y + 11, box.title)]
        : isSlim(box)
          ? [text("box-title", left, y + 14, heading(box)), text("end", right, y + 14, box.detail)]
          : [
              text("box-title", left, y + 15, heading(box)),
              text("figure end", right, y + 15, paint.figure),
              text("", left, y + 29, box.detail),
              text("tiny end", right - tags, y + 29, box.runner),
            ];
    const isGone = item.steps.every(({ mark }) => mark?.change === "removed");
    const element = svg(
      "g",
      `box ${item.kind}-box ${isGone ? "gone" : ""}`,
      { "data-nodes": item.steps.map(({ node }) => node).join(" ") },
      item.kind === "stack" && svg("rect", "shape", { ...rect, x: rect.x + 3, y: y + 3, rx: 5 }),
      svg("rect", "shape", { ...rect, rx: item.kind === "view" ? 7 : 5 }),
      ...shareBar(rect, paint.shares),
      ...words,
    );
    return this.register(box, element, paint);
  }

  private terminal(terminal: Terminal): SVGElement {
    const rect = this.rect(terminal.key);
    const words = [svg("tspan", "box-title", {}, terminalTitle(terminal)), ` ${terminal.detail}`];
    return svg(
      "g",
      "terminal",
      { "data-key": terminal.key },
      svg("rect", "shape", { ...rect, rx: 11 }),
      svg("text", "", { x: rect.x + GAP, y: rect.y + 15 }, ...words),
    );
  }

  private edge(edge: Edge, width: number): SVGElement[] {
    const route = this.geometry.routes.get(edge);
    if (!route) return [];
    const { label } = route;
    const lines = edge.label.map((line, at) => {
      const [x, y] = label ? [middle(label)[0], label.y + LINE * at + 10] : [0, 0];
      return text(at ? "tiny centred" : "tiny centred figure", x, y, line);
    });
    const element = svg(
      "g",
      edge.ghost ? "edge gone" : "edge",
      { "data-from": edge.from, "data-to": edge.to },
      svg("path", "reach", { d: pathOf(route) }),
      svg("path", "wire", { d: pathOf(route), "stroke-width": edge.ghost ? 1 : width }),
      svg("path", "arrow", { d: arrowhead(route, edge.ghost ? 1 : width) }),
      label && svg("rect", "edge-label", { ...label, rx: 4 }),
      ...lines,
    );
    this.edges.set(element, edge);
    return [element];
  }

  private ofKernel(kernel: number, element: SVGElement): SVGElement {
    this.kernels.set(element, kernel);
    return painted(element, executorColour(this.lookup, executorOf(this.lookup, kernel)));
  }

  private tags(kernel: number, boxes: Box[]): SVGElement {
    const { lookup } = this;
    const parts = boxes.flatMap(({ item, tags }) => {
      const { x, y, width } = this.rect(item.key);
      const taken = sum(tags.slice(tags.indexOf(kernel)).map((tag) => tagWidth(lookup, tag) + 3));
      const tag = {
        x: x + width - 2 - taken,
        y: y + 19,
        width: tagWidth(lookup, kernel),
        height: 13,
      };
      const name = text("tiny", tag.x + 5, y + 29, lookup.nodeName(kernel));
      return [svg("rect", "", { ...tag, rx: 6.5 }), name];
    });
    return this.ofKernel(kernel, svg("g", "kernel-tags kernel-box", {}, ...parts));
  }

  /** Lies under the boxes that one kernel runs, and joins them along their edges or side by side. */
  private ribbon(kernel: number, boxes: Box[]): SVGElement {
    const keys = new Set(boxes.map(({ item }) => item.key));
    const rects = [...keys].map((key) => this.rect(key));
    const halos = rects.map(({ x, y, width, height }) => {
      const grown = {
        x: x - HALO,
        y: y - HALO,
        width: width + 2 * HALO,
        height: height + 2 * HALO,
      };
      return svg("rect", "", { ...grown, rx: 8 });
    });
    const along = [...this.geometry.routes]
      .filter(([{ from, to }]) => keys.has(from) && keys.has(to))
      .map(([, route]) => `${pathOf(route)}L${route.tip.join()}`);

    const others = this.scene.boxes
      .filter(({ item, children }) => children.length === 0 && !keys.has(item.key))
      .map(({ item }) => this.rect(item.key));
    const centres = rects.map(middle).sort((a, b) => a[1] - b[1] || a[0] - b[0]);
    const beside = centres.slice(1).flatMap(([x, y], at) => {
      const [left = 0, level = 0]: Point | [] = centres[at] ?? [];
      const isBlocked = (rect: Rect) => rect.x > left && rect.x < x && contains(rect, [rect.x, y]);
      return Math.abs(level - y) < 1 && !others.some(isBlocked) ? [`M${left},${y}H${x}`] : [];
    });
    const bands = svg("path", "", { d: [...along, ...beside].join("") });
    return this.ofKernel(kernel, svg("g", "ribbon", {}, ...halos, bands));
  }
}
