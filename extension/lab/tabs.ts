/** Runs and comparisons, opened in the main area, or over the page where that has no tabs. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { MainAreaWidget } from "@jupyterlab/apputils";
import { closeIcon, ToolbarButton } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";
import type { Entry } from "../kernel/entry";
import type { Choices } from "../viewer/context";
import { runName } from "../viewer/format";
import { labelOf } from "./cards";
import { icon } from "./icon";
import type { Link } from "./link";
import { ViewerWidget } from "./outputs";

type Tab = MainAreaWidget<ViewerWidget>;

export class Tabs {
  private readonly opened = new WeakMap<Entry, Tab>();

  constructor(private readonly app: JupyterFrontEnd) {}

  open({ connection, rerun }: Link, main: Entry, choices?: Partial<Choices>): void {
    const { name, started, verdict } = main.summary;
    let tab = this.opened.get(main);
    if (!tab || tab.isDisposed) {
      tab = this.add(started ? `${runName(main.summary)} ${name}` : name);
      this.opened.set(main, tab);
    }
    const { content } = tab;
    void content.display((viewer) =>
      viewer.mount(content.node, connection.groupOf(main), { place: "page", choices, rerun }),
    );
    if (verdict.length === 0) main.measureIfDue();
    this.app.shell.activateById(tab.id);
  }

  compare(before: Entry, after: Entry): void {
    after.askForComparison(before, (comparison) => {
      const { content, id } = this.add(`${labelOf(before)} → ${labelOf(after)}`);
      void content.display((viewer) => viewer.mountComparison(content.node, comparison, "page"));
      this.app.shell.activateById(id);
    });
  }

  add(label: string): Tab {
    const tab = new MainAreaWidget({ content: new ViewerWidget() });
    tab.title.label = label;
    tab.title.icon = icon;
    this.app.shell.add(tab, "main");
    // Notebook 7 holds one document, and ignores any other.
    if (!tab.parent) this.coverPage(tab);
    return tab;
  }

  private coverPage(tab: Tab): void {
    const { shell } = this.app;
    const [wasInert, focused] = [shell.node.inert, document.activeElement];
    const onClick = () => tab.dispose();
    const back = new ToolbarButton({ icon: closeIcon, label: "Back to the notebook", onClick });
    tab.toolbar.addItem("back", back);
    tab.node.setAttribute("role", "dialog");
    tab.node.setAttribute("aria-label", tab.title.label);
    Object.assign(tab.node.style, { position: "fixed", inset: "0", zIndex: "1000" });
    const resize = () => tab.update();
    window.addEventListener("resize", resize);
    tab.disposed.connect(() => {
      window.removeEventListener("resize", resize);
      shell.node.inert = wasInert;
      if (focused instanceof HTMLElement) focused.focus({ preventScroll: true });
    });
    shell.node.inert = true;
    Widget.attach(tab, document.body);
    tab.activate();
  }
}
