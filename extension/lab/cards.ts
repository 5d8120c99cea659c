/** A notebook's results, gathered by cell: those in its outputs, and those in its kernel. */
import type { CodeCellModel } from "@jupyterlab/cells";
import type { Entry } from "../kernel/entry";
import { runName } from "../viewer/format";
import type { Link } from "./link";

export interface Card {
  /** Undefined if the cell was deleted. */
  cell: CodeCellModel | undefined;
  current: Entry;
  /** All of the cell's runs and functions, the newest first. */
  history: Entry[];
}

export function labelOf({ summary }: Entry): string {
  return summary.started && summary.execution_count ? runName(summary) : summary.name;
}

export function cardsOf(link: Link): Card[] {
  const { cells, connection } = link;
  const shown = new Map(cells.map((cell) => [cell.id, link.shownIn(cell)]));
  const inOutputs = new Set([...shown.values()].flat());
  const byCell = new Map<string | null, Entry[]>(shown);
  for (const entry of connection.live.toReversed()) {
    const { cell, main = true } = entry.summary;
    if (main && !inOutputs.has(entry)) byCell.set(cell, [...(byCell.get(cell) ?? []), entry]);
  }
  return [...byCell].flatMap(([id, entries]) => {
    const history = entries.toSorted((a, b) => (b.summary.started ?? 0) - (a.summary.started ?? 0));
    const current =
      history.find((entry) => inOutputs.has(entry)) ??
      history.find(({ summary }) => !summary.superseded) ??
      history[0];
    return current ? [{ cell: cells.find((cell) => cell.id === id), current, history }] : [];
  });
}
