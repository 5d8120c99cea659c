/** The graph on the page: pan, zoom, fold and select. */
import type { Context } from "../context";
import { messageOf } from "../document";
import { attrs, button, el, fill, iconButton, note, ownKeys } from "../dom";
import type { Graph } from "../schema";
import { toDot, type Drawing } from "./dot";
import { pathTo, type Item } from "./folding";
import { layOut } from "./layout";
import { forget, sightOf, toggle } from "./sight";

const SMALLEST_READABLE = 0.85;
const NATURAL_SCALE = 1.05;

function currentDrawing(context: Context, graph: Graph): Drawing {
  const { tree, open } = sightOf(context, graph);
  return toDot(context.lookup, graph, tree, open);
}

class Canvas {
  readonly viewport = attrs(el("div", "viewport"), { tabindex: 0, "aria-label": "Graph" });
  readonly status = el("div", "graph-status");
  private svg: SVGSVGElement | null = null;
  private boxes = new Map<Element, Item>();
  private scale = 0;
  private layout = new AbortController();
  private selecting = false;

  constructor(
    private readonly context: Context,
    private readonly graph: Graph,
  ) {
    context.onDispose(() => {
      this.layout.abort();
      const { scrollLeft: left, scrollTop: top } = this.viewport;
      if (this.svg) sightOf(context, graph).position = { scale: this.scale, left, top };
    });
    context.onSelection(() => (this.selecting ? this.light() : this.reveal()));
    this.listenToPointer();
    const zooms: Record<string, number> = { "+": 1.25, "=": 1.25, "-": 0.8 };
    ownKeys(this.viewport, (key) => {
      if (zooms[key]) this.zoom(zooms[key]);
      return key in zooms;
    });
    this.reveal();
  }

  private isLit(item: Item): boolean {
    return item.nodes.some((node) => this.context.isLit({ node }));
  }

  /** Unfolds down to the selection. */
  private reveal(): void {
    const { tree, open } = sightOf(this.context, this.graph);
    const { node, module } = this.context.host.entry.selection;
    const exact = ({ target }: Item) =>
      node !== undefined
        ? target?.node === node
        : module !== undefined && target?.module === module;
    const related = (item: Item) => item.target?.node !== undefined && this.isLit(item);
    const path = (pathTo(tree, exact) ?? pathTo(tree, related) ?? []).filter((k) => !open.has(k));
    for (const key of path) open.add(key);
    const focus = () => {
      const boxes = [...this.boxes];
      const lit = boxes.filter(([box]) => box.classList.contains("tl-lit"));
      return (boxes.find(([, item]) => exact(item)) ?? lit[0])?.[0];
    };
    this.light();
    if (path.length || !this.svg) void this.draw(focus);
    else this.scrollTo(focus());
  }

  private light(): void {
    const { node, module } = this.context.host.entry.selection;
    for (const [box, item] of this.boxes) {
      const chosen = item.target && item.target.node === node && item.target.module === module;
      const lit = box.classList.contains("cluster") ? chosen : this.isLit(item);
      box.classList.toggle("tl-lit", Boolean(lit));
    }
  }

  private async draw(focus: () => Element | undefined): Promise<void> {
    this.layout.abort();
    const layout = (this.layout = new AbortController());
    const cancel = () => {
      layout.abort();
      fill(this.status, note("Layout cancelled."));
    };
    fill(this.status, note("Laying out…"), button("button", cancel, "Cancel"));
    try {
      const { dot, items } = currentDrawing(this.context, this.graph);
      const text = await layOut(dot, layout.signal);
      if (layout.signal.aborted) return;
      fill(this.status);
      this.show(text, items);
      this.scrollTo(focus());
    } catch (error) {
      if (!layout.signal.aborted) fill(this.status, note(messageOf(error)));
    }
  }

