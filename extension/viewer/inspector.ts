/** Everything that the report says about the selection. */
import { codeView, plainRows, sourceRows } from "./code";
import { isRunView, type Context } from "./context";
import {
  attrs,
  button,
  copyButton,
  el,
  iconButton,
  list,
  note,
  section,
  table,
  tabs,
  type Child,
} from "./dom";
import { saveScript } from "./exports";
import { bytes, count, percent, sum, time } from "./format";
import { decisionsAbout } from "./graph/boundaries";
import type { Kernel, Timings } from "./schema";
import { decisionRow, distinct, whyNotFused } from "./views/blockers";
import { collectiveFacts } from "./views/ranks";

function cost({ lookup }: Context, seconds: number): string {
  return `${time(seconds)} · ${percent(seconds / lookup.totalSeconds)}`;
}

function facts(entries: Record<string, Child>): HTMLElement {
  const cells = Object.entries(entries).flatMap(([label, value]) =>
    value ? [el("span", "faint", label), el("span", "", value)] : [],
  );
  return el("div", "facts", ...cells);
}

function shareFacts(context: Context, shares: Timings["lines"]): Record<string, Child> {
  const [forward, backward] = [
    sum(shares.map((s) => s.forward)),
    sum(shares.map((s) => s.backward)),
  ];
  return {
    Forward: forward > 0 && cost(context, forward),
    Backward: backward > 0 && cost(context, backward),
    "In eager": shares.some((s) => s.eager) && time(sum(shares.map((s) => s.eager ?? 0))),
  };
}

/** What runs for the selection, costliest first. */
function relatedKernels(context: Context, title: string, except?: number): HTMLElement | null {
  const { lookup, host } = context;
  const seconds = (id: number) => lookup.times.get(id)?.seconds ?? 0;
  const ids = [...host.highlight.nodes].filter((id) => lookup.finalPhase.has(id) && id !== except);
  if (ids.length === 0) return null;
  ids.sort((a, b) => seconds(b) - seconds(a));
  const cells = (id: number) => [
    context.nodeLink(id),
    el("span", "faint", lookup.finalPhase.get(id)),
    seconds(id) ? time(seconds(id)) : "",
  ];
  return section(title, table(["", "", ">"], ids, cells, 6));
}

function source(context: Context, line: number | undefined): HTMLElement | null {
  const index = line === undefined ? undefined : context.report.lines[line]?.source;
  const found = index === undefined ? undefined : context.report.sources[index];
  if (index === undefined || !found?.text) return null;
  return section(
    `${found.file}: ${found.function}`,
    codeView(context, sourceRows(context, index), 7),
  );
}

function generatedSource(context: Context, { sources }: Kernel): HTMLElement | null {
  const languages = Object.keys(sources);
  let [language] = languages;
  if (language === undefined) return null;
  const body = el("div", "generated");
  const text = () => sources[language ?? ""] ?? "";
  const redraw = context.slot(body, (inner) => codeView(inner, plainRows(text()), 16));
  const labels = languages.map((name): [string, string] => [name, name]);
  const chooser = tabs("segments small", labels, language, (chosen) => {
    language = chosen;
    redraw();
  });
  return el(
    "section",
    "section",
    el("div", "heading row", "Generated source", chooser, copyButton("Copy", text)),
    body,
  );
}

function kernelDetails(context: Context, kernel: Kernel): Child[] {
  const { inputs, nodes } = kernel.region;
  const tensors = [
    ...inputs.map((tensor) => ({ ...tensor, role: "in" })),
    ...kernel.outputs.map((tensor) => ({ ...tensor, role: "out" })),
  ];
  const rows = table(
    ["", "", "", ">"],
    tensors,
    ({ role, name, type, bytes: size }) => [
      el("span", "faint", role),
      el("span", "mono clip", name),
      el("span", "mono faint nowrap", type),
      bytes(size),
    ],
    12,
  );
  const members = el("div", "links", ...nodes.slice(0, 60).map((id) => context.nodeLink(id)));
  return [
    kernel.fault && el("div", "finding bad", kernel.fault),
    generatedSource(context, kernel),
    section(`Reads and writes ${bytes(kernel.bytes)}`, rows),
    section(count(nodes.length, "operation"), members),
  ];
}

