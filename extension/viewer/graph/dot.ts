/** The folded tree as DOT. Its colours serve exported files; the page restyles by class. */
import { count, percent, shorten, shortenStart, sum, time } from "../format";
import type { Lookup } from "../lookup";
import type { Graph } from "../schema";
import { drawnChildren, memberKey, type Item } from "./folding";

const MOST_INPUTS = 8;
const FILLS = { operation: "#ffffff", kernel: "#dff3e6", module: "#e3edf9", group: "#f1f2f4" };

function quoted(...lines: string[]): string {
  const escape = (line: string) =>
    line
      .replace(/[\\"]/g, "\\$&")
      .replaceAll("&", "&amp;")
      .replace(/\p{Cc}/gu, " ");
  return `"${lines.filter(Boolean).map(escape).join("\\n")}"`;
}

export interface Drawing {
  dot: string;
  /** By the id of the SVG group that shows it. */
  items: Map<string, Item>;
}

class Writer {
  readonly lines: string[] = [];
  readonly items = new Map<string, Item>();
  /** The box that stands for a node or a region's member, by key. */
  private readonly boxes = new Map<string, string>();
  private readonly edges = new Map<string, [string, string]>();

  constructor(
    private readonly lookup: Lookup,
    private readonly open: Set<string>,
    private readonly timed: boolean,
  ) {}

  private cost(item: Item): string {
    const seconds = sum(item.nodes.map((id) => this.lookup.times.get(id)?.seconds ?? 0));
    if (!this.timed || !seconds) return "";
    return `${time(seconds)} · ${percent(seconds / this.lookup.totalSeconds)}`;
  }

  write(parent: Item, outerPath = "", kernel?: number): void {
    for (const item of drawnChildren(parent, this.open)) {
      this.items.set(item.key, item);
      const look = `id="${item.key}" class="tl-${item.kind}-box" fillcolor="${FILLS[item.kind]}"`;
      const cost = kernel === undefined ? this.cost(item) : "";
      const prefix = `${outerPath}.`;
      const title = shortenStart(
        item.title.startsWith(prefix) ? item.title.slice(prefix.length) : item.title,
        48,
      );
      if (this.open.has(item.key) && item.children.length) {
        const label = quoted(["▾", title, cost].filter(Boolean).join("  "));
        this.lines.push(`subgraph cluster_${item.key} { ${look} label=${label}`);
        this.write(
          item,
          item.kind === "module" ? item.title : outerPath,
          kernel ?? (item.kind === "kernel" ? item.nodes[0] : undefined),
        );
        this.lines.push("}");
        continue;
      }
      const fused = item.kind === "kernel" && item.children.length > 0;
      const size = fused ? `${count(this.lookup.members(item.nodes[0] ?? 0).length, "op")}: ` : "";
      const detail = [shorten(size + item.detail, 28), cost].filter(Boolean).join("  ·  ");
      const heading = item.children.length ? `▸  ${title}` : title;
      const label =
        kernel === undefined ? quoted(heading, detail) : quoted(`${heading}   ${detail}`);
      this.lines.push(`${item.key} [${look} label=${label}]`);
      for (const id of item.nodes) {
        this.boxes.set(kernel === undefined ? `n${id}` : memberKey(kernel, id), item.key);
      }
    }
  }

  /** The box that an edge from `id` starts at. An open region is left by its border. */
  private tail(id: number): [string | undefined, string] {
    const box = this.boxes.get(`n${id}`);
    const region = this.lookup.kernels.get(id)?.region;
    if (box || !region) return [box, ""];
    const last = region.nodes.findLast((member) => region.returns.includes(member));
    const several = region.returns.length > 1;
    return [this.boxes.get(memberKey(id, last ?? 0)), several ? ` [ltail=cluster_n${id}]` : ""];
  }

  private edge([from, attributes]: [string | undefined, string], to: string | undefined): void {
    if (from && to && from !== to) this.edges.set(`${from} -> ${to}${attributes}`, [from, to]);
  }

  connect(graph: Graph): void {
    const inputReads: [number, string][] = [];
    const read = (source: number | undefined, box: string | undefined) => {
      if (source === undefined || !box) return;
      if (source < 0) inputReads.push([-1 - source, box]);
      else this.edge(this.tail(source), box);
    };
    graph.nodes.forEach((id, i) => {
      const reads = graph.reads[i] ?? [];
      const box = this.boxes.get(`n${id}`);
      const region = this.lookup.kernels.get(id)?.region;
      if (box || !region) return reads.forEach((source) => read(source, box));
      region.nodes.forEach((member, j) => {
        const inner = this.boxes.get(memberKey(id, member));
        for (const source of region.reads[j] ?? []) {
          if (source < 0) read(reads[-1 - source], inner);
          else this.edge([this.boxes.get(memberKey(id, source)), ""], inner);
        }
      });
    });
    this.addTerminals(graph, inputReads);
    this.lines.push(...this.edges.keys());
  }

  /** A model has hundreds of weights and saved tensors: only where the flow starts and ends shows. */
  private addTerminals(graph: Graph, inputReads: [number, string][]): void {
    const fed = new Set([...this.edges.values()].map(([, to]) => to));
    const feeding = new Set([...this.edges.values()].map(([from]) => from));
    const terminal = 'class="tl-terminal" shape=plaintext style=""';
    const shown = new Set<number>();
    for (const [position, box] of inputReads) {
      const input = graph.inputs[position];
      if (!input || (graph.inputs.length > MOST_INPUTS && fed.has(box))) continue;
      fed.add(box);
      const label = quoted(shortenStart(input.name, 28), input.type);
      if (!shown.has(position)) this.lines.push(`in${position} [${terminal} label=${label}]`);
      shown.add(position);
      this.edge([`in${position}`, ""], box);
    }
    const tails = graph.returns.filter((id) => id >= 0).map((id) => this.tail(id));
    const ends = tails.filter(([box], i) => i === 0 || !feeding.has(box ?? ""));
    if (ends.length) this.lines.push(`result [${terminal} label="return"]`);
    for (const tail of ends) this.edge(tail, "result");
  }
}

export function toDot(lookup: Lookup, graph: Graph, tree: Item, open: Set<string>): Drawing {
  const timed = graph.nodes.every((id) => lookup.finalPhase.has(id));
  const writer = new Writer(lookup, open, timed);
  writer.write(tree);
  writer.connect(graph);
  const hurry = writer.items.size > 150 ? "nslimit=1 mclimit=0.1 splines=line" : "";
  const font = 'fontname="Helvetica" fontsize=11';
  const dot = [
    "digraph trace {",
    `graph [${font} newrank=true compound=true ranksep=0.22 nodesep=0.2 bgcolor=transparent`,
    `  labeljust=l style="rounded,filled" color="#b7bec7" ${hurry}]`,
    `node [${font} shape=box style="rounded,filled" color="#98a1ab" height=0.3 margin="0.14,0.04"]`,
    'edge [color="#98a1ab" arrowsize=0.6]',
    ...writer.lines,
    "}",
  ].join("\n");
  return { dot, items: writer.items };
}
