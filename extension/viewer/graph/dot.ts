/** A scene as a DOT file. */
import type { Lookup } from "../lookup";
import { costCaption, edgeWidths, type Box, type Scene } from "./scene";

const FONT = 'fontname="Helvetica" fontsize=11';
const FILLS: Record<string, string> = {
  kernel: "#dff3e6",
  module: "#e3edf9",
  stack: "#e3edf9",
  added: "#d5f2dd",
  replaced: "#fdeccd",
  removed: "#fbdada",
};

function label(...lines: string[]): string {
  const escape = (line: string) =>
    line
      .replace(/[\\"]/g, "\\$&")
      .replaceAll("&", "&amp;")
      .replace(/\p{Cc}/gu, " ");
  return `label="${lines.filter(Boolean).map(escape).join("\\n")}"`;
}

function statements(lookup: Lookup, box: Box): string[] {
  const { item, children, title, detail, tags, runner } = box;
  const caption = costCaption(lookup, box.cost);
  const change = item.children.length ? undefined : item.steps[0]?.mark?.change;
  const isPlain = children.length > 0 && item.kind !== "kernel";
  const fill = `fillcolor="${(!isPlain && FILLS[change ?? item.kind]) || "#ffffff"}"`;
  if (children.length === 0) {
    const figures = [detail, caption].filter(Boolean).join("  ·  ");
    const runs = [...tags.map((tag) => lookup.nodeName(tag)), runner].filter(Boolean).join(", ");
    return [`${item.key} [${fill} ${label(title, figures, runs)}]`];
  }
  return [
    `subgraph cluster_${item.key} { ${fill} ${label(`${title}  ${caption}`.trim())}`,
    ...children.flatMap((child) => statements(lookup, child)),
    "}",
  ];
}

export function fileDot(lookup: Lookup, scene: Scene): string {
  const widthOf = edgeWidths(scene);
  const terminals = scene.terminals.map(
    ({ key, title, detail }) => `${key} [shape=plaintext style="" ${label(title, detail)}]`,
  );
  const edges = scene.edges.map((edge) => {
    const look = `penwidth=${widthOf(edge)} style=${edge.ghost ? "dashed" : "solid"}`;
    return `${edge.from} -> ${edge.to} [${look} ${edge.label.length ? label(...edge.label) : ""}]`;
  });
  return [
    "digraph trace {",
    `graph [${FONT} newrank=true ranksep=0.24 labeljust=l style="rounded,filled" color="#b7bec7"]`,
    `node [${FONT} shape=box style="rounded,filled" color="#98a1ab" height=0.3 margin="0.14,0.04"]`,
    `edge [${FONT} color="#98a1ab" arrowsize=0.6]`,
    ...scene.boxes.filter(({ parent }) => !parent).flatMap((box) => statements(lookup, box)),
    ...terminals,
    ...edges,
    "}",
  ].join("\n");
}
