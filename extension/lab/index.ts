/** The JupyterLab plugin. */
import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import type { Entry } from "../kernel/entry";
import { cardsOf } from "./cards";
import { registerFiles } from "./files";
import { icon } from "./icon";
import { Link } from "./link";
import { outputFactory } from "./outputs";
import { Sidebar } from "./sidebar";
import { Tabs } from "./tabs";

/** Lower wins. The widget in the same output has -10. */
const OUTPUT_RANK = -20;

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  browsers: IFileBrowserFactory | null,
): void {
  const tabs = new Tabs(app);
  const links = new WeakMap<NotebookPanel, Link>();
  const linkOf = (notebook: NotebookPanel) => {
    const known = links.get(notebook);
    if (known) return known;
    const link = new Link(notebook);
    links.set(notebook, link);
    const factory = outputFactory(link.connection, {
      openLarge: (entry, choices) => tabs.open(link, entry, choices),
      rerun: link.rerun,
    });
    notebook.content.rendermime.addFactory(factory, OUTPUT_RANK);
    return link;
  };
  notebooks.forEach(linkOf);
  notebooks.widgetAdded.connect((_, notebook) => linkOf(notebook));

  const sidebar = new Sidebar(tabs);
  sidebar.id = "thunderlab-sidebar";
  sidebar.title.icon = icon;
  sidebar.title.caption = "thunderlab";
  app.shell.add(sidebar, "left", { rank: 450 });
  restorer?.add(sidebar, sidebar.id);
  notebooks.currentChanged.connect((_, notebook) =>
    sidebar.follow(notebook ? linkOf(notebook) : undefined),
  );
  registerFiles(app, tabs, browsers);

  const add = (command: string, label: string, execute: () => void, isEnabled = () => true) => {
    app.commands.addCommand(`thunderlab:${command}`, { label, execute, isEnabled });
    palette?.addItem({ command: `thunderlab:${command}`, category: "thunderlab" });
  };
  const active = (): [Link, Entry] | undefined => {
    const { currentWidget: notebook, activeCell } = notebooks;
    if (!notebook || !activeCell) return undefined;
    const link = linkOf(notebook);
    const card = cardsOf(link).find(({ cell }) => cell === activeCell.model);
    return card && [link, card.current];
  };
  const addForCell = (command: string, label: string, act: (link: Link, entry: Entry) => void) => {
    const execute = () => {
      const found = active();
      if (found) act(...found);
    };
    add(command, label, execute, () => active() !== undefined);
  };
  add("sidebar", "Show Runs and Compiled Functions", () => app.shell.activateById(sidebar.id));
  addForCell("open", "Open This Cell's Result in a Tab", (link, entry) => tabs.open(link, entry));
  addForCell("measure", "Measure This Cell Again", (_, entry) =>
    entry.command({ action: "measure" }),
  );
  addForCell("diagnose", "Find the First NaN or Drift in This Cell", (link, entry) => {
    tabs.open(link, entry, { view: "numerics" });
    entry.command({ action: "diagnose" });
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "thunderlab:plugin",
  description: "Shows what the thunderlab compiler made of a notebook's code.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette, IFileBrowserFactory],
  activate,
};

export default plugin;
