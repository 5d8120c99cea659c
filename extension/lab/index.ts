/** The JupyterLab plugin. */
import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, MainAreaWidget } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { LabIcon } from "@jupyterlab/ui-components";
import type { Run } from "../kernel/run";
import type { Choices } from "../viewer/context";
import { Link } from "./link";
import { outputFactory, ReportFileFactory, ViewerWidget } from "./outputs";
import { entriesOf, Sidebar } from "./sidebar";

/** Lower wins. The widget in the same output has -10. */
const OUTPUT_RANK = -20;

const icon = new LabIcon({
  name: "thunderlab:bolt",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" d="M14.5 1.5 4 14h6.5L9 22.5 20 9.5h-6.8z"/></svg>',
});

function tabOpener(app: JupyterFrontEnd): (run: Run, choices?: Partial<Choices>) => void {
  const tabs = new WeakMap<Run, MainAreaWidget<ViewerWidget>>();
  return (run, choices) => {
    let tab = tabs.get(run);
    if (!tab || tab.isDisposed) {
      tabs.set(run, (tab = new MainAreaWidget({ content: new ViewerWidget() })));
      tab.title.label = run.summary.name;
      tab.title.icon = icon;
      app.shell.add(tab, "main");
    }
    const { content } = tab;
    void content.display((viewer) => viewer.mount(content.node, [run], { place: "page", choices }));
    if (run.summary.verdict.length === 0) run.command({ action: "measure" });
    app.shell.activateById(tab.id);
  };
}

function registerReportFiles({ docRegistry }: JupyterFrontEnd): void {
  const name = "thunderlab report";
  docRegistry.addFileType({ name, displayName: name, extensions: [".thunderlab.json"], icon });
  docRegistry.addWidgetFactory(
    new ReportFileFactory({ name, fileTypes: [name, "json"], defaultFor: [name], readOnly: true }),
  );
}

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
): void {
  const openTab = tabOpener(app);
  const links = new WeakMap<NotebookPanel, Link>();
  const linkOf = (notebook: NotebookPanel) => {
    let link = links.get(notebook);
    if (!link) {
      links.set(notebook, (link = new Link(notebook)));
      notebook.content.rendermime.addFactory(outputFactory(link.connection, openTab), OUTPUT_RANK);
    }
    return link;
  };
  notebooks.forEach(linkOf);
  notebooks.widgetAdded.connect((_, notebook) => linkOf(notebook));

  const sidebar = new Sidebar((run, view) => openTab(run, view && { view }));
  sidebar.id = "thunderlab-sidebar";
  sidebar.title.icon = icon;
  sidebar.title.caption = "thunderlab";
  app.shell.add(sidebar, "left", { rank: 450 });
  restorer?.add(sidebar, sidebar.id);
  notebooks.currentChanged.connect((_, notebook) =>
    sidebar.follow(notebook ? linkOf(notebook) : undefined),
  );
  registerReportFiles(app);

  const activeRun = () => {
    const { currentWidget: notebook, activeCell } = notebooks;
    const entries = notebook ? entriesOf(linkOf(notebook)) : [];
    return entries.find(({ cell }) => cell && cell === activeCell?.model)?.run;
  };
  const add = (command: string, label: string, execute: () => void, isEnabled = () => true) => {
    app.commands.addCommand(`thunderlab:${command}`, { label, execute, isEnabled });
    palette?.addItem({ command: `thunderlab:${command}`, category: "thunderlab" });
  };
  const addForRun = (command: string, label: string, act: (run: Run) => void) => {
    const execute = () => {
      const run = activeRun();
      if (run) act(run);
    };
    add(command, label, execute, () => activeRun() !== undefined);
  };
  add("sidebar", "Show Compiled Functions", () => app.shell.activateById(sidebar.id));
  addForRun("open", "Open This Cell's Result in a Tab", openTab);
  addForRun("measure", "Measure This Cell Again", (run) => run.command({ action: "measure" }));
  addForRun("diagnose", "Find the First NaN or Drift in This Cell", (run) => {
    openTab(run, { view: "numerics" });
    run.command({ action: "diagnose" });
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "thunderlab:plugin",
  description: "Shows what the thunderlab compiler made of a notebook's code.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette],
  activate,
};

export default plugin;
