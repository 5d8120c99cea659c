/** The graph on the page: folding, selection, hints, and keeping the user's place. */
import type { Context } from "../context";
import { messageOf } from "../document";
import {
  attrs,
  button,
  el,
  fill,
  iconButton,
  moveTooltip,
  note,
  tooltip,
  type Child,
} from "../dom";
import type { Target } from "../schema";
import { boundariesOf } from "./boundaries";
import { Drawing, sizeOf } from "./drawing";
import { isView, outermost, type Flow, type Step } from "./flow";
import { hasStructure, pathTo, pathToStep, treeOf, uncover, unfold, type Item } from "./folding";
import { contains, geometryOf, middle, type Rect } from "./geometry";
import { boxHint, edgeHint, kernelHint } from "./hints";
import { Minimap } from "./minimap";
import { paletteOf, type ColourBy } from "./palette";
import { sceneOf, type Box, type Edge } from "./scene";
import { sightOf, type Place, type Sight } from "./sight";
import { Viewport } from "./viewport";

/** Graphviz takes seconds beyond this. */
const MOST_BOXES = 600;
const MOST_REVEALED = 8;

function shows({ kind, target, steps }: Item, { node, module }: Target): boolean {
  if (node !== undefined)
    return target?.node === node || (steps.length === 1 && steps[0]?.node === node);
  return module !== undefined && kind === "module" && target?.module === module;
}

export class Canvas {
  readonly element: HTMLElement;
  readonly legend = el("span", "legend");
  private readonly viewport = new Viewport((event) => this.click(event));
  private readonly minimap = new Minimap((point) => this.viewport.put(point, this.viewport.middle));
  private readonly status = el("div", "graph-status");
  private readonly trail = el("div", "trail clip");
  private readonly hint = tooltip();
  private readonly tree: Item;
  private sight: Sight;
  private drawing: Drawing | undefined;
  private layout = new AbortController();
  private hovered: Element | null = null;
  private isSelecting = false;
  /** False while it was drawn with no room, as in a tab behind another. */
  private isPlaced = false;

  constructor(
    private readonly context: Context,
    private readonly flow: Flow,
    private colourBy: ColourBy,
  ) {
    const { viewport } = this;
    this.tree = treeOf(context.lookup, flow);
    this.sight = sightOf(context, flow);
    const paths = this.sight.place?.keys.map((key) =>
      pathTo(this.tree, (item) => item.key === key),
    );
    uncover(this.tree, paths?.find(Boolean) ?? [], this.sight.open);

    const tools = el(
      "div",
      "graph-tools",
      iconButton("+", "Zoom in", () => viewport.zoom(1.25)),
      iconButton("−", "Zoom out", () => viewport.zoom(0.8)),
      iconButton("Fit", "Fit the whole graph", () => viewport.fit()),
      iconButton("Unfold", "Unfold one more level", () => this.unfoldLevel()),
      iconButton("Reset", "Fold as at first", () => this.reset()),
    );
    const overlays = [this.trail, this.minimap.element, tools, this.status, this.hint];
    this.element = el("div", "graph grow", viewport.element, ...overlays);

    viewport.element.addEventListener("scroll", () => this.follow());
    viewport.element.addEventListener("pointermove", (event) => this.hover(event));
    viewport.element.addEventListener("pointerleave", () => this.hover(null));
    for (const type of ["pointerdown", "wheel", "keydown"]) {
      this.element.addEventListener(type, () => (this.sight.isSettled = true), { passive: true });
    }
    const observer = new ResizeObserver(() =>
      this.drawing && !this.isPlaced ? this.show(this.drawing) : this.follow(),
    );
    observer.observe(viewport.element);
    context.onDispose(() => {
      this.layout.abort();
      observer.disconnect();
      this.remember();
    });
    context.onSelection(() => (this.isSelecting ? this.light() : this.reveal()));
    this.reveal();
  }

  recolour(by: ColourBy): void {
    this.colourBy = by;
    this.remember();
    if (this.drawing) this.show(this.drawing);
  }

  /** Unfolds down to the first box whose steps are all `wanted`, and points at it. */
  pointAt(wanted: (step: Step) => boolean): void {
    const path = pathTo(this.tree, ({ steps }) => steps.every(wanted));
    const key = path?.at(-1)?.key;
    this.bringUp(path ? [path] : [], () => {
      for (const [element, { item }] of this.drawing?.boxes ?? []) {
        element.classList.toggle("tl-pointed", item.key === key);
      }
    });
  }

  private isLit({ node, work, kernels }: Step): boolean {
    const { nodes } = this.context.host.highlight;
    const chosen = this.context.entry.selection.node;
    // A kernel's views are repeated in other kernels, which have nothing else to do with it.
    if (kernels.length && isView(this.context.lookup, node) && chosen !== node) return false;
    return nodes.has(node) || work.some((id) => nodes.has(id));
  }

