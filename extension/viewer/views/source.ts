/** The user's code with its times, above the trace that it became. Libraries' code is folded. */
import { codeView, ROW_HEIGHT, sourceRows, traceRows, type Row } from "../code";
import type { Context } from "../context";
import { costOf, costText, ESTIMATE_NOTE, NO_COST } from "../costs";
import { attrs, button, el, fill, note } from "../dom";
import type { Lookup } from "../lookup";
import { chosenPosition } from "./stages";

const ROWS_ABOVE_FOCUS = 9;

/** The functions in which operations began, in the order of their first call, or events arose. */
function sourcesInUse({ report }: Lookup): number[] {
  const stacks = report.origins.flatMap(({ stack }) => stack);
  const events = report.events.flatMap(({ line }) => line ?? []);
  const lines = stacks.length ? [...stacks, ...events] : report.lines.keys();
  return [...new Set([...lines].flatMap((line) => report.lines[line]?.source ?? []))];
}

/** The line whose own operations take longest. */
function hottestLine({ costs }: Lookup): number | undefined {
  const shares = [...costs.ownLines.values()].filter(({ index }) => index !== null);
  shares.sort((a, b) => costOf(b).seconds - costOf(a).seconds);
  return shares[0]?.index ?? undefined;
}

/** The user's last line on the way to the hottest one, or that one itself if there is none. */
function firstLine(lookup: Lookup, hottest: number | undefined): number | undefined {
  const { stack = [] } = lookup.report.origins.find((o) => o.stack.at(-1) === hottest) ?? {};
  return stack.findLast((line) => !lookup.isLibraryLine(line)) ?? hottest;
}

class SourceListing {
  readonly bar = el("div", "row source-bar");
  readonly body = el("div", "column grow source");
  private readonly own: number[];
  private readonly libraries: number[];
  private readonly open: Set<number>;
  private readonly meaning = attrs(el("span", "note clip grow"), { title: ESTIMATE_NOTE });
  private readonly redraw: () => void;
  /** The line to scroll to at the next drawing. Without one, the listing stays where it is. */
  private focus: number | undefined;
  private scrolled = 0;
  private scope: number | undefined;

  constructor(private readonly context: Context) {
    const { lookup, report } = context;
    const sources = sourcesInUse(lookup);
    this.own = sources.filter((index) => !report.sources[index]?.library);
    this.libraries = sources.filter((index) => report.sources[index]?.library);
    this.open = new Set(this.own);
    const hottest = hottestLine(lookup);
    if (hottest !== undefined) fill(this.bar, this.meaning, this.hottestLink(hottest));
    this.follow(this.selectedLine() ?? firstLine(lookup, hottest));
    this.redraw = context.slot(this.body, (inner) => this.draw(inner));
    context.onSelection(() => {
      const [scope, count] = [this.scope, this.open.size];
      // What was clicked in the listing is in sight already.
      this.follow(this.hasFocus ? undefined : this.selectedLine());
      if (scope !== this.scope || count !== this.open.size) this.drawAgain();
    });
  }

  private get hasFocus(): boolean {
    return this.body.contains(document.activeElement);
  }

  private selectedLine(): number | undefined {
    const { lookup, entry } = this.context;
    const { line, node, module } = entry.selection;
    if (node !== undefined) return lookup.linesOf(node)[0];
    return module === undefined ? line : lookup.lineOfModule(module);
  }

  private follow(line: number | undefined): void {
    const source = line === undefined ? undefined : this.context.report.lines[line]?.source;
    if (source !== undefined) this.open.add(source);
    this.focus = line;
    this.scope = this.context.lookup.costs.scopeOf(this.context.entry.selection);
  }

  private drawAgain(): void {
    const { body, hasFocus } = this;
    this.scrolled = body.firstElementChild?.scrollTop ?? 0;
    this.redraw();
    if (hasFocus) body.querySelector<HTMLElement>(".tl-code")?.focus({ preventScroll: true });
  }

  private functionRows(index: number): Row[] {
    const { context, open, scope } = this;
    const { file = "", function: name = "" } = context.report.sources[index] ?? {};
    const title: Row = {
      text: `${open.has(index) ? "▾" : "▸"} ${name}  # ${file}`,
      classes: "title",
      cost: context.lookup.costs.bySource(scope).get(index),
      action: () => {
        if (!open.delete(index)) open.add(index);
        this.focus = undefined;
        this.drawAgain();
      },
    };
    return open.has(index) ? [title, ...sourceRows(context, index, scope), { text: "" }] : [title];
  }

  private draw(context: Context): HTMLElement {
    const costs = context.lookup.costs.bySource(this.scope);
    const seconds = (index: number) => (costs.get(index) ?? NO_COST).seconds;
    const libraries = this.libraries.toSorted((a, b) => seconds(b) - seconds(a));
    const rows = [
      ...this.own.flatMap((index) => this.functionRows(index)),
      ...(libraries.length ? [{ text: "# In libraries, costliest first. Click to unfold." }] : []),
      ...libraries.flatMap((index) => this.functionRows(index)),
    ];
    const focused = rows.find(({ target }) => target && target.line === this.focus);
    const anchor = focused ?? rows[0];
    if (anchor) anchor.anchor = focused ? ROWS_ABOVE_FOCUS * ROW_HEIGHT : -this.scrolled;
    this.meaning.textContent = `${this.meaningOfTimes()} ≈ is an estimate.`;
    return rows.length ? codeView(context, rows, undefined, true) : note("No source was kept.");
  }

  private hottestLink(line: number): HTMLElement {
    const { context } = this;
    const { lookup } = context;
    const jump = () => {
      context.select({ line });
      this.follow(line);
      this.drawAgain();
    };
    const cost = costText(costOf(lookup.costs.ownLines.get(line)));
    const link = button("link nowrap", jump, `Hottest line: ${lookup.lineName(line)}, ${cost}`);
    return attrs(link, { title: lookup.lineText(line) });
  }

  private meaningOfTimes(): string {
    const { lookup, report } = this.context;
    if (this.scope === undefined) {
      const calls = report.timings?.inclusive_lines ? "with" : "without";
      const trains = report.timings?.lines.some(({ backward }) => backward > 0);
      const gradients = trains ? ", and has its gradients" : "";
      return `A line's time is over all its runs, ${calls} what it calls${gradients}.`;
    }
    const whole = costText(lookup.costs.ofModule(this.scope));
    return `Times are the ${whole} of ${lookup.moduleName(this.scope)} alone.`;
  }
}

/** Lines beyond a graph break have their times in another call. */
function otherParts({ report, host }: Context): HTMLElement | false {
  const whole = host.calls.described(report.call)?.part_of;
  const links = host.calls.entries.flatMap((entry) => {
    const call = host.calls.described(entry.summary.call);
    if (!call || call.part_of !== whole || call.id === report.call) return [];
    return button("link nowrap", () => host.open(entry, "source"), call.name);
  });
  const text = `Only this part of ${whole} is timed here.${links.length ? " Its others:" : ""}`;
  return whole !== undefined && el("div", "row other-parts", note(text), ...links);
}

export function sourceView(context: Context): HTMLElement {
  const { bar, body } = new SourceListing(context);
  const position = chosenPosition(context);
  const [stage, content] = [context.report.stages[position], context.lookup.content(position)];
  return el(
    "div",
    "column grow",
    bar,
    otherParts(context),
    body,
    stage && el("div", "heading", `${stage.phase}: ${stage.name}`),
    content && codeView(context, traceRows(context, content)),
  );
}
