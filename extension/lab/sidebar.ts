/** The active notebook's compiled functions: those in its kernel, and those in its outputs. */
import type { CodeCellModel } from "@jupyterlab/cells";
import { Widget } from "@lumino/widgets";
import type { Snapshot } from "../kernel/connection";
import type { Run } from "../kernel/run";
import type { ViewName } from "../viewer/context";
import { attrs, button, el, fill, note } from "../viewer/dom";
import { Status } from "../viewer/status";
import { usableSwitches, verdictLine } from "../viewer/switches";
import { addStyle } from "../viewer/theme";
import type { Link } from "./link";
import { MIME_TYPE } from "./outputs";

export interface Entry {
  run: Run;
  cell: CodeCellModel | undefined;
}

function savedRuns(link: Link, cell: CodeCellModel): Run[] {
  const outputs = Array.from({ length: cell.outputs.length }, (_, i) => cell.outputs.get(i));
  return outputs.flatMap(({ data }) => {
    try {
      return MIME_TYPE in data
        ? link.connection.restore(data[MIME_TYPE] as unknown as Snapshot)
        : [];
    } catch {
      return []; // The cell itself says that its output is damaged.
    }
  });
}

export function entriesOf(link: Link): Entry[] {
  const all = [...(link.notebook.model?.cells ?? [])];
  const cells = all.filter((cell) => cell.type === "code") as CodeCellModel[];
  const shown = cells.flatMap((cell) => savedRuns(link, cell).map((run) => ({ run, cell })));
  const others = link.connection.live
    .filter((run) => !shown.some((entry) => entry.run === run))
    .map((run) => ({ run, cell: cells.find((cell) => cell.id === run.summary.cell) }));
  const position = ({ cell }: Entry) => (cell ? cells.indexOf(cell) : cells.length);
  return [...shown, ...others].sort((a, b) => position(a) - position(b));
}

export class Sidebar extends Widget {
  private link: Link | undefined;
  private stops: (() => void)[] = [];

  constructor(private readonly open: (run: Run, view?: ViewName) => void) {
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
    const { link } = this;
    const cards = link ? entriesOf(link).map((entry) => this.card(link, entry)) : [];
    const help = link
      ? note(
          "Nothing is compiled yet. Run ",
          el("code", "", "%load_ext thunderlab"),
          ", then start a cell with ",
          el("code", "", "%%thunder"),
          ".",
        )
      : note("Open a notebook to see its compiled functions.");
    fill(
      this.node,
      el("div", "heading", link?.notebook.title.label ?? "thunderlab"),
      ...cards,
      cards.length === 0 && help,
    );
    this.node.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  }

  private card({ notebook }: Link, { run, cell }: Entry): HTMLElement {
    const { name, verdict, executors, transforms = [] } = run.summary;
    const showCell = () => {
      const index = notebook.content.widgets.findIndex((widget) => widget.model === cell);
      notebook.content.activeCellIndex = index;
      void notebook.content.scrollToItem(index);
    };
    const switches = usableSwitches(run, executors, transforms);
    for (const control of switches) control.disabled = !run.send;
    const status = new Status(run);
    this.stops.push(run.listen((change) => change === "status" && status.update()));
    const card = el(
      "div",
      "card",
      el("b", "name", name),
      verdictLine(verdict, (fact) => this.open(run, fact.view)),
      switches.length > 0 && el("div", "row", ...switches),
      el(
        "div",
        "row spread",
        button("button", () => this.open(run), verdict.length ? "Open" : "Measure and open"),
        cell && button("link", showCell, `cell [${cell.executionCount ?? " "}]`),
      ),
      status.progress,
      status.notices,
      cell?.isDirty &&
        !run.staleness &&
        el("div", "banner stale", "The cell was edited since it ran."),
    );
    return attrs(card, {
      "aria-current": cell !== undefined && cell === notebook.content.activeCell?.model,
    });
  }
}
