/** Can I send this to a colleague? All but a script are made in the page, without a kernel. */
import { Context } from "./context";
import { messageOf, pack } from "./document";
import { attrs, button, el } from "./dom";
import { fileDot } from "./graph/dot";
import { fusionFlows, modelFlows } from "./graph/flow";
import { layOut } from "./graph/layout";
import { chosenFlow } from "./graph/panel";
import { sceneOf } from "./graph/scene";
import { sightOf } from "./graph/sight";
import { Lookup } from "./lookup";
import page from "./page.html";
import { redacted } from "./redaction";
import type { Report, Timings } from "./schema";
import { marksOf } from "./views/ranks";
import { chosenStageFlow } from "./views/stages";

async function htmlPage({ choices, host }: Context): Promise<string> {
  const ownSource = await (await fetch(import.meta.url)).text();
  const parts: Record<string, string> = {
    viewer: await pack(ownSource),
    report: await pack(JSON.stringify(await host.calls.document())),
    state: await pack(JSON.stringify({ choices, selection: host.entry.selection })),
  };
  return page.replace(/\{\{(\w+)\}\}/g, (_, name: string) => parts[name] ?? "");
}

function dot(context: Context): string {
  const { lookup, choices } = context;
  const flows = (choices.view === "fusion" ? fusionFlows : modelFlows)(lookup);
  const flow =
    (choices.view === "stages" && chosenStageFlow(context)) || chosenFlow(context, flows);
  if (!flow) throw new Error("There is no graph to export.");
  // The scene on the screen has the live report's labels.
  return fileDot(lookup, sceneOf(lookup, flow, sightOf(context, flow).open));
}

/** The ranks' real calls if there are several ranks, or nothing else. Otherwise the replay. */
function lanesOf({ communication, timings }: Report): Timings["lanes"] {
  const ranks = communication?.ranks ?? [];
  if (timings && ranks.length < 2) return timings.lanes;
  if (ranks.length === 0) throw new Error("There is no timeline to export: measure first.");
  return ranks.map((rank) => ({
    name: `rank ${rank.rank}`,
    kind: "host",
    spans: marksOf(rank)
      .filter(({ kind }) => kind !== "start")
      .map(({ label: [name = ""], start, seconds }) => ({ name, start, seconds })),
  }));
}

function chromeTrace({ report, lookup }: Context): string {
  const traceEvents = lanesOf(report).flatMap((lane, tid) => [
    { ph: "M", name: "thread_name", pid: 0, tid, args: { name: lane.name } },
    ...lane.spans.map(({ name, start, seconds, node }) => {
      const args = node === undefined ? {} : { source: lookup.place(node) };
      return { ph: "X", name, pid: 0, tid, ts: start * 1e6, dur: seconds * 1e6, args };
    }),
  ]);
  return JSON.stringify({ traceEvents });
}

const FORMATS: [string, string, (context: Context) => string | Promise<string>][] = [
  ["Offline page (HTML)", "html", htmlPage],
  [
    "Report (JSON)",
    "thunderlab.json",
    async ({ host }) => JSON.stringify(await host.calls.document()),
  ],
  ["Graph (SVG)", "svg", (context) => layOut(dot(context))],
  ["Graph (DOT)", "dot", dot],
  ["Chrome trace, for Perfetto", "trace.json", chromeTrace],
];

function download(name: string, text: string): void {
  const url = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  attrs(el("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export function saveScript({ host, lookup }: Context, node: number): void {
  host.entry.askForScript(node, (text) => download(`${lookup.nodeName(node)}.py`, text));
}

export function exportMenu(context: Context): HTMLElement {
  const { entry } = context;
  const stem = context.report.name.replace(/[^\p{L}\p{N}_-]+/gu, "_") || "report";
  // A profile has no graph, and is a Chrome trace already.
  const formats = context.report.profile ? FORMATS.slice(0, 2) : FORMATS;
  const options = formats.map(([label, suffix, make]) => {
    const save = async () => {
      menu.open = false;
      try {
        const lookup = new Lookup(redacted(context.report));
        download(`${stem}.${suffix}`, await make(new Context({ ...context.host, lookup })));
      } catch (error) {
        entry.error = messageOf(error);
        entry.announce("status");
      }
    };
    return button("option", () => void save(), label);
  });
  const menu = el(
    "details",
    "export",
    el("summary", "button", "Export"),
    el("div", "menu", ...options),
  );
  menu.addEventListener("focusout", ({ relatedTarget }) => {
    if (!menu.contains(relatedTarget as Node | null)) menu.open = false;
  });
  return menu;
}
