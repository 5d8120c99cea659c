/** Every thread and stream of every open rank on one time axis. */
import { attrs, button, el, fill, iconButton, moveTooltip, note, ownKeys, tooltip } from "../dom";
import { percent, time } from "../format";
import { barName } from "../run/marks";
import { legend, spanDetails, spanHint } from "./details";
import { showAll, steerAxis, steerLanes, zoomBy, type Controls } from "./gestures";
import { HEADING_HEIGHT, Layout, ROW_HEIGHT, type Band } from "./layout";
import { drawAxis, drawLanes, type Marks } from "./painting";
import { rangeOf, rankName, widened, type Filter, type Scope, type SpanId } from "./scope";
import { at } from "./spans";

class Timeline implements Controls {
  readonly layout: Layout;
  readonly element: HTMLElement;
  private readonly axis = el("canvas", "axis");
  private readonly canvas = el("canvas", "lanes-canvas");
  private readonly labels = el("div", "lane-labels");
  private readonly scroller = el("div", "lanes", this.labels, this.canvas);
  private readonly extent = el("span", "faint lanes-extent");
  private readonly details = el("div", "lanes-details");
  private readonly tip = tooltip();
  private readonly matches = el("span", "row");
  private readonly marks: Marks = { linked: [], measured: null };
  private frameRequest = 0;

  constructor(private readonly scope: Scope) {
    const { choices, profile, context } = scope;
    this.layout = new Layout(profile, choices);
    const top = el("div", "lanes-top", this.extent, this.axis);
    this.element = el(
      "div",
      "lanes-page",
      this.toolbar(),
      top,
      this.scroller,
      this.details,
      this.tip,
    );
    attrs(this.canvas, { tabindex: 0, role: "application", "aria-label": "Lanes" });
    attrs(this.details, { "aria-live": "polite" });
    steerLanes(this.canvas, this);
    steerAxis(this.axis, this);
    this.scroller.addEventListener("scroll", this.repaint);
    this.light(choices.filter);
    this.drawLabels();

    let hasOpened = false;
    const resizing = new ResizeObserver(() => {
      if (!this.scroller.clientWidth) return;
      this.paint();
      if (hasOpened) return;
      hasOpened = true;
      if (choices.selected && !choices.range) this.frame();
      this.scrollTo(this.layout.bands.find(({ rank }) => rank === choices.rank));
      this.select(choices.selected);
    });
    resizing.observe(this.scroller);
    // The canvas's colour has a transition, only so that a change of theme is heard of.
    this.canvas.addEventListener("transitionend", this.repaint);
    context.onDispose(() => {
      resizing.disconnect();
      cancelAnimationFrame(this.frameRequest);
    });
  }

  readonly repaint = (): void => {
    this.frameRequest ||= requestAnimationFrame(() => this.paint());
  };

  private paint(): void {
    const { layout, canvas, axis, scroller } = this;
    cancelAnimationFrame(this.frameRequest);
    this.frameRequest = 0;
    layout.width = Math.max(scroller.clientWidth - this.labels.offsetWidth, 1);
    layout.scroll = scroller.scrollTop;
    canvas.style.width = axis.style.width = `${layout.width}px`;
    canvas.style.height = `${scroller.clientHeight}px`;
    this.extent.textContent = `${time((layout.range[1] - layout.range[0]) / 1e9)} in view`;
    drawAxis(axis, layout, this.marks);
    canvas.dataset.arrows = String(drawLanes(canvas, layout, this.marks));
  }

  readonly scrollBy = (top: number): void => this.scroller.scrollBy({ top });

  readonly measure = (range: Marks["measured"]): void => {
    this.marks.measured = range;
    this.repaint();
  };

  readonly hover = (id: SpanId | null, event?: MouseEvent): void => {
    const index = id && this.layout.indexes[id.rank];
    this.tip.hidden = !index;
    if (!index || !event) return;
    fill(this.tip, ...spanHint(index, id.span));
    moveTooltip(this.tip, event);
  };

  readonly select = (id: SpanId | null): void => {
    const { layout, marks } = this;
    const band = id && layout.bandOf(id);
    layout.choices.selected = band ? id : null;
    marks.linked = band ? band.index.linkedTo(id.span) : [];
    this.repaint();
    if (!band) return fill(this.details, legend(layout.indexes));
    const go = (span: number) => {
      this.select({ rank: id.rank, span });
      this.canvas.focus({ preventScroll: true });
    };
    fill(this.details, spanDetails(band.index, id.span, marks.linked, go));
    const [[start, end], depth] = [band.index.range(id.span), band.index.depth(id.span)];
    if (end < layout.range[0] || start > layout.range[1]) {
      layout.pan(layout.x(start) - layout.width / 2);
    }
    if (depth >= band.rows) this.fold(band);
    const y = band.top + depth * ROW_HEIGHT - this.scroller.scrollTop;
    const below = y + ROW_HEIGHT + 3 - this.scroller.clientHeight;
    if (y < 0 || below > 0) this.scrollBy(y < 0 ? y : below);
  };

  /** A kernel's launch stays in view too, unless it is far away. */
  readonly frame = (): void => {
    const { layout } = this;
    const { selected } = layout.choices;
    const index = selected && layout.indexes[selected.rank];
    if (!index) return;
    const [[start, end], source] = [index.range(selected.span), index.link(selected.span)];
    const launched = source < 0 ? start : at(index.start, source);
    const isNear = start - launched < Math.max(5 * (end - start), 1e5);
    layout.range = widened([isNear ? Math.min(launched, start) : start, end], 0.4);
    this.repaint();
  };

  private scrollTo(band: Band | undefined): void {
    if (band) this.scroller.scrollTo({ top: band.top - HEADING_HEIGHT });
  }

