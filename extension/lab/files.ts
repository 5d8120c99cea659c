/** Reports and profiles, opened from the file browser. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import {
  ABCWidgetFactory,
  DocumentModel,
  DocumentWidget,
  TextModelFactory,
  type DocumentRegistry,
} from "@jupyterlab/docregistry";
import type { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import type { ServiceManager } from "@jupyterlab/services";
import { messageOf } from "../viewer/document";
import { attrs, el, fill } from "../viewer/dom";
import { addStyle } from "../viewer/theme";
import { icon } from "./icon";
import { loadInKernel } from "./loading";
import { ViewerWidget } from "./outputs";
import type { Tabs } from "./tabs";
import { loadViewer } from "./viewer";

const REPORT = "thunderlab report";
const PROFILE = "thunderlab profile";
const OPEN_RANKS = "thunderlab:open-ranks";
const JSON_NAME = /\.json(\.gz)?$/i;

async function showFiles(
  content: ViewerWidget,
  services: ServiceManager.IManager,
  paths: string[],
): Promise<void> {
  const say = (classes: string, role: string, ...parts: (string | HTMLElement)[]) => {
    addStyle(content.node);
    fill(content.node, el("div", "root", attrs(el("div", classes, ...parts), { role })));
  };
  const closing = new AbortController();
  content.disposed.connect(() => closing.abort());
  say("banner", "status", el("progress"), "Reading the profile in a kernel of its own…");
  try {
    const loading = loadInKernel(services, paths, closing.signal);
    const [packed, { unpack }] = await Promise.all([loading, loadViewer()]);
    const text = await unpack(packed);
    await content.display((viewer) => viewer.mountText(content.node, text));
  } catch (error) {
    say("banner error", "alert", messageOf(error));
  }
}

/** A profile may be too large for the browser, so its document holds only its path. */
class UnreadModelFactory extends TextModelFactory {
  override get name(): string {
    return PROFILE;
  }

  override get fileFormat(): null {
    return null;
  }

  override createNew(): DocumentModel {
    // JupyterLab does not copy the file of a collaborative model to a checkpoint.
    return new DocumentModel({ collaborationEnabled: true });
  }
}

class FileFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(
    private readonly services: ServiceManager.IManager,
    options: DocumentRegistry.IWidgetFactoryOptions<DocumentWidget>,
  ) {
    super({ ...options, readOnly: true });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    if (this.name === PROFILE) {
      // Ctrl+S ignores `readOnly`, and would write the empty model over the profile.
      context.save = () => Promise.resolve();
      context.saveAs = () => Promise.resolve(false);
    }
    const content = new ViewerWidget();
    const show = () => {
      const text = context.model.toString();
      const isProfile = this.name === PROFILE || /"traceEvents"\s*:/.test(text);
      if (isProfile) void showFiles(content, this.services, [context.path]);
      else void content.display((viewer) => viewer.mountText(content.node, text));
    };
    void context.ready.then(() => {
      show();
      context.model.contentChanged.connect(show, content);
    });
    return new DocumentWidget({ content, context });
  }
}

function addRanksCommand(app: JupyterFrontEnd, tabs: Tabs, browsers: IFileBrowserFactory): void {
  const selected = () => [...(browsers.tracker.currentWidget?.selectedItems() ?? [])];
  app.commands.addCommand(OPEN_RANKS, {
    label: "Open as the Ranks of One Run",
    icon,
    isVisible: () => selected().length > 1 && selected().every(({ name }) => JSON_NAME.test(name)),
    execute: () => {
      const paths = selected().map(({ path }) => path);
      const tab = tabs.add(`${paths.length} ranks`);
      app.shell.activateById(tab.id);
      void showFiles(tab.content, app.serviceManager, paths);
    },
  });
  app.contextMenu.addItem({ command: OPEN_RANKS, selector: ".jp-DirListing-item", rank: 1.5 });
}

export function registerFiles(
  app: JupyterFrontEnd,
  tabs: Tabs,
  browsers: IFileBrowserFactory | null,
): void {
  const { docRegistry, serviceManager } = app;
  docRegistry.addModelFactory(new UnreadModelFactory(false));
  const kinds = [
    { name: REPORT, modelName: "text", extensions: [".thunderlab.json"] },
    // As `tensorboard_trace_handler` names them, and as torch's tutorials do.
    {
      name: PROFILE,
      modelName: PROFILE,
      extensions: [".pt.trace.json", ".json.gz"],
      pattern: "^trace([-_]?\\d+)?\\.json$",
    },
  ];
  for (const { name, modelName, ...names } of kinds) {
    docRegistry.addFileType({ name, displayName: name, icon, ...names });
    const options = { name, modelName, fileTypes: [name, "json"], defaultFor: [name] };
    docRegistry.addWidgetFactory(new FileFactory(serviceManager, options));
  }
  if (browsers) addRanksCommand(app, tabs, browsers);
}
