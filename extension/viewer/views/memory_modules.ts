/** The memory at the peak as a tree of modules, with repeated layers as one row. */
import { MEMORY_KINDS } from "../charts";
import type { Context } from "../context";
import { attrs, button, el, section } from "../dom";
import { bytes, sum } from "../format";
import { addBytes, NO_BYTES, type ModuleBytes } from "../lookup";
import type { Memory } from "../schema";

/** A branch with this much of the peak starts unfolded. */
const LARGE_SHARE = 0.3;

interface Branch {
  name: string;
  modules: Set<number>;
  bytes: ModuleBytes;
  children: Map<string, Branch>;
}

const branchOf = (name: string): Branch => ({
  name,
  modules: new Set(),
  bytes: NO_BYTES,
  children: new Map(),
});
const sizeOf = (branch: Branch) => sum(MEMORY_KINDS.map(({ kind }) => branch.bytes[kind]));
const heldIn = ({ children }: Branch) =>
  [...children.values()].filter((branch) => sizeOf(branch) + branch.bytes.saved > 0);

function treeOf({ lookup, report }: Context, rows: NonNullable<Memory["modules"]>): Branch {
  const root = branchOf("");
  // Those without memory still count as copies of their layer.
  const empty = report.modules.map((_, module) => ({ module, ...NO_BYTES }));
  for (const { module: owner, ...own } of [...rows, ...empty]) {
    let branch = root;
    for (const module of owner === null ? [null] : lookup.moduleChain(owner)) {
      const name = module === null ? "outside modules" : lookup.layerName(module);
      const key = `${name} ${report.modules[module ?? -1]?.type ?? ""}`;
      const child = branch.children.get(key) ?? branchOf(name);
      branch.children.set(key, child);
      if (module !== null) child.modules.add(module);
      child.bytes = addBytes(child.bytes, own);
      branch = child;
    }
  }
  return root;
}

function stackedBar(branch: Branch, peak: number): HTMLElement {
  const pieces = MEMORY_KINDS.map(({ kind, colour }) => {
    const piece = el("span");
    piece.style.width = `${(branch.bytes[kind] / peak) * 100}%`;
    piece.style.background = colour;
    return piece;
  });
  return el("div", "memory-bar", ...pieces);
}

function nameCell(context: Context, branch: Branch, parent: Branch): HTMLElement {
  const { lookup, report } = context;
  const [module] = branch.modules;
  if (module === undefined) return el("span", "faint", branch.name);
  const outer = report.modules[module]?.parent ?? null;
  const isSingle = branch.modules.size === 1;
  const nameOf = (at: number) => (isSingle ? lookup.moduleName(at) : lookup.layerName(at));
  const [whole, prefix] = [nameOf(module), outer === null ? "" : `${nameOf(outer)}.`];
  const name = prefix && whole.startsWith(prefix) ? whole.slice(prefix.length) : whole;
  const copies = branch.modules.size !== parent.modules.size && !isSingle;
  const type = report.modules[module]?.type;
  return el(
    "span",
    "",
    context.pick("link mono", { module }, name),
    el(
      "span",
      "faint",
      `${copies ? ` × ${branch.modules.size}` : ""}  ${type === name ? "" : type}`,
    ),
  );
}

export function memoryByModule(context: Context, { modules, peak }: Memory): HTMLElement | null {
  if (!modules?.some(({ module }) => module !== null)) return null;
  const root = treeOf(context, modules);
  const toggled = new Set<Branch>();
  const figure = (count: number) => el("td", "number", count ? bytes(count) : "");

  function rowsOf(inner: Context, parent: Branch, depth: number): HTMLElement[] {
    const branches = heldIn(parent).sort((a, b) => sizeOf(b) - sizeOf(a));
    return branches.flatMap((branch) => {
      const isOpen = toggled.has(branch) !== sizeOf(branch) >= LARGE_SHARE * peak;
      const toggle = () => {
        const position = [...body.querySelectorAll(".tl-fold")].indexOf(fold);
        if (!toggled.delete(branch)) toggled.add(branch);
        redraw();
        body.querySelectorAll<HTMLElement>(".tl-fold")[position]?.focus();
      };
      const fold: HTMLElement = heldIn(branch).length
        ? attrs(button("fold", toggle, isOpen ? "▾" : "▸"), {
            "aria-label": `Submodules of ${branch.name}`,
            "aria-expanded": isOpen,
          })
        : el("span", "fold");
      const name = el("span", "clip", fold, nameCell(inner, branch, parent));
      name.style.paddingLeft = `${depth * 12}px`;
      const row = el(
        "tr",
        "",
        el("td", "", name),
        el("td", "", stackedBar(branch, peak)),
        figure(sizeOf(branch)),
        ...MEMORY_KINDS.map(({ kind }) => figure(branch.bytes[kind])),
        figure(branch.bytes.saved),
      );
      return [row, ...(isOpen ? rowsOf(inner, branch, depth + 1) : [])];
    });
  }

  const body = el("div");
  const redraw = context.slot(body, (inner) => {
    const figures = ["Total", ...MEMORY_KINDS.map(({ label }) => label), "Saved"];
    const head = figures.map((label) => el("th", "number", label));
    const headings = el("tr", "", el("th", "", "Module"), el("th"), ...head);
    return el("table", "table memory-modules", headings, ...rowsOf(inner, root, 0));
  });
  return section("By module, with submodules, at the peak", body);
}
