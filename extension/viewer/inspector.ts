/** Everything that the report says about the selection. */
import { MEMORY_KINDS } from "./charts";
import { codeView, plainRows, ROW_HEIGHT, sourceRows } from "./code";
import { isRunView, type Context } from "./context";
import {
  costHint,
  costOf,
  costOfParts,
  costText,
  estimateMark,
  phaseOf,
  PHASES,
  type Cost,
} from "./costs";
import {
  attrs,
  button,
  copyButton,
  el,
  facts,
  iconButton,
  list,
  note,
  section,
  table,
  tabs,
  type Child,
} from "./dom";
import { saveScript } from "./exports";
import { bytes, count, percent, shortenStart, time } from "./format";
import { decisionsAbout } from "./graph/boundaries";
import type { Kernel, Share, TimePart } from "./schema";
import { decisionRow, distinct, whereFusionStops, whyNotFused } from "./views/blockers";
import { collectiveFacts } from "./views/ranks";

function cost({ lookup }: Context, amount: Cost): HTMLElement | false {
  const share = estimateMark(amount) + percent(amount.seconds / lookup.totalSeconds);
  const text = el("span", "", `${costText(amount)} · ${share}`);
  return amount.seconds > 0 && attrs(text, { title: costHint(amount) });
}

/** `own` leaves out what `without` names. */
function shareFacts(
  context: Context,
  whole: Share | undefined,
  own: Share | undefined,
  without: string,
) {
  const phases = PHASES.filter((phase) => whole?.[phase]);
  const parts = phases.map((phase) => `${phase} ${costText(costOf(whole, phase))}`);
  const [all, alone] = [costOf(whole), costOf(own)];
  return {
    Time: cost(context, all),
    "Of which": phases.length > 1 && parts.join(", "),
    [`Without ${without}`]: alone.seconds < 0.999 * all.seconds && cost(context, alone),
    "In eager": whole?.eager ? time(whole.eager) : null,
  };
}

function memoryFacts({ lookup }: Context, module: number): Record<string, Child> {
  const held = lookup.moduleBytes(module);
  const kinds = MEMORY_KINDS.filter(({ kind }) => held[kind] > 0);
  return {
    "At the peak": kinds.map((k) => `${k.label.toLowerCase()} ${bytes(held[k.kind])}`).join(", "),
    "Saved for backward": held.saved > 0 && bytes(held.saved),
  };
}

/** How a kernel's time is divided, if among more than one group. */
function division<Key>(
  context: Context,
  id: number,
  title: string,
  keyOf: (part: TimePart) => Key,
  label: (key: Key, first: TimePart) => Child,
): HTMLElement | null {
  const row = context.lookup.times.get(id);
  const groups = new Map(row?.parts?.toReversed().map((part) => [keyOf(part), part]));
  if (!row || groups.size < 2) return null;
  const entries = [...groups]
    .map(([key, first]) => ({ key, first, amount: costOfParts(row, (p) => keyOf(p) === key) }))
    .sort((a, b) => b.amount.seconds - a.amount.seconds);
  const cells = ({ key, first, amount }: (typeof entries)[number]) => [
    el("span", "clip", label(key, first)),
    costText(amount),
    el("span", "faint", `≈${percent(amount.seconds / row.seconds)}`),
  ];
  return section(`Its time by ${title}, estimated`, table(["", ">", ">"], entries, cells, 5));
}

function divisions(context: Context, id: number): Child[] {
  const { lookup, report } = context;
  const moduleLink = (module: number | null) =>
    module === null
      ? "outside modules"
      : context.pick("link", { module }, shortenStart(lookup.moduleName(module), 36));
  return [
    division(context, id, "module", (p) => report.origins[p.origin]?.module ?? null, moduleLink),
    division(
      context,
      id,
      "operation",
      ({ operation }) => lookup.nodeName(operation),
      (_, { operation }) => context.nodeLink(operation),
    ),
  ];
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
  return section(`${title}, with each one's whole time`, table(["", "", ">"], ids, cells, 6));
}

