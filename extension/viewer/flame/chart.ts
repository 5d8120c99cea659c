/** A flame chart that zooms and pans. Only the frames in sight exist, so its size does not matter. */
import type { Context } from "../context";
import { costHint, costOf, costText, estimateMark } from "../costs";
import { attrs, button, el, fill, iconButton, ownKeys, type Child } from "../dom";
import { percent, time } from "../format";
import { frameOf, type Frame } from "./frames";

const ROW_HEIGHT = 20;
const NARROWEST_PX = 2;
const LABELLED_PX = 22;
const TICK_PX = 110;
const DRAG_PX = 4;
const MOST_ZOOM = 1e6;
const HELP = "Click to select and zoom in. Drag to pan. Ctrl and the wheel, or W and S, zoom.";

function depthOf(frame: Frame): number {
  return 1 + frame.children.reduce((most, child) => Math.max(most, depthOf(child)), 0);
}

/** The same for every module of a class, and between yellow and teal, which no phase has. */
function hueOf(text: string): number {
  let hash = 0;
  for (const letter of text) hash = (hash * 31 + letter.charCodeAt(0)) % 9973;
  return 75 + (hash % 12) * 10;
}

function titleOf({ label, targets, look }: Frame): string {
  return targets.size > 1 && look === "module" ? `${label} × ${targets.size}` : label;
}

function readout({ lookup }: Context, frame: Frame): Child[] {
  const { cost, target: { module, node } = {}, targets } = frame;
  const isSingle = targets.size === 1;
  const whole = isSingle && module !== undefined ? lookup.costs.modules.get(module) : undefined;
  const timed = isSingle && node !== undefined ? lookup.times.get(node) : undefined;
  const all = whole ? costOf(whole) : timed && lookup.costs.ofNode(timed.node);
  const isPart = all !== undefined && all.seconds > 1.001 * cost.seconds;
  const facts = [
    isPart && `a part of its ${costText(all)}`,
    !isPart && whole?.backward && `backward ${costText(costOf(whole, "backward"))}`,
    !isPart && whole?.eager && `eager ${time(whole.eager)}`,
    cost.estimated > 0 && costHint(cost),
  ];
  const name = module !== undefined && isSingle ? lookup.moduleName(module) : titleOf(frame);
  return [
    el("div", "clip", el("b", "mono", name), "  ", el("span", "faint", frame.detail)),
    el(
      "div",
      "clip",
      `${costText(cost)} · ${estimateMark(cost)}${percent(cost.seconds / lookup.totalSeconds)}  `,
      el("span", "faint", facts.filter(Boolean).join(" · ")),
    ),
  ];
}

class FlameChart {
  readonly element: HTMLElement;
  readonly tools: HTMLElement;
  private readonly sheet = attrs(el("div", "flame-sheet"), { tabindex: 0 });
  private readonly ruler = el("div", "flame-ruler");
  private readonly window = el("div", "flame-window");
  private readonly details = el("div", "flame-readout");
  private readonly drawn = new WeakMap<Element, Frame>();
  private readonly whole: number;
  private from = 0;
  private span: number;

  constructor(
    private readonly context: Context,
    private readonly root: Frame,
  ) {
    this.span = this.whole = root.cost.seconds || 1;
    this.sheet.style.height = `${depthOf(root) * ROW_HEIGHT}px`;
    this.tools = el(
      "span",
      "flame-tools",
      iconButton("+", "Zoom in", () => this.zoom(0.5)),
      iconButton("−", "Zoom out", () => this.zoom(2)),
      button("button", () => this.show(0, this.whole), "Fit"),
    );
    this.element = el("div", "flame", this.map(), this.ruler, this.sheet, this.details);
    attrs(this.sheet, { role: "group", "aria-label": "Flame chart" });
    this.describe(undefined);
    this.listen();
    const observer = new ResizeObserver(() => this.draw());
    observer.observe(this.sheet);
    context.onDispose(() => observer.disconnect());
    context.onSelection(() => this.draw());
  }

  private show(from: number, span: number): void {
    this.span = Math.min(Math.max(span, this.whole / MOST_ZOOM), this.whole);
    this.from = Math.min(Math.max(from, 0), this.whole - this.span);
    this.draw();
  }

  /** `anchor` is the fraction of the width that stays in place. */
  private zoom(factor: number, anchor = 0.5): void {
    this.show(this.from + anchor * this.span * (1 - factor), this.span * factor);
  }

  /** A strip for the whole call, which shows the part in sight and moves it. */
  private map(): HTMLElement {
    const map = attrs(el("div", "flame-map", this.window), { title: "The part in sight" });
    const centre = (event: PointerEvent) => {
      if (event.buttons !== 1) return;
      map.setPointerCapture(event.pointerId);
      const { left, width } = map.getBoundingClientRect();
      this.show(((event.clientX - left) / width) * this.whole - this.span / 2, this.span);
    };
    map.addEventListener("pointerdown", centre);
    map.addEventListener("pointermove", centre);
    return map;
  }

  private frameAt({ target }: Event): Frame | undefined {
    const box = target instanceof Element ? target.closest(".tl-flame-frame") : null;
    return box ? this.drawn.get(box) : undefined;
  }

  private describe(frame: Frame | undefined): void {
    fill(this.details, ...(frame ? readout(this.context, frame) : [el("div", "faint", HELP)]));
  }

