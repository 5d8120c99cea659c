/** A scrolling window on a drawing, which pans by dragging and zooms. */
import { attrs, el, fill, ownKeys } from "../dom";
import type { Drawing } from "./drawing";
import type { Point, Rect } from "./geometry";

const SMALLEST_READABLE = 0.85;
const EDGE = 12;

export class Viewport {
  readonly element = attrs(el("div", "viewport"), { tabindex: 0, "aria-label": "Graph" });
  scale = 1;
  private drawing: Drawing | undefined;

  /** `onClick` is not called at the end of a drag. */
  constructor(onClick: (event: MouseEvent) => void) {
    const { element } = this;
    let dragged = 0;
    element.addEventListener("pointerdown", () => (dragged = 0));
    element.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
      if (buttons !== 1) return;
      dragged += Math.abs(movementX) + Math.abs(movementY);
      element.scrollBy(-movementX, -movementY);
    });
    element.addEventListener("click", (event) => dragged < 5 && onClick(event));
    element.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      const { left, top } = element.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 400), [event.clientX - left, event.clientY - top]);
    });
    const zooms: Record<string, number> = { "+": 1.25, "=": 1.25, "-": 0.8 };
    ownKeys(element, (key) => {
      if (zooms[key]) this.zoom(zooms[key]);
      return key in zooms;
    });
  }

  /** Without a `scale`, as wide as fits and can be read. */
  show(drawing: Drawing, scale: number | undefined): void {
    this.drawing = drawing;
    fill(this.element, drawing.root);
    const fitting = (this.element.clientWidth - 2 * EDGE) / drawing.geometry.width;
    this.resize(scale ?? Math.max(SMALLEST_READABLE, Math.min(1, fitting)));
  }

  private resize(scale: number): void {
    if (!this.drawing) return;
    this.scale = Math.max(0.05, Math.min(4, scale));
    const { width, height } = this.drawing.geometry;
    attrs(this.drawing.root, { width: width * this.scale, height: height * this.scale });
  }

  /** The part of the drawing that is in view. */
  get view(): Rect {
    const { element, scale } = this;
    const outer = element.getBoundingClientRect();
    const inner = this.drawing?.root.getBoundingClientRect() ?? outer;
    const [x, y] = [(outer.left - inner.left) / scale, (outer.top - inner.top) / scale];
    return { x, y, width: element.clientWidth / scale, height: element.clientHeight / scale };
  }

  /** Scrolls so that a point of the drawing lies at a pixel of the window, as far as it can. */
  put([x, y]: Point, [left, top]: Point): void {
    const { view, scale } = this;
    this.element.scrollBy((x - view.x) * scale - left, (y - view.y) * scale - top);
  }

  get middle(): Point {
    return [this.element.clientWidth / 2, this.element.clientHeight / 2];
  }

  /** Moves only if `rect` is not in view. */
  include({ x, y, width, height }: Rect): void {
    const { view, scale } = this;
    const across = x < view.x || x + width > view.x + view.width;
    const down = y < view.y || y + height > view.y + view.height;
    const left = across ? Math.max(EDGE, ((view.width - width) * scale) / 2) : (x - view.x) * scale;
    const top = down ? Math.max(EDGE, ((view.height - height) * scale) / 2) : (y - view.y) * scale;
    this.put([x, y], [left, top]);
  }

  zoom(factor: number, around = this.middle): void {
    const { view, scale } = this;
    this.resize(scale * factor);
    this.put([view.x + around[0] / scale, view.y + around[1] / scale], around);
    this.element.dispatchEvent(new Event("scroll"));
  }

  fit(): void {
    const { width = 1, height = 1 } = this.drawing?.geometry ?? {};
    const { clientWidth, clientHeight } = this.element;
    const scale = Math.min(
      (clientWidth - 2 * EDGE) / width,
      (clientHeight - 2 * EDGE) / height,
      1.5,
    );
    this.zoom(scale / this.scale);
  }
}