  private fold({ key }: Band): void {
    const { choices } = this.layout;
    const others = choices.unfolded.filter((each) => each !== key);
    choices.unfolded = others.length < choices.unfolded.length ? others : [...others, key];
    this.layout.arrange();
    this.drawLabels();
    this.repaint();
  }

  private drawLabels(): void {
    const { ranks } = this.scope.profile;
    const { bands } = this.layout;
    const focus = this.labels.querySelector<HTMLElement>(":focus")?.dataset.focus;
    const labels = bands.flatMap((band, i) => {
      const rank = ranks[band.rank];
      const isFirst = ranks.length > 1 && bands[i - 1]?.rank !== band.rank;
      const heading = isFirst && rank && el("b", "rank-heading", rankName(rank));
      if (heading) heading.style.height = `${HEADING_HEIGHT}px`;
      return [heading, this.label(band, rank?.run.wall ?? 0)];
    });
    fill(this.labels, ...labels);
    if (focus) this.labels.querySelector<HTMLElement>(`[data-focus="${focus}"]`)?.focus();
  }

  private label(band: Band, wall: number): HTMLElement {
    const { lane, rows, canFold, key } = band;
    const hidden = lane.rows.length - rows;
    const isOfGpu = lane.kind === "stream" || lane.kind === "idle";
    const share = lane.seconds / (wall || 1);
    const figure = share >= 0.995 && share < 1 ? ">99%" : percent(share);
    const parts = [
      el("span", "clip", canFold && (hidden > 0 ? "▸ " : "▾ "), lane.name),
      el("span", "faint", isOfGpu ? figure : hidden > 0 && `+${hidden}`),
    ];
    const label = canFold
      ? attrs(
          button("lane", () => this.fold(band), ...parts),
          { "aria-expanded": hidden === 0, "data-focus": key },
        )
      : el("div", "lane", ...parts);
    label.style.height = `${band.height}px`;
    const spans = `${lane.count.toLocaleString("en")} spans over ${time(lane.seconds)}`;
    const more = hidden > 0 ? `. Click for its other ${hidden} rows` : "";
    return attrs(label, { title: `${lane.name}: ${spans}${more}` });
  }

  private light(filter: Filter | null): void {
    const { indexes, choices } = this.layout;
    choices.filter = filter;
    for (const index of indexes) index?.light(filter);
    const found = indexes.reduce((total, index) => total + (index?.matches ?? 0), 0);
    const group = filter && filter.by !== "text" && (filter.name || `no ${filter.by}`);
    fill(
      this.matches,
      group && attrs(el("span", "tag clip", group), { title: group }),
      filter && el("span", "faint nowrap", `${found.toLocaleString("en")} found`),
      found > 0 && button("link", () => this.selectNextLit(), "Next"),
      group && iconButton("✕", "Clear the highlight", () => this.light(null)),
    );
    this.repaint();
  }

  private selectNextLit(): void {
    const { indexes, choices, range } = this.layout;
    const startOf = ({ rank, span }: SpanId) => at(indexes[rank]?.start ?? [], span);
    const firstAfter = (moment: number) =>
      indexes
        .flatMap((index, rank) => {
          const span = index?.nextLit(moment);
          return span === undefined ? [] : [{ rank, span }];
        })
        .sort((a, b) => startOf(a) - startOf(b))[0];
    const next =
      firstAfter(choices.selected ? startOf(choices.selected) : range[0]) ?? firstAfter(-Infinity);
    if (!next) return;
    this.select(next);
    this.frame();
  }

  private toolbar(): HTMLElement {
    const { rank, choices } = this.scope;
    const search = attrs(el("input", "input"), {
      type: "search",
      placeholder: "Find a name",
      "aria-label": "Find a name",
    });
    search.value = choices.filter?.by === "text" ? choices.filter.name : "";
    search.addEventListener("input", () =>
      this.light(search.value ? { by: "text", name: search.value } : null),
    );
    ownKeys(search, (key) => key === "Enter" && (this.selectNextLit(), true));

    const names = rank.run.timeline.map((bar) => new Option(barName(bar)));
    const steps = el("select", "input", new Option("Go to a step"), ...names);
    steps.addEventListener("change", () => {
      const window = rank.step_windows[steps.selectedIndex - 1];
      if (window) this.layout.range = widened(rangeOf(rank, window), 0.02);
      this.repaint();
    });
    steps.addEventListener("blur", () => (steps.selectedIndex = 0));

    const arrows = attrs(el("input"), { type: "checkbox" });
    arrows.checked = choices.arrows;
    arrows.addEventListener("change", () => {
      choices.arrows = arrows.checked;
      this.repaint();
    });
    const hint = "Drawn for the selection, or for all kernels once few are in view";
    return el(
      "div",
      "row lanes-tools",
      search,
      this.matches,
      el("span", "grow"),
      rank.gpus.length > 0 &&
        attrs(el("label", "nowrap", arrows, " Launch arrows"), { title: hint }),
      names.length > 1 && attrs(steps, { "aria-label": "Go to a step" }),
      iconButton("+", "Zoom in", () => zoomBy(this, 1)),
      iconButton("−", "Zoom out", () => zoomBy(this, -1)),
      button("button", () => showAll(this), "Show all"),
    );
  }
}

export function timelineTab(scope: Scope): HTMLElement {
  const { ranks } = scope.profile;
  const missing = ranks.filter(({ spans }) => !spans).length;
  if (missing === ranks.length) {
    return note("This saved result has no timeline. Load the profile again to see it.");
  }
  const { element } = new Timeline(scope);
  const text = `${missing} of the ranks have no lanes here, for their size. Open fewer to see them.`;
  if (missing) element.prepend(note(text));
  return element;
}
