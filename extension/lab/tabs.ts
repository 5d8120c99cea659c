/** Runs and comparisons, opened in the main area. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { MainAreaWidget } from "@jupyterlab/apputils";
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

  private add(label: string): Tab {
    const tab = new MainAreaWidget({ content: new ViewerWidget() });
    tab.title.label = label;
    tab.title.icon = icon;
    this.app.shell.add(tab, "main");
    return tab;
  }
}