function source(context: Context, line: number | undefined): HTMLElement | null {
  const index = line === undefined ? undefined : context.report.lines[line]?.source;
  const found = index === undefined ? undefined : context.report.sources[index];
  if (index === undefined || !found?.text) return null;
  const rows = sourceRows(context, index, context.lookup.costs.scopeOf(context.entry.selection));
  const row = rows.find(({ target }) => target?.line === line);
  if (row) row.anchor = 3 * ROW_HEIGHT;
  return section(`${found.file}: ${found.function}`, codeView(context, rows, 7, true));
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
    ...divisions(context, kernel.node),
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
  const ends = whereFusionStops(context, id);
  const verdictRows = list(verdicts, (d) => decisionRow(context, d, d.node !== id), 6);
  return [
    verdicts.length > 0 && section("Who took it, and why", verdictRows),
    ends.length > 0 && section("Where fusion stops", ...ends),
  ];
}

function nodeDetails(context: Context, id: number): Child[] {
  const { lookup } = context;
  const [kernel, timing, fate] = [
    lookup.kernels.get(id),
    lookup.times.get(id),
    lookup.fates.get(id),
  ];
  const [modules, lines] = [lookup.modulesOf(id), lookup.linesOf(id)];
  const runs = lookup.finalPhase.has(id);
  const callers = lookup.origins(id)[0]?.stack.slice(0, -1).reverse() ?? [];
  const links = (some: number[]) =>
    some.length > 0 &&
    el("span", "links", ...some.slice(0, 6).map((line) => context.lineLink(line)));
  return [
    facts({
      Result: !kernel && el("span", "mono", lookup.nodes.get(id)?.type),
      Time: cost(context, lookup.costs.ofNode(id)),
      "Its gradient": cost(context, lookup.costs.ofGradient(id)),
      Pass:
        [...new Set(timing?.parts?.map((part) => phaseOf(timing, part)))].join(", ") ||
        timing?.phase,
      ...collectiveFacts(context, id),
      "On the host": timing?.host_seconds !== undefined && time(timing.host_seconds),
      Bandwidth:
        timing?.bytes && timing.seconds ? `${bytes(timing.bytes / timing.seconds)}/s` : null,
      "Run by": runs && (kernel?.executor ?? "torch"),
      Then: !runs && fate && `${fate.reason} (stage "${fate.stage.name}")`,
      [modules.length > 1 ? "Modules" : "Module"]:
        modules.length > 0 &&
        el(
          "span",
          "links",
          ...modules
            .slice(0, 6)
            .map((module) => context.pick("link", { module }, lookup.moduleName(module))),
        ),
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
  const { costs } = lookup;
  const { node, other, line, module } = context.host.entry.selection;
  if (other) return ["Why not fused?", whyNotFused(context, { node, module }, other)];
  if (node !== undefined) return [lookup.nodeName(node), nodeDetails(context, node)];
  if (line !== undefined) {
    const times = shareFacts(context, costs.lines.get(line), costs.ownLines.get(line), "calls");
    const parts = [facts(times), source(context, line)];
    return [lookup.lineName(line), [...parts, relatedKernels(context, "Runs in")]];
  }
  const chosen = module ?? -1;
  const { type, parent = null } = report.modules[chosen] ?? {};
  const [whole, own] = [costs.modules.get(chosen), costs.ownModules.get(chosen)];
  const times = shareFacts(context, whole, own, "submodules");
  const inside =
    parent !== null && context.pick("link", { module: parent }, lookup.moduleName(parent));
  return [
    lookup.moduleName(chosen),
    [
      facts({ Class: type, Inside: inside, ...times, ...memoryFacts(context, chosen) }),
      source(context, lookup.lineOfModule(chosen)),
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
