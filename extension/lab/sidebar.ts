/** A card for each cell that compiled something, with its history of runs. */
import { Widget } from "@lumino/widgets";
import type { Entry } from "../kernel/entry";
import { attrs, button, el, fill, note } from "../viewer/dom";
import { clock } from "../viewer/format";
import { Status } from "../viewer/status";
import { headerSwitches, verdictLine, type Owner } from "../viewer/switches";
import { addStyle } from "../viewer/theme";
import { cardsOf, labelOf, type Card } from "./cards";
import type { Link } from "./link";
import type { Tabs } from "./tabs";

export class Sidebar extends Widget {
  private link: Link | undefined;
  private stops: (() => void)[] = [];
  /** Up to two entries to compare, in the order of picking. */
  private picked: Entry[] = [];
  private activeCard: Card["cell"];

  constructor(private readonly tabs: Tabs) {
    super({ node: el("div", "root sidebar") });
    addStyle(this.node);
  }

  follow(link: Link | undefined): void {
    const signals = (of: Link | undefined) =>
      of
        ? [
            of.changed,
            of.notebook.content.activeCellChanged,
            of.notebook.content.modelContentChanged,
          ]
        : [];
    for (const signal of signals(this.link)) signal.disconnect(this.refresh);
    if (link !== this.link) this.picked = [];
    this.link = link;
    for (const signal of signals(link)) signal.connect(this.refresh);
    this.update();
  }

  private readonly refresh = () => this.update();

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onUpdateRequest(): void {
    if (!this.isVisible) return;
    for (const stop of this.stops.splice(0)) stop();
    const { link, node } = this;
    const focus = node.querySelector<HTMLElement>(":focus")?.dataset.focus;
    const cards = link ? cardsOf(link) : [];
    const comparable = cards.flatMap(({ history }) => history).filter(({ send }) => send);
    this.picked = this.picked.filter((entry) => comparable.includes(entry));
    const help = link
      ? note(
          "Nothing is compiled yet. Run ",
          el("code", "", "%load_ext thunderlab"),
          ", then start a cell with ",
          el("code", "", "%%thunder"),
          ".",
        )
      : note("Open a notebook to see its runs.");
    fill(
      node,
      el("div", "heading", link?.notebook.title.label ?? "thunderlab"),
      ...(link ? cards.map((card) => this.card(link, card, comparable.length > 1)) : []),
      cards.length === 0 && help,
      comparable.length > 1 && this.compareBar(),
    );
    const controls = [...node.querySelectorAll<HTMLElement>("[data-focus]")];
    controls.find(({ dataset }) => dataset.focus === focus)?.focus({ preventScroll: true });
    // Only when the user moves to another cell: they may have scrolled to pick a run.
    const active = cards.find(
      ({ cell }) => cell === link?.notebook.content.activeCell?.model,
    )?.cell;
    if (active !== this.activeCard) {
      node.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
    }
    this.activeCard = active;
  }

  private ownerFor(entry: Entry): Owner {
    const onStatus = (listener: () => void) => {
      listener();
      this.stops.push(entry.listen((notice) => notice === "status" && listener()));
    };
    return { entry, onStatus };
  }

  private card(link: Link, { cell, current, history }: Card, canCompare: boolean): HTMLElement {
    const { id, name, verdict, executors, transforms = [], replay = [] } = current.summary;
    const replayed = replay.map((fact) => ({ ...fact, label: `${fact.label}, replayed` }));
    const [owner, status] = [this.ownerFor(current), new Status(current)];
    owner.onStatus(() => status.update());
    const switches = el("div", "row", ...headerSwitches(owner, executors, transforms));
    for (const { dataset } of switches.querySelectorAll("button")) dataset.focus += id;
    const place = cell
      ? button("link nowrap", () => link.goTo(cell), `cell [${cell.executionCount ?? " "}]`)
      : el("span", "faint nowrap", "deleted cell");
    const hasHistory = history.length > 1 || (canCompare && current.send);
    const card = el(
      "div",
      "card",
      el("div", "row spread", el("b", "name", name), place),
      verdictLine([...verdict, ...replayed], ({ view }) => this.tabs.open(link, current, { view })),
      switches,
      el(
        "div",
        "row",
        button(
          "button",
          () => this.tabs.open(link, current),
          verdict.length ? "Open" : "Measure and open",
        ),
      ),
      status.progress,
      status.notices,
      cell?.isDirty &&
        !current.staleness &&
        el("div", "banner stale", "The cell was edited since it ran."),
      hasHistory && el("div", "history", ...history.map((entry) => this.historyRow(link, entry))),
    );
    return attrs(card, {
      "aria-current": cell !== undefined && cell === link.notebook.content.activeCell?.model,
    });
  }

  private historyRow(link: Link, entry: Entry): HTMLElement {
    const { id, name, started, change } = entry.summary;
    const label = labelOf(entry);
    const box = attrs(el("input"), {
      type: "checkbox",
      "aria-label": `Pick ${label} to compare`,
      "data-focus": `pick ${id}`,
    });
    [box.checked, box.disabled] = [this.picked.includes(entry), !entry.send];
    box.addEventListener("change", () => {
      const others = this.picked.filter((other) => other !== entry);
      this.picked = box.checked ? [...others.slice(-1), entry] : others;
      this.update();
    });
    const open = button("link clip", () => this.tabs.open(link, entry), label);
    const outcome = change
      ? attrs(el("span", `clip toned ${change.tone}`, change.difference), {
          title: `${change.label}, against the run before: ${change.before} → ${change.after}`,
        })
      : el("span", "clip faint", started ? clock(started) : "");
    const title = started ? `${name}, ${clock(started)}` : name;
    return el("div", "history-row", box, attrs(open, { title }), outcome);
  }

  private compareBar(): HTMLElement {
    const [before, after] = this.picked.toSorted(({ summary: a }, { summary: b }) =>
      a.started && b.started ? a.started - b.started : 0,
    );
    if (!before || !after) return el("div", "compare-bar", note("Tick two runs to compare them."));
    const label = `Compare ${labelOf(before)} with ${labelOf(after)}`;
    const status = new Status(after);
    const error = el("div", "toned bad");
    this.ownerFor(after).onStatus(() => {
      status.update();
      error.textContent = after.error;
    });
    const compare = button("button primary clip", () => this.tabs.compare(before, after), label);
    return el("div", "compare-bar", compare, status.progress, error);
  }
}
