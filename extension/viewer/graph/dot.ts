/** A scene as DOT: with only the sizes of its boxes, to be laid out, or with their words, as a file. */
import type { Lookup } from "../lookup";
import type { Terminal } from "./flow";
import { costCaption, type Box, type Edge, type Scene } from "./scene";

const HURRY_BEYOND = 150;
const FILLS: Record<string, string> = {
  kernel: "#dff3e6",
  module: "#e3edf9",
  stack: "#e3edf9",
  added: "#d5f2dd",
  replaced: "#fdeccd",
  removed: "#fbdada",
};

export type Size = [width: number, height: number];

/** The attributes of each part. */
interface Style {
  box: (box: Box) => string;
  terminal: (terminal: Terminal) => string;
  edge: (edge: Edge) => string;
  defaults: string[];
}

function write({ boxes, terminals, edges }: Scene, style: Style): string {
  const statements = (box: Box): string[] =>
    box.children.length
      ? [
          `subgraph cluster_${box.item.key} { ${style.box(box)}`,
          ...box.children.flatMap(statements),
          "}",
        ]
      : [`${box.item.key} [${style.box(box)}]`];
  const hurry = boxes.length > HURRY_BEYOND ? "nslimit=1 mclimit=0.1 splines=line" : "";
  return [
    "digraph trace {",
    `graph [newrank=true ranksep=0.24 nodesep=0.22 labeljust=l ${hurry}]`,
    "node [shape=box]",
    "edge [arrowsize=0.6]",
    ...style.defaults,
    ...boxes.filter(({ parent }) => !parent).flatMap(statements),
    ...terminals.map((terminal) => `${terminal.key} [${style.terminal(terminal)}]`),
    ...edges.map((edge, at) => `${edge.from} -> ${edge.to} [id=${at} ${style.edge(edge)}]`),
    "}",
  ].join("\n");
}

/** No text of the user's is in it. For an open box, `sizeOf` gives the size of the label. */
export function layoutDot(scene: Scene, sizeOf: (part: Box | Terminal | Edge) => Size): string {
  const fixed = ([width, height]: Size) => `width=${width / 72} height=${height / 72}`;
  const space = ([width, height]: Size) =>
    `label=<<table border="0" cellpadding="0" cellspacing="0"><tr>` +
    `<td width="${width}" height="${height}"></td></tr></table>>`;
  return write(scene, {
    defaults: ['node [fixedsize=true label=""]'],
    box: (box) => (box.children.length ? space(sizeOf(box)) : fixed(sizeOf(box))),
    terminal: (terminal) => fixed(sizeOf(terminal)),
    edge: (edge) => (edge.label.length ? space(sizeOf(edge)) : ""),
  });
}

function label(...lines: string[]): string {
  const escape = (line: string) =>
    line
      .replace(/[\\"]/g, "\\$&")
      .replaceAll("&", "&amp;")
      .replace(/\p{Cc}/gu, " ");
  return `label="${lines.filter(Boolean).map(escape).join("\\n")}"`;
}

/** From 1 for an empty edge to 5 for the heaviest. */
export function edgeWidths({ edges }: Scene): (edge: Edge) => number {
  const most = edges.reduce((largest, edge) => Math.max(largest, edge.bytes), 1);
  return (edge) => Number((1 + 4 * (edge.bytes / most) ** 0.7).toFixed(2));
}

export function fileDot(lookup: Lookup, scene: Scene): string {
  const font = 'fontname="Helvetica" fontsize=11';
  const widthOf = edgeWidths(scene);
  const box = ({ item, children, title, detail, cost, tags, runner }: Box) => {
    const caption = costCaption(lookup, cost);
    const change = item.children.length ? undefined : item.steps[0]?.mark?.change;
    const isPlain = children.length > 0 && item.kind !== "kernel";
    const fill = `fillcolor="${(!isPlain && FILLS[change ?? item.kind]) || "#ffffff"}"`;
    if (children.length) return `${fill} ${label(`${title}  ${caption}`.trim())}`;
    const runs = [...tags.map((tag) => lookup.nodeName(tag)), runner].filter(Boolean).join(", ");
    return `${fill} ${label(title, [detail, caption].filter(Boolean).join("  ·  "), runs)}`;
  };
  return write(scene, {
    defaults: [
      `graph [${font} style="rounded,filled" color="#b7bec7"]`,
      `node [${font} style="rounded,filled" color="#98a1ab" height=0.3 margin="0.14,0.04"]`,
      `edge [${font} color="#98a1ab"]`,
    ],
    box,
    terminal: ({ title, detail }) => `shape=plaintext style="" ${label(title, detail)}`,
    edge: (edge) =>
      `penwidth=${widthOf(edge)} ${edge.ghost ? "style=dashed" : ""} ${label(...edge.label)}`,
  });
}