function decisions(context: Context, id: number): Child[] {
  const { lookup } = context;
  const ids = [id, ...lookup.descendants(id)];
  const verdicts = distinct([
    ...decisionsAbout(lookup, ids, "declined"),
    ...decisionsAbout(lookup, ids, "claimed"),
  ]);
  const ends = distinct(decisionsAbout(lookup, ids, "boundary"));
  const verdictRows = list(verdicts, (d) => decisionRow(context, d, d.node !== id), 6);
  return [
    verdicts.length > 0 && section("Who took it, and why", verdictRows),
    ends.length > 0 &&
      section(
        "Where fusion stops",
        list(ends, (d) => decisionRow(context, d), 4),
      ),
  ];
}

function nodeDetails(context: Context, id: number): Child[] {
  const { lookup } = context;
  const [kernel, timing, fate] = [
    lookup.kernels.get(id),
    lookup.times.get(id),
    lookup.fates.get(id),
  ];
  const [module, lines] = [lookup.moduleOf(id), lookup.linesOf(id)];
  const runs = lookup.finalPhase.has(id);
  const callers = lookup.origins(id)[0]?.stack.slice(0, -1).reverse() ?? [];
  const links = (some: number[]) =>
    some.length > 0 &&
    el("span", "links", ...some.slice(0, 6).map((line) => context.lineLink(line)));
  return [
    facts({
      Result: !kernel && el("span", "mono", lookup.nodes.get(id)?.type),
      Time: timing && `${cost(context, timing.seconds)} · ${timing.phase}`,
      ...collectiveFacts(context, id),
      "On the host": timing?.host_seconds !== undefined && time(timing.host_seconds),
      Bandwidth:
        timing?.bytes && timing.seconds ? `${bytes(timing.bytes / timing.seconds)}/s` : null,
      "Run by": runs && (kernel?.executor ?? "torch"),
      Then: !runs && fate && `${fate.reason} (stage "${fate.stage.name}")`,
      Module: module !== null && context.pick("link", { module }, lookup.moduleName(module)),
      Source: links(lines),
      "Called from": !kernel && links(callers.slice(0, 3)),
    }),
    kernel &&
      runs &&
      el(
        "div",
        "row",
        context.action("Unfuse this region", { action: "unfuse", node: id }),
        context.needsKernel(button("button", () => saveScript(context, id), "Save as script")),
      ),
    ...(kernel ? kernelDetails(context, kernel) : []),
    source(context, lines[0]),
    ...decisions(context, id),
    relatedKernels(context, runs ? "Related" : "Runs in", id),
    note("Shift-click another operation or module to ask why the two were not fused."),
  ];
}

function details(context: Context): [string, Child[]] {
  const { lookup, report } = context;
  const { node, other, line, module } = context.host.entry.selection;
  if (other) return ["Why not fused?", whyNotFused(context, { node, module }, other)];
  if (node !== undefined) return [lookup.nodeName(node), nodeDetails(context, node)];
  if (line !== undefined) {
    const shares = report.timings?.lines.filter((share) => share.index === line) ?? [];
    const parts = [facts(shareFacts(context, shares)), source(context, line)];
    return [lookup.lineName(line), [...parts, relatedKernels(context, "Runs in")]];
  }
  const chosen = module ?? -1;
  const { type, parent = null } = report.modules[chosen] ?? {};
  const shares = report.timings?.modules.filter((s) =>
    lookup.moduleChain(s.index).includes(chosen),
  );
  const inside =
    parent !== null && context.pick("link", { module: parent }, lookup.moduleName(parent));
  const own = report.origins.find((origin) => origin.module === chosen)?.stack.at(-1);
  return [
    lookup.moduleName(chosen),
    [
      facts({ Class: type, Inside: inside, ...shareFacts(context, shares ?? []) }),
      source(context, own),
      relatedKernels(context, "Runs in"),
    ],
  ];
}

export function inspector(context: Context): HTMLElement {
  const { node, line, module } = context.host.entry.selection;
  if ((node ?? line ?? module) === undefined) return attrs(el("div"), { hidden: true });
  const [title, parts] = details(context);
  const close = iconButton("✕", "Clear the selection", () => context.select({}));
  const { choices, report, host } = context;
  const call = report.timings && host.calls.described(report.call);
  const widen = iconButton("↔", "Widen or narrow this panel", () => {
    choices.wideInspector = panel.classList.toggle("tl-wide");
  });
  const heading = el("div", "row spread", el("b", "mono title grow", title), widen, close);
  const panel = el(
    "aside",
    choices.wideInspector ? "inspector wide" : "inspector",
    heading,
    isRunView(choices.view) && call && note(`Times here are from a replay of ${call.name}.`),
    ...parts,
  );
  return attrs(panel, { "aria-label": "Selection" });
}
