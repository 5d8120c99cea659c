/** The whole drawing in small, with the part that is in view. Click or drag to go elsewhere. */
import { attrs, el, fill } from "../dom";
import { svg, type Drawing } from "./drawing";
import type { Point, Rect } from "./geometry";

const WIDTH = 72;
const MOST_HEIGHT = 170;

export class Minimap {
  readonly element = attrs(el("div", "minimap"), { hidden: true, "aria-label": "Minimap" });
  private readonly window = svg("rect", "window");
  private readonly spots = new Map<string, Element>();
  private size: Point = [1, 1];

  constructor(centreOn: (point: Point) => void) {
    const follow = (event: PointerEvent) => {
      if (event.buttons !== 1) return;
      this.element.setPointerCapture(event.pointerId);
      const { left, top, width, height } = this.element.getBoundingClientRect();
      const [across, down] = this.size;
      centreOn([
        ((event.clientX - left) / width) * across,
        ((event.clientY - top) / height) * down,
      ]);
    };
    this.element.addEventListener("pointerdown", follow);
    this.element.addEventListener("pointermove", follow);
  }

  /** A tall graph is squeezed, as in true proportion it would be a line. */
  draw(drawing: Drawing): void {
    const { width, height } = drawing.geometry;
    this.size = [width, height];
    this.spots.clear();
    const map = svg("svg", "", {
      viewBox: `0 0 ${width} ${height}`,
      preserveAspectRatio: "none",
      width: WIDTH,
      height: Math.max(30, Math.min(MOST_HEIGHT, (WIDTH * height) / width)),
    });
    for (const box of drawing.scene.boxes) {
      const { key } = box.item;
      const spot = svg("rect", box.children.length ? "outline" : "spot", { ...drawing.rect(key) });
      this.spots.set(key, spot);
      const { colour, strength = 0 } = drawing.palette.paint(box);
      if (colour) spot.style.cssText = `--tl-paint: ${colour}; --tl-strength: ${strength}`;
      map.append(spot);
    }
    map.append(this.window);
    fill(this.element, map);
  }

  light(lit: Set<string>): void {
    for (const [key, spot] of this.spots) spot.classList.toggle("tl-lit", lit.has(key));
  }

  show(view: Rect): void {
    const [across, down] = this.size;
    attrs(this.window, { ...view });
    this.element.hidden = view.width >= across - 1 && view.height >= down - 1;
  }
}