  private show(text: string, items: Map<string, Item>): void {
    const parsed = new DOMParser().parseFromString(text, "image/svg+xml").querySelector("svg");
    if (!parsed) throw new Error("Graphviz returned no drawing.");
    this.svg = parsed;
    this.boxes = new Map();
    for (const group of parsed.querySelectorAll("g")) {
      const item = items.get(group.id);
      const title = group.querySelector(":scope > title");
      group.removeAttribute("id");
      if (item && title) title.textContent = `${item.title}\n${item.detail}`;
      else title?.remove();
      if (item) this.boxes.set(group, item);
    }
    // Edges go beneath the clusters, whose labels they would strike through.
    parsed.querySelector("g")?.prepend(...parsed.querySelectorAll(".edge"));
    const { viewport, scale } = this;
    const now = { scale, left: viewport.scrollLeft, top: viewport.scrollTop };
    const position = scale ? now : sightOf(this.context, this.graph).position;
    fill(viewport, parsed);
    const fitting = (viewport.clientWidth - 16) / parsed.viewBox.baseVal.width;
    this.resize(position?.scale ?? Math.max(SMALLEST_READABLE, Math.min(NATURAL_SCALE, fitting)));
    const middle = (viewport.scrollWidth - viewport.clientWidth) / 2;
    viewport.scrollTo(position?.left ?? middle, position?.top ?? 0);
    this.light();
  }

  private resize(scale: number): void {
    if (!this.svg) return;
    this.scale = Math.max(0.05, Math.min(4, scale));
    const { width, height } = this.svg.viewBox.baseVal;
    attrs(this.svg, { width: width * this.scale, height: height * this.scale });
  }

  zoom(factor: number): void {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.viewport;
    const before = this.scale;
    this.resize(before * factor);
    const moved = (start: number, size: number) =>
      ((start + size / 2) * this.scale) / before - size / 2;
    this.viewport.scrollTo(moved(scrollLeft, clientWidth), moved(scrollTop, clientHeight));
  }

  fit(): void {
    if (!this.svg) return;
    const { width, height } = this.svg.viewBox.baseVal;
    const { clientWidth, clientHeight } = this.viewport;
    this.resize(Math.min((clientWidth - 16) / width, (clientHeight - 16) / height, 1.5));
  }

  refold(): void {
    forget(this.context);
    this.scale = 0;
    void this.draw(() => undefined);
  }

  private scrollTo(box: Element | undefined): void {
    if (!box) return;
    const [inner, outer] = [box.getBoundingClientRect(), this.viewport.getBoundingClientRect()];
    const across = inner.left < outer.left || inner.right > outer.right;
    const down = inner.top < outer.top || inner.bottom > outer.bottom;
    this.viewport.scrollBy(
      across ? inner.left - outer.left - Math.max(8, (outer.width - inner.width) / 2) : 0,
      down ? inner.top - outer.top - Math.max(8, (outer.height - inner.height) / 3) : 0,
    );
  }

  /** A click selects, and opens a folded box. A click on an open box's label folds it. */
  private click(event: MouseEvent): void {
    const clicked = event.target as Element;
    const box = clicked.closest("g");
    const item = box && this.boxes.get(box);
    if (!item) return this.context.select({});
    const { open } = sightOf(this.context, this.graph);
    const folding = open.has(item.key) && clicked.tagName === "text";
    if (item.target && !folding) {
      this.selecting = true;
      this.context.select(item.target, event);
      this.selecting = false;
    }
    if (event.shiftKey || item.children.length === 0 || (open.has(item.key) && !folding)) return;
    toggle(this.context, this.graph, item);
    void this.draw(() => [...this.boxes].find(([, drawn]) => drawn.key === item.key)?.[0]);
  }

  private listenToPointer(): void {
    const { viewport } = this;
    let dragged = 0;
    viewport.addEventListener("pointerdown", () => (dragged = 0));
    viewport.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
      if (buttons !== 1) return;
      dragged += Math.abs(movementX) + Math.abs(movementY);
      viewport.scrollBy(-movementX, -movementY);
    });
    viewport.addEventListener("click", (event) => dragged < 5 && this.click(event));
    viewport.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 400));
    });
  }
}

export function graphView(context: Context, graph: Graph | undefined): HTMLElement {
  if (!graph?.nodes.length) return note("This stage has no tensor operations to draw.");
  const canvas = new Canvas(context, graph);
  const tools = el(
    "div",
    "graph-tools",
    iconButton("+", "Zoom in", () => canvas.zoom(1.25)),
    iconButton("−", "Zoom out", () => canvas.zoom(0.8)),
    iconButton("Fit", "Fit the whole graph", () => canvas.fit()),
    iconButton("Fold", "Fold as at first", () => canvas.refold()),
  );
  return el("div", "graph grow", canvas.viewport, tools, canvas.status);
}
