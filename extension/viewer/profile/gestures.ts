/** The mouse and the keys of the timeline. */
import { ownKeys } from "../dom";
import type { Layout } from "./layout";
import { OVERVIEW_HEIGHT } from "./painting";
import type { Range, SpanId } from "./scope";
import { at, bisect } from "./spans";

const CLICK_SLACK = 3;
const ZOOM_STEP = 1.6;

export interface Controls {
  layout: Layout;
  repaint: () => void;
  select: (id: SpanId | null) => void;
  /** Zooms to the selection. */
  frame: () => void;
  hover: (id: SpanId | null, event?: MouseEvent) => void;
  measure: (range: Range | null) => void;
  scrollBy: (pixels: number) => void;
}

export function zoomBy({ layout, repaint }: Controls, steps: number): void {
  layout.zoom(ZOOM_STEP ** -steps);
  repaint();
}

export function showAll({ layout, repaint }: Controls): void {
  layout.range = layout.whole;
  repaint();
}

interface Drag {
  move: (event: PointerEvent) => void;
  finish?: () => void;
}

/** `begin` returns what a drag from there does. A press that does not move is a `click`. */
function onDrag(
  canvas: HTMLElement,
  begin: (press: PointerEvent) => Drag,
  click: (press: PointerEvent) => void,
): void {
  canvas.addEventListener("pointerdown", (press) => {
    if (press.button !== 0) return;
    const [listening, drag] = [new AbortController(), begin(press)];
    const { signal } = listening;
    let hasMoved = false;
    const move = (event: PointerEvent) => {
      hasMoved ||= Math.hypot(event.x - press.x, event.y - press.y) > CLICK_SLACK;
      if (hasMoved) drag.move(event);
    };
    const release = () => {
      listening.abort();
      if (hasMoved) drag.finish?.();
      else click(press);
    };
    canvas.setPointerCapture(press.pointerId);
    canvas.addEventListener("pointermove", move, { signal });
    canvas.addEventListener("pointerup", release, { signal });
    canvas.addEventListener("pointercancel", release, { signal });
  });
}

/** Shows the length of what is dragged over, and then zooms to it. */
function measuring({ layout, measure }: Controls, press: PointerEvent): Drag {
  const origin = layout.moment(press.offsetX);
  let range: Range = layout.range;
  return {
    move: ({ offsetX }) => {
      const moment = layout.moment(offsetX);
      measure((range = [Math.min(origin, moment), Math.max(origin, moment)]));
    },
    finish: () => {
      layout.range = range;
      measure(null);
    },
  };
}

/** A plain wheel is left to scroll the lanes, or the notebook. */
function onWheel(canvas: HTMLElement, { layout, repaint, hover }: Controls): void {
  const turn = (event: WheelEvent) => {
    const { ctrlKey, metaKey, shiftKey, deltaX, deltaY, deltaMode, offsetX } = event;
    const pixels = deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    hover(null);
    if (ctrlKey || metaKey) {
      layout.zoom(Math.exp(Math.min(Math.max(deltaY * pixels, -50), 50) / 110), offsetX);
    } else if (shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) {
      layout.pan((deltaX || deltaY) * pixels);
    } else return;
    event.preventDefault();
    repaint();
  };
  canvas.addEventListener("wheel", turn, { passive: false });
}

/** The span beside, above or below the selection. Without a selection, one in view. */
function neighbour(layout: Layout, across: number, down: number): SpanId | null {
  const { selected } = layout.choices;
  const band = selected ? layout.bandOf(selected) : layout.bands[0];
  if (!band) return null;
  const { index, lane, rank } = band;
  if (!selected) {
    const span = index.nearest(lane.rows[0], layout.moment(layout.width / 2), Infinity);
    return span === undefined ? null : { rank, span };
  }
  const depth = index.depth(selected.span);
  if (across) {
    const spans = lane.rows[depth]?.spans ?? [];
    const own = bisect(0, spans.length, (i) => at(spans, i) >= selected.span);
    return { rank, span: spans[own + across] ?? selected.span };
  }
  const middle = at(index.start, selected.span) + index.length(selected.span) / 2;
  const child = index.nearest(lane.rows[depth + down], middle, index.length(selected.span) / 2);
  if (child !== undefined) return { rank, span: child };
  const next = layout.bands[layout.bands.indexOf(band) + down];
  const span = next?.index.nearest(next.lane.rows[0], middle, Infinity);
  return next && span !== undefined ? { rank: next.rank, span } : selected;
}

export function steerLanes(canvas: HTMLElement, controls: Controls): void {
  const { layout, repaint, select, frame, hover, scrollBy } = controls;
  const panning = (press: PointerEvent): Drag => {
    let last = press;
    const move = (event: PointerEvent) => {
      layout.pan(last.x - event.x);
      scrollBy(last.y - event.y);
      last = event;
      repaint();
    };
    return { move };
  };
  onDrag(
    canvas,
    (press) => (press.shiftKey ? measuring(controls, press) : panning(press)),
    ({ x, y }) => {
      const { left, top } = canvas.getBoundingClientRect();
      select(layout.spanAt(x - left, y - top));
    },
  );
  onWheel(canvas, controls);
  canvas.addEventListener("dblclick", frame);
  canvas.addEventListener("pointerleave", () => hover(null));
  canvas.addEventListener("pointermove", (event) =>
    hover(event.buttons ? null : layout.spanAt(event.offsetX, event.offsetY), event),
  );

  const pan = (share: number) => () => {
    layout.pan(share * layout.width);
    repaint();
  };
  const [zoomIn, zoomOut] = [() => zoomBy(controls, 1), () => zoomBy(controls, -1)];
  const actions: Record<string, () => void> = {
    ...{ w: zoomIn, "+": zoomIn, "=": zoomIn, s: zoomOut, "-": zoomOut },
    ...{ a: pan(-0.2), d: pan(0.2), f: frame, "0": () => showAll(controls) },
    ArrowLeft: () => select(neighbour(layout, -1, 0)),
    ArrowRight: () => select(neighbour(layout, 1, 0)),
    ArrowUp: () => select(neighbour(layout, 0, -1)),
    ArrowDown: () => select(neighbour(layout, 0, 1)),
    Escape: () => select(null),
  };
  // Ctrl+S, Ctrl+F and their like stay the browser's and JupyterLab's.
  let isShortcut = false;
  canvas.addEventListener("keydown", (e) => (isShortcut = e.ctrlKey || e.metaKey || e.altKey));
  ownKeys(canvas, (key) => {
    const action = isShortcut ? undefined : actions[key];
    action?.();
    return action !== undefined;
  });
}

/** On the overview a press moves the view there. On the ruler a drag measures. */
export function steerAxis(canvas: HTMLElement, controls: Controls): void {
  const { layout, repaint } = controls;
  const centre = ({ x }: PointerEvent) => {
    const share = (x - canvas.getBoundingClientRect().left) / layout.width;
    const [first, last] = layout.whole;
    layout.pan(layout.x(first + share * (last - first)) - layout.width / 2);
    repaint();
  };
  const isOnOverview = ({ y }: PointerEvent) =>
    y - canvas.getBoundingClientRect().top < OVERVIEW_HEIGHT;
  const isZoomed = () => layout.range[0] > layout.whole[0] || layout.range[1] < layout.whole[1];
  onDrag(
    canvas,
    (press) => (isOnOverview(press) && isZoomed() ? { move: centre } : measuring(controls, press)),
    (press) => isOnOverview(press) && centre(press),
  );
  onWheel(canvas, controls);
}