  /** Unfolds down to the selection, or else to what it touches. */
  private reveal(): void {
    const { lookup, entry } = this.context;
    const { selection } = entry;
    const { node, line, module, other } = selection;
    if ((node ?? line ?? module) === undefined) return this.bringUp([]);
    const exact = (line !== undefined ? [] : other ? [selection, other] : [selection])
      .map((target) => pathTo(this.tree, (item) => shows(item, target)))
      .filter((path) => path !== null);
    if (exact.length) return this.bringUp(exact);
    const lit = this.flow.steps.filter((step) => this.isLit(step));
    const working = lit.filter((step) => !isView(lookup, step.node));
    // A kernel's operations belong together, while a line's repeat in every layer.
    const steps = (working.length ? working : lit).slice(0, line === undefined ? MOST_REVEALED : 1);
    this.bringUp(steps.map((step) => pathToStep(this.tree, step)));
  }

  /** Brings the ends of `paths` into sight, and the first into view. */
  private bringUp(paths: Item[][], then?: () => void): void {
    const changed = paths.map((path) => uncover(this.tree, path, this.sight.open));
    const finish = () => {
      const key = paths[0]?.at(-1)?.key;
      if (key && this.drawing) this.viewport.include(this.drawing.rect(key));
      then?.();
    };
    this.light();
    if (this.drawing && !changed.includes(true)) finish();
    else void this.draw(finish);
  }

  private light(): void {
    const { drawing, context } = this;
    if (!drawing) return;
    const { boxes } = drawing.scene;
    const { selection } = context.entry;
    const chosen = boxes.filter(
      ({ item }) => shows(item, selection) || shows(item, selection.other ?? {}),
    );
    const isModuleShown = chosen.some(({ item }) => item.kind === "module");
    const touched = boxes.filter(
      ({ item, children }) =>
        !isModuleShown && children.length === 0 && item.steps.some((step) => this.isLit(step)),
    );
    const lit = new Set([...chosen, ...touched].map(({ item }) => item.key));
    for (const [element, { item }] of drawing.boxes)
      element.classList.toggle("tl-lit", lit.has(item.key));
    for (const [element, node] of drawing.kernels) {
      element.classList.toggle("tl-lit", selection.node === node);
    }
    this.minimap.light(lit);
  }

  /** `anchor` is the box that should stay where it is. By default, the one in the middle. */
  private async draw(then?: () => void, anchor?: Box): Promise<void> {
    const { lookup } = this.context;
    this.layout.abort();
    const layout = (this.layout = new AbortController());
    const cancel = () => {
      layout.abort();
      fill(this.status, note("Layout cancelled."));
    };
    fill(this.status, note("Laying out…"), button("button", cancel, "Cancel"));
    attrs(this.element, { "aria-busy": true });
    try {
      const scene = sceneOf(lookup, this.flow, this.sight.open);
      const geometry = await geometryOf(scene, (part) => sizeOf(lookup, part), layout.signal);
      if (layout.signal.aborted) return;
      fill(this.status);
      this.remember(anchor);
      this.show({ scene, geometry });
      then?.();
    } catch (error) {
      if (!layout.signal.aborted) fill(this.status, note(messageOf(error)));
    }
    if (layout === this.layout) attrs(this.element, { "aria-busy": false });
  }

  private show({ scene, geometry }: Pick<Drawing, "scene" | "geometry">): void {
    const { context, viewport, sight } = this;
    const palette = paletteOf(context.lookup, scene, this.colourBy);
    const drawing = (this.drawing = new Drawing(context.lookup, scene, geometry, palette));
    fill(this.legend, ...palette.legend);
    this.minimap.draw(drawing);
    this.hover(null);
    viewport.show(drawing, sight.scale);

    const [across, down] = viewport.middle;
    this.isPlaced = down > 0;
    const anchor = sight.place && this.boxAt(drawing, sight.place);
    const focus = sight.focus === undefined ? undefined : geometry.rects.get(sight.focus);
    if (sight.place && anchor) {
      const rect = drawing.rect(anchor.item.key);
      viewport.put([middle(rect)[0], rect.y], [across + sight.place.x, sight.place.y]);
    } else if (focus) viewport.put(middle(focus), [across, down]);
    else viewport.put([geometry.width / 2, 0], [across, down]);
    this.light();
    this.follow();
  }

  /** In another stage: the box with what became of the place's operation, or else its module. */
  private boxAt({ scene: { boxes } }: Drawing, { keys, node }: Place): Box | undefined {
    const byKey = (key: string | undefined) => boxes.find(({ item }) => item.key === key);
    const holding = (isWanted: (node: number) => boolean) =>
      boxes.find(
        ({ item, children }) =>
          !children.length && item.steps.some((s) => isWanted(s.node) || isWanted(outermost(s))),
      );
    const related = () => {
      const { nodes } = this.context.lookup.highlight({ node });
      return node === undefined ? undefined : holding((id) => nodes.has(id));
    };
    return (
      byKey(keys[0]) ?? holding((id) => id === node) ?? related() ?? keys.map(byKey).find(Boolean)
    );
  }