  private listen(): void {
    const { sheet } = this;
    let press: { x: number; from: number; frame?: Frame; dragged: boolean } | undefined;
    sheet.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      press = { x: event.clientX, from: this.from, frame: this.frameAt(event), dragged: false };
      sheet.setPointerCapture(event.pointerId);
    });
    sheet.addEventListener("pointermove", (event) => {
      if (!press) return this.describe(this.frameAt(event));
      const moved = event.clientX - press.x;
      press.dragged ||= Math.abs(moved) > DRAG_PX;
      if (press.dragged) this.show(press.from - (moved / sheet.clientWidth) * this.span, this.span);
    });
    sheet.addEventListener("pointerup", (event) => {
      const frame = press?.dragged ? undefined : press?.frame;
      press = undefined;
      if (frame?.children.length) this.show(frame.start, frame.cost.seconds);
      if (frame?.target) this.context.select(frame.target, event);
    });
    sheet.addEventListener("pointercancel", () => (press = undefined));
    sheet.addEventListener("pointerleave", () => this.describe(undefined));
    const turn = (event: WheelEvent) => {
      const { left, width } = sheet.getBoundingClientRect();
      if (event.ctrlKey || event.metaKey) {
        this.zoom(Math.exp(event.deltaY / 200), (event.clientX - left) / width);
      } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.show(this.from + (event.deltaX / width) * this.span, this.span);
      } else return;
      event.preventDefault();
    };
    sheet.addEventListener("wheel", turn, { passive: false });
    ownKeys(sheet, (key) => {
      const factor = { w: 0.7, "+": 0.7, "=": 0.7, s: 1 / 0.7, "-": 1 / 0.7 }[key];
      const shift = { a: -0.2, ArrowLeft: -0.2, d: 0.2, ArrowRight: 0.2 }[key];
      if (factor) this.zoom(factor);
      if (shift) this.show(this.from + shift * this.span, this.span);
      return Boolean(factor ?? shift);
    });
  }

  private position(element: HTMLElement, start: number, seconds: number): HTMLElement {
    const left = Math.max(start - this.from, 0) / this.span;
    const right = Math.min(start + seconds - this.from, this.span) / this.span;
    Object.assign(element.style, { left: `${left * 100}%`, width: `${(right - left) * 100}%` });
    return element;
  }

  private box(frame: Frame, depth: number, pixels: number): HTMLElement {
    const { cost, look, targets } = frame;
    const box = el("div", `flame-frame flame-${look}`);
    if (pixels > LABELLED_PX) box.append(titleOf(frame), " ", el("span", "faint", costText(cost)));
    box.classList.toggle("tl-estimated", cost.estimated > cost.seconds / 2);
    box.classList.toggle(
      "tl-lit",
      [...targets.values()].some((target) => this.context.isLit(target)),
    );
    box.style.top = `${depth * ROW_HEIGHT}px`;
    if (look === "module") box.style.setProperty("--hue", String(hueOf(frame.detail)));
    attrs(box, { "data-module": frame.target?.module });
    this.drawn.set(box, frame);
    return this.position(box, frame.start, cost.seconds);
  }

  /** Neighbours that are too narrow to see become one frame, which a click zooms in on. */
  private inSight(frames: Frame[], narrowest: number): Frame[] {
    const shown: Frame[] = [];
    let crowd: Frame | undefined;
    for (const frame of frames) {
      const { start, cost } = frame;
      if (start + cost.seconds <= this.from || start >= this.from + this.span) continue;
      if (cost.seconds >= narrowest) {
        shown.push(frame);
        crowd = undefined;
        continue;
      }
      if (!crowd) {
        crowd = frameOf({ key: "", look: "crowd", label: "", detail: "too small to show" });
        crowd.start = start;
        shown.push(crowd);
      }
      crowd.cost.seconds += cost.seconds;
      crowd.cost.estimated += cost.estimated;
      crowd.label = `${crowd.children.push(frame)} more`;
    }
    return shown;
  }

  private draw(): void {
    const width = this.sheet.clientWidth;
    if (width === 0) return;
    const [boxes, perPixel] = [document.createDocumentFragment(), this.span / width];
    const add = (frame: Frame, depth: number) => {
      boxes.append(this.box(frame, depth, frame.cost.seconds / perPixel));
      if (frame.look === "crowd") return;
      for (const child of this.inSight(frame.children, NARROWEST_PX * perPixel)) {
        add(child, depth + 1);
      }
    };
    add(this.root, 0);
    this.sheet.replaceChildren(boxes);
    this.window.style.left = `${(this.from / this.whole) * 100}%`;
    this.window.style.width = `${(this.span / this.whole) * 100}%`;
    this.drawRuler(TICK_PX * perPixel);
  }

  /** It counts from the left edge, so that three digits suffice at any zoom. */
  private drawRuler(least: number): void {
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
    const ticks = Array.from({ length: Math.ceil(this.span / step) }, (_, at) => {
      const label = at === 0 ? time(this.from) : `${this.from > 0 ? "+" : ""}${time(at * step)}`;
      return this.position(el("span", "", label), this.from + at * step, step);
    });
    fill(this.ruler, ...ticks);
  }
}

/** The chart, and its buttons for the caller to place. */
export function flameChart(context: Context, root: Frame): [HTMLElement, HTMLElement] {
  const { element, tools } = new FlameChart(context, root);
  return [element, tools];
}
