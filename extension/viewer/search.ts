/** Search by operation, kernel, module, source line or the name of a value. */
import type { Context } from "./context";
import { attrs, button, el, fill, note, ownKeys } from "./dom";
import type { Lookup } from "./lookup";
import type { Target } from "./schema";

const MOST_RESULTS = 30;
/** What an operator holds that a user may look for by name. */
const HOLDS: [RegExp, string][] = [
  [/^attention/, "softmax, scaled_dot_product_attention"],
  [/^cross_entropy/, "log_softmax, nll_loss"],
];

interface Hit {
  target: Target;
  label: string;
  detail: string;
  /** In lower case. */
  words: string;
}

const indexes = new WeakMap<Lookup, Hit[]>();

function buildIndex(lookup: Lookup): Hit[] {
  const { report } = lookup;
  const hit = (target: Target, label: string, detail: string, more = "") => {
    return { target, label, detail, words: `${label} ${detail} ${more}`.toLowerCase() };
  };
  const nodes = new Map<number, Hit>();
  const add = (node: number, statement: string) => {
    if (nodes.has(node)) return;
    const names = /^\s*([\w, ]+)[:=]/.exec(statement)?.[1];
    const phase = lookup.nodes.get(node)?.forward ? "backward · " : "";
    const name = lookup.nodeName(node);
    const held = HOLDS.find(([pattern]) => pattern.test(name))?.[1];
    const label = held ? `${name} (${held})` : name;
    nodes.set(node, hit({ node }, label, phase + lookup.place(node), names));
  };
  const captured = report.stages.find((stage) => stage.graph);
  for (const stage of [captured, lookup.finalStage("forward"), lookup.finalStage("backward")]) {
    const lines = stage?.text?.split("\n") ?? [];
    stage?.graph?.nodes.forEach((node, i) => add(node, lines[stage.node_lines?.[i] ?? -1] ?? ""));
  }
  for (const node of report.dataflow?.[0]?.graph.nodes ?? []) add(node, "");
  for (const kernel of report.kernels) for (const node of kernel.region.nodes) add(node, "");
  return [
    ...report.modules.map((m, module) => hit({ module }, lookup.moduleName(module), m.type)),
    ...nodes.values(),
    ...report.lines.map((_, line) => hit({ line }, lookup.lineText(line), lookup.lineName(line))),
  ];
}

function matches(lookup: Lookup, query: string, withoutLines: boolean): Hit[] {
  const index = indexes.get(lookup) ?? buildIndex(lookup);
  indexes.set(lookup, index);
  const words = query.toLowerCase().trim().split(/\s+/);
  const rank = ({ label }: Hit) => {
    const name = label.toLowerCase();
    const isExact = words.includes(name.replace(/ \(.*\)$/, ""));
    return isExact ? 0 : words.some((word) => name.includes(word)) ? 1 : 2;
  };
  return index
    .filter((hit) => !withoutLines || hit.target.line === undefined)
    .filter((hit) => words.every((word) => hit.words.includes(word)))
    .sort((a, b) => rank(a) - rank(b))
    .slice(0, MOST_RESULTS);
}

export function searchBox(
  context: Context,
  label: string,
  withoutLines: boolean,
  choose: (target: Target, input: HTMLInputElement) => void,
): HTMLElement {
  const input = attrs(el("input", "input"), {
    type: "search",
    placeholder: label,
    "aria-label": label,
  });
  const menu = attrs(el("div", "menu"), { role: "listbox" });
  let options: HTMLElement[] = [];
  let active = 0;
  const close = () => fill(menu, ...(options = []));
  const activate = (position: number) => {
    active = (position + options.length) % options.length;
    options.forEach((option, i) => attrs(option, { "aria-selected": i === active }));
    options[active]?.scrollIntoView({ block: "nearest" });
  };
  input.addEventListener("input", () => {
    if (!input.value.trim()) return close();
    options = matches(context.lookup, input.value, withoutLines).map((hit) => {
      const pick = () => {
        close();
        choose(hit.target, input);
      };
      const parts = [el("span", "mono clip", hit.label), el("span", "faint clip", hit.detail)];
      return attrs(button("option", pick, ...parts), { role: "option", tabindex: -1 });
    });
    fill(menu, ...options, options.length === 0 && note("Nothing matches."));
    activate(0);
  });
  input.addEventListener("blur", close);
  menu.addEventListener("mousedown", (event) => event.preventDefault());
  const keys: Record<string, () => void> = {
    ArrowDown: () => activate(active + 1),
    ArrowUp: () => activate(active - 1),
    Enter: () => options[active]?.click(),
    Escape: close,
  };
  ownKeys(input, (key) => {
    keys[key]?.();
    return key in keys;
  });
  return el("div", "search", input, menu);
}