  private remember(anchor?: Box): void {
    const { drawing, viewport } = this;
    if (!drawing || !viewport.element.clientHeight) return;
    const { view, scale } = viewport;
    const [across, down] = middle(view);
    const distance = ({ item }: Box) => {
      const [x, y] = middle(drawing.rect(item.key));
      return Math.hypot(x - across, y - down);
    };
    const closed = drawing.scene.boxes.filter((b) => !b.children.length && b.item.kind !== "view");
    const box = anchor ?? closed.sort((a, b) => distance(a) - distance(b))[0];
    if (!box) return;
    const keys = [];
    for (let at: Box | undefined = box; at; at = at.parent) keys.push(at.item.key);
    // The layer that a stack opens, or that has just been folded into one, takes its place.
    if (anchor?.item.kind === "stack") keys[0] = anchor.item.children[0]?.key ?? "";
    const rect = drawing.rect(box.item.key);
    const [x, y] = [(middle(rect)[0] - across) * scale, (rect.y - view.y) * scale];
    const step = box.item.steps.find(({ node }) => !isView(this.context.lookup, node));
    Object.assign(this.sight, { scale, place: { keys, node: step?.node, x, y } });
  }

  /** Keeps the minimap and the name of the module in view up to date. */
  private follow(): void {
    const { drawing } = this;
    if (!drawing) return;
    const { view } = this.viewport;
    this.minimap.show(view);
    const isCut = (rect: Rect) => contains(rect, [view.x + view.width / 2, view.y]);
    const around = drawing.scene.boxes.findLast(
      ({ item, children }) =>
        children.length && item.kind === "module" && isCut(drawing.rect(item.key)),
    );
    fill(this.trail, around?.item.title);
  }

  private unfoldLevel(): void {
    const { open } = this.sight;
    const closed = this.drawing?.scene.boxes.filter((b) => !b.children.length) ?? [];
    const opened = new Set(open);
    const folded = closed
      .map(({ item }) => item)
      .filter((i) => i.children.length && i.kind !== "view");
    for (const item of folded.some(hasStructure) ? folded.filter(hasStructure) : folded) {
      unfold(item, opened);
    }
    if (sceneOf(this.context.lookup, this.flow, opened).boxes.length > MOST_BOXES) {
      return fill(this.status, note(`That is over ${MOST_BOXES} boxes. Unfold them one by one.`));
    }
    this.sight.open = opened;
    void this.draw();
  }

  private reset(): void {
    this.sight = sightOf(this.context, this.flow, true);
    this.drawing = undefined;
    void this.draw();
  }

  private select(...choice: Parameters<Context["select"]>): void {
    this.isSelecting = true;
    this.context.select(...choice);
    this.isSelecting = false;
  }

  /** An edge between kernels asks why they are not one. */
  private clickEdge({ links }: Edge): void {
    if (this.flow.kind !== "fusion") return;
    const boundaries = boundariesOf(this.context.lookup, this.flow);
    const heaviest = [...links].sort((a, b) => b.tensor.bytes - a.tensor.bytes);
    const [calls] = heaviest.flatMap(({ from, to }) => boundaries.crossed(from, to));
    if (calls) this.select({ node: calls[0], other: { node: calls[1] } });
  }

  /** A click selects, and opens a folded box. A click on an open box's label folds it. */
  private click(event: MouseEvent): void {
    const element = (event.target as Element).closest("g");
    if (!element || !this.drawing) return this.select({});
    const { boxes, edges, kernels } = this.drawing;
    const [box, edge, kernel] = [boxes.get(element), edges.get(element), kernels.get(element)];
    if (edge) return this.clickEdge(edge);
    if (kernel !== undefined) return this.select({ node: kernel }, event);
    if (!box) return this.select({});

    const { item, children } = box;
    const folds = element.classList.contains("tl-frame-label") && !event.shiftKey;
    if (item.target && !folds) this.select(item.target, event);
    if (folds) this.sight.open.delete(item.key);
    else if (children.length || event.shiftKey || item.children.length === 0) return;
    else unfold(item, this.sight.open);
    void this.draw(undefined, box);
  }

  private hintFor(element: Element, { scene, boxes, edges, kernels }: Drawing): Child[] {
    const { lookup } = this.context;
    const [box, edge, kernel] = [boxes.get(element), edges.get(element), kernels.get(element)];
    if (edge) return edgeHint(scene, edge);
    if (kernel !== undefined) return kernelHint(lookup, kernel);
    return box && !element.classList.contains("tl-frame") ? boxHint(lookup, scene, box) : [];
  }

  private hover(event: PointerEvent | null): void {
    const { drawing, hint } = this;
    const element = event && !event.buttons ? (event.target as Element).closest("g") : null;
    if (element !== this.hovered && drawing) {
      this.hovered = element;
      const content = element ? this.hintFor(element, drawing) : [];
      fill(hint, ...content);
      hint.hidden = content.length === 0;
      const key = element && drawing.boxes.get(element)?.item.key;
      for (const [each, { from, to }] of drawing.edges) {
        each.classList.toggle("tl-near", each === element || from === key || to === key);
      }
      const kernel = element && drawing.kernels.get(element);
      for (const [each, node] of drawing.kernels) each.classList.toggle("tl-near", node === kernel);
    }
    if (event) moveTooltip(hint, event);
  }
}
